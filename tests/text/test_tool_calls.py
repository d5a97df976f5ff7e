"""Each kind of syntax, on a small template of its shape. `test_real_templates` has llama.cpp's samples."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refllm.errors import InvalidInputError
from refllm.text import ChatTemplate, ReplyParser
from refllm.text.scanner import Scanner
from tests.text import replies
from tests.text.replies import (
    ARGUMENTS,
    ASK,
    CALLS,
    HERMES,
    REPLIES,
    THINKING_SWITCH,
    TOKENIZER,
    TOOLS,
    VOCABULARY,
    small_template,
)
from tests.text.vocabularies import model_file, template_of
from tests.tiny_vocab import CHATML

FAMILIES = {"glm": "xml", "typed": "xml", "kimi": "json", "text": "json", "keyed": "json"}


@pytest.fixture(params=CALLS)
def styled(request):
    return request.param, small_template(request.param)


def parse(form, text, **options):
    return replies.parse(form, TOKENIZER, text, **options)


def allows(form, text):
    return replies.allows(form.grammar(), TOKENIZER, text)


def test_a_call_is_read_in_its_familys_syntax(styled):
    style, template = styled
    form = template.reply_format(ASK, TOOLS, enable_thinking=False)
    assert form.family == FAMILIES.get(style, style.split("-")[0]) and form.grammar() is None
    assert parse(form, REPLIES[style]) == (None, None, [("weather", ARGUMENTS)])


def test_a_call_to_an_unknown_tool_is_content(styled):
    style, template = styled
    text = REPLIES[style].replace("weather", "other")
    assert parse(template.reply_format(ASK, TOOLS), text) == (None, text.split("<|message|>")[-1], [])


def test_arguments_stream_and_a_call_that_is_cut_short_is_never_valid_json(styled):
    style, template = styled
    parser = template.reply_format(ASK, TOOLS).parser()
    (delta,) = parser.feed(REPLIES[style].split("aulo")[0])
    function = {"name": "weather", "arguments": '{"city": "São \\"P}'}
    assert delta["tool_calls"][0]["function"] == function
    assert parser.feed("au") == [{"tool_calls": [{"index": 0, "function": {"arguments": "au"}}]}]
    for end in range(len(REPLIES[style])):
        parser = template.reply_format(ASK, TOOLS).parser()
        parser.feed(REPLIES[style][:end])
        parser.finish()
        for call in parser.message.get("tool_calls", []):
            try:
                assert json.loads(call["function"]["arguments"]) == ARGUMENTS
            except ValueError:
                assert not parser.calls_complete


@pytest.mark.parametrize("style", CALLS)
@settings(max_examples=12)
@given(arguments=replies.ANY_ARGUMENTS, random=st.randoms(use_true_random=True))
def test_any_arguments_parse_back_and_fit_the_grammar(style, arguments, random):
    replies.check_round_trip(small_template(style), TOKENIZER, arguments, random)


def test_a_call_sent_back_is_encoded_once(styled):
    style, template = styled
    function = {"name": "weather", "arguments": json.dumps({"city": "Lima"})}
    calls = [{"id": f"call_{i}", "type": "function", "function": function} for i in range(2)]
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": f"sunny {i}"} for i in range(2)]
    prompt = template.render(
        [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results], True, TOOLS
    )
    assert prompt.count("Lima") == 2 and "\\" not in prompt.split("Weather?")[1]
    assert prompt.count('{"city": "Lima"}') == (2 if '"city"' in REPLIES[style] and style != "typed" else 0)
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
        matcher, tokens = replies.matcher_of(form.grammar(), TOKENIZER), []
        while not tokens or tokens[-1] not in TOKENIZER.end_of_generation:
            allowed = matcher.allowed().tolist()
            tokens.append(next((t for t in closers if t in allowed), rng.choice(allowed)))
            matcher.accept(tokens[-1])
            assert len(tokens) < 5000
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
    assert parse(opened, "Hm") == parse(opened, "<think>\nHm") == ("Hm", "", [])
    closed = template.reply_format(ASK, enable_thinking=False)
    assert parse(closed, "<think>Hm</think>Yes.") == ("Hm", "Yes.", [])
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
        ({"type": "array"}, "['a', \"b's\", None]", ["a", "b's", None]),
        ({"type": "array"}, '["a\\n</parameter>"]', ["a\n</parameter>"]),
        ({"type": ["string", "null"]}, "None of it" * 20, "None of it" * 20),
        ({"type": "string"}, "<parameter>x</parameter>\n<b>", "<parameter>x</parameter>\n<b>"),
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


@pytest.mark.parametrize("empty", [{"properties": None, "required": None}, {"properties": []}])
def test_a_tool_without_parameters_may_spell_them_as_null_or_a_list(empty):
    tools = [{"function": {"name": "now", "parameters": {"type": "object", **empty}}}]
    form = small_template("hermes").reply_format(ASK, tools, "required")
    call = '<tool_call>\n{"name": "now", "arguments": %s}\n</tool_call>'
    assert allows(form, call % "{}") and not allows(form, call % '{"a": 1}')


XML_ARGUMENTS = "<parameter=days>2</parameter> <parameter=city>\na\nb</parameter>"


@pytest.mark.parametrize(
    ("style", "text", "in_grammar"),
    [
        ("hermes", '<tool_call>{"name":"weather","arguments":{"days":2,"city":"a\\nb"}}</tool_call>', True),
        ("hermes", '<tool_call>{"arguments": {"days": 2, "city": "a\nb",}, "name": "weather"}', False),
        ("hermes", "<tool_call>[{'name': 'weather'}]", None),
        (
            "hermes",
            '<tool_call>[{"name": "weather", "parameters": {"days": 2, "city": "a\\nb"}}]</tool_call>',
            False,
        ),
        ("llama3", '<|python_tag|>{"name": "weather", "parameters": {"days": 2, "city": "a\\nb"}}', True),
        (
            "llama3",
            '{"type": "function", "name": "weather", "parameters": {"days": 2, "city": "a\\nb"}}',
            False,
        ),
        ("xml", f"<tool_call><function=weather>{XML_ARGUMENTS}</function></tool_call>", True),
        ("xml", f"<function=weather>{XML_ARGUMENTS}</function>", False),
        ("python", "<|tool_call_start|>[weather(days = 2,city='a\\nb')]<|tool_call_end|>", True),
        (
            "harmony",
            ' to=functions.weather<|channel|>analysis<|message|>{"days":2,"city":"a\\u000ab"}',
            False,
        ),
    ],
)
def test_a_model_may_bend_its_syntax(style, text, in_grammar):
    form = small_template(style).reply_format(ASK, TOOLS, "required")
    expected = (
        (None, text, []) if in_grammar is None else (None, None, [("weather", {"days": 2, "city": "a\nb"})])
    )
    assert parse(form, text) == expected
    assert allows(form, text) == bool(in_grammar)


def test_a_call_on_a_line_of_its_own_ends_the_thinking():
    form = small_template("xml", THINKING_SWITCH).reply_format(ASK, TOOLS, enable_thinking=True)
    assert parse(form, f"I need it.\n{REPLIES['xml']}") == ("I need it.", None, [("weather", ARGUMENTS)])
    for thought in "I write <tool_call>\n<other> now", f"Like {REPLIES['xml'].replace(chr(10), ' ')} then":
        assert parse(form, thought + "</think>Yes") == (thought, "Yes", [])


def test_stop_strings_end_only_the_content():
    form = small_template("hermes", THINKING_SWITCH).reply_format(ASK, TOOLS, enable_thinking=True)
    text = f"Then P\n</think>\n\nTh\n{HERMES}\nen so. Then no. {HERMES}"
    assert parse(form, text, stop=["Then", "P", "\n\n"]) == (
        "Then P",
        "Th\nen so. ",
        [("weather", ARGUMENTS)],
    )


@pytest.mark.parametrize(
    "unit", ["<tool_call>{", '<tool_call>{"name": "', " \n", "<tool_call>" + " " * 300, "[" * 9]
)
def test_parsing_takes_linear_time(unit, monkeypatch):
    form = small_template("hermes").reply_format(ASK, TOOLS)

    def n_steps(n_units):
        steps, between = [], Scanner.between
        with monkeypatch.context() as patch:
            patch.setattr(Scanner, "between", lambda *args: steps.append(1) or between(*args))
            parser = form.parser()
            for piece in ["<tool_call>", *[unit] * n_units]:
                parser.feed(piece)
            parser.finish()
        assert parser.message["content"] == "<tool_call>" + unit * n_units
        return len(steps)

    assert n_steps(400) <= 4.5 * n_steps(100)


def test_a_long_argument_is_not_kept_twice():
    parser = small_template("xml").reply_format(ASK, TOOLS).parser()
    for piece in ["<function=weather><parameter=city>", *["line\n"] * 20_000, "</parameter></function>"]:
        parser.feed(piece)
    assert json.loads(parser.message["tool_calls"][0]["function"]["arguments"]) == {
        "city": "line\n" * 19_999 + "line"
    }
    assert len(parser._scanner._text) < 20_000


@pytest.mark.parametrize("family", ["hermes", "generic", "xml", "llama3", "mistral", "harmony"])
def test_a_parser_can_be_made_from_a_familys_name(family):
    parser = ReplyParser(family, {"weather": replies.SCHEMA}, True, None, False)
    parser.feed(REPLIES[family])
    parser.finish()
    assert json.loads(parser.message["tool_calls"][0]["function"]["arguments"]) == ARGUMENTS


def test_a_template_that_only_writes_calls_has_its_own_syntax_taught():
    template = template_of(small_template("kimi").source.replace("{{ tools }}", ""), VOCABULARY)
    assert "functions.function_name:0[ARGS]" in template.render(ASK, tools=TOOLS)
    assert TOKENIZER.token_id("[ARGS]") in template.encode(ASK, tools=TOOLS)


def test_a_template_that_only_lists_tools_gets_earlier_calls_as_content():
    template = template_of("{{ tools }}" + CHATML, VOCABULARY)
    call = {"id": "1", "function": {"name": "weather", "arguments": {"city": "Lima", "days": 2}}}
    messages = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "sunny"}]
    assert '<|tool_call_start|>[weather(city="Lima", days=2)]' in template.render(messages, tools=TOOLS)
    assert template.reply_format(ASK, TOOLS).family == "python"


def test_a_header_that_the_prompt_words_differently_is_not_markup():
    source = small_template("hermes").source.replace("%}(assistant){%", "%}(ASSISTANT){%")
    form = template_of(source, VOCABULARY).reply_format(ASK, TOOLS, "required")
    assert allows(form, HERMES) and replies.allows(form.answer_grammar('start: "1"'), TOKENIZER, "1")
