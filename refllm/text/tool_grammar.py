"""A grammar, in llguidance's Lark dialect, under which a reply can only be tool calls that fit their schemas.

A control token has no bytes, so the grammar names it by id, as <[7]>. Everything else is matched as text.
"""

import json
import re
from typing import Any

from refllm.text.tokenizer import Tokenizer
from refllm.text.tool_syntax import ToolSyntax
from refllm.text.xml_values import needs_quotes, string_forms

# JSON as the templates write it. Left free, white space is where a weak model loops for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_HARMONY_CALL = "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments"
_HARMONY_ANSWER = "<|channel|>final<|message|>"
_ANY_TEXT = "/(?s:.*)/"


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, syntax: ToolSyntax) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        self._rules: list[str] = []

    def write(
        self, schemas: dict[str, Any], parallel: bool, reasoning: tuple[str, str] | None, reasoning_open: bool
    ) -> str:
        syntax = self._syntax
        # gpt-oss puts the recipient after the channel, though its template puts it before.
        forms = [syntax.call, _HARMONY_CALL] if syntax.family == "harmony" else [syntax.call]
        call = self._rule(" | ".join(self._call(form, *tool) for tool in schemas.items() for form in forms))
        more = f"({self._text(syntax.between)} {call})*" if parallel and syntax.between is not None else ""
        calls = f"{self._text(syntax.around[0])} {call} {more} {self._text(syntax.around[1])}"
        return self._after_thinking(calls, reasoning, reasoning_open)

    def write_answer(self, content: str, reasoning: tuple[str, str] | None, reasoning_open: bool) -> str:
        """For a reply without calls, whose content fits a grammar of one rule."""
        header = self._text(_HARMONY_ANSWER) if self._syntax.family == "harmony" else ""
        answer = self._rule(content.removeprefix("start:").strip())
        return self._after_thinking(f"{header} {answer}", reasoning, reasoning_open)

    def _after_thinking(self, rest: str, reasoning: tuple[str, str] | None, reasoning_open: bool) -> str:
        thinking = ""
        if reasoning and self._syntax.family == "harmony":
            next_message = self._text("<|start|>assistant")
            thinking = f"({self._text(reasoning[0])} {self._until(reasoning[1])} {next_message})?"
        elif reasoning:
            thinking = f"{self._until(reasoning[1])} /\\n{{1,2}}/?"
            thinking = thinking if reasoning_open else f"({self._text(reasoning[0])} {thinking})?"
        return "\n".join([f"start: {thinking} {rest}", *self._rules]) + "\n"

    def _call(self, form: str, name: str, schema: dict[str, Any]) -> str:
        if "properties" in schema:
            schema = {"additionalProperties": False} | schema
        is_xml = self._syntax.family == "xml"
        arguments = self._xml_arguments(schema) if is_xml else self._json({"type": "object"} | schema)
        slots = {"$arguments": arguments, "$id": "/[A-Za-z0-9]{9}/"}
        parts = re.split(r"(\$arguments|\$id)", form.replace("$name", name))
        return " ".join(slots[part] if part in slots else self._text(part) for part in parts)

    def _xml_arguments(self, schema: dict[str, Any]) -> str:
        arguments = []
        for key, inner in schema.get("properties", {}).items():
            strings, end = string_forms(inner, schema), self._text("\n</parameter>")
            choices = [value for form in strings for value in _choices(form) if isinstance(value, str)]
            if any(not _choices(form) and not needs_quotes(form) for form in strings):
                value = self._rule(r"/(\n(?s:.*))?\n<\/parameter>/", lazy=True)
            elif choices:
                value = f'"\\n" ({" | ".join(map(_literal, dict.fromkeys(choices)))}) {end}'
            else:
                shared = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
                value = f'"\\n" {self._json(shared | (inner if isinstance(inner, dict) else {}))} {end}'
            argument = f'({_literal(f"<parameter={key}>")} {value} "\\n")'
            arguments.append(argument if key in schema.get("required", []) else argument + "?")
        return " ".join(arguments)

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rule("%json " + json.dumps(schema | {"x-guidance": _LAYOUT}))

    def _until(self, marker: str) -> str:
        if self._tokenizer.token_id(marker) in self._tokenizer.control_tokens:
            return f"{_ANY_TEXT}? {self._text(marker)}"
        return self._rule(f"{_ANY_TEXT} {_literal(marker)}", lazy=True)

    def _text(self, text: str) -> str:
        symbols = []
        for part in self._tokenizer.split_special(text, parse_special=True):
            if part in self._tokenizer.control_tokens:
                symbols.append(f"<[{part}]>")
            else:
                symbols.append(
                    _literal(part if isinstance(part, str) else self._tokenizer.piece(part).decode())
                )
        return " ".join(symbols)

    def _rule(self, body: str, lazy: bool = False) -> str:
        """Name a part of the grammar. A lazy one ends at the first place it can."""
        name = f"part{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name


def _choices(form: dict[str, Any]) -> list[Any]:
    values = [form["const"]] if "const" in form else form.get("enum")
    return values if isinstance(values, list) else []


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
