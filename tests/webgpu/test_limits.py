"""Tensors beyond an adapter's limits. wgpu itself enforces the limits that the device was opened with."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from refllm.api import LoadOptions
from refllm.api.loading import load_runner
from refllm.backends import Batch, CacheSpec, OutOfGpuMemory, Span, conformance
from refllm.backends.conformance import recurrent
from refllm.backends.conformance.attention import Scenario, attend, store
from refllm.backends.conformance.products import exact_activations, multiply
from refllm.backends.state import StateSpec
from refllm.backends.webgpu import WebGpuBackend, device, launch
from refllm.files import open_model
from refllm.quant import random_tensor
from tests.cuda.test_models import EXACT, TOKENS, assert_close, two_sequences
from tests.logits import our_logits

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked")]

DEFAULT_BINDING = 128 << 20


@pytest.fixture
def run(monkeypatch):
    """Call it with the largest buffer, and a function of a trial."""

    def with_limit(max_bytes, check):
        monkeypatch.setattr(device, "MAX_BUFFER_BYTES", max_bytes)
        with WebGpuBackend(1) as backend:
            conformance.Case("limits", check).run(backend)

    return with_limit


def test_a_matrix_larger_than_a_buffer(run):
    def check(t):
        weight = random_tensor("Q4_0", (300, 1024), t.rng)
        assert len(t.backend.load_matrix(weight).shards) == 3
        for n_tokens in (1, 3, 17):
            multiply(t, weight, exact_activations(t, n_tokens, 1024), t.normal(300))

    run(72 << 10, check)


def test_experts_larger_than_a_buffer(run):
    def check(t):
        experts, bias = random_tensor("Q4_0", (5, 70, 512), t.rng), t.normal(5, 70)
        assert len(t.backend.load_experts(experts).shards) == 3

        def product(ops, x, routing):
            return ops.matmul_experts(x, ops.load_experts(experts), routing, ops.load_vector(bias))

        for n_tokens in (1, 20):
            routing = t.reference.route(t.normal(n_tokens, 5), 2)
            t.agree("matmul", product, exact_activations(t, n_tokens, 512), routing)

    run(48 << 10, check)


@pytest.mark.parametrize("spans", [((300, 1), (70, 2)), ((290, 40),)], ids=["decode", "prefill"])
def test_a_cache_larger_than_a_buffer(run, submissions, spans):
    """Only the cache is held to the limit, as the case stores all of it in one batch."""

    def check(t):
        def new_cache(spec, n_pages):
            with mock.patch.object(t.backend.device, "max_bytes", 48 << 10):
                return WebGpuBackend.new_cache(t.backend, spec, n_pages)

        t.backend.new_cache = new_cache
        attend(t, Scenario(spans, n_heads=2, n_kv_heads=1, sinks=True), ("f32", "f32"))

    run(DEFAULT_BINDING, check)
    assert submissions.count(["attend"]) >= 3


def test_slots_are_found_in_their_shards(run):
    run(100 << 10, lambda t: store(t, ("f16", "f16")))


def test_a_state_larger_than_a_buffer(run):
    def check(t):
        spec = StateSpec(6, 64, 8, 4)
        assert len(t.backend.new_state(spec, recurrent.N_SLOTS).memory.shards) == 3
        recurrent.slots(t, "delta_rule", spec)

    run(300 << 10, check)


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35"])
def test_models_whose_every_launch_needs_several_dispatches(tiny, monkeypatch, name):
    monkeypatch.setattr(launch, "MAX_WORKGROUPS", 3)
    with load_runner(open_model(tiny(like=name)), replace(EXACT, backend="webgpu")) as runner:
        found, _ = two_sequences(runner)
    assert_close(found, our_logits(tiny(like=name), TOKENS, "reference", threads=1, cache_type="f32"), 2e-4)


def test_a_batch_larger_than_a_buffer_is_refused_with_a_size_that_fits(tiny, monkeypatch):
    monkeypatch.setattr(device, "MAX_BUFFER_BYTES", 300 << 10)
    options = LoadOptions(backend="webgpu", n_ctx=1024, n_batch=1024)
    with pytest.raises(
        OutOfGpuMemory, match=r"buffers of up to 0.3 MiB.*1024 tokens.*try -b (\d+)"
    ) as refusal:
        load_runner(open_model(tiny()), options)
    advised = int(re.search(r"try -b (\d+)", str(refusal.value))[1])
    with load_runner(open_model(tiny()), replace(options, n_batch=advised)) as runner:
        assert np.isfinite(runner.logits(TOKENS)).all()


@pytest.mark.peer
def test_true_sizes_at_the_default_limits(run):
    def head(t):
        """Qwen 2.5 3B's."""
        weight = random_tensor("Q4_0", (151_936, 2048), t.rng)
        assert weight.data.nbytes > DEFAULT_BINDING
        multiply(t, weight, exact_activations(t, 1, 2048))

    def vocabulary(t):
        multiply(t, random_tensor("Q4_0", (32 * 65_535 + 100, 32), t.rng), exact_activations(t, 1, 32))

    def cache(t):
        """Llama 3 8B's, for 128K tokens. The sequence has pages at both ends of it."""
        spec = CacheSpec(8, 128)
        batch = Batch([Span(0, 150, [2047, 0, 1024])], [0] * 150)

        def attention(ops, q, k, v):
            layer = ops.new_cache(spec, 2048)
            ops.store(layer, k, v, batch)
            return ops.attend(q, layer, batch, 0.1)

        t.agree("attend, rounded", attention, t.normal(150, 32, 128), *t.normal(2, 150, 8, 128))

    for check in (head, vocabulary, cache):
        run(DEFAULT_BINDING, check)
