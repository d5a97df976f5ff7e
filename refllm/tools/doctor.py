"""Describe this machine, and compare each backend with the reference. Counterpart: `system_info`."""

import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import psutil

from refllm import __version__
from refllm.backends import (
    DEFAULT_BACKEND,
    Backend,
    backend_class,
    backend_names,
    is_gpu_backend,
    likely_gpu_backends,
    open_backend,
    why_no_gpu,
)
from refllm.backends.conformance import Nonconforming, cases
from refllm.engine.gpus import Gpus
from refllm.errors import BackendError
from refllm.files import ModelFile, open_model
from refllm.files.scratch import scratch_folder
from refllm.machine import NO_GPU, cache_dir, usable_cores, usable_memory
from refllm.models import architecture_of
from refllm.tools.diff import diff
from refllm.tools.synthetic import write_tiny_model

__all__ = ["Finding", "examine"]

PACKAGES = ("numpy", "numba", "llvmlite", "tokenizers")
VARIABLES = ("REFLLM_", "NUMBA_", "CUDA_VISIBLE", "WGPU_", "VK_")
FEATURES = ("avx2", "fma", "f16c", "avxvnni", "avx512f", "avx512bw", "avx512vnni", "neon", "dotprod", "i8mm")


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    healthy: bool = True


def examine(
    model: str | os.PathLike[str] | None = None,
    backends: Sequence[str] | None = None,
    threads: int | None = None,
    *,
    conformance: bool = False,
    kv_overrides: Mapping[str, Any] | None = None,
) -> Iterator[Finding]:
    """Findings as they are made. A GPU backend that cannot run here is a fault only if it was named."""
    yield from describe_machine()
    with scratch_folder() as scratch:
        if model is None:
            write_tiny_model(model := scratch / "tiny-random.gguf", "llama", "Q8_0")
        file = open_model(model, kv_overrides or {})
        architecture_of(file).read_config(file)  # a bad file is not the backends' fault
        formats = sorted({tensor.format.name for tensor in file.tensors.values()})
        yield Finding(
            "model", f"{file.path.name}: {file.get('general.architecture', str)}, {' '.join(formats)}"
        )
        for name in backends or [name for name in backend_names() if name != "reference"]:
            try:
                backend = _open(name, threads, named=bool(backends))
            except BackendError as error:
                yield Finding(name, f"not usable: {error}", healthy=not backends and name != DEFAULT_BACKEND)
                continue
            with backend:
                yield Finding(name, backend.describe())
                yield from _check(backend, file, threads, conformance)


def _open(name: str, threads: int | None, named: bool) -> Backend:
    """On the GPU that a model would get."""
    if not is_gpu_backend(name):
        return open_backend(name, threads)
    if named:
        gpus = Gpus.named(name)
    elif name not in likely_gpu_backends():
        raise BackendError(why_no_gpu() if name == "webgpu" else NO_GPU)
    elif not (gpus := Gpus.best_of(backend_class(name))).indices:
        raise BackendError(NO_GPU)
    return gpus.backend.open_device(gpus.indices[0], threads)


def describe_machine() -> Iterator[Finding]:
    from llvmlite import binding

    yield Finding("refllm", f"{__version__}, Python {platform.python_version()}, {platform.platform()}")
    distributions = metadata.packages_distributions()
    gpu_packages = sorted({name for module in ("cupy", "wgpu") for name in distributions.get(module, [])})
    yield Finding(
        "packages", ", ".join(f"{name} {metadata.version(name)}" for name in (*PACKAGES, *gpu_packages))
    )
    try:
        features = " ".join(filter(binding.get_host_cpu_features().get, FEATURES)) or "no vector extensions"
    except RuntimeError:  # LLVM cannot tell on some systems
        features = "features unknown"
    yield Finding("processor", f"{platform.machine()} {binding.get_host_cpu_name()}: {features}")
    yield Finding("threads", f"{usable_cores()} usable cores, of {os.cpu_count()} logical ones")
    available = psutil.virtual_memory().available
    yield Finding("memory", f"{usable_memory() / 2**30:.1f} GiB usable, {available / 2**30:.1f} GiB free")
    folder = cache_dir("kernels")
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    yield Finding("kernel cache", f"{folder}: {len(sizes)} files, {sum(sizes) / 1e6:.0f} MB")
    names = [name for name in sorted(os.environ) if name.startswith(VARIABLES)]
    if settings := [
        f"{name}={os.environ[name]}" for name in names if not any(s in name for s in ("KEY", "TOKEN"))
    ]:
        yield Finding("settings", " ".join(settings))


def _check(backend: Backend, file: ModelFile, threads: int | None, conformance: bool) -> Iterator[Finding]:
    try:
        report = diff(file, backend, threads=threads)
    except Exception as error:  # the other backends are still checked
        yield Finding("", f"FAILED to run: {type(error).__name__}: {error}", healthy=False)
        return
    yield Finding(
        "",
        report.verdict + ("" if report.kl is None else f" (mean KL {report.kl.mean():.1e})"),
        report.agrees,
    )
    if conformance:
        yield from check_conformance(backend)


def check_conformance(backend: Backend) -> Iterator[Finding]:
    suite = cases()
    failures = []
    for case in suite:
        try:
            case.run(backend)
        except Exception as error:
            failures.append(str(error) if isinstance(error, Nonconforming) else f"{case} raised {error!r}")
    yield Finding("", f"{len(suite) - len(failures)} of {len(suite)} conformance cases pass", not failures)
    yield from (Finding("", failure, healthy=False) for failure in failures)
