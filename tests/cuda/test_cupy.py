"""Our calls, held against the real CuPy. With no driver it still converts every argument before it fails."""

import inspect
import re

import numpy as np
import pytest

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends.cache_interface import CacheGroup
from refllm.backends.cuda import device
from refllm.backends.cuda.compiler import FOLDER
from refllm.files import open_model
from tests.cuda.emulator import Machine

pytestmark = pytest.mark.slow

SOURCE = "".join(path.read_text() for path in FOLDER.rglob("*.py"))
USED = sorted(set(re.findall(r"\b(runtime|driver|nvrtc)\.(\w+)", SOURCE)))


@pytest.fixture(scope="module")
def cuda():
    import cupy.cuda

    assert not cupy.cuda.is_available(), "made-up addresses must never reach a GPU"
    return cupy.cuda


@pytest.mark.parametrize(("module", "name"), USED)
def test_the_emulator_has_cupys_constants_and_signatures(cuda, module, name):
    real, emulated = (getattr(getattr(one, module), name) for one in (cuda, Machine()))
    if isinstance(real, int):
        assert real == emulated
    elif isinstance(real, type):
        assert issubclass(real, RuntimeError)
    else:  # Cython puts the signature in the docstring
        declared = re.search(r"\((.*?)\)", real.__doc__)[1]
        names = [part.split("=")[0].split()[-1] for part in declared.split(",") if part]
        assert names == list(inspect.signature(emulated).parameters)


def test_cupy_takes_the_arguments_of_every_call(cuda, emulate, unchecked, tiny):
    calls = emulate().listen()
    with load_runner(open_model(tiny("Q4_0", like="qwen35")), LoadOptions(n_ctx=64)) as runner:
        runner.logits([1, 2])
        runner.copy(CacheGroup.STATE, np.array([0]), np.array([1]))
    expected = {(m, name) for m, name in USED if m != "nvrtc" and inspect.ismethod(getattr(Machine(), name))}
    assert {(module, name) for name, _, module in calls} == expected
    for name, arguments, module in {(call[0], *map(type, call[1])): call for call in calls}.values():
        function = getattr(getattr(cuda, module), name)
        with pytest.raises(RuntimeError, match=r"(?i)driver|libcuda|no cuda-capable|initializ"):
            function(*arguments)
        for index in range(len(arguments)):  # it does look at each
            with pytest.raises(TypeError):
                function(*arguments[:index], object(), *arguments[index + 1 :])


def test_the_statuses_that_we_tell_apart(cuda):
    names = {device._OUT_OF_MEMORY: "MemoryAllocation", device._INSUFFICIENT_DRIVER: "InsufficientDriver"}
    for status, name in names.items():
        error = cuda.runtime.CUDARuntimeError(status)
        assert error.status == status and name in str(error)
