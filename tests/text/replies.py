"""A small template for each kind of reply syntax, and the checks that real templates get too."""

import json
import re
from functools import cache

from hypothesis import strategies as st

from refllm.engine.grammar import Grammar, Matcher
from refllm.engine.vocabulary import TokenBytes
from refllm.text.vocabulary import TokenType
from tests.text.vocabularies import template_of, tokenizer_of, user, with_tokens
from tests.tiny_vocab import bpe_metadata

CONTROL = (
    "[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK] <|python_tag|> <|start|> <|channel|> <|message|> <|end|> "
    '<|constrain|> <|call|> <|return|> <|tool_call_start|> <|tool_call_end|> <|"|> </arg_value> ｜D｜'
)
VOCABULARY = with_tokens(bpe_metadata(), CONTROL.split())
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

EACH = "{% for k, v in f.arguments.items() %}"
COMMA = "{{ '' if loop.last else ',' }}{% endfor %}"
UNQUOTED = "{{ v if v is string else v | tojson }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ value(x) }}" + COMMA + "}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}" + COMMA + "]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# style -> how its template writes a call c to a function f
CALLS = {
    "hermes": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "xml": "<tool_call>\n<function={{ f.name }}>\n" + EACH + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "glm": "<tool_call>{{ f.name }}" + EACH + "<arg_key>{{ k }}</arg_key><arg_value>" + UNQUOTED
    + "</arg_value>{% endfor %}</tool_call>",
    "typed": '<｜D｜call name="{{ f.name }}">' + EACH + '<｜D｜arg name="{{ k }}" text="{{ v is string }}">'
    + UNQUOTED + "</｜D｜arg>{% endfor %}</｜D｜call>",
    "llama3": "{{ raise_exception('one') if loop.index0 }}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    "mistral-list": "[TOOL_CALLS]{{ [dict(f, id=c.id)] | tojson }}",
    "mistral-id": "{{ raise_exception('id') if c.id | length != 9 }}[TOOL_CALLS]{{ f.name }}"
    "[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{# [THINK] #}",
    "harmony": "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% endif %}",
    "kimi": "<call>functions.{{ f.name }}:{{ loop.index0 }}[ARGS]{{ f.arguments | tojson }}</call>",
    "text": "<function={{ f.name }}>{{ f.arguments }}</function>",
    "keyed": "<calls>{{ {f.name: f.arguments} | tojson }}</calls>",
    "python": "<|tool_call_start|>[{{ f.name }}(" + EACH + "{{ k }}={{ v | tojson if v is string else v }}"
    + COMMA + ")]<|tool_call_end|>",
    "gemma": "<tool_call>call:{{ f.name }}{{ value(f.arguments) }}</tool_call>",
    "generic": "",
}  # fmt: skip
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
REPLIES = {
    "hermes": HERMES,
    "generic": HERMES,
    "xml": '<tool_call>\n<function=weather>\n<parameter=city>\nSão "P}aulo"\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm": '<tool_call>weather<arg_key>city</arg_key><arg_value>São "P}aulo"</arg_value>'
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    "typed": '<｜D｜call name="weather"><｜D｜arg name="city" text="True">São "P}aulo"</｜D｜arg>'
    '<｜D｜arg name="days" text="False">2</｜D｜arg></｜D｜call>',
    "llama3": f'{{"name": "weather", "parameters": {JSON}}}',
    "mistral-list": f'[TOOL_CALLS][{{"name": "weather", "arguments": {JSON}, "id": "abcdefghi"}}]',
    "mistral-id": f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{JSON}",
    "mistral": f"[TOOL_CALLS]weather[ARGS]{JSON}",
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
    "kimi": f"<call>functions.weather:0[ARGS]{JSON}</call>",
    "text": f"<function=weather>{JSON}</function>",
    "keyed": f'<calls>{{"weather": {JSON}}}</calls>',
    "python": """<|tool_call_start|>[weather(city='São "P}aulo"', days=2)]<|tool_call_end|>""",
    "gemma": '<tool_call>call:weather{city:<|"|>São "P}aulo"<|"|>,days:2}</tool_call>',
}
THINKING_SWITCH = (
    "{% if add_generation_prompt and enable_thinking is defined %}"
    "<think>\n{{ '' if enable_thinking else '</think>' }}{% endif %}"
)
CHANNELS = (
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.role == 'assistant' and m.content %}<|channel|>final<|message|>{% endif %}"
)


@cache
def small_template(style, ending=""):
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + CALLS[style] + "{% endfor %}"
    header = "({{ m.role }})" + (CHANNELS if style == "harmony" else "")
    turns = "{% for m in messages %}" + header + "{{ m.content }}" + calls + "<|im_end|>{% endfor %}"
    prompt = "{% if add_generation_prompt %}(assistant){% endif %}"
    tools = "" if style == "generic" else "{{ tools }}"
    return template_of(GEMMA_VALUE + tools + turns + prompt + ending, VOCABULARY)


