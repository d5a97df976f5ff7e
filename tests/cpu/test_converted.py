"""Layouts that are converted at load must give the bits of the packed ones."""

import logging

import numpy as np
import pytest

from refllm.backends import open_backend
from refllm.backends.cpu import backend as backend_module
from refllm.backends.cpu import weights
from refllm.backends.cpu.formats.converted import CONVERTED
from refllm.quant import random_tensor

RNG = np.random.default_rng(0)
IN_CI = ("Q1_0", "Q3_K", "Q6_K", "IQ2_XXS")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(each.name, marks=() if each.name in IN_CI else pytest.mark.peer) for each in CONVERTED],
)
def test_a_converted_matrix_gives_the_same_bits(name):
    tensor = random_tensor(name, (37, 768), RNG)
    with open_backend("cpu", 1) as backend:
        converted = backend.load_matrix(tensor)
        backend.streams_weights = True
        packed = backend.load_matrix(tensor)
        assert converted.layout.source is packed.layout
        for n_tokens in (1, 2, 3, 5, 8, 9, 30):
            x = backend.from_numpy(RNG.standard_normal((n_tokens, 768)))
            found, expected = (backend.to_numpy(backend.matmul(x, one)) for one in (converted, packed))
            assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    "setting, model_bytes, growth", [("", 300, 106 / 74), ("0", 300, 1), ("", 400, 1)], ids=str
)
def test_weights_are_widened_only_with_memory_to_spare(monkeypatch, caplog, setting, model_bytes, growth):
    monkeypatch.setenv("REFLLM_CPU_WIDEN", setting)
    monkeypatch.setattr(backend_module, "usable_memory", lambda: 1000)
    weights._note_widening.cache_clear()
    tensor = random_tensor("IQ2_XS", (64, 256), RNG)
    with open_backend("cpu", 1) as backend, caplog.at_level(logging.INFO):
        backend.expect_weights(model_bytes)
        matrix = backend.load_matrix(tensor)
        assert matrix.n_panels * matrix.panel_bytes == pytest.approx(growth * tensor.data.nbytes)
    assert ("takes 1.4 times its size; REFLLM_CPU_WIDEN=0" in caplog.text) == (growth > 1)
