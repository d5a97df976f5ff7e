"""A checkpoint's tokenizer files as GGUF's `tokenizer.*` keys.

Counterparts: the `_set_vocab_*` methods of llama.cpp's converter, and gguf-py's `SpecialVocab`.
"""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refllm.convert.checkpoint import Checkpoint, JsonConfig
from refllm.convert.old_tokenizers import read_tokenizer
from refllm.convert.unigram import is_unigram, scored_pieces, unigram_keys
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import read_text
from refllm.text.split_patterns import name_split_rule
from refllm.text.vocabulary import TokenType

log = logging.getLogger(__name__)

# Hugging Face's name for each role, and GGUF's. The misspelling is part of the format.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# Many checkpoints forget to flag their markers as special.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@]")
# Special in the checkpoint, but the reply parser has to see them.
_GEMMA4_MARKUP = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
    "<|tool_response>", "<tool_response|>", '<|"|>'
)  # fmt: skip
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_ADDED_SCORE = -1000.0
_PADDING_SCORE = -10000.0
_CODE_LLAMA_SIZE = 32016
_CODE_LLAMA_IDS = {"prefix": 32007, "suffix": 32008, "middle": 32009, "eot": 32010}


class _Token(NamedTuple):
    text: str
    kind: TokenType
    score: float = 0.0


