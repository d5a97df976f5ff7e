"""The endpoints that OpenAI defines, through its own package where that can show the behaviour."""

import json
import math
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from refllm.api import GenerationOptions, Sampling
from refllm.server.warm_up import warm_up
from tests.real_models import smollm2
from tests.server.serving import CHAT, HELLO, LETTERS, WEATHER, joined, saying, serving
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package, of plain completions
GREEDY = {"model": "any name", "temperature": 0}


@pytest.fixture(scope="module")
def api(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as api:
        yield api


def test_a_chat_is_what_the_model_generates_whole_or_streamed(api, client):
    prompt = client.model.chat_prompt(HELLO)
    options = GenerationOptions(sampling=Sampling(temperature=0), max_tokens=12)
    expected = client.model.generate(prompt, options).wait().text
    reply = api.chat.completions.create(messages=HELLO, max_completion_tokens=12, **GREEDY)
    chunks = list(api.chat.completions.create(messages=HELLO, max_tokens=12, stream=True, **GREEDY))

    assert expected and reply.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt.tokens), 12)
    assert reply.model == "tiny" and reply.system_fingerprint == chunks[0].system_fingerprint != ""
    assert reply.timings["predicted_n"] == chunks[-1].timings["predicted_n"] == 12


def test_the_model_is_listed_under_its_alias(api):
    assert [(model.id, model.aliases) for model in api.models.list()] == [("tiny", ["tiny", "small"])]
    assert api.models.retrieve("org/other").id == "tiny"


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
@pytest.mark.parametrize("include_usage", [False, True])
def test_a_usage_chunk_comes_only_when_asked_for(client, path, include_usage):
    body = {"messages": HELLO, "prompt": "Hi", "max_tokens": 3, "ignore_eos": True, "stream": True}
    answer = client.ask(path, body | {"stream_options": {"include_usage": include_usage}})
    *others, last = answer.events
    assert answer.text.endswith("data: [DONE]\n\n")
    assert all(event["choices"] and not event.get("usage") for event in others)
    assert (last["choices"] == []) == include_usage
    assert not include_usage or last["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_token_limits_are_exact(client, limit):
    assert client.chat(max_tokens=limit, ignore_eos=True)["usage"]["completion_tokens"] == limit
    assert len(client.complete(n_predict=limit, ignore_eos=True, return_tokens=True)["tokens"]) == limit


def test_content_parts_make_the_same_prompt_as_strings(client):
    roles = ["system", "user", "assistant", "tool", "user"]
    plain = [{"role": role, "content": "Hi"} for role in roles]
    parts = [{"role": role, "content": [{"type": "text", "text": "Hi"}]} for role in roles]
    assert client.post("/apply-template", messages=parts) == client.post("/apply-template", messages=plain)
    assert client.chat(parts)["choices"] == client.chat(plain)["choices"]


def test_an_image_without_a_projector_is_a_bad_request(api):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="image"):
        api.chat.completions.create(messages=[{"role": "user", "content": [image]}], **GREEDY)


