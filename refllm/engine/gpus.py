"""Which GPUs to use: those that are named, or else the best that are here. Counterpart: `--device`.

A device is called by its backend and its place in that backend's list, as CUDA0 or WEBGPU1.
"""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from refllm import __version__, machine
from refllm.backends import Backend, backend_class, backend_names, is_gpu_backend
from refllm.backends.gpu import UnusableGpu, size_text
from refllm.errors import BackendError, InvalidInputError
from refllm.files import atomic_write

log = logging.getLogger(__name__)

# An integrated GPU reads the same memory as the CPU, so a tie is usual. Its kernels then lose to the CPU's.
INTEGRATED_LEAD = 1.25


@dataclass(frozen=True)
class Gpus:
    """Some of one backend's devices, in the order in which they take layers."""

    backend: type[Backend]
    indices: Sequence[int]

    @classmethod
    def best_of(cls, gpu_type: type[Backend], software: bool = False) -> Self:
        """All the discrete ones, or else one integrated GPU: a slower device would hold the others back."""
        kinds = [gpu_type.device_kind(index) for index in range(len(gpu_type.devices()))]
        if "discrete" in kinds:
            return cls(gpu_type, [index for index, kind in enumerate(kinds) if kind == "discrete"])
        if "integrated" in kinds:
            return cls(gpu_type, [kinds.index("integrated")])
        return cls(gpu_type, [0] if kinds and software else [])

    @classmethod
    def named(cls, backend: str, indices: Sequence[int] = ()) -> Self:
        """Naming a backend or a device is the only way to get a software adapter."""
        gpu_type = backend_class(backend)
        if not (count := len(gpu_type.devices())):
            raise UnusableGpu(f"the {gpu_type.name} backend finds no GPU")
        if max(indices, default=0) >= count:
            known = ", ".join(device_name(backend, index) for index in range(count))
            missing = device_name(backend, max(indices))
            raise InvalidInputError(f"there is no device {missing}; choose from {known}")
        return cls(gpu_type, indices) if indices else cls.best_of(gpu_type, software=True)

    @property
    def kind(self) -> str:
        return self.backend.device_kind(self.indices[0])


def device_name(backend: str, index: int) -> str:
    return f"{backend.upper()}{index}"


def parse_devices(names: Sequence[str]) -> tuple[str, list[int]]:
    """The backend of these devices, and their numbers."""
    backends = "|".join(map(re.escape, backend_names()))
    matches = []
    for name in names:
        match = re.fullmatch(rf"({backends})(\d{{1,4}})", name, re.IGNORECASE)
        if not match or not is_gpu_backend(match[1]):
            raise InvalidInputError(f"there is no device {name!r:.40}; --list-devices shows them, as CUDA0")
        matches.append(match)
    indices = [int(match[2]) for match in matches]
    if len({match[1].lower() for match in matches}) > 1 or len(set(indices)) < len(indices):
        raise InvalidInputError(f"the devices must be different ones of one backend, not {','.join(names)}")
    return matches[0][1].lower(), indices


def describe_devices() -> Iterator[str]:
    """A line for each device of every GPU backend that is installed."""
    for name in filter(is_gpu_backend, backend_names()):
        try:
            gpu_type = backend_class(name)
            descriptions = gpu_type.devices()
        except BackendError as error:
            log.debug("%s: %s", name, error)
            continue
        for index, description in enumerate(descriptions):
            try:
                with gpu_type.open_device(index, 1, checked=False) as backend:
                    state = f"{size_text(backend.free_bytes())} free"
            except BackendError as error:
                state = f"not usable: {error}"
            yield f"{device_name(name, index)}: {description} ({gpu_type.device_kind(index)}, {state})"


def beats_cpu(gpus: Gpus, threads: int | None) -> bool:
    """Whether decoding, which memory bandwidth limits, would be faster there."""
    if gpus.kind == "discrete":
        return True
    gpu, cpu = _bandwidths(gpus.backend, gpus.indices[0], threads or machine.usable_cores())
    if gpu < INTEGRATED_LEAD * cpu:
        figures = f" ({gpu / 1e9:.0f} against {cpu / 1e9:.0f} GB/s)" if gpu else ""
        log.info("the integrated GPU has no clear lead over the CPU%s; -ngl all would use it", figures)
    return gpu >= INTEGRATED_LEAD * cpu


def _bandwidths(gpu_type: type[Backend], index: int, threads: int) -> tuple[float, float]:
    """Of the GPU, or 0 if it cannot tell, and of the CPU. They take seconds to measure, so they are saved."""
    key = repr((__version__, gpu_type.name, gpu_type.devices()[index], threads))
    path = machine.cache_dir("bandwidth") / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        gpu, cpu = map(float, json.loads(path.read_bytes()))
        return gpu, cpu
    from refllm.backends.cpu.bandwidth import read_bandwidth

    log.info("comparing the integrated GPU with the CPU; later runs read the result from %s", path.parent)
    with gpu_type.open_device(index, threads, checked=False) as backend:
        gpu = backend.read_bandwidth() or 0.0
    cpu = read_bandwidth(threads)
    with atomic_write(path) as file:
        file.write(json.dumps([gpu, cpu]).encode())
    return gpu, cpu
