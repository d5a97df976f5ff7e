"""How a model family writes thinking, content and tool calls. `probing` reads all of it off the template.

Each string here is markup, with the white space that the template writes.
"""

import json
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import Any

from refllm.grammars.schema import TYPES
from refllm.text import markup
from refllm.text.markup import ID, NAME


@dataclass(frozen=True)
class ThinkingSyntax:
    opening: str
    closing: str  # for gpt-oss and its like, up to the header of the next message
    answer_tags: tuple[str, str] = ("", "")  # may enclose the content that follows thinking


@dataclass(frozen=True)
class TurnSyntax:
    """The part of a reply that does not concern tools."""

    thinking: ThinkingSyntax | None = None
    content_opening: str = ""
    content_closing: str = ""

    @property
    def next_message(self) -> str:
        """Where content has a header of its own, a reply is a run of messages, with this between them."""
        return self.thinking.closing if self.thinking and self.content_opening.strip() else ""

    @property
    def header_end(self) -> str:
        """The tag that ends every message's header, such as <|message|>, if there is one."""
        if not self.thinking or not self.next_message:
            return ""
        last = markup.atoms(self.content_opening)[-1]
        return last if markup.is_tag(last) and markup.ends_with(self.thinking.opening, last) else ""


@dataclass(frozen=True)
class ObjectArguments:
    """Arguments between brackets: JSON's {"a": 1}, Python's (a=1), or Gemma's {a:1}."""

    brackets: str = "{}"
    assign: str = ":"
    quote: str = ""  # a marker that encloses strings, in place of quotation marks and escapes

    def write(self, arguments: dict[str, Any]) -> str:
        if self == ObjectArguments():
            return json.dumps(arguments, ensure_ascii=False)
        members = (f"{key}{self.assign}{self._value(value)}" for key, value in arguments.items())
        return self.brackets[0] + ", ".join(members) + self.brackets[1]

    def _value(self, value: Any) -> str:
        if not isinstance(value, str):
            return repr(value)
        return self.quote + value + self.quote if self.quote else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments in XML-like tags. A string has no quotes, so often only the schema tells 12 from "12"."""

    key_opening: str
    value_openings: tuple[tuple[str, str], ...]  # by JSON type, since some name it; that of strings is first
    value_closing: str
    escape: tuple[str, str] | None = None  # may enclose a string, as CDATA does

    def value_opening(self, json_type: str) -> str:
        return dict(self.value_openings)["number" if json_type == "integer" else json_type]

    def write(self, arguments: dict[str, Any]) -> str:
        """For strings only."""
        between = self.value_opening("string")
        return "".join(f"{self.key_opening}{k}{between}{v}{self.value_closing}" for k, v in arguments.items())


@dataclass(frozen=True)
class CallSyntax:
    """Two calls are: opening, head, arguments, tail, between, head, arguments, tail, closing."""

    opening: str
    head: str  # names the tool
    arguments: ObjectArguments | TaggedArguments = ObjectArguments()
    tail: str = ""  # only where head, arguments and tail make one JSON object, whose keys may be in any order
    between: str | None = None  # None if a reply holds at most one call
    closing: str = ""
    after_content: str | None = None  # the opening, where content comes before it and that changes it
    taught: bool = False  # the model knows no syntax, and a system prompt teaches it this one

    @property
    def family(self) -> str:
        """A name for people. Nothing depends on it."""
        if self.taught:
            return "generic"
        if isinstance(self.arguments, TaggedArguments):
            return "xml"
        if self.arguments != ObjectArguments():
            return "gemma" if self.arguments.quote else "python"
        names = {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral", "to=functions.": "harmony"}
        bare = not self.opening.strip() and self.tail
        return "llama3" if bare else names.get(markup.first_chunk(self.opening), "json")

    def head_of(self, name: str) -> str:
        return self.head.replace(NAME, name).replace(ID, "0")

    def write(self, *functions: dict[str, Any]) -> str:
        """Calls, each given as its name and arguments."""
        tail = self.tail.replace(ID, "0")
        calls = [self.head_of(f["name"]) + self.arguments.write(f["arguments"]) + tail for f in functions]
        between = self.closing + self.opening if self.between is None else self.between
        return self.opening + between.join(calls) + self.closing


@dataclass(frozen=True)
class ReplySyntax:
    turn: TurnSyntax
    calls: CallSyntax

    @cached_property
    def call_openings(self) -> list[str]:
        """The markup with which calls may start in the middle of a text."""
        calls = self.calls
        found = [calls.opening, calls.after_content or ""]
        if calls.tail and not calls.opening.strip():
            found.append(OPTIONAL_CALL_TAG)
        inner = markup.without_prefix(calls.opening, markup.first_chunk(calls.opening))
        if isinstance(calls.arguments, TaggedArguments) and markup.atoms(inner)[:1] == ["<"]:
            found.append(inner)  # models forget the outer tag
        return list({markup.chunks(text): text for text in found if text.strip()}.values())

    @cached_property
    def sure_trigger(self) -> str:
        """The tag that opens calls, if it can mean nothing else."""
        tag = markup.first_chunk(self.calls.opening)
        return tag if markup.is_tag(tag) and not any(tag in text for text in all_markup(self.turn)) else ""


def all_markup(syntax: Any) -> list[str]:
    """Every string in a syntax."""
    if is_dataclass(syntax) or isinstance(syntax, tuple):
        parts = syntax if isinstance(syntax, tuple) else vars(syntax).values()
        return [text for part in parts for text in all_markup(part)]
    return [syntax] if isinstance(syntax, str) else []


_NAME_AND_ARGUMENTS = f'{{"name": "{NAME}", "arguments": '
GENERIC = CallSyntax(
    "<tool_call>\n",
    _NAME_AND_ARGUMENTS,
    tail="}",
    between="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
    taught=True,
)

# What templates do not show follows. Some list the tools but leave calls to the content (LFM2, Granite 3).
# The first tag of such a syntax is in the template or the vocabulary.
UNWRITTEN_CALLS = (
    CallSyntax("<|tool_call_start|>[", NAME, ObjectArguments("()", "="), "", ", ", "]<|tool_call_end|>"),
    CallSyntax("<|tool_call|>[", _NAME_AND_ARGUMENTS, tail="}", between=", ", closing="]"),
)
# Many never write thinking back into a prompt, though they mention one of its tags.
UNWRITTEN_THINKING = (
    ThinkingSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ThinkingSyntax("<think>\n", "\n</think>\n\n"),
    ThinkingSyntax("[THINK]", "[/THINK]"),
    ThinkingSyntax("<|channel>thought\n", "<channel|>"),
    ThinkingSyntax("<seed:think>", "</seed:think>"),
    ThinkingSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    ThinkingSyntax("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
)
ANSWER_TAGS = (("<response>", "</response>"), ("", "[END FINAL RESPONSE]"))
# Markup that models write in place of their template's: gpt-oss names the channel first, and the format.
VARIANTS = {
    f"to=functions.{NAME}": f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    "<|channel|>final<|message|>": "<|channel|>final <|constrain|>json<|message|>",
}
OPTIONAL_CALL_TAG = "<|python_tag|>"  # Llama 3 may put it before a call


def named_syntax(family: str, reasoning: tuple[str, str] | None) -> ReplySyntax:
    """For a parser that is made by a family's name, with no template to learn from."""
    if family == "harmony":
        turn = TurnSyntax(UNWRITTEN_THINKING[0], "<|channel|>final<|message|>")
        return ReplySyntax(turn, CallSyntax(" to=functions.", f"{NAME}<|channel|>commentary json<|message|>"))
    tags = TaggedArguments("<parameter=", tuple((kind, ">\n") for kind in TYPES), "\n</parameter>")
    calls = {
        "xml": CallSyntax(
            "<tool_call>\n<function=", f"{NAME}>\n", tags, closing="\n</function>\n</tool_call>"
        ),
        "mistral": CallSyntax("[TOOL_CALLS]", f"{NAME}[ARGS]"),
        "llama3": CallSyntax("", _NAME_AND_ARGUMENTS, tail="}"),
    }
    return ReplySyntax(TurnSyntax(reasoning and ThinkingSyntax(*reasoning)), calls.get(family, GENERIC))