def test_a_forced_call_and_its_result_go_back_encoded_once(api, client):
    choice = {"type": "function", "function": {"name": "weather"}}
    first = api.chat.completions.create(messages=HELLO, tools=[WEATHER], tool_choice=choice, **GREEDY)
    message, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
    city = json.loads(call.function.arguments)["city"]
    assert (first.choices[0].finish_reason, message.content) == ("tool_calls", None)
    assert city in ("Paris", "Rome")

    messages = [*HELLO, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    prompt = client.post("/apply-template", messages=messages, tools=[WEATHER])["prompt"]
    assert prompt.count(f'{{"city": "{city}"}}') == 1 and "\\" not in prompt and "sunny" in prompt
    second = api.chat.completions.create(messages=messages, tools=[WEATHER], max_tokens=2, **GREEDY)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_streamed_calls_add_up_and_content_is_never_null(api, client):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    grammar = saying(f"Let me look.\n{call % 'Paris'}\n{call % 'Rome'}")
    with api.chat.completions.stream(
        messages=HELLO, tools=[WEATHER], extra_body={"grammar": grammar}, **GREEDY
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    assert [json.loads(c.function.arguments)["city"] for c in choice.message.tool_calls] == ["Paris", "Rome"]

    events = client.chat(tools=[WEATHER], grammar=grammar, stream=True, max_tokens=None, return_progress=True)
    assert all(isinstance(event["choices"][0]["delta"].get("content", ""), str) for event in events)


def test_structured_output_parses(api):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        court: Literal["high", "low"]

    reply = api.chat.completions.parse(messages=HELLO, response_format=Verdict, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_an_unenforceable_strict_schema_is_a_bad_request(api):
    schema = {"name": "x", "strict": True, "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        api.chat.completions.create(
            messages=HELLO, response_format={"type": "json_schema", "json_schema": schema}, **GREEDY
        )


def test_choices_count_up_from_the_seed(client):
    settings = {"temperature": 1.5, "grammar": LETTERS, "ignore_eos": True}
    alone = [client.chat(seed=seed, **settings)["choices"][0]["message"]["content"] for seed in (5, 6, 7)]
    reply, events = client.chat(seed=5, n=3, **settings), client.chat(seed=5, n=3, stream=True, **settings)
    assert len(set(alone)) == 3
    assert [choice["message"]["content"] for choice in reply["choices"]] == alone
    assert [joined(events, index=index) for index in range(3)] == alone
    assert reply["usage"]["completion_tokens"] == 24
    assert reply["usage"]["prompt_tokens"] == client.chat()["usage"]["prompt_tokens"]


def test_chat_logprobs_spell_the_reply_and_rank_the_alternatives(api):
    request = {"messages": HELLO, "max_tokens": 6, "logprobs": True, "top_logprobs": 3, **GREEDY}
    choice = api.chat.completions.create(**request).choices[0]
    entries = choice.logprobs.content
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert len(entries) == 6 and spelled.startswith(choice.message.content)
    for entry in entries:
        ranked = [other.logprob for other in entry.top_logprobs]
        assert len(ranked) == 3 and ranked == sorted(ranked, reverse=True) and entry.logprob == ranked[0] < 0
    streamed = [chunk.choices[0].logprobs for chunk in api.chat.completions.create(stream=True, **request)]
    assert [entry for part in streamed if part for entry in part.content] == entries


def test_echo_scores_the_prompt(api, client):
    text = "Hello world, the capital"
    reply = api.completions.create(prompt=text, echo=True, logprobs=1, max_tokens=1, **GREEDY)
    first, *rest = reply.choices[0].logprobs.token_logprobs
    assert reply.choices[0].text.startswith(text) and len(rest) == reply.usage.prompt_tokens
    assert first is None and all(map(math.isfinite, rest))

    *start, last = client.post("/tokenize", content=text)["tokens"]
    forced = client.complete(start, n_predict=1, n_probs=1, logit_bias=[[last, 1000]])
    assert forced["completion_probabilities"][0]["logprob"] == pytest.approx(rest[-2])


def test_prompts_come_as_texts_ids_or_lists_of_either(api, client):
    def texts(prompt):
        return [c.text for c in api.completions.create(prompt=prompt, max_tokens=5, **GREEDY).choices]

    one, two = (client.post("/tokenize", content=text)["tokens"] for text in ("Hello", "Once"))
    assert texts(["Hello", "Once"]) == texts([one, two]) == texts("Hello") + texts(two)
    assert texts("Hello") != texts("Once")


def test_no_part_of_a_stop_string_is_sent(client):
    body = {"prompt": "A B C", "grammar": saying("I J K L M N"), "stop": "K L M"}
    events = client.post("/v1/completions", stream=True, **body)
    assert "".join(event["choices"][0]["text"] for event in events) == "I J "
    choice = client.post("/v1/completions", **body)["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("I J ", "stop")


def test_characters_that_span_tokens_arrive_whole(client):
    assert joined(client.chat(grammar=saying("🦙歪"), stream=True, max_tokens=20)) == "🦙歪"
    assert joined(client.chat(grammar=saying("🦙歪"), stream=True, max_tokens=5)) == "🦙"


def test_a_suffix_makes_a_fill_in_the_middle_prompt(api, client):
    expected = client.complete("<|fim_prefix|>a =<|fim_suffix|>\nb<|fim_middle|>")["content"]
    assert (
        api.completions.create(prompt="a =", suffix="\nb", max_tokens=8, **GREEDY).choices[0].text == expected
    )


def test_thinking_goes_to_reasoning_content(thinker):
    body = {"grammar": saying("Yes."), "reasoning_budget_tokens": 4, "max_tokens": 40}
    message = thinker.chat(**body)["choices"][0]["message"]
    events = thinker.chat(stream=True, **body)
    assert message["content"] == joined(events) == "Yes."
    assert message["reasoning_content"] == joined(events, "reasoning_content") != ""
    unsorted = thinker.chat(reasoning_format="none", **body)["choices"][0]["message"]
    assert unsorted["content"].endswith("</think>Yes.") and "reasoning_content" not in unsorted


@pytest.mark.parametrize(
    "off", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_a_request_can_turn_thinking_off(thinker, off):
    assert thinker.post("/apply-template", messages=HELLO, **off)["prompt"].endswith("</think>\n\n")
    message = thinker.chat(grammar=saying("Yes."), **off)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Yes."}


def test_a_last_assistant_message_is_continued(client):
    messages = [*HELLO, {"role": "assistant", "content": "Once upon"}]
    prompt = client.post("/apply-template", messages=messages)["prompt"]
    assert prompt.endswith("<|im_start|>assistant\nOnce upon")
    rest = client.complete(prompt)["content"]
    assert client.chat(messages)["choices"][0]["message"]["content"] == "Once upon" + rest
    assert joined(client.chat(messages, stream=True)) == rest


@pytest.mark.parametrize(
    ("begun", "rest", "reasoning_format", "expected"),
    [
        ({"content": "<think>\nLet"}, " me</think>So", "auto", ("Let me", "So")),
        ({"reasoning_content": "Let"}, " me</think>So", "auto", ("Let me", "So")),
        ({"content": "<think>\nLet me\n</think>\n\nSo"}, " on", "auto", ("Let me", "So on")),
        ({"content": "<think>\nLet"}, " me</think>So", "none", (None, "<think>\nLet me</think>So")),
    ],
)
def test_a_whole_message_repeats_each_part_of_its_prefill_in_its_own_field(
    agent, begun, rest, reasoning_format, expected
):
    agent.script.say(rest)
    reply = agent.chat(
        [*HELLO, {"role": "assistant", **begun}], max_tokens=40, reasoning_format=reasoning_format
    )
    message = reply["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == expected


def test_embeddings_are_the_models_in_either_encoding(api, client):
    texts = [f"text number {i}" for i in range(20)]
    expected = np.array([client.model.embed(text).result() for text in texts])
    for encoding in ({}, {"encoding_format": "float"}):  # the package asks for base64 by default
        reply = api.embeddings.create(model="m", input=texts, **encoding)
        np.testing.assert_allclose([entry.embedding for entry in reply.data], expected, atol=1e-6)
    assert reply.usage.prompt_tokens == sum(len(client.model.tokenize(text)) for text in texts)

    short = api.embeddings.create(model="m", input=texts[0], dimensions=16).data[0].embedding
    np.testing.assert_allclose(short, expected[0, :16] / np.linalg.norm(expected[0, :16]), atol=1e-6)
    (native,) = client.post("/embedding", content=texts[0])
    np.testing.assert_allclose(native["embedding"], expected[:1], atol=1e-6)


def test_an_encoder_serves_embeddings_and_refuses_to_generate(tmp_path):
    with serving(tiny_model(tmp_path / "bert.gguf", "Q8_0", like="bert")) as client:
        warm_up(client.model, client.server.settings)
        data = client.post("/v1/embeddings", input=["Hello world", "the weather"])["data"]
        np.testing.assert_allclose(
            data[1]["embedding"], client.model.embed("the weather").result(), atol=1e-6
        )
        assert client.ask(CHAT, {"messages": HELLO}).status == 400


@pytest.mark.real
def test_a_real_models_second_turn_starts_from_all_of_the_first():
    with serving(smollm2()) as client, openai.OpenAI(base_url=f"{client.url}/v1", api_key="none") as api:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        first = api.chat.completions.create(messages=messages, max_tokens=60, **GREEDY)
        assert "Paris" in first.choices[0].message.content
        messages += [first.choices[0].message, {"role": "user", "content": "What is the capital of Italy?"}]
        chunks = list(api.chat.completions.create(messages=messages, max_tokens=20, stream=True, **GREEDY))
        assert "Rome" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert chunks[-1].timings["cache_n"] == first.usage.total_tokens - 1
