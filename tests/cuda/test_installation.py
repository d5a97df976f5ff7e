"""Machines that lack a part: the driver, CuPy or NVRTC."""

import ctypes.util
import gc
import subprocess
import sys
import tomllib

import psutil
import pytest

from refllm import Llama, machine
from refllm.backends.cuda import installation
from refllm.cli.main import main
from refllm.errors import BackendError
from tests.outside import ROOT, run_python

slow = pytest.mark.slow

DRIVER = """
int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* gpu, int ordinal) { *gpu = 7 + ordinal; return 0; }
int cuDeviceGetAttribute(int* value, int which, int gpu) {
    *value = which == 75 ? (gpu == 7 ? 7 : 12) : which == 76 && gpu == 7 ? 5 : 0;
    return 0;
}
"""


@pytest.fixture
def complete(tiny, capsys):
    """The exit status and the log of a short completion."""

    def run(*flags):
        status = main(["completion", "-m", str(tiny()), "-t", "1", "-p", "a", "-n", "1", "-lv", "2", *flags])
        return status, capsys.readouterr().err.splitlines()

    return run


def pretend(monkeypatch, version, archs):
    monkeypatch.setattr(machine, "probe_gpus", lambda: (version, archs))


def test_with_no_driver_only_asking_for_the_backend_fails(complete, monkeypatch):
    pretend(monkeypatch, 0, [])
    assert complete() == (0, [])
    assert complete("-ngl", "99") == (
        0,
        [f"GPU layers were asked for, but {machine.NO_GPU}; running on the CPU"],
    )
    assert complete("--backend", "cuda") == (1, [f"refllm: error: {machine.NO_GPU}"])


@slow
def test_with_no_driver_nothing_of_the_backend_is_imported(tiny):
    code = f"""import sys
from refllm.api import TextModel
TextModel({str(tiny())!r})
assert not [name for name in sys.modules if name.startswith(("cupy", "refllm.backends.cuda"))]"""
    assert (result := run_python("-c", code)).returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("version", "archs", "extra"), [(13000, [75], 13), (12080, [90], 12), (13010, [89, 61], 12)]
)
def test_a_gpu_with_no_cupy_gets_the_install_command(complete, monkeypatch, version, archs, extra):
    pretend(monkeypatch, version, archs)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    advice = f"there is a GPU, but CuPy is not installed; run: pip install 'refllm[cuda{extra}]'"
    assert complete() == (0, [f"{advice}; running on the CPU"])
    assert complete("-ngl", "99") == complete("--backend", "cuda") == (1, [f"refllm: error: {advice}"])


@pytest.mark.parametrize(("version", "arch", "reason"), [(11080, 75, "update it"), (12000, 52, "the oldest")])
def test_what_is_too_old_is_named(complete, monkeypatch, version, arch, reason):
    pretend(monkeypatch, version, [arch])
    for flags, expected in (((), 0), (("-ngl", "99"), 0), (("--backend", "cuda"), 1)):
        status, (line,) = complete(*flags)
        assert status == expected and reason in line


@slow
def test_cupy_without_nvrtc_fails_the_test_kernel_with_the_install_command(tiny):
    """The real CuPy looks for its compiler, and the emulator is the driver."""
    code = f"""import pytest, cupy.cuda
from cuda import pathfinder
from refllm.cli.main import main
from tests.cuda.emulator import Machine

def absent(name):
    raise pathfinder.DynamicLibNotFoundError(name)

pathfinder.load_nvidia_dynamic_lib = absent
Machine().install(pytest.MonkeyPatch()).nvrtc = cupy.cuda.nvrtc
raise SystemExit(main(["completion", "-m", {str(tiny())!r}, "-p", "a", "-ngl", "99"]))"""
    result = run_python("-c", code)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "test kernel" in line and line.endswith("pip install 'refllm[cuda13]'")


def test_nvrtc_is_to_match_the_cupy_that_is_installed_and_not_the_driver(monkeypatch, tmp_path):
    pretend(monkeypatch, 13000, [75])
    (folder := tmp_path / "cupy_cuda12x-14.0.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: cupy-cuda12x\nVersion: 14.0.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert installation.nvrtc_install_command() == "pip install 'refllm[cuda12]'"


@slow
def test_a_cupy_too_new_for_the_driver_is_told_apart(complete, monkeypatch):
    if machine.probe_gpus()[0] or ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    pretend(monkeypatch, 12080, [90])
    status, (line,) = complete("-ngl", "99")
    assert status == 1 and "newer NVIDIA driver" in line and line.endswith("'refllm[cuda12]'")


@slow
def test_the_extras_are_all_that_kernels_need(tmp_path):
    """Both name packages that come only as wheels, and compiling needs no program or header besides."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, nvrtc in (("cuda12", "nvidia-cuda-nvrtc-cu12"), ("cuda13", "nvidia-cuda-nvrtc")):
        assert [line.partition(">")[0] for line in extras[extra]] == [f"cupy-{extra}x", nvrtc]
    code = """from refllm.backends.cuda import compiler, installation, weights
image = compiler.compile_source(installation.import_cupy().nvrtc, weights.INTERLEAVE.source, 75)
assert image.startswith(b"\\x7fELF")"""
    result = run_python(
        "-c", code, env={"PATH": "", "CUDA_PATH": "", "CUDA_HOME": "", "REFLLM_CACHE": tmp_path}
    )
    assert result.returncode == 0, result.stderr


@slow
def test_the_driver_is_asked_for_its_version_and_gpus(tmp_path, monkeypatch):
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=f'extern "C" {{{DRIVER}}}', text=True, check=True)
    driver = ctypes.CDLL(str(tmp_path / "driver.so"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(machine, "probe_gpus", machine.probe_gpus.__wrapped__)
    assert machine.probe_gpus() == (12080, [75, 120])
    assert installation.install_command() == "pip install 'refllm[cuda12]'"


@slow
def test_loading_and_closing_ten_times_leaks_nothing(emulate, unchecked, tiny):
    gpu, sizes = emulate(), []
    for _ in range(10):
        llm = Llama(tiny(), n_gpu_layers=-1, n_ctx=64, verbose=False)
        llm("a", max_tokens=2)
        assert gpu.used() > tiny().stat().st_size / 2
        llm.close()
        assert not gpu.allocations and not gpu.objects
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[2] < 2 * tiny().stat().st_size
    with pytest.raises(BackendError, match="closed"):
        llm("a")
