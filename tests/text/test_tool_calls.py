"""Each family is tested on a small template of its shape and, under the `peer` mark, on the real ones."""

import json
import random

import llguidance
import pytest

from refllm.errors import InvalidInputError
from refllm.text import ChatTemplate
from refllm.text.vocabulary import TokenType
from tests.outside import peer_path
from tests.text.vocabularies import model_file, template_of, tokenizer_of, user, with_tokens
from tests.tiny_vocab import CHATML, bpe_metadata

CONTROL = (
    "[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] <|python_tag|> <|start|> <|channel|> <|message|> <|end|>"
)
VOCABULARY = with_tokens(bpe_metadata(), [*CONTROL.split(), "<|constrain|>", "<|call|>", "<|return|>"])
VOCABULARY = with_tokens(VOCABULARY, ["<tool_call>", "</tool_call>"], TokenType.USER_DEFINED)
TOKENIZER = tokenizer_of(VOCABULARY)

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"function": {"name": "now"}},
]
ARGUMENTS = {"city": 'São "P}aulo"', "days": 2}
ASK = [user("Weather?")]

# style -> how its template writes a call c
CALLS = {
    "hermes": "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
    "xml": "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama3": "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}",
    "mistral-list": "[TOOL_CALLS]{{ [dict(c.function, id=c.id)] | tojson }}",
    "mistral-id": "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
    "[ARGS]{{ c.function.arguments | tojson }}",
    "mistral": "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{# [THINK] #}",
    "harmony": " to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
    "{{ c.function.arguments | tojson }}{# <|end|> #}",
    "generic": "",
}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
REPLIES = {
    "hermes": HERMES,
    "generic": HERMES,
    "xml": '<tool_call>\n<function=weather>\n<parameter=city>\nSão "P}aulo"\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "llama3": f'{{"name": "weather", "parameters": {JSON}}}',
    "mistral-list": f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}, "id": "abcdefghi"}}]',
    "mistral-id": f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{JSON}",
    "mistral": f"[TOOL_CALLS]weather[ARGS]{JSON}",
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
}
UPSTREAM = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen3-Coder": "xml",
    "Qwen3.5-4B": "xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral-list",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral-id",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "openai-gpt-oss-120b": "harmony",
    "google-gemma-2-2b-it": "generic",
    "microsoft-Phi-3.5-mini-instruct": "generic",
}
THINKING_SWITCH = (
    "{% if enable_thinking is defined %}<think>\n{{ '' if enable_thinking else '</think>' }}{% endif %}"
)


def small_template(style, ending=""):
    calls = "{% for c in m.tool_calls %}" + CALLS[style] + "{% endfor %}"
    source = "{{ tools }}{% for m in messages %}({{ m.role }}){{ m.content }}" + calls + "{% endfor %}"
    return template_of(source + ending, VOCABULARY)


@pytest.fixture(params=[*CALLS, *(pytest.param(name, marks=pytest.mark.peer) for name in UPSTREAM)])
def styled(request):
    if request.param in CALLS:
        return request.param, small_template(request.param)
    source = peer_path(f"source/models/templates/{request.param}.jinja").read_text(encoding="utf-8")
    return UPSTREAM[request.param], template_of(source, VOCABULARY)


def parse(form, text):
    """The message, without ids, checked to be the same streamed a character at a time as whole."""
    text = b"".join(map(form.piece, TOKENIZER.encode(text, parse_special=True))).decode()
    messages = []
    for pieces in [text], text:
        parser = form.parser()
        deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
        message = parser.message
        for field in "content", "reasoning_content":
            assert "".join(delta.get(field, "") for delta in deltas) == (message.get(field) or "")
        calls = message.pop("tool_calls", [])
        streamed = [call for delta in deltas for call in delta.get("tool_calls", [])]
        assert streamed == [{"index": i} | call for i, call in enumerate(calls)]
        assert len({call["id"] for call in calls}) == len(calls)
        calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
        messages.append((message.get("reasoning_content"), message["content"], calls))
    assert messages[0] == messages[1]
    return messages[0]


