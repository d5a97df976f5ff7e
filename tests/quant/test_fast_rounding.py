import numpy as np
import pytest

from refllm.errors import InvalidInputError
from refllm.quant import FORMATS, PackedTensor, quantize, search
from refllm.quant.fast_rounding import round_into
from tests.quant.ggml import awkward_weights, bell_weights

NAMES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]


def hard_weights():
    """Adds zeros of both signs at a block's ends, denormals, and every F16 number and midpoint up to 256."""
    rng = np.random.default_rng(0)
    zeros = [rng.choice([0.0, -0.0, end], (4, 512)) for end in (0.0, 1.0, -1.0)]
    tiny = rng.standard_normal((8, 512)) * 10.0 ** np.arange(-44, -36)[:, None]
    halves = np.arange(0x5C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    midpoints = (halves[1:] + halves[:-1]) / 2
    near = [halves[1:], -midpoints, np.nextafter(midpoints, 0), np.nextafter(midpoints, 999)]
    return np.vstack([awkward_weights(), *zeros, tiny, np.reshape(near, (-1, 512))]).astype(np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_compiled_encoders_give_the_numpy_encoders_bytes(name):
    format, weights = FORMATS[name], hard_weights()
    expected = format.encode(weights.reshape(-1, format.block_size))
    packed = PackedTensor(format, weights.shape, np.full(format.nbytes(weights.shape), 0xAA, np.uint8))
    assert round_into(packed, weights) == np.abs(weights).max()
    assert packed.data.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["Q3_K", "Q6_K"])
def test_the_fast_search_gives_the_general_searchs_bytes(name, monkeypatch):
    weights = np.vstack([hard_weights(), bell_weights()[0].reshape(-1, 512)])[1:]  # with a short last tile
    found = quantize(weights, name)
    monkeypatch.setattr(search, "_PLAIN_GROUP_SIZE", None)  # which no group has
    assert found.data.tobytes() == quantize(weights, name).data.tobytes()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("bad", "message"), [(np.nan, "NaN"), (-np.nan, "NaN"), (-np.inf, "infinite")])
def test_one_bad_weight_in_a_large_tensor_is_refused(name, bad, message):
    weights = np.ones((512, 512), np.float32)
    weights[300, 77] = bad
    with pytest.raises(InvalidInputError, match=message):
        quantize(weights, name)


def test_a_large_tensor_may_be_any_view_but_must_not_overflow():
    weights = np.random.default_rng(0).standard_normal((512, 2, 256), np.float32).T[::-1]
    assert np.array_equal(quantize(weights, "Q5_1").data, quantize(weights.astype(float), "Q5_1").data)
    with pytest.raises(InvalidInputError, match="overflow F16"):
        quantize(weights * 1e5, "F16")
