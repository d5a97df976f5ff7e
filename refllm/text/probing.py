"""Learn a template's syntax and limits by having it render known messages.

No metadata says how a model writes a call, and names of models mislead. But a template writes earlier turns
as the model wrote them in training, so what it puts around a known word is the markup. llama.cpp's
counterpart is `chat-diff-analyzer.cpp`.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from refllm.errors import ChatTemplateError
from refllm.text import markup, reply_syntax, sandbox
from refllm.text.markup import ID, NAME
from refllm.text.messages import Message
from refllm.text.reply_syntax import CallSyntax, ObjectArguments, TaggedArguments, ThinkingSyntax, TurnSyntax
from refllm.text.tokenizer import Tokenizer

_QUESTION = "Which city?"
_THOUGHT = "Let me see."
_ANSWER = "It is here."
_RESULT = "Lima"
_TOOL = "find_city"
_DESCRIPTION = "Finds a capital."
_IDS = ("a1b2c3d4e", "f5g6h7i8j")
_ARGUMENTS = {"country": "Peru", "era": "Inca"}
_OTHER_TYPES: dict[str, Any] = {
    "number": 77,
    "boolean": True,
    "null": None,
    "array": [77],
    "object": {"k": 77},
}
_PROPERTIES = {key: {"type": "string", "description": "A name."} for key in _ARGUMENTS}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_ARGUMENTS)}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL, "description": _DESCRIPTION, "parameters": _SCHEMA}}
]
_USER = {"role": "user", "content": _QUESTION}
_LONGEST_CLOSING = 200  # characters; anything longer has run on into an instruction that follows every chat
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")

_AS_JSON = re.compile(r'\{\s*"country"\s*:\s*"Peru"\s*,\s*"era"\s*:\s*"Inca"\s*\}')
_AS_LITERALS = re.compile(r"([({])\s*country\s*([:=])\s*(\S+?)Peru\3\s*,\s*era\s*\2\s*\3Inca\3\s*([)}])")
_AS_TAGS = re.compile(r"country(.+?)Peru(.+?)era\1Inca", re.DOTALL)
_MEMBER = r'\s*"\w+"\s*:\s*"[^"]*"\s*'
_OBJECT_HEAD = re.compile(rf'\{{(?:{_MEMBER},)+\s*"\w+"\s*:\s*\Z')
_OBJECT_TAIL = re.compile(rf"(?:\s*,{_MEMBER})*\s*\}}")


@dataclass(frozen=True)
class CallSupport:
    """The syntax of calls, and the form in which the template wants earlier ones."""

    syntax: CallSyntax = reply_syntax.GENERIC
    lists_tools: bool = False
    writes_calls: bool = False
    null_content: bool = False  # it takes a message for a call only if the content is null
    text_arguments: bool = False  # it wants them as JSON text
    short_ids: bool = False  # it refuses any id but nine letters and digits
    refuses_thinking_with_content: bool = False  # in a message with calls


class TemplateProfile:
    """What one Jinja source does. Each fact is probed when it is first needed."""

    def __init__(
        self, source: str, render: Callable[[str, dict[str, Any]], str], tokenizer: Tokenizer
    ) -> None:
        self.source = source
        self._render = render
        self._tokenizer = tokenizer

    def tool_variables(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        """FireFunction's template reads its tools from `functions`, as text."""
        if re.search(r"\btools\b", self.source) or "functions" not in self.source:
            return {"tools": [{"type": "function", "function": tool["function"]} for tool in tools]}
        return {"functions": json.dumps([tool["function"] for tool in tools], ensure_ascii=False, indent=4)}

    @cached_property
    def has_system_role(self) -> bool:
        if "Be brief." in self._probe([{"role": "system", "content": "Be brief."}, _USER]):
            return True
        return _QUESTION not in self._probe([_USER])  # it fails without the role too

    @cached_property
    def keeps_several_system_messages(self) -> bool:
        roles = ["system", "system", "developer" if "developer" in self.source else "system"]
        text = self._probe(
            [*({"role": role, "content": f"Rule {n}."} for n, role in enumerate(roles)), _USER]
        )
        return all(f"Rule {n}." in text for n in range(len(roles)))

    @cached_property
    def keeps_later_system_messages(self) -> bool:
        first, later = ({"role": "system", "content": f"Rule {n}."} for n in range(2))
        text = self._probe([first, _USER, self._assistant(_ANSWER), later, _USER])
        return "Rule 0." in text and "Rule 1." in text

    @cached_property
    def needs_thinking_key(self) -> bool:
        """Whether it refuses an assistant's message that lacks one."""
        answer = {"role": "assistant", "content": _ANSWER}
        return not self._turn(answer) and bool(self._turn(answer | {"reasoning_content": ""}))

    @cached_property
    def thinking_key(self) -> str:
        """The field of a message from which it takes the thinking."""
        shown = (k for k in _THINKING_KEYS if k in self.source and _THOUGHT in self._thought_turns(k)[0])
        return next(shown, _THINKING_KEYS[0])

    @cached_property
    def turn(self) -> TurnSyntax:
        before, found, after = self._answer_turn.partition(_ANSWER)
        lead = self._after_header(before) if found else ""
        thinking, opening = self._written_thinking(lead) or (self._unwritten_thinking(), None)
        if opening is None:
            opening = _without_empty_thinking(lead, thinking)
        opening = "" if self._has_other_header(thinking) else opening
        if thinking:
            tags = (pair for pair in reply_syntax.ANSWER_TAGS if pair[1] in self.source)
            thinking = replace(thinking, answer_tags=next(tags, ("", "")))
        closing = self._before_end(after)
        if closing is None:
            closing = markup.first_chunk(after) if opening.strip() else ""
        return TurnSyntax(thinking, opening, closing if markup.is_tag(markup.first_chunk(closing)) else "")

    @cached_property
    def calls(self) -> CallSupport:
        lists_tools = _DESCRIPTION in self._probe([_USER], with_tools=True)
        for null_content, text_arguments in ((False, False), (False, True), (True, False), (True, True)):
            support = CallSupport(reply_syntax.GENERIC, lists_tools, True, null_content, text_arguments)
            call = self._calling(support, 1)
            syntax = self._call_syntax(support)
            if syntax and self._shows_result(call, _IDS[0]):
                other_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_0"}]}
                both = call | {"content": _ANSWER, self.thinking_key: _THOUGHT}
                return replace(
                    support,
                    syntax=syntax,
                    short_ids=not self._shows_result(other_id, "call_0"),
                    refuses_thinking_with_content=not self._turn(both),
                )
        for syntax in reply_syntax.UNWRITTEN_CALLS if lists_tools else ():
            tag = markup.first_chunk(syntax.opening)
            known = tag in self.source or self._tokenizer.token_id(tag) is not None
            if known and self._shows_result(self._assistant(_ANSWER), _IDS[0]):
                return CallSupport(syntax, lists_tools)
        return CallSupport()

    def _probe(self, messages: list[Message], prompt: bool = True, with_tools: bool = False) -> str:
        """Empty if the template refuses the messages."""
        values = {"messages": messages, "add_generation_prompt": prompt, "enable_thinking": True}
        try:
            return self._render(self.source, values | (self.tool_variables(_TOOLS) if with_tools else {}))
        except sandbox.LimitError:
            raise
        except ChatTemplateError:
            return ""

    def _turn(self, *messages: Message) -> str:
        """What follows the user's question: this reply, or with none, the generation prompt."""
        with_tools = any("tool_calls" in message for message in messages)
        text = self._probe([_USER, *messages], not messages, with_tools)
        text = text or self._probe([_USER, *messages], not messages, not with_tools)
        return text.partition(_QUESTION)[2]

    def _assistant(self, content: str | None) -> Message:
        thinking = {"reasoning_content": ""} if self.needs_thinking_key else {}
        return {"role": "assistant", "content": content} | thinking

    def _calling(self, support: CallSupport, n_calls: int, arguments: dict[str, Any] = _ARGUMENTS) -> Message:
        function = {
            "name": _TOOL,
            "arguments": json.dumps(arguments) if support.text_arguments else arguments,
        }
        calls = [{"id": call_id, "type": "function", "function": function} for call_id in _IDS[:n_calls]]
        return self._assistant(None if support.null_content else "") | {"tool_calls": calls}

    def _shows_result(self, call: Message, call_id: str) -> bool:
        result = {"role": "tool", "content": _RESULT, "name": _TOOL, "tool_call_id": call_id}
        return _RESULT in self._probe([_USER, call, result], with_tools=True)

    @cached_property
    def _generation_prompt(self) -> str:
        return self._turn()

    @cached_property
    def _answer_turn(self) -> str:
        return self._turn(self._assistant(_ANSWER))

    def _after_header(self, turn: str) -> str:
        """The start of a turn, less what the prompt supplies, and so as the model has to write it."""
        prompt = self._generation_prompt
        header = self._answer_turn.partition(_ANSWER)[0]
        n_atoms = markup.n_common(prompt, header, turn)
        rest = markup.split_after(header, n_atoms)[1]
        # The prompt may end as the header does after an instruction of its own, or be missing altogether.
        is_missing = not any(map(markup.is_tag, markup.atoms(rest))) and self._lacks_generation_prompt
        if (
            rest.strip()
            and (markup.ends_with(prompt, rest) or is_missing)
            and markup.starts_with(turn, header)
        ):
            return markup.without_prefix(turn, header).removeprefix(markup.trailing_space(header))
        lead = markup.split_after(turn, n_atoms)[1]
        supplied = markup.leading_space(markup.split_after(prompt, n_atoms)[1])
        while not lead.startswith(supplied):
            supplied = supplied[:-1]
        return lead.removeprefix(supplied)

    def _has_other_header(self, thinking: ThinkingSyntax | None) -> bool:
        """Whether the prompt words the turn's header in its own way, so that the model writes none of it."""
        prompt = self._generation_prompt
        rest = markup.split_after(prompt, markup.n_common(prompt, self._answer_turn))[1]
        for fixed in (thinking.opening, thinking.closing) if thinking else ():
            rest = markup.without_prefix(rest, fixed)
        return bool(rest.strip())

    @cached_property
    def _lacks_generation_prompt(self) -> bool:
        return self._probe([_USER]) == self._probe([_USER], prompt=False)

    def _before_end(self, text: str) -> str | None:
        """The text up to the token that ends a generation, if it has one."""
        parts = self._tokenizer.split_special(text, parse_special=True)
        for part in parts:
            if part in self._tokenizer.end_of_generation and isinstance(part, int):
                return text.partition(self._tokenizer.piece(part, special=True).decode(errors="replace"))[0]
        return None

    def _thought_turns(self, key: str) -> tuple[str, str]:
        """Thinking before an answer and before a call. If only the second shows it, that is given twice."""
        answering = self._turn(self._assistant(_ANSWER) | {key: _THOUGHT})
        calling = self._turn(self._calling(CallSupport(), 1) | {key: _THOUGHT})
        return answering if _THOUGHT in answering else calling, calling

    def _written_thinking(self, content_lead: str) -> tuple[ThinkingSyntax, str | None] | None:
        """With the markup that opens the content, if that can be told from the same turn."""
        if not any(key in self.source for key in _THINKING_KEYS):
            return None
        answering, calling = self._thought_turns(self.thinking_key)
        before, found, after = answering.partition(_THOUGHT)
        between, has_answer, _ = after.partition(_ANSWER)
        if not found or not markup.is_tag(markup.first_chunk(between)):
            return None
        n_atoms = len(markup.atoms(between)) if has_answer else 1
        if has_answer and content_lead.strip() and not markup.ends_with(content_lead, between):
            n_atoms = len(markup.atoms(markup.without_suffix(between, content_lead)))
        elif has_answer and _THOUGHT in calling:
            n_atoms = markup.n_common(between, calling.partition(_THOUGHT)[2])
        closing, rest = markup.split_after(between, max(1, n_atoms))
        opening = self._thinking_opening(before, closing)
        if not opening:
            return None
        if not has_answer:
            return ThinkingSyntax(opening, closing), None
        if rest.strip():
            return ThinkingSyntax(opening, closing), rest
        return ThinkingSyntax(opening, closing + rest), ""

    def _thinking_opening(self, before: str, closing: str) -> str:
        if (lead := self._after_header(before)).strip():
            return lead
        prompt = self._generation_prompt
        only_in_prompt = markup.split_after(prompt, markup.n_common(prompt, before))[1]
        if only_in_prompt.strip() and not markup.starts_with(only_in_prompt, closing):
            return only_in_prompt.lstrip()
        # Every turn opens the thinking. Take its last tags, until they differ from the closing ones.
        found = markup.atoms(before)
        for n_kept in reversed(range(len(found) if found and markup.is_tag(found[-1]) else 0)):
            opening = markup.split_after(before, n_kept)[1].lstrip()
            if markup.is_tag(found[n_kept]) and opening.strip() not in closing:
                return opening
        return ""

    def _unwritten_thinking(self) -> ThinkingSyntax | None:
        def is_mentioned(thinking: ThinkingSyntax) -> bool:
            closing = thinking.closing.strip()
            return thinking.opening.strip() in self.source or (
                markup.is_tag(closing) and closing in self.source
            )

        return next(filter(is_mentioned, reply_syntax.UNWRITTEN_THINKING), None)

    def _call_syntax(self, support: CallSupport) -> CallSyntax | None:
        def turn(n_calls: int, content: str | None = None) -> str:
            text = self._turn(self._calling(support, n_calls) | ({"content": content} if content else {}))
            return re.sub("|".join(_IDS), ID, text.replace(_TOOL, NAME))

        text = turn(1)
        pattern = next((p for p in (_AS_JSON, _AS_LITERALS, _AS_TAGS) if p.search(text)), None)
        if pattern is None or not (found := pattern.search(text)) or NAME not in text[: found.start()]:
            return None
        two = turn(2)
        text = two if len(pattern.findall(two)) == 2 else text
        before, *middle, after = pattern.split(text)[:: pattern.groups + 1]
        arguments = self._arguments(support, found, after)
        if arguments is None:
            return None
        key_opening = arguments.key_opening if isinstance(arguments, TaggedArguments) else ""
        value_closing = arguments.value_closing if isinstance(arguments, TaggedArguments) else ""
        opening, head = _split_at_head(markup.without_suffix(before, key_opening))
        is_object = head.startswith("{")
        tail = closed[0] if is_object and (closed := _OBJECT_TAIL.match(after)) else ""

        def after_call(rest: str) -> str:
            return markup.without_prefix(rest, value_closing + tail)

        between = (
            _split_at_head(after_call(markup.without_suffix(middle[0], key_opening)))[0] if middle else None
        )
        opening = self._after_header(opening)
        if self._has_other_header(self.turn.thinking):
            opening = markup.without_prefix(
                opening, self._after_header(self._answer_turn.partition(_ANSWER)[0])
            )
        opening = _without_empty_thinking(opening, self.turn.thinking)
        opening = markup.without_prefix(opening, self.turn.content_opening + self.turn.next_message)
        _, has_content, rest = turn(1, _ANSWER).partition(_ANSWER)
        after_content = None
        if has_content and NAME in (rest := pattern.split(rest)[0]) and self._before_end(rest) is None:
            after_content = _split_at_head(markup.without_suffix(rest, key_opening))[0]
        closing = self._closing(after_call(after))
        if (is_object and not tail) or markup.SLOTS.search(f"{closing}{between}"):
            return None
        return CallSyntax(opening, head, arguments, tail, between, closing, after_content)

    def _arguments(
        self, support: CallSupport, found: re.Match[str], after: str
    ) -> ObjectArguments | TaggedArguments | None:
        if found.re is _AS_JSON:
            return ObjectArguments()
        if found.re is _AS_LITERALS:
            return ObjectArguments(found[1] + found[4], found[2], "" if found[3] in "'\"" else found[3])
        value_closing, key_opening = markup.split_after(found[2], markup.n_common(found[2], after))
        if not markup.is_tag(markup.first_chunk(value_closing)) or not key_opening.strip():
            return None
        openings = {"string": found[1]}
        for json_type, value in _OTHER_TYPES.items():
            text = self._turn(self._calling(support, 1, {"country": value})).partition("country")[2]
            text = text.partition(value_closing.strip())[0]
            spelled = re.search(r"(?:77|true|True|null|None|\[\s*77\s*\]|\{\s*.k.:\s*77\s*\})\s*\Z", text)
            if not spelled and value is not None:
                return None
            openings[json_type] = text[: spelled.start()] if spelled else openings["number"]
        escape = ("<![CDATA[", "]]>") if "<![CDATA[" in self.source else None
        return TaggedArguments(key_opening, tuple(openings.items()), value_closing, escape)

    def _closing(self, text: str) -> str:
        """The end of the calls, less the end of the turn."""
        closing = self._before_end(text)
        if closing is not None and len(closing) <= _LONGEST_CLOSING:
            return closing
        ending = markup.atoms(self._answer_turn.partition(_ANSWER)[2])
        for start in range(len(ending)):
            if (closing := markup.without_suffix(text, " ".join(ending[start:]))) != text:
                return closing
        return text


def _without_empty_thinking(lead: str, thinking: ThinkingSyntax | None) -> str:
    if thinking:
        rest = markup.without_prefix(lead, thinking.opening)
        if markup.starts_with(rest, thinking.closing):
            return markup.without_prefix(rest, thinking.closing).lstrip()
    return lead


def _split_at_head(text: str) -> tuple[str, str]:
    """A head starts at its first slot, or at the JSON object around that. A number in it is an id."""
    slot = markup.SLOTS.search(text)
    start = slot.start() if slot else len(text)
    if (found := _OBJECT_HEAD.search(text)) and NAME in found[0]:
        start = min(start, found.start())
    return text[:start], re.sub(r'(?<=[:"])[0-9]+\b', ID, text[start:])
