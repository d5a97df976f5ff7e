"""Byte-level BPE, or byte-pair encoding (GPT-2, Llama 3, Qwen), run by the `tokenizers` package.

The pre-tokenizer splits text into words. Each word starts as bytes, and neighbours are merged in the order
of the file's list of merges. llama.cpp's counterpart is `llm_tokenizer_bpe`.
"""

import json
from functools import cached_property
from itertools import chain
from typing import Any

from refllm.errors import ModelFileError
from refllm.text.split_patterns import PreTokenizer
from refllm.text.spm import BYTE_NAMES

# GPT-2's `bytes_to_unicode`: a printable byte is stored as itself, and the rest as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {b: chr(256 + i) for i, b in enumerate(_OTHERS)}
_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in BYTE_LETTERS.items()}
_LONG_TEXT = 2**14  # characters
_NARROW_BYTES = 2048  # of text in all; they take less than half as long as building the whole tokenizer
_BYTES_PER_BUILD = 100  # what building a narrow tokenizer counts for


def bytes_of_letters(token_text: str) -> bytes:
    return b"".join(_LETTER_BYTES.get(c) or c.encode("utf-8", "surrogateescape") for c in token_text)


class BpeEncoder:
    """Building the tokenizer takes 0.2 s for 50,000 tokens, and seconds for the largest vocabularies.

    So the first short texts, such as a first prompt, each get a tokenizer of just the tokens that they spell.
    It gives the same result, since a merge can only make a part of the text.
    """

    def __init__(
        self,
        ids: dict[str, int],
        n_vocab: int,
        merges: list[str],
        rule: PreTokenizer,
        unknown: str | None = None,
    ) -> None:
        self._n_vocab = n_vocab
        self._merges = merges
        self._rule = rule
        self._unknown = unknown
        self._alphabet = list((BYTE_LETTERS if rule.byte_level else BYTE_NAMES).values())
        # Some vocabularies lack a few bytes. They get ids past the end, so that they still keep
        # their neighbours apart, and are dropped afterwards, as llama.cpp drops them.
        missing = [byte for byte in self._alphabet if byte not in ids]
        self._ids = ids | {letter: n_vocab + i for i, letter in enumerate(missing)}
        self._narrow_bytes_left = _NARROW_BYTES

    def __call__(self, text: str) -> list[int]:
        text = self._rule.normalize(text) if self._rule.normalize else text
        if self._takes_narrow_path(text):
            tokens = self._encode_narrowly(text)
        elif len(text) > _LONG_TEXT and hasattr(self._whole, "encode_batch_fast"):
            # Only this form releases the GIL, without which every other thread would stand still.
            tokens = self._whole.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            tokens = self._whole.encode(text, add_special_tokens=False).ids
        return [token for token in tokens if token < self._n_vocab]

    @cached_property
    def _whole(self) -> Any:
        return _build(self._ids, self._merges, self._rule, self._unknown)

    def _takes_narrow_path(self, text: str) -> bool:
        """Not once the allowance is spent, nor with byte fallback, whose tokens the text does not spell."""
        if self._narrow_bytes_left > 0:
            self._narrow_bytes_left -= len(text.encode()) + _BYTES_PER_BUILD
        return self._narrow_bytes_left > 0 and (self._rule.byte_level or self._ids.keys() >= set(text))

    def _encode_narrowly(self, text: str) -> list[int]:
        letters = "".join(BYTE_LETTERS[byte] for byte in text.encode()) if self._rule.byte_level else text
        parts = (
            letters[start:stop]
            for start in range(len(letters))
            for stop in range(start + 1, min(start + self._longest, len(letters)) + 1)
        )
        names = list(self._ids.keys() & chain(parts, self._alphabet, [self._unknown]))
        splits = (f"{name[:cut]} {name[cut:]}" for name in names for cut in range(1, len(name)))
        merges = sorted(filter(self._ranks.__contains__, splits), key=self._ranks.__getitem__)
        tokenizer = _build({name: i for i, name in enumerate(names)}, merges, self._rule, self._unknown)
        return [self._ids[names[i]] for i in tokenizer.encode(text, add_special_tokens=False).ids]

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """Filled backwards, so that a repeated merge keeps its first rank."""
        return dict(zip(reversed(self._merges), reversed(range(len(self._merges))), strict=True))

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids))


def _usable_merges(merges: list[str], ids: dict[str, int]) -> list[str]:
    """Each merge is "left right". A repeat keeps its first rank; one outside the vocabulary is dropped."""

    def usable(merge: str) -> bool:
        left, _, right = merge.partition(" ")
        return left in ids and right in ids and left + right in ids and " " not in right

    return list(filter(usable, dict.fromkeys(merges)))


def _build(ids: dict[str, int], merges: list[str], rule: PreTokenizer, unknown: str | None) -> Any:
    """Built from tokenizer.json text, the only constructor that versions 0.2x and 1.x share."""
    import tokenizers

    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rule.patterns
    ]
    if rule.drops_spaces:
        steps += [{"type": "WhitespaceSplit"}]
    if rule.byte_level:
        steps += [{"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}]
    model = {"type": "BPE", "ignore_merges": rule.ignore_merges, "byte_fallback": not rule.byte_level}
    if unknown in ids and not rule.byte_fallback:
        model |= {"byte_fallback": False, "unk_token": unknown}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": model | {"vocab": ids, "merges": _usable_merges(merges, ids)},
    }
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the package raises nothing more specific
        raise ModelFileError(f"the BPE vocabulary is damaged: {error}") from error
