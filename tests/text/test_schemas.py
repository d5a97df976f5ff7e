"""Grammars from JSON schemas, with the `jsonschema` package as the judge of what fits."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refllm.engine.grammar import Grammar
from refllm.errors import InvalidInputError
from refllm.grammars import limits, terminals
from tests.text import replies
from tests.text.replies import ASK, TOKENIZER, small_template
from tests.text.schemas import SAMPLES

NOTATIONS = ["hermes", "xml", "glm", "typed", "python", "gemma"]
LETTERS = {key: {"type": "boolean"} for key in "abc"}


def fits(schema, text):
    return replies.allows(Grammar.from_json_schema(schema).text, TOKENIZER, text)


def form_of(style, schema, **function):
    tools = [{"function": {"name": "f", "parameters": schema, **function}}]
    return small_template(style).reply_format(ASK, tools, "required", parallel_tool_calls=False), tools


def random_text(lark, rng):
    """Any text of the grammar. Signs that close things are favoured, so that it ends soon."""
    matcher, tokens = replies.matcher_of(lark, TOKENIZER), []
    closers = [TOKENIZER.encode(t, parse_special=True) for t in ("</arg_value>", '<|"|>', '"', "'", "]", "}")]
    closers += [TOKENIZER.encode(t, parse_special=True) for t in ("\n</parameter>", "</｜D｜arg>")]
    while not matcher.allows(TOKENIZER.eos):
        assert len(tokens) < 20_000
        closer = rng.choice(closers)
        if not (rng.random() < 0.7 and matcher.catch_up(closer)):
            closer = [rng.choice(matcher.allowed().tolist())]
            matcher.accept(closer[0])
        tokens += closer
    return TOKENIZER.decode(tokens, special=True).decode()


@pytest.mark.parametrize("style", NOTATIONS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_the_schemas_that_libraries_write_work_in_every_notation(style, sample):
    schema, value = SAMPLES[sample]
    form, tools = form_of(style, schema)
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": value}}]}
    text = replies.written_reply(small_template(style), TOKENIZER, message, tools)
    assert replies.parse(form, TOKENIZER, text)[2] == [("f", value)]
    assert replies.allows(form.grammar(), TOKENIZER, text)


ENFORCED = {
    "properties": {
        "n": {"type": "integer", "minimum": -7, "exclusiveMaximum": 120, "multipleOf": 3},
        "x": {"type": "number", "exclusiveMinimum": -0.25, "maximum": 10.5},
        "code": {"type": ["string", "null"], "pattern": "^[a-c]{2}$|^z"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "day": {"type": "string", "format": "ipv4"},
        "level": {"enum": [1, "high", None, [2], {"k": True}]},
        "pair": {"prefixItems": [{"const": "a"}, {"type": "boolean"}], "minItems": 1, "maxItems": 3},
        "map": {"type": "object", "patternProperties": {"^k": {"const": 1}}, "additionalProperties": False},
        "some": {"properties": LETTERS, "minProperties": 1},
        "both": {"allOf": [{"$ref": "#/$defs/a"}, {"properties": LETTERS, "required": ["c"]}]},
    },
    "$defs": {"a": {"properties": {"a": {"const": True}}, "required": ["a"]}},
}
ENFORCED["required"] = list(ENFORCED["properties"])


@pytest.mark.parametrize("style", ["response_format", *NOTATIONS])
def test_whatever_the_grammar_allows_fits_the_schema(style):
    rng = random.Random(0)
    form = None if style == "response_format" else form_of(style, ENFORCED, strict=True)[0]
    lark = form.grammar() if form else Grammar.from_json_schema(ENFORCED, strict=True).text
    for _ in range(6):
        text = random_text(lark, rng)
        value = replies.parse(form, TOKENIZER, text)[2][0][1] if form else json.loads(text)
        jsonschema.validate(value, ENFORCED, format_checker=jsonschema.FormatChecker())


BOUND = st.none() | st.integers(-1200, 1200).map(lambda n: n / 100) | st.integers(-120, 120)


@settings(max_examples=60)
@given(BOUND, BOUND, st.booleans(), st.booleans())
def test_a_number_is_allowed_exactly_within_its_bounds(low, high, exclusive, whole):
    names = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    bounds = {name: bound for name, bound in zip(names, (low, high), strict=True) if bound is not None}
    schema = {"anyOf": [{"type": "integer" if whole else "number", **bounds}, {"type": "null"}]}
    for centre in (0, 1000, -1000, *bounds.values()):
        for step in ("-1", "-0.001", "0", "0.001", "1"):
            value = Decimal(str(centre)) + Decimal(step)
            text = str(int(value)) if whole else str(value)
            assert fits(schema, text) == jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (
                text
            )


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        ({"type": "integer"}, "1"),
        ({"type": "number"}, "1."),
        ({"type": "number", "minimum": 0, "maximum": 1}, "0."),
        ({"type": "integer", "multipleOf": 10}, "1"),
        ({"type": "number", "multipleOf": 0.5}, "1."),
        ({"type": "array"}, "[1e"),
    ],
)
def test_digits_cannot_go_on_for_ever(schema, start):
    matcher = replies.matcher_of(Grammar.from_json_schema(schema).text, TOKENIZER)
    assert matcher.catch_up([start.encode() + b"0"]) and not matcher.catch_up([b"0" * terminals.MAX_DIGITS])


@pytest.mark.parametrize("style", ["hermes", "xml"])
@pytest.mark.parametrize("n_keys", [3, 70])
def test_arguments_come_in_any_order_and_required_ones_once(style, n_keys):
    schema = {"properties": {f"k{i}": {"type": "boolean"} for i in range(n_keys)}, "required": ["k1"]}
    form, last = form_of(style, schema)[0], f"k{n_keys - 1}"

    def allows(*keys):
        text = "".join(f"<parameter={key}>true</parameter>" for key in keys)
        text = f"<function=f>{text}</function>"
        if style == "hermes":
            text = '{"name": "f", "arguments": {' + ", ".join(f'"{key}": true' for key in keys) + "}}"
        return replies.allows(form.grammar(), TOKENIZER, f"<tool_call>{text}</tool_call>")

    assert allows(last, "k1", "k0") and allows("k1", last)
    assert not allows("k0", last) and not allows("k1", "k1") and not allows("k1", "other")


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}, "minimum": 0}, "not"),
        ({"type": "string", "format": "password"}, "format 'password'"),
        ({"type": "string", "pattern": "^(?=a)a$"}, "pattern '^(?=a)a$'"),
    ],
)
def test_what_cannot_be_enforced_is_logged_or_under_strict_refused(part, named, caplog):
    schema = {"properties": {"x": part}}
    assert form_of("hermes", schema, name="logged")[0].grammar() and named in caplog.text
    assert fits(schema, "{}")
    with pytest.raises(InvalidInputError, match=f"strict.*{re.escape(named)}"):
        form_of("hermes", schema, strict=True)[0].grammar()
    with pytest.raises(InvalidInputError, match=f"strict.*{re.escape(named)}"):
        Grammar.from_json_schema(schema, strict=True)


def optional(n_keys):
    return {"properties": {f"k{i}": {"type": "string"} for i in range(n_keys)}}


def test_wide_schemas_and_grammars_work():
    assert fits(optional(2000), '{"k3": "a", "k1999": "b"}')
    assert fits({"enum": [f"word{i}" for i in range(5000)]}, '"word4999"')
    gbnf = "root ::= " + " | ".join(f'"{i}"' for i in range(2001))
    assert replies.Matcher(Grammar(gbnf), replies.token_bytes(TOKENIZER)).catch_up([b"2000"])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (optional(15_000), "at most 2,000 properties"),
        ({"allOf": [{"anyOf": [{"required": [f"{i}{c}"]} for c in "ab"]} for i in range(40)]}, "too large"),
        ({"type": "array", "minItems": 10**9}, "at most 100,000"),
        (
            {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)}},
            "too deeply",
        ),
    ],
)
def test_a_schema_past_a_limit_is_refused_at_once(schema, cause):
    started = time.thread_time()
    with pytest.raises(InvalidInputError, match=cause):
        Grammar.from_json_schema(schema)
    assert time.thread_time() - started < 2


def test_a_grammar_that_passes_its_trial_does_not_overflow_our_stack():
    """Bisects for the longest chain of terminals that passes. Each is compiled here too."""
    passes, fails = 512, 2048
    while fails - passes > passes // 20:
        depth = (passes + fails) // 2
        chain = "".join(f"T{i}: T{i + 1}\n" for i in range(depth))
        try:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(replies.matcher_of, f'start: T0\n{chain}T{depth}: "a"', TOKENIZER).result()
            passes = depth
        except InvalidInputError:
            fails = depth
    assert passes > 512


def test_a_grammar_that_compiles_too_slowly_is_stopped_and_the_next_one_works(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InvalidInputError, match="compiling the grammar"):
        patch.setattr(limits, "MAX_COMPILE_SECONDS", 0.3)
        replies.matcher_of("start: %json " + json.dumps(optional(15_000)), TOKENIZER)
    assert fits({"const": "next"}, '"next"')
