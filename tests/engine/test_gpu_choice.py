"""Which GPU backend and which of its devices a model gets, with made-up ones in place of the real ones."""

import json
import logging
import sys
import types
from importlib.machinery import ModuleSpec

import pytest

from refllm import Llama, backends, machine
from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import Backend, SelfCheckFailed, UnusableGpu
from refllm.cli.main import main
from refllm.engine import offload
from refllm.errors import BackendError, InvalidInputError
from refllm.files import open_model
from tests.outside import run_python
from tests.tiny_models import tiny_model

CPU_BANDWIDTH = 40e9


class MadeUp(Backend):
    is_gpu = True
    kinds = ()
    fault = None
    bandwidth = None
    measured = 0

    @classmethod
    def devices(cls):
        return ["made up" for kind in cls.kinds]

    @classmethod
    def device_kind(cls, index):
        return cls.kinds[index]

    @classmethod
    def open_device(cls, index, threads=None, checked=True):
        if cls.fault:
            raise cls.fault
        backend = cls(threads)
        backend.label = f"{cls.name}{index}"
        return backend

    def free_bytes(self):
        return 1 << 30

    def read_bandwidth(self):
        type(self).measured += 1
        return self.bandwidth


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("choice") / "tiny.gguf", n_layers=2))


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Call it with the kinds of each backend's devices. It returns the two classes."""
    monkeypatch.delenv("REFLLM_WEBGPU")
    monkeypatch.setattr(offload, "MARGIN", 0)
    monkeypatch.setattr(machine, "cache_dir", lambda name: tmp_path)
    monkeypatch.setattr(machine, "has_graphics_device", lambda: True)
    monkeypatch.setattr("refllm.backends.cpu.bandwidth.read_bandwidth", lambda threads: CPU_BANDWIDTH)

    def install(name, **attributes):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        vars(module).update(attributes, __spec__=ModuleSpec(name, None))

    def machine_with(cuda=(), webgpu=()):
        nvidia = type("Cuda", (MadeUp,), {"name": "cuda", "kinds": cuda})
        portable = type("WebGpu", (MadeUp,), {"name": "webgpu", "kinds": webgpu})
        monkeypatch.setattr(machine, "probe_gpus", lambda: (13000, [90] * len(cuda)))
        monkeypatch.setattr("refllm.backends.cuda.CudaBackend", nvidia)
        install("wgpu")
        install("refllm.backends.webgpu", WebGpuBackend=portable)
        return nvidia, portable

    return machine_with


def placed(file, **options):
    with load_runner(file, LoadOptions(threads=1, n_ctx=64, n_batch=4, **options)) as runner:
        return " ".join(getattr(stage.backend, "label", stage.backend.name) for stage in runner.stages)


D, I, S = "discrete", "integrated", "software"  # noqa: E741


@pytest.mark.parametrize(
    ("cuda", "webgpu", "options", "expected"),
    [
        ([D], [D], {}, "cuda0"),
        ([], [I, D, S], {}, "webgpu1"),
        ([], [D, I, D], {"tensor_split": [1, 1]}, "webgpu0 webgpu2"),
        ([], [I, S], {"n_gpu_layers": 1}, "cpu webgpu0"),
        ([], [I, S], {"backend": "webgpu"}, "webgpu0"),
        ([], [S], {}, "cpu"),
        ([], [S], {"n_gpu_layers": 99}, "cpu"),
        ([], [S], {"backend": "webgpu"}, "webgpu0"),
        ([D], [D, S], {"device": "WebGPU1"}, "webgpu1"),
        ([D, D], [], {"device": "CUDA1,CUDA0", "tensor_split": [1, 1]}, "cuda1 cuda0"),
        ([D, D], [], {"device": ["CUDA1"], "backend": "reference", "n_gpu_layers": 1}, "reference cuda1"),
        ([D], [D], {"device": "none", "n_gpu_layers": 99}, "cpu"),
        ([D], [D], {"device": "CUDA0", "n_gpu_layers": 0}, "cpu"),
    ],
    ids=str,
)
def test_the_device_that_is_chosen(pretend, file, cuda, webgpu, options, expected):
    pretend(cuda, webgpu)
    assert placed(file, **options) == expected


@pytest.mark.parametrize("fault", [BackendError("no CuPy"), UnusableGpu("too old")], ids=str)
@pytest.mark.parametrize("layers", ["auto", 99])
def test_webgpu_takes_over_from_a_cuda_that_cannot_start(pretend, file, caplog, fault, layers):
    pretend([D], [D])[0].fault = fault
    assert placed(file, n_gpu_layers=layers) == "webgpu0"
    assert caplog.messages == [f"{fault}; trying webgpu"]


def test_nothing_takes_over_from_a_named_gpu_or_a_wrong_answer(pretend, file):
    cuda, _ = pretend([D], [D])
    cuda.fault = BackendError("no CuPy")
    for options in ({"backend": "cuda"}, {"device": "CUDA0"}):
        with pytest.raises(BackendError, match="no CuPy"):
            placed(file, **options)
    cuda.fault = SelfCheckFailed("wrong")
    with pytest.raises(SelfCheckFailed):
        placed(file)