class Bytes:
    """The vocabulary as llguidance takes it."""

    eos_token_id, bos_token_id = TOKENIZER.eos, None
    tokens = tuple(TOKENIZER.piece(token, special=True) for token in range(TOKENIZER.n_vocab))
    special_token_ids = tuple(TOKENIZER.control_tokens)

    def __call__(self, text):
        return TOKENIZER.encode(text, add_special=False)


def matcher_of(form):
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes())), form.grammar()
    )
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(form, text):
    matcher, tokens = matcher_of(form), TOKENIZER.encode(text, parse_special=True)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def test_a_call_is_read_in_its_familys_syntax(styled):
    style, template = styled
    form = template.reply_format(ASK, TOOLS, enable_thinking=False)
    assert form.family == style.split("-")[0] and form.grammar() is None
    assert parse(form, REPLIES[style]) == (None, None, [("weather", ARGUMENTS)])


def test_a_cut_off_or_unknown_call_is_content(styled):
    style, template = styled
    form = template.reply_format(ASK, TOOLS, enable_thinking=False)
    for text in REPLIES[style].split("aulo")[0], REPLIES[style].replace("weather", "other"):
        assert parse(form, text) == (None, text.split("<|message|>")[-1], [])


def test_a_call_sent_back_is_encoded_once(styled):
    style, template = styled
    function = {"name": "weather", "arguments": json.dumps({"city": "Lima"})}
    calls = [{"id": f"call_{i}", "type": "function", "function": function} for i in range(2)]
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"sunny {i}"} for i in range(2)]
    prompt = template.render(
        [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results], True, TOOLS
    )
    written = "<parameter=city>\nLima\n</parameter>" if style == "xml" else '{"city": "Lima"}'
    assert prompt.count(written) == prompt.count("Lima") == 2
    assert prompt.count("sunny 0") == prompt.count("sunny 1") == 1
    assert "None" not in prompt.split("Weather?")[1] and "days" in prompt


def test_the_grammar_takes_a_good_call_and_nothing_else(styled):
    style, template = styled
    required = template.reply_format(ASK, TOOLS, "required", enable_thinking=False)
    good = REPLIES[style]
    assert allows(required, good)
    for bad in "", "Hello", good + "!", good.replace("city", "town"), good.replace("2", "two"):
        assert not allows(required, bad)
    named = template.reply_format(
        ASK, TOOLS, {"type": "function", "function": {"name": "now"}}, enable_thinking=False
    )
    assert not allows(named, good)


def test_allowed_tools_narrow_the_calls_that_are_read_or_forced():
    def form(mode, tool):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}
        return small_template("hermes").reply_format(ASK, TOOLS, choice)

    assert allows(form("required", TOOLS[0]), HERMES) and not allows(form("required", TOOLS[1]), HERMES)
    assert form("auto", TOOLS[0]).grammar() is None and parse(form("auto", TOOLS[0]), HERMES)[2]
    assert parse(form("auto", TOOLS[1]), HERMES) == (None, HERMES, [])


@pytest.mark.parametrize("style", CALLS)
def test_whatever_the_grammar_lets_through_is_a_call_that_fits_its_schema(style):
    properties = {
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    }
    schema = {"properties": properties, "required": ["unit", "code"], "$defs": {"unit": {"enum": ["1", "C"]}}}
    tools = [{"function": {"name": "set", "parameters": schema}}, TOOLS[1]]
    form, rng = small_template(style).reply_format(ASK, tools, "required"), random.Random(0)
    closers = [TOKENIZER.token_id("[/THINK]"), TOKENIZER.token_id("<|end|>")]
    for _ in range(8):
        matcher, tokens = matcher_of(form), []
        while tokens[-1:] != [TOKENIZER.eos]:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(next((t for t in closers if t in allowed), rng.choice(allowed)))
            assert matcher.consume_token(tokens[-1]) and len(tokens) < 5000
        _, content, calls = parse(form, TOKENIZER.decode(tokens[:-1], special=True).decode())
        assert content is None and calls
        for name, found in calls:
            assert found == {} if name == "now" else found["unit"] in ("1", "C") and found["code"].isdigit()


