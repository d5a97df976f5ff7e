"""The shared recorder, on each fast backend: `cuda` runs on the emulator."""

import logging

import numpy as np
import pytest

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import Backend, Batch, CacheSpec, Ops, Span, StateShapes, open_backend
from refllm.backends.cuda import self_check
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk
from refllm.errors import InvalidInputError
from refllm.files import open_model
from refllm.quant import random_tensor
from tests.cuda.emulator import Machine
from tests.tiny_models import ALL_SHAPES, tiny_model

RNG = np.random.default_rng(0)
BATCH = Batch([Span(0, 3, [0])], embeddings=RNG.standard_normal((3, 64)), state_out=[-1, -1, 1])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def name(request, monkeypatch):
    if request.param == "cuda":
        Machine().install(monkeypatch)
        monkeypatch.setattr(self_check, "verify", lambda device, open_unchecked, fast, *family: fast)
    return request.param


@pytest.fixture
def backend(name):
    with open_backend(name, 1) as opened:
        yield opened


def on_both(backend, forward_of):
    """The result of a recorded pass, and the reference's."""
    return [one.record(forward_of(one), 4)(BATCH) for one in (backend, open_backend("reference", 1))]


@pytest.mark.parametrize("architecture", ALL_SHAPES)
def test_every_architecture_records(name, architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(Backend, "record", lambda *_: pytest.fail("it fell back to running op by op"))
    file = open_model(tiny_model(tmp_path / "tiny.gguf", like=architecture))
    with load_runner(file, LoadOptions(backend=name, threads=1, n_ctx=64, n_batch=4)) as runner:
        result = runner.step([Chunk(CachedSequence(), [1, 2, 3])], hidden=not runner.model.config.causal)
    assert np.isfinite(result).all() and result.std() > 0


def test_numpy_defaults_take_the_backends_matrices(backend, caplog):
    """`Ops.matmul(ops, ...)` stands for an op that has no kernel yet."""
    matrix = random_tensor("Q4_0", (64, 64), RNG)
    experts = random_tensor("Q8_0", (3, 20, 64), RNG)
    bias = RNG.standard_normal(64)

    def forward_of(backend):
        weight, stack, vector = (
            backend.load_matrix(matrix),
            backend.load_experts(experts),
            backend.load_vector(bias),
        )

        def forward(ops, batch):
            x = ops.given(batch, 64)
            y = Ops.matmul(ops, x, weight, vector) + Ops.look_up(ops, weight, batch, lambda b: b.indices)
            return Ops.matmul_experts(ops, y, stack, ops.route(ops.columns(x, 0, 3), 2))

        return forward

    with caplog.at_level(logging.INFO):
        found, expected = on_both(backend, forward_of)
    assert np.array_equal(found, expected) and found.shape == (3, 2, 20)
    assert "runs op by op" in caplog.text


def test_a_pass_may_export_and_return_its_input(backend):
    exported = np.zeros((4, 2, 32), np.float32)

    def forward(ops, batch):
        x = ops.given(batch, 64)
        ops.export(x.reshape(-1, 2, 32), exported)
        return x

    assert np.array_equal(backend.record(forward, 4)(BATCH), BATCH.embeddings)
    assert np.array_equal(exported[:3].reshape(3, 64), BATCH.embeddings) and not exported[3].any()


def test_a_state_may_be_a_convolutions_history_alone(backend):
    kernel, states = RNG.standard_normal((3, 64)), []

    def forward_of(backend):
        state, weights = backend.new_state(StateShapes(history=(2, 64)), 2), backend.load_vector(kernel)
        states.append(state)
        return lambda ops, batch: ops.causal_conv(ops.given(batch, 64), weights, state, batch)

    np.testing.assert_allclose(*on_both(backend, forward_of), atol=1e-5)
    states[0].copy(1, 0)
    assert np.array_equal(states[0].read(0), [BATCH.embeddings[1:]])


def test_values_that_do_not_suit_the_cache_are_refused(backend):
    k = backend.from_numpy(np.ones((3, 1, 64)))
    for latent, v in ((False, k), (False, None), (True, k)):
        cache = backend.new_cache(CacheSpec(1, 64, value_dim=32, latent=latent), 1)
        with pytest.raises(InvalidInputError, match="cache"):
            backend.store(cache, k, v, BATCH)
