"""A driver that does nothing, for rehearsing with models of a true size. Whatever is downloaded is zeros."""

import ctypes
import itertools

from tests.cuda.emulator.machine import Machine
from tests.cuda.emulator.toolchain import Nvrtc


class IdleMachine(Machine):
    """It keeps the emulator's rules for streams and capture, and counts memory without taking any."""

    def __init__(self, archs=(90,), memory=(80 << 30,)):
        super().__init__(archs, memory)
        self.nvrtc = IdleNvrtc()
        self.sizes = {}
        self._addresses = itertools.count(1 << 56, 1 << 40)

    def used(self, gpu=0):
        return sum(size for owner, size in list(self.sizes.values()) if owner == gpu)

    def getDeviceProperties(self, device):
        return super().getDeviceProperties(device) | {"name": b"a driver that does nothing"}

    def malloc(self, size):
        if size > self.memGetInfo()[0]:
            raise self.CUDARuntimeError(2, "out of memory")
        self.sizes[address := next(self._addresses)] = self.getDevice(), size
        return address

    def free(self, ptr):
        del self.sizes[ptr]

    def memcpyAsync(self, dst, src, size, kind, stream):
        if kind == self.memcpyDeviceToHost:
            ctypes.memset(dst, 0, size)

    def _nothing(self, *arguments):
        return 1

    memsetAsync = moduleLoadData = moduleGetFunction = launchKernel = _nothing


class IdleNvrtc(Nvrtc):
    def getVersion(self):
        return 13, "that compiles nothing"

    def compileProgram(self, prog, options):
        self.programs[prog]["image"] = b""
