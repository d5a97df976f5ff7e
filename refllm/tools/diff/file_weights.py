"""Compare a file's weights with its source's, allowing for each format's own error.

That error is measured, by quantizing a sample of the source's rows to the file's format. A tensor fails if
its RMS error is much larger, if it is the source's times a factor, or if a block exceeds its format's bound.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from refllm.errors import RefllmError
from refllm.files import ModelFile
from refllm.quant import Format, PackedTensor, dequantize, quantize
from refllm.tools.diff.file_report import FileCheck
from refllm.tools.diff.layouts import to_halves, to_pairs
from refllm.tools.diff.tolerances import weight_deviation

RMS_LIMIT = 1.6  # times our encoder's error; one that follows an imatrix gives up RMS error on purpose
BLOCK_LIMIT = 2  # times `Format.error_bound`
FLOAT32_ERROR = 1e-6  # converters compute a few tensors, such as a norm's weight + 1
CHUNK = 2**17  # weights decoded at a time, which then stay in the processor's cache
SAMPLE = 2**15  # weights that are quantized again
TENSORS_EXPLAINED = 8
MAX_EXPLAINED_WEIGHTS = 2**26  # in a tensor that is decoded whole to look for a cause


@dataclass(frozen=True)
class _Limits:
    expected: float  # the relative RMS error that the two formats explain
    block_size: int
    block_error: float  # a block's RMS error over its largest magnitude
    underflow: float

    @property
    def rms(self) -> float:
        return RMS_LIMIT * self.expected + FLOAT32_ERROR


def check_weights(file: ModelFile, truth: ModelFile) -> tuple[list[FileCheck], list[str]]:
    """The checks, with the worst tensor first if all pass, and what they could have missed."""
    checks: list[FileCheck] = []
    limits: dict[str, _Limits] = {}
    shares: dict[str, float] = {}  # of the limit on the RMS error
    for name in truth.tensors | file.tensors:
        tensor, right = (_tensor(each, name) for each in (file, truth))
        if tensor is None or right is None:
            checks.append(
                FileCheck("weights", name, False, "is missing" if right else "is not in the source")
            )
            continue
        if tensor.shape != right.shape:
            cause = "the source's shape, transposed" if tensor.shape == right.shape[::-1] else None
            checks.append(
                FileCheck("weights", name, False, f"has shape {tensor.shape}, not {right.shape}", cause)
            )
            continue
        limits[name] = _limits(tensor, right)
        error, problem = _compare(zip(_chunks(tensor), _chunks(right), strict=True), limits[name])
        shares[name] = error / limits[name].rms
        detail = f"is off by {error:.3%}, where {tensor.format.name} explains {limits[name].expected:.3%}"
        cause = None
        if problem is not None and sum(not check.passed for check in checks) < TENSORS_EXPLAINED:
            cause = _find_cause(name, tensor, right, truth, limits[name])
        checks.append(FileCheck("weights", name, problem is None, detail + (problem or ""), cause))
        for each in (tensor, right):
            each.release(0, len(each.data))
    if all(check.passed for check in checks):
        checks.sort(key=lambda check: -shares[check.name])
    if not limits:
        return checks, []
    loosest = max(limits, key=lambda name: limits[name].rms)
    return checks, [f"a change of {limits[loosest].rms:.2%} in a tensor's weights ({loosest})"]


def _tensor(file: ModelFile, name: str) -> PackedTensor | None:
    """A file with tied embeddings has its output matrix under the other name."""
    tied = name == "output.weight" and name not in file.tensors
    return file.tensors.get("token_embd.weight" if tied else name)


def _chunks(tensor: PackedTensor) -> Iterator[np.ndarray]:
    step = max(1, CHUNK // max(tensor.shape[-1], 1))
    for start in range(0, len(tensor.blocks) if tensor.data.size else 0, step):
        yield dequantize(tensor.take_rows(slice(start, start + step)))


def _limits(tensor: PackedTensor, right: PackedTensor) -> _Limits:
    formats = tensor.format, right.format
    n_rows = len(right.blocks)
    rows = np.linspace(0, n_rows - 1, min(n_rows, max(8, SAMPLE // max(right.shape[-1], 1)))).astype(int)
    sample = np.nan_to_num(dequantize(right.take_rows(rows))) if right.data.size else np.zeros((0, 0))
    if right.format.block_size > 1:  # quantizing these blocks again might lose nothing, unlike the original's
        sample = np.random.default_rng(0).permuted(sample, axis=1)
    return _Limits(
        math.hypot(*(_format_error(format, sample) for format in formats)),
        max(32, *(format.block_size for format in formats)),
        BLOCK_LIMIT * sum(format.error_bound for format in formats) + FLOAT32_ERROR,
        BLOCK_LIMIT * max(format.underflow for format in formats),
    )


def _format_error(format: Format, sample: np.ndarray) -> float:
    """The relative RMS error of such weights in this format."""
    usual = weight_deviation(format) * (3 if format.block_size > 1 else 1.5)  # an absmax is about 3 RMS
    if format.encode is None or not sample.any():
        return usual
    try:
        error = float(np.linalg.norm(dequantize(quantize(sample, format)) - sample) / np.linalg.norm(sample))
    except RefllmError:  # the weights overflow the format
        return usual
    return error if format.block_size > 1 else max(error, usual)  # the sample may be in this very format


def _compare(pairs: Iterator[tuple[np.ndarray, np.ndarray]], limits: _Limits) -> tuple[float, str | None]:
    """The relative RMS error of chunks of rows, and None if they pass or else what more there is to say."""
    squared_error = squared_weight = product = 0.0
    n_rows = n_weights = n_bad = 0
    first_bad = ""
    for found, right in pairs:
        size = math.gcd(limits.block_size, right.shape[1])
        blocks = right.reshape(-1, size)
        errors = (found - right).reshape(-1, size)
        error_squares = np.einsum("bi,bi->b", errors, errors)
        weight_squares = np.einsum("bi,bi->b", blocks, blocks)
        squared_error += float(error_squares.sum(dtype=np.float64))
        squared_weight += float(weight_squares.sum(dtype=np.float64))
        product += float(np.einsum("bi,bi->b", errors, blocks).sum(dtype=np.float64))
        # A block's largest magnitude is slow to find and at least its RMS, which already clears most.
        doubtful = np.flatnonzero(~(error_squares <= limits.block_error**2 * weight_squares))
        allowed = limits.block_error * np.abs(blocks[doubtful]).max(axis=1) + limits.underflow
        bad = doubtful[~(np.sqrt(error_squares[doubtful] / size) <= allowed)]
        if len(bad) and not n_bad:
            row, column = divmod(int(bad[0]) * size, right.shape[1])
            first_bad = f"the first at row {n_rows + row}, column {column}"
        n_bad += len(bad)
        n_rows += len(right)
        n_weights += right.size
    if not math.isfinite(squared_error):
        return math.inf, f"; it holds NaN or infinity, {first_bad}"
    error = math.sqrt(squared_error / (squared_weight or 1e-300))
    if n_bad:
        return error, f"; blocks beyond the format's bound: {n_bad}, {first_bad}"
    if error > limits.rms:
        return error, ""
    # Rounding has little bias: least squares shrinks weights by e², and clipping a little more.
    bias = product / (squared_weight or 1e-300)
    expected = limits.expected
    if abs(bias) > 2 * expected**2 + expected * (0.2 + 6 / math.sqrt(max(n_weights, 1))) + FLOAT32_ERROR:
        return error, f"; its weights are {1 + bias:.4g} times the source's"
    return error, None


def _find_cause(
    name: str, tensor: PackedTensor, right: PackedTensor, truth: ModelFile, limits: _Limits
) -> str | None:
    """A mistake that turns the source's weights into the file's."""

    def fits(found: np.ndarray, candidate: np.ndarray) -> bool:
        return _compare(iter([(found, candidate.reshape(found.shape))]), limits)[1] is None

    def head(each: PackedTensor) -> np.ndarray:
        return dequantize(each.take_rows(slice(0, 2)))

    for other_name, other in truth.tensors.items():
        if other is not right and other.shape == right.shape and fits(head(tensor), head(other)):
            whole = zip(_chunks(tensor), _chunks(other), strict=True)
            if _compare(whole, _limits(tensor, other))[1] is None:
                return f"the source's {other_name}"
    if math.prod(right.shape) > MAX_EXPLAINED_WEIGHTS:
        return None
    found = dequantize(tensor).reshape(-1, tensor.shape[-1])
    weights = dequantize(right)
    mistakes = _mistakes(name, found, weights, truth)
    return next((f"the source's {text}" for text, make in mistakes if fits(found, make())), None)


def _mistakes(
    name: str, found: np.ndarray, weights: np.ndarray, truth: ModelFile
) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    if weights.ndim > 1:
        yield "weights, transposed", lambda: weights.swapaxes(-1, -2)
        yield (
            "weights, read as if transposed",
            lambda: weights.reshape(-1, *weights.shape[:-3:-1]).swapaxes(1, 2),
        )
    prefix = f"{truth.metadata.get('general.architecture')}.attention."
    n_heads = truth.metadata.get(prefix + "head_count")
    n_heads = truth.metadata.get(prefix + "head_count_kv", n_heads) if ".attn_k." in name else n_heads
    if (".attn_q." in name or ".attn_k." in name) and isinstance(n_heads, int) and n_heads > 0:
        head_dim, rest = divmod(len(weights), n_heads)
        if not rest and head_dim % 2 == 0:
            yield "rows in Hugging Face's order, not permuted", lambda: to_halves(weights.T, head_dim).T
            yield "rows permuted once more", lambda: to_pairs(weights.T, head_dim).T
    if weights.ndim == 3:
        yield "experts in another order", lambda: _in_order_of(found.reshape(weights.shape), weights)
    if name.endswith("ssm_a"):
        yield "decay rates still as their logarithms (A_log)", lambda: np.log(-weights)
    yield "weights plus 1", lambda: weights + 1
    yield "weights minus 1", lambda: weights - 1
    if not found.any():
        yield "weights replaced by zeros", lambda: np.zeros_like(weights)
    yield "weights clamped to half precision's range", lambda: weights.clip(-65504, 65504)
    factor = float(np.vdot(found, weights.astype(np.float64)) / np.square(weights, dtype=np.float64).sum())
    yield f"weights times {factor:.3g}", lambda: weights * np.float32(factor)


def _in_order_of(found: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """The experts [E, out, in], matched one to one with those found by their first rows."""
    order = [np.square(experts[:, 0] - expert[0]).sum(axis=1).argmin() for expert in found]
    return experts[order] if len(set(order)) == len(order) else experts
