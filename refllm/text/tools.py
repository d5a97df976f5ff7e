"""A request's tools, checked, and its earlier calls and results, fitted to what a template can show."""

import hashlib
import json
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from refllm.errors import InvalidInputError
from refllm.grammars.schema import Schema
from refllm.text.messages import Message, with_system_text
from refllm.text.probing import CallSupport
from refllm.text.reply_syntax import CallSyntax

Tool = dict[str, Any]

NAME_CHARACTER = r"[\w.:/-]"
# Without this, a small model tends to repeat its call.
_AFTER_RESULTS = "Answer in plain words, unless you need another function."


def checked_tools(tools: Any) -> list[Tool]:
    """Tools in OpenAI's shape, each with a description and a schema for an object. `strict` moves up."""
    if not isinstance(tools, list | tuple | None):
        raise InvalidInputError("tools must be a list")
    checked: dict[str, Tool] = {}
    for i, tool in enumerate(tools or []):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise InvalidInputError(f'tools[{i}] must be {{"type": "function", "function": {{...}}}}')
        name = function.get("name")
        description = function.get("description") or ""
        if not isinstance(name, str) or not re.fullmatch(NAME_CHARACTER + "{1,128}", name) or name in checked:
            raise InvalidInputError(f"tools[{i}] needs a name of its own, made of letters, digits and _.:/-")
        schema = _with_empty_parts(function.get("parameters") or {"type": "object", "properties": {}})
        if not isinstance(description, str) or not _is_object_schema(schema):
            raise InvalidInputError(
                f"tool {name} needs text as its description and an object's schema as parameters"
            )
        checked[name] = {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": schema},
        }
        if function.get("strict") is True:
            checked[name]["strict"] = True
    return list(checked.values())


def _with_empty_parts(schema: Any) -> Any:
    """Go writes an empty map or list as null, and PHP an empty map as a list. So do MCP servers in them."""
    if not isinstance(schema, dict):
        return schema
    empty: dict[str, Any] = {"properties": {}, "required": []}
    return schema | {
        name: value for name, value in empty.items() if name in schema and schema[name] in (None, [])
    }


def _is_object_schema(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return False
    return isinstance(schema.get("properties", {}), dict) and isinstance(schema.get("required", []), list)


def plain_tool(tool: Tool) -> Tool:
    """For a template that fails on a schema. An argument gets one type; its description has the rest."""
    root = tool["function"]["parameters"]
    schema = Schema(root, lenient=True)
    forms = [form for form in schema.forms(root) if form["type"] == "object"] or [{}]
    properties = {}
    for key, node in (item for form in forms for item in form.get("properties", {}).items()):
        form = next((form for form in schema.forms(node) if form["type"] != "null"), {"type": "string"})
        kind = form["type"]
        rest = {k: v for k, v in node.items() if (k, v) != ("type", kind)} if isinstance(node, dict) else {}
        properties[key] = {"type": kind, "description": _described(rest.pop("description", ""), rest)}
        if kind == "array":
            item_kinds = (item["type"] for item in schema.forms(form.get("items", True)))
            properties[key]["items"] = {
                "type": next((k for k in item_kinds if k not in ("null", "array")), "object")
            }
    required = [key for key in properties if all(key in form.get("required", ()) for form in forms)]
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    function = {
        "description": _described(tool["function"]["description"], definitions),
        "parameters": {"type": "object", "properties": properties, "required": required},
    }
    return tool | {"function": tool["function"] | function}


def _described(text: Any, rest: dict[str, Any]) -> str:
    schema = f"Schema: {json.dumps(rest, ensure_ascii=False)}" if rest else ""
    return f"{text or ''} {schema}".strip()


def fit_messages(support: CallSupport, messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Rewrite the calls and results among the messages into what the template can show."""
    syntax = support.syntax
    if not support.writes_calls:
        messages = [_with_calls_as_content(syntax, message) for message in messages]
    elif syntax.between is None:
        messages = _one_call_a_turn(messages)
    if syntax.taught:
        messages = _with_results_from_user(messages)
    if support.short_ids:
        messages = [_with_short_ids(message) for message in messages]
    if support.text_arguments:
        messages = [_with_text_arguments(message) for message in messages]
    if support.null_content:
        messages = [m | {"content": None} if "tool_calls" in m else m for m in messages]
    if tools and not support.lists_tools:
        messages = with_system_text(messages, _instructions(syntax, tools))
    return messages


def _instructions(syntax: CallSyntax, tools: list[Tool]) -> str:
    """Small models copy whatever markup this names, so it names none but a call's."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = syntax.write({"name": "function_name", "arguments": {"argument_name": "value"}})
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, reply in exactly this form:\n{example}\n"
        "Once you have its result, or if no function helps, answer in plain words."
    )


def _with_calls_as_content(syntax: CallSyntax, message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    written = syntax.write(*(call["function"] for call in message["tool_calls"]))
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], written]))}


def _with_results_from_user(messages: list[Message]) -> list[Message]:
    """In plain words: a model that was not trained on tags around a result copies them into its answer."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"The function returned:\n{message['content']}" for message in run]
            turns.append({"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])})
            continue
        first, *rest = run
        if turns and first["role"] == "user":  # many templates refuse two user turns in a row
            turns[-1]["content"] += "\n\n" + first["content"]
        else:
            turns.append(first)
        turns += rest
    return turns


def _with_text_arguments(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return (
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but nine letters and digits."""

    def short(call_id: Any) -> str:
        text = str(call_id)
        return (
            text
            if re.fullmatch("[A-Za-z0-9]{9}", text)
            else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
        )

    if "tool_calls" in message:
        return message | {
            "tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]
        }
    return (
        message | {"tool_call_id": short(message.get("tool_call_id"))}
        if message["role"] == "tool"
        else message
    )


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """call a + call b, result a, result b -> call a, result a, call b, result b."""
    turns: list[Message] = []
    rest = messages[::-1]
    while rest:
        message = rest.pop()
        calls = message.get("tool_calls", [])
        results = []
        if not calls:
            turns.append(message)
        while calls and rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for call in calls:
            turns.append(message | {"tool_calls": [call]})
            message = {"role": message["role"], "content": ""}
            own = next((result for result in results if result.get("tool_call_id") == call.get("id")), None)
            if own is not None:
                results.remove(own)
                turns.append(own)
        turns += results
    return turns
