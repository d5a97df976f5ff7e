"""Chat messages as OpenAI's clients send them, checked and put in the shape that templates expect.

llama.cpp's counterpart is `common_chat_msgs_parse_oaicompat`.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from refllm.errors import InvalidInputError

Message = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies in which `content` is always a string, a call's `arguments` an object, and nothing is null."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInputError("messages must be a list of at least one message")
    return [_checked_message(f"messages[{i}]", message) for i, message in enumerate(messages)]


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first["role"] in _SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def join_leading_system(messages: list[Message]) -> list[Message]:
    """For templates that show only one system or developer message."""
    leading = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(m["content"] for m in leading)}, *messages[len(leading) :]]


def fold_system_into_user(messages: list[Message], keep_leading: bool = False) -> list[Message]:
    """For templates with no system role, or none in mid-chat: its text joins the nearest user turn."""
    folded = list(takewhile(lambda message: keep_leading and message["role"] in _SYSTEM_ROLES, messages))
    after_system = False
    for message in messages[len(folded) :]:
        is_system = message["role"] in _SYSTEM_ROLES
        after_user = bool(folded) and folded[-1]["role"] == "user"
        if after_user and (is_system or (after_system and message["role"] == "user")):
            folded[-1] = folded[-1] | {"content": f"{folded[-1]['content']}\n\n{message['content']}"}
        else:
            folded.append(message | {"role": "user"} if is_system else message)
        after_system = is_system
    return folded


def _checked_message(where: str, message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidInputError(f"{where} must be an object with a role")
    checked = {key: value for key, value in message.items() if value is not None}
    calls = checked.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise InvalidInputError(f"{where}.tool_calls must be a list")
    if calls:
        checked["tool_calls"] = [_checked_call(f"{where}.tool_calls[{i}]", c) for i, c in enumerate(calls)]
    if "content" not in checked and checked["role"] != "assistant":
        raise InvalidInputError(f"{where} has no content")
    checked["content"] = text_of(where, checked.get("content", ""))
    return checked


def text_of(where: str, content: Any) -> str:
    """A message's content as one string. An error calls the message `where`."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidInputError(f"{where}.content must be a string or a list of text parts")
    for part in content:
        match part:
            case {"type": "text", "text": str()}:
                continue
            case {"type": str(kind)} if kind != "text":
                raise InvalidInputError(f"{where}.content cannot have a part of type {kind!r:.40} here")
        raise InvalidInputError(f'{where}.content has a part that is not {{"type": "text", "text": "..."}}')
    return "\n".join(part["text"] for part in content)


def _checked_call(where: str, call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidInputError(f"{where} needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # templates encode arguments, so a string would be encoded twice
        arguments = _decoded_arguments(arguments)
    if not isinstance(arguments, dict):
        raise InvalidInputError(f"{where}.function.arguments must be a JSON object")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _decoded_arguments(text: str) -> dict[str, Any]:
    """A call that was cut short comes back with every later turn. Refusing it would end the chat for good."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = text
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": text}
