import json

import numpy as np
import pytest

from refllm import Llama
from refllm.convert import resolve_model
from tests.tiny_models import tiny_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def vectors(run, *args, **options):
    return np.array(json.loads(run("embedding", "--embd-output-format", "array", *args, **options).out))


@pytest.mark.parametrize("like", ["llama", "bert"])
def test_each_line_gets_the_vector_that_it_would_alone(run, tmp_path, like):
    model = tiny_model(tmp_path / "m.gguf", like=like)
    found = vectors(
        run, "-p", r"hello\nthe capital of france", "--pooling", "mean", "--backend", "reference", model=model
    )
    with Llama(model, embedding=True, pooling_type=1, verbose=False, backend="reference") as llm:
        expected = [llm.embed(text, normalize=True) for text in ("hello", "the capital of france")]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_norms(run):
    raw, sums, whole = (vectors(run, "-p", "Hello", "--embd-normalize", p)[0] for p in (-1, 1, 0))
    assert sums == pytest.approx(raw / np.abs(raw).sum(), abs=1e-6)
    assert np.abs(whole).max() == 32760 and whole.dtype.kind == "i"


def test_formats(run):
    line = ("embedding", "-p", "a|b|a", "--embd-separator", "|")
    reply = json.loads(run(*line, "--embd-output-format", "json+").out)
    assert [item["index"] for item in reply["data"]] == [0, 1, 2]
    assert reply["cosineSimilarity"][0][2] == 1 > reply["cosineSimilarity"][0][1]
    rows = np.loadtxt(run(*line, "--embd-output-format", "raw").out.splitlines())
    assert rows.tolist() == [item["embedding"] for item in reply["data"]]
    assert "cosine similarity matrix" in run(*line).out
    assert vectors(run, "-p", "ZZZ", "--pooling", "none").shape == (3, 256)


def test_no_text_or_too_much_is_refused(run):
    assert "-p or -f" in run("embedding", status=1).err
    assert "100 tokens" in run("embedding", "-p", "Z" * 100, "-c", 32, status=1).err


@pytest.mark.real
def test_a_real_model_finds_the_paraphrase(run):
    texts = "A man is eating food.\nA man eats some bread.\nThe stock market fell."
    first, alike, other = vectors(run, "-p", texts, model=resolve_model(repo=f"{MINILM}:F16"))
    assert len(first) == 384 and first @ alike > 0.6 and first @ other < 0.2
