"""The parts of `cupy.cuda.runtime` and `cupy.cuda.driver` that the backend calls, with CUDA's rules."""

import ctypes
import inspect
import itertools
import threading
from dataclasses import dataclass, field

import numpy as np

from tests.cuda.emulator import toolchain
from tests.cuda.emulator.memory import Allocation

FAULTS = {
    1: "illegal address",
    2: "misaligned address, or shift or index out of range",
    3: "lanes wait for ever",
}


class CudaError(RuntimeError):
    def __init__(self, status, reason):
        super().__init__(reason)
        self.status = status


class Entry(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("run", "bytes", "max_threads", "shared", "shared_stop")]


@dataclass
class Stream:
    gpu: int
    captured: list | None = None
    copies: list = field(default_factory=list)  # to or from the host, and not yet waited for


@dataclass
class HostCopy:
    """Until the stream is waited for, the host's side must hold `expected`. A download then arrives."""

    address: int
    expected: bytes
    arriving: bytes = b""

    def overlaps(self, address, nbytes):
        return address < self.address + len(self.expected) and self.address < address + nbytes

    def finish(self):
        unchanged = ctypes.string_at(self.address, len(self.expected)) == self.expected
        assert unchanged, "host memory was written while a copy was under way"
        ctypes.memmove(self.address, self.arriving, len(self.arriving))


class Listener:
    def __init__(self, machine, module, calls):
        self._machine, self._module, self._calls = machine, module, calls

    def __getattr__(self, name):
        found = getattr(self._machine, name)

        def call(*arguments):
            self._calls.append((name, arguments, self._module))
            return found(*arguments)

        return call if inspect.ismethod(found) else found


