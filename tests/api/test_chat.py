import json

import pytest

from refllm.api import ChatOptions, GenerationOptions, LoadOptions, Sampling, TextModel
from refllm.errors import InvalidInputError
from tests.api.helpers import HELLO, NO_END, says
from tests.tiny_models import tiny_model
from tests.tiny_vocab import CHATML, spm_metadata

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA}}
ALWAYS_THINKS = CHATML + "<think>"
CAN_THINK = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"


def test_the_end_of_a_turn_stops_the_reply_and_is_not_in_it(llm):
    reply = llm.create_chat_completion(
        HELLO, logit_bias={2: 1e3}
    )  # <|im_end|>, which is not this model's EOS
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": ""}
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_a_stream_opens_with_the_role_and_closes_with_the_reason(llm):
    choices = [
        chunk["choices"][0] for chunk in llm.create_chat_completion(HELLO, grammar=says("Hi é"), stream=True)
    ]
    assert choices[0]["delta"] == {"role": "assistant"}
    assert "".join(choice["delta"]["content"] for choice in choices[1:-1]) == "Hi é"
    assert (choices[-1]["delta"], choices[-1]["finish_reason"]) == ({}, "stop")


@pytest.mark.parametrize(
    "response_format",
    [{"type": "json_object", "schema": SCHEMA}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}],
)
def test_response_format_is_enforced(llm, response_format):
    reply = llm.create_chat_completion(HELLO, response_format=response_format)
    assert json.loads(reply["choices"][0]["message"]["content"]) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize(
    "arguments",
    [
        {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "report"}}},
        {"functions": [TOOL["function"]], "function_call": {"name": "report"}},
    ],
)
def test_a_named_tool_is_called(load, arguments):
    choice = load(n_ctx=1024).create_chat_completion(HELLO, **arguments)["choices"][0]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "report")
    assert list(json.loads(call["function"]["arguments"])) == ["ok"]
    assert choice["message"]["function_call"] == call["function"]


@pytest.mark.parametrize(
    ("name", "expected"), [("llama-2", b"[INST] Hello [/INST]"), ("vicuna", b"USER: Hello\nASSISTANT:")]
)
def test_chat_format_names_a_built_in_template(load, name, expected):
    given, changed = load(chat_format=name), load(chat_format="chatml-function-calling")
    changed.chat_format = name
    for llm in (given, changed):
        llm.create_chat_completion(HELLO, max_tokens=1)
        assert llm.detokenize(llm.eval_tokens) == expected


def test_a_file_with_no_template_is_told_its_fallback_once(load, tmp_path, caplog):
    llm = load(tiny_model(tmp_path / "m.gguf", metadata=spm_metadata()))
    for _ in range(2):
        llm.create_chat_completion(HELLO, max_tokens=1)
    assert caplog.text.count("no chat template; using the built-in 'llama2'") == 1
    assert b"[INST] Hello [/INST]" in llm.detokenize(llm.eval_tokens)


def reply(path, template, text=None, messages=HELLO, **options):
    with TextModel(path, LoadOptions(backend="reference", chat_template=template)) as model:
        letters = dict.fromkeys(range(100, 126), 30.0)
        sampling = Sampling(
            temperature=0,
            logit_bias={} if text else letters | {0: 0.0 if "response_format" in options else NO_END[0]},
        )
        generation = GenerationOptions(sampling=sampling, max_tokens=40, grammar=text and says(text).grammar)
        return model.generate(model.chat_prompt(messages, ChatOptions(**options)), generation).wait()


def test_thinking_is_kept_apart_unless_the_format_is_none(path):
    text = "<think>hm</think>Hi"
    assert reply(path, CAN_THINK, text).message == {
        "role": "assistant",
        "content": "Hi",
        "reasoning_content": "hm",
    }
    assert reply(path, CAN_THINK, text, reasoning_format="none").message["content"] == text


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_budget_closes_the_thinking(path, budget):
    generation = reply(path, ALWAYS_THINKS, reasoning_budget=budget)
    assert generation.tokens.index(383) == len(generation.message.get("reasoning_content", "")) == budget
    assert len(generation.message["content"]) == 39 - budget


def test_a_budget_can_have_last_words(path):
    message = reply(path, ALWAYS_THINKS, reasoning_budget=2, reasoning_budget_message=" Enough.").message
    assert message["reasoning_content"][2:] == " Enough."


def test_reasoning_can_be_turned_off_with_or_without_the_templates_help(path):
    assert reply(path, CAN_THINK, reasoning=False).prompt[-2:] == [382, 383]
    assert 382 not in reply(path, CAN_THINK, reasoning=True).prompt
    assert reply(path, ALWAYS_THINKS, reasoning=False).tokens[0] == 383


def test_a_response_format_waits_for_the_thinking_to_end(path):
    json_format = {"type": "json_object", "schema": SCHEMA}
    message = reply(path, ALWAYS_THINKS, reasoning_budget=3, response_format=json_format).message
    assert message["reasoning_content"].isalpha() and list(json.loads(message["content"])) == ["ok"]


def test_an_assistants_message_can_be_continued(path):
    begun = [*HELLO, {"role": "assistant", "content": "ab"}]
    generation = reply(path, ALWAYS_THINKS, "cd", begun, continue_final_message=True)
    assert generation.prompt[-7:] == [382, 13, 383, 13, 13, 100, 101]
    assert generation.message == {"role": "assistant", "content": "cd"}
    with pytest.raises(InvalidInputError, match="assistant"):
        reply(path, CHATML, continue_final_message=True)
