"""The pieces of a chat request, for the APIs that are translated into one."""

from collections.abc import Iterator, Sequence
from typing import Any

from refllm.server.schema import Json


def numbered(name: str, items: Any) -> Iterator[tuple[str, Json]]:
    """Each object of a list, after the name that an error should give it."""
    if not isinstance(items, list):
        raise ValueError(f"{name} must be a list")
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise ValueError(f"{name}[{index}] must be an object")
        yield f"{name}[{index}]", item


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(tool: Json, parameters: Any, name: str) -> Json:
    """Templates print a tool's JSON, so only what a chat client would send is kept, in the same order."""
    function = {
        "name": name,
        "description": tool.get("description") or "",
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    if tool.get("strict"):
        function["strict"] = True
    return {"type": "function", "function": function}


def add_turn(
    messages: list[Json],
    role: str,
    parts: Sequence[Json] = (),
    reasoning: str = "",
    calls: Sequence[Json] = (),
) -> None:
    """Extend the last message if it has this role, since many templates need roles to alternate."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    message = messages[-1]
    message["content"] += parts
    if reasoning:
        message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
    if calls:
        message.setdefault("tool_calls", []).extend(calls)
