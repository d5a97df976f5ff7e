from dataclasses import replace

import numpy as np
import pytest

from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import open_model
from refllm.quant import (
    FORMATS,
    PackedTensor,
    dequantize,
    get_format,
    quantize,
    random_tensor,
    register_format,
)
from refllm.quant.grids import grid
from refllm.quant.properties import check_format
from refllm.tools.quantize import quantize_model
from tests.logits import our_logits
from tests.outside import ROOT, run_python
from tests.tiny_models import tiny_model

WEIGHTED = [name for name, format in FORMATS.items() if format.encode_weighted]


def bell(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture
def outside_format():
    """The format that docs/formats.md registers, made by running that page's example."""
    example = (ROOT / "docs/formats.md").read_text("utf-8").split("```python")[-1].split("```")[0]
    try:
        exec(example, {})
        yield FORMATS["Q8_64"]
    finally:
        FORMATS.pop("Q8_64", None)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_the_properties(name):
    check_format(name, examples=6)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_has_the_properties_on_many_examples(name):
    check_format(name, examples=100)


Q8_0 = FORMATS["Q8_0"]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"error_bound": 0.001}, "misses by"),
        ({"decode": lambda blocks: Q8_0.decode(blocks).astype(np.float64)}, "not float32"),
        ({"decode": lambda blocks: Q8_0.decode(blocks) + np.float32(1e-5)}, "zeros"),
        ({"encode": lambda weights: Q8_0.encode(weights * np.float32(0.999))}, "drifts"),
        ({"encode": lambda weights: Q8_0.encode(weights.clip(-1e5, 1e5))}, "misses by"),
    ],
)
def test_the_properties_catch_a_faulty_format(changes, fault):
    with pytest.raises(AssertionError, match=fault):
        check_format(replace(Q8_0, **changes), examples=10)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_model_runs_in_an_outside_format(outside_format, tmp_path, backend):
    source, output, tokens = tiny_model(tmp_path / "f32.gguf"), tmp_path / "own.gguf", list(range(8))
    quantize_model(source, output, "q8_64", pure=True)
    assert open_model(output).tensors["blk.0.ffn_up.weight"].format is outside_format
    ours, exact = (our_logits(path, tokens, backend, threads=1) for path in (output, source))
    assert 0 < (ours - exact).std() < 0.05 * exact.std()


def test_an_outside_format_can_be_registered_again_but_not_under_another_name(outside_format):
    revised = register_format(replace(outside_format, error_bound=0.01))
    assert get_format("q8_64") is get_format(1000) is revised
    with pytest.raises(InvalidInputError, match="1000 already means"):
        register_format(replace(revised, name="MINE"))


@pytest.mark.parametrize(
    "changes", [{"type_id": 999}, {"name": "MINE"}, {"name": "q1_0_G128", "type_id": 999}]
)
def test_a_name_or_id_cannot_be_taken_twice(changes):
    with pytest.raises(InvalidInputError, match="already means"):
        register_format(replace(Q8_0, **changes))


def test_formats_are_found_by_name_alias_and_id():
    keys = {
        "q4_k": "Q4_K",
        12: "Q4_K",
        "Q1_0_g128": "Q1_0",
        42: "Q2_0",
        "q2_0_g128": "Q2_0_G128",
        142: "PQ2_0",
    }
    assert {key: get_format(key).name for key in keys} == keys
    for key, message in [("Q9_9", "'Q9_9'.*Q4_K"), (31, "Q4_0_4_4"), (777, "777")]:
        with pytest.raises(UnsupportedError, match=message):
            get_format(key)


@pytest.mark.parametrize("name", ["Q2_0_G128", "PQ2_0"])
def test_ternary_groups_of_128_are_a_scale_then_codes_in_order(name):
    data = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11_10_01_00] * 31 + [0b10_10_00_01]), np.uint8)
    expected = [-0.5, 0, 0.5, 1] * 31 + [0, -0.5, 0.5, 0.5]
    assert dequantize(PackedTensor(get_format(name), (128,), data)).tolist() == expected


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0", "Q2_0", "Q2_0_G128", "PQ2_0"])
def test_ternary_weights_are_stored_exactly(name):
    weights = 0.375 * np.random.default_rng(0).integers(-1, 2, (40, 512))
    assert np.array_equal(dequantize(quantize(weights, name)), weights)


