"""Lark terminals for numbers and strings. `&` intersects two regular expressions, and `~` negates one."""

import json
import re
from decimal import Decimal
from functools import lru_cache

from refllm.grammars.schema import Form

ANY_TEXT = "/(?s:.*)/"
# Left free, white space and digits are where a weak model loops for ever.
SPACE = r"/[ \t]{1,2}|\n{1,3}[ \t]{0,20}/"
MAX_DIGITS = 20  # on each side of the point; enough for a 64-bit id
MAX_PATTERN_LENGTH = 2_000

_UNICODE = r"u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"  # noqa: E501
JSON_STRING = rf'/"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_UNICODE}))*"/'
PYTHON_STRING = r"""/'([^'\\]|\\(?s:.))*'|"([^"\\]|\\(?s:.))*"/"""
PLAIN_KEY = r"/[A-Za-z0-9_$@.\/-]{1,128}/"  # for notations that do not quote keys

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_GROUP = "[0-9a-fA-F]{1,4}"
_WORD = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]{1,9}[YMWD]){1,4}|P([0-9]{1,9}[YMWD]){0,4}T([0-9]{1,9}(\.[0-9]{1,9})?[HMS]){1,3}",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]),
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~!$&'()*+,;=:@\/?#\[\]-]|%[0-9a-fA-F]{2})*",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def literal(text: str) -> str:
    return json.dumps(text)


def without(text: str) -> str:
    """Any text that does not contain this one."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} {literal(text)} {ANY_TEXT}))"


def number(form: Form) -> str:
    """The numbers within a form's bounds. An exponent is allowed where it cannot break them."""
    low = [
        (Decimal(str(form[name])), name == "minimum")
        for name in ("minimum", "exclusiveMinimum")
        if name in form
    ]
    high = [
        (Decimal(str(form[name])), name == "maximum")
        for name in ("maximum", "exclusiveMaximum")
        if name in form
    ]
    # A negative number is a minus sign and a magnitude, whose bounds are the others negated.
    negative_low = [(-bound, inclusive) for bound, inclusive in high] + [(Decimal(0), False)]
    negative_high = [(-bound, inclusive) for bound, inclusive in low]
    whole = form["type"] == "integer"
    signs = {"": _magnitudes(low, high, whole), '"-" ': _magnitudes(negative_low, negative_high, whole)}
    return " | ".join(f"{sign}({magnitudes})" for sign, magnitudes in signs.items() if magnitudes)


def _magnitudes(low: list[tuple[Decimal, bool]], high: list[tuple[Decimal, bool]], whole: bool) -> str:
    """Each bound comes with whether it is inclusive."""
    if any(bound < 0 or (bound == 0 and not inclusive) for bound, inclusive in high):
        return ""
    n_digits = max([MAX_DIGITS, *(bound.adjusted() + 2 for bound, _ in low if bound > 0)])
    fraction = "" if whole else rf"(\.[0-9]{{1,{MAX_DIGITS}}})?"
    terms = [f"/(0|[1-9][0-9]{{0,{n_digits - 1}}}){fraction}/"]
    for bound, inclusive in low:
        if bound > 0 or (bound == 0 and not inclusive):
            terms.append(_above(bound, inclusive))
    terms += ["~" + _above(bound, not inclusive) for bound, inclusive in high if bound.adjusted() < n_digits]
    options = [" & ".join(terms)]
    if not whole and all(bound <= 0 for bound, _ in low):
        if all(bound >= 1 for bound, _ in high):
            options.append(f"/[1-9]{fraction}[eE]-0?[1-9][0-9]?/")
        if not high:
            options.append(rf"/[1-9][0-9]{{0,{n_digits - 1}}}{fraction}[eE]\+?[0-9]{{1,2}}/")
    return " | ".join(options)


def _above(bound: Decimal, or_equal: bool) -> str:
    """Of two decimals, the greater has more whole digits, or else the greater first digit that differs."""
    whole, _, fraction = f"{abs(bound):f}".partition(".")
    fraction = fraction.rstrip("0")
    any_fraction = r"(\.[0-9]+)?"
    options = [f"[0-9]{{{len(whole) + 1},}}{any_fraction}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for at, digit in enumerate(whole):
        if digit != "9":
            options.append(f"{whole[:at]}[{int(digit) + 1}-9][0-9]{{{len(whole) - at - 1}}}{any_fraction}")
    for at, digit in enumerate(fraction[:MAX_DIGITS]):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:at]}[{int(digit) + 1}-9][0-9]*")
    if or_equal:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return f"/{'|'.join(options)}/"


def format_regex(name: str) -> str | None:
    return FORMATS.get("uuid" if re.fullmatch("uuid[1-8]", name) else name)


def whole_match(pattern: str) -> str | None:
    """A `pattern`, which may match anywhere, as one for the whole text. None if llguidance cannot run it."""
    from llguidance import regex_to_lark

    if len(pattern) > MAX_PATTERN_LENGTH:
        return None
    pattern = re.sub(r"(\\[wds])-", r"\1\\-", pattern)  # in JavaScript, [\w-.] is no range
    options: list[list[str]] = [[]]
    depth = 0
    for symbol in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += {"(": 1, ")": -1}.get(symbol, 0)
        if symbol == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(symbol)
    for option in options:
        option[:1] = [] if option[:1] == ["^"] else ["(?s:.*)", *option[:1]]
        option[-1:] = [] if option[-1:] == ["$"] else [*option[-1:], "(?s:.*)"]
    if any(symbol in ("^", "$") for option in options for symbol in option):
        return None
    regex = regex_to_lark("(?:" + "|".join(map("".join, options)) + ")", "dw")
    return regex if compiles(f"/{regex}/") else None


@lru_cache(maxsize=1024)
def compiles(lexeme: str) -> bool:
    """Whether llguidance takes the grammar of one short lexeme. Its own limits keep that quick."""
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: {lexeme}")
