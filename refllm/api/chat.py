"""A conversation made into a prompt, together with what is needed to constrain and read the reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from refllm.api.image_sources import ImageSources
from refllm.api.images import ChatImages, ImageReader
from refllm.engine.grammar import Grammar
from refllm.engine.sampling import check_number
from refllm.errors import InvalidInputError
from refllm.text import ChatTemplate, ReplyParser, Tokenizer

Messages = Sequence[Mapping[str, Any]]

REASONING_FORMATS = ("auto", "deepseek", "none")
_RESERVED = {"self", "messages", "tools", "tool_choice", "parallel_tool_calls", "add_generation_prompt"}
_RESERVED |= {"parse_special", "placeholders", "continue_final_message"}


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
        self.tokenizer = tokenizer
        self.stop = template.stop
        images = ChatImages(image_reader, options.image_sources)
        prompt = template.apply(
            images.take_out(messages),
            tools=options.tools,
            parse_special=options.parse_special,
            placeholders=images.placeholders,
            edit_prompt=images.with_spacing,
            continue_final_message=options.continue_final_message,
            **options.variables,
        )
        if any(placeholder in prompt.start.text for placeholder in images.placeholders):
            raise InvalidInputError("a reply that is continued has no place for an image")
        self.text = prompt.text
        self.prefill = prompt.start.content
        self.prefilled_thought = prompt.start.thought
        self.tokens, self.images = images.put_back(prompt.tokens)
        self.format = template.format_after(
            prompt, options.tools, options.tool_choice, options.parallel_tool_calls
        )
        self.grammar = self.grammar_with(response_grammar(options.response_format))  # for the whole reply
        self.lazy_grammar = None  # for a call that the model begins of its own accord
        if self.format.schemas and (self.grammar is None or self.format.reasoning):
            self.lazy_grammar = Grammar(self.format.calls_grammar(from_call=True) or "", "lark")

    def grammar_with(self, content: Grammar | None) -> Grammar | None:
        """Any thinking, and then calls if they are forced. Otherwise calls or this content, if given."""
        if content is None or self.format.forced:
            calls = self.format.grammar()
            return Grammar(calls, "lark") if calls else None
        answer = Grammar(self.format.answer_grammar(content.text), "lark")
        calls = self.format.calls_grammar()
        return Grammar(calls, "lark", answer) if calls else answer

    def parser(self, stop: Sequence[str] = ()) -> ReplyParser:
        return self.format.parser(stop, keep_thinking=self.options.reasoning_format == "none")


def response_grammar(response_format: Mapping[str, Any] | None) -> Grammar | None:
    """The grammar for OpenAI's `response_format`, or for llama.cpp's, which has the schema one level up."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema} as described}:
            return Grammar.from_json_schema(schema, strict=described.get("strict") is True)
        case {"type": "json_schema", "schema": schema}:
            return Grammar.from_json_schema(schema)
        case {"type": "json_object"}:
            return Grammar.from_json_schema(response_format.get("schema") or {"type": "object"})
    raise InvalidInputError(
        f"response_format must be text, json_object or json_schema (with one), not {response_format!r:.80}"
    )
