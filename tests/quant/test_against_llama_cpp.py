import gguf
import numpy as np
import pytest

from refllm.quant import dequantize, quantize, random_tensor
from tests.quant import ggml
from tests.quant.gpt2 import gpt2_matrices

NEWER_THAN_THE_PACKAGE = ("MXFP4", "NVFP4", "Q1_0", "Q2_0", "F8_E4M3")


@pytest.mark.parametrize("name", [name for name in ggml.KNOWN if name not in NEWER_THAN_THE_PACKAGE])
def test_decoders_equal_the_gguf_packages(name):
    packed = random_tensor(name, (64, 512), np.random.default_rng(0))
    kind = gguf.GGMLQuantizationType[name]
    assert packed.format.type_id == kind
    assert np.array_equal(dequantize(packed), gguf.dequantize(packed.data.reshape(64, -1), kind))


@pytest.mark.parametrize("name", ggml.KNOWN)
def test_decoders_equal_llama_cpps_on_any_bytes(name):
    assert ggml.digest(dequantize(ggml.random_bytes(name))) == ggml.recorded()["decoded"][name]


@pytest.mark.parametrize("name", ggml.ROUNDING)
def test_encoders_with_no_search_give_llama_cpps_bytes(name):
    assert ggml.digest(quantize(ggml.awkward_weights(), name).data) == ggml.recorded()["encoded"][name]


@pytest.mark.parametrize("name", ggml.SEARCHING)
def test_searching_encoders_err_no_more_than_llama_cpps(name):
    weights, importance = ggml.bell_weights()
    assert ggml.rmse(weights, quantize(weights, name)) <= 1.01 * ggml.recorded()["rmse"][name]
    weighted = ggml.rmse(weights, quantize(weights, name, importance), importance)
    assert weighted <= 1.01 * ggml.recorded()["weighted_rmse"][name]


def test_nvfp4_errs_no_more_than_llama_cpps():
    weights, _ = ggml.bell_weights()
    assert ggml.rmse(weights, quantize(weights, "NVFP4")) <= ggml.recorded()["rmse"]["NVFP4"]


@pytest.mark.peer
def test_the_recorded_answers_are_llama_cpps():
    for kind, answers in ggml.ask_ggml().items():
        expected = ggml.recorded()[kind]
        assert answers == (pytest.approx(expected, rel=1e-3) if "rmse" in kind else expected)


@pytest.mark.peer
@pytest.mark.real
@pytest.mark.parametrize("name", ggml.SEARCHING)
def test_searching_encoders_err_no_more_than_llama_cpps_on_gpt2(name):
    """Every 16th row of all 48 matrices. Each matrix counts equally in the mean."""
    ratios = []
    for matrix, importance in gpt2_matrices().values():
        weights = matrix[::16]
        plain = quantize(weights, name), ggml.ggml_quantize(weights, name)
        guided = quantize(weights, name, importance), ggml.ggml_quantize(weights, name, importance)
        cases = (plain, None), (guided, None), (guided, importance)
        ratios.append(
            [ggml.rmse(weights, ours, by) / ggml.rmse(weights, theirs, by) for (ours, theirs), by in cases]
        )
    print(
        name,
        "no importance; with it; with it, weighted:",
        np.mean(ratios, 0).round(3),
        "worst",
        np.max(ratios, 0).round(3),
    )
    assert np.mean(ratios, axis=0).max() <= 1.01
    assert np.max(ratios, axis=0)[0] <= 1.01
