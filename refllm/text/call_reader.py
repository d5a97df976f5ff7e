"""Read one tool call, in any family's syntax, and pass its arguments on as JSON while they are written."""

import json
from collections.abc import Callable, Mapping

from refllm.grammars.schema import TYPES, Schema, property_of, type_of
from refllm.text import markup
from refllm.text.reply_syntax import CallSyntax, ObjectArguments, TaggedArguments
from refllm.text.scanner import Scanner, Waits
from refllm.text.tools import NAME_CHARACTER
from refllm.text.value_reader import MalformedError, ValueReader, read_literal

_LONGEST_SCALAR = 64  # characters; a longer value is a string, if it may be one and is not in brackets


class CallReader:
    """`begin` gets the tool's name once the text is certain to be a call to it, and `write` the arguments.

    The methods raise MalformedError, before `begin` if this is no call, and after it if it is a broken one.
    """

    def __init__(
        self,
        scanner: Scanner,
        syntax: CallSyntax,
        schemas: Mapping[str, Schema],
        begin: Callable[[str, bool], None],  # also told whether the arguments come next
        write: Callable[[str], None],
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._schemas = schemas
        self._begin = begin
        self._write = write
        quote = syntax.arguments.quote if isinstance(syntax.arguments, ObjectArguments) else ""
        self._values = ValueReader(scanner, write, quote)

    def call(self) -> Waits[None]:
        """From its head to its tail."""
        if self._syntax.tail:
            yield from self._json_object()
        else:
            yield from self.rest_of_call(self._syntax.head, "")

    def rest_of_call(self, head: str, name: str) -> Waits[None]:
        """From some way into its head. The name is given if it has been read."""
        scanner = self._scanner
        for chunk in markup.chunks(head):
            yield from scanner.run(r"\s")
            parts = markup.SLOTS.split(chunk)
            for part, following in zip(parts, [*parts[1:], ""], strict=True):
                if part == markup.NAME and not name:
                    name = yield from self._name(following)
                elif part == markup.ID:
                    yield from scanner.run(r"[\w-]")
                elif not (yield from scanner.exactly(name if part == markup.NAME else part)):
                    raise MalformedError
        arguments = self._syntax.arguments
        if isinstance(arguments, TaggedArguments):
            yield from self._tagged(name, arguments)
        else:
            yield from self._bracketed(name, arguments.brackets)

    def _name(self, following: str) -> Waits[str]:
        """What follows a name may look like more of it, as in Kimi's `get_time:0`."""
        text = yield from self._scanner.run(NAME_CHARACTER)
        for end in range(len(text), 0, -1):
            if text[:end] in self._schemas and text[end : end + 1] in ("", following[:1]):
                self._scanner.position -= len(text) - end
                return text[:end]
        raise MalformedError

    def _bracketed(self, name: str, brackets: str) -> Waits[None]:
        if not (yield from self._scanner.sees(brackets[0])):
            raise MalformedError
        self._begin(name, True)
        yield from self._scanner.accept(brackets[0])
        yield from self._values.members(brackets[1])

    def _json_object(self) -> Waits[None]:
        """Such as {"name": "f", "arguments": {}}. Arguments that come before the name have to wait for it."""
        scanner = self._scanner
        fixed = json.loads(self._syntax.head + "{}" + self._syntax.tail)
        name_keys = {"name", *(key for key, value in fixed.items() if value == markup.NAME)}
        argument_keys = {"arguments", "parameters", *(key for key, value in fixed.items() if value == {})}
        name = ""
        early = "{}"  # arguments that came before the name
        begun = False
        if not (yield from scanner.accept("{")):
            raise MalformedError
        while not (yield from scanner.accept("}")):
            if begun and not (yield from scanner.sees('"')):
                return  # the arguments are complete, and only a brace is missing
            key = json.loads((yield from self._captured('"')))
            if not (yield from scanner.accept(":")):
                raise MalformedError
            if key in argument_keys and name and not begun:
                yield from self._bracketed(name, "{}")
                begun = True
            elif key in argument_keys and not begun:
                early = yield from self._captured("{")
            elif key in name_keys and not name:
                name = json.loads((yield from self._captured('"')))
                if name not in self._schemas:
                    raise MalformedError
            elif key in {"id", "type", *fixed} - name_keys - argument_keys:
                yield from self._captured("")
            else:
                raise MalformedError
            yield from scanner.accept(",")
        if not name:
            raise MalformedError
        if not begun:
            self._begin(name, False)
            self._write(early)

    def _captured(self, first: str) -> Waits[str]:
        """The JSON of a value that has to start so."""
        if not (yield from self._scanner.sees(first)):
            raise MalformedError
        pieces: list[str] = []
        yield from ValueReader(self._scanner, pieces.append).value()
        return "".join(pieces)

    def _tagged(self, name: str, tags: TaggedArguments) -> Waits[None]:
        scanner = self._scanner
        schema = self._schemas[name]
        closing = markup.chunks(self._syntax.closing)
        self._begin(name, True)
        self._write("{")
        separator = ""
        while (yield from scanner.accept(tags.key_opening)):
            key = yield from scanner.until(markup.atoms(tags.value_opening("string"))[0])
            if key is None:
                raise MalformedError
            key = key.strip()
            self._write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            listed = {
                kind for form in schema.forms(schema.root) for kind in schema.types(property_of(form, key))
            }
            yield from self._tagged_value(tags, listed or set(TYPES))
        if not (yield from scanner.sees(*closing[:1], *closing[-1:])):
            raise MalformedError  # it was cut short, and more arguments may have been due
        self._write("}")

    def _tagged_value(self, tags: TaggedArguments, types: set[str]) -> Waits[None]:
        scanner = self._scanner
        for _, opening in tags.value_openings:
            if (yield from scanner.accept(opening)):
                break
        else:
            raise MalformedError
        named = {kind for kind in (*TYPES, "integer") if tags.value_opening(kind) == opening}
        types = types & named or named
        yield from scanner.exactly(markup.trailing_space(opening))
        if "string" not in types and (yield from scanner.sees("[", "{")):
            yield from self._values.value()
        elif tags.escape and (yield from scanner.exactly(tags.escape[0])):
            self._write('"')
            end = tags.escape[1] + markup.first_chunk(tags.value_closing)
            yield from scanner.pass_on(self._values.write_text, end)
            yield from scanner.exactly(tags.escape[1])
            self._write('"')
        else:
            value = _UnquotedValue(types, self._values, self._write)
            yield from self._unquoted_text(tags, value.add)
            value.close()
        if not (yield from scanner.accept(tags.value_closing)):
            raise MalformedError

    def _unquoted_text(self, tags: TaggedArguments, emit: Callable[[str], None]) -> Waits[None]:
        """Where the closing tag has a line of its own, one in mid-line is text, unless markup follows it."""
        scanner = self._scanner
        start = scanner.position
        tag = markup.first_chunk(tags.value_closing)
        padded = markup.leading_space(tags.value_closing) + tag
        followers = map(markup.first_chunk, (tags.key_opening, self._syntax.closing))
        endings = [f"{tag} {follower}" for follower in followers]
        while marker := (yield from scanner.pass_on(emit, padded, tag)):
            if marker == padded or scanner.position == start or (yield from scanner.sees(*endings)):
                return
            emit((yield from scanner.take(len(tag))))
        raise MalformedError


class _UnquotedValue:
    """Text that may be a string or spell another value. It is held back only while it may be either."""

    def __init__(self, types: set[str], values: ValueReader, write: Callable[[str], None]) -> None:
        self._types = types
        self._values = values
        self._write = write
        self._held: list[str] | None = []
        self._start = ""  # enough to tell a long text, and one in brackets
        if types == {"string"}:
            self._become_string()

    def add(self, text: str) -> None:
        if self._held is None:
            self._values.write_text(text)
            return
        self._held.append(text)
        self._start = (self._start + text).lstrip()[: 2 * _LONGEST_SCALAR]
        bracketed = {"[": "array", "{": "object"}.get(self._start[:1]) in self._types
        if "string" in self._types and len(self._start) > _LONGEST_SCALAR and not bracketed:
            self._become_string()

    def close(self) -> None:
        if self._held is not None:
            try:
                value = read_literal("".join(self._held))
            except ValueError:
                pass
            else:
                kind = type_of(value)
                fits = kind in self._types or (kind == "integer" and "number" in self._types)
                if "string" not in self._types or (fits and kind != "string"):
                    self._write(
                        json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
                    )
                    return
            self._become_string()
        self._write('"')

    def _become_string(self) -> None:
        self._write('"')
        self._values.write_text("".join(self._held or ()))
        self._held = None
