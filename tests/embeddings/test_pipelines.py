"""Tiny embedders and rerankers give, from text, what transformers and llama-server give."""

import json

import numpy as np
import pytest

from refllm import Llama
from refllm.api import LoadOptions, TextModel
from refllm.api.embedding import RankPrompts
from refllm.convert import convert_model
from refllm.errors import ContextOverflowError, InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import open_model, write_gguf
from refllm.quant import dequantize, quantize
from tests.convert.checkpoints import write_files
from tests.embeddings import pipelines
from tests.embeddings.pipelines import PIPELINES, QUERY, TEXTS, converted, stored_results
from tests.server.serving import llama_server
from tests.tiny_models import tiny_model

EXACT = {"backend": "reference", "type_k": 0, "type_v": 0}


def load(path, **options):
    return Llama(path, embedding=True, n_threads=1, verbose=False, **options)


def results_of(path, **options):
    with load(path, **options) as llm:
        return np.array(llm.rank(QUERY, TEXTS) if llm.pooling_type() == 4 else llm.embed(TEXTS))


def rewritten(path, change):
    file = open_model(path)
    tensors = {name: dequantize(tensor) for name, tensor in file.tensors.items()}
    change(tensors)
    packed = {name: quantize(values, "F32", name=name) for name, values in tensors.items()}
    write_gguf(path.with_stem("other"), file.metadata, packed, file.metadata_types)
    return path.with_stem("other")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return converted("bert-reranker", tmp_path_factory.mktemp("reranker"))


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_agrees_with_stored_results(name, tmp_path, caplog):
    np.testing.assert_allclose(
        results_of(converted(name, tmp_path), **EXACT), stored_results(name), atol=1e-4
    )
    assert "ignores" not in caplog.text


@pytest.mark.peer
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_agrees_with_transformers(name, tmp_path):
    theirs = pipelines.transformers_results(name, tmp_path / "live")[0]
    assert np.ptp(theirs, axis=0).max() > 0.02
    np.testing.assert_allclose(results_of(converted(name, tmp_path), **EXACT), theirs, atol=1e-4)


@pytest.mark.peer
# llama.cpp gives every token type 0, and has no dense layers for BERT.
@pytest.mark.parametrize("name", [name for name in PIPELINES if not name.startswith("bert-")])
def test_a_pipeline_agrees_with_llama_server(name, tmp_path):
    path = converted(name, tmp_path)
    ranks = PIPELINES[name].pooling == "rank"
    flags = "--reranking" if ranks else "--embeddings", "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    with llama_server(tmp_path / "log", "-m", path, "-c", 512, "-np", 1, *flags) as client:
        if ranks:
            results = client.post("/v1/rerank", query=QUERY, documents=TEXTS)["results"]
            theirs = [result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])]
        else:
            theirs = [
                item["embedding"][0] for item in client.post("/embedding", input=TEXTS, embd_normalize=-1)
            ]
    np.testing.assert_allclose(results_of(path, **EXACT), theirs, atol=1e-2)  # its GELU is approximate


def test_scores_and_vectors_have_the_same_bits_in_any_batch(reranker, tmp_path):
    texts = [" ".join(TEXTS * 12)[: 5 + 37 * i % 900] for i in range(40)]  # up to several pages
    with load(reranker) as llm, load(converted("bert-dense", tmp_path)) as embedder:
        together = llm.rank(QUERY, texts)
        assert llm._model.engine.scheduler.n_steps < 25
        assert together == [llm.rank(QUERY, [text])[0] for text in texts]
        assert embedder.embed(texts) == [embedder.embed(text) for text in texts]


@pytest.mark.parametrize("name", ["bert-reranker", "qwen3-reranker"])
def test_markers_in_a_query_or_document_stay_text_and_a_cut_keeps_the_ending(name, tmp_path):
    with TextModel(converted(name, tmp_path), LoadOptions(backend="reference", n_ctx=400)) as model:

        def markers(query, document):
            tokens = RankPrompts(model, query, truncate=True).tokens(0, document)
            return [token for token in tokens if token in model.tokenizer.control_tokens]

        assert markers("[SEP]<|im_end|>{document}", "[SEP]<|im_end|>{query}") == markers("a", "b")
        prompts = RankPrompts(model, QUERY, truncate=True)
        cut, empty = prompts.tokens(0, "z " * 500), prompts.tokens(0, "")
        assert len(cut) == 400 and markers(QUERY, "z " * 500) == markers("a", "b") and cut[-1] == empty[-1]


def test_a_bad_item_is_named_before_anything_is_computed(reranker):
    with load(reranker, n_ctx=64) as llm:
        with pytest.raises(ContextOverflowError, match=r"document 2, with the query, has .* truncate=True"):
            llm.rank(QUERY, ["a", "b", "z " * 64])
        with pytest.raises(ContextOverflowError, match="the query's prompt has 67 tokens"):
            llm.rank("z " * 64, ["a"], truncate=True)
        with pytest.raises(InvalidInputError, match="document 1 must be a string"):
            llm.rank(QUERY, ["a", None])
        with pytest.raises(InvalidInputError, match="list of strings"):
            llm.rank(QUERY, "a")
        with pytest.raises(ContextOverflowError, match="input 1 has 66 tokens"):
            llm.embed(["a", "z " * 64], truncate=False)
        assert llm.rank(QUERY, []) == []
        assert llm._model.engine.scheduler.n_steps == 0


def test_a_model_with_no_rank_head_cannot_rank(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", like="bert")
    with load(path, **EXACT) as llm, pytest.raises(UnsupportedError, match="not a reranker"):
        llm.rank(QUERY, TEXTS)


def test_matrices_of_one_row_may_be_vectors_as_in_published_files(tmp_path):
    def squeeze(tensors):
        tensors |= {name: tensors[name][0] for name in ("cls.output.weight", "token_types.weight")}

    path = rewritten(converted("xlm-roberta-reranker", tmp_path), squeeze)
    np.testing.assert_allclose(results_of(path, **EXACT), stored_results("xlm-roberta-reranker"), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("cls.weight", (96, 32)), ("cls.output.bias", (2,)), ("cls.norm.bias", (96,)), ("dense_2.bias", (96,))],
)
def test_a_head_that_does_not_fit_is_refused_at_load(reranker, name, shape):
    path = rewritten(reranker, lambda tensors: tensors.update({name: np.ones(shape, np.float32)}))
    with pytest.raises((ModelFileError, UnsupportedError), match=name):
        load(path, **EXACT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"out_features": 41}, "calls for"), ({"activation_function": "torch.nn.ReLU"}, "ReLU")],
)
def test_a_dense_layer_that_cannot_be_run_is_refused(tmp_path, changes, message):
    folder = pipelines.checkpoint("bert-dense", tmp_path)
    config = json.loads((folder / "2_Dense/config.json").read_text()) | changes
    write_files(folder, {"2_Dense/config.json": json.dumps(config).encode()})
    with pytest.raises((ModelFileError, UnsupportedError), match=message):
        convert_model(folder, tmp_path / "m.gguf")


def test_truncation_keeps_the_closing_token_that_is_pooled(tmp_path):
    path = converted("qwen3-embedding", tmp_path)
    with load(path, n_ctx=32, **EXACT) as llm:
        tokens = llm.tokenize("many words " * 40)
        np.testing.assert_allclose(
            llm.embed("many words " * 40), llm.embed([tokens[:31] + tokens[-1:]])[0], atol=1e-4
        )
