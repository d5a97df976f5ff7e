"""Rewrite llama.cpp's grammar notation, GBNF, as llguidance's Lark, with the same language.

Lark splits text into lexemes first, each as long as it can be, and that changes what a grammar accepts:
`"a" "bc" | "ab" "d"` would refuse `abc`. So every lexeme here is a single character.
Counterpart: `llama_grammar_parser`.
"""

import re
from collections.abc import Callable

from refllm import cancellation
from refllm.errors import InvalidInputError

MAX_DEPTH = 25  # of parentheses
MAX_REPEATS = 100_000

_SYMBOL = re.compile(
    r"""(?P<space> \s+ | \#[^\r\n]* )
      | (?P<rule> [\w-]+ ) [ \t]* ::=
      | (?P<name> [\w-]+ )
      | " (?P<literal> (?: [^"\\] | \\. )* ) "
      | \[ (?P<set> (?: [^\]\\] | \\. )* ) \]
      | (?P<token> !? < [^>]+ > )
      | (?P<repeat> [*+?] | \{ \s* \d{1,9} \s* (?: , \s* \d{0,9} \s* )? \} )
      | (?P<mark> [.|()] )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{c: c for c in '\\"[]-'}}


def gbnf_to_lark(text: str, token_id: Callable[[str], int]) -> str:
    """`token_id` looks up a token that the grammar names, such as <think>."""
    text = text.removeprefix("\ufeff")
    numbers = {"root": 0}  # rules are numbered, because Lark gives a meaning to the case of a name
    rules: dict[str, str] = {}
    rule = None
    groups: list[list[str]] = [[]]  # the items so far in each open parenthesis
    at = 0
    while at < len(text):
        cancellation.check()
        symbol = _SYMBOL.match(text, at)
        try:
            if symbol is None or (rule is None and symbol.lastgroup not in ("space", "rule")):
                raise InvalidInputError('expected a rule such as root ::= "yes" | "no"')
            kind = symbol.lastgroup or ""
            if kind == "rule":
                if rule is not None:
                    rules[rule] = _body(groups)
                rule = symbol[kind]
                groups = [[]]
                numbers.setdefault(rule, len(numbers))
            elif kind == "name":
                groups[-1].append(f"r{numbers.setdefault(symbol[kind], len(numbers))}")
            elif kind != "space":
                _add(groups, kind, symbol[kind], token_id)
        except InvalidInputError as error:
            line = text.count("\n", 0, at) + 1
            raise InvalidInputError(f"grammar, line {line}, at {text[at : at + 20]!r}: {error}") from None
        at = symbol.end()
    if rule is not None:
        rules[rule] = _body(groups)
    if missing := [name for name in numbers if name not in rules]:
        raise InvalidInputError(f"the grammar does not define the rule {missing[0]!r}")
    return "start: r0\n" + "".join(f"r{numbers[name]}: {body}\n" for name, body in rules.items())


def _add(groups: list[list[str]], kind: str, text: str, token_id: Callable[[str], int]) -> None:
    items = groups[-1]
    match kind, text:
        case "literal", _:
            characters = [f"/{_code(c)}/" for c in re.findall(_CHARACTER, text, re.DOTALL)]
            items.append(f"({_joined(characters)})")
        case "set", _:
            ranges = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", text.removeprefix("^"), re.DOTALL)
            inside = "".join(f"{_code(first)}-{_code(last or first)}" for first, last in ranges)
            items.append(f"/[^{inside}]/" if text.startswith("^") else f"/[{inside}]/")
        case "token", _:
            name = text.removeprefix("!")
            token = int(name[2:-2]) if re.fullmatch(r"<\[[0-9]{1,9}\]>", name) else token_id(name)
            items.append(f"<[^{token}]>" if text.startswith("!") else f"<[{token}]>")
        case "repeat", _:
            if not items or items[-1] == "|":
                raise InvalidInputError("there is nothing to repeat")
            if items[-1].startswith("(" * 2 * MAX_DEPTH):
                raise InvalidInputError("repeats are nested too deeply")
            counts = [int(count) for count in re.findall(r"\d+", text)]
            if counts != sorted(counts) or max(counts, default=0) > MAX_REPEATS:
                raise InvalidInputError(f"repeat counts must be in order, and at most {MAX_REPEATS}")
            never = counts[-1:] == [0] and not re.search(r",\s*}", text)
            items[-1] = '""' if never else f"({items[-1]}{''.join(text.split())})"
        case _, "(":
            if len(groups) > MAX_DEPTH:
                raise InvalidInputError(f"parentheses are nested more than {MAX_DEPTH} deep")
            groups.append([])
        case _, ")":
            if len(groups) == 1:
                raise InvalidInputError("this parenthesis was never opened")
            groups.pop()
            groups[-1].append(f"({_joined(items)})")
        case _:
            items.append("/(?s:.)/" if text == "." else "|")


def _body(groups: list[list[str]]) -> str:
    if len(groups) > 1:
        raise InvalidInputError("a parenthesis in the grammar is never closed")
    return _joined(groups[0])


def _joined(items: list[str]) -> str:
    """Lark wants an empty alternative spelled out."""
    return " | ".join(choice.strip() or '""' for choice in " ".join(items).split("|"))


def _code(character: str) -> str:
    """A GBNF character, which may be an escape, as a regular expression's."""
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise InvalidInputError(f"{character} is not an escape")
    code = int(character[2:], 16) if len(character) > 2 else ord(_ESCAPES.get(character[1:], character))
    return f"\\x{{{code:x}}}"
