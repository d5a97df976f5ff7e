"""Byte-level BPE, or byte-pair encoding (GPT-2, Llama 3, Qwen), run by the `tokenizers` package.

The pre-tokenizer splits text into words. Each word starts as bytes, and neighbours are merged in the order
of the file's list of merges. llama.cpp's counterpart is `llm_tokenizer_bpe`.
"""

import json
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


def bytes_of_letters(token_text: str) -> bytes:
    return b"".join(_LETTER_BYTES.get(c) or c.encode("utf-8", "surrogateescape") for c in token_text)


class BpeEncoder:
    def __init__(
        self,
        ids: dict[str, int],
        n_vocab: int,
        merges: list[str],
        rule: PreTokenizer,
        unknown: str | None = None,
    ) -> None:
        self._n_vocab = n_vocab
        self._normalize = rule.normalize
        # Some vocabularies lack a few bytes. They get ids past the end, so that they still keep
        # their neighbours apart, and are dropped afterwards, as llama.cpp drops them.
        missing = [
            byte for byte in (BYTE_LETTERS if rule.byte_level else BYTE_NAMES).values() if byte not in ids
        ]
        ids = ids | {letter: n_vocab + i for i, letter in enumerate(missing)}
        try:
            self._tokenizer = _build(ids, _usable_merges(merges, ids), rule, unknown)
        except Exception as error:  # the package raises nothing more specific
            raise ModelFileError(f"the BPE vocabulary is damaged: {error}") from error

    def __call__(self, text: str) -> list[int]:
        text = self._normalize(text) if self._normalize else text
        if len(text) > _LONG_TEXT and hasattr(self._tokenizer, "encode_batch_fast"):
            # Only this form releases the GIL, without which every other thread would stand still.
            tokens = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        else:
            tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in tokens if token < self._n_vocab]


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
        "model": model | {"vocab": ids, "merges": merges},
    }
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
