"""llama-server's own endpoints."""

import shutil
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from refllm.api import Piece
from refllm.server.line_limits import LineLimits
from tests.server.serving import HELLO, answer_on, saying, serving, slowed, until
from tests.tiny_models import tiny_model
from tests.tiny_vocab import spm_metadata


def metrics(client):
    families = text_string_to_metric_families(client.ask("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_a_streamed_completion_adds_up_to_the_whole_one(client):
    whole = client.complete(n_probs=2, grammar=saying("Hi"), return_tokens=True)
    *parts, last = client.complete(n_probs=2, grammar=saying("Hi"), stream=True)
    assert "".join(part["content"] for part in parts) == whole["content"] != ""
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert [p for part in parts for p in part.get("completion_probabilities", [])] == whole[
        "completion_probabilities"
    ]
    assert not any(part["stop"] for part in parts)
    assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", len(whole["tokens"]))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, ("one two", "eos", "")),
        ({"stop": ["tw"]}, ("one ", "word", "tw")),
        ({"n_predict": 0}, ("", "limit", "")),
    ],
)
def test_a_completion_says_why_it_ended(client, body, expected):
    result = client.complete(grammar=saying("one two"), **{"n_predict": -1} | body)
    assert (result["content"], result["stop_type"], result["stopping_word"]) == expected


def test_sampling_fields_reach_the_sampler(client):
    fields = {
        "top_k": 7,
        "min_p": 0.25,
        "repeat_penalty": 1.5,
        "dry_multiplier": 0.5,
        "mirostat": 2,
        "seed": 0,
    }
    settings = client.complete(samplers="kt", **fields)["generation_settings"]
    assert settings | fields == settings and settings["samplers"] == ["top_k", "temperature"]
    hot = {"temperature": 5, "seed": 1, "min_p": 0}
    assert client.complete(top_k=1, **hot)["content"] == client.complete()["content"]
    assert client.complete(top_k=40, **hot)["content"] != client.complete()["content"]


def test_logit_bias_takes_ids_texts_and_bans(client):
    (x,) = client.post("/tokenize", content="x")["tokens"]
    for bias in ({str(x): 100}, {"x": 100}, [[x, 100]], [["x", 100]]):
        assert client.complete(logit_bias=bias)["content"] == "x" * 8
    favourite = client.complete(return_tokens=True)["tokens"][0]
    assert favourite not in client.complete(return_tokens=True, logit_bias=[[favourite, False]])["tokens"]


def test_several_prompts_give_a_list_and_ids_mix_with_text(client):
    results = client.complete(["Hello", [1, "user", 2]])
    assert [(r["index"], r["prompt"]) for r in results] == [(0, "Hello"), (1, "<|im_start|>user<|im_end|>")]


def test_progress_is_reported_while_the_prompt_is_read(client):
    events = client.complete([5] * 700, stream=True, return_progress=True, cache_prompt=False)
    progress = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    assert [(p["processed"], p["total"]) for p in progress] == [(0, 700), (512, 700), (700, 700)]


def test_tokenize_and_detokenize(client):
    text = "<|im_start|>é"
    assert client.post("/tokenize", content=text, with_pieces=True)["tokens"] == [
        {"id": 1, "piece": "<|im_start|>"},
        {"id": 3 + 0xC3, "piece": [0xC3]},
        {"id": 3 + 0xA9, "piece": [0xA9]},
    ]
    plain = client.post("/tokenize", content=text, parse_special=False)["tokens"]
    assert 1 not in plain and client.post("/detokenize", tokens=plain) == {"content": text}


def test_an_applied_template_completes_with_one_bos(tmp_path):
    path = tiny_model(tmp_path / "spm.gguf", "Q8_0", metadata=spm_metadata())
    with serving(path, "--chat-template", "{{ bos_token }}{{ messages[0].content }}") as client:
        prompt = client.post("/apply-template", messages=HELLO)["prompt"]
        assert client.complete(prompt)["prompt"] == "<s> Hello"
        refused = client.ask("/infill", {"input_prefix": "a", "input_suffix": "b"})
        assert refused.status == 400 and "fill-in-the-middle" in refused.text


