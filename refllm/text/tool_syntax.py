"""The ways in which model families write a tool call, and how to fit a conversation to each.

No metadata names the way, and names of models mislead. So we have the template write out one known call,
and look for it in each spelling. llama.cpp's counterpart is `common/chat.cpp`.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from string import Template
from typing import Any

from refllm.errors import InvalidInputError
from refllm.text.messages import Message, with_system_text

Tool = dict[str, Any]


@dataclass(frozen=True)
class ToolSyntax:
    family: str
    call: str  # with $name, $arguments and $id
    between: str | None = None  # what separates calls; None if a reply holds at most one
    around: tuple[str, str] = ("", "")  # what encloses them all

    def write(self, name: str, arguments: dict[str, Any], call_id: str = "") -> str:
        text = json.dumps(arguments, ensure_ascii=False)
        if self.family == "xml":
            text = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return Template(self.call).substitute(name=name, arguments=text, id=call_id)


_HERMES = ToolSyntax("hermes", '<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>', "\n")
_SYNTAXES = (
    _HERMES,
    ToolSyntax("xml", "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>", "\n"),
    ToolSyntax(
        "mistral", '{"name": "$name", "arguments": $arguments, "id": "$id"}', ", ", ("[TOOL_CALLS][", "]")
    ),
    ToolSyntax("mistral", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments", ""),
    ToolSyntax("mistral", "[TOOL_CALLS]$name[ARGS]$arguments", ""),
    ToolSyntax("harmony", " to=functions.$name<|channel|>commentary json<|message|>$arguments"),
    ToolSyntax("llama3", '{"name": "$name", "parameters": $arguments}'),
)
GENERIC = replace(_HERMES, family="generic")  # for every other template: we teach it in the system prompt

_PROBE_CALL: dict[str, Any] = {"name": "find_city", "arguments": {"country": "Peru"}}
_PROBE_ID = "a1b2c3d4e"
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_city",
            "description": "Finds a capital.",
            "parameters": {
                "type": "object",
                "properties": {"country": {"type": "string", "description": "Its name."}},
                "required": ["country"],
            },
        },
    }
]
PROBE_MESSAGES: list[Message] = [
    {"role": "user", "content": "Which city?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _PROBE_ID, "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "content": "Lima", "name": "find_city", "tool_call_id": _PROBE_ID},
]


def detect_syntax(rendered_probe: str) -> ToolSyntax:
    """The syntax of a template, from what it made of PROBE_MESSAGES and PROBE_TOOLS."""
    if "Finds a capital." in rendered_probe and "Lima" in rendered_probe:
        for syntax in _SYNTAXES:
            call = syntax.write(**_PROBE_CALL, call_id=_PROBE_ID).join(syntax.around)
            if "".join(call.split()) in "".join(rendered_probe.split()):
                return syntax
    return GENERIC


def checked_tools(tools: Any) -> list[Tool]:
    """Tools in OpenAI's shape, each with a description and a schema for an object."""
    if not isinstance(tools, list | tuple | None):
        raise InvalidInputError("tools must be a list")
    checked: dict[str, Tool] = {}
    for i, tool in enumerate(tools or []):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise InvalidInputError(f'tools[{i}] must be {{"type": "function", "function": {{...}}}}')
        name, description = function.get("name"), function.get("description") or ""
        if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name) or name in checked:
            raise InvalidInputError(f"tools[{i}] needs a name of its own, made of letters, digits and _.:/-")
        schema = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(description, str) or not _is_object_schema(schema):
            raise InvalidInputError(
                f"tool {name} needs text as its description and an object's schema as parameters"
            )
        checked[name] = {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": schema},
        }
    return list(checked.values())


def _is_object_schema(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        return False
    return isinstance(schema.get("properties", {}), dict) and isinstance(schema.get("required", []), list)


def fit_messages(syntax: ToolSyntax, messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Rewrite the calls and results among the messages into what the template can show."""
    if syntax is GENERIC:
        messages = _as_plain_turns(messages)
        return with_system_text(messages, _instructions(tools)) if tools else messages
    if syntax.family == "mistral":
        return [_with_short_ids(message) for message in messages]
    if syntax.family == "harmony":
        messages = [_with_thinking(message) for message in messages]
    return messages if syntax.between is not None else _one_call_a_turn(messages)


def _instructions(tools: list[Tool]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = GENERIC.write("function_name", {"argument_name": "value"})
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, reply in exactly this form:\n{example}\n"
        "Its result will come back inside <tool_response> tags. If you need no function, just answer."
    )


def _as_plain_turns(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            written = [GENERIC.write(**call["function"]) for call in calls]
            message = {"role": role, "content": "\n".join(filter(None, [content, *written]))}
        elif role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if after_result and message["role"] == "user":  # many templates refuse two user turns in a row
            turns[-1]["content"] += "\n" + message["content"]
        else:
            turns.append(message)
        after_result = role == "tool"
    return turns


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


def _with_thinking(message: Message) -> Message:
    """gpt-oss keeps the thinking before a call, under another name, and only in place of content."""
    if "tool_calls" in message and "reasoning_content" in message and not message["content"]:
        return message | {"thinking": message["reasoning_content"]}
    return message


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """call a + call b, result a, result b -> call a, result a, call b, result b."""
    turns: list[Message] = []
    rest = messages[::-1]
    while rest:
        message = rest.pop()
        calls, results = message.get("tool_calls", []), []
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
