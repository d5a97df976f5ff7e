"""The whole conformance suite, on the emulator."""

from functools import cache

import numpy as np
import pytest

from refllm.backends import conformance
from refllm.backends.conformance.products import exact_activations, multiply
from refllm.backends.cuda import CudaBackend
from refllm.quant import random_tensor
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


# One format of each kind that the tile loop tells apart: float, a zero, an offset, each with groups of 16.
@pytest.mark.parametrize("format", ["F16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "Q2_K"])
@pytest.mark.parametrize("arch", [61, 75], ids=["dp4a", "turing"])
def test_older_cards_multiply_prompts_their_own_way(arch, format, monkeypatch):
    for case in conformance.cases(ops=["matmul", "matmul_experts"], match=f"*/{format}/*"):
        run(case, monkeypatch, archs=(arch,), backwards=arch == 61)