@pytest.mark.parametrize("style", ["hermes", "xml", "mistral"])
def test_text_and_several_calls_share_a_reply(style):
    two = REPLIES[style] + ("" if style == "mistral" else "\n") + REPLIES[style]
    template, call = small_template(style), ("weather", ARGUMENTS)
    assert parse(template.reply_format(ASK, TOOLS), f"One <b>.\n\n{two}\n") == (
        None,
        "One <b>.",
        [call, call],
    )
    single = template.reply_format(ASK, TOOLS, "required", parallel_tool_calls=False)
    assert parse(single, two)[2] == [call]
    assert allows(template.reply_format(ASK, TOOLS, "required"), two) and not allows(single, two)


def test_without_tools_a_reply_passes_through_at_once():
    parser = template_of(None).reply_format(ASK).parser()
    assert [parser.feed(piece) for piece in (" ", "<tool", "\n")] == [
        [{"content": c}] for c in (" ", "<tool", "\n")
    ]
    assert parse(small_template("hermes").reply_format(ASK, TOOLS, "none"), HERMES) == (None, HERMES, [])


def test_thinking_is_split_off_whether_the_prompt_or_the_model_opens_it():
    template = small_template("hermes", THINKING_SWITCH)
    free, opened = template.reply_format(ASK), template.reply_format(ASK, enable_thinking=True)
    assert parse(free, "<think>\nHm <b\n</think>\n\nYes.\n") == ("Hm <b", "Yes.\n", [])
    assert parse(opened, "Hm\n</think>\n\nYes.") == ("Hm", "Yes.", [])
    assert parse(opened, "Hm") == ("Hm", "", [])
    assert parse(free, " <thin air") == (None, " <thin air", [])
    assert parse(template.reply_format(ASK, enable_thinking=False), "Yes.") == (None, "Yes.", [])


@pytest.mark.parametrize(
    ("style", "ending", "thought"),
    [
        ("hermes", THINKING_SWITCH, "Hm\n</think>\n\n"),
        ("mistral", "", "[THINK]Hm[/THINK]"),
        ("harmony", "", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"),
    ],
)
def test_a_forced_call_may_follow_thinking(style, ending, thought):
    form = small_template(style, ending).reply_format(ASK, TOOLS, "required", enable_thinking=True)
    assert allows(form, thought + REPLIES[style]) and not allows(form, thought + "No.")
    assert parse(form, thought + REPLIES[style]) == ("Hm", None, [("weather", ARGUMENTS)])


def test_harmonys_channels_are_sorted():
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert parse(small_template("harmony").reply_format(ASK), text) == ("Hm", "Yes.", [])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"\n  b\n', '"a"\n  b\n'),
        ({"type": "string"}, "", ""),
        ({"type": "number"}, "12", 12),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
    ],
)
def test_an_xml_argument_takes_its_type_from_the_schema(schema, text, expected):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    reply = f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    assert parse(small_template("xml").reply_format(ASK, tools), reply)[2] == [("f", {"x": expected})]


def test_a_files_tool_use_template_serves_only_requests_with_tools():
    template = ChatTemplate(
        model_file(VOCABULARY | {"tokenizer.chat_template.tool_use": small_template("xml").source})
    )
    assert template.render(ASK) == template_of(CHATML).render(ASK)
    assert template.render(ASK, tools=TOOLS) == small_template("xml").render(ASK, tools=TOOLS)


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        (TOOLS, "always", "tool_choice must be"),
        (TOOLS, {"function": {"name": "other"}}, "'other'"),
        (None, "required", "no tools"),
        (TOOLS * 2, None, "name of its own"),
        ([{"function": {"name": 'a"b'}}], None, "name of its own"),
        ([{"function": {"name": "f", "parameters": {"type": "array"}}}], None, "object's schema"),
        (["weather"], None, r"tools\[0\]"),
    ],
)
def test_bad_tools_are_refused(tools, choice, cause):
    with pytest.raises(InvalidInputError, match=cause):
        template_of(None).reply_format(ASK, tools, choice)
