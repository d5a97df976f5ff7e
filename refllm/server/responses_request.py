"""A request to OpenAI's Responses API, translated into a chat request.

The server is stateless: a client sends the whole history each time. Counterpart: llama-server's
`server_chat_convert_responses_to_chatcmpl`.
"""

import logging
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import model_validator

from refllm.server.schema import CountOrAll, Json, TranslatedRequest, aliases
from refllm.server.translation import add_turn, function_tool, image_part, numbered, text_part, tool_call

logger = logging.getLogger(__name__)

_STATELESS = "this server stores nothing, so send the whole history as input, with store set to false"
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "text", "tool_choice", "tools")


class ResponsesRequest(TranslatedRequest):
    n_predict: Annotated[CountOrAll, aliases("max_output_tokens", "n_predict", "max_tokens")] = -1
    echoed: Json  # what a response repeats of its request
    namespaces: dict[str, tuple[str, str]]  # a function's name in the chat -> its namespace and own name

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, body: Json) -> Json:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if body.get(name):
                raise ValueError(f"{name} is not supported: {_STATELESS}")
        if "input" not in body:
            raise ValueError("input is required")
        given = body["input"]
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        messages = _messages(body.get("instructions"), items)
        tools = list(_functions("tools", body.get("tools", [])))
        for where, item in numbered("input", items):
            if item.get("type") == "additional_tools":
                tools += _functions(f"{where}.tools", item.get("tools"))
        chat = {
            "messages": messages,
            "tools": [function_tool(tool, tool.get("parameters"), _chat_name(tool)) for tool in tools]
            or None,
            "tool_choice": _tool_choice(body.get("tool_choice")),
            "add_generation_prompt": True,  # in this API, a last message of the assistant is not a prefill
            "echoed": {name: body[name] for name in _ECHOED if name in body},
            "namespaces": {_chat_name(t): (t["namespace"], t["name"]) for t in tools if t.get("namespace")},
        }
        return cls.merged(body, chat | _options(body))


def _options(body: Json) -> Json:
    for name, kind in {"reasoning": dict, "text": dict, "include": list}.items():
        if not isinstance(body.get(name, kind()), kind):
            raise ValueError(f"{name} must be {'an object' if kind is dict else 'a list'}")
    options: Json = {}
    if effort := body.get("reasoning", {}).get("effort"):
        options["reasoning_effort"] = effort
    if body.get("top_logprobs") or "message.output_text.logprobs" in body.get("include", ()):
        options["logprobs"] = True
    match body.get("text", {}).get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "json_schema", **described}:
            options["response_format"] = {"type": "json_schema", "json_schema": described}
        case {"type": "json_object"}:
            options["response_format"] = {"type": "json_object"}
        case _:
            raise ValueError("text.format.type must be text, json_object or json_schema")
    return options


def _messages(instructions: Any, items: Any) -> list[Json]:
    """The assistant's thinking, text and calls are separate items here, and one message in a chat."""
    messages: list[Json] = []
    if instructions:
        messages.append({"role": "system", "content": _parts("instructions", instructions)})
    for where, item in numbered("input", items):
        match {"type": "message" if "role" in item else "item_reference"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                add_turn(messages, "assistant", _parts(f"{where}.content", content))
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _parts(f"{where}.content", content)})
            case {"type": "reasoning"}:
                if thought := _parts(f"{where}.content", item.get("content") or item.get("summary") or []):
                    add_turn(messages, "assistant", reasoning="\n".join(p.get("text", "") for p in thought))
            case {"type": "function_call", "call_id": str(call_id), "name": str(), "arguments": arguments}:
                add_turn(messages, "assistant", calls=[tool_call(call_id, _chat_name(item), arguments)])
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                parts = _parts(f"{where}.output", output)
                messages.append({"role": "tool", "content": parts, "tool_call_id": call_id})
            case {"type": "additional_tools"}:
                pass
            case {"type": "item_reference"} if "id" in item:
                raise ValueError(f"{where} refers to a stored item: {_STATELESS}")
            case _:
                raise ValueError(
                    f"{where} must be a message (role, content), a function_call (call_id, name, arguments), "
                    f"a function_call_output (call_id, output) or reasoning; "
                    f"its type is {item.get('type')!r:.40}"
                )
    return messages


def _parts(name: str, content: Any) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for where, part in numbered(name, content):
        match part:
            case {
                "type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text",
                "text": str(text),
            } | {"type": "refusal", "refusal": str(text)}:
                parts.append(text_part(text))
            case {"type": "input_image", "image_url": str(url)}:
                parts.append(image_part(url))
            case _:
                raise ValueError(
                    f"{where} must be text, or an input_image with an image_url; "
                    f"files and audio are not supported, and its type is {part.get('type')!r:.40}"
                )
    return parts


def _functions(name: str, tools: Any) -> Iterator[Json]:
    """Other tools would have to run on the server. Agents list them unasked, so they are skipped."""
    for where, tool in numbered(name, tools):
        match tool:
            case {"type": "function", "name": str()}:
                yield tool
            case {"type": "function"}:
                raise ValueError(f"{where} needs a name")
            case {"type": "namespace", "name": str(namespace), "tools": inside}:
                yield from (each | {"namespace": namespace} for each in _functions(f"{where}.tools", inside))
            case _:
                logger.info("skipping a tool of type %.40r", tool.get("type"))


def _chat_name(function: Json) -> str:
    """Templates know no namespaces, so a function's namespace becomes part of its name."""
    return f"{function['namespace']}__{function['name']}" if function.get("namespace") else function["name"]


def _tool_choice(choice: Any) -> Any:
    match choice:
        case None | str():
            return choice
        case {"type": "function", "name": str()}:
            return {"type": "function", "function": {"name": _chat_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": tools}:
            allowed = [_tool_choice(tool) for tool in _functions("tool_choice.tools", tools)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
    raise ValueError("tool_choice must be auto, none, required, a function or allowed_tools")
