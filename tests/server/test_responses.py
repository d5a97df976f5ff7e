"""`/v1/responses`, read by OpenAI's own client and checked against its types."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from refllm.errors import BackendError
from refllm.server.responses_request import ResponsesRequest
from tests.server.serving import HELLO, WEATHER, call_text

PATH = "/v1/responses"
TOOL = {"type": "function", **WEATHER["function"], "description": "Looks outside"}
CHAT_TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Looks outside", "parameters": TOOL["parameters"]},
}
TWO_CALLS = call_text("weather", city="Paris") + "\n" + call_text("weather", city="Rome")


@pytest.fixture(scope="module")
def sdk(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="none", max_retries=0) as client:
        yield client.responses


def summary(output):
    return [
        (item["name"], json.loads(item["arguments"]))
        if item["type"] == "function_call"
        else (item["type"], item["content"][0]["text"])
        for item in output
    ]


def test_thinking_text_and_calls_are_items_whole_and_streamed(agent):
    agent.script.say(*[f"Hm, é.\n</think>\n\nI will look.\n{TWO_CALLS}"] * 2)
    whole = agent.post(PATH, input="Weather?", tools=[TOOL])
    assert summary(whole["output"]) == [
        ("reasoning", "Hm, é."),
        ("message", "I will look."),
        ("weather", {"city": "Paris"}),
        ("weather", {"city": "Rome"}),
    ]
    response = Response.model_validate(whole)
    assert response.status == "completed" and response.output[2].call_id != response.output[3].call_id
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 12 < response.usage.output_tokens

    answer = agent.ask(PATH, {"input": "Weather?", "tools": [TOOL], "stream": True})
    events = answer.events
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert answer.event_names == [event["type"] for event in events] and "[DONE]" not in answer.text
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert answer.event_names[:2] == ["response.created", "response.in_progress"]
    assert answer.event_names[-1] == "response.completed"
    output = events[-1]["response"]["output"]
    assert summary(output) == summary(whole["output"])
    for index, item in enumerate(output):
        first, *middle, last = (event for event in events if event.get("output_index") == index)
        assert (first["type"], first["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (last["type"], last["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        text = "".join(event.get("delta", "") for event in middle)
        assert text == (item["arguments"] if "arguments" in item else item["content"][0]["text"])


def test_an_agents_second_turn_is_the_chats_prompt_and_hits_the_prefix_cache(agent, sdk):
    agent.script.say("Hm.\n</think>\n\n" + TWO_CALLS, "\n</think>\n\nSunny.")
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}]
    request = {"model": "any", "instructions": "Be brief.", "tools": [TOOL, {"type": "web_search"}]}
    with sdk.stream(input=history, **request) as stream:
        first = stream.get_final_response()
    calls = first.output[1:]
    history += [item.model_dump() for item in first.output]
    history += [{"type": "function_call_output", "call_id": c.call_id, "output": "Sun"} for c in calls]
    second = sdk.create(input=history, **request)
    assert second.output_text == "Sunny."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 20
    assert sdk.input_tokens.count(input=history, **request).input_tokens == second.usage.input_tokens

    made = [{"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": made},
        *({"role": "tool", "tool_call_id": c.call_id, "content": "Sun"} for c in calls),
    ]
    as_chat = agent.post("/apply-template", messages=messages, tools=[CHAT_TOOL])
    assert agent.script.prompts[1] == as_chat["prompt"]


def test_images_and_earlier_thinking_reach_the_chat():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"role": "user", "content": [image]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
    ]
    parts = [{"type": "image_url", "image_url": {"url": image["image_url"]}}]
    assert ResponsesRequest.model_validate({"input": items}).messages == [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": "No."}], "reasoning_content": "Hm."},
        {"role": "tool", "content": parts, "tool_call_id": "a"},
    ]


def test_a_last_message_of_the_assistant_is_a_finished_turn(agent):
    agent.script.say("More.")
    agent.post(PATH, input=[*HELLO, {"role": "assistant", "content": "Hi"}], reasoning={"effort": "none"})
    assert agent.script.prompts[0].endswith("Hi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_a_function_in_a_namespace_comes_back_with_it(agent):
    agent.script.say("\n</think>\n\n" + call_text("sky__weather", city="Rome"))
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [TOOL]}]
    (call,) = agent.post(PATH, input="Hi", tools=tools)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_call_can_be_forced(client, choice):
    reply = client.post(PATH, input="Hi", tools=[TOOL], tool_choice=choice, parallel_tool_calls=False, seed=1)
    assert summary(reply["output"]) in ([("weather", {"city": city})] for city in ("Paris", "Rome"))


def test_structured_output_is_enforced(client):
    class Verdict(BaseModel):
        sunny: bool

    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none") as sdk:
        reply = sdk.responses.parse(model="any", input="Hi", text_format=Verdict, temperature=0)
    assert isinstance(reply.output_parsed, Verdict)


def test_the_token_limit_leaves_it_incomplete_and_logprobs_are_the_chats(client):
    shared = {"temperature": 0, "top_logprobs": 2, "grammar": "root ::= [a-z]+", "ignore_eos": True}
    last = client.post(PATH, input="Hello", max_output_tokens=5, stream=True, **shared)[-1]
    response = Response.model_validate(last["response"])
    assert (last["type"], response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (response.output[0].status, response.usage.output_tokens) == ("incomplete", 5)
    (choice,) = client.chat(max_tokens=5, logprobs=True, **shared)["choices"]
    assert response.output_text == choice["message"]["content"]
    found = [entry.logprob for entry in response.output[0].content[0].logprobs]
    assert found == [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_a_failure_in_mid_stream_is_an_error_event(agent, sdk):
    agent.script.say(*[("Hm", BackendError("it broke"))] * 2)
    with pytest.raises(openai.APIError, match="it broke"):
        list(sdk.create(model="any", input="Hi", stream=True))
    events = agent.post(PATH, input="Hi", stream=True)
    error, failed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events[-2:])
    assert (error.type, failed.response.status, failed.response.error.message) == (
        "error",
        "failed",
        "it broke",
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": None}, "input is required"),
        ({"input": [{"id": "msg_1"}]}, "input[0] refers to a stored item"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0] must be"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"max_output_tokens": "many"}, "max_output_tokens"),
        ({"text": {"format": {"type": "xml"}}}, "text.format"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"n": 2}, "n is not supported"),
        ({"extra_params": {"top_k": "all"}}, "top_k"),
    ],
)
def test_a_bad_request(client, fields, cause):
    answer = client.ask(PATH, {"input": "Hi"} | fields)
    assert answer.status == 400 and cause in answer.json["error"]["message"]


def test_too_long_an_input_has_the_code_that_agents_look_for(sdk):
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size") as caught:
        sdk.create(model="any", input="é" * 3000)
    assert caught.value.code == "context_length_exceeded"


_WORDS = "message function_call function_call_output reasoning input_text function namespace user assistant"
_KEYS = "type role content text name call_id arguments output summary tools format namespace mode"
_VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", *_WORDS.split()]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS.split()), inner),
    max_leaves=8,
)
_FIELDS = st.sampled_from(["input", "instructions", "tools", "tool_choice", "text", "reasoning", "include"])


@settings(max_examples=150)
@given(st.dictionaries(_FIELDS, _VALUES, min_size=1, max_size=2))
def test_no_value_in_any_field_is_a_server_error(client, fields):
    answer = client.ask(PATH, {"input": "Hi", "max_output_tokens": 1} | fields)
    assert answer.status in (200, 400), answer.text
