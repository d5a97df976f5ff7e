"""A family's syntax as a Lark grammar, under which a reply's calls or content fit their schemas.

It allows what `reply_parser` reads without doubt: arguments in any order, and some white space around markup.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from refllm.grammars import terminals
from refllm.grammars.schema import Form, Schema
from refllm.grammars.terminals import ANY_TEXT, literal
from refllm.grammars.writer import Members, Notation, Rules, ValueWriter, bracketed
from refllm.text import markup
from refllm.text.reply_syntax import VARIANTS, CallSyntax, TaggedArguments, ThinkingSyntax, TurnSyntax
from refllm.text.tokenizer import Tokenizer

_ID = "/[A-Za-z0-9_-]{1,40}/"


class ReplyGrammar:
    """Writes one grammar. Each method but `finish` returns a Lark expression."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._rules = Rules("r", tokenizer.split_control)

    def finish(self, *parts: str, joined: str = "") -> str:
        """`joined` is another grammar, whose start the parts refer to as `answer`."""
        own = self._rules.grammar(" ".join(parts))
        lines = re.sub("^start:", "answer:", joined, flags=re.MULTILINE).split("\n")
        return own + "\n".join(line for line in lines if line != f"WS: {terminals.SPACE}")

    def thinking(self, syntax: ThinkingSyntax, is_open: bool) -> str:
        tag = markup.first_chunk(syntax.closing)
        rest = self._markup(markup.without_prefix(syntax.closing, tag))
        thought = self._rules.until(tag)
        if is_open:
            return f"{thought} {rest} WS?"
        opening = self._markup(syntax.opening, space_after=False)
        return f"(({opening} {thought} | {self._rules.text(tag)}) {rest} WS?)?"  # some close without opening

    def next_message(self, turn: TurnSyntax) -> str:
        """What ends the content, where calls are a message of their own."""
        shares_a_tag = markup.starts_with(turn.next_message, turn.content_closing)
        return self._markup(turn.next_message if shares_a_tag else turn.content_closing)

    def answer(self, turn: TurnSyntax, has_begun: bool) -> str:
        before, after = turn.thinking.answer_tags if turn.thinking else ("", "")
        openings = [turn.content_opening, *_variants(turn.content_opening)]
        opening = "" if has_begun else f"{self._one_of(openings)} {self._one_of([before, ''])} WS?"
        return f"{opening} answer {self._one_of([turn.content_closing, after, ''])}"

    def calls(
        self,
        syntax: CallSyntax,
        openings: list[str],
        schemas: Mapping[str, Schema],
        strict: Collection[str],
        parallel: bool,
    ) -> str:
        arguments = {
            name: self._arguments(syntax, name, schema, name in strict) for name, schema in schemas.items()
        }

        def any_call(head: str) -> str:
            each = (f"{self._markup(head, name)} {rule}" for name, rule in arguments.items())
            return self._rules.rule(f"({' | '.join(each)}) {self._markup(syntax.tail)}")

        call = any_call(syntax.head)
        firsts = [f"{self._one_of(openings)} {call}", *map(any_call, _variants(syntax.opening + syntax.head))]
        more = f"({self._markup(syntax.between)} {call})*" if parallel and syntax.between is not None else ""
        # White space may end the reply too, or a model that wrote some would be bound to another call.
        return f"({' | '.join(firsts)}) {more} {self._markup(syntax.closing, space_after=False)} WS?"

    def _arguments(self, syntax: CallSyntax, name: str, schema: Schema, strict: bool) -> str:
        style = syntax.arguments
        if isinstance(style, TaggedArguments):
            notation = Notation(python=True)  # templates print lists and objects as either
        else:
            notation = Notation(python=style.assign == "=", quote=style.quote)
        writer = ValueWriter(self._rules, schema, notation, any_order=True)
        forms = [
            form for form in schema.forms(schema.root) if form["type"] == "object" and "enum" not in form
        ]
        if not forms:
            schema.invalid("no arguments fit it")
            forms = [form for form in schema.forms(True) if form["type"] == "object"]
        if isinstance(style, TaggedArguments):
            members = self._tagged_members(style, syntax.closing, writer, schema)
            options = [writer.members(form, members) or '""' for form in forms]
        elif style.brackets == "{}":
            options = [writer.one_of(forms)]
        else:
            members = writer.bare_members(style.assign)
            options = [
                bracketed(style.brackets[0], writer.members(f, members), style.brackets[1]) for f in forms
            ]
        writer.finish(f"the schema of the tool {name}", strict)
        return self._rules.rule(" | ".join(options))

    def _tagged_members(
        self, tags: TaggedArguments, closing: str, writer: ValueWriter, schema: Schema
    ) -> Members:
        def member(key: str, node: Any) -> str:
            groups: dict[str, list[Form]] = {}
            for form in schema.forms(node) or schema.forms(True):
                groups.setdefault(tags.value_opening(form["type"]), []).append(form)
            values = (
                self._markup(opening, space_after=False)
                + " "
                + self._tagged_value(tags, closing, writer, forms)
                for opening, forms in groups.items()
            )
            return f"{self._markup(tags.key_opening)} {key} {self._rules.rule(' | '.join(values))}"

        return Members(
            lambda key, node: member(literal(key), node),
            lambda key, node: member(self._rules.terminal(key), node),
            separator='""',
        )

    def _tagged_value(
        self, tags: TaggedArguments, closing: str, writer: ValueWriter, forms: list[Form]
    ) -> str:
        """Up to the end of the markup that closes it."""
        tag = markup.first_chunk(tags.value_closing)
        rest = self._markup(markup.without_prefix(tags.value_closing, tag))
        strings = [writer.raw_string(form) for form in forms if form["type"] == "string"]
        if None in strings:  # any other value is some text too
            return f"{self._any_string(tags, closing)} {rest}"
        others = [form for form in forms if form["type"] != "string"]
        options = [f"WS? {writer.one_of(others)} WS? {self._rules.text(tag)}"] if others else []
        if strings:
            # The lexer would stay with a string that starts as "null" does, and never take it for a null.
            words = ['"null" | "None"'] if any(form["type"] == "null" for form in others) else []
            text = f"({' | '.join(map(str, strings + words))}) & {terminals.without(tag)}"
            options.append(self._rules.until(tag, self._padded(self._rules.terminal(text), tags)))
        return f"({' | '.join(options)}) {rest}"

    def _padded(self, text: str, tags: TaggedArguments) -> str:
        """The line ends around a value may be left out, unless one of its own would be taken for them."""
        before = literal(markup.trailing_space(tags.value_opening("string")))
        after = literal(markup.leading_space(tags.value_closing))
        starts = [(before, "")]
        ends = [("", after)]
        if before != '""':
            starts.append(("", f"& ~({before} {ANY_TEXT})"))
        if after != '""':
            ends.append((f"& ~({ANY_TEXT} {after})", ""))
        return " | ".join(f"{a} ({text} {b} {c}) {d}" for a, b in starts for c, d in ends)

    def _any_string(self, tags: TaggedArguments, closing: str) -> str:
        """As in `CallReader`, a closing tag in mid-line ends the value only if markup follows it."""
        rules = self._rules
        tag = markup.first_chunk(tags.value_closing)
        pad = markup.leading_space(tags.value_closing)
        if not pad or rules.text(tag) != literal(tag):
            return rules.until(tag)
        padded = f"{ANY_TEXT} {literal(pad)}"
        inline = f"{ANY_TEXT} & ~({padded})"
        followers = " | ".join(literal(markup.first_chunk(text)) for text in (tags.key_opening, closing))
        goes_on = rf"~((/\s/ | {followers}) {ANY_TEXT})"
        more_inline = rules.until(tag, f"{inline} & {goes_on}")
        more_padded = rules.until(tag, f"({padded}) & {goes_on}")
        more = rf"(/\s+/? {more_inline})* (/\s+/? {more_padded})?"
        return rules.rule(f"{rules.until(tag, padded)} | {rules.until(tag, inline)} {more}")

    def _one_of(self, options: list[str]) -> str:
        return "(" + " | ".join(dict.fromkeys(self._markup(option) or '""' for option in options)) + ")"

    def _markup(self, text: str, name: str = "", space_after: bool = True) -> str:
        found = markup.atoms(text)
        if not found:
            return "WS?" if text else ""
        symbols = ["WS?"] if text[0].isspace() or markup.is_loose(found[0]) else []
        previous = ""
        for chunk in markup.chunks(text):
            if previous:
                symbols.append("WS" if re.fullmatch(r"\w\w", previous[-1] + chunk[0]) else "WS?")
            parts = chunk.replace(markup.NAME, name).split(markup.ID)
            symbols.append(f" {_ID} ".join(map(self._rules.text, parts)))
            previous = chunk
        if space_after and markup.needs_space_after(text):
            symbols.append("WS")
        elif space_after and (text[-1].isspace() or markup.is_loose(found[-1])):
            symbols.append("WS?")
        return " ".join(symbols)


def _variants(text: str) -> list[str]:
    return [variant for start, variant in VARIANTS.items() if markup.starts_with(text, start)]
