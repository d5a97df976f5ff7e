"""The whole conformance suite, on the emulator."""

from functools import cache

import pytest

from refllm.backends import conformance
from refllm.backends.cuda import CudaBackend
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
    run(case, monkeypatch, backwards=backwards)


# One format of each kind that the tile loop tells apart: float, a zero, an offset, each with groups of 16.
@pytest.mark.parametrize("format", ["F16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "Q2_K"])
@pytest.mark.parametrize("arch", [61, 75], ids=["dp4a", "turing"])
def test_older_cards_multiply_prompts_their_own_way(arch, format, monkeypatch):
    for case in conformance.cases(ops=["matmul", "matmul_experts"], match=f"*/{format}/*"):
        run(case, monkeypatch, archs=(arch,), backwards=arch == 61)
