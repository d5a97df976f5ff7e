"""A Unigram `tokenizer.json`, such as XLM-R's, as GGUF's `t5` kind of vocabulary."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.errors import ModelFileError, UnsupportedError


def is_unigram(model: JsonConfig) -> bool:
    """Older files name no type, but only Unigram's vocabulary is a list."""
    return model.values.get("type") == "Unigram" or isinstance(model.values.get("vocab"), list)


def scored_pieces(model: JsonConfig) -> Iterator[tuple[str, float]]:
    model.expect("byte_fallback", False)
    for entry in model.get("vocab", list):
        match entry:
            case [str(text), float(score) | int(score)] if abs(score) < 1e30:
                yield text, score
            case _:
                raise ModelFileError(f"{model.source}: {entry!r:.60} is not a token with its score")


def unigram_keys(tokenizer: JsonConfig) -> dict[str, Any]:
    keys: dict[str, Any] = {"model": "t5", "pre": "default", "remove_extra_whitespaces": False}
    for step in (*_steps(tokenizer.section("normalizer")), *_steps(tokenizer.section("pre_tokenizer"))):
        match step.values:
            case {"type": "Precompiled"}:
                keys |= _character_map(step)
            case {"type": "WhitespaceSplit"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}}:
                keys["remove_extra_whitespaces"] = True
            case {"type": "Metaspace"}:
                step.expect("replacement", "▁")
            case {"type": "Strip"}:  # only ever beside one of the two steps that merge spaces
                pass
            case _:
                raise UnsupportedError(f"{step.source}: refllm cannot convert the step {step.values!r:.100}")
    return keys


def _steps(step: JsonConfig) -> list[JsonConfig]:
    if step.values.get("type") == "Sequence":
        return [*step.sections("normalizers"), *step.sections("pretokenizers")]
    return [step] if step.values else []


def _character_map(step: JsonConfig) -> dict[str, np.ndarray]:
    try:
        data = base64.b64decode(step.get("precompiled_charsmap", str, ""), validate=True)
    except ValueError as error:
        raise ModelFileError(f"{step.source}: precompiled_charsmap is not base64: {error}") from None
    return {"precompiled_charsmap": np.frombuffer(data, np.uint8)} if data else {}
