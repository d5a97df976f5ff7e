"""Text to token ids and back, from a model file's metadata alone.

Encoding has two steps. Special tokens are split out of the text whole, and each fragment between them goes to
byte-level BPE (`bpe`), SentencePiece's BPE (`spm`), `unigram` or `wordpiece`. Counterpart: `llama_vocab`.
"""

import logging
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from refllm import cancellation
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.files.values import LONE_SURROGATES
from refllm.text.bpe import BYTE_LETTERS, BpeEncoder, bytes_of_letters
from refllm.text.split_patterns import PRE_TOKENIZERS, PreTokenizer, lowercase
from refllm.text.spm import BYTE_NAMES, SpmEncoder
from refllm.text.unigram import UnigramEncoder, read_character_map
from refllm.text.vocabulary import RAW_BYTES, TokenType, Vocabulary, read_numbers, to_bytes
from refllm.text.wordpiece import WordPieceEncoder

logger = logging.getLogger(__name__)

_KINDS = ("llama", "gpt2", "gemma4", "whitespace", "bert", "t5")
_PIPE_DELIMITED = re.compile(r"<\|.*\|>", re.DOTALL)
_SPACES = " \t\n\r\v\f"
_NAMED_BYTES = {name: bytes([byte]) for byte, name in BYTE_NAMES.items()}


