"""What the reply to one chat request may hold, as a grammar that enforces it and a parser that reads it.

Both come from the same syntax, which `probing` derives from the template. Counterpart: `common_chat_params`.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

from refllm.errors import InvalidInputError
from refllm.grammars.schema import Schema
from refllm.text import markup
from refllm.text.probing import TemplateProfile
from refllm.text.reply_grammar import ReplyGrammar
from refllm.text.reply_parser import ReplyParser
from refllm.text.reply_syntax import (
    OPTIONAL_CALL_TAG,
    VARIANTS,
    CallSyntax,
    ReplySyntax,
    TurnSyntax,
    all_markup,
)
from refllm.text.tokenizer import Tokenizer
from refllm.text.tools import Tool

# Where the prompt leaves the model: free to think, in its thinking, past it, or in content that is prefilled.
Phase = Literal["start", "thinking", "answer", "content"]


class ReplyStart(NamedTuple):
    phase: Phase
    text: str = ""  # what a prefilled reply adds to the prompt
    content: str = ""  # the part of that which is content
    thought: str = ""  # and the part which is thinking


def start_reply(turn: TurnSyntax, prompt: str, prefill: Mapping[str, Any] | None = None) -> ReplyStart:
    """A template turns thinking on by opening it in the prompt, and off by closing it there."""
    thinking = turn.thinking
    phase: Phase = "start"
    if thinking:
        closed = (thinking.opening if turn.next_message else "") + thinking.closing
        if markup.ends_with(prompt, closed):
            phase = "answer"
        elif markup.ends_with(prompt, thinking.opening):
            phase = "thinking"
    content = prefill["content"] if prefill else ""
    thought = str(prefill.get("reasoning_content", "")) if prefill else ""
    text = ""
    if thinking and phase != "answer":
        if content.lstrip().startswith(thinking.opening.strip()):  # the client spelled the thinking out
            spelled = content.lstrip().removeprefix(thinking.opening.strip()).lstrip()
            thought, closing, content = spelled.partition(thinking.closing.strip())
            thought = thought.rstrip() if closing else thought
            content = content.lstrip()
            if not content:
                text = (thinking.opening if phase == "start" else "") + spelled
                return ReplyStart("answer" if closing else "thinking", text, thought=thought)
        # A model that has begun to answer must see its thinking closed, unless that is a message of its own.
        if thought or (content and (phase == "thinking" or not turn.next_message)):
            text = (thinking.opening if phase == "start" else "") + thought
            if not content:
                return ReplyStart("thinking", text, thought=thought)
            text = text.removesuffix(markup.leading_space(thinking.closing)) if thought else text
            text += thinking.closing
    if not content:
        return ReplyStart(phase)
    opening = turn.content_opening.lstrip() if (prompt + text)[-1:].isspace() else turn.content_opening
    return ReplyStart("content", text + opening + content, content, thought)


class ReplyFormat:
    """Made by `ChatTemplate.reply_format`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: TemplateProfile,
        prompt: ReplyStart,
        syntax: CallSyntax,
        tools: list[Tool],
        tool_choice: Any,
        parallel: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._syntax = ReplySyntax(source.turn, syntax)
        self._start = prompt
        self.turn = source.turn
        self.calls = syntax
        self.phase = prompt.phase
        self.parallel = parallel
        self.forced = tool_choice not in (None, "auto", "none")
        self._strict = {tool["function"]["name"] for tool in tools if tool.get("strict")}
        self.schemas = {tool["function"]["name"]: _arguments_schema(tool) for tool in tools}
        match tool_choice:
            case None | "auto":
                pass
            case "none":
                self.schemas = {}
            case "required":
                if not tools:
                    raise InvalidInputError("tool_choice is 'required', but there are no tools")
            case {"function": {"name": str(name)}}:
                self.schemas = self._only([name])
                self.parallel = False
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
                self.schemas = self._only(map(_name_of, allowed))
                self.forced = mode == "required"
            case _:
                raise InvalidInputError(
                    "tool_choice must be auto, none, required, a function or allowed_tools, "
                    f"not {tool_choice!r:.80}"
                )

    @property
    def family(self) -> str:
        return self.calls.family

    @property
    def reasoning(self) -> tuple[str, str] | None:
        """The markers around thinking, if the reply may have any."""
        thinking = self.turn.thinking
        if thinking is None or self.phase not in ("start", "thinking"):
            return None
        closing = markup.first_chunk(thinking.closing) if self.turn.next_message else thinking.closing
        return thinking.opening.strip(), closing.strip()

    @property
    def reasoning_open(self) -> bool:
        return self.phase == "thinking"

    def piece(self, token: int) -> bytes:
        """A generated token's bytes, with the control tokens that the parser needs spelled out."""
        return self._tokenizer.piece(token, special=token in self._shown)

    def parser(self, stop: str | Iterable[str] = (), keep_thinking: bool = False) -> ReplyParser:
        """For one reply. A stop string ends its content. With `keep_thinking`, thinking is content too."""
        prefilled = bool(self._start.text) and self.phase != "answer"
        options: dict[str, Any] = {"prefilled": prefilled, "stop": stop, "keep_thinking": keep_thinking}
        return ReplyParser(
            self._syntax, self.schemas, self.parallel, self.reasoning, self.reasoning_open, **options
        )

    def grammar(self) -> str | None:
        """The Lark grammar that enforces `tool_choice`, or None if the model is free not to call."""
        return self.calls_grammar() if self.forced else None

    def calls_grammar(self, from_call: bool = False) -> str | None:
        """For a reply of nothing but calls, after any thinking. None if there is no tool to call.

        With `from_call` it is a lazy grammar: it starts where `ReplyParser.call_start` says that a call does.
        """
        if not self.schemas:
            return None
        writer = ReplyGrammar(self._tokenizer)
        before = "" if from_call else self._thinking(writer)
        openings = [self.calls.opening]
        after_content = self.phase == "content" and not from_call
        if after_content and self.turn.next_message:
            before = writer.next_message(self.turn)
        elif after_content and self.calls.after_content is not None:
            openings = [self.calls.after_content]
        elif OPTIONAL_CALL_TAG in self._syntax.call_openings:
            openings.append(OPTIONAL_CALL_TAG)
        return writer.finish(
            before, writer.calls(self.calls, openings, self.schemas, self._strict, self.parallel)
        )

    def answer_grammar(self, content: str) -> str:
        """For a reply whose content, after any thinking, fits this Lark grammar."""
        if not self.schemas and not "".join(all_markup(self.turn)).strip():
            return content
        writer = ReplyGrammar(self._tokenizer)
        answer = writer.answer(self.turn, has_begun=self.phase == "content")
        return writer.finish(self._thinking(writer), answer, joined=content)

    def _thinking(self, writer: ReplyGrammar) -> str:
        return (
            writer.thinking(self.turn.thinking, self.reasoning_open)
            if self.turn.thinking and self.reasoning
            else ""
        )

    @cached_property
    def _shown(self) -> set[int]:
        texts = all_markup(self.turn)
        if self.schemas:
            texts += all_markup(self.calls) + self._syntax.call_openings
        if self.turn.header_end:
            texts += VARIANTS.values()
        return {
            part for text in texts for part in self._tokenizer.split_control(text) if isinstance(part, int)
        }

    def _only(self, names: Iterable[str]) -> dict[str, Schema]:
        try:
            return {name: self.schemas[name] for name in names}
        except KeyError as name:
            raise InvalidInputError(f"tool_choice names {name!s:.80}, which is not among the tools") from None


def _arguments_schema(tool: Tool) -> Schema:
    """A fault in a schema stops only a strict tool. One that lists no properties takes no arguments."""
    schema = {"type": "object"} | tool["function"]["parameters"]
    if schema.get("properties") == {} and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        schema.setdefault("additionalProperties", False)
    return Schema(schema, lenient=not tool.get("strict"))


def _name_of(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise InvalidInputError(f"each of allowed_tools must name a function, which {tool!r:.80} does not")
