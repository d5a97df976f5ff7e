"""What a GGUF file says about its tokens: their text, their type, and which are BOS, EOS and other roles.

Files often omit a role or give a special token the wrong type, so llama.cpp also knows them by their text
(`llama_vocab::impl::load`). A model stops, or fails to, on exactly these guesses, so we make the same ones.
"""

import logging
import re
from collections import defaultdict
from enum import IntEnum

import numpy as np

from refllm.errors import ModelFileError
from refllm.files import ModelFile

logger = logging.getLogger(__name__)


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # such as <|im_end|>: parsed and printed only on request
    USER_DEFINED = 4  # always matched whole, before any merging
    UNUSED = 5
    BYTE = 6


_CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
RAW_BYTES = re.compile("([\udc80-\udcff]+)")  # see `to_bytes`

_END_OF_TURN = (
    "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <|end_of_text|> <EOT> _<EOT> [EOT] "
    "<｜end▁of▁sentence｜> <end_of_utterance>"
)
_OTHER_ENDS = (
    "<|eom_id|> <|eot|> <|return|> <|call|> <|flush|> <|calls|> </s> [EOS] <eos> <turn|> <|tool_response> "
    "[e~[ <|ifm|im_end|>"
)
# Role -> the spellings that give a token that role when the file names none.
_SPELLINGS = {
    "bos": "",
    "eos": "",
    "unknown": "",
    "seperator": "",  # the misspelling is part of the format
    "eot": _END_OF_TURN,
    "eom": "<|eom_id|>",
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLD_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_BERT_KEYS = {"bos": "cls", "eos": "seperator"}
_DEFAULT_ROLES = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "gpt2": {"bos": 11, "eos": 11},
    "bert": {"unknown": 100, "bos": 101, "eos": 102},
    "t5": {"eos": 1, "unknown": 2},
}
_HARMONY_MARKERS = "<|start|> <|channel|> <|constrain|> <|message|>"


class Vocabulary:
    def __init__(self, file: ModelFile, kind: str) -> None:
        self.texts: list[str] = file.get("tokenizer.ggml.tokens", list) if kind != "none" else []
        self.types: list[int] = read_numbers(file, "token_type", len(self.texts), TokenType.NORMAL).tolist()
        self.ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        self.ids.pop("", None)
        if RAW_BYTES.search("".join(self.texts)):  # no merge can reach a token that isn't UTF-8
            self.ids = {text: token for text, token in self.ids.items() if not RAW_BYTES.search(text)}
        self.roles = {role: self._find_role(file, kind, role) for role in _SPELLINGS}
        self.end_of_generation = self._find_ends()
        banned = file.get("tokenizer.ggml.suppress_tokens", np.ndarray, np.empty(0)).tolist()
        self.suppressed = frozenset(int(token) for token in banned if 0 <= token < len(self.texts))
        for token in self._present(_HARMONY_MARKERS):  # gpt-oss: the reply parser has to see them
            self.types[token] = TokenType.USER_DEFINED

        special = np.flatnonzero(np.isin(self.types, [*_CONTROL_TYPES, TokenType.USER_DEFINED])).tolist()
        self.control_tokens = frozenset(token for token in special if self.types[token] in _CONTROL_TYPES)
        self._specials_by_start = defaultdict(list)  # Gemma has thousands, and most texts hold none
        for token in special:
            if self.texts[token]:
                self._specials_by_start[self.texts[token][:2]].append(token)
        self.lstrip_tokens, self.rstrip_tokens = self._find_strip_tokens(file, special)

    def specials_in(self, text: str) -> list[int]:
        """The special tokens that are spelled somewhere in the text, longest first."""
        groups = (group for start, group in self._specials_by_start.items() if start in text)
        found = [token for group in groups for token in group if self.texts[token] in text]
        return sorted(found, key=lambda token: (-len(to_bytes(self.texts[token])), token))

    def _present(self, spellings: str) -> list[int]:
        return [self.ids[text] for text in spellings.split() if text in self.ids]

    def _find_role(self, file: ModelFile, kind: str, role: str) -> int | None:
        for name in ((_BERT_KEYS if kind == "bert" else _OLD_KEYS).get(role, role), role):
            key = f"tokenizer.ggml.{name}_token_id"
            token = file.get(key, int, None) if self.texts else None
            if token is not None and 0 <= token < len(self.texts):
                return token
            if token is not None and token not in (-1, 2**32 - 1):  # both mean "none"
                logger.warning("ignoring %s = %d: there are only %d tokens", key, token, len(self.texts))
        for token in self._present(_SPELLINGS[role]):
            self.types[token] = TokenType.CONTROL
            return token
        default = _DEFAULT_ROLES.get(kind, {}).get(role)
        return default if default is not None and default < len(self.texts) else None

    def _find_ends(self) -> frozenset[int]:
        ends = set(self._present(f"{_END_OF_TURN} {_OTHER_ENDS}"))
        for token in ends:
            self.types[token] = TokenType.CONTROL
        ending_roles = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
        ends |= {end for role in ending_roles if (end := self.roles[role]) is not None}

        def restore(text: str, kind: TokenType) -> None:
            for token in self._present(text):
                ends.discard(token)
                self.types[token] = kind

        if self._present("<|call|> <|calls|>") and self._present("<|return|> <|flush|>"):
            restore("<|end|>", TokenType.USER_DEFINED)  # in gpt-oss it ends a channel, not the reply
        if self._present("<|tool_response>"):
            restore("</s>", TokenType.NORMAL)  # in Gemma 4 it is HTML
        return frozenset(ends)

    def _find_strip_tokens(self, file: ModelFile, special: list[int]) -> tuple[set[int], set[int]]:
        """The `lstrip` and `rstrip` tokens, which absorb adjacent white space. GGUF has no key for them."""
        name = file.get("general.name", str, "").lower()
        if file.get("tokenizer.ggml.pre", str, "") in ("jina-v2-de", "jina-v2-es", "jina-v2-code"):
            return set(self._present("<mask>")), set()
        if "phi-3" in name or "phi3" in name:
            return set(), set(special) - set(self._present("<unk> <s> <|endoftext|>"))
        return set(self._present("[MASK]" if "modern-bert" in name else "")), set()


def read_numbers(file: ModelFile, name: str, count: int, default: float) -> np.ndarray:
    """One finite number for each token."""
    key = f"tokenizer.ggml.{name}"
    numbers = file.get(key, np.ndarray, np.full(count, default))
    if len(numbers) < count:
        raise ModelFileError(f"{key} has {len(numbers)} entries for {count} tokens")
    if np.isnan(numbers).any():
        raise ModelFileError(f"{key} holds NaN")
    return numbers[:count]


def to_bytes(text: str) -> bytes:
    """UTF-8, where the lone surrogates U+DC80 to U+DCFF stand for the bytes that are not valid in it."""
    return text.encode("utf-8", "surrogateescape")
