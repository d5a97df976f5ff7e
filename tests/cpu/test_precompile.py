import pickle
import sys

import pytest

from refllm.backends.cpu import precompile
from refllm.backends.cpu.kernels.matmul import multiply

VARIANTS = [(multiply, (number,)) for number in range(6)]


@pytest.fixture
def compiled(monkeypatch):
    """What the caller compiles, on two cores with an empty cache."""
    variants = []
    monkeypatch.setattr(precompile, "usable_cores", lambda: 2)
    monkeypatch.setattr(precompile, "is_compiled", lambda *variant: False)
    monkeypatch.setattr(precompile, "address_of", lambda *variant: variants.append(variant))
    monkeypatch.setattr(precompile, "compiled_replay", lambda: None)
    return variants


def test_the_caller_takes_what_a_failed_helper_leaves(compiled, monkeypatch):
    monkeypatch.setattr(precompile, "_HELPER", "raise SystemExit(1)")
    precompile.precompile(VARIANTS * 2, threads=2)
    assert compiled == VARIANTS


def test_a_helper_that_cannot_start_is_no_error(compiled, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    precompile.precompile(VARIANTS, threads=2)
    assert not compiled  # each is compiled when it is needed


@pytest.mark.parametrize(("n_kernels", "threads"), [(6, 1), (5, 2)])
def test_one_thread_or_a_few_kernels_start_no_helper(compiled, monkeypatch, n_kernels, threads):
    monkeypatch.setattr(precompile, "_start_helper", lambda folder: pytest.fail("a helper was started"))
    precompile.precompile(VARIANTS[:n_kernels], threads)


def test_a_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(multiply)) is multiply