@cache
def token_bytes(tokenizer):
    return TokenBytes(
        tokenizer.n_vocab,
        lambda token: tokenizer.piece(token, special=True),
        lambda text: tokenizer.encode(text, add_special=False),
        tokenizer.control_tokens,
        tokenizer.end_of_generation,
    )


def matcher_of(lark, tokenizer):
    return Matcher(Grammar(lark, "lark"), token_bytes(tokenizer))


def allows(lark, tokenizer, text):
    matcher = matcher_of(lark, tokenizer)
    for token in [*tokenizer.encode(text, add_special=False, parse_special=True), tokenizer.eos]:
        if not matcher.allows(token):
            return False
        matcher.accept(token)
    return True


def parse(form, tokenizer, text, cuts=(), **options):
    """(thinking, content, calls), checked to be the same whole, a character at a time and at the cuts."""
    text = b"".join(map(form.piece, tokenizer.encode(text, add_special=False, parse_special=True))).decode()
    results = []
    for pieces in [text], text, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]:
        parser = form.parser(**options)
        deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
        message = parser.message
        for field in "content", "reasoning_content":
            assert "".join(delta.get(field, "") for delta in deltas) == (message.get(field) or "")
        streamed = []
        for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
            assert call.pop("index") == len(streamed) - ("id" not in call)
            if "id" in call:
                streamed.append(call)
            else:
                streamed[-1]["function"]["arguments"] += call["function"]["arguments"]
        assert streamed == message.get("tool_calls", [])
        assert len({call["id"] for call in streamed}) == len(streamed)
        calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in streamed]
        results.append((message.get("reasoning_content"), message["content"], calls))
    assert results[0] == results[1] == results[2]
    return results[0]


def written_reply(template, tokenizer, message, tools):
    """What a model would write after the prompt, cut out of the template's own text for that message."""
    prompt = template.render(ASK, True, tools, enable_thinking=True).partition("Weather?")[2]
    turn = template.render([*ASK, message], False, tools, enable_thinking=True).partition("Weather?")[2]
    words = [re.findall(r"<[^<>]*>|\w+|\W", text) for text in (prompt, turn)]
    n_shared = next((n for n, (a, b) in enumerate(zip(*words, strict=False)) if a != b), len(words[0]))
    reply = "".join(words[1][n_shared:]).removeprefix("<|CHATBOT_TOKEN|>")
    ends = [tokenizer.piece(token, special=True).decode() for token in tokenizer.end_of_generation]
    reply = re.split("|".join(map(re.escape, [*ends, "<|START_OF_TURN_TOKEN|>"])), reply)[0]
    reply = reply.removesuffix("<|message_sep|>\n\n").removeprefix(
        "<|content_text|><|end_message|><|message_model|>"
    )
    form = template.reply_format(ASK, tools, enable_thinking=True)
    if form.reasoning_open and form.reasoning[1] not in reply:  # the template leaves the thinking out
        reply = form.reasoning[1] + reply
    return reply


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(item) for key, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [*map(schema_of, value), {"type": "null"}]}}
    return {
        "type": {str: "string", bool: "boolean", int: "integer", float: "number"}.get(type(value), "null")
    }


def arguments_of(text):
    keys = st.sampled_from(["a", "ab", "name", "arguments", "x_1", "Z"])
    scalars = (
        st.none()
        | st.booleans()
        | st.integers(-(10**18), 10**18)
        | st.sampled_from([0.5, -1e-07, 1e21])
        | text
    )
    values = st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )
    return st.dictionaries(keys, values, max_size=4)


BITS = [
    "a",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    "\\n",
    "é🦙",
    "<",
    ">",
    "</",
    "{",
    "}",
    "]",
    ",",
    ":",
    "null",
    "12",
    "\t",
    "<think>",
]
ANY_ARGUMENTS = arguments_of(st.lists(st.sampled_from(BITS), max_size=6).map("".join))


def check_round_trip(template, tokenizer, arguments, random):
    """Calls as the template writes them parse back, however they are cut, and their grammar allows them."""
    properties = dict(reversed(schema_of(arguments)["properties"].items()))
    schema = {"type": "object", "properties": properties, "required": list(arguments)[:1]}
    tools = [{"function": {"name": name, "parameters": schema}} for name in ("get", "get_all")]
    form = template.reply_format(ASK, tools, "required", enable_thinking=True)
    expected = [("get_all", arguments), ("get", arguments)][: 1 if form.calls.between is None else 2]
    calls = [
        {"id": f"call0000{i}", "function": {"name": n, "arguments": a}} for i, (n, a) in enumerate(expected)
    ]
    text = written_reply(template, tokenizer, {"role": "assistant", "tool_calls": calls}, tools)
    cuts = sorted(random.sample(range(len(text)), 5))
    assert parse(form, tokenizer, text, cuts) == (None, None, expected), text
    assert allows(form.grammar(), tokenizer, text), text