@pytest.mark.parametrize(("ratio", "expected"), [(0, "cpu"), (0.5, "cpu"), (1.1, "cpu"), (2, "webgpu0")])
def test_auto_takes_an_integrated_gpu_only_if_it_is_faster(pretend, file, tmp_path, ratio, expected):
    _, webgpu = pretend(webgpu=[I])
    webgpu.bandwidth = ratio * CPU_BANDWIDTH or None
    assert placed(file, n_gpu_layers="all") == "webgpu0" and webgpu.measured == 0
    assert placed(file) == placed(file) == expected and webgpu.measured == 1
    (kept,) = tmp_path.glob("*.json")
    kept.write_text("[1")
    assert placed(file) == expected and webgpu.measured == 2


def test_the_variable_that_keeps_these_tests_on_the_cpu(pretend, file, monkeypatch):
    pretend(webgpu=[D])
    monkeypatch.setenv("REFLLM_WEBGPU", "0")
    assert (placed(file, n_gpu_layers=99), placed(file, backend="webgpu")) == ("cpu", "webgpu0")


def test_a_mac_without_the_extra_is_told_how_to_get_it(pretend, file, monkeypatch, caplog):
    pretend()
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    with caplog.at_level(logging.WARNING):
        assert placed(file) == "cpu" and not caplog.messages
    with Llama(file.path, n_gpu_layers=100, n_ctx=64, n_threads=1, verbose=False) as llm:
        assert llm("a", max_tokens=1)["usage"]["completion_tokens"] == 1
    (message,) = caplog.messages
    assert 'pip install "refllm[webgpu]"' in message and message.endswith("running on the CPU")
    with pytest.raises(BackendError, match=r'pip install "refllm\[webgpu\]"'):
        placed(file, backend="webgpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "Vulkan0"}, "no device 'Vulkan0'; --list-devices"),
        ({"device": "cpu0"}, "no device 'cpu0'"),
        ({"device": ""}, "no device ''"),
        ({"device": "none,CUDA0"}, "no device 'none'"),
        ({"device": 0}, "must be names"),
        ({"device": "CUDA2"}, "no device CUDA2; choose from CUDA0, CUDA1"),
        ({"device": "CUDA0,cuda0"}, "different ones of one backend"),
        ({"device": "CUDA1,WEBGPU0"}, "different ones of one backend"),
        ({"device": "CUDA0", "backend": "webgpu"}, "cannot run with --device CUDA0"),
        ({"device": "none", "backend": "cuda"}, "cannot run with --device none"),
        ({"device": "CUDA1", "tensor_split": [1, 1]}, "the number of GPUs is 1"),
    ],
    ids=str,
)
def test_bad_devices_are_refused(pretend, file, options, message):
    pretend([D, D], [D])
    with pytest.raises(InvalidInputError, match=message):
        placed(file, **options)


@pytest.mark.parametrize("command", ["completion", "serve", "bench"])
def test_devices_are_listed(pretend, capsys, command):
    pretend([D], [I, S])[0].fault = BackendError("no CuPy")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--list-devices"])
    assert capsys.readouterr().out.splitlines() == [
        "Available devices:",
        "  CUDA0: made up (discrete, not usable: no CuPy)",
        "  WEBGPU0: made up (integrated, 1.00 GiB free)",
        "  WEBGPU1: made up (software, 1.00 GiB free)",
    ]


def test_the_commands_take_a_device(pretend, file, capsys):
    pretend([D], [D])
    common = ["-m", str(file.path), "-t", "1"]
    assert main(["completion", *common, "-p", "a", "-n", "1", "-c", "64", "-dev", "WEBGPU0"]) == 0
    assert "webgpu" in capsys.readouterr().err
    flags = "-dev auto,webgpu0,none -p 1 -n 0 -r 1 -o json"
    assert main(["bench", *common, *flags.split()]) == 0
    assert [record["backends"] for record in json.loads(capsys.readouterr().out)] == ["cuda", "webgpu", "cpu"]


def test_doctor_leaves_a_software_adapter_alone(pretend, capsys):
    pretend(webgpu=[S])
    assert main(["doctor", "-t", "1"]) == 0
    assert f"webgpu         not usable: {machine.NO_GPU}" in capsys.readouterr().out


def test_linux_shows_its_gpus_as_device_files(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    (tmp_path / "dri").mkdir()
    (tmp_path / "dri/card0").touch()  # a server's text console has only this
    assert not machine.has_graphics_device()
    (tmp_path / "dri/renderD128").touch()
    assert machine.has_graphics_device()


@pytest.mark.slow
def test_a_machine_with_no_gpu_imports_no_gpu_backend(file):
    code = f"""import sys
from refllm import Llama, machine
machine.has_graphics_device = lambda: False
Llama({str(file.path)!r}, n_gpu_layers=100, n_threads=1)
assert not [name for name in sys.modules if any(word in name for word in ("wgpu", "webgpu", "cupy"))]"""
    assert (result := run_python("-c", code, env={"REFLLM_WEBGPU": "1"})).returncode == 0, result.stderr
