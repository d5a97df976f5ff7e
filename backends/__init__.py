"""The interface between a forward pass and the hardware, and the backends that implement it."""

import os
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec

from refllm import machine
from refllm.backends.batch import PAGE_SIZE, Batch, Span
from refllm.backends.cache import CacheSpec, LayerCache
from refllm.backends.cache_interface import CacheOf
from refllm.backends.gpu import OutOfGpuMemory, SelfCheckFailed, UnusableGpu
from refllm.backends.interface import Backend
from refllm.backends.ops import Ops, Rope
from refllm.backends.state import LayerState, StateShapes, StateSpec
from refllm.errors import BackendError, InvalidInputError, RefllmError

__all__ = [
    "PAGE_SIZE",
    "Backend",
    "Batch",
    "CacheOf",
    "CacheSpec",
    "LayerCache",
    "LayerState",
    "Ops",
    "OutOfGpuMemory",
    "Rope",
    "SelfCheckFailed",
    "Span",
    "StateShapes",
    "StateSpec",
    "UnusableGpu",
    "backend_names",
    "open_backend",
]

DEFAULT_BACKEND = "cpu"
GROUP = "refllm.backends"

# Also in pyproject.toml; repeated so that a checkout works uninstalled, and without a search at start-up.
_BUILT_IN = {
    "cpu": EntryPoint("cpu", "refllm.backends.cpu:CpuBackend", GROUP),
    "cuda": EntryPoint("cuda", "refllm.backends.cuda:CudaBackend", GROUP),
    "reference": EntryPoint("reference", "refllm.backends.reference:ReferenceBackend", GROUP),
    "webgpu": EntryPoint("webgpu", "refllm.backends.webgpu:WebGpuBackend", GROUP),
}
_BUILT_IN_GPUS = ("cuda", "webgpu")
_INSTALL_WEBGPU = 'pip install "refllm[webgpu]"'


def backend_names() -> list[str]:
    """Ours, and those that other installed packages provide."""
    return sorted({*_BUILT_IN, *entry_points(group=GROUP).names})


def open_backend(name: str | None = None, threads: int | None = None) -> Backend:
    return backend_class(name or DEFAULT_BACKEND)(threads)


def backend_class(name: str) -> type[Backend]:
    entry = _BUILT_IN.get(name.lower()) or next(
        (entry for entry in entry_points(group=GROUP) if entry.name.lower() == name.lower()), None
    )
    if entry is None:
        raise InvalidInputError(f"there is no backend {name!r}; choose from {', '.join(backend_names())}")
    if entry.name == "webgpu" and not find_spec("wgpu"):
        raise BackendError(f"wgpu is not installed; run: {_INSTALL_WEBGPU}")
    try:
        return entry.load()
    except ImportError as error:
        raise BackendError(f"backend {name!r} cannot be loaded: {error}") from error


def is_gpu_backend(name: str | None) -> bool:
    if not name or name.lower() in _BUILT_IN:
        return (name or "").lower() in _BUILT_IN_GPUS
    try:
        return getattr(backend_class(name), "is_gpu", False)
    except RefllmError:  # `open_backend` will say what is wrong
        return False


def likely_gpu_backends(in_packages: bool = True) -> Iterator[str]:
    """Those that may have a device, the best first. Looking `in_packages` imports all that others provide.

    Ours have quick tests, so that a machine without a GPU imports neither of them.
    """
    if machine.probe_gpus()[1]:
        yield "cuda"
    if _webgpu_may_serve() and find_spec("wgpu"):
        yield "webgpu"
    if in_packages:
        yield from (name for name in backend_names() if name not in _BUILT_IN and is_gpu_backend(name))


def why_no_gpu() -> str:
    if _webgpu_may_serve() and not find_spec("wgpu"):
        return f"this machine's GPU needs a package (run: {_INSTALL_WEBGPU})"
    return machine.NO_GPU


def _webgpu_may_serve() -> bool:
    return os.environ.get("REFLLM_WEBGPU") != "0" and machine.has_graphics_device()
