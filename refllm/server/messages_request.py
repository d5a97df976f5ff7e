"""A request to Anthropic's Messages API, translated into a chat request.

Counterpart: llama-server's `server_chat_convert_anthropic_to_oai`.
"""

import logging
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, model_validator

from refllm.server.schema import CountOrAll, Json, ShortTexts, TranslatedRequest, aliases
from refllm.server.translation import add_turn, function_tool, image_part, numbered, text_part, tool_call

logger = logging.getLogger(__name__)

# Claude Code starts its system prompt with these fields, and one changes in every request. They mean nothing
# to a model, and with them no request would ever hit the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;)*\s*")


class MessagesRequest(TranslatedRequest):
    UNSUPPORTED = TranslatedRequest.UNSUPPORTED | dict.fromkeys(
        ("container", "mcp_servers", "logprobs", "n_probs"), bool
    )

    n_predict: Annotated[CountOrAll, aliases("max_tokens", "n_predict")] = -1
    stop: Annotated[ShortTexts, aliases("stop_sequences", "stop")] = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, body: Json) -> Json:
        if "messages" not in body:
            raise ValueError("messages is required")
        chat = {
            "messages": _system(body.get("system", "")) + _messages(body["messages"]),
            "tools": list(_functions(body.get("tools", []))) or None,
            **_tool_choice(body.get("tool_choice")),
            **_thinking(body.get("thinking")),
            **_output(body.get("output_config", {}), body.get("output_format")),
        }
        return cls.merged(body, chat)


def _system(system: Any) -> list[Json]:
    parts = [
        text_part(_BILLING_HEADER.sub("", part["text"])) if "text" in part else part
        for part in _parts("system", system)
    ]
    parts = [part for part in parts if part != text_part("")]
    return [{"role": "system", "content": parts}] if parts else []


def _messages(given: Any) -> list[Json]:
    """A user's message holds the results of tool calls, each of which is a message of its own in a chat."""
    messages: list[Json] = []
    for where, message in numbered("messages", given):
        role = message.get("role")
        if role not in ("user", "assistant", "system"):
            raise ValueError(f"{where}.role must be user, assistant or system")
        parts: list[Json] = []
        calls: list[Json] = []
        thoughts: list[str] = []
        has_results = False
        for inside, block in _blocks(f"{where}.content", message.get("content")):
            match role, block:
                case "assistant", {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # encrypted by another server
                case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                    calls.append(tool_call(call_id, name, block.get("input", {})))
                case "user", {"type": "tool_result", "tool_use_id": str()}:
                    messages.append(_tool_result(inside, block))
                    has_results = True
                case _:
                    parts += _block_parts(inside, block)
        if parts or not has_results:
            add_turn(messages, role, parts, "\n".join(thoughts), calls)
    if not messages:
        raise ValueError("messages must have at least one message")
    return messages


def _tool_result(where: str, block: Json) -> Json:
    parts = _parts(f"{where}.content", block.get("content") or "")
    if block.get("is_error"):  # no template has a place for the flag
        parts.insert(0, text_part("Error:"))
    return {"role": "tool", "content": parts, "tool_call_id": block["tool_use_id"]}


def _blocks(name: str, content: Any) -> Iterator[tuple[str, Json]]:
    return numbered(name, [text_part(content)] if isinstance(content, str) else content)


def _parts(name: str, content: Any) -> list[Json]:
    return [part for where, block in _blocks(name, content) for part in _block_parts(where, block)]


def _block_parts(where: str, block: Json) -> list[Json]:
    """The text and images that a block stands for."""
    labels = (block.get(name) for name in ("title", "source", "context"))
    heading = [text_part(label) for label in labels if isinstance(label, str)]
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return [text_part(text)]
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return [image_part(f"data:{kind};base64,{data}")]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [image_part(url)]
        case (
            {"type": "document", "source": {"type": "text", "data": content}}
            | {"type": "document", "source": {"type": "content", "content": content}}
            | {"type": "search_result", "content": content}
        ):
            return heading + _parts(f"{where}.content", content)
    raise ValueError(
        f"{where}, of type {block.get('type')!r:.40}, lacks a field or cannot stand here; "
        "PDFs, stored files and the blocks of server tools are not supported"
    )


def _functions(tools: Any) -> Iterator[Json]:
    """Anthropic's own tools come with no schema, and most run on the server. They are skipped."""
    for where, tool in numbered("tools", tools):
        if tool.get("type") not in (None, "custom"):
            logger.info("skipping a tool of type %.40r", tool["type"])
        elif isinstance(tool.get("name"), str):
            yield function_tool(tool, tool.get("input_schema"), tool["name"])
        else:
            raise ValueError(f"{where} needs a name")


def _tool_choice(choice: Any) -> Json:
    chosen: str | Json
    match choice:
        case None:
            return {}
        case {"type": "auto" | "none"}:
            chosen = choice["type"]
        case {"type": "any"}:
            chosen = "required"
        case {"type": "tool", "name": str(name)}:
            chosen = {"type": "function", "function": {"name": name}}
        case _:
            raise ValueError("tool_choice.type must be auto, any, none, or tool with a name")
    return {"tool_choice": chosen, "parallel_tool_calls": not choice.get("disable_parallel_tool_use")}


def _thinking(thinking: Any) -> Json:
    match thinking:
        case None:
            return {}
        case {"type": "disabled"}:
            return {"enable_thinking": False}
        case {"type": str(), "budget_tokens": int(budget)} if budget >= 0:
            return {"enable_thinking": True, "reasoning_budget": budget}
        case {"type": "enabled" | "adaptive" | "between_tools"} if "budget_tokens" not in thinking:
            return {"enable_thinking": True}
    raise ValueError("thinking.type must be enabled, adaptive or disabled, and budget_tokens a count")


def _output(config: Any, older_format: Any) -> Json:
    """`output_format` is what `output_config.format` was called at first."""
    if not isinstance(config, dict):
        raise ValueError("output_config must be an object")
    options = {"reasoning_effort": config["effort"]} if config.get("effort") else {}
    match config.get("format") or older_format:
        case None:
            return options
        case {"type": "json_schema", "schema": schema}:
            return options | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    raise ValueError("output_config.format must have the type json_schema, and a schema")
