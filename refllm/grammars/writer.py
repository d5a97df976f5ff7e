"""Write the Lark rules for the values that fit a schema, as JSON or in a model family's own notation.

llguidance's lexer takes the longest lexeme and never backs up. So white space is always a lexeme of its own,
and no other lexeme starts with any.
"""

import json
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from refllm import cancellation
from refllm.errors import InvalidInputError
from refllm.grammars import terminals
from refllm.grammars.schema import Form, Schema, property_of
from refllm.grammars.terminals import ANY_TEXT, literal

logger = logging.getLogger(__name__)

MAX_WRITING_SECONDS = 2.0  # of processor time, for one grammar
MAX_COUNT = 100_000  # the largest length or number of items that is enforced
_N_BITS = 63  # usable in the parameter of a rule, which remembers the keys written so far
_WORDS = {"true": "True", "false": "False", "null": "None"}
_COMMA = 'WS? "," WS?'


@dataclass(frozen=True)
class Notation:
    """How a value is spelled. The default is JSON."""

    python: bool = False  # Python's literals too: 'text', True and None
    quote: str = ""  # if set, this marker encloses a string, which has no escapes; keys are bare


@dataclass(frozen=True)
class Members:
    """How the members of an object are spelled."""

    listed: Callable[[str, Any], str]  # (key, schema of its value) -> Lark
    other: Callable[[str, Any], str]  # (terminal for the key's bare text, schema of its value) -> Lark
    separator: str = _COMMA
    key: str = terminals.PLAIN_KEY  # the bare text of any key


class Rules:
    """A grammar being written. `prefix` keeps its names apart from those of one that it is joined to."""

    def __init__(self, prefix: str = "v", split: Callable[[str], list[str | int]] | None = None) -> None:
        self._prefix = prefix
        self._split = split or (lambda text: [text])  # into text and the ids of control tokens
        self._lines = {"WS": f"WS: {terminals.SPACE}"}
        self._names: dict[tuple[str, str], str] = {}
        self._deadline = time.thread_time() + MAX_WRITING_SECONDS

    def check_time(self) -> None:
        cancellation.check()
        if time.thread_time() > self._deadline:
            raise InvalidInputError(
                f"the JSON schema is too large: writing its grammar took over {MAX_WRITING_SECONDS:g} s"
            )

    def reserve(self) -> str:
        """A name for a rule that is defined later, so that it can refer to itself."""
        self.check_time()
        name = f"{self._prefix}{len(self._lines)}"
        self._lines[name] = ""
        return name

    def define(self, name: str, body: str, suffix: str = "") -> None:
        self._lines[name] = f"{name}{suffix}: {body}"

    def rule(self, body: str, suffix: str = "") -> str:
        if (body, suffix) not in self._names:
            self._names[body, suffix] = self.reserve()
            self.define(self._names[body, suffix], body, suffix)
        return self._names[body, suffix]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            name = self.reserve()
            self._lines[name] = f"{name.upper()}: {body}"
            self._names[body, "terminal"] = name.upper()
        return self._names[body, "terminal"]

    def text(self, text: str) -> str:
        """Exactly this text. A control token has no bytes, so it is named by its id, as <[7]>."""
        return " ".join(
            f"<[{part}]>" if isinstance(part, int) else literal(part) for part in self._split(text)
        )

    def until(self, marker: str, content: str = ANY_TEXT) -> str:
        """Text that fits the terminal `content`, and then the marker, as early as it can come."""
        first, *rest = self._split(marker)
        if isinstance(first, int):
            return f"{self.terminal(content)} {self.text(marker)}"
        body = self.terminal(f"({content}) {literal(first)}")
        if not rest:
            return self.rule(body, "[lazy]")
        return f"{body} {self.text(marker[len(first) :])}"  # a control token follows, and ends the lexeme

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines.values()]) + "\n"


