"""How far a sound engine's op may be from the float result.

An error is relative to `error_scale`, which says for each value how large the numbers were that went into
it. Rounding errors grow with that, and not with the value itself, which may be the small difference of large
terms. So one tolerance serves tiny random models, and real ones with activations a thousand times the rest.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from refllm.backends import Batch, LayerCache
from refllm.backends.ops import WEIGHTS_AT_A_TIME, head_routing
from refllm.engine.attention_maps import each_head, head_weights
from refllm.engine.hooks import Intermediate
from refllm.errors import InvalidInputError
from refllm.files.safetensors import FLOAT_TYPES
from refllm.quant import FORMATS, Format, PackedTensor, dequantize
from refllm.tools.diff.trace import Trace

INT8_DEVIATION = 1 / (127 * math.sqrt(12))  # of a rounded value, over the largest in its group
REPEATS = 0.1  # the share of equal values above which their rounding errors are not taken as independent

# "op:type" goes before "op". The type is the weight's format, the cache's type or the activation's kind.
TOLERANCES = {
    **dict.fromkeys(["embed", "look_up", "add", "scale"], 1e-6),
    **dict.fromkeys(["rms_norm", "layer_norm", "rope", "mix", "causal_conv", "glu", "activate"], 2e-5),
    **dict.fromkeys(["glu:gelu", "activate:gelu", "activate:gelu_erf"], 4e-3),  # llama.cpp's float16 table
    "matmul": 0.02,  # rounding activations to int8 gives a deviation of 1 / (127 * sqrt(12)) = 0.0023
    "matmul:F32": 5e-5,
    "matmul:F16": 3e-3,
    "matmul:BF16": 0.02,
    "attend:f32": 3e-3,  # flash attention rounds to float16 even then
    "attend:f16": 3e-3,
    "attend:q8_0": 0.03,
    "attend:q4_0": 0.4,
    "route": 1e-4,
    "delta_rule": 1e-3,
    "selective_scan": 1e-3,
    "affine": 2e-5,
    "kl": 1e-3,  # for logits that nothing before them explains; the median over tokens
    "kl:quantized": 0.05,
}
DEVIATIONS = 9  # a tolerance is about this many standard deviations of a sound engine's error
_SAME_AS = {
    "matmul_experts": "matmul",
    "matmul_heads": "matmul",
    "swiglu": "glu",
    "route_by": "route",
    "multiply": "scale",
    "scale_experts": "scale",
}


class Tolerances:
    def __init__(self, changes: Mapping[str, float] | None = None, scale: float = 1.0) -> None:
        known = {key.lower() for key in (*TOLERANCES, "attend", *(f"matmul:{name}" for name in FORMATS))}
        self._changes = {key.lower(): value for key, value in (changes or {}).items()}
        self._scale = scale
        for key, value in (*self._changes.items(), ("the scale", scale)):
            if key not in known | {"the scale"}:
                raise InvalidInputError(f"there is no tolerance {key!r}; choose from {', '.join(TOLERANCES)}")
            if not 0 < value < math.inf:
                raise InvalidInputError(f"a tolerance must be a number above 0, but {key} is {value}")

    def is_given(self, op: str) -> bool:
        return any(key.partition(":")[0] == op for key in self._changes)

    def of(self, op: str, kind: str = "") -> float:
        op = _SAME_AS.get(op, op)
        given = (self._changes.get(key) for key in (f"{op}:{kind}".lower(), op))
        default = TOLERANCES.get(f"{op}:{kind}", TOLERANCES.get(op, TOLERANCES["activate"]))
        return self._scale * next((value for value in given if value), default)


def kind_of(tensor: Intermediate, cache_type: str) -> str:
    """What the tolerance depends on, besides the op."""
    if tensor.op == "attend":
        return cache_type
    for argument in tensor._arguments:
        if isinstance(argument, PackedTensor | str):
            return argument if isinstance(argument, str) else argument.format.name
    return ""


def allowed_error(tensor: Intermediate, trace: Trace, tolerances: Tolerances) -> np.ndarray:
    """How far each of the op's values may be from the reference's. It broadcasts to their shape."""
    allowed = op_error(tensor, trace, tolerances)
    return np.hypot(allowed, DEVIATIONS * weight_error(tensor)) if trace.weights == "original" else allowed


def op_error(tensor: Intermediate, trace: Trace, tolerances: Tolerances) -> np.ndarray:
    """The part of `allowed_error` that is for the engine's arithmetic."""
    return tolerances.of(tensor.op, kind_of(tensor, trace.cache_type)) * error_scale(tensor)


def weight_deviation(format: Format) -> float:
    """The usual error of a weight in this format, as a fraction of its block's largest magnitude."""
    if format.encode is None:
        return 2**-format.bits_per_weight / 2
    # With few levels, the bound also covers a clipped weight, and so is further above the usual error.
    return format.error_bound / (2 if format.bits_per_weight >= 8 else 2.5)


def row_size(values: np.ndarray) -> np.ndarray:
    """Each value's magnitude, but no less than is usual for its token."""
    squares = np.square(values, dtype=np.float64)
    return np.sqrt(squares + squares.mean(axis=tuple(range(1, values.ndim)), keepdims=True))


