"""The interface between a forward pass and the hardware, and the backends that implement it."""

from importlib.metadata import EntryPoint, entry_points

from refllm.backends.batch import PAGE_SIZE, Batch, Span
from refllm.backends.cache import CacheSpec, LayerCache
from refllm.backends.cache_interface import CacheOf
from refllm.backends.interface import Backend
from refllm.backends.ops import Ops, Rope
from refllm.backends.state import LayerState, StateShapes, StateSpec
from refllm.errors import BackendError, InvalidInputError

__all__ = [
    "PAGE_SIZE",
    "Backend",
    "Batch",
    "CacheOf",
    "CacheSpec",
    "LayerCache",
    "LayerState",
    "Ops",
    "Rope",
    "Span",
    "StateShapes",
    "StateSpec",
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
}


def backend_names() -> list[str]:
    """Ours, and those that other installed packages provide."""
    return sorted({*_BUILT_IN, *entry_points(group=GROUP).names})


def open_backend(name: str | None = None, threads: int | None = None) -> Backend:
    name = name or DEFAULT_BACKEND
    entry = _BUILT_IN.get(name.lower()) or next(
        (entry for entry in entry_points(group=GROUP) if entry.name.lower() == name.lower()), None
    )
    if entry is None:
        raise InvalidInputError(f"there is no backend {name!r}; choose from {', '.join(backend_names())}")
    try:
        backend_class = entry.load()
    except ImportError as error:
        raise BackendError(f"backend {name!r} cannot be loaded: {error}") from error
    return backend_class(threads)
