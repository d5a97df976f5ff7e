"""WordPiece, BERT's tokenizer: cut the text into words, and each word greedily into the longest known pieces.

GGUF spells a piece that starts a word with "▁" in front. Counterpart: llama.cpp's `llm_tokenizer_wpm`.
"""

import string
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

_IDEOGRAPHS = (
    (0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF),
    (0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F),
)  # fmt: skip


class WordPieceEncoder:
    def __init__(
        self, ids: Mapping[str, int], unknown: int | None, lowercase: bool, strip_accents: bool
    ) -> None:
        self._ids = ids
        self._longest = max(map(len, ids), default=0)
        self._unknown = [] if unknown is None else [unknown]
        self._style = lowercase, strip_accents

    def __call__(self, text: str) -> list[int]:
        words = "".join(_cleaned(letter, *self._style) for letter in text).split(" ")
        return [token for word in words if word for token in self._pieces("▁" + word)]

    def _pieces(self, word: str) -> list[int]:
        tokens = []
        start = 0
        while start < len(word):
            stops = range(min(len(word), start + self._longest), start, -1)
            stop = next((stop for stop in stops if word[start:stop] in self._ids), None)
            if stop is None:
                return self._unknown  # for the whole word
            tokens.append(self._ids[word[start:stop]])
            start = stop
        return tokens


@lru_cache(4096)
def _cleaned(letter: str, lowercase: bool, strip_accents: bool) -> str:
    """BERT's normalizer, for one character. Punctuation and ideographs are words of their own."""
    category = unicodedata.category(letter)
    if letter in "\t\n\r" or category[0] == "Z":
        return " "
    if category in ("Cc", "Cf", "Co", "Cs") or letter == "\ufffd":
        return ""
    parts = unicodedata.normalize("NFD", letter) if strip_accents else letter
    kept = "".join(part for part in parts if not strip_accents or unicodedata.category(part) != "Mn")
    return "".join(
        f" {part} " if _stands_alone(part) else part for part in (kept.lower() if lowercase else kept)
    )


def _stands_alone(letter: str) -> bool:
    is_punctuation = letter in string.punctuation or unicodedata.category(letter)[0] == "P"
    return is_punctuation or any(first <= ord(letter) <= last for first, last in _IDEOGRAPHS)
