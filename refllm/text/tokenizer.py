"""Text to token ids and back, from a model file's metadata alone.

Encoding has two steps. Special tokens are cut out of the text whole, and each stretch between them goes to
one of three algorithms: `bpe`, `spm` or `wordpiece`. llama.cpp's counterpart is `llama_vocab`.
"""

import logging
import operator
from collections.abc import Callable, Iterable
from functools import cached_property

from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.files.values import HALF_CHARACTERS
from refllm.text.bpe import BYTE_LETTERS, BpeEncoder, bytes_of_letters
from refllm.text.split_patterns import SPLIT_RULES, SplitRule
from refllm.text.spm import BYTE_NAMES, SpmEncoder
from refllm.text.vocabulary import RAW_BYTES, TokenType, Vocabulary, read_numbers, to_bytes
from refllm.text.wordpiece import WordPieceEncoder

logger = logging.getLogger(__name__)

_SPACES = " \t\n\r\v\f"
_NAMED_BYTES = {name: bytes([byte]) for byte, name in BYTE_NAMES.items()}


class Tokenizer:
    """A model's vocabulary. An id such as `bos` is None if the model has no such token."""

    def __init__(self, model_file: ModelFile) -> None:
        kind = model_file.get("tokenizer.ggml.model", str, "none")
        kind = "none" if kind == "no_vocab" else kind
        if kind not in ("none", "llama", "gpt2", "gemma4", "bert"):
            raise UnsupportedError(
                f"tokenizer model {kind!r} is not supported; llama, gpt2, gemma4 and bert are"
            )
        self.has_text = kind != "none"
        self._vocabulary = vocabulary = Vocabulary(model_file, kind)
        self.n_vocab = len(vocabulary.texts) if self.has_text else _declared_size(model_file)
        if self.has_text and not self.n_vocab:
            raise ModelFileError("tokenizer.ggml.tokens is empty")

        roles = vocabulary.roles
        self.bos, self.eos, self.eot = roles["bos"], roles["eos"], roles["eot"]
        self.fim_prefix, self.fim_suffix = roles["fim_pre"], roles["fim_suf"]
        self.fim_middle, self.fim_pad = roles["fim_mid"], roles["fim_pad"]
        self.fim_repo, self.fim_separator = roles["fim_rep"], roles["fim_sep"]
        self.end_of_generation = vocabulary.end_of_generation
        self.control_tokens = vocabulary.hidden
        self.suppressed = vocabulary.suppressed  # never to be sampled

        self._rule = rule = _split_rule(model_file, kind)
        self._byte_level = rule is not None and rule.byte_level
        self._merges = model_file.get("tokenizer.ggml.merges", list) if rule else []
        self._scores = read_numbers(model_file, "scores", len(vocabulary.texts), 0.0)
        add_bos = model_file.get("tokenizer.ggml.add_bos_token", bool, rule is None or rule.add_bos)
        self.add_bos = (add_bos or kind == "gemma4") and self.bos is not None  # early Gemma 4 files say false
        self.add_eos = model_file.get("tokenizer.ggml.add_eos_token", bool, False) and self.eos is not None
        self.add_space_prefix = kind == "llama" and model_file.get(
            "tokenizer.ggml.add_space_prefix", bool, True
        )
        self._wordpiece_style = _wordpiece_style(model_file) if kind == "bert" else None
        if kind == "bert":  # every text goes between [CLS] and [SEP], whatever the file says
            self.add_bos, self.add_eos = self.bos is not None, self.eos is not None

    def encode(self, text: str | bytes, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them; `parse_special` reads control tokens."""
        parts = self.split_special(text, parse_special)
        if add_special and self.add_bos and self.bos is not None:
            parts.insert(0, self.bos)
        if add_special and self.add_eos and self.eos is not None:
            parts.append(self.eos)
        return self.encode_parts(parts)

    def split_special(self, text: str | bytes, parse_special: bool) -> list[str | int]:
        """Cut the special tokens out of a text, longest first: "a<s>b" -> ["a", 1, "b"]."""
        self._require_text()
        if not isinstance(text, str | bytes):
            raise InvalidInputError(f"text to tokenize must be str or bytes, not {type(text).__name__}")
        raw = text if isinstance(text, bytes) else to_bytes(HALF_CHARACTERS.sub("\ufffd", text))
        text = raw.decode("utf-8", "surrogateescape")
        parts: list[str | int] = [text] if text else []
        for token in self._vocabulary.specials_in(text):
            if parse_special or token not in self.control_tokens:
                parts = [piece for part in parts for piece in self._split_at(token, part)]
        return parts

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Merge each text into tokens, looking for no special token in it. Ids pass through."""
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
                continue
            part = " " + part if self.add_space_prefix else part
            stretches = [part] if self._wordpiece_style else RAW_BYTES.split(part)
            for i, stretch in enumerate(stretches):
                if i % 2:  # not UTF-8, so a token for each byte
                    tokens += [t for byte in to_bytes(stretch) if (t := self._byte_tokens[byte]) is not None]
                elif stretch:
                    tokens += self._merge(stretch)
        return tokens

    def piece(self, token: int, special: bool = False) -> bytes:
        """A token's bytes, which may be part of a character. A control token has none unless `special`."""
        self._require_text()
        try:
            token = operator.index(token)
        except TypeError:
            raise InvalidInputError(f"a token id must be an integer, not {token!r}") from None
        if not 0 <= token < self.n_vocab:
            raise InvalidInputError(f"token id {token} is outside the vocabulary, 0 to {self.n_vocab - 1}")
        text = self._vocabulary.texts[token]
        match self._vocabulary.types[token]:
            case TokenType.NORMAL:
                return bytes_of_letters(text) if self._byte_level else to_bytes(text.replace("▁", " "))
            case TokenType.BYTE:
                return _NAMED_BYTES.get(text, b"")
            case TokenType.USER_DEFINED:
                return to_bytes(text)
        return to_bytes(text) if special and token in self.control_tokens else b""

    def decode(self, tokens: Iterable[int], special: bool = False) -> bytes:
        """The pieces, joined. The space that `add_space_prefix` put before a text is still there."""
        return b"".join(self.piece(token, special) for token in tokens)

    def token_id(self, text: str) -> int | None:
        """The token that the file spells exactly so, such as "<|im_end|>"."""
        return self._vocabulary.ids.get(text)

    def markers_in(self, text: str) -> list[str]:
        """The markers spelled in a text: control tokens, and other special tokens of the form <|name|>."""
        found = ((token, self._vocabulary.texts[token]) for token in self._vocabulary.specials_in(text))
        return [
            name for token, name in found if token in self.control_tokens or name[:2] + name[-2:] == "<||>"
        ]

    def _split_at(self, token: int, part: str | int) -> list[str | int]:
        marker = self._vocabulary.texts[token]
        if isinstance(part, int) or marker not in part:
            return [part]
        stretches = part.split(marker)
        if token in self._vocabulary.strips_left:
            stretches[:-1] = [stretch.rstrip(_SPACES) for stretch in stretches[:-1]]
        if token in self._vocabulary.strips_right:
            stretches[1:] = [stretch.lstrip(_SPACES) for stretch in stretches[1:]]
        pieces: list[str | int] = [token] * (2 * len(stretches) - 1)
        pieces[::2] = stretches
        return [piece for piece in pieces if piece != ""]

    @cached_property
    def _merge(self) -> Callable[[str], list[int]]:
        """Built on first use: it is most of a tokenizer's cost, and work on token ids never needs it."""
        if self._wordpiece_style:
            return WordPieceEncoder(
                self._vocabulary.ids, self._vocabulary.roles["unknown"], *self._wordpiece_style
            )
        if self._rule is None:
            return SpmEncoder(self._vocabulary, self._scores.tolist(), self._byte_tokens)
        return BpeEncoder(self._vocabulary.ids, self.n_vocab, self._merges, self._rule)

    @cached_property
    def _byte_tokens(self) -> list[int | None]:
        ids = self._vocabulary.ids
        if self._byte_level:
            return [ids.get(BYTE_LETTERS[byte]) for byte in range(256)]
        unknown = self._vocabulary.roles["unknown"]
        return [
            ids.get(name, ids.get(chr(byte), unknown) if byte < 128 else unknown)
            for byte, name in BYTE_NAMES.items()
        ]

    def _require_text(self) -> None:
        if not self.has_text:
            raise UnsupportedError("this model has no tokenizer, so it takes and gives token ids, not text")


def _split_rule(file: ModelFile, kind: str) -> SplitRule | None:
    scheme = "tokenizer.ggml.metaspace.prepend_scheme"
    if kind in ("gpt2", "gemma4") and file.get(scheme, str, "never") != "never":
        raise UnsupportedError(f"{scheme} = {file.get(scheme, str)!r} is not supported for BPE")
    if kind != "gpt2":
        return SPLIT_RULES["gemma4"] if kind == "gemma4" else None
    name = file.get("tokenizer.ggml.pre", str, "")
    if not name:
        logger.warning("the file has no tokenizer.ggml.pre; using 'default', which may split words wrongly")
    elif name not in SPLIT_RULES:
        raise UnsupportedError(f"pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported")
    return SPLIT_RULES[name or "default"]


def _wordpiece_style(file: ModelFile) -> tuple[bool, bool]:
    lowercase = file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    return lowercase, file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)


def _declared_size(file: ModelFile) -> int:
    return file.get(f"{file.get('general.architecture', str, '')}.vocab_size", int, 0)
