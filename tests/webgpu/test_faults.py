"""Wrong kernels, and a driver that claims to be hardware and then fails: see `fake_gpu.c`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from refllm.api import LoadOptions
from refllm.api.loading import load_runner
from refllm.backends import SelfCheckFailed, self_check
from refllm.backends.webgpu import WebGpuBackend, launch, native, shader
from refllm.backends.webgpu.submission import ComputePass
from refllm.errors import BackendError
from refllm.files import open_model
from tests.outside import run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "old, new, case",
    [
        ("x[start + d + distance] * sine", "0", "rope"),
        ("float16(b.d), 8)", "float16(b.d), 7)", "matmul/Q4_0"),
        pytest.param("totals[n] *= rescale;", "", "attend", marks=pytest.mark.peer),
        pytest.param("outputs.y] = products.y", "outputs.y] = products.x", "pairs", marks=pytest.mark.peer),
    ],
)
def test_a_wrong_kernel_fails_the_self_check(tiny, monkeypatch, old, new, case):
    def sabotaged(gpu, kernel):
        return shader.compiled(gpu, shader.Kernel(kernel.name, kernel.source.replace(old, new)))

    monkeypatch.setattr(launch, "compiled", sabotaged)
    monkeypatch.setattr(self_check, "_passed", set())
    with pytest.raises(SelfCheckFailed, match=f"failed the self-check.*-ngl 0.*{case}"):
        load_runner(open_model(tiny("Q4_0")), LoadOptions(backend="webgpu", n_ctx=64))


def test_a_closed_backend_says_so():
    backend = WebGpuBackend(checked=False)
    x = backend.load_vector([1.0])
    backend.close()
    with pytest.raises(BackendError, match="closed"):
        backend.to_numpy(x)


@pytest.mark.parametrize("waits", [True, False], ids=["waiting", "polling"])
def test_a_command_buffer_that_never_ran_is_noticed(tiny, unchecked, monkeypatch, waits):
    """As when Metal kills one, which wgpu does not report."""
    monkeypatch.setattr(native, "WAITS", waits)
    take = ComputePass.take

    def without_one(work, gpu):
        commands, marks = take(work, gpu)
        assert len(commands) > 8
        return [*commands[:3], *commands[4:]], marks

    with load_runner(open_model(tiny()), LoadOptions(backend="webgpu", n_ctx=64)) as runner:
        assert np.isfinite(runner.logits(range(40))).all()
        monkeypatch.setattr(ComputePass, "take", without_one)
        with pytest.raises(BackendError, match=r"was lost.*try -b 16"):
            runner.logits(range(40))


def test_a_forked_process_is_told_to_spawn(backend, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(BackendError, match="fork"):
        backend.load_vector([1.0])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no signal for an abort")
def test_other_aborts_still_reach_their_handler():
    result = run_python("-X", "faulthandler", "-c", "import os, refllm.backends.webgpu; os.abort()")
    assert result.returncode == -signal.SIGABRT and "Fatal Python error: Aborted" in result.stderr


PRELUDE = """
import ctypes, sys
from refllm import Llama, machine
from refllm.backends import OutOfGpuMemory, self_check

def driver(name, kind=ctypes.c_int):
    return kind.in_dll(ctypes.CDLL(sys.argv[1]), name)

def load(n_gpu_layers, n_ctx=64):
    return Llama(sys.argv[2], n_gpu_layers=n_gpu_layers, n_ctx=n_ctx, n_threads=1, verbose=False)

def report(llm):
    text = llm("a", max_tokens=2, temperature=0)["choices"][0]["text"]
    print(llm._model.engine.runner.describe(), ascii(text))

machine.has_graphics_device = lambda: True
self_check.run_once = lambda *arguments: None
"""


@pytest.fixture(scope="module")
def on_fake_gpu(tmp_path_factory, tiny):
    if sys.platform != "linux":
        pytest.skip("the fake driver wraps lavapipe")
    library = tmp_path_factory.mktemp("driver") / "fake_gpu.so"
    source = Path(__file__).with_name("fake_gpu.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    manifest = {"file_format_version": "1.0.0", "ICD": {"library_path": str(library), "api_version": "1.3.0"}}
    library.with_suffix(".json").write_text(json.dumps(manifest))

    def run(script):
        env = {"VK_ICD_FILENAMES": library.with_suffix(".json"), "REFLLM_WEBGPU": 1}
        result = run_python("-c", PRELUDE + script, library, tiny(), env=env)
        assert result.returncode == 0, result.stderr[-2000:]
        return result.stdout.splitlines()

    return run


def test_gpu_layers_go_to_hardware_and_a_lost_device_is_an_error(on_fake_gpu):
    """The loss shows first while a step is waited for, and then as one is submitted."""
    before, *errors, after = on_fake_gpu("""
llm = load(100)
report(llm)
for submissions in (1, 0):
    driver("submissions_until_lost").value = submissions
    try:
        llm.eval([5] * 9)
    except OutOfGpuMemory as error:
        print(error)
    llm.close()
    driver("submissions_until_lost").value = -1
    llm = load(100)
report(llm)
""")
    assert before.startswith("webgpu, GPU 0") and after == before
    assert len(errors) == 2 and all(re.match(r"GPU 0 was lost.*\(try -b 4\)", error) for error in errors)


def test_gpu_layers_never_go_to_a_software_adapter(on_fake_gpu):
    (line,) = on_fake_gpu('driver("device_type").value = 4\nreport(load(100))')
    assert line.startswith("cpu")


def test_a_full_memory_says_what_would_fit(on_fake_gpu):
    error, line = on_fake_gpu("""
driver("memory_left", ctypes.c_int64).value = 1 << 30
try:
    load(100, 1 << 22)
except OutOfGpuMemory as error:
    print(error)
    report(load(100, int(str(error).split()[-1])))
""")
    assert re.match(r"GPU 0 is out of memory: .* MiB is free; try -ngl \d+, or -c \d+$", error)
    assert line.startswith("webgpu")