def convert_vocabulary(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    """`size` is the number of embedding rows, which often exceeds the number of tokens."""
    config = checkpoint.settings("tokenizer_config.json")
    tokenizer = read_tokenizer(checkpoint, config)
    model = tokenizer.section("model")
    keys: dict[str, Any] = {"model": "llama", "pre": "default"}
    is_wordpiece = "max_input_chars_per_word" in model.values or model.values.get("type") == "WordPiece"
    is_byte_level = tokenizer.values and not is_wordpiece and not model.get("byte_fallback", bool, False)
    if is_wordpiece:
        known = _wordpiece_tokens(model)
        keys = _wordpiece_keys(tokenizer)
    elif is_unigram(model):
        known = {
            i: _Token(text, TokenType.NORMAL, score) for i, (text, score) in enumerate(scored_pieces(model))
        }
        keys = unigram_keys(tokenizer) | {
            "add_space_prefix": _prepends_space(tokenizer.section("pre_tokenizer"))
        }
    elif is_byte_level:  # first, since Llama 3's tokenizer.model is not SentencePiece's
        known = {index: _Token(text, TokenType.NORMAL) for text, index in _bpe_ids(model).items()}
        keys = {"model": "gpt2", "pre": _pre_tokenizer(tokenizer), "merges": [*map(" ".join, _merges(model))]}
        keys |= _normalizer_keys(tokenizer.section("normalizer"))
    elif tokenizer.values and checkpoint.config.get("model_type", str, "").startswith("gemma4"):
        known = _scored_tokens(model)
        keys = {"model": "gemma4", "merges": [*map(" ".join, _merges(model))], "add_space_prefix": False}
    elif path := checkpoint.find("tokenizer.model"):
        known, keys["add_space_prefix"] = _read_sentencepiece(path)
    elif tokenizer.values:
        known = _scored_tokens(model)
        steps = tokenizer.section("normalizer"), tokenizer.section("pre_tokenizer")
        keys["add_space_prefix"] = any(map(_prepends_space, steps))
    else:
        raise ModelFileError(
            f"{checkpoint.folder} has neither tokenizer.json nor tokenizer.model; "
            "if a trainer wrote it, copy in the base model's tokenizer files"
        )
    if beyond := [index for index in known if not 0 <= index < size]:
        raise ModelFileError(f"the tokenizer has token {beyond[0]}, but config.json's vocab_size is {size}")

    for index, text, special in _added_tokens(checkpoint, tokenizer, config):
        if not 0 <= index < size:
            log.warning("leaving out the added token %r: the model has no embedding for id %d", text, index)
        elif keys["model"] == "gemma4" and text in _GEMMA4_MARKUP:
            known[index] = _Token(text, TokenType.USER_DEFINED, _ADDED_SCORE)
        elif special or _LOOKS_SPECIAL.fullmatch(text):
            known[index] = _Token(text, TokenType.CONTROL, _ADDED_SCORE)
        else:  # matched against the raw text, in which spaces are still spaces
            known[index] = _Token(text.replace("▁", " "), TokenType.USER_DEFINED, _ADDED_SCORE)
    tokens = [known.get(i) or _Token(f"[PAD{i}]", TokenType.UNUSED, _PADDING_SCORE) for i in range(size)]

    keys["tokens"] = [token.text for token in tokens]
    keys["token_type"] = np.array([token.kind for token in tokens], np.int32)
    if keys["model"] in ("llama", "gemma4", "t5"):
        keys["scores"] = np.array([token.score for token in tokens], np.float32)
    if keys["model"] == "llama":
        keys["add_space_prefix"] = config.get("add_prefix_space", bool, keys["add_space_prefix"])
    if (clean := config.get("clean_up_tokenization_spaces", bool, None)) is not None:
        keys["clean_spaces"] = clean
    keys |= _special_ids(checkpoint, config, keys["tokens"])
    if is_wordpiece:
        keys |= _wordpiece_ids(config, keys["tokens"])
    if keys["model"] == "t5" and 0 <= (unknown := model.get("unk_id", int, -1)) < size:
        keys["unknown_token_id"] = unknown
        keys["token_type"][unknown] = TokenType.UNKNOWN
    keys |= _add_bos_and_eos(tokenizer, config, keys["tokens"], default_bos=not is_byte_level)
    if keys["model"] == "gemma4":
        keys["add_bos_token"] = True
    templates = chat_templates(checkpoint, config)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def _read_sentencepiece(path: Path) -> tuple[dict[int, _Token], bool]:
    """The tokens, and whether a text gets a space in front."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    if not model.pieces or not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise ModelFileError(
            f"{path} is not a SentencePiece model; if it is a Git LFS pointer, `git lfs pull`"
        )
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise UnsupportedError(
            f"{path} is not of SentencePiece's BPE kind, the only one that llama models use"
        )
    # GGUF took its token types' numbers from SentencePiece.
    tokens = {i: _Token(p.piece, TokenType(p.type), p.score) for i, p in enumerate(model.pieces)}
    return tokens, model.normalizer_spec.add_dummy_prefix


def _wordpiece_tokens(model: JsonConfig) -> dict[int, _Token]:
    """A checkpoint marks the pieces that continue a word, and GGUF those that start one."""
    mark = model.get("continuing_subword_prefix", str, "##")
    return {
        index: _Token(text[len(mark) :] if text.startswith(mark) else "▁" + text, TokenType.NORMAL)
        for text, index in _token_ids(model).items()
    }


def _wordpiece_keys(tokenizer: JsonConfig) -> dict[str, Any]:
    normalizer = tokenizer.section("normalizer")
    normalizer.with_defaults(type="none").expect("type", "BertNormalizer")
    for key in ("clean_text", "handle_chinese_chars"):
        normalizer.expect(key, True)
    tokenizer.section("pre_tokenizer").expect("type", "BertPreTokenizer")
    lowercase = normalizer.get("lowercase", bool, True)
    return {
        "model": "bert",
        "pre": "default",
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": normalizer.get("strip_accents", bool, lowercase),
    }


def _wordpiece_ids(config: JsonConfig, texts: list[str]) -> dict[str, int]:
    """[CLS] and [SEP] open and close each text."""
    found = {}
    for role, name in (("cls", "bos"), ("sep", "seperator"), ("unk", "unknown")):
        text = _token_text(config.values.get(f"{role}_token")) or f"[{role.upper()}]"
        if text not in texts:
            raise ModelFileError(f"the tokenizer has no {text!r:.60} token")
        found[f"{name}_token_id"] = texts.index(text)
    return found


def _token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _prepends_space(step: JsonConfig) -> bool:
    if step.values.get("type") == "Metaspace":
        scheme = step.get("prepend_scheme", str, "always")
        return scheme != "never" and step.get("add_prefix_space", bool, True)
    inner = [*step.sections("normalizers"), *step.sections("pretokenizers")]
    return step.values.get("type") == "Prepend" or any(map(_prepends_space, inner))


def _scored_tokens(model: JsonConfig) -> dict[int, _Token]:
    """A SentencePiece vocabulary saved as merges. Its scores are lost, but only their order ever mattered."""
    ranks: dict[str, int] = {}
    for left, right in _merges(model):
        ranks.setdefault(left + right, len(ranks))
    return {
        index: _Token(
            text,
            TokenType.BYTE if _BYTE_PIECE.fullmatch(text) else TokenType.NORMAL,
            -ranks.get(text, len(ranks)),
        )
        for text, index in _bpe_ids(model).items()
    }


def _bpe_ids(model: JsonConfig) -> dict[str, int]:
    model.expect("type", "BPE")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        model.expect(key, "")
    return _token_ids(model)


def _token_ids(model: JsonConfig) -> dict[str, int]:
    ids = model.get("vocab", dict)
    if not all(type(index) is int for index in ids.values()):
        raise ModelFileError(f"{model.source}: vocab should map each token to an integer")
    return ids


def _merges(model: JsonConfig) -> Iterator[list[str]]:
    for merge in model.get("merges", list):
        match merge.split(" ") if isinstance(merge, str) else merge:
            case [str(left), str(right)]:
                yield [left.replace(" ", "Ġ"), right.replace(" ", "Ġ")]  # a space separates the two in GGUF
            case _:
                raise ModelFileError(f"{model.source}: the merge {merge!r:.60} is not a pair of tokens")


def _pre_tokenizer(tokenizer: JsonConfig) -> str:
    rule = name_split_rule(tokenizer.values)
    if rule is None:
        raise UnsupportedError(
            f"{tokenizer.source} splits text by a rule that refllm does not know: "
            f"{tokenizer.values.get('pre_tokenizer')!r:.300}"
        )
    return rule


def _normalizer_keys(normalizer: JsonConfig) -> dict[str, bool]:
    normalizer.expect("type", "NFC", "Sequence")
    keys = {"normalizer.nfc": True} if normalizer.values.get("type") == "NFC" else {}
    for step in normalizer.sections("normalizers"):
        keys |= _normalizer_keys(step)
    return keys


def _added_tokens(
    checkpoint: Checkpoint, tokenizer: JsonConfig, config: JsonConfig
) -> Iterator[tuple[int, str, bool]]:
    """Id, text and whether it is special, from the oldest file format to the newest, which wins."""
    oldest = checkpoint.settings("added_tokens.json")
    for text in oldest.values:
        yield oldest.get(text, int), text, False
    entries = [(entry.get("id", int), entry) for entry in tokenizer.sections("added_tokens")]
    decoder = config.section("added_tokens_decoder")
    for key in decoder.values:
        if not re.fullmatch("[0-9]{1,10}", key):
            raise ModelFileError(f"{decoder.source}: {key!r:.60} is not a token id")
        entries.append((int(key), decoder.section(key)))
    for index, entry in entries:
        yield index, entry.get("content", str), entry.get("special", bool, False)


def _special_ids(checkpoint: Checkpoint, config: JsonConfig, texts: list[str]) -> dict[str, int]:
    """The tokenizer's files take precedence: config.json often keeps the base model's end token."""
    ids = {text: index for index, text in enumerate(texts)}
    older = checkpoint.settings("special_tokens_map.json")
    found = dict(_CODE_LLAMA_IDS) if len(texts) == _CODE_LLAMA_SIZE else {}
    for role, name in _ROLES.items():
        token = config.values.get(f"{role}_token") or older.values.get(f"{role}_token")
        text = _token_text(token)
        stated = checkpoint.config.text_model().values.get(f"{role}_token_id")
        stated = stated[0] if stated and isinstance(stated, list) else stated
        index = ids.get(text, stated) if isinstance(text, str) else stated
        if type(index) is int and 0 <= index < len(texts):
            found[name] = index
    return {f"{name}_token_id": index for name, index in found.items()}


def _add_bos_and_eos(
    tokenizer: JsonConfig, config: JsonConfig, texts: list[str], default_bos: bool
) -> dict[str, Any]:
    """The tokens that go around every text, and between a pair. Qwen3-Embedding's is not its usual EOS."""
    keys: dict[str, Any] = {
        "add_bos_token": config.get("add_bos_token", bool, default_bos),
        "add_eos_token": config.get("add_eos_token", bool, False),
    }
    processor = tokenizer.section("post_processor")
    for step in (processor, *processor.sections("processors")):
        single, pair = _templates(step)
        if len(single) < 2:
            continue
        roles = {"bos": single[0], "eos": single[-1]}
        keys |= {f"add_{role}_token": marker is not None for role, marker in roles.items()}
        if roles["eos"] is not None and pair.count(None) == 2:
            between = pair[pair.index(None) + 1 :]
            keys["add_sep_token"] = between.index(None) == 2
            roles["seperator"] = between[between.index(None) - 1]
        keys |= {f"{role}_token_id": texts.index(marker) for role, marker in roles.items() if marker in texts}
    return keys


def _templates(step: JsonConfig) -> tuple[list[str | None], list[str | None]]:
    """For one text and for a pair: the special tokens, with None in the place of each text."""
    match step.values:
        case {"type": "RobertaProcessing", "cls": [str(start), _], "sep": [str(end), _]}:
            return [start, None, end], [start, None, end, end, None, end]
        case {"type": "BertProcessing", "cls": [str(start), _], "sep": [str(end), _]}:
            return [start, None, end], [start, None, end, None, end]

    def markers(name: str) -> list[str | None]:
        return [
            item.section("SpecialToken").get("id", str, "") if "SpecialToken" in item.values else None
            for item in step.sections(name)
        ]

    return markers("single"), markers("pair")


def chat_templates(checkpoint: Checkpoint, config: JsonConfig) -> dict[str, Any]:
    separate = checkpoint.settings("chat_template.json")
    source = separate if separate.values else config
    if isinstance(source.values.get("chat_template"), list):
        templates = {
            item.get("name", str): item.get("template", str) for item in source.sections("chat_template")
        }
    else:
        templates = {"default": source.get("chat_template", str, None)}
    if path := checkpoint.find("chat_template.jinja"):
        templates["default"] = read_text(path)
    for path in sorted(checkpoint.folder.glob("additional_chat_templates/*.jinja")):
        checkpoint.paths.append(path)
        templates[path.stem] = read_text(path)

    default = templates.pop("default", None)
    others = {re.sub("[^A-Za-z0-9]", "_", name): template for name, template in templates.items()}
    keys: dict[str, Any] = {f"tokenizer.chat_template.{name}": template for name, template in others.items()}
    if others:
        keys["tokenizer.chat_templates"] = list(others)
    if default is not None:
        keys["tokenizer.chat_template"] = default
    return keys
