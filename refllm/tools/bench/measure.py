"""Time workloads on one model with one set of options."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

from refllm.api.loading import LoadOptions, load_runner, open_file
from refllm.backends.cache_interface import CacheGroup
from refllm.engine.runner import Runner
from refllm.engine.stage import LocalStage
from refllm.errors import UnsupportedError
from refllm.files import ModelFile
from refllm.machine import reset_peak_memory, usable_cores
from refllm.tools.bench.peer import Peer
from refllm.tools.bench.workload import (
    WARM_UP_PROMPT,
    Sequences,
    Workload,
    cache_bytes_per_step,
    weight_bytes_per_step,
)

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 4


@dataclass
class Speed:
    """Tokens per second in each repetition."""

    ours: list[float] = field(default_factory=list)
    peers: list[float] = field(default_factory=list)


@dataclass
class Result:
    file: ModelFile
    options: LoadOptions
    backend: str
    workload: Workload
    bytes_per_step: float  # while generating
    whole: Speed = field(default_factory=Speed)
    prompt: Speed = field(default_factory=Speed)
    generation: Speed = field(default_factory=Speed)
    bandwidths: list[float] = field(default_factory=list)  # bytes per second, after each repetition
    peak_bytes: int = 0
    uses_gpu: bool = False
    profile: dict[str, tuple[float, float]] = field(default_factory=dict)  # op -> seconds, bytes read

    @property
    def bytes_per_second(self) -> float | None:
        if not self.workload.n_gen:
            return None
        return self.bytes_per_step * mean(self.generation.ours) / self.workload.n_sequences


def measure(
    model: Path,
    options: LoadOptions,
    workloads: Sequence[Workload],
    repetitions: int = 5,
    *,
    warm_up: bool = True,
    profile: bool = False,
    peer: Peer | None = None,
    bandwidth: Callable[[int | None], float] | None = None,
) -> Iterator[Result]:
    """Our repetitions alternate with the peer's, so that a change in the machine's load hits both."""
    gc.collect()  # or an earlier model might count towards this one's memory
    reset_peak_memory()
    options = replace(
        options,
        threads=options.threads or (None if options.ray else usable_cores()),  # a node counts its own
        n_ctx=max(workload.n_ctx for workload in workloads) + WARM_UP_TOKENS,
        n_sequences=max(workload.n_sequences for workload in workloads),
    )
    file = open_file(model, options)
    with load_runner(file, options) as runner:
        backends = [stage.backend for stage in runner.stages if isinstance(stage, LocalStage)]
        names = "+".join(backend.name for backend in backends) or "ray"
        for workload in workloads:
            log.info("%s: %s", model.name, workload)
            step_bytes = weight_bytes_per_step(file) + cache_bytes_per_step(runner.specs, workload)
            result = Result(file, options, names, workload, step_bytes)
            result.uses_gpu = any(backend.is_gpu for backend in backends)
            sequences = Sequences(runner, workload)
            if warm_up:  # a GPU captures a graph for each new size of batch, so it needs the whole prompt
                n_prompt = workload.n_prompt
                sequences.read_prompts(n_prompt if result.uses_gpu else min(n_prompt, WARM_UP_PROMPT))
                sequences.generate(WARM_UP_TOKENS)
                sequences.rewind(0)
            for _ in range(repetitions):
                sequences.rewind(workload.n_depth)
                _add_repetition(result, sequences)
                if bandwidth and workload.n_gen and result.backend == "cpu":
                    result.bandwidths.append(bandwidth(options.threads))
                elif workload.n_gen and len(backends) == 1 and (rate := backends[0].read_bandwidth()):
                    result.bandwidths.append(rate)
                if peer and peer.is_batched:
                    prompt, generation = peer.batched_bench(model, options, workload)
                    result.prompt.peers.append(prompt)
                    result.generation.peers.append(generation)
                elif peer:
                    result.whole.peers.append(peer.bench(model, options, workload, warm_up))
            result.peak_bytes = runner.stages[0].peak_memory()
            if profile:
                sequences.rewind(workload.n_depth)
                result.profile = _profile(runner, sequences)
            sequences.rewind(0)
            yield result


def _add_repetition(result: Result, sequences: Sequences) -> None:
    workload = result.workload
    reading = sequences.read_prompts(workload.n_prompt)
    generating = sequences.generate(workload.n_gen)
    for speed, tokens, seconds in (
        (result.prompt, workload.n_prompt, reading),
        (result.generation, workload.n_gen, generating),
        (result.whole, workload.n_prompt + workload.n_gen, reading + generating),
    ):
        if tokens:
            speed.ours.append(workload.n_sequences * tokens / seconds)


def _profile(runner: Runner, sequences: Sequences) -> dict[str, tuple[float, float]]:
    sample: Callable | None = getattr(runner.backend, "profile", None)
    if sample is None or len(runner.stages) > 1 or not isinstance(runner.stages[0], LocalStage):
        raise UnsupportedError("only a model that runs wholly on the cpu backend can be profiled")
    workload = sequences.workload
    with sample() as profile:
        sequences.read_prompts(workload.n_prompt)
        sequences.generate(workload.n_gen)
    ops = {name: (seconds, float(profile.nbytes[name])) for name, seconds in profile.seconds.items()}
    if not workload.n_prompt:  # only the caller knows how much of the cache was in use
        for name, attends in (("attend", True), ("delta_rule", False), ("selective_scan", False)):
            if name in ops:
                specs = [spec for spec in runner.specs if (spec.group is not CacheGroup.STATE) == attends]
                ops[name] = ops[name][0], workload.n_gen * cache_bytes_per_step(specs, workload)
    return ops
