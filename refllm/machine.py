"""What this process may use: cores, memory, GPUs and a folder for cached files."""

import atexit
import contextlib
import ctypes
import gc
import math
import os
import re
import shutil
import struct
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Self

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
DEVICES = Path("/sys/devices")
DEVICE_FILES = Path("/dev")
NO_GPU = "there is no usable GPU"
_MAJOR, _MINOR = 75, 76  # the NVIDIA driver's numbers for the attributes of the compute capability


def usable_cores() -> int:
    """Physical performance cores, limited by CPU affinity and a container's (cgroup) quota."""
    limits = [_performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits))


def _performance_cores() -> int:
    """Of a processor that has efficiency cores too. 0 if the system does not tell them apart."""
    if sys.platform == "darwin":
        return sysctl("hw.perflevel0.physicalcpu")
    if sys.platform == "win32":
        classes = _efficiency_classes(_windows_core_records())
        return classes.count(max(classes)) if len(set(classes)) > 1 else 0
    return _linux_performance_cores()


def _linux_performance_cores() -> int:
    """Among the CPUs that affinity allows. Intel lists its P-cores, and Arm gives each core a capacity."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    folders = {cpu: DEVICES / f"system/cpu/cpu{cpu}" for cpu in allowed}
    fast = _cpu_list(DEVICES / "cpu_core/cpus")
    if not fast:
        capacity = {cpu: sum(_numbers(folder / "cpu_capacity")) for cpu, folder in folders.items()}
        largest = max(capacity.values(), default=0)
        fast = {cpu for cpu in folders if 2 * capacity[cpu] > largest}
    siblings = (_cpu_list(folders[cpu] / "topology/thread_siblings_list") for cpu in fast & folders.keys())
    return len({min(cpus) for cpus in siblings if cpus})


def _cpu_list(path: Path) -> set[int]:
    """The numbers in a file such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _windows_core_records() -> bytes:
    """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each physical core."""
    ask = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx
    size = ctypes.c_uint32()
    ask(0, None, ctypes.byref(size))  # 0 is RelationProcessorCore
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(0, records, ctypes.byref(size)) else b""


def _efficiency_classes(records: bytes) -> list[int]:
    """Of each core. The highest class is the fastest."""
    classes = []
    offset = 0
    while offset < len(records):
        _relationship, size, _flags, efficiency_class = struct.unpack_from("<IIBB", records, offset)
        classes.append(efficiency_class)
        offset += size
    return classes


def sysctl(name: str) -> int:
    """A number that macOS knows by this name, or 0."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ask = ctypes.CDLL(None).sysctlbyname
    ask(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def usable_memory() -> int:
    """Bytes of RAM, or a container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory"):
        limits += _memory_limits(folder)
    return min(limits)


def free_memory() -> int:
    """Bytes that this process could still take. The page cache counts as free, since it can be evicted."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
        limits += [limit - int(used[1] if used else 0) for limit in _memory_limits(folder)]
    return max(0, min(limits))


def peak_memory() -> int:
    """Peak resident set size (RSS) in bytes, mapped files included."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if match := re.search(r"VmHWM:\s*(\d+) kB", _read(Path("/proc/self/status"))):
        return 1024 * int(match[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory() -> None:
    """Restart the peak RSS measurement. Only Linux can."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


@cache
def probe_gpus() -> tuple[int, list[int]]:
    """The NVIDIA driver's CUDA version, such as 13000, and each GPU's architecture, such as 75.

    It asks the driver itself, so a machine with no GPU never waits for CuPy to be imported.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0, []

    def ask(function: Any, *arguments: int) -> int:
        answer = ctypes.c_int()
        return 0 if function(ctypes.byref(answer), *arguments) else answer.value

    if driver.cuInit(0):
        return 0, []
    gpus = [ask(driver.cuDeviceGet, index) for index in range(ask(driver.cuDeviceGetCount))]
    attribute = driver.cuDeviceGetAttribute
    archs = [10 * ask(attribute, _MAJOR, gpu) + ask(attribute, _MINOR, gpu) for gpu in gpus]
    return ask(driver.cuDriverGetVersion), archs


def has_graphics_device() -> bool:
    """Whether to ask a graphics driver for GPUs, which takes time. Only Linux shows that there are none."""
    names = ("dri/renderD*", "nvidia[0-9]*", "dxg", "mali[0-9]*")  # dxg is WSL's
    return sys.platform != "linux" or any(any(DEVICE_FILES.glob(name)) for name in names)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many lasting objects, as importing and compiling do: it is a tenth faster."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        if not gc.get_freeze_count():  # move them to the oldest generation, without three scans on the way
            gc.freeze()
            gc.unfreeze()


def cache_dir(name: str) -> Path:
    """A writable folder under REFLLM_CACHE or the user's cache; failing that, one that lasts until exit."""
    try:
        root = os.environ.get("REFLLM_CACHE") or (
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refllm"
        )
        folder = Path(root) / name
        folder.mkdir(parents=True, exist_ok=True)
        # On Windows, `tempfile` would try name after name for hours in a folder that it may not write to.
        (probe := folder / f".{os.urandom(8).hex()}").touch()
        probe.unlink()
    except (OSError, RuntimeError):  # Path.home() raises RuntimeError for a user with no home
        folder = _private_folder() / name
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="refllm-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # a forked child leaves it to its parent
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _cgroup_folders(controller: str) -> list[Path]:
    """This process's control group and its ancestors, in the version 1 or version 2 hierarchy."""
    folders = []
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            folders += [CGROUP_ROOT / controllers / part for part in (relative, *relative.parents)]
    return folders


def _memory_limits(folder: Path) -> list[int]:
    return _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")


def _numbers(path: Path) -> list[int]:
    """The numbers in a control file; "max" and -1, which mean no limit, are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class Closing:
    """For what holds threads or memory: a `with` block closes it."""

    close: Callable[[], None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_fork_handlers: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def after_fork(owner: Any, handler: Callable[[Any], None]) -> None:
    """Call `handler(owner)` in each forked child, where locks that other threads held would stay held."""
    _fork_handlers[owner] = handler


def _run_fork_handlers() -> None:
    for owner, handler in list(_fork_handlers.items()):
        handler(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_fork_handlers)
