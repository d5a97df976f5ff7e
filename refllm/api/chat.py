"""A conversation made into a prompt, together with what is needed to constrain and read the reply."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refllm.api.image_sources import ImageSources
from refllm.api.images import ChatImages, ImageReader
from refllm.engine.grammar import Grammar
from refllm.engine.sampling import check_number
from refllm.errors import InvalidInputError
from refllm.text import ChatTemplate, ReplyFormat, ReplyParser, Tokenizer
from refllm.text.messages import checked_messages

Messages = Sequence[Mapping[str, Any]]

REASONING_FORMATS = ("auto", "deepseek", "none")
_RESERVED = {"self", "messages", "tools", "tool_choice", "parallel_tool_calls", "add_generation_prompt"}
_RESERVED |= {"parse_special", "placeholders"}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The first four are as in OpenAI's API."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning: bool | None = None  # the template's `enable_thinking`
    reasoning_budget: int = -1  # tokens of thinking, after which it is closed; -1 is no limit
    reasoning_budget_message: str = ""  # the last words of thinking that the budget ends
    reasoning_format: str = "auto"  # "none" leaves the thinking in the content
    continue_final_message: bool = False  # assistant prefill: the last message starts the reply
    parse_special: bool = False  # whether special tokens in the messages are parsed, as in llama.cpp
    image_sources: ImageSources = field(default_factory=ImageSources)

    def __post_init__(self) -> None:
        check_number("reasoning_budget", self.reasoning_budget, whole=True, low=-1)
        if self.reasoning_format not in REASONING_FORMATS:
            raise InvalidInputError(
                f"the reasoning format must be auto, deepseek or none, not {self.reasoning_format!r}"
            )
        if reserved := sorted(_RESERVED & self.template_variables.keys()):
            raise InvalidInputError(f"{reserved[0]} cannot be set as a template variable")

    @property
    def variables(self) -> dict[str, Any]:
        """What the template is given besides the messages and tools."""
        switch = {} if self.reasoning is None else {"enable_thinking": self.reasoning}
        return {**switch, **self.template_variables}


class ChatPrompt:
    """Made by `TextModel.chat_prompt`. It can be generated from any number of times."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        messages: Messages,
        options: ChatOptions,
        image_reader: ImageReader | None = None,
    ) -> None:
        self.options = options
        self.stop = template.stop
        images = ChatImages(image_reader, options.image_sources)
        messages = images.take_out(messages)
        prefill = ""
        if options.continue_final_message:
            *messages, last = checked_messages(messages)
            if last["role"] != "assistant" or "tool_calls" in last:
                raise InvalidInputError("only an assistant's message without tool calls can be continued")
            prefill = last["content"]
        tools = options.tools
        parsing: dict[str, Any] = {
            "parse_special": options.parse_special,
            "placeholders": images.placeholders,
        }
        prompt = template.apply(messages, True, tools, **parsing | options.variables)
        self.format = template.format_after(prompt, tools, options.tool_choice, options.parallel_tool_calls)
        continuation = self._continuation(tokenizer, prefill) if prefill else []
        self.text = prompt.text + tokenizer.decode(continuation, special=True).decode(errors="replace")
        self.tokens, self.images = images.put_back(prompt.tokens + continuation)
        self.grammar = response_grammar(options.response_format)
        calls = self.format.calls_grammar() if self.grammar else self.format.grammar()
        self.grammar_allows_thinking = calls is not None
        if calls and self.grammar and not self.format.grammar():  # either a call or an answer in the format
            self.grammar = Grammar(
                calls, "lark", Grammar(self.format.answer_grammar(self.grammar.text), "lark")
            )
        elif calls:
            self.grammar = Grammar(calls, "lark")

    def _continuation(self, tokenizer: Tokenizer, prefill: str) -> list[int]:
        """The tokens of a prefilled answer. The answer has begun, so any thinking is closed first."""
        tokens = []
        if self.format.reasoning and self.format.family != "harmony":
            opening, closing = self.format.reasoning
            empty = ("" if self.format.reasoning_open else opening + "\n") + f"\n{closing}"
            tokens = tokenizer.encode(empty, add_special=False, parse_special=True)
            prefill = "\n\n" + prefill
        self.format.reasoning, self.format.reasoning_open = None, False
        return tokens + tokenizer.encode(prefill, False, self.options.parse_special)

    def parser(self) -> ReplyParser:
        reply_format = copy.copy(self.format)
        if self.options.reasoning_format == "none":
            reply_format.reasoning, reply_format.reasoning_open = None, False
        return reply_format.parser()


def response_grammar(response_format: Mapping[str, Any] | None) -> Grammar | None:
    """The grammar for OpenAI's `response_format`, or for llama.cpp's, which has the schema one level up."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return Grammar.from_json_schema(schema)
        case {"type": "json_schema", "schema": schema}:
            return Grammar.from_json_schema(schema)
        case {"type": "json_object"}:
            return Grammar.from_json_schema(response_format.get("schema") or {"type": "object"})
    raise InvalidInputError(
        f"response_format must be text, json_object or json_schema (with one), not {response_format!r:.80}"
    )


class ReasoningBudget:
    """Tracks whether the model is thinking. As a logits processor, it forces the closing tag at a budget."""

    def __init__(self, reply_format: ReplyFormat, tokenizer: Tokenizer, options: ChatOptions) -> None:
        assert reply_format.reasoning is not None
        self._opening, self._closing = (marker.encode() for marker in reply_format.reasoning)
        self._closing_tokens = tokenizer.encode(options.reasoning_budget_message, add_special=False)
        self._closing_tokens += tokenizer.encode(self._closing, add_special=False, parse_special=True)
        # Some templates have no switch, and think whatever they are told.
        self.budget = 0 if options.reasoning is False else options.reasoning_budget
        self._n_thought = 0
        self._recent = b""
        self.active = reply_format.reasoning_open
        self._over = False

    def feed(self, piece: bytes) -> None:
        if self._over:
            return
        self._recent = self._recent[-len(self._opening + self._closing) :] + piece
        if not self.active:
            self.active = self._opening in self._recent
        elif self._closing in self._recent:
            self.active, self._over = False, True
        else:
            self._n_thought += 1

    def __call__(self, tokens: np.ndarray, logits: np.ndarray) -> np.ndarray:
        if self.active and 0 <= (n_over := self._n_thought - self.budget) < len(self._closing_tokens):
            logits[:] = -np.inf
            logits[self._closing_tokens[n_over]] = 0
        return logits