def error_scale(tensor: Intermediate) -> np.ndarray:
    """For an intermediate of the `reference` backend. It has the shape of the values."""
    values = tensor.values
    arguments = tensor._arguments
    if tensor.op == "matmul":
        return np.hypot(_product_terms(*arguments[:2]), values / 4)
    if tensor.op in ("matmul_experts", "matmul_heads"):
        return np.hypot(_for_each_expert(_product_terms, *arguments[:3]), values / 4)
    if tensor.op == "attend":
        return _attention_terms(values, *arguments[:4])
    if tensor.op == "rope":  # most engines find the angle in float32, so its error grows with the position
        return np.abs(values).max(axis=-1, keepdims=True) * (1 + tensor.positions[:, None, None] / 20)
    if tensor.op == "activate":  # an error in the input or a table counts even if the result is near zero
        return np.hypot(row_size(values), arguments[0] / 10)
    if tensor.op == "glu":
        return np.hypot(row_size(values), arguments[0] * arguments[1] / 10)
    return row_size(values)


def _product_terms(x: np.ndarray, weight: PackedTensor) -> np.ndarray:
    """The root of the summed squares of a product's terms, with x at the peak of its int8 group."""
    n_in = weight.shape[1]
    format = weight.format
    group = 1 if format.name in FLOAT_TYPES else 256 if format.block_size == 256 else 32
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, n_in, group), axis=1).repeat(group, axis=1)[:, :n_in]
    unit = np.maximum(peaks.max(axis=1, keepdims=True), np.float32(1e-30))  # keeps the squares in range
    squares = np.square(peaks / unit)
    terms = unit * np.sqrt(np.hstack([squares @ np.square(rows).T for rows in _decoded_rows(weight)]))
    repeats = np.mean(np.diff(np.sort(x)) == 0, axis=1)
    return terms * _coherence(x, peaks, weight, terms) if group > 1 and repeats.max() > REPEATS else terms


def _coherence(x: np.ndarray, peaks: np.ndarray, weight: PackedTensor, terms: np.ndarray) -> np.ndarray:
    """How many times further rounding x to int8 moves each token than independent errors would. -> [T, 1]

    Equal inputs, as in a quantized embedding with no norm after it, get equal errors, and those add up.
    """
    steps = np.maximum(peaks / 127, np.float32(1e-30))
    rounding = np.round(x / steps) * steps - x
    moved = np.hstack([rounding @ rows.T for rows in _decoded_rows(weight)])
    ratios = np.linalg.norm(moved, axis=1) / np.linalg.norm(INT8_DEVIATION * terms, axis=1)
    return np.fmax(1, ratios)[:, None]


def weight_error(tensor: Intermediate) -> np.ndarray:
    """The standard deviation that quantizing the op's weight leaves in its result."""
    if tensor.op == "matmul":
        return _product_weight_error(*tensor._arguments[:2])
    if tensor.op in ("matmul_experts", "matmul_heads"):
        return _for_each_expert(_product_weight_error, *tensor._arguments[:3])
    if tensor.op in ("embed", "look_up"):
        return _block_deviations(tensor.values, tensor._arguments[0].format).repeat(
            tensor._arguments[0].format.block_size, axis=1
        )
    return np.zeros(1)


def _block_deviations(weights: np.ndarray, format: Format) -> np.ndarray:
    """[rows, in] -> [rows, blocks]"""
    largest = np.abs(weights).reshape(len(weights), -1, format.block_size).max(axis=2)
    return np.float32(weight_deviation(format)) * (largest + np.float32(format.underflow))


def _product_weight_error(x: np.ndarray, weight: PackedTensor) -> np.ndarray:
    unit = np.maximum(np.abs(x).max(axis=1, keepdims=True), np.float32(1e-30))  # keeps the squares in range
    squares = np.square(x / unit).reshape(len(x), -1, weight.format.block_size).sum(axis=2)
    parts = (np.square(_block_deviations(rows, weight.format)) for rows in _decoded_rows(weight))
    return unit * np.sqrt(np.hstack([squares @ part.T for part in parts]))


def _decoded_rows(weight: PackedTensor) -> Iterator[np.ndarray]:
    n_out, n_in = weight.shape
    step = max(1, WEIGHTS_AT_A_TIME // n_in)
    return (dequantize(weight.take_rows(slice(row, row + step))) for row in range(0, n_out, step))


def _for_each_expert(
    product: Callable[[np.ndarray, PackedTensor], np.ndarray],
    x: np.ndarray,
    weights: PackedTensor,
    routing: np.ndarray | None = None,
) -> np.ndarray:
    """Without a routing, each head of x has its own matrix."""
    experts = (head_routing(*x.shape[:2]) if routing is None else routing)[:, 0].astype(int)
    (_, n_out, n_in) = weights.shape
    x = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*experts.shape, n_in))
    terms = np.empty((*experts.shape, n_out))
    for expert in np.unique(experts):
        matrix = weights.take_rows(slice(expert * n_out, (expert + 1) * n_out))
        terms[experts == expert] = product(x[experts == expert], matrix)
    return terms


def _attention_terms(
    heads: np.ndarray, q: np.ndarray, cache: LayerCache, batch: Batch, scale: float
) -> np.ndarray:
    """Rounding enters through the values, through the scores, and through a long sum kept in float16."""
    terms = np.empty(heads.shape)
    ranges = cache.spec.key_ranges(batch)
    for rows, head, k, v in each_head(cache, batch, q.shape[1]):
        weights = head_weights(q[rows, head], k, ranges[rows], scale, -np.inf, cache.spec.score_cap)
        scores = scale**2 * np.square(q[rows, head]) @ np.square(row_size(k)).T  # [T, S]
        spread = (weights**2 * (1 + (1 - weights) * scores)) @ np.square(row_size(v))
        terms[rows, head] = np.sqrt(
            spread + np.square(row_size(heads[rows, head])) * np.diff(ranges[rows]) / 64
        )
    return terms
