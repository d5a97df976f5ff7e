"""Property tests that every format must pass, including one of your own. They need `hypothesis`.

Each property is a short function over weights that hypothesis chooses.
Counterpart: llama.cpp's tests/test-quantize-fns.cpp.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from refllm.errors import InvalidInputError, UnsupportedError
from refllm.quant.codec import dequantize, quantize
from refllm.quant.format import Format
from refllm.quant.registry import get_format
from refllm.quant.synthetic import random_tensor

__all__ = ["check_format"]

Draw = Callable[[st.SearchStrategy], Any]
MAX_DRIFT = 0.3  # of the first error, when a searching encoder is run on its own output


def check_format(format: str | Format, examples: int = 25) -> None:
    """Raise `AssertionError`, with an example, if the format breaks a property. Every run is the same."""
    described = get_format(format)
    for check in _DECODING + (_ENCODING if described.encode else (_refuses_to_encode,)):
        _run(check, described, examples)


def _run(check: Callable[[Format, Draw], None], format: Format, examples: int) -> None:
    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    @given(st.data())
    def run(data: st.DataObject) -> None:
        check(format, data.draw)

    run()


def _sizes_are_exact(format: Format, draw: Draw) -> None:
    rows = draw(st.integers(1, 5))
    blocks = draw(st.integers(1, 5))
    packed = random_tensor(format, (rows, blocks * format.block_size), _rng(draw))
    weights = format.decode(packed.blocks.reshape(-1))
    _require(weights.shape == (rows * blocks, format.block_size), format, f"decodes to shape {weights.shape}")
    _require(weights.dtype == np.float32, format, f"decodes to {weights.dtype}, not float32")
    _require(np.isfinite(weights).all(), format, "decodes valid blocks to NaN or infinity")
    alone = format.decode(packed.blocks[-1, -1:])
    _require(np.array_equal(alone[0], weights[-1]), format, "decodes a block differently among others")


def _error_is_bounded(format: Format, draw: Draw) -> None:
    any_block = arrays(np.float32, (1, format.block_size), elements=st.floats(-64, 64, width=32))
    _require_close(format, np.vstack([draw(any_block), _typical(format, draw, draw(st.integers(-30, 2)))]))


def _zeros_stay_zero(format: Format, draw: Draw) -> None:
    weights = _typical(format, draw, 0)
    weights[::2] = draw(st.sampled_from([0.0, -0.0]))
    for decoded in _round_trips(format, weights):
        _require(not decoded[::2].any(), format, "turns a block of zeros into something else")


def _constant_blocks_stay_constant(format: Format, draw: Draw) -> None:
    weights = np.full((1, format.block_size), draw(st.floats(-64, 64, width=32)), np.float32)
    for decoded in _require_close(format, weights):
        _require(np.ptp(decoded) == 0, format, "turns equal weights into different ones")


def _denormals_do_no_harm(format: Format, draw: Draw) -> None:
    _require_close(format, _typical(format, draw, draw(st.integers(-149, -120))))


def _requantizing_changes_little(format: Format, draw: Draw) -> None:
    weights = _typical(format, draw, draw(st.integers(-1, 2)), count=2**14)  # every scale is a normal F16
    once = dequantize(quantize(weights, format))
    drift = np.linalg.norm(dequantize(quantize(once, format)) - once)
    allowed = MAX_DRIFT * np.linalg.norm(once - weights) if format.searches else 0
    _require(drift <= allowed, format, f"drifts by {drift:.3g} on its own output; {allowed:.3g} is allowed")


def _any_importance_is_safe(format: Format, draw: Draw) -> None:
    weights = _typical(format, draw, 0)
    importance = draw(arrays(np.float32, format.block_size, elements=st.floats(0, 2.0**100, width=32)))
    error = np.abs(dequantize(quantize(weights, format, importance)) - weights)
    _require(error.max() <= 2 * np.abs(weights).max(), format, "has huge errors under an uneven importance")


def _bad_weights_are_refused_by_name(format: Format, draw: Draw) -> None:
    weights = _typical(format, draw, 0)
    weights.flat[draw(st.integers(0, weights.size - 1))] = draw(st.sampled_from([np.nan, np.inf, -np.inf]))
    _require("probe" in _refusal(format, weights), format, "accepts NaN or infinity")


def _huge_weights_are_stored_or_refused(format: Format, draw: Draw) -> None:
    weights = _typical(format, draw, draw(st.integers(4, 30) | st.integers(30, 123)))
    if "probe" not in _refusal(format, weights):
        _require_close(format, weights, weighted=False)


def _refuses_to_encode(format: Format, draw: Draw) -> None:
    _require(format.name in _refusal(format, _typical(format, draw, 0)), format, "is not refused by name")


_DECODING = (_sizes_are_exact,)
_ENCODING = (
    _error_is_bounded,
    _zeros_stay_zero,
    _constant_blocks_stay_constant,
    _denormals_do_no_harm,
    _requantizing_changes_little,
    _any_importance_is_safe,
    _bad_weights_are_refused_by_name,
    _huge_weights_are_stored_or_refused,
)


def _rng(draw: Draw) -> np.random.Generator:
    return np.random.default_rng(draw(st.integers(0, 2**32)))


def _typical(format: Format, draw: Draw, exponent: int, count: int = 1024) -> np.ndarray:
    """Blocks of weights like a real model's, about 2^exponent in size."""
    rng = _rng(draw)
    shape = (max(2, count // format.block_size), format.block_size)
    distribution = draw(st.sampled_from([rng.normal, rng.laplace]))
    return np.ldexp(distribution(size=shape), exponent).astype(np.float32)


def _round_trips(format: Format, weights: np.ndarray, weighted: bool = True) -> list[np.ndarray]:
    """The weights after each of the format's encoders."""
    importances = [None, np.ones(format.block_size)] if weighted and format.encode_weighted else [None]
    return [dequantize(quantize(weights, format, importance)) for importance in importances]


def _require_close(format: Format, weights: np.ndarray, weighted: bool = True) -> list[np.ndarray]:
    exact = weights.astype(np.float64)
    results = _round_trips(format, weights, weighted)
    allowed = format.error_bound * np.abs(exact).max(axis=1) + format.underflow
    for decoded in results:
        error = np.sqrt(np.square(decoded - exact).mean(axis=1))
        worst = np.argmax(error - allowed)
        _require(
            (error <= allowed).all(),
            format,
            f"misses by {error[worst]:.3g}; its bound is {allowed[worst]:.3g}",
        )
    return results


def _refusal(format: Format, weights: np.ndarray) -> str:
    try:
        quantize(weights, format, name="probe")
    except (InvalidInputError, UnsupportedError) as error:
        return str(error)
    return ""


def _require(holds: bool | np.bool_, format: Format, fault: str) -> None:
    if not holds:
        raise AssertionError(f"{format.name} {fault}")
