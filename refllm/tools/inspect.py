"""What a model file holds, whether refllm can run it, and the memory that would take.

Only the header and the small tensors are read. Counterpart: gguf-dump, and llama.cpp's loading log.
"""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from refllm.api.loading import DEFAULT_CONTEXT
from refllm.backends import PAGE_SIZE, CacheSpec, open_backend
from refllm.backends.cache import CACHE_TYPES
from refllm.backends.cache_interface import CacheGroup, owned_specs
from refllm.engine.capacity import CacheCapacity, ContextParams
from refllm.errors import InvalidInputError, RefllmError
from refllm.files import ModelFile, TensorEntry, open_model
from refllm.files.opening import ModelSource
from refllm.files.values import describe
from refllm.models import Model, load_model
from refllm.quant.display import Table, printable
from refllm.text import Tokenizer

__all__ = ["Inspection", "Memory", "inspect_model"]

_ITEMS_SHOWN = 6
_CHARACTERS_SHOWN = 72


@dataclass(frozen=True)
class Memory:
    """For one sequence. Python and the activations come on top."""

    n_ctx: int
    weight_bytes: int
    cache_bytes: int
    is_estimate: bool  # we cannot run the model, so the KV cache is sized as if it had plain attention

    def __str__(self) -> str:
        weights = self.weight_bytes / 2**20
        cache = self.cache_bytes / 2**20
        total = f"{weights + cache:,.1f} MiB: weights {weights:,.1f} and cache {cache:,.1f}"
        return f"{total} for {self.n_ctx} tokens{', assuming plain attention' if self.is_estimate else ''}"


@dataclass(frozen=True, repr=False)
class Inspection:
    """Prints as tables."""

    file: ModelFile
    problem: str | None  # why refllm cannot run the model
    memory: Memory | None  # None if the metadata does not describe attention

    def as_dict(self) -> dict[str, Any]:
        """Everything, as JSON data. NaN and infinity, which JSON lacks, become strings."""
        file = self.file
        entries = list(self.file.directory.values())
        return {
            "files": [str(path) for path in file.paths],
            "container": file.container,
            "architecture": _plain(file.metadata.get("general.architecture")),
            "problem": self.problem,
            **_totals(entries),
            "formats": {name: _totals(group) for name, group in _by_format(entries).items()},
            "memory": self.memory and asdict(self.memory),
            "assumed": file.assumed,
            "metadata": {key: _plain(value) for key, value in file.metadata.items()},
            "tensors": [
                {"name": e.name, "shape": list(e.shape), "format": e.type_name, "bytes": e.nbytes}
                | {"file": file.paths.index(e.path), "offset": e.offset}
                for e in entries
            ],
        }

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._tables()))

    def _repr_html_(self) -> str:
        return "\n".join(table._repr_html_() for table in self._tables())

    def _tables(self) -> list[Table]:
        """The summary comes last, where a terminal leaves it in view."""
        file = self.file
        entries = list(self.file.directory.values())
        marks = dict.fromkeys(file.assumed, " (assumed)")
        metadata = [
            (key, describe(file.metadata_types[key]), _brief(value) + marks.get(key, ""))
            for key, value in file.metadata.items()
        ]
        tensors = [(e.name, list(e.shape), e.type_name, f"{e.nbytes:,}") for e in entries]
        formats = []
        for name, group in [*_by_format(entries).items(), ("all", entries)]:
            count, weights, nbytes, bits = _totals(group).values()
            formats.append((name, count, f"{weights:,}", f"{nbytes / 2**20:.2f}", f"{bits:.2f}"))
        summary = [("container", file.container), ("runs", f"no: {self.problem}" if self.problem else "yes")]
        if self.memory:
            summary.append(("memory", str(self.memory)))
        tables = [
            Table("", ("key", "type", "value"), metadata),
            Table("", ("tensor", "shape", "format", "bytes"), tensors),
            Table("", ("format", "tensors", "weights", "MiB", "bits per weight"), formats if entries else []),
            Table("", ("file", str(file.path)), summary),
        ]
        return [table for table in tables if table.rows]


