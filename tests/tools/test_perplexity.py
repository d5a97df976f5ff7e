import re
import shutil

import numpy as np
import pytest

from refllm import Llama
from refllm.api import LoadOptions
from refllm.cli.main import main
from refllm.errors import InvalidInputError, NumericalError, UnsupportedError
from refllm.files import open_model
from refllm.quant import dequantize, quantize
from refllm.text import Tokenizer
from refllm.tools.divergence import kl_divergence
from refllm.tools.perplexity import measure_perplexity
from refllm.tools.quantize import quantize_model
from tests.logits import PROSE, our_logits
from tests.outside import ROOT, run_peer
from tests.real_models import smollm2
from tests.tiny_models import tiny_model
from tests.tiny_vocab import spm_metadata

TEXT = PROSE.read_text("utf-8")
FLOAT = LoadOptions(backend="reference", threads=1)
DOWN = "blk.1.ffn_down.weight"
SMOLLM2_FROM_PEER = 17.6420, 2.86312  # llama-perplexity -c 256 --chunks 2 on the F16 file


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("perplexity") / "m.gguf", metadata=spm_metadata())


def estimate(printed):
    return tuple(map(float, re.search(r"Final estimate: PPL = (\S+) \+/- (\S+)", printed).groups()))


def command(*arguments):
    return main(["perplexity", "--backend", "reference", "-t", "1", *map(str, arguments)])


def test_kl_divergence_of_a_loaded_coin():
    fair, loaded = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]]) + 1000
    assert kl_divergence(fair, loaded) == pytest.approx([0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(5)])


@pytest.mark.parametrize(("n_ctx", "n_batch"), [(16, 512), (17, 5)])
def test_the_second_half_of_each_chunk_is_scored_after_a_bos(model, n_ctx, n_batch):
    tokenizer, surprise = Tokenizer(open_model(model)), []
    for start in (0, n_ctx):
        tokens = [tokenizer.bos, *tokenizer.encode(TEXT)[start + 1 : start + n_ctx]]
        odds = np.exp(our_logits(model, tokens, "reference").astype(float))
        surprise += [-np.log(odds[i, tokens[i + 1]] / odds[i].sum()) for i in range(8, n_ctx - 1)]
    options = LoadOptions(backend="reference", n_batch=n_batch)
    result = measure_perplexity(model, TEXT, n_ctx=n_ctx, chunks=2, options=options)
    assert result.surprise == pytest.approx(surprise, abs=0.01)
    expected = np.exp(np.mean(surprise)) * np.array([1, np.std(surprise) / (len(surprise) - 1) ** 0.5])
    assert [result.value, result.error] == pytest.approx(expected, rel=0.01)


def test_against_measures_the_weights_and_not_the_kernels(model, tmp_path):
    quantize_model(model, tmp_path / "q.gguf", "Q4_0", pure=True)
    quantize_model(tmp_path / "q.gguf", tmp_path / "same.gguf", "F32", allow_requantize=True)
    same, lossy = (
        measure_perplexity(tmp_path / "q.gguf", TEXT, against=base, n_ctx=32, chunks=2)
        for base in (tmp_path / "same.gguf", model)
    )
    assert (max(same.kl) < 1e-9, all(same.same_top)) == (True, True)
    assert (np.mean(lossy.kl) > 0.01, 0.3 < np.mean(lossy.same_top) < 1) == (True, True)
    in_float = LoadOptions(backend="reference")  # as many threads as above, since they order NumPy's sums
    assert (
        lossy.base_surprise == measure_perplexity(model, TEXT, n_ctx=32, chunks=2, options=in_float).surprise
    )


def test_a_file_against_itself_measures_a_quantized_cache(model):
    options = LoadOptions(type_k="q4_0", type_v="q4_0")
    assert (
        np.mean(measure_perplexity(model, TEXT, against=model, n_ctx=32, chunks=1, options=options).kl) > 1e-3
    )


def test_one_requantized_tensor_is_measured_without_writing_a_file(model):
    def damage(type_name):
        edited = open_model(model)
        edited.tensors[DOWN] = quantize(dequantize(edited.tensor(DOWN)), type_name)
        return np.mean(measure_perplexity(edited, TEXT, against=model, n_ctx=32, chunks=1).kl)

    assert 0 < 30 * damage("Q8_0") < damage("Q4_0")