@pytest.mark.parametrize("name", WEIGHTED)
def test_importance_moves_the_error_to_the_other_columns(name):
    weights, importance = bell(16, 512), np.where(np.arange(512) % 8, 1, 100)
    plain, guided = (
        (dequantize(quantize(weights, name, by)) - weights)[:, ::8].std() for by in (None, importance)
    )
    assert guided < 0.8 * plain


def test_each_expert_has_its_own_importance():
    weights, importance = bell(3, 5, 256), np.exp(2 * bell(3, 1, 256))
    apart = [quantize(matrix, "Q4_K", row[0]).data for matrix, row in zip(weights, importance, strict=True)]
    assert np.array_equal(quantize(weights, "Q4_K", importance).data, np.concatenate(apart))


@pytest.mark.parametrize("name", ["F32", "BF16", "Q5_1", "Q6_K"])
def test_bytes_depend_on_neither_memory_order_nor_neighbouring_rows(name):
    weights = bell(768, 300).T  # more than one chunk, and not contiguous
    rows = [quantize(np.array(weights[at : at + 77], np.float64), name).data for at in range(0, 300, 77)]
    assert np.array_equal(quantize(weights, name).data, np.concatenate(rows))


@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 0), (2, 1, 3, 256)])
def test_any_rank_keeps_its_shape(shape):
    np.testing.assert_allclose(dequantize(quantize(bell(*shape), "Q6_K")), bell(*shape), atol=0.08)


@pytest.mark.parametrize(
    ("weights", "name", "importance", "message"),
    [
        (np.ones((2, 100)), "Q4_0", None, "multiple of 32"),
        (1.0, "F32", None, "shape"),
        (np.ones(32, complex), "Q4_0", None, "real numbers"),
        (np.full(32, 1e6), "Q4_0", None, "overflow Q4_0"),
        (np.full(256, 1e9), "Q4_K", None, "overflow Q4_K"),
        (np.full(1, 7e4), "F16", None, "overflow F16"),
        (np.full(1, 500), "F8_E4M3", None, "overflow F8_E4M3"),
        (np.full(1, 1e39), "F32", None, "infinite"),
        (np.ones(32), "Q4_0", np.ones(31), "32 columns"),
        (np.ones(32), "Q4_0", -np.ones(32), "not negative"),
    ],
)
def test_bad_input_is_refused_with_the_tensors_name(weights, name, importance, message):
    with pytest.raises(InvalidInputError, match=f"ffn_up.*{message}"):
        quantize(weights, name, importance, name="ffn_up")


@pytest.mark.parametrize("name", FORMATS)
def test_random_tensors_have_the_wanted_spread(name):
    weights = dequantize(random_tensor(name, (256, 512), np.random.default_rng(0), deviation=0.03))
    assert weights.std() == pytest.approx(0.03, rel=0.15)
    assert abs(weights.mean()) < 0.002


def test_a_large_random_tensor_has_every_code_and_no_two_equal_rows():
    packed = random_tensor("Q4_K", (3000, 1024), np.random.default_rng(0))
    assert len(np.unique(packed.blocks["qs"][:8])) == len(np.unique(packed.blocks["scales"])) == 256
    assert len({row.tobytes() for row in packed.blocks}) == 3000


def test_grids_are_small_integers():
    assert (grid("iq3_s").dtype, grid("iq3_s").shape) == (np.int8, (512, 4))
    assert np.unique(grid("IQ1_M")).tolist() == [-1, 0, 1]
    with pytest.raises(UnsupportedError, match="Q4_K has no grid"):
        grid("Q4_K")


def test_decoding_and_rounding_a_small_tensor_load_nothing_heavy():
    code = (
        "import sys; from refllm.quant import *; dequantize(quantize([1.0] * 32, 'Q4_0'));"
        "print({'numba', 'gguf', 'hypothesis'} & set(sys.modules))"
    )
    assert run_python("-c", code).stdout.strip() == "set()"


def test_the_manual_lists_every_format_correctly():
    page = (ROOT / "docs/formats.md").read_text("utf-8")
    for f in FORMATS.values():
        assert (
            f"| {f.name} | {f.type_id} | {f.block_size} / {f.block.itemsize} | {f.bits_per_weight:g} |"
            in page
        )
