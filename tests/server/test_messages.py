"""`/v1/messages`. test_clients.py puts Anthropic's own client to it."""

import json
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refllm.errors import BackendError
from refllm.server.messages_request import MessagesRequest
from tests.server.serving import HELLO, WEATHER, call_text, serving

PATH = "/v1/messages"
SCHEMA = WEATHER["function"]["parameters"]
TOOL = {"name": "weather", "description": "Looks outside", "input_schema": SCHEMA}
QUIET = {"thinking": {"type": "disabled"}}


def without_ids(blocks):
    return [{name: value for name, value in block.items() if name != "id"} for block in blocks]


def test_thinking_text_and_calls_are_blocks_whole_and_streamed(agent):
    calls = call_text("weather", city="Paris") + "\n" + call_text("weather", city="Rome")
    agent.script.say(*[f"Hm, é.\n</think>\n\nI will look.\n{calls}"] * 2)
    whole = agent.post(PATH, messages=HELLO, tools=[TOOL])
    assert without_ids(whole["content"]) == [
        {"type": "thinking", "thinking": "Hm, é.", "signature": "unsigned"},
        {"type": "text", "text": "I will look."},
        {"type": "tool_use", "name": "weather", "input": {"city": "Paris"}},
        {"type": "tool_use", "name": "weather", "input": {"city": "Rome"}},
    ]
    assert (whole["type"], whole["role"], whole["stop_reason"]) == ("message", "assistant", "tool_use")

    answer = agent.ask(PATH, {"messages": HELLO, "tools": [TOOL], "stream": True})
    start, *middle, ending, _ = answer.events
    assert answer.event_names == [event["type"] for event in answer.events]
    one_block = ["content_block_start", "content_block_delta", "content_block_stop"]
    names = [name for name, _ in groupby(answer.event_names)]
    assert names == ["message_start", *one_block * 4, "message_delta", "message_stop"]
    blocks = []
    for event in middle:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        assert event["index"] == len(blocks) - 1
        for field, text in event.get("delta", {}).items():
            if field != "type":
                blocks[-1][field] = blocks[-1].get(field, "") + text
    for block in blocks[2:]:
        block["input"] = json.loads(block.pop("partial_json"))
    assert without_ids(blocks) == without_ids(whole["content"])
    assert ending["delta"] == {"stop_reason": "tool_use", "stop_sequence": None}
    assert ending["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    assert start["message"]["usage"] == ending["usage"] | {"output_tokens": 0}


def test_a_coding_agents_second_turn_is_the_chats_prompt_and_hits_the_prefix_cache(agent):
    def request(stamp, messages):
        header = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch={stamp};"
        cached = {"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}}
        tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
        return {"system": [{"type": "text", "text": header}, cached], "messages": messages, "tools": tools}

    def n_prompt(usage):
        return usage["input_tokens"] + usage["cache_read_input_tokens"]

    agent.script.say("Hm.\n</think>\n\n" + call_text("weather", city="Rome"), "\n</think>\n\nSunny.")
    first = agent.post(PATH + "?beta=true", **request("a5145", HELLO))
    call_id = first["content"][1]["id"]
    result = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": "Sun"}]}
    history = [
        *HELLO,
        {"role": "assistant", "content": first["content"]},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on"}]},
    ]
    second = agent.post(PATH, **request("0f3b2", history))
    assert (second["content"], second["stop_reason"]) == ([{"type": "text", "text": "Sunny."}], "end_turn")
    assert second["usage"]["cache_read_input_tokens"] > n_prompt(first["usage"]) - 20 > 100
    counted = agent.post(PATH + "/count_tokens", **request("77777", history))
    assert counted == {"input_tokens": n_prompt(second["usage"])}

    call = {"id": call_id, "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "system", "content": "You write code."},
        *HELLO,
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "Sun"},
        {"role": "user", "content": "Go on"},
    ]
    function = {"name": "weather", "description": "Looks outside", "parameters": SCHEMA}
    as_chat = agent.post(
        "/apply-template", messages=messages, tools=[{"type": "function", "function": function}]
    )
    assert agent.script.prompts[1] == as_chat["prompt"]


def test_images_documents_and_failed_tools_reach_the_chat():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain"}}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": [image], "is_error": True}
    messages = [{"role": "user", "content": blocks} for blocks in ([failed], [document], [image])]
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    error, title, text = ({"type": "text", "text": text} for text in ("Error:", "Notes", "Rain"))
    assert MessagesRequest.model_validate({"messages": messages}).messages == [
        {"role": "tool", "content": [error, part], "tool_call_id": "a"},
        {"role": "user", "content": [title, text, part]},
    ]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({"stop_sequences": ["two"]}, "one ", "stop_sequence", "two"),
        ({"max_tokens": 0}, "", "max_tokens", None),
        ({"stop_sequences": ["four"]}, "one two three", "end_turn", None),
    ],
)
def test_why_it_stopped(agent, fields, text, reason, sequence):
    agent.script.say("one two three")
    reply = agent.post(PATH, messages=HELLO, **QUIET, **fields)
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        text,
        reason,
        sequence,
    )


