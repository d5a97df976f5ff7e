"""RoPE settings, from a Hugging Face config to GGUF's keys and tensors."""

import math
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.errors import ModelFileError, UnsupportedError


def rope_settings(config: JsonConfig) -> JsonConfig:
    return config.section("rope_parameters" if config.get("rope_parameters", dict, None) else "rope_scaling")


def convert_rope(
    config: JsonConfig,
    head_dim: int,
    rope: JsonConfig | None = None,
    *,
    partial: bool = False,
    long: bool = False,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The `rope.*` keys, and the tensors of divisors if the scaling needs any.

    `partial` and `long` say whether the architecture may rotate only part of a head, and may use LongRoPE.
    """
    rope = rope or rope_settings(config)
    key = "partial_rotary_factor"
    for settings in () if partial else (config, rope):
        settings.expect(key, 1)
    share = rope.positive(key, float, config.positive(key, float, 1.0))
    if share > 1 or (n_rot := int(head_dim * share)) % 2 or not n_rot:
        raise ModelFileError(f"{config.source}: {key} = {share} leaves no whole number of pairs")
    base = rope.positive("rope_theta", float, config.positive("rope_theta", float, 10000.0))
    keys: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": n_rot}
    match kind := rope.get("rope_type", str, rope.get("type", str, "default")).lower():
        case "longrope" | "su" | "yarn" if long:  # early Phi-3 configs gave it the other two names
            more_keys, divisors = _long_rope(rope, config, n_rot // 2)
            return keys | more_keys, divisors
        case "default" | "dynamic":  # dynamic scaling starts only beyond the model's context
            return keys, {}
        case "linear":
            factor = rope.positive("factor", float)
            return keys | {"rope.scaling.type": kind, "rope.scaling.factor": factor}, {}
        case "yarn":
            return keys | _yarn(rope, config.positive("max_position_embeddings", int, 2048)), {}
        case "llama3":
            return keys, {"rope_freqs.weight": _llama3_divisors(rope, base, n_rot)}
    raise UnsupportedError(
        f"{rope.source}: cannot convert RoPE scaling {kind!r}, only linear, yarn and llama3"
    )


def ropes_by_layer_type(
    config: JsonConfig, head_dim: int
) -> tuple[tuple[dict[str, Any], dict[str, np.ndarray]], float]:
    """What `convert_rope` gives for the layers with full attention, and the sliding layers' unscaled base."""
    ropes = config.section("rope_parameters")
    full, sliding = ropes.section("full_attention"), ropes.section("sliding_attention")
    sliding.expect("rope_type", "default")
    converted = convert_rope(config, head_dim, full if full.values else None)
    return converted, sliding.positive("rope_theta", float, converted[0]["rope.freq_base"])


def interleave_pairs(weight: np.ndarray, head_dim: int) -> np.ndarray:
    """Hugging Face rotates row i of a head with row i + Dh/2; GGUF's llama wants each pair side by side."""
    halves = weight.reshape(len(weight) // head_dim, 2, head_dim // 2, -1)  # [heads, half, pair, inputs]
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _yarn(rope: JsonConfig, context: int) -> dict[str, Any]:
    for key, usual in {"beta_fast": 32, "beta_slow": 1, "truncate": True, "extrapolation_factor": 1}.items():
        rope.expect(key, usual)  # llama.cpp would run any other value as the usual one
    factor = rope.positive("factor", float)
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": rope.positive(
            "original_max_position_embeddings", int, context
        ),
    }

    def magnitude(strength: float) -> float:
        return 1 + 0.1 * abs(strength) * math.log(max(factor, 1))

    # Engines always scale cos and sin by magnitude(1), so the file holds only the remaining factor.
    strengths = rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)
    implied = magnitude(strengths[0]) / magnitude(strengths[1]) if all(strengths) else magnitude(1)
    wanted = rope.positive("attention_factor", float, implied)
    if wanted != magnitude(1):
        keys["rope.scaling.attn_factor"] = wanted / magnitude(1)
    return keys


def _long_rope(
    rope: JsonConfig, config: JsonConfig, pairs: int
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """LongRoPE: a frequency divisor per pair, one set for the trained context and one for longer ones."""
    divisors = {}
    for length in ("short", "long"):
        values = rope.get(f"{length}_factor", list)
        if len(values) != pairs or not all(type(v) in (int, float) and 0 < v < 1e30 for v in values):
            raise ModelFileError(f"{rope.source}: {length}_factor should be {pairs} positive numbers")
        divisors[f"rope_factors_{length}.weight"] = np.array(values, np.float32)
    trained = max(2, config.positive("original_max_position_embeddings", int))
    factor = rope.positive("factor", float, config.positive("max_position_embeddings", int) / trained)
    magnitude = rope.positive("attention_factor", float, math.sqrt(1 + math.log(max(factor, 1), trained)))
    return {"rope.scaling.original_context_length": trained, "rope.scaling.attn_factor": magnitude}, divisors


def _llama3_divisors(rope: JsonConfig, base: float, head_dim: int) -> np.ndarray:
    """Llama 3 scaling: high frequencies are kept, low ones are divided by `factor`, with a ramp between."""
    factor = rope.positive("factor", float, 8.0)
    few = rope.positive("low_freq_factor", float, 1.0)
    many = rope.positive("high_freq_factor", float, 4.0)
    if many <= few:
        raise ModelFileError(f"{rope.source}: high_freq_factor must be above low_freq_factor")
    frequencies = base ** -(np.arange(0, head_dim, 2) / head_dim)
    rotations = rope.positive("original_max_position_embeddings", int, 8192) * frequencies / (2 * np.pi)
    kept = np.clip((rotations - few) / (many - few), 0, 1)
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32)
