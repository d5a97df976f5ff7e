"""How fast each pair of dimensions turns, and the three ways of slowing them for a longer context.

Pair i turns by base^(-i / pairs) radians per token: the first pairs tell neighbours apart, and the last
ones barely move over a whole document. Counterpart: `ggml_rope_ext`.
"""

import math

import numpy as np

from refllm.backends import Rope
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.settings import Settings
from refllm.quant import dequantize

FREQUENCY_TENSORS = {"rope_freqs.weight"}


def read_rope(settings: Settings, head_dim: int, neox: bool = False) -> Rope:
    n_rot = settings.count("rope.dimension_count", head_dim, at_most=head_dim)
    base = settings.number("rope.freq_base", 10000.0)
    if n_rot % 2 or base <= 1:
        raise ModelFileError(f"RoPE needs an even dimension count and a base above 1, not {n_rot} and {base}")
    pairs = n_rot // 2
    frequencies = base ** (-np.arange(pairs) / pairs)
    magnitude = settings.number("rope.scaling.attn_factor", 1.0)

    if (tensor := settings.file.tensors.get("rope_freqs.weight")) is not None:  # Llama 3: a divisor per pair
        if tensor.shape != (pairs,) or not (dequantize(tensor) > 0).all():
            raise ModelFileError(f"rope_freqs.weight must hold {pairs} positive numbers")
        frequencies /= dequantize(tensor)

    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0.0)) or 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        trained = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
        kept = _yarn_ramp(pairs, base, trained)
        frequencies *= kept + (1 - kept) / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))  # sharpens a softmax that now has more keys
    elif kind != "none":
        raise UnsupportedError(f"RoPE scaling {kind!r} is not supported; refllm has none, linear and yarn")
    return Rope(frequencies, neox, magnitude)


def _yarn_ramp(pairs: int, base: float, trained_context: int) -> np.ndarray:
    """1 for pairs that turned 32 times or more in training, 0 for those that turned less than once."""

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained_context / (2 * math.pi * times)) / math.log(base)

    low = max(0, math.floor(pair_that_turns(32)))
    high = min(2 * pairs - 1, math.ceil(pair_that_turns(1)))
    return 1 - np.clip((np.arange(pairs) - low) / max(0.001, high - low), 0, 1)
