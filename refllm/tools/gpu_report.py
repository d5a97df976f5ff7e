"""Check and time a GPU backend on a real GPU, with nothing downloaded.

A check has a name such as conformance/matmul/Q4_0/bias. Those that agree in its first two parts are a step,
and each step has a process of its own.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from fnmatch import fnmatchcase
from functools import partial

from refllm import machine
from refllm.api.loading import LoadOptions, hardware_of
from refllm.backends import backend_class, is_gpu_backend, likely_gpu_backends, why_no_gpu
from refllm.backends.gpu import UnusableGpu
from refllm.engine.gpus import Gpus, device_name
from refllm.errors import BackendError, InvalidInputError
from refllm.files.scratch import scratch_folder
from refllm.tools.doctor import Finding, describe_machine
from refllm.tools.gpu_checks import all_checks, describe_gpu
from refllm.tools.isolation import Check, Limits, run_isolated

MAX_JOBS = 8  # by default; each process takes some of the GPU's memory
GIB_FOR_A_JOB = 2
SHARE_FOR_A_CHECK = 0.5  # of the time, so that one that hangs leaves some for the rest


def choose_gpus(backend: str | None = None, device: str | None = None) -> Gpus:
    """Those that are named, or else those that `-ngl all` would take."""
    if backend and not is_gpu_backend(backend):
        backend_class(backend)  # which says so if there is none of that name
        raise InvalidInputError(f"the {backend} backend has no GPUs; `refllm doctor` checks it")
    if not (hardware := hardware_of(LoadOptions(backend=backend, device=device))).wants_gpus:
        raise InvalidInputError("with --device none there is nothing to check")
    if named := hardware.named_gpus():
        return named
    failures = []
    for name in likely_gpu_backends():
        try:
            if (gpus := Gpus.best_of(backend_class(name))).indices:
                gpus.backend.open_device(gpus.indices[0], checked=False).close()
                return gpus
        except BackendError as error:
            failures.append(error)
    raise failures[0] if failures else UnusableGpu(why_no_gpu())


def examine_gpu(
    gpus: Gpus, seconds: float = 480, only: Sequence[str] = (), jobs: int | None = None
) -> Iterator[Finding]:
    """Each step's findings as it ends. `jobs` steps run at once, but speed is measured alone, at the end."""
    started = time.monotonic()
    limits = Limits(seconds, SHARE_FOR_A_CHECK * seconds)
    with scratch_folder(parent=machine.cache_dir("bench")) as folder:  # /tmp may be in RAM
        steps = _steps(_chosen(all_checks(gpus, folder), only))
        yield from describe_machine()
        yield from _run_step(
            "GPU",
            [Check(device_name(gpus.backend.name, gpus.indices[0]), partial(describe_gpu, gpus))],
            limits,
        )
        timed = [name for name in steps if name.startswith("speed/")]
        with ThreadPoolExecutor(jobs or _default_jobs(gpus)) as pool:
            running = [
                pool.submit(_run_step, name, steps[name], limits) for name in steps if name not in timed
            ]
            try:
                for step in as_completed(running):
                    yield from step.result()
            except BaseException:
                limits.interrupted = True
                raise
        for name in timed:
            if gpus.kind == "software":
                yield Finding(name, "left out: a software adapter's speed says nothing about a GPU's")
            else:
                yield from _run_step(name, steps[name], limits)
    yield Finding("time", f"{time.monotonic() - started:.0f} s")


def _chosen(checks: list[Check], patterns: Sequence[str]) -> list[Check]:
    """A pattern fits a whole name, or its first parts."""

    def fits(check: Check, pattern: str) -> bool:
        return fnmatchcase(check.name.lower() + "/", pattern.lower().rstrip("/") + "/*")

    for pattern in patterns:
        if not any(fits(check, pattern) for check in checks):
            raise InvalidInputError(
                f"no check fits {pattern!r:.60}; their names are like conformance/matmul/Q4_0/bias, "
                "tiny/llama/F32, widths/llama-2-7b and speed/llama-2-7b"
            )
    return [check for check in checks if not patterns or any(fits(check, pattern) for pattern in patterns)]


def _steps(checks: list[Check]) -> dict[str, list[Check]]:
    steps: dict[str, list[Check]] = {}
    for check in checks:
        steps.setdefault("/".join(check.name.split("/")[:2]), []).append(check)
    return steps


def _run_step(name: str, checks: list[Check], limits: Limits) -> list[Finding]:
    """A check that passes may say nothing, as a conformance case does. Such checks are counted."""
    results = list(run_isolated(checks, limits))
    findings = [finding for result in results for finding in result or ()]
    if n_silent := results.count([]):
        findings.append(Finding(name, f"{n_silent} of {len(checks)} cases pass"))
    if n_late := results.count(None):
        findings.append(Finding(name, f"{n_late} of {len(checks)} not run: out of time", healthy=False))
    return findings


def _default_jobs(gpus: Gpus) -> int:
    with gpus.backend.open_device(gpus.indices[0], checked=False) as backend:
        room = min(backend.free_bytes(), machine.free_memory()) // (GIB_FOR_A_JOB << 30)
    return max(1, min(MAX_JOBS, machine.usable_cores(), room))