def test_a_prefill_is_continued_and_not_repeated(agent):
    agent.script.say("42.")
    reply = agent.post(PATH, messages=[*HELLO, {"role": "assistant", "content": "It is:"}])
    assert agent.script.prompts[0].endswith("It is:") and reply["content"] == [
        {"type": "text", "text": "42."}
    ]


def test_thinking_has_a_budget(thinker):
    thinking = {"type": "enabled", "budget_tokens": 0}
    reply = thinker.post(PATH, messages=HELLO, thinking=thinking, max_tokens=40, seed=0, ignore_eos=True)
    assert [block["type"] for block in reply["content"]] == ["text"]


def test_a_named_tool_is_the_one_that_is_called(client):
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    tools = [{"name": "nothing", "input_schema": {"type": "object"}}, TOOL]
    for seed in range(3):
        (call,) = client.post(PATH, messages=HELLO, tools=tools, tool_choice=choice, seed=seed)["content"]
        assert call["name"] == "weather" and call["input"]["city"] in ("Paris", "Rome")


def test_a_call_that_is_cut_short_is_still_a_message(agent):
    text = call_text("weather", city="Paris")
    agent.script.say(text)
    n_tokens = len(agent.model.tokenizer.encode(text[: text.index("ris")], add_special=False))
    assert (
        agent.post(PATH, messages=HELLO, tools=[TOOL], max_tokens=n_tokens, **QUIET)["stop_reason"]
        == "max_tokens"
    )


def test_structured_output_is_enforced(client):
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    (block,) = client.post(PATH, messages=HELLO, output_config=config, seed=0)["content"]
    assert json.loads(block["text"])["city"] in ("Paris", "Rome")


def test_every_error_has_anthropics_shape(agent, coder):
    def error_of(answer):
        assert answer.json["type"] == "error"
        return answer.status, answer.json["error"]["type"]

    with serving(coder, "--api-key", "k", "-c", 64) as client:
        key = {"X-Api-Key": "k"}
        assert error_of(client.ask(PATH, {"messages": HELLO})) == (401, "authentication_error")
        assert error_of(client.ask(PATH + "/batches", {}, key)) == (404, "not_found_error")
        assert error_of(client.ask(PATH, b"{", key)) == (400, "invalid_request_error")
        long = client.ask(PATH, {"messages": [{"role": "user", "content": "é" * 50}]}, key)
        assert error_of(long) == (400, "invalid_request_error")
        assert long.json["error"]["message"].startswith("prompt is too long: 1")
        assert "tokens > 64 maximum" in long.text
        full = client.ask(PATH, {"messages": HELLO, "ignore_eos": True}, key)
        assert full.json["stop_reason"] == "model_context_window_exceeded"
    agent.script.say(("Hm", BackendError("it broke")))
    answer = agent.ask(PATH, {"messages": HELLO, "stream": True})
    assert answer.event_names[-1] == "error"
    assert answer.events[-1] == {"type": "error", "error": {"type": "api_error", "message": "it broke"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": [], "system": "Hi"}, "at least one"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "messages[0].content[0]"),
        ({"stop_sequences": [1]}, "stop_sequences[0]"),
        ({"thinking": {"type": "enabled", "budget_tokens": "many"}}, "budget_tokens"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_a_bad_request(client, fields, cause):
    answer = client.ask(PATH, {"messages": HELLO} | fields)
    assert answer.status == 400 and cause in answer.json["error"]["message"]


_WORDS = "text image document tool_use tool_result thinking user assistant any tool enabled json_schema"
_KEYS = "type role content text name id input tool_use_id source input_schema budget_tokens format schema"
_VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", *_WORDS.split()]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS.split()), inner),
    max_leaves=8,
)
_FIELDS = st.sampled_from(["messages", "system", "tools", "tool_choice", "thinking", "output_config"])


@settings(max_examples=150)
@given(st.dictionaries(_FIELDS, _VALUES, min_size=1, max_size=2))
def test_no_value_in_any_field_is_a_server_error(client, fields):
    answer = client.ask(PATH, {"messages": HELLO, "max_tokens": 1} | fields)
    assert answer.status in (200, 400), answer.text