def inspect_model(
    model: ModelSource, n_ctx: int | None = None, type_k: str = "f16", type_v: str = "f16"
) -> Inspection:
    """Describe any file that has a valid header. `n_ctx` defaults as it does for running; 0 is the most."""
    if n_ctx is not None and n_ctx < 0:
        raise InvalidInputError(f"the context must not be negative, not {n_ctx}")
    CacheSpec(1, 32, type_k, type_v)  # a bad type is the caller's error, not the file's problem
    file = model if isinstance(model, ModelFile) else open_model(model, allow_unknown_types=True)
    loaded, problem = _try_loading(file)
    problem = problem or _tokenizer_problem(file)
    trained = _setting(file, "context_length", DEFAULT_CONTEXT).max().item()
    n_ctx = min(trained, DEFAULT_CONTEXT) if n_ctx is None else n_ctx or trained
    if loaded:
        specs = owned_specs(loaded.cache_specs(loaded.config, type_k, type_v))
        n_window_slots = CacheCapacity.plan(specs, ContextParams(n_ctx)).n_window_pages * PAGE_SIZE
        n_slots = {CacheGroup.FULL: n_ctx, CacheGroup.WINDOW: min(n_ctx, n_window_slots), CacheGroup.STATE: 1}
        cache = sum(n_slots[spec.group] * spec.bytes_per_slot for spec in specs)
    else:
        cache = _plain_cache_bytes(file, n_ctx, type_k, type_v)
    weights = sum(entry.nbytes for entry in file.directory.values())
    return Inspection(file, problem, Memory(n_ctx, weights, cache, not loaded) if loaded or cache else None)


def _try_loading(file: ModelFile) -> tuple[Model | None, str | None]:
    """Check every tensor's name and shape. This is cheap: the reference backend reads no matrix at load."""
    try:
        for name in file.directory:
            file.tensor(name)
        with open_backend("reference") as backend:
            return load_model(file, backend), None
    except RefllmError as error:
        return None, str(error)


def _tokenizer_problem(file: ModelFile) -> str | None:
    try:
        Tokenizer(file)
    except RefllmError as error:
        return str(error)
    return None


def _plain_cache_bytes(file: ModelFile, n_ctx: int, type_k: str, type_v: str) -> int:
    n_heads = _setting(file, "attention.head_count", 0).max().item()
    head_dim = _setting(file, "embedding_length", 0).max().item() // max(n_heads, 1)
    kv_heads = _setting(file, "attention.head_count_kv", n_heads).tolist()  # one count, or one per layer
    total_heads = sum(kv_heads) * (_setting(file, "block_count", 0).max().item() if len(kv_heads) == 1 else 1)
    bits_per_head = sum(
        _setting(file, f"attention.{key}", head_dim).max().item() * CACHE_TYPES[kind].bits_per_weight
        for key, kind in (("key_length", type_k), ("value_length", type_v))
    )
    return round(total_heads * bits_per_head / 8 * n_ctx)


def _setting(file: ModelFile, key: str, default: int) -> np.ndarray:
    """A count or a list of counts under the architecture's name. Anything else is taken as missing."""
    value = file.metadata.get(f"{file.metadata.get('general.architecture')}.{key}")
    counts = np.ravel(value if isinstance(value, int | np.ndarray) else [])
    return counts if counts.size and counts.dtype.kind in "iu" and counts.min() >= 0 else np.array([default])


def _by_format(entries: list[TensorEntry]) -> dict[str, list[TensorEntry]]:
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry.nbytes):
        groups[entry.type_name].append(entry)
    return groups


def _totals(entries: list[TensorEntry]) -> dict[str, Any]:
    weights = sum(math.prod(e.shape) for e in entries)
    nbytes = sum(e.nbytes for e in entries)
    bits = 8 * nbytes / max(weights, 1)
    return {"n_tensors": len(entries), "n_weights": weights, "bytes": nbytes, "bits_per_weight": bits}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return list(map(_plain, value.tolist()))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _brief(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        items = [repr(v[:16]) if isinstance(v, str) else _brief(v.item()) for v in value[:_ITEMS_SHOWN]]
        return f"[{', '.join(items)}{f', ... {len(value):,} in all' if len(value) > len(items) else ''}]"
    if isinstance(value, str):
        more = f"... {len(value):,} characters in all" if len(value) > _CHARACTERS_SHOWN else ""
        return printable(value[:_CHARACTERS_SHOWN]) + more
    return f"{value:.7g}" if isinstance(value, float) else str(value).lower()
