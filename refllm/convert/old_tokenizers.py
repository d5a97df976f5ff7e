"""Tokenizers from before `tokenizer.json`: `vocab.json` with `merges.txt` (BPE), and `vocab.txt` (WordPiece).

Those files hold only the tokens. The pre-tokenizer is in the code of the class that the config names.
"""

from typing import Any

from refllm.convert.checkpoint import Checkpoint, JsonConfig
from refllm.errors import UnsupportedError
from refllm.files import read_text

_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_CLASS_OF_MODEL = {"gpt2": "GPT2", "qwen2": "Qwen2", "qwen3": "Qwen2", "qwen3_moe": "Qwen2", "bert": "Bert"}
_DEFAULT_SPECIALS = ("<|endoftext|>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def read_tokenizer(checkpoint: Checkpoint, config: JsonConfig) -> JsonConfig:
    """`tokenizer.json`, or what it would hold. Empty if there is only a SentencePiece model, or nothing."""
    tokenizer = checkpoint.settings("tokenizer.json")
    if tokenizer.values or checkpoint.find("tokenizer.model"):
        return tokenizer
    default = _CLASS_OF_MODEL.get(checkpoint.config.get("model_type", str, ""), "an unnamed class")
    kind = config.get("tokenizer_class", str, default).removesuffix("Fast").removesuffix("Tokenizer")
    if path := checkpoint.find("vocab.txt"):
        texts = read_text(path).removesuffix("\n").split("\n")
        vocab = {text: index for index, text in enumerate(texts)}
        values = _wordpiece(vocab, config) if kind in ("Bert", "DistilBert") else None
    elif checkpoint.find("vocab.json") and (path := checkpoint.find("merges.txt")):
        vocab = checkpoint.settings("vocab.json").values
        merges = [line for line in read_text(path).split("\n") if line and not line.startswith("#version")]
        values = _bpe(vocab, merges, kind, config) if kind in ("GPT2", "Qwen2") else None
    else:
        return tokenizer
    if values is None:
        raise UnsupportedError(
            f"{path} is for the tokenizer {kind}, whose rules refllm does not know; load it in transformers "
            "and save it again, which writes tokenizer.json"
        )
    named = checkpoint.settings("special_tokens_map.json").values | config.values
    tokens = [token for key, token in named.items() if key.endswith("_token")]
    specials = [*_DEFAULT_SPECIALS, *(t.get("content") if isinstance(t, dict) else t for t in tokens)]
    added = [
        {"id": vocab[t], "content": t, "special": True} for t in specials if type(t) is str and t in vocab
    ]
    return JsonConfig(str(path), values | {"added_tokens": added})


def _bpe(vocab: dict[str, int], merges: list[str], kind: str, config: JsonConfig) -> dict[str, Any]:
    config.expect("add_prefix_space", False)
    values: dict[str, Any] = {"model": {"type": "BPE", "vocab": vocab, "merges": merges}}
    if kind == "GPT2":
        return values | {"pre_tokenizer": {"type": "ByteLevel"}}
    split = {"type": "Split", "pattern": {"Regex": _QWEN2_PATTERN}, "behavior": "Isolated"}
    return values | {"pre_tokenizer": split, "normalizer": {"type": "NFC"}}


def _wordpiece(vocab: dict[str, int], config: JsonConfig) -> dict[str, Any]:
    config.expect("do_basic_tokenize", True)
    normalizer = {
        "type": "BertNormalizer",
        "lowercase": config.get("do_lower_case", bool, True),
        "strip_accents": config.get("strip_accents", bool, None),
        "handle_chinese_chars": config.get("tokenize_chinese_chars", bool, True),
    }
    return {
        "model": {"type": "WordPiece", "vocab": vocab},
        "normalizer": normalizer,
        "post_processor": {"single": [{"SpecialToken": {}}, {"Sequence": {}}, {"SpecialToken": {}}]},
    }
