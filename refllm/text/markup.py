"""The fixed text that a model writes around its words, such as `<tool_call>\\n<function=`.

Models are loose with white space, so markup is matched by its atoms: tags, words and single signs.
Two private-use characters stand for the places where a call has its tool's name and its id.
"""

import re
from functools import lru_cache

NAME = "\ue000"
ID = "\ue001"
SLOTS = re.compile(f"([{NAME}{ID}])")

_TAG = re.compile(rf"<[^<>\s={NAME}{ID}]+>|\[/?[A-Z][A-Z_ ]*\]")
_ATOM = re.compile(rf"{_TAG.pattern}|\w+|\S")


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def is_loose(atom: str) -> bool:
    """Whether white space beside this atom means nothing."""
    return is_tag(atom) or atom in tuple("{}[],")


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


@lru_cache(maxsize=1024)
def chunks(markup: str) -> tuple[str, ...]:
    """The runs of atoms between which white space may stand: `<a>\\n<b=` has `<a>` and `<b=`."""
    found: list[str] = []
    previous = None
    for atom in _ATOM.finditer(markup):
        if (
            previous
            and previous.end() == atom.start()
            and not is_loose(previous[0])
            and not is_loose(atom[0])
        ):
            found[-1] += atom[0]
        else:
            found.append(atom[0])
        previous = atom
    return tuple(found)


def first_chunk(markup: str) -> str:
    """What to search for, to find the markup in a text."""
    return chunks(markup)[0] if markup.strip() else ""


def needs_space_after(markup: str) -> bool:
    """After "all\\n" the space is what tells the markup from "allow"."""
    return re.search(r"\w\s+\Z", markup) is not None


def n_common(*texts: str) -> int:
    """How many atoms all the texts start with."""
    columns = list(zip(*map(atoms, texts), strict=False))
    return next((n for n, column in enumerate(columns) if len(set(column)) > 1), len(columns))


def split_after(text: str, n_atoms: int) -> tuple[str, str]:
    end = list(_ATOM.finditer(text))[n_atoms - 1].end() if n_atoms else 0
    return text[:end], text[end:]


def starts_with(text: str, markup: str) -> bool:
    return n_common(text, markup) == len(atoms(markup))


def ends_with(text: str, markup: str) -> bool:
    return "".join(text[-len(markup) - 256 :].split()).endswith("".join(markup.split()))


def without_prefix(text: str, markup: str) -> str:
    return split_after(text, len(atoms(markup)))[1] if starts_with(text, markup) else text


def without_suffix(text: str, markup: str) -> str:
    n_atoms = len(atoms(markup))
    found = list(_ATOM.finditer(text))[-n_atoms:] if n_atoms else []
    return text[: found[0].start()] if found and [atom[0] for atom in found] == atoms(markup) else text


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
