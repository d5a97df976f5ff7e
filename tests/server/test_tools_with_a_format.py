"""With `tools` and a `response_format` together, the model chooses between a call and an answer."""

import pytest

from refllm.api import ChatOptions, ChatPrompt
from refllm.engine.grammar import matcher_for
from refllm.engine.vocabulary import TokenBytes
from refllm.text import sandbox
from tests.server.serving import WEATHER
from tests.text.replies import ASK, REPLIES, THINKING_SWITCH, TOKENIZER, TOOLS, small_template

SCHEMA = {"properties": {"note": {"type": "boolean"}}, "required": ["note"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
ANSWER = '{"note": true}'  # it starts as a call of Llama 3 does
VOCABULARY = TokenBytes(
    TOKENIZER.n_vocab,
    lambda token: TOKENIZER.piece(token, special=True),
    lambda text: TOKENIZER.encode(text, add_special=False),
    frozenset(TOKENIZER.control_tokens),
    frozenset([TOKENIZER.eos]),
    frozenset(),
)


def allows(template, text, **options):
    prompt = ChatPrompt(template, TOKENIZER, ASK, ChatOptions(tools=TOOLS, response_format=FORMAT, **options))
    matcher = matcher_for(prompt.grammar, VOCABULARY)
    for token in [*TOKENIZER.encode(text, parse_special=True), TOKENIZER.eos]:
        assert matcher.allows(token) == (token in matcher.allowed())
        if not matcher.allows(token):
            return False
        matcher.accept(token)
    return True


@pytest.mark.parametrize("style", REPLIES)
def test_a_reply_is_a_call_or_an_answer_and_nothing_else(style):
    template, header = small_template(style), "<|channel|>final<|message|>" * (style == "harmony")
    assert allows(template, REPLIES[style]) and allows(template, header + ANSWER)
    assert not allows(template, header + "Hello") and not allows(template, header + '{"note": 1}')
    assert not allows(template, REPLIES[style], tool_choice="none")
    assert not allows(template, header + ANSWER, tool_choice="required")


@pytest.mark.parametrize("reply", [REPLIES["hermes"], ANSWER])
def test_either_may_follow_thinking(reply):
    assert allows(small_template("hermes", THINKING_SWITCH), "Hm\n</think>\n\n" + reply, reasoning=True)


@pytest.mark.parametrize(("favoured", "reason"), [("<", "tool_calls"), ("{", "stop")])
def test_the_server_gives_whichever_the_model_starts(client, favoured, reason):
    body = {"tools": [WEATHER], "response_format": FORMAT, "parallel_tool_calls": False, "max_tokens": 200}
    assert client.chat(logit_bias={favoured: 100}, **body)["choices"][0]["finish_reason"] == reason


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/apply-template"])
def test_a_chat_is_rendered_once(client, route, monkeypatch):
    body = {"messages": [*ASK, {"role": "assistant", "content": "It"}], "tools": [WEATHER], "max_tokens": 1}
    client.post(route, **body)  # a template is probed on first use
    renders, render = [], sandbox.render
    monkeypatch.setattr(sandbox, "render", lambda *arguments: renders.append(1) or render(*arguments))
    client.post(route, **body)
    assert len(renders) == 1