class ValueWriter:
    """The rules for one schema. With `any_order`, an object's keys need not follow the schema's order.

    In a fixed order, a model that writes a later key first can never go back for an optional earlier one.
    """

    def __init__(
        self, rules: Rules, schema: Schema, notation: Notation | None = None, any_order: bool = False
    ) -> None:
        self._rules = rules
        self._schema = schema
        self._notation = notation or Notation()
        self._any_order = any_order
        self._names: dict[int, str] = {}  # by the id of a form, which the schema keeps alive
        self._pending: list[tuple[str, Form]] = []

    def value(self, node: Any) -> str:
        forms = self._schema.forms(node)
        if not forms:
            self._schema.invalid("no value fits it, or a required part of it")
        return self.one_of(forms or self._schema.forms(True))

    def one_of(self, forms: Iterable[Form]) -> str:
        """The rules themselves are written by `finish`, so a deep schema needs no deep recursion."""
        names = []
        for form in forms:
            if id(form) not in self._names:
                self._names[id(form)] = self._rules.reserve()
                self._pending.append((self._names[id(form)], form))
            names.append(self._names[id(form)])
        return names[0] if len(names) == 1 else self._rules.rule(" | ".join(dict.fromkeys(names)))

    def finish(self, name: str, strict: bool) -> None:
        """Write the pending rules, and report what they leave unchecked in the schema called `name`."""
        while self._pending:
            self._rules.check_time()
            rule, form = self._pending.pop()
            self._rules.define(rule, self._body(form))
        if unenforced := ", ".join(sorted(self._schema.unenforced))[:300]:
            if strict:
                raise InvalidInputError(f"{name} is strict, but a grammar cannot enforce: {unenforced}")
            _warn_once(f"{name}: the grammar does not enforce: {unenforced}")

    def bare_members(self, assign: str) -> Members:
        """Unquoted keys, as in Python's keyword arguments."""
        after = f"WS? {literal(assign)} WS?"
        return Members(
            lambda key, node: f"{literal(key)} {after} {self.value(node)}",
            lambda key, node: f"{self._rules.terminal(key)} {after} {self.value(node)}",
        )

    def members(self, form: Form, spelling: Members) -> str:
        """What stands between an object's brackets."""
        required = dict.fromkeys(form.get("required", ()))
        keys = list(dict.fromkeys([*form.get("properties", ()), *required]))
        listed = {
            key: spelling.listed(key, property_of(form, key))
            for key in keys
            if key in required or self._schema.forms(property_of(form, key))
        }
        others = self._other_members(form, keys, spelling)
        n_optional = len(listed) - len(required)
        fewest = max(0, form.get("minProperties", 0) - len(required))
        most = form["maxProperties"] - len(required) if "maxProperties" in form else None
        may_be_empty = not required and not fewest
        if n_optional:  # only unlisted keys can be counted, apart from "at least one"
            limits_keys = most is not None and (others or most < n_optional)
            if limits_keys or fewest > (0 if required else 1):
                self._schema.unenforced.add("minProperties or maxProperties")
            fewest = 0
            most = None
        other = self._rules.rule(" | ".join(others)) if others and (most is None or most > 0) else ""
        if fewest and not other:
            self._schema.invalid("minProperties is more than the properties that it allows")
        counted = fewest > 0 or most is not None
        if self._any_order and len(required) <= _N_BITS and not counted:
            body = self._in_any_order(listed, required, other, spelling.separator)
        else:
            tail = self._repeat(other, spelling.separator, max(1, fewest), most) if other else ""
            members = [(member, key in required) for key, member in listed.items()]
            body = self._in_order([*members, (tail, fewest > 0)] if tail else members, spelling.separator)
        return f"({body})?" if body and may_be_empty else body

    def raw_string(self, form: Form) -> str | None:
        """A terminal for a string's own characters, with no quotes or escapes. None if it may be any text."""
        if "enum" in form:
            return " | ".join(map(literal, form["enum"]))
        return " & ".join(f"/{regex}/" for regex in self._string_regexes(form)) or None

    def _body(self, form: Form) -> str:
        match form["type"]:
            case "string":
                return self._string(form)
            case "array" | "object" if "enum" in form:
                return " | ".join(self.value(_exactly(value)) for value in form["enum"])
            case "array":
                return f'"[" WS? {self._items(form)} "]"'
            case "object":
                spelling = self.bare_members(":") if self._notation.quote else self._quoted_members()
                return bracketed("{", self.members(form, spelling), "}")
            case "number" | "integer" if "enum" not in form:
                return self._number(form)
        words = [
            json.dumps(value)
            for value in form.get("enum", [None] if form["type"] == "null" else [True, False])
        ]
        if self._notation != Notation():
            words += [_WORDS[word] for word in words if word in _WORDS]
        return self._rules.terminal(" | ".join(map(literal, words)))

    def _number(self, form: Form) -> str:
        if form.get("multipleOf", 0) <= 0:
            return self._rules.terminal(terminals.number(form))
        bounds = {
            name: value for name, value in form.items() if name.endswith(("imum", "Of")) or name == "type"
        }
        bounds["minimum"] = max(form.get("minimum", -(2**53)), -(2**53))
        bounds["maximum"] = min(form.get("maximum", 2**53), 2**53)
        if rule := self._json_rule(bounds):
            return rule
        self._schema.unenforced.add("multipleOf")
        return self._rules.terminal(terminals.number(form))

    def _string(self, form: Form) -> str:
        rules = self._rules
        if quote := self._notation.quote:
            content = self.raw_string(form)
            content = f"({content}) & {terminals.without(quote)}" if content else ANY_TEXT
            return f"{rules.text(quote)} {rules.until(quote, content)}"
        if "enum" in form:
            return rules.terminal(" | ".join(map(self._quoted, form["enum"])))
        regexes = self._string_regexes(form)
        if not regexes:
            return rules.terminal(terminals.PYTHON_STRING if self._notation.python else terminals.JSON_STRING)
        parts = [{"pattern": f"^(?:{regex})$"} for regex in regexes]
        if rule := self._json_rule({"type": "string", "allOf": parts}):  # llguidance knows JSON's escapes
            return rule
        self._schema.unenforced.add("a string's pattern, format and length together")
        return rules.terminal(terminals.JSON_STRING)

    def _string_regexes(self, form: Form) -> list[str]:
        self._rules.check_time()
        regexes = []
        for keyword, convert in (("pattern", terminals.whole_match), ("format", terminals.format_regex)):
            if keyword in form and (regex := convert(form[keyword])):
                regexes.append(regex)
            elif keyword in form:
                self._schema.unenforced.add(f"{keyword} {form[keyword]!r:.60}")
        fewest, most = self._counts(form, "Length")
        if fewest or most is not None:
            regexes.append(f"(?s:.{{{fewest},{'' if most is None else most}}})")
        return regexes

    def _json_rule(self, schema: dict[str, Any]) -> str | None:
        """A rule that llguidance derives from the schema of one scalar, if it can."""
        body = "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
        return self._rules.rule(body) if terminals.compiles(body) else None

    def _quoted(self, text: str) -> str:
        spellings = [json.dumps(text, ensure_ascii=False), json.dumps(text)]
        if self._notation.python:
            spellings.append(repr(text))
        return "(" + " | ".join(map(literal, dict.fromkeys(spellings))) + ")"

    def _quoted_members(self) -> Members:
        def other(key: str, node: Any) -> str:
            quoted = f'"\\"" ({key}) "\\""'
            if self._notation.python:
                quoted += f""" | "'" (({key}) & /[^']*/) "'" """
            return f'{self._rules.terminal(quoted)} WS? ":" WS? {self.value(node)}'

        return Members(
            lambda key, node: f'{self._rules.terminal(self._quoted(key))} WS? ":" WS? {self.value(node)}',
            other,
            key=r'/([^"\\\x00-\x1f]|\\["\\nt])*/',
        )

    def _other_members(self, form: Form, keys: list[str], spelling: Members) -> list[str]:
        """Members with keys that are not listed. As in llama.cpp, an object that lists some has no others."""
        closed = "properties" in form and (bool(form["properties"]) or not self._any_order)
        closed = closed and form.get("minProperties", 0) <= len(keys)
        patterns = dict(form.get("patternProperties", {}))
        rest = form.get("additionalProperties", not closed)
        if not patterns and not self._schema.forms(rest):
            return []
        names = [
            name for name in self._schema.forms(form.get("propertyNames", True)) if name["type"] == "string"
        ]
        if not names:
            return []
        key = spelling.key
        allowed = [self.raw_string(name) for name in names]
        if None not in allowed:
            key += f" & ({' | '.join(map(str, allowed))})"
        if keys:
            key += f" & ~({' | '.join(map(literal, keys))})"
        members: list[str] = []
        for pattern, node in patterns.items():
            regex = terminals.whole_match(pattern)
            if regex is None:
                self._schema.unenforced.add(f"patternProperties {pattern!r:.60}")
                return [*members, spelling.other(key, True)]
            if self._schema.forms(node):
                members.append(spelling.other(f"{key} & /{regex}/", node))
            key = f"{self._rules.terminal(key)} & ~/{regex}/"
        return [*members, spelling.other(key, rest)] if self._schema.forms(rest) else members

    def _in_order(self, members: list[tuple[str, bool]], separator: str) -> str:
        """At least one of the members, each given with whether it is required.

        The rules form a balanced tree, because llguidance recurses through them and a long chain is too deep.
        """
        if len(members) < 2:
            return members[0][0] if members else ""
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        left, right = (self._in_order(half, separator) for half in halves)
        left_required, right_required = (any(required for _, required in half) for half in halves)
        body = f"{left} ({separator} {right}){'' if right_required else '?'}"
        return self._rules.rule(body if left_required else f"{body} | {right}")

    def _in_any_order(
        self, listed: dict[str, str], required: dict[str, None], other: str, separator: str
    ) -> str:
        """At least one member. Bit i of a rule's parameter says that key i has been written."""
        rules = self._rules
        members = [listed[key] for key in sorted(listed, key=lambda key: key not in required)]
        if repeatable := [*members[_N_BITS:], *filter(None, [other])]:
            other = rules.rule(" | ".join(repeatable))
        members = members[:_N_BITS]
        only_others = self._repeat(other, separator, 1, None) if other else ""
        if not members:
            return only_others
        pick, more = rules.reserve(), rules.reserve()
        after = f"({separator} {other})*" if other else ""
        choices = (
            f"{rules.rule(f'{member} {after}')} {more}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        )
        rules.define(pick, "\n  | ".join(choices), "::_")
        complete = f"%if is_ones([0:{len(required)}])" if required else ""
        again = f"{rules.rule(separator)} {pick}::_ %if bit_count_lt(_, {len(members)})"
        rules.define(more, f'"" {complete}\n  | {again}', "::_")
        first = rules.rule(f"{pick}::0x0")
        if not other:
            return first
        return rules.rule(f"({other} {separator})* {first}" + ("" if required else f" | {only_others}"))

    def _items(self, form: Form) -> str:
        fewest, most = self._counts(form, "Items")
        prefix = form.get("prefixItems", [])[:most]
        items = form.get("items", True)
        n_fitting = next((i for i, node in enumerate(prefix) if not self._schema.forms(node)), len(prefix))
        if n_fitting < len(prefix) or not self._schema.forms(items):
            most = n_fitting
        if most is not None and fewest > most:
            self._schema.invalid("minItems is more than the items that it allows")
        rest = ""
        if most is None or most > len(prefix):
            n_more = None if most is None else most - len(prefix)
            rest = self._repeat(self.value(items), _COMMA, max(1, fewest - len(prefix)), n_more)
        for index in reversed(range(n_fitting)):
            more = f"({_COMMA} {rest}){'' if index + 1 < fewest else '?'}" if rest else ""
            rest = self._rules.rule(f"{self.value(prefix[index])} {more}")
        return f"({rest} WS?){'' if fewest else '?'}" if rest else ""

    def _repeat(self, item: str, separator: str, fewest: int, most: int | None) -> str:
        if most == 1:
            return item
        return self._rules.rule(
            f"{item} ({separator} {item}){{{fewest - 1},{'' if most is None else most - 1}}}"
        )

    def _counts(self, form: Form, size: str) -> tuple[int, int | None]:
        fewest = form.get("min" + size, 0)
        most = form.get("max" + size)
        if fewest > MAX_COUNT:
            raise InvalidInputError(f"min{size} in a JSON schema may be at most {MAX_COUNT:,}")
        if most is not None and most > MAX_COUNT:
            self._schema.unenforced.add(f"max{size} above {MAX_COUNT:,}")
            return fewest, None
        return fewest, most


def bracketed(opening: str, members: str, closing: str) -> str:
    inside = f"{members} WS?" if members else ""
    return f"{literal(opening)} WS? {inside} {literal(closing)}"


def json_grammar(schema: Any, strict: bool = False) -> str:
    """The grammar of a JSON text that fits the schema, with its keys in the schema's order."""
    rules = Rules()
    writer = ValueWriter(rules, Schema(schema))
    start = writer.value(schema)
    writer.finish("the JSON schema", strict)
    return rules.grammar(start)


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    """An agent sends the same tools with every turn."""
    logger.warning("%s", message)


def _exactly(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """A schema that only this array or object fits."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