def test_the_manuals_example_runs(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model, "f16.gguf")
    shutil.copy(PROSE, "other.txt")
    names = {}
    exec((ROOT / "docs/quantize.md").read_text("utf-8").split("```python")[1].split("```")[0], names)
    assert [name for name, error in names["errors"].tensors.items() if error.rmse] == [DOWN]
    assert np.mean(names["result"].kl) > 1e-3


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_swapped_tensor_gives_the_logits_of_a_file_that_has_it(model, tmp_path, backend):
    def logits(llm):
        llm.eval([1, 40, 41, 42])
        return np.array(llm.scores[3])

    quantize_model(model, tmp_path / "q.gguf", "COPY", tensor_types={DOWN: "Q4_0"})
    options = {"n_ctx": 16, "logits_all": True, "n_threads": 1, "verbose": False, "backend": backend}
    with Llama(str(model), **options) as llm, Llama(str(tmp_path / "q.gguf"), **options) as other:
        before = logits(llm)
        short = DOWN.removesuffix(".weight")
        llm.replace_tensor(short, quantize(dequantize(llm.tensor(short)), "Q4_0"))
        after = logits(llm)
        assert np.array_equal(after, logits(other))
        assert not np.array_equal(after, before)


def test_another_vocabulary_and_a_broken_model_are_refused(model, tmp_path):
    with pytest.raises(InvalidInputError, match="different vocabularies"):
        measure_perplexity(model, TEXT, against=tiny_model(tmp_path / "bpe.gguf"), n_ctx=16)
    with pytest.raises(UnsupportedError, match="makes embeddings"):
        measure_perplexity(tiny_model(tmp_path / "bert.gguf", like="bert"), TEXT)
    broken = open_model(model)
    broken.tensors[DOWN] = quantize(dequantize(broken.tensor(DOWN)), "F32")
    broken.tensors[DOWN].data[:4] = 255
    with pytest.raises(NumericalError, match="NaN"):
        measure_perplexity(broken, TEXT, n_ctx=16, options=FLOAT)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_command_prints_the_same_estimate_however_the_text_was_saved(
    model, tmp_path, capsys, encoding, newline
):
    text = "One line.\nAnd another.\n" * 4
    (tmp_path / "a text.txt").write_text(text, encoding, newline=newline)
    assert command("-m", model, "-f", tmp_path / "a text.txt", "-c", 16, "--against", model) == 0
    printed, result = capsys.readouterr(), measure_perplexity(model, text[:-1], n_ctx=16, options=FLOAT)
    assert estimate(printed.out) == pytest.approx((result.value, result.error), abs=1e-4)
    assert "Same top token  = 100.00%" in printed.out
    assert "[2]" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-c", 100000], r"the text has \d+ tokens, and one chunk needs 100000"),
        (["-c", 2], "at least 8"),
        (["--chunks", 0], "at least 1"),
        (["--against", "missing.gguf"], "missing.gguf does not exist"),
        (["-f", "missing.txt"], "cannot read missing.txt"),
    ],
)
def test_bad_arguments_get_one_line(model, capsys, arguments, message):
    assert command("-m", model, "-f", PROSE, *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


@pytest.mark.real
def test_smollm2_has_llama_perplexitys_stored_result(capsys):
    assert (
        main(["perplexity", "-m", str(smollm2("F16")), "-f", str(PROSE), "-c", "256", "--chunks", "2"]) == 0
    )
    assert estimate(capsys.readouterr().out) == pytest.approx(SMOLLM2_FROM_PEER, rel=0.005)


@pytest.mark.peer
@pytest.mark.real
def test_the_stored_result_is_llama_perplexitys():
    flags = "-m", smollm2("F16"), "-f", PROSE, "-c", 256, "-b", 256, "--chunks", 2, "-t", 1
    printed = run_peer("llama-perplexity", *flags, text=True)
    assert estimate(printed.stdout + printed.stderr) == pytest.approx(SMOLLM2_FROM_PEER, rel=0.001)


@pytest.mark.peer
def test_a_model_that_wants_bos_has_llama_perplexitys_result(model, capsys):
    flags = "-m", model, "-f", PROSE, "-c", 256, "-b", 256, "--chunks", 3, "-t", 1
    printed = run_peer("llama-perplexity", *flags, text=True)
    assert command(*flags) == 0
    assert estimate(capsys.readouterr().out) == pytest.approx(
        estimate(printed.stdout + printed.stderr), rel=0.005
    )
