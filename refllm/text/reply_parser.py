"""Sort what a chat model writes into thinking, content and tool calls, while it is being written.

Text is a call once it has named one of the tools in the family's syntax. Until then it is held back, and if
it turns out otherwise it is content. llama.cpp's counterpart is `common_chat_parse`.
"""

import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from refllm.grammars.schema import Schema
from refllm.text import markup
from refllm.text.call_reader import CallReader
from refllm.text.reply_syntax import ReplySyntax, named_syntax
from refllm.text.scanner import Scanner, Waits
from refllm.text.stream import TextStream
from refllm.text.tools import NAME_CHARACTER
from refllm.text.value_reader import MalformedError

Delta = dict[str, Any]
_State = Callable[[], Waits[Any]]  # reads one part of a reply, and returns the next state or None


class CallStart(NamedTuple):
    text: str  # all of the call so far, with its markup as the template would write it
    in_thinking: bool


class ReplyParser:
    """`feed` and `finish` return OpenAI stream deltas, which add up to `message`.

    `ReplyFormat.parser` makes one from a template's syntax. `family` may instead be a name, such as "hermes",
    and `reasoning` then gives the tags around thinking.
    """

    def __init__(
        self,
        family: str | ReplySyntax,
        schemas: Mapping[str, dict[str, Any] | Schema],
        parallel: bool,
        reasoning: tuple[str, str] | None,
        reasoning_open: bool,
        *,
        prefilled: bool = False,  # the prompt ends inside the thinking, if that is open, or else the content
        stop: str | Iterable[str] = (),
        keep_thinking: bool = False,
    ) -> None:
        self._reply = named_syntax(family, reasoning) if isinstance(family, str) else family
        self._turn = self._reply.turn
        self._syntax = self._reply.calls
        self._schemas = {
            name: s if isinstance(s, Schema) else Schema(s, lenient=True) for name, s in schemas.items()
        }
        self._openings = self._reply.call_openings if schemas else []
        self._parallel = parallel
        self._prefilled = prefilled
        self._scanner = Scanner()
        self._stops = TextStream(stop)
        self._thinking_field = "content" if keep_thinking else "reasoning_content"
        self._texts: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self._spaces = dict.fromkeys(self._texts, "")  # held back: they may only pad some markup
        self._resumed: set[str] = set()  # fields whose next words start a new line
        self._calls: list[tuple[str, str, list[str]]] = []  # id, name and the pieces of the arguments
        self._deltas: list[Delta] = []
        self._reader = CallReader(
            self._scanner, self._syntax, self._schemas, self._begin_call, self._add_arguments
        )
        self._call_start: tuple[str, int, bool] | None = None  # markup, where the rest starts, in thinking
        self._has_thought = False
        self._n_settled = 0
        self._n_held = 0  # characters of content that may start a stop string
        self.is_thinking = reasoning_open
        self.calls_complete = True  # false if one was cut short or malformed; its arguments are then not JSON
        self._steps = self._run()

    def feed(self, text: str) -> list[Delta]:
        self._call_start = None
        if self.stopped_by is None:
            self._scanner.append(text)
            next(self._steps, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def finish(self) -> list[Delta]:
        self._scanner.ended = True
        return self.feed("")

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message so far. Its content is None if there are only calls."""
        content, reasoning = ("".join(pieces) for pieces in self._texts.values())
        message = {"role": "assistant", "content": content or (None if self._calls else "")}
        calls = [_call(call_id, name, "".join(pieces)) for call_id, name, pieces in self._calls]
        extras = {"reasoning_content": reasoning, "tool_calls": calls}
        return message | {key: value for key, value in extras.items() if value}

    @property
    def stopped_by(self) -> str | None:
        """The stop string that ended the content. Thinking and arguments may hold any."""
        return self._stops.stopped_by

    @property
    def n_settled(self) -> int:
        """How many of the characters fed are known to come before any stop string."""
        may_stop = self._stops.has_stops and (self.stopped_by is not None or not self._scanner.ended)
        return self._n_settled if may_stop else self._scanner.length

    @property
    def call_start(self) -> CallStart | None:
        """Set if a call began in the text last fed, so that a grammar can take it from there."""
        if self._call_start is None:
            return None
        fixed, position, in_thinking = self._call_start
        rest = self._scanner.between(position, self._scanner.length)
        return CallStart(fixed + rest.lstrip() if rest.strip() else fixed + rest, in_thinking)

    def _run(self) -> Waits[None]:
        state: _State | None = self._thinking if self.is_thinking else self._message
        if self.is_thinking and self._turn.thinking and not self._prefilled:
            yield from self._scanner.accept(self._turn.thinking.opening)  # some models open it again
            self._keep_markup(0)
        elif self._prefilled and not self.is_thinking:
            yield from self._try_bare_calls()
            state = self._content
        while state is not None:
            state = yield from state()
        self._emit("content", self._spaces["content"])
        self._release_content()

    def _message(self) -> Waits[_State]:
        """At the start of the reply, or of its next part."""
        scanner = self._scanner
        turn = self._turn
        if turn.header_end:
            return (yield from self._header())
        start = scanner.position
        if turn.thinking and (turn.next_message or not self._has_thought):  # even if the prompt closed it
            if (yield from scanner.accept(turn.thinking.opening)):
                self._keep_markup(start)
                return self._thinking
            if (yield from scanner.accept(turn.thinking.closing)):  # some models open nothing
                yield from self._end_thinking(start)
        opening = turn.content_opening + self._answer_tags()[0]
        if opening.strip() and (yield from scanner.accept(opening)):
            return self._content
        yield from self._try_bare_calls()
        return self._content

    def _header(self) -> Waits[_State]:
        """A header names a message's channel and its reader, in either order, and perhaps a format."""
        scanner = self._scanner
        end = self._turn.header_end
        assert self._turn.thinking
        start = scanner.position
        header = yield from scanner.until(end)
        if header is None:
            rest = scanner.between(start, scanner.length)
            if scanner.ended and any(map(markup.is_tag, markup.atoms(rest))):
                scanner.position = scanner.length  # it was cut short in the header
            return self._content
        yield from scanner.exactly(end)
        reader = re.search(f"{re.escape(self._syntax.opening.strip())}({NAME_CHARACTER}+)", header)
        if reader and reader[1] in self._schemas and self._may_call():
            rest = self._syntax.head.partition(end)[2]
            if (yield from self._read_calls(self._reader.rest_of_call(rest, reader[1]), scanner.position)):
                return self._content
        seen = markup.atoms(header) + markup.atoms(self._turn.content_opening)
        if set(markup.atoms(self._turn.thinking.opening)) <= set(seen):  # it has what only thinking has
            self._keep_markup(start)
            return self._thinking
        return self._content

    def _thinking(self) -> Waits[_State | None]:
        scanner = self._scanner
        field = self._thinking_field
        assert self._turn.thinking
        closing = self._turn.thinking.closing
        self.is_thinking = True
        if field != "content" and not self._prefilled:
            yield from scanner.skip_spaces()
        markers = [markup.first_chunk(closing), *self._triggers()]
        while marker := (yield from scanner.pass_on(lambda text: self._say(text, field), *markers)):
            start = scanner.position
            if marker == markers[0]:
                yield from scanner.accept_any_of(closing)
                yield from self._end_thinking(start)
                return self._message
            # Some models go straight to a call. One in mid-line is only being thought about.
            starts_line = not self._texts[field] or "\n" in self._spaces[field]
            if starts_line and (yield from self._try_calls()):
                return self._content
            if scanner.position == start:
                self._say((yield from scanner.take(len(marker))), field)
        return None

    def _end_thinking(self, start: int) -> Waits[None]:
        self.is_thinking = False
        self._has_thought = True
        self._keep_markup(start)
        if self._thinking_field != "content":
            self._resume("reasoning_content")
            yield from self._scanner.skip_spaces()

    def _content(self) -> Waits[_State | None]:
        scanner = self._scanner
        turn = self._turn
        closings = [turn.content_closing, self._answer_tags()[1]]
        markers = [*filter(None, map(markup.first_chunk, [turn.next_message, *closings])), *self._triggers()]
        if not markers:
            yield from scanner.pass_on(self._say_at_once)
            return None
        while marker := (yield from scanner.pass_on(self._say, *markers)):
            start = scanner.position
            if marker == markup.first_chunk(turn.next_message):
                yield from scanner.accept_any_of(turn.next_message)
                self._resume("content")
                return self._message
            if (yield from self._try_calls()) or scanner.position > start:
                continue
            for closing in filter(None, closings):
                if (yield from scanner.accept(closing)):
                    self._resume("content")
                    yield from scanner.skip_spaces()
                    break
            else:
                self._say((yield from scanner.take(len(marker))))
        return None

    def _answer_tags(self) -> tuple[str, str]:
        return self._turn.thinking.answer_tags if self._turn.thinking and self._has_thought else ("", "")

    def _triggers(self) -> list[str]:
        return [] if self._turn.header_end else [markup.first_chunk(opening) for opening in self._openings]

    def _may_call(self) -> bool:
        return self._parallel or not self._calls

    def _try_bare_calls(self) -> Waits[None]:
        """With no markup before it, a call can only be at the start of a message."""
        if self._schemas and not self._syntax.opening.strip() and self._may_call():
            yield from self._read_calls(self._first_call(), self._scanner.position)

    def _try_calls(self) -> Waits[bool]:
        """If an opening is not followed by a call, what was read is passed on as text."""
        scanner = self._scanner
        start = scanner.position
        if not self._schemas or not self._may_call():
            return False
        trigger = self._reply.sure_trigger
        is_quoted = scanner.between(start - 1, start) == "`"
        if trigger and not self.is_thinking and not is_quoted and (yield from scanner.sees(trigger)):
            self._call_start = ("", start, False)
        for opening in self._openings:
            if (yield from scanner.accept(opening)):
                return (yield from self._read_calls(self._first_call(), start))
        return False

    def _first_call(self) -> Waits[None]:
        if self._syntax.tail:  # any family's JSON objects may come as a list
            yield from self._scanner.accept("[")
        yield from self._reader.call()

    def _read_calls(self, first: Waits[None], start: int) -> Waits[bool]:
        """Returns whether there were any. If not, the text from `start` is passed on."""
        scanner = self._scanner
        syntax = self._syntax
        outcome = yield from self._outcome(first, start)
        if outcome == "text":
            self._say(scanner.since(start), self._thinking_field if self.is_thinking else "content")
            return False
        while outcome == "call" and self._parallel:
            start = scanner.position
            listed = syntax.tail and (yield from scanner.accept(","))
            if not listed and (syntax.between is None or not (yield from scanner.accept(syntax.between))):
                break
            outcome = yield from self._outcome(self._reader.call(), start)
            if outcome == "text":
                scanner.position = start
        if outcome != "broken":
            yield from scanner.accept_any_of(("]" if syntax.tail else "") + syntax.closing)
            yield from scanner.skip_spaces()
        return True

    def _outcome(self, reading: Waits[None], start: int) -> Waits[Literal["call", "broken", "text"]]:
        n_calls = len(self._calls)
        self._scanner.pinned = start
        try:
            yield from reading
        except MalformedError:
            if len(self._calls) == n_calls:
                return "text"
            self.calls_complete = False
            return "broken"
        finally:
            self._scanner.pinned = None
        return "call"

    def _begin_call(self, name: str, arguments_follow: bool) -> None:
        if self.stopped_by is not None:
            return
        self._resume("content")
        self._scanner.pinned = None
        if arguments_follow:
            fixed = self._syntax.opening + self._syntax.head_of(name)
            self._call_start = (fixed.rstrip(), self._scanner.position, self.is_thinking)
        self.is_thinking = False
        call_id = _new_id()
        self._deltas.append({"tool_calls": [{"index": len(self._calls)} | _call(call_id, name, "")]})
        self._calls.append((call_id, name, []))

    def _add_arguments(self, text: str) -> None:
        if not text or self.stopped_by is not None:
            return
        self._calls[-1][2].append(text)
        self._n_settled = self._scanner.position
        if not self._deltas or "tool_calls" not in self._deltas[-1]:
            self._deltas.append(
                {"tool_calls": [{"index": len(self._calls) - 1, "function": {"arguments": ""}}]}
            )
        self._deltas[-1]["tool_calls"][0]["function"]["arguments"] += text

    def _keep_markup(self, start: int) -> None:
        if self._thinking_field == "content":
            self._say(self._scanner.since(start))

    def _resume(self, field: str) -> None:
        """Markup interrupts the text. Should more follow, it starts a new line."""
        self._release_content()
        self._spaces[field] = ""
        if self._texts[field]:
            self._resumed.add(field)

    def _say(self, text: str, field: str = "content") -> None:
        words = text.rstrip()
        spaces = text[len(words) :]
        if not words:
            self._spaces[field] += spaces
            return
        words = "\n" + words.lstrip() if field in self._resumed else self._spaces[field] + words
        self._resumed.discard(field)
        self._spaces[field] = spaces
        self._emit(field, words, len(spaces))

    def _say_at_once(self, text: str) -> None:
        self._emit("content", self._spaces["content"] + text)
        self._spaces["content"] = ""

    def _emit(self, field: str, text: str, n_after: int = 0) -> None:
        """The text ends `n_after` characters before the scanner's position."""
        if not text or self.stopped_by is not None:
            return
        if field == "content":
            self._n_held += len(text)
            text = self._stops.feed_text(text)
            self._n_held -= len(text)
        self._n_settled = max(self._n_settled, self._scanner.position - n_after - self._n_held)
        self._add_text(field, text)

    def _release_content(self) -> None:
        """What was held back as the possible start of a stop string."""
        self._add_text("content", self._stops.finish())
        self._n_held = 0

    def _add_text(self, field: str, text: str) -> None:
        if text:
            self._texts[field].append(text)
            self._deltas.append({field: text})


def _call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _new_id() -> str:
    """Nine letters and digits: Mistral's templates take nothing else, and the others take anything."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