class Machine:
    """It serves as both modules. `backwards` reverses the order of blocks and of threads."""

    CUDARuntimeError = CUDADriverError = CudaError
    memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice = 1, 2, 3
    streamNonBlocking, streamCaptureModeRelaxed = 1, 2
    hostAllocDefault = 0

    def __init__(self, archs=(90,), memory=(8 << 30,), backwards=False, processors=132):
        self.archs, self.backwards, self.processors = list(archs), backwards, processors
        self.capacity = list(memory) * (len(archs) // len(memory))
        self.runtime = self.driver = self
        self.nvrtc = toolchain.Nvrtc()
        self.allocations, self.objects, self.functions = {}, {}, {}
        self.pinned = {}
        self.opened = set()  # the GPUs that have a context, which takes hundreds of MB
        self._numbers, self._thread = itertools.count(1), threading.local()

    def install(self, monkeypatch):
        """Make this the machine that refllm finds."""
        from refllm.backends.cuda import installation

        monkeypatch.setattr("refllm.machine.probe_gpus", lambda: (13000, self.archs))
        monkeypatch.setattr(installation, "import_cupy", lambda: self)
        return self

    def listen(self):
        """A list that gets each call from now on, as its name, its arguments and its module's name."""
        calls = []
        self.runtime, self.driver = (Listener(self, module, calls) for module in ("runtime", "driver"))
        return calls

    def used(self, gpu=0):
        return sum(one.nbytes for one in list(self.allocations.values()) if one.gpu == gpu)

    def getDevice(self):
        return max(self.ctxGetCurrent() - 1, 0)

    def setDevice(self, device):
        assert 0 <= device < len(self.archs)
        self.opened.add(device)
        self._thread.context = device + 1

    def ctxGetCurrent(self):
        return getattr(self._thread, "context", 0)

    def ctxSetCurrent(self, ctx):
        assert not ctx or ctx - 1 in self.opened
        self._thread.context = ctx

    def getDeviceProperties(self, device):
        return {"name": b"Emulated GPU", "multiProcessorCount": self.processors}

    def memGetInfo(self):
        gpu = self.getDevice()
        return self.capacity[gpu] - self.used(gpu), self.capacity[gpu]

    def malloc(self, size):
        self._not_capturing()
        if size > self.memGetInfo()[0]:
            raise CudaError(2, "out of memory")
        allocation = Allocation(size, self.getDevice())
        self.allocations[allocation.address] = allocation
        return allocation.address

    def free(self, ptr):
        self._not_capturing()
        assert self.allocations.pop(ptr).gpu == self.getDevice()

    def hostAlloc(self, size, flags):
        self._not_capturing()
        assert size > 0 and flags == self.hostAllocDefault
        allocation = Allocation(size, self.getDevice())
        self.pinned[allocation.address] = self.objects[allocation.address] = allocation
        return allocation.address

    def freeHost(self, ptr):
        self._not_capturing()
        allocation = self.pinned[ptr]
        copies = [copy for stream in self._streams() for copy in stream.copies]
        assert not any(copy.overlaps(ptr, allocation.nbytes) for copy in copies), "a copy is under way"
        assert allocation.intact()
        del self.pinned[ptr], self.objects[ptr]

    def is_pinned(self, address, nbytes):
        return any(one.holds(address, nbytes) for one in list(self.pinned.values()))

    def memcpyAsync(self, dst, src, size, kind, stream):
        """Kernels run at once, but the host's side of a copy is in use until the stream is waited for."""
        assert self._own(stream).captured is None, "a graph would keep the host's address"
        for address, on_device in (
            (dst, kind != self.memcpyDeviceToHost),
            (src, kind != self.memcpyHostToDevice),
        ):
            assert bool(self._allocation(address, size)) == on_device
        copies = self.objects[stream].copies
        if kind == self.memcpyDeviceToHost:
            assert not any(copy.overlaps(dst, size) for copy in copies), "another copy is under way there"
            ctypes.memset(dst, 0xFF, size)  # NaN, for whoever reads it too soon
            copies.append(HostCopy(dst, b"\xff" * size, ctypes.string_at(src, size)))
            return
        if kind == self.memcpyHostToDevice:
            copies.append(HostCopy(src, ctypes.string_at(src, size)))
        ctypes.memmove(dst, src, size)

    def memsetAsync(self, ptr, value, size, stream):
        assert self._own(stream).captured is None and self._allocation(ptr, size)
        ctypes.memset(ptr, value, size)

    def streamCreateWithFlags(self, flags):
        assert flags == self.streamNonBlocking, "a blocking stream's capture is ended by others' work"
        return self._new(Stream(self.getDevice()))

    def streamDestroy(self, stream):
        del self.objects[stream]

    def streamSynchronize(self, stream):
        assert self._own(stream).captured is None
        self._finish_copies(self.objects[stream])

    def deviceSynchronize(self):
        self._not_capturing()
        for stream in self._streams():
            if stream.gpu == self.getDevice():
                self._finish_copies(stream)

    def streamBeginCapture(self, stream, mode):
        assert self._own(stream).captured is None
        self.objects[stream].captured = []

    def streamEndCapture(self, stream):
        launches, self.objects[stream].captured = self._own(stream).captured, None
        return self._new(launches)

    def graphInstantiate(self, graph):
        return self._new(tuple(self.objects[graph]))

    def graphDestroy(self, graph):
        assert isinstance(self.objects.pop(graph), list)

    def graphExecDestroy(self, graphExec):
        assert isinstance(self.objects.pop(graphExec), tuple)

    def graphLaunch(self, graphExec, stream):
        assert self._own(stream).captured is None and isinstance(self.objects[graphExec], tuple)
        for launch in self.objects[graphExec]:
            self._run(*launch)

    def moduleLoadData(self, image):
        self._not_capturing()
        assert self.ctxGetCurrent(), "unlike the runtime, the driver opens no GPU by itself"
        number = next(self._numbers)
        self.functions[number] = toolchain.load(image), self.getDevice()
        return number

    def moduleGetFunction(self, module, funcname):
        self._not_capturing()
        library, gpu = self.functions[module]
        entry = Entry.in_dll(library, f"{funcname}_entry")
        number = 16 * entry.run + gpu
        self.functions[number] = funcname, entry, gpu
        return number

    def launchKernel(
        self,
        f,
        grid_dim_x,
        grid_dim_y,
        grid_dim_z,
        block_dim_x,
        block_dim_y,
        block_dim_z,
        shared_mem_bytes,
        stream,
        kernel_params,
        extra,
    ):
        name, entry, gpu = self.functions[f]
        assert gpu + 1 == self.ctxGetCurrent(), "a module belongs to the GPU that it was loaded on"
        assert {grid_dim_y, grid_dim_z, block_dim_y, block_dim_z} == {1} and shared_mem_bytes == extra == 0
        blocks, threads = grid_dim_x, block_dim_x
        assert 0 < blocks < 2**31 and 0 < threads <= entry.max_threads and threads % 32 == 0
        assert entry.bytes <= 4096
        argument = ctypes.string_at(ctypes.c_size_t.from_address(kernel_params).value, entry.bytes)
        if (captured := self._own(stream).captured) is None:
            self._run(name, entry, blocks, threads, argument)
        else:
            captured.append((name, entry, blocks, threads, argument))

    def _run(self, name, entry, blocks, threads, argument):
        shared = entry.shared, entry.shared_stop - entry.shared
        status = toolchain.scheduler().launch(entry.run, argument, blocks, threads, self.backwards, *shared)
        if status:
            raise CudaError(700, f"{name}: {FAULTS[status]}")
        for word in np.frombuffer(argument, np.uint64).tolist():
            if allocation := self.allocations.get(word):
                assert allocation.gpu == self.getDevice(), f"{name} was given another GPU's memory"
                if not allocation.intact():
                    raise CudaError(700, f"{name}: wrote outside an allocation")

    def _allocation(self, address, nbytes):
        likely = self.allocations.get(address)
        found = (one for one in ([likely] if likely else list(self.allocations.values())))
        return next(
            (one for one in found if one.gpu == self.getDevice() and one.holds(address, nbytes)), None
        )

    def _own(self, stream):
        assert self.objects[stream].gpu == self.getDevice(), "a stream belongs to the GPU that it was made on"
        return self.objects[stream]

    def _new(self, thing):
        number = next(self._numbers)
        self.objects[number] = thing
        return number

    def _streams(self):
        return [thing for thing in list(self.objects.values()) if isinstance(thing, Stream)]

    def _finish_copies(self, stream):
        while stream.copies:
            stream.copies.pop(0).finish()

    def _not_capturing(self):
        assert all(stream.captured is None for stream in self._streams()), "not allowed during a capture"
