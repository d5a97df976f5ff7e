"""What the reply to one chat request may hold besides content, thinking and tool calls, and how to read it.

`tool_syntax` knows each family's spelling, `reply_parser` reads it and `tool_grammar` enforces it.
llama.cpp's counterpart is `common_chat_params`.
"""

from collections.abc import Iterable
from typing import Any

from refllm.errors import InvalidInputError
from refllm.text.reply_parser import ReplyParser
from refllm.text.tokenizer import Tokenizer
from refllm.text.tool_grammar import GrammarWriter
from refllm.text.tool_syntax import Tool, ToolSyntax

_REASONING_MARKERS = (
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
)
_CALL_MARKERS = "<tool_call> </tool_call> [TOOL_CALLS] [CALL_ID] [ARGS] <|python_tag|>"


class ReplyFormat:
    """Made by `ChatTemplate.reply_format`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        prompt: str,
        syntax: ToolSyntax,
        tools: list[Tool],
        tool_choice: Any,
        parallel: bool,
    ) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        self.family = syntax.family
        self._schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        self._parallel, self._forced = parallel, tool_choice not in (None, "auto", "none")
        match tool_choice:
            case None | "auto":
                pass
            case "none":
                self._schemas = {}
            case "required":
                if not tools:
                    raise InvalidInputError("tool_choice is 'required', but there are no tools")
            case {"function": {"name": str(name)}}:
                self._schemas, self._parallel = self._only([name]), False
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
                self._schemas, self._forced = self._only(map(_name_of, allowed)), mode == "required"
            case _:
                raise InvalidInputError(
                    "tool_choice must be auto, none, required, a function or allowed_tools, "
                    f"not {tool_choice!r:.80}"
                )

        known = _REASONING_MARKERS[:1] if self.family == "harmony" else _REASONING_MARKERS[1:]
        markers = next((pair for pair in known if pair[0] in source or pair[1] in source), None)
        # A template turns thinking on by opening it in the prompt, and off by closing it there.
        ending = prompt.rstrip()
        self.reasoning = None if markers is None or ending.endswith(markers[1]) else markers
        self.reasoning_open = self.reasoning is not None and ending.endswith(self.reasoning[0])
        needed = " ".join([*(self.reasoning or ()), _CALL_MARKERS if self._schemas else ""])
        self._shown = {token for token in tokenizer.split_special(needed, True) if isinstance(token, int)}

    def piece(self, token: int) -> bytes:
        """A generated token's bytes, with the control tokens that the parser needs spelled out."""
        return self._tokenizer.piece(token, special=token in self._shown)

    def parser(self) -> ReplyParser:
        """A parser for one reply."""
        return ReplyParser(self.family, self._schemas, self._parallel, self.reasoning, self.reasoning_open)

    def grammar(self) -> str | None:
        """The Lark grammar that enforces `tool_choice`, or None if the model is free not to call."""
        return self.calls_grammar() if self._forced else None

    def calls_grammar(self) -> str | None:
        """For a reply of nothing but calls, after any thinking. None if there is no tool to call."""
        if not self._schemas:
            return None
        writer = GrammarWriter(self._tokenizer, self._syntax)
        return writer.write(self._schemas, self._parallel, self.reasoning, self.reasoning_open)

    def answer_grammar(self, content: str) -> str:
        """For a reply whose content, after any thinking, fits this Lark grammar of one rule."""
        writer = GrammarWriter(self._tokenizer, self._syntax)
        return writer.write_answer(content, self.reasoning, self.reasoning_open)

    def _only(self, names: Iterable[str]) -> dict[str, Any]:
        try:
            return {name: self._schemas[name] for name in names}
        except KeyError as name:
            raise InvalidInputError(f"tool_choice names {name!s:.80}, which is not among the tools") from None


def _name_of(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise InvalidInputError(f"each of allowed_tools must name a function, which {tool!r:.80} does not")