def test_infill_as_an_editor_sends_it(client):
    request = {
        "input_prefix": "def f():\n",
        "prompt": "    ",
        "input_suffix": "\nf()<|fim_middle|>",
        "input_extra": [{"filename": "a.py", "text": "import os\n", "time": [1, 2]}],
        "n_predict": 16,
        "n_indent": 4,
        "top_k": 40,
        "top_p": 0.9,
        "samplers": ["top_k", "top_p", "infill"],
        "cache_prompt": True,
        "id_slot": 0,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 1000,
    }
    warming = client.post("/infill", **request | {"n_predict": 0, "samplers": []})
    assert warming["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nimport os\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n    <|fim_suffix|>\nf()<|fim_middle|><|fim_middle|>"
    )
    as_markers = client.post("/tokenize", content=warming["prompt"])["tokens"]
    assert warming["tokens_evaluated"] > len(as_markers)  # the marker in the suffix stayed text

    result = client.post("/infill", response_fields=["content", "timings/prompt_n", "no/such"], **request)
    assert set(result) == {"content", "timings/prompt_n"} and result["timings/prompt_n"] == 1


def test_infill_cuts_long_files_to_fit(client):
    text = "".join(f"line {i}\n" for i in range(2000))
    result = client.post(
        "/infill",
        input_prefix=text,
        input_suffix=text,
        input_extra=[{"text": text}],
        n_predict=64,
        ignore_eos=True,
    )
    assert result["tokens_predicted"] == 64
    assert (
        "line 1999\n<|file_sep|>" in result["prompt"]
        and "line 1999\n<|fim_suffix|>line 0\n" in result["prompt"]
    )


def test_n_indent_ends_a_suggestion_with_its_block(client):
    body = {"grammar": saying("a\n    b\n\n    c\n  d\n    e"), "n_indent": 4, "n_predict": -1}
    result, events = client.complete(**body), client.complete(stream=True, **body)
    assert (result["content"], result["stop_type"]) == ("a\n    b\n\n    c\n  ", "limit")
    assert "".join(event["content"] for event in events) == result["content"]


def test_the_time_limit_waits_for_the_end_of_a_line():
    limits = LineLimits(0, max_ms=1)
    limits(Piece("a"))
    time.sleep(0.01)
    assert [limits(Piece(text)).text for text in ("b", "c\n", "d")] == ["b", "c\n", ""] and limits.reached


def test_props_describe_the_server(client):
    props = client.ask("/props").json
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (16, 1024)
    assert (props["model_alias"], props["eos_token"]) == ("tiny", "<|endoftext|>")
    assert props["chat_template"] == client.model.template.source


def test_a_file_name_that_is_not_utf_8_is_no_error(coder, tmp_path):
    try:
        path = shutil.copy(coder, tmp_path / "caf\udce9.gguf")
    except OSError:
        assert sys.platform != "linux"
        pytest.skip("macOS and Wine cannot store such a name")
    with serving(path) as client:
        assert client.ask("/props").json["model_alias"] == client.chat()["model"] == "caf?.gguf"


def test_metrics_count_what_was_computed(client):
    before = metrics(client)
    client.complete([7] * 20, cache_prompt=False, ignore_eos=True)
    client.complete([7] * 20, ignore_eos=True)
    after = metrics(client)
    names = ("prompt_tokens_total", "prompt_tokens_cached_total", "tokens_predicted_total")
    assert [after[f"llamacpp:{name}"] - before[f"llamacpp:{name}"] for name in names] == [21, 19, 16]


def test_slots_show_the_load_but_nobodys_text(coder):
    with serving(coder, "-np", 1) as client, slowed(client.model):
        body = {"prompt": "secret", "stop": ["secret"], "ignore_eos": True, "top_k": 3}
        connections = [client.send("/completion", body) for _ in range(2)]
        until(
            lambda: (
                metrics(client)["llamacpp:requests_deferred"]
                == metrics(client)["llamacpp:requests_processing"]
                == 1
            )
        )
        answer = client.ask("/slots")
        assert [(slot["is_processing"], slot["params"]["top_k"]) for slot in answer.json] == [(True, 3)]
        assert "secret" not in answer.text and client.ask("/slots?fail_on_no_slot=1").status == 503
        client.server.close()
        assert [answer_on(connection).status for connection in connections] == [503, 503]


def test_drafts_are_counted_and_change_no_text(coder):
    line = "for i in range(10): print(i, i * i, i * i * i)\n"
    body = {"input_prefix": line * 2, "input_suffix": "", "grammar": saying(line), "temperature": 0}
    with serving(coder, "--spec-type", "ngram-simple") as client:
        drafted, plain = (client.post("/infill", **body, **cap) for cap in ({}, {"speculative.n_max": 0}))
        assert drafted["content"] == plain["content"] == line and "draft_n" not in plain["timings"]
        assert (
            metrics(client)["llamacpp:spec_decode_num_draft_tokens_total"]
            == drafted["timings"]["draft_n"]
            > 0
        )
