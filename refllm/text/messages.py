"""Chat messages as OpenAI's clients send them, checked and put in the shape that templates expect.

llama.cpp's counterpart is `common_chat_msgs_parse_oaicompat`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from refllm.errors import InvalidInputError

Message = dict[str, Any]


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies in which `content` is always a string, a call's `arguments` an object, and nothing is null."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidInputError("messages must be a list of at least one message")
    return [_checked_message(f"messages[{i}]", message) for i, message in enumerate(messages)]


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def fold_system_into_user(messages: list[Message]) -> list[Message]:
    """For templates with no system role: what the system says opens the user's next turn."""
    folded: list[Message] = []
    open_turn = False
    for message in messages:
        if open_turn and message["role"] in ("system", "user"):
            folded[-1]["content"] += "\n\n" + message["content"]
        else:
            folded.append(message | {"role": "user"} if message["role"] == "system" else message)
        open_turn = message["role"] == "system"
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
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"{where}.function.arguments is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise InvalidInputError(f"{where}.function.arguments must be a JSON object")
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
