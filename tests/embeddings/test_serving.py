"""Reranking over HTTP and on the command line."""

import json

import numpy as np
import pytest

from refllm.cli.main import main
from refllm.errors import UnsupportedError
from refllm.server.warm_up import warm_up
from tests.embeddings.pipelines import QUERY, TEXTS, converted, stored_results
from tests.server.serving import HELLO, serving
from tests.server.test_models_dir import serving_folder
from tests.tiny_models import tiny_model

SCORES = stored_results("bert-reranker")
BEST = np.argsort(-SCORES).tolist()


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return converted("bert-reranker", tmp_path_factory.mktemp("reranker"))


@pytest.fixture(scope="module")
def client(reranker):
    with serving(reranker, "-c", 128) as client:
        yield client


@pytest.mark.parametrize("route", ["/v1/rerank", "/v1/reranking", "/rerank", "/reranking"])
def test_both_request_shapes_give_the_best_first(client, route):
    reply = client.post(route, query=QUERY, documents=TEXTS, model="m")
    assert [result["index"] for result in reply["results"]] == BEST
    scores = [result["relevance_score"] for result in reply["results"]]
    np.testing.assert_allclose(scores, SCORES[BEST], atol=0.01)
    assert reply["model"] == "m" and reply["usage"]["prompt_tokens"] > 3 * len(QUERY.split())
    expected = [{"index": index, "score": score} for index, score in zip(BEST, scores, strict=True)]
    assert client.post(route, query=QUERY, texts=TEXTS) == expected


def test_the_options_of_each_shape(client):
    documents = [{"text": text} for text in TEXTS]
    (top,) = client.post("/rerank", query=QUERY, documents=documents, top_n=1, return_documents=True)[
        "results"
    ]
    assert top["document"] == documents[BEST[0]]
    first = client.post("/rerank", query=QUERY, texts=TEXTS, return_text=True, raw_scores=False)[0]
    assert first["text"] == TEXTS[BEST[0]]
    assert first["score"] == pytest.approx(1 / (1 + np.exp(-top["relevance_score"])))
    assert len(client.post("/rerank", query=QUERY, texts=["z " * 500], truncate=True)) == 1


def test_many_documents_each_get_the_score_that_they_would_alone(client):
    texts = [" ".join(TEXTS * 2)[i % 7 : 9 + i] for i in range(150)]
    scores = {item["index"]: item["score"] for item in client.post("/rerank", query=QUERY, texts=texts)}
    for index in range(0, 150, 13):
        assert client.post("/rerank", query=QUERY, texts=[texts[index]])[0]["score"] == scores[index]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"documents": ["a"]}, "query"),
        ({"query": 3, "documents": ["a"]}, "the query must be a string"),
        ({"query": "a"}, "either documents or texts"),
        ({"query": "a", "documents": ["a"], "texts": ["a"]}, "either documents or texts"),
        ({"query": "a", "documents": []}, "0 documents"),
        ({"query": "a", "documents": ["a"] * 2049}, "2049 documents"),
        ({"query": "a", "documents": ["a", ["b"]]}, "document 1 must be a string"),
        ({"query": "a", "documents": [{"text": "a", "image": "b"}]}, "document 0: only text"),
        ({"query": "a", "documents": ["a", "z " * 200]}, "document 1, with the query, has 204 tokens"),
        (
            {"query": "a", "documents": ["a", "z" * (2**20 + 1)]},
            "document 1: the text has 1048577 characters",
        ),
        ({"query": "z " * 200, "documents": ["a"]}, "the query's prompt has 203 tokens"),
        ({"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
    ],
)
def test_a_bad_request_names_its_fault_and_computes_nothing(client, body, message):
    n_steps = client.model.engine.scheduler.n_steps
    answer = client.ask("/v1/rerank", body)
    assert answer.status == 400 and message in answer.json["error"]["message"]
    assert client.model.engine.scheduler.n_steps == n_steps


def test_a_reranker_gives_no_embeddings(client):
    assert "/v1/rerank" in client.ask("/v1/embeddings", {"input": "a"}).json["error"]["message"]


def test_the_flag_needs_a_reranker(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", like="bert")
    with serving(path, "--reranking") as client, pytest.raises(UnsupportedError, match="not a reranker"):
        warm_up(client.model, client.server.settings)


def test_one_server_embeds_ranks_and_chats(tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    tiny_model(folder / "chat.gguf", "Q8_0")
    converted("bert-dense", tmp_path).rename(folder / "embedder.gguf")
    converted("bert-reranker", tmp_path).rename(folder / "reranker.gguf")
    with serving_folder(folder, "--reranking") as client:
        data = client.post("/v1/embeddings", model="embedder", input=TEXTS, embd_normalize=-1)["data"]
        np.testing.assert_allclose(
            [item["embedding"] for item in data], stored_results("bert-dense"), atol=0.01
        )
        assert client.post("/rerank", model="reranker", query=QUERY, texts=TEXTS)[0]["index"] == BEST[0]
        assert client.chat(HELLO, model="chat")["usage"]["completion_tokens"]
        refusal = client.ask("/rerank", {"model": "embedder", "query": QUERY, "texts": TEXTS})
        assert refusal.status == 400 and "not a reranker" in refusal.text
        bad = client.ask("/v1/embeddings", {"model": "embedder", "input": ["a", [10**6]]})
        assert bad.json["error"]["message"].startswith("input 1: token id 1000000")


def test_the_command_scores_each_line(reranker, capsys):
    def run(prompt, *flags):
        status = main(
            ["embedding", "-m", str(reranker), "-t", "1", "--pooling", "rank", "-p", prompt, *flags]
        )
        return status, *capsys.readouterr()

    lines = "\n".join(f"{QUERY}\t{text}" for text in TEXTS)
    np.testing.assert_allclose(
        json.loads(run(lines, "--embd-output-format", "array")[1]), SCORES[:, None], atol=0.01
    )
    assert run(lines)[1].splitlines()[2].startswith("rerank score 2:")
    status, _, error = run("a\tb\nc")
    assert status == 1 and "text 1 needs a query and a document" in error
