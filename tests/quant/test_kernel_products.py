"""The `cpu` backend's product with packed weights equals decoding them and then multiplying."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refllm.backends import open_backend
from refllm.backends.cpu.formats import layout_for
from refllm.quant import FORMATS, dequantize, quantize, random_tensor

pytestmark = pytest.mark.slow

GROUP = 32  # activations that share a scale


@pytest.fixture(scope="module")
def cpu():
    with open_backend("cpu", 1) as backend:
        yield backend


def awkward_weights(format, shape, rng, size):
    """Encoded rows of which some are zero, constant, or all of one sign."""
    rows = rng.laplace(0, size, shape)
    rows[1::4], rows[2::4], rows[3::4] = 0, rows[2::4, :1], np.abs(rows[3::4])
    return quantize(rows, format)


def exact_activations(shape, rng):
    """Rounding these to int8 loses nothing, so only the weights' unpacking is on trial."""
    codes = rng.integers(-127, 128, shape)
    codes[:, rng.integers(GROUP) :: GROUP] = rng.choice([-127, 127])
    scales = 2.0 ** rng.integers(-8, 0, (shape[0], shape[1] // GROUP))
    return (codes * scales.repeat(GROUP, axis=1)).astype(np.float32)


@pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))
@given(
    n_tokens=st.integers(1, 30),
    n_out=st.integers(1, 70),
    n_blocks=st.integers(1, 4),
    exponent=st.integers(-22, 2),  # below about -10, F16 scales are subnormal
    encoded=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_a_product_equals_decode_then_multiply(
    cpu, format, n_tokens, n_out, n_blocks, exponent, encoded, seed
):
    rng, n_in = np.random.default_rng(seed), n_blocks * max(format.block_size, GROUP)
    assert layout_for(format, n_in), "with no kernel, the backend would just decode"
    make = awkward_weights if encoded and format.encode else random_tensor
    packed, x = make(format, (n_out, n_in), rng, 2.0**exponent), exact_activations((n_tokens, n_in), rng)

    found = cpu.to_numpy(cpu.matmul(cpu.from_numpy(x), cpu.load_matrix(packed)))
    weights = dequantize(packed).astype(np.float64)
    rounding = 1e-6 * np.outer(np.abs(x).sum(axis=1), np.abs(weights).max(axis=1))  # a few float32 steps
    assert (np.abs(found - x @ weights.T) <= rounding).all()
