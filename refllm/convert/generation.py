"""`generation_config.json`: the sampling settings that a model's authors suggest, and its end tokens."""

import logging
from typing import Any

import numpy as np

from refllm.convert.checkpoint import GENERATION_CONFIG, Checkpoint
from refllm.files import ModelFile
from refllm.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Each setting's `general.sampling.*` key. llama.cpp reads the integers as int32 and the rest as float32.
_INTEGERS = {"top_k": "top_k", "penalty_last_n": "penalty_last_n", "mirostat": "mirostat"}
_FLOATS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name
    for name in (
        "top_p",
        "min_p",
        "xtc_probability",
        "xtc_threshold",
        "penalty_repeat",
        "mirostat_tau",
        "mirostat_eta",
    )
}


def add_generation_config(checkpoint: Checkpoint, model: ModelFile) -> None:
    """`model` already has its vocabulary."""
    config = checkpoint.settings(GENERATION_CONFIG)
    for name, key in (_INTEGERS | _FLOATS).items():
        value: Any = config.values.get(name)
        if type(value) in (int, float) and abs(value) < 2**31:
            model.set(f"general.sampling.{key}", np.int32(value) if name in _INTEGERS else float(value))
        elif value is not None:
            log.warning("%s: leaving out %s = %.40r", config.source, name, value)
    if sequence := config.get("sequence", str, None):
        model.set("general.sampling.sequence", sequence)
    ends = config.values.get("eos_token_id")
    if ends is None and isinstance(stated := checkpoint.config.text_model().values.get("eos_token_id"), list):
        ends = stated
    if ends is not None:
        _add_end_tokens(model, ends if isinstance(ends, list) else [ends])


def _add_end_tokens(model: ModelFile, ends: list[Any]) -> None:
    """GGUF has no list of end tokens. Engines know most by their text, and two more fit in EOT and EOM."""
    vocabulary = Vocabulary(model, model.get("tokenizer.ggml.model", str))
    valid = dict.fromkeys(
        token for token in ends if type(token) is int and 0 <= token < len(vocabulary.texts)
    )
    unknown = [token for token in valid if token not in vocabulary.end_of_generation]
    roles = [role for role in ("eot", "eom") if f"tokenizer.ggml.{role}_token_id" not in model.metadata]
    roles.sort(key=lambda role: vocabulary.roles[role] is not None)
    for role, token in zip(roles, unknown, strict=False):
        model.set(f"tokenizer.ggml.{role}_token_id", token)
    if lost := [vocabulary.texts[token] for token in unknown[len(roles) :]]:
        log.warning("GGUF has no room for the end tokens %s; give them as stop strings", lost)
