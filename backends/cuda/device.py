"""One GPU: memory, copies, launches and graphs. With `compiler.py`, this holds every call to CuPy.

They are CuPy's thin wrappers of the CUDA calls of the same names, which take plain integers. So the tests can
run all of this on an emulator, and pass the very same arguments to the real CuPy, which checks their types.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends.cuda import installation
from refllm.backends.cuda.compiler import Kernel, KernelSource, compile_source
from refllm.backends.gpu import OutOfGpuMemory, UnusableGpu, size_text
from refllm.errors import BackendError

_OUT_OF_MEMORY = 2  # in the runtime and in the driver
_INSUFFICIENT_DRIVER = 35

_modules: dict[tuple[Any, int, KernelSource], int] = {}  # they are small, and stay loaded
_garbage: list[Callable[[], None]] = []
_capturing = threading.Lock()  # freeing waits for the whole GPU, which is forbidden during a capture


@dataclass(eq=False)
class Handle:
    """An address on the GPU, or a graph. What it names is released when the last reference goes."""

    value: int
    owner: Any  # keeps the device, or the block that this is part of

    def at(self, offset: int) -> "Handle":
        return Handle(self.value + offset, self)


@dataclass(eq=False)
class Pinned:
    """Page-locked host memory, which the GPU copies by itself. Touch it only within `Device.current`."""

    address: int
    bytes: memoryview
    owner: "Device"


@dataclass(frozen=True)
class Call:
    """A launch that is ready for the driver."""

    kernel: Kernel
    blocks: int
    threads: int
    argument: np.ndarray  # one struct, passed by value
    launches: Sequence[Any] = ()  # that it was made of, for profiles


class Device:
    """Work goes to one stream, so it is done in order. Any thread may call."""

    def __init__(self, index: int) -> None:
        archs = installation.gpu_architectures()
        if not 0 <= index < len(archs):
            raise BackendError(f"there is no GPU {index}; this machine has {len(archs)}")
        self.index = index
        self.arch = archs[index]
        if self.arch < installation.OLDEST_ARCH:
            oldest = f"sm_{installation.OLDEST_ARCH} is the oldest that works"
            raise UnusableGpu(f"GPU {index} is sm_{self.arch}, and {oldest}")
        self.cuda = installation.import_cupy()
        self._lock = threading.RLock()
        self._closed = False
        self.calls_of: weakref.WeakKeyDictionary[Handle, Sequence[Call]] = weakref.WeakKeyDictionary()
        self.substitute: Callable[[Handle], Handle] | None = None  # a profile replays graphs of its own
        self._finalizers: dict[object, weakref.finalize] = {}
        with self.current() as runtime:
            properties = runtime.getDeviceProperties(index)
            self.name = properties["name"].decode()
            self.n_processors = properties["multiProcessorCount"]
            self._stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            self._release_with(self, runtime.streamDestroy, self._stream)

    def free_bytes(self) -> int:
        with self.current() as runtime:
            return runtime.memGetInfo()[0]

    def allocate(self, nbytes: int, purpose: str = "a tensor") -> Handle:
        with self.current() as runtime:
            try:
                memory = Handle(runtime.malloc(max(nbytes, 1)), self)
            except runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                raise OutOfGpuMemory(
                    f"GPU {self.index} is out of memory: {size_text(nbytes)} is needed for {purpose}, "
                    f"and {size_text(self.free_bytes())} is free"
                ) from None
            self._release_with(memory, runtime.free, memory.value)
        return memory

    def allocate_pinned(self, nbytes: int) -> Pinned:
        with self.current() as runtime:
            address = runtime.hostAlloc(max(nbytes, 1), runtime.hostAllocDefault)

            def free(address: int) -> None:
                runtime.deviceSynchronize()  # an interrupted step may have left a copy under way
                runtime.freeHost(address)

            pinned = Pinned(
                address, memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B"), self
            )
            self._release_with(pinned, free, address)
        return pinned

    def zero(self, memory: Handle, nbytes: int) -> None:
        with self.current() as runtime:
            runtime.memsetAsync(memory.value, 0, nbytes, self._stream)

    def upload(self, memory: Handle, array: np.ndarray) -> None:
        assert array.flags.c_contiguous
        self._copy(memory.value, array.ctypes.data, array.nbytes, self.cuda.runtime.memcpyHostToDevice)
        self.wait()

    def download(self, array: np.ndarray, memory: Handle) -> None:
        """Waits for all work so far."""
        assert array.flags.c_contiguous and array.flags.writeable
        self._copy(array.ctypes.data, memory.value, array.nbytes, self.cuda.runtime.memcpyDeviceToHost)
        self.wait()

    def copy(self, target: Handle, source: Handle, nbytes: int) -> None:
        self._copy(target.value, source.value, nbytes, self.cuda.runtime.memcpyDeviceToDevice)

    def wait(self) -> None:
        with self.current():
            self.synchronize()

    def run(self, calls: Sequence[Call]) -> None:
        with self.current():
            self._launch(calls, self._functions(calls))

    def capture(self, calls: Sequence[Call]) -> Handle:
        """A graph of these launches, with their arguments frozen. Nothing runs yet."""
        with self.current() as runtime:
            functions = self._functions(calls)  # loading a module is not allowed during a capture
            with _capturing:
                runtime.streamBeginCapture(self._stream, runtime.streamCaptureModeRelaxed)
                try:
                    self._launch(calls, functions)
                except BaseException:
                    with contextlib.suppress(runtime.CUDARuntimeError):
                        runtime.graphDestroy(runtime.streamEndCapture(self._stream))
                    raise
                template = runtime.streamEndCapture(self._stream)
            try:
                graph = Handle(runtime.graphInstantiate(template), self)
            finally:
                runtime.graphDestroy(template)
            self._release_with(graph, runtime.graphExecDestroy, graph.value)
        self.calls_of[graph] = calls
        _collect_garbage()
        return graph

    # The calls of a step. They are made within one `current`, as the GPU waits while the host enters it.

    def start_upload(self, memory: Handle, source: Pinned, nbytes: int) -> None:
        """The source must stay as it is until the stream has been waited for."""
        runtime = self.cuda.runtime
        runtime.memcpyAsync(memory.value, source.address, nbytes, runtime.memcpyHostToDevice, self._stream)

    def replay(self, graph: Handle) -> None:
        graph = self.substitute(graph) if self.substitute else graph
        self.cuda.runtime.graphLaunch(graph.value, self._stream)

    def start_download(self, target: Pinned, memory: Handle, nbytes: int) -> None:
        """The target may be read once the stream has been waited for."""
        runtime = self.cuda.runtime
        runtime.memcpyAsync(target.address, memory.value, nbytes, runtime.memcpyDeviceToHost, self._stream)

    def synchronize(self) -> None:
        self.cuda.runtime.streamSynchronize(self._stream)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for finalizer in reversed(list(self._finalizers.values())):
                finalizer()

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        with self.current() as runtime:
            if nbytes:
                runtime.memcpyAsync(target, source, nbytes, direction, self._stream)

    def _functions(self, calls: Sequence[Call]) -> dict[Kernel, int]:
        functions = {}
        for kernel in dict.fromkeys(call.kernel for call in calls):
            key = self.cuda, self.index, kernel.source
            if key not in _modules:
                image = compile_source(self.cuda.nvrtc, kernel.source, self.arch)
                _modules[key] = self.cuda.driver.moduleLoadData(image)
            functions[kernel] = self.cuda.driver.moduleGetFunction(_modules[key], kernel.name)
        return functions

    def _launch(self, calls: Sequence[Call], functions: dict[Kernel, int]) -> None:
        for call in calls:
            arguments = np.array([call.argument.ctypes.data], np.uintp)  # a pointer to each of them
            shape = call.blocks, 1, 1, call.threads, 1, 1
            self.cuda.driver.launchKernel(
                functions[call.kernel], *shape, 0, self._stream, arguments.ctypes.data, 0
            )

    @contextlib.contextmanager
    def current(self) -> Iterator[Any]:
        """Make this the calling thread's GPU, keep other threads off it, and turn CuPy's errors into ours."""
        runtime = self.cuda.runtime
        with self._lock:
            if self._closed:
                raise BackendError("the cuda backend has been closed")
            try:
                runtime.setDevice(self.index)
                yield runtime
            except (runtime.CUDARuntimeError, self.cuda.driver.CUDADriverError) as error:
                if error.status == _INSUFFICIENT_DRIVER:
                    advice = f"uninstall CuPy and run: {installation.install_command()}"
                    raise BackendError(f"this CuPy needs a newer NVIDIA driver; {advice}") from error
                kind = OutOfGpuMemory if error.status == _OUT_OF_MEMORY else BackendError
                raise kind(f"GPU {self.index} failed: {error}") from error

    def _release_with(self, owner: object, release: Callable[[int], None], value: int) -> None:
        runtime = self.cuda.runtime
        driver = self.cuda.driver
        index = self.index
        finalizers = self._finalizers
        key = object()

        def free() -> None:
            # Python may collect garbage in the middle of another GPU's work, so that one stays current.
            # Going back with setDevice would open GPU 0, and take its memory, in a thread that had no GPU.
            with contextlib.suppress(runtime.CUDARuntimeError, driver.CUDADriverError):  # a fault, or a fork
                current = driver.ctxGetCurrent()
                runtime.setDevice(index)
                try:
                    release(value)
                finally:
                    driver.ctxSetCurrent(current)

        def finalize() -> None:
            del finalizers[key]
            _garbage.append(free)
            _collect_garbage()

        finalizers[key] = weakref.finalize(owner, finalize)
        finalizers[key].atexit = False


def _collect_garbage() -> None:
    if _capturing.acquire(blocking=False):
        try:
            while _garbage:
                _garbage.pop(0)()
        finally:
            _capturing.release()
