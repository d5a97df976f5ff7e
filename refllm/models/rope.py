"""RoPE's frequencies, and the kinds of RoPE scaling that extend a context: linear, YaRN and LongRoPE.

Pair i of a head's dimensions rotates by base^(-i / pairs) radians per token: the first pairs tell neighbours
apart, and the last ones barely move over a whole document. Counterpart: `ggml_rope_ext`.
"""

import math
from dataclasses import replace

import numpy as np

from refllm.backends import Rope
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.settings import Settings
from refllm.quant import dequantize

# Each holds a divisor per pair. Llama 3 has the first, and Phi-3 the other two.
FREQUENCY_TENSORS = {"rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"}
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "log_multiplier": 0.0}


def read_rope(
    settings: Settings,
    head_dim: int,
    neox: bool = False,
    *,
    base: float | None = None,
    scaled: bool = True,
    long: bool = False,
    tuned_yarn: bool = False,
) -> Rope:
    """With `tuned_yarn`, keys may replace YaRN's constants, as llama.cpp lets them in a few architectures."""
    n_rot = settings.count("rope.dimension_count", head_dim, at_most=head_dim)
    base = settings.number("rope.freq_base", 10000.0) if base is None else base
    pairs = n_rot // 2
    frequencies = unscaled_rope(n_rot, base, neox).frequencies / _divisors(settings, pairs, long)
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)

    kind = settings.get("rope.scaling.type", str, "linear") if scaled else "none"
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0.0)) or 1.0
    yarn = dict(_YARN)
    if tuned_yarn:
        yarn = {
            key: settings.number(f"rope.scaling.yarn_{key}", usual) or usual for key, usual in yarn.items()
        }
    if kind in ("linear", "longrope"):
        frequencies /= factor
    elif kind == "yarn":
        kept = _yarn_ramp(pairs, base, trained_context(settings), yarn["beta_fast"], yarn["beta_slow"])
        frequencies *= kept + (1 - kept) / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))  # YaRN's attention temperature (mscale)
        magnitude /= 1 + 0.1 * yarn["log_multiplier"] * math.log(max(factor, 1))
    elif kind != "none":
        raise UnsupportedError(f"RoPE scaling {kind!r} is not supported; use none, linear, yarn or longrope")
    return Rope(frequencies, neox, magnitude)


def unscaled_rope(n_rot: int, base: float, neox: bool) -> Rope:
    if n_rot % 2 or base <= 1:
        raise ModelFileError(f"RoPE needs an even dimension count and a base above 1, not {n_rot} and {base}")
    pairs = n_rot // 2
    return Rope(base ** (-np.arange(pairs) / pairs), neox)


def nope(rope: Rope) -> Rope:
    """No positional encoding (NoPE): a RoPE in which nothing rotates."""
    return Rope(np.zeros_like(rope.frequencies), rope.neox)


def trained_context(settings: Settings) -> int:
    """The context length before RoPE scaling."""
    return settings.count("rope.scaling.original_context_length", settings.count("context_length"))


def with_sections(rope: Rope, settings: Settings, interleaved: bool = True) -> Rope:
    """M-RoPE: pairs follow time, row and column, in turn or in three runs. For text the three are equal."""
    sections = settings.get("rope.dimension_sections", np.ndarray)
    if sections.shape != (4,) or sections.dtype.kind not in "iu" or sections.min() < 0 or not sections.any():
        raise ModelFileError(f"rope.dimension_sections must hold four counts, not {sections}")
    if (order := settings.get("rope.section_order", str, "tyxz")) != "tyxz":
        raise UnsupportedError(f"rope.section_order {order!r} is not supported")
    pair = np.arange(len(rope.frequencies)) % sum(sections.tolist())
    if interleaved:
        axes = np.where(pair // 3 < sections[pair % 3], pair % 3, 3)
    else:
        axes = np.searchsorted(np.cumsum(sections), pair, side="right")
    # The pairs that are left follow a fourth axis, on which every token is at 0.
    return replace(
        rope, frequencies=np.where(axes < 3, rope.frequencies, 0), axes=np.where(axes < 3, axes, pair % 3)
    )


def _divisors(settings: Settings, pairs: int, long: bool) -> np.ndarray:
    for name in ("rope_freqs.weight", f"rope_factors_{'long' if long else 'short'}.weight"):
        if (tensor := settings.file.tensors.get(name)) is not None:
            if tensor.shape != (pairs,) or not (dequantize(tensor) > 0).all():
                raise ModelFileError(f"{name} must hold {pairs} positive numbers")
            return dequantize(tensor)
    return np.ones(pairs)


def _yarn_ramp(pairs: int, base: float, trained_context: int, fast: float, slow: float) -> np.ndarray:
    """How much of a frequency YaRN keeps: all from `fast` rotations in training, none below `slow`."""

    def pair_with(rotations: float) -> float:
        return pairs * math.log(trained_context / (2 * math.pi * rotations)) / math.log(base)

    low = max(0, math.floor(pair_with(fast)))
    high = min(2 * pairs - 1, math.ceil(pair_with(slow)))
    return 1 - np.clip((np.arange(pairs) - low) / max(0.001, high - low), 0, 1)
