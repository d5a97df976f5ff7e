"""Replies under llama.cpp's sample templates, each cut out of the template's own text for a message."""

import json
from random import Random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from refllm.api import ChatOptions, ChatPrompt
from refllm.files import open_model
from refllm.text import ChatTemplate, Tokenizer
from tests.text import replies
from tests.text.real_templates import FOLDER, NAMES, load, source_of
from tests.text.replies import ARGUMENTS, ASK, TOOLS, allows, parse, written_reply
from tests.text.schemas import SAMPLES
from tests.text.vocabularies import user

pytestmark = pytest.mark.slow

# These write no calls. All others get their own syntax, except MiniMax M3, whose nested XML we do not read.
NO_CALLS = {"HuggingFaceTB-SmolLM3-3B", "Qwen3-ASR", "google-gemma-2-2b-it", "llama-cpp-rwkv-world"}
NO_CALLS |= {"microsoft-Phi-3.5-mini-instruct"}
GENERIC = NO_CALLS | {"MiniMax-M3"}
# These leave quotes in strings unescaped, so that no reader could find a string's end.
LOSSY = {"LFM2.5-8B-A1B", "LFM2.5-VL"}
# Thinking as the models write it, where the template would not write it before an answer.
UNWRITTEN = {
    "Apertus-8B-Instruct": "<|inner_prefix|>Hm<|inner_suffix|>Yes.",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "<|START_THINKING|>Hm<|END_THINKING|>"
    "<|START_RESPONSE|>Yes.<|END_RESPONSE|>",
    "google-gemma-4-31B-it": "<|channel>thought\nHm\n<channel|>Yes.",
    "ibm-granite-granite-3.3-2B-Instruct": "<think>Hm</think><response>Yes.</response>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]Hm[/THINK]Yes.",
    "unsloth-Apriel-1.5": "Here are my reasoning steps:\nHm\n[BEGIN FINAL RESPONSE]\n"
    "Yes.\n[END FINAL RESPONSE]",
}
SWITCHES = {"enable_thinking": True, "reasoning_effort": "high"}
THINKERS = [
    name
    for name in NAMES
    if name in UNWRITTEN
    or any(w in source_of(name) for w in ("think>", "reasoning_content", "think|>", "analysis<"))
    if name != "Qwen3-ASR"
]


def thinking_reply(name, answer):
    """The prompt's format, and a reply that thinks "Hm" and then answers."""
    template, tokenizer = load(name)
    form = template.reply_format(ASK, **SWITCHES)
    text = written_reply(
        template, tokenizer, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm"}, None
    )
    if name == "tencent-Hy3":  # its prompt closes the thinking unless it is given an effort
        text = "Hm</think:opensource>Yes."
    if "Hm" not in text:
        text = UNWRITTEN.get(name) or ("" if form.reasoning_open else "<think>") + "Hm\n</think>\n\nYes."
    return form, text.replace("Yes.", answer).rstrip()


@pytest.mark.parametrize("name", NAMES)
def test_calls_parse_back(name):
    template, tokenizer = load(name)
    form = template.reply_format(ASK, TOOLS, enable_thinking=True)
    assert (form.family == "generic") == (name in GENERIC)
    bits = [bit for bit in replies.BITS if name not in LOSSY or bit.strip("\"'\\n") == bit]
    text = st.lists(st.sampled_from(bits), max_size=6).map("".join)

    @settings(max_examples=8, phases=[Phase.generate])
    @given(replies.arguments_of(text), st.randoms(use_true_random=True))
    def check(arguments, random):
        replies.check_round_trip(template, tokenizer, arguments, random)

    check()


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_is_split_off_and_may_come_before_json(name):
    _, tokenizer = load(name)
    form, text = thinking_reply(name, '{"a": 1}')
    assert parse(form, tokenizer, text) == ("Hm", '{"a": 1}', [])
    options = ChatOptions(response_format={"type": "json_object"}, template_variables=SWITCHES)
    lark = ChatPrompt(*load(name), ASK, options).grammar.text
    assert allows(lark, tokenizer, text) and not allows(lark, tokenizer, thinking_reply(name, "Yes.")[1])


@pytest.mark.parametrize("name", NAMES)
def test_a_prefilled_answer_ends_the_prompt_and_goes_on_as_content(name):
    template, tokenizer = load(name)
    options = ChatOptions(continue_final_message=True, reasoning=True)
    prompt = ChatPrompt(template, tokenizer, [*ASK, {"role": "assistant", "content": "It is"}], options)
    assert prompt.text.endswith("It is") and prompt.text.startswith(
        template.render(ASK, enable_thinking=True)
    )
    assert parse(prompt.format, tokenizer, " sunny.") == (None, " sunny.", [])


@pytest.mark.parametrize("name", NAMES)
def test_every_message_and_tool_reaches_the_prompt(name):
    calls = [
        {"id": f"call_{i}", "function": {"name": "weather", "arguments": arguments}}
        for i, arguments in enumerate([json.dumps(ARGUMENTS), '{"city": "Li'])
    ]
    messages = [
        {"role": "system", "content": "(0)"},
        {"role": "developer", "content": "(1)"},
        user("(2)"),
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"call_{i}", "content": f"({3 + i})"} for i in range(2)),
        {"role": "assistant", "content": "(5)"},
        {"role": "system", "content": "(6)"},
        user("(7)"),
    ]
    tools = [{"function": {"name": key, "parameters": schema}} for key, (schema, _) in SAMPLES.items()]
    text = load(name)[0].render(messages, tools=[*TOOLS, *tools])
    wanted = [f"({i})" for i in range(8)] + ["aulo", "INVALID_JSON", *SAMPLES]
    assert [word for word in wanted if word not in text] == []


@pytest.mark.parametrize(
    ("vocabulary", "name"),
    [
        ("gemma-4", "google-gemma-4-31B-it"),
        ("qwen35", "Qwen3.5-4B"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
        ("phi-3", "microsoft-Phi-3.5-mini-instruct"),
    ],
)
def test_calls_parse_back_with_a_real_vocabulary(vocabulary, name):
    source = source_of(name)
    file = open_model(FOLDER.parent / f"ggml-vocab-{vocabulary}.gguf")
    tokenizer = Tokenizer(file)
    template = ChatTemplate(file, tokenizer, source)
    replies.check_round_trip(template, tokenizer, {"a": 'é "x"\n<b>', "Z": [1, {"ab": None}]}, Random(0))
