"""Fields as front ends and agents really send them, which llama-server accepts."""

import numpy as np
import pytest

from tests.server.serving import HELLO, saying, serving


def test_sillytaverns_defaults_give_free_text(client):
    samplers = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    fields = {"json_schema": {}, "grammar": "", "adaptive_target": -0.01, "adaptive_decay": 0.9}
    reply = client.complete(samplers=[*samplers, "adaptive_p"], **fields)
    assert reply["content"] == client.complete()["content"]
    assert reply["generation_settings"]["adaptive_target"] == -0.01
    assert client.complete(json_schema={}, grammar=saying("Yes"))["content"] == "Yes"
    assert client.complete(json_schema={})["content"].startswith("{")


@pytest.mark.parametrize("described", [{}, {"json_schema": {"name": "anything"}}])
def test_a_json_schema_format_with_no_schema_is_any_object(client, described):
    reply = client.chat(response_format={"type": "json_schema"} | described)
    assert reply["choices"][0]["message"]["content"].startswith("{")


def test_a_refusal_in_the_history_is_text(client):
    def prompt(**fields):
        return client.post("/apply-template", messages=[*HELLO, {"role": "assistant"} | fields, *HELLO])

    expected = prompt(content="No.")
    assert prompt(content=[{"type": "refusal", "refusal": "No."}]) == expected
    assert prompt(content=None, refusal="No.") == expected


def test_a_prompt_may_be_an_object(client):
    assert client.complete({"prompt_string": "Once upon"})["content"] == client.complete()["content"]


def test_thinking_is_on_unless_it_is_turned_off(coder):
    template = "{{ messages[0].content }} {{ enable_thinking }}"
    for flags, default in (((), "True"), (("--reasoning", "off"), "False")):
        with serving(coder, "--chat-template", template, *flags) as client:
            assert client.post("/apply-template", messages=HELLO)["prompt"] == f"Hello {default}"
            for on in (True, False):
                assert (
                    client.post("/apply-template", messages=HELLO, enable_thinking=on)["prompt"]
                    == f"Hello {on}"
                )


@pytest.mark.parametrize(("p", "order", "size"), [(0, np.inf, 32760), (1, 1, 1), (2, 2, 1), (500, 500, 1)])
def test_embeddings_take_any_norm(client, p, order, size):
    def vector(p):
        return np.array(client.post("/v1/embeddings", input="Hi", embd_normalize=p)["data"][0]["embedding"])

    raw = vector(-1) / np.abs(vector(-1)).max()
    np.testing.assert_allclose(vector(p), size * raw / np.linalg.norm(raw, order), rtol=1e-5)


def test_an_input_that_is_too_long_can_be_truncated_and_keeps_its_closing_token(coder):
    with serving(coder, "-c", 32, "--truncate-embeddings") as client:
        tokens, closing = list(range(10, 60)), client.model.tokenizer.eos
        cut = client.post("/v1/embeddings", input=[tokens, [*tokens, closing]])
        assert cut == client.post("/v1/embeddings", input=[tokens[:32], [*tokens[:31], closing]])
        refused = client.ask("/v1/embeddings", {"input": ["a", tokens], "truncate": False})
        assert refused.status == 400 and "input 1 has 50 tokens" in refused.text
