import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from refllm.machine import usable_cores
from tests.outside import ROOT, run_python, run_refllm

pytestmark = pytest.mark.slow

ADD = """
import logging
import numpy as np
from refllm.backends import open_backend
logging.basicConfig(level="INFO")
with open_backend("cpu", 1) as ops:
    x = ops.from_numpy(np.full((1, 4), 3.0))
    print(ops.to_numpy(x + x)[0, 0])
"""


def add(cache, **options):
    """3 + 3 in a new process, and whether that compiled anything."""
    result = run_python("-c", ADD, env={"REFLLM_CACHE": cache}, **options)
    assert result.returncode == 0, result.stderr
    return float(result.stdout), "compiling" in result.stderr


def test_cold_processes_share_a_cache_that_survives_damage(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        assert [total for total, _ in threads.map(add, [tmp_path] * 2)] == [6, 6]
    assert add(tmp_path) == (6, False)
    first, *_, last = sorted(tmp_path.glob("kernels/*/*"))
    first.write_bytes(b"")
    last.write_bytes(last.read_bytes()[:-100] + bytes(100))
    assert add(tmp_path) == (6, True)
    assert add(tmp_path) == (6, False)


def test_an_edit_to_a_helper_in_another_file_takes_effect(tmp_path):
    for folder in ("refllm", "backends", "quant"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    assert add(tmp_path / "cache", cwd=tmp_path) == (6, True)
    vector = tmp_path / "backends" / "cpu" / "simd" / "vector.py"
    vector.write_text(vector.read_text().replace('floating="fadd"', 'floating="fmul"'))
    assert add(tmp_path / "cache", cwd=tmp_path) == (9, True)


def test_only_the_first_run_compiles_and_only_what_it_needs(model, tmp_path):
    env, command = {"REFLLM_CACHE": tmp_path}, ["completion", "-m", model, "-p", "a", "-n", 4, "--temp", 0]
    assert run_refllm("--help", env=env).returncode == 0
    assert not list(tmp_path.iterdir())
    first = run_refllm(*command, env=env)
    kernels = sorted(tmp_path.glob("kernels/*/*"))
    second = run_refllm(*command, env=env)
    assert "compiling" in first.stderr and "compiling" not in second.stderr
    assert first.stdout == second.stdout and len(first.stdout) > 2
    assert kernels == sorted(tmp_path.glob("kernels/*/*"))
    names = [path.name.partition("-")[0] for path in kernels]
    assert names.count("multiply") == names.count("attend") == 1
    assert "delta_rule" not in names


SHARED = """
import sys
from refllm import Llama, jit
saved, save = [], jit._CacheFile.write
jit._CacheFile.write = lambda *args: (saved.append(1), save(*args))
with Llama(sys.argv[1], n_threads=2, n_gpu_layers=0, logits_all=True, verbose=False) as llm:
    llm.eval([1, 5, 9])
    print(len(saved), "numba.np.arraymath" in sys.modules, hash(tuple(llm.scores[2].tolist())))
"""


@pytest.mark.skipif(usable_cores() < 2, reason="a helper needs a core")
def test_helpers_compile_some_kernels_and_a_warm_start_sets_up_no_compiler(model, tmp_path):
    cold, warm = (run_python("-c", SHARED, model, env={"REFLLM_CACHE": tmp_path}) for _ in range(2))
    assert cold.returncode == warm.returncode == 0, cold.stderr + warm.stderr
    n_compiled, _, logits = cold.stdout.split()
    names = [path.name for path in tmp_path.glob("kernels/*/*")]
    assert 0 < int(n_compiled) < len(names) - 2
    assert warm.stdout.split() == ["0", "False", logits]
