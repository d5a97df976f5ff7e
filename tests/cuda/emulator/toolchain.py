"""`cupy.cuda.nvrtc` with g++ behind it. An image is a shared library."""

import ctypes
import hashlib
import platform
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from refllm.machine import cache_dir

HERE = Path(__file__).parent
GXX = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-fno-exceptions"]
KERNEL_FLAGS = [
    *("-O1", "-fno-math-errno", "-fno-semantic-interposition", "-Wl,-Bsymbolic", "-nostdlib", "-lm", "-lgcc"),
    # On a GPU a misaligned access is fatal, a bad index of a shared array silent, and shifts don't wrap.
    *("-fsanitize=alignment,bounds-strict,shift-exponent", "-fsanitize-undefined-trap-on-error"),
    # NVRTC fuses a * b + c where it can, and our tolerances must bear that.
    *("-ffp-contract=fast", "-fexpensive-optimizations"),
    *(("-mfma", "-mf16c") if platform.machine() == "x86_64" else ()),
]


@cache
def fingerprint():
    files = (HERE / name for name in ("cuda.h", "fibers.h", "fibers.cpp", "toolchain.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


@cache
def scheduler():
    path = cache_dir("cuda") / f"fibers-{fingerprint()}.so"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = path.with_suffix(".partial")
            subprocess.run([*GXX, "-O2", "-fno-plt", HERE / "fibers.cpp", "-o", partial], check=True)
            partial.replace(path)
    library = ctypes.PyDLL(str(path), ctypes.RTLD_GLOBAL)  # keeping the GIL lets one kernel run at a time
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.launch.argtypes = [pointer, pointer, number, number, ctypes.c_bool, pointer, ctypes.c_size_t]
    return library


@cache
def load(image):
    scheduler()
    with tempfile.NamedTemporaryFile(suffix=".so", dir=cache_dir("cuda")) as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)


class Nvrtc:
    class NVRTCError(RuntimeError):
        pass

    def __init__(self):
        self.programs = []

    def getVersion(self):
        return 13, f"emulated {fingerprint()}"

    def getSupportedArchs(self):
        return (61, 75, 80, 89, 90, 120)

    def createProgram(self, src, name, headers, include_names):
        self.programs.append({"text": src, "log": ""})
        return len(self.programs) - 1

    def compileProgram(self, prog, options):
        program = self.programs[prog]
        kernels = re.findall(r"^KERNEL\((\w+), \w+, ([^,)]+)", program["text"], re.MULTILINE)
        text = program["text"] + "".join(f"EXPORT({name}, {threads})\n" for name, threads in kernels)
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "kernels.so"
            command = [*GXX, "-include", HERE / "cuda.h", "-x", "c++", "-", *KERNEL_FLAGS, "-o", library]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
            program["log"] = done.stderr
            if done.returncode:
                raise self.NVRTCError(done.stderr)
            program["image"] = library.read_bytes()

    def getCUBIN(self, prog):
        return self.programs[prog]["image"]

    def getPTX(self, prog):
        return self.programs[prog]["image"]

    def getProgramLog(self, prog):
        return self.programs[prog]["log"]

    def destroyProgram(self, prog):
        self.programs[prog].clear()
