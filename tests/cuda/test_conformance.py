"""The whole conformance suite, on the emulator."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from refllm.backends import CacheSpec, conformance
from refllm.backends.conformance.case import pages_needed
from refllm.backends.conformance.products import exact_activations, multiply
from refllm.backends.cuda import CudaBackend
from refllm.quant import quantize, random_tensor
from tests.cuda.emulator import Machine

pytestmark = pytest.mark.slow

machine = cache(Machine)  # which keeps its modules loaded


def run(case, monkeypatch, **options):
    emulated = machine(**options).install(monkeypatch)
    with CudaBackend(checked=False) as backend:
        case.run(backend)
    assert not emulated.allocations and not emulated.objects


@pytest.mark.parametrize("backwards", [False, True], ids=["forwards", "backwards"])
@pytest.mark.parametrize("case", conformance.cases(), ids=str)
def test_conforms(case, backwards, monkeypatch):
    """With an H100's 132 multiprocessors attention splits its keys finely, and with 4 it hardly does."""
    run(case, monkeypatch, backwards=backwards, processors=4 if backwards else 132)


def test_products_with_several_tiles_both_ways(monkeypatch):
    """As in every real prompt. The suite's matrices have many rows or many tokens, but not both."""

    def check(t):
        x, experts = exact_activations(t, 130, 128), random_tensor("Q4_0", (3, 140, 128), t.rng)
        multiply(t, random_tensor("Q4_0", (140, 128), t.rng), x)
        routing = t.reference.route(t.normal(130, 3) + np.float32([2, 0, 0]), 2)
        t.agree("matmul", lambda ops, x, r: ops.matmul_experts(x, ops.load_experts(experts), r), x, routing)

    run(conformance.Case("matmul/tiles", check), monkeypatch)


# One format of each kind that the tile loops tell apart: floats, a zero, an offset, each with groups of 16.
@pytest.mark.parametrize("format", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "Q2_K"])
@pytest.mark.parametrize("arch", [61, 75], ids=["dp4a", "turing"])
def test_older_cards_multiply_their_own_way(arch, format, monkeypatch):
    for case in conformance.cases(ops=["matmul", "matmul_experts"], match=f"*/{format}/*"):
        run(case, monkeypatch, archs=(arch,), backwards=arch == 61)


OLDER_ATTENTION = ("f16/several-sequences", "f16/heads-of-72", "f16/latent", "f16/long-prompt", "q8_0/window")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case.name.endswith(OLDER_ATTENTION) else pytest.mark.peer)
        for case in conformance.cases(ops="attend")
    ],
    ids=str,
)
@pytest.mark.parametrize("arch", [61, 75], ids=["plain", "turing"])
def test_older_cards_attend_their_own_way(arch, case, monkeypatch):
    run(case, monkeypatch, archs=(arch,), backwards=arch == 75)


@pytest.mark.parametrize("format", ["BF16", "F16", "F8_E4M3"])
def test_float_products_reach_beyond_float16(format, monkeypatch):
    """Within one row of activations, and between the rows of a BF16 matrix."""

    def check(t):
        weights = t.normal(40, 96) * (np.logspace(-15, 15, 40, dtype="f")[:, None] if format == "BF16" else 1)
        matrix, sizes = quantize(weights, format), np.abs(weights).max(axis=1)
        for n_tokens in (5, 20):
            x = t.normal(n_tokens, 96) * np.logspace(-12, 12, n_tokens, dtype="f")[:, None]
            x[:, 7] *= 1e4
            ours, theirs = (
                ops.to_numpy(ops.matmul(ops.from_numpy(x), ops.load_matrix(matrix))) / sizes
                for ops in (t.backend, t.reference)
            )
            t.close(ours, theirs, 5e-6, f"{n_tokens} tokens")

    run(conformance.Case("matmul/range", check), monkeypatch)


def attend_to_a_prompt(t, spec, n_heads, q_size=1.0, v_size=1.0, sinks=None):
    batch = t.batch((0, 70), (0, 3))
    k, v = (t.normal(batch.size, 1, part.width) for part in (spec.keys, spec.values))
    cache = t.backend.new_cache(spec, pages_needed(batch))
    cache.write(batch.slots, k, v_size * v)
    plain = t.reference.new_cache(replace(spec, type_k="f32", type_v="f32"), cache.n_pages)
    plain.write(batch.slots, *cache.read(batch.slots))

    def attend(ops, q):
        scale, loaded = spec.head_dim**-0.5 / q_size, None if sinks is None else ops.load_vector(sinks)
        return ops.attend(q, plain if ops is t.reference else cache, batch, scale, loaded)

    t.agree("attend, rounded", attend, q_size * t.normal(batch.size, n_heads, spec.head_dim))


@pytest.mark.parametrize(
    "options",
    [
        {"spec": CacheSpec(1, 64), "n_heads": 2, "q_size": 1e9},
        {"spec": CacheSpec(1, 64), "n_heads": 2, "q_size": 1e-9},
        {"spec": CacheSpec(1, 32, "q8_0", "q8_0"), "n_heads": 2, "v_size": 1e5},
        {"spec": CacheSpec(1, 64), "n_heads": 3, "sinks": np.float32([12, -np.inf, -200])},
        {"spec": CacheSpec(1, 32), "n_heads": 71},
        {"spec": CacheSpec(1, 320, "q8_0", "q4_0", 9, value_dim=192, score_cap=2.0), "n_heads": 3},
        {"spec": CacheSpec(1, 640), "n_heads": 1},
    ],
    ids=["huge-queries", "tiny-queries", "clipped-values", "sinks", "71-heads", "uneven-shares", "too-wide"],
)
def test_prompt_attention_at_its_limits(options, monkeypatch):
    run(conformance.Case("attend/limits", partial(attend_to_a_prompt, **options)), monkeypatch)