class Tokenizer:
    """A model's vocabulary. An id such as `bos` is None if the model has no such token."""

    def __init__(self, model_file: ModelFile) -> None:
        kind = model_file.get("tokenizer.ggml.model", str, "none")
        kind = "none" if kind == "no_vocab" else kind
        if kind not in ("none", *_KINDS):
            raise UnsupportedError(f"tokenizer model {kind!r} is not supported; {', '.join(_KINDS)} are")
        self._kind = kind
        self.has_text = kind != "none"
        self._vocabulary = vocabulary = Vocabulary(model_file, kind)
        self.n_vocab = len(vocabulary.texts) if self.has_text else _declared_size(model_file)
        if self.has_text and not self.n_vocab:
            raise ModelFileError("tokenizer.ggml.tokens is empty")

        roles = vocabulary.roles  # the special tokens' ids
        self.bos = roles["bos"]
        self.eos = roles["eos"]
        self.eot = roles["eot"]  # end of turn
        self.fim_prefix = roles["fim_pre"]  # FIM: fill-in-the-middle, for code completion
        self.fim_suffix = roles["fim_suf"]
        self.fim_middle = roles["fim_mid"]
        self.fim_pad = roles["fim_pad"]
        self.fim_repo = roles["fim_rep"]
        self.fim_separator = roles["fim_sep"]
        self.end_of_generation = vocabulary.end_of_generation  # EOG: every token that ends a reply
        self.control_tokens = vocabulary.control_tokens
        self.suppressed = vocabulary.suppressed  # never to be sampled

        self._pre_tokenizer = pre = _pre_tokenizer(model_file, kind)  # None unless this is BPE
        self._byte_level = pre is not None and pre.byte_level
        self._merges = model_file.get("tokenizer.ggml.merges", list) if pre else []
        self._scores = read_numbers(model_file, "scores", len(vocabulary.texts), 0.0)
        add_bos = model_file.get("tokenizer.ggml.add_bos_token", bool, pre.add_bos if pre else kind != "t5")
        self.add_bos = (
            add_bos or pre is PRE_TOKENIZERS["gemma4"]
        ) and self.bos is not None  # early files say false
        add_eos = model_file.get("tokenizer.ggml.add_eos_token", bool, kind == "t5")
        self.add_eos = add_eos and self.eos is not None
        prefix_key = "tokenizer.ggml.add_space_prefix"  # SentencePiece's "dummy prefix"
        self.add_space_prefix = kind in ("llama", "t5") and model_file.get(prefix_key, bool, kind == "llama")
        self._space_first = _prepends_first(model_file, pre)
        self._character_map = read_character_map(model_file) if kind == "t5" else b""
        self._merge_spaces = model_file.get("tokenizer.ggml.remove_extra_whitespaces", bool, False)
        # In a pair of texts it follows the first one's EOS, as in RoBERTa's <s> A </s></s> B </s>.
        self.pair_separator = roles["seperator"] if _adds_separator(model_file, kind) else None
        self._wordpiece_style = _wordpiece_style(model_file) if kind == "bert" else None
        if kind == "bert":  # every text goes between [CLS] and [SEP], whatever the file says
            self.add_bos = self.bos is not None
            self.add_eos = self.eos is not None

    def encode(self, text: str | bytes, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them; `parse_special` reads control tokens."""
        tokens = self.encode_parts(self.split_special(text, parse_special))
        if add_special and self.add_bos and self.bos is not None:
            tokens.insert(0, self.bos)
        if add_special and self.add_eos and self.eos is not None:
            tokens.append(self.eos)
        return tokens

    def split_special(self, text: str | bytes, parse_special: bool) -> list[str | int]:
        """Split the special tokens out of a text, longest first: "a<s>b" -> ["a", 1, "b"]."""
        self._require_text()
        if not isinstance(text, str | bytes):
            raise InvalidInputError(f"text to tokenize must be str or bytes, not {type(text).__name__}")
        raw = text if isinstance(text, bytes) else to_bytes(LONE_SURROGATES.sub("\ufffd", text))
        text = raw.decode("utf-8", "surrogateescape")
        parts: list[str | int] = [text] if text else []
        for token in self._vocabulary.specials_in(text):
            cancellation.check()
            if parse_special or token not in self.control_tokens:
                parts = [piece for part in parts for piece in self._split_at(token, part)]
        return parts

    def split_control(self, text: str) -> list[str | int]:
        """As a grammar sees a text: control tokens are ids, and everything between them is plain."""
        found = [token for token in self._vocabulary.specials_in(text) if token in self.control_tokens]
        ids = {self._vocabulary.texts[token]: token for token in found}
        parts = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
        return [ids.get(part, part) for part in parts if part]

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Tokenize each text fragment, without looking for special tokens in it. Ids pass through."""
        tokens: list[int] = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
                continue
            cancellation.check()
            if self.add_space_prefix or (self._space_first and index == 0 and part[:1] not in " ▁"):
                part = " " + part
            has_bytes = self._kind not in ("bert", "t5")
            fragments = RAW_BYTES.split(part) if has_bytes else [RAW_BYTES.sub("\ufffd", part)]
            for i, fragment in enumerate(fragments):
                if i % 2:  # byte fallback: these bytes are not UTF-8, so each gets its own token
                    tokens += [t for byte in to_bytes(fragment) if (t := self._byte_tokens[byte]) is not None]
                elif fragment:
                    tokens += self._encode_fragment(fragment)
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
            case TokenType.NORMAL:  # undo GPT-2's bytes-to-unicode map, or SentencePiece's mark for a space
                return bytes_of_letters(text) if self._byte_level else to_bytes(text.replace("▁", " "))
            case TokenType.BYTE:
                return _NAMED_BYTES.get(text, b"")
            case TokenType.USER_DEFINED:
                return to_bytes(text)
        return to_bytes(text) if special and token in self.control_tokens else b""

    def decode(self, tokens: Iterable[int], special: bool = False) -> bytes:
        """Detokenize. The space that `add_space_prefix` put before a text is still there."""
        return b"".join(self.piece(token, special) for token in tokens)

    def token_id(self, text: str) -> int | None:
        """The token that the file spells exactly so, such as "<|im_end|>"."""
        return self._vocabulary.ids.get(text)

    def markers_in(self, text: str) -> list[str]:
        """The chat markers that a text spells: control tokens, and special tokens of the form <|name|>."""
        names = self._vocabulary.texts
        found = self._vocabulary.specials_in(text)
        return [names[t] for t in found if t in self.control_tokens or _PIPE_DELIMITED.fullmatch(names[t])]

    def _split_at(self, token: int, part: str | int) -> list[str | int]:
        marker = self._vocabulary.texts[token]
        if isinstance(part, int) or marker not in part:
            return [part]
        fragments = part.split(marker)
        if token in self._vocabulary.lstrip_tokens:
            fragments[:-1] = [fragment.rstrip(_SPACES) for fragment in fragments[:-1]]
        if token in self._vocabulary.rstrip_tokens:
            fragments[1:] = [fragment.lstrip(_SPACES) for fragment in fragments[1:]]
        pieces: list[str | int] = [token] * (2 * len(fragments) - 1)
        pieces[::2] = fragments
        return [piece for piece in pieces if piece != ""]

    @cached_property
    def _encode_fragment(self) -> Callable[[str], list[int]]:
        """Built on first use: it is most of a tokenizer's cost, and work on token ids never needs it."""
        vocabulary = self._vocabulary
        if self._wordpiece_style:
            return WordPieceEncoder(vocabulary.ids, vocabulary.roles["unknown"], *self._wordpiece_style)
        if self._kind == "t5":
            return UnigramEncoder(
                vocabulary,
                self._scores.tolist(),
                self._character_map,
                self._merge_spaces,
                self.add_space_prefix,
            )
        if self._pre_tokenizer is None:
            return SpmEncoder(vocabulary, self._scores.tolist(), self._byte_tokens)
        unknown = None if (token := vocabulary.roles["unknown"]) is None else vocabulary.texts[token]
        return BpeEncoder(vocabulary.ids, self.n_vocab, self._merges, self._pre_tokenizer, unknown)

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


def _pre_tokenizer(file: ModelFile, kind: str) -> PreTokenizer | None:
    if kind == "whitespace":
        lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, False)
        return replace(PRE_TOKENIZERS[kind], normalize=lowercase if lowers else None)
    if kind != "gpt2":
        return PRE_TOKENIZERS["gemma4"] if kind == "gemma4" else None
    name = file.get("tokenizer.ggml.pre", str, "")
    if not name:
        logger.warning("the file has no tokenizer.ggml.pre; using 'default', which may split words wrongly")
    elif name not in PRE_TOKENIZERS:
        raise UnsupportedError(f"pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported")
    return PRE_TOKENIZERS[name or "default"]


def _prepends_first(file: ModelFile, pre: PreTokenizer | None) -> bool:
    """Whether a BPE text starts with a space, though the fragments after its special tokens do not."""
    key = "tokenizer.ggml.metaspace.prepend_scheme"
    scheme = file.get(key, str, "never") if pre else "never"
    if pre and scheme != "never" and (scheme != "first" or pre.byte_level):
        raise UnsupportedError(f"{key} = {scheme!r} is not supported for this kind of BPE")
    return scheme == "first"


def _adds_separator(file: ModelFile, kind: str) -> bool:
    is_roberta = file.get("tokenizer.ggml.pre", str, "") in ("roberta-bpe", "jina-v1-en", "jina-v2-code")
    return kind != "bert" and file.get("tokenizer.ggml.add_sep_token", bool, is_roberta or kind == "t5")


def _wordpiece_style(file: ModelFile) -> tuple[bool, bool]:
    lowers = file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
    return lowers, file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowers)


def _declared_size(file: ModelFile) -> int:
    return file.get(f"{file.get('general.architecture', str, '')}.vocab_size", int, 0)
