"""Time workloads on one model with one set of options."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from refllm.api.loading import LoadOptions, hardware_of, load_runner, open_file
from refllm.backends.cache_interface import CacheGroup
from refllm.backends.gpu import GpuProfile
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
    peers: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by prefix


class KernelTime(NamedTuple):
    seconds: float
    nbytes: float  # that it read
    launches: int  # 0 if the backend does not count them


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
    profile: dict[str, KernelTime] = field(default_factory=dict)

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
    peers: Sequence[Peer] = (),
    bandwidth: Callable[[int | None, int], float] | None = None,
) -> Iterator[Result]:
    """Our repetitions alternate with the peers', so that a change in the machine's load hits all."""
    _refuse_software(options)
    gc.collect()  # or an earlier model might count towards this one's memory
    reset_peak_memory()
    options = replace(
        options,
        threads=options.threads or (None if options.ray else usable_cores()),  # a node counts its own
        n_ctx=max(workload.n_ctx for workload in workloads) + WARM_UP_TOKENS,
        n_sequences=max(workload.n_sequences for workload in workloads),
    )
    file = open_file(model, options)
    for peer in peers:
        peer.require_formats(file)
    with load_runner(file, options) as runner:
        stages = [stage for stage in runner.stages if isinstance(stage, LocalStage)]
        backends = [stage.backend for stage in stages]
        names = "+".join(backend.name for backend in backends) or "ray"
        on_gpus = [stage for stage in stages if stage.backend.is_gpu]
        peer_options = replace(options, backend=None, n_gpu_layers=_peers_gpu_layers(runner, options))
        for peer in peers if on_gpus else ():
            peer.require_gpu(on_gpus[0].backend.name)
        if profile:
            _profile(runner, Sequences(runner, Workload()))  # so that a refusal comes before the wait
        for workload in workloads:
            log.info("%s: %s", model.name, workload)
            step_bytes = weight_bytes_per_step(file) + cache_bytes_per_step(runner.specs, workload)
            result = Result(file, options, names, workload, step_bytes)
            result.uses_gpu = bool(on_gpus)
            sequences = Sequences(runner, workload)
            if warm_up:
                _warm_up(sequences, result.uses_gpu)
            for peer in peers:
                if not peer.can_time(workload):
                    log.warning("%s cannot time %s", peer.name, workload)
            for _ in range(repetitions):
                sequences.rewind(workload.n_depth)
                _add_repetition(result, sequences)
                if bandwidth and workload.n_gen and result.backend == "cpu":
                    result.bandwidths.append(bandwidth(options.threads, int(step_bytes)))
                elif workload.n_gen and len(backends) == 1 and (rate := backends[0].read_bandwidth()):
                    result.bandwidths.append(rate)
                for peer in peers:
                    _add_peers_repetition(result, peer, model, peer_options, warm_up)
            result.peak_bytes = runner.stages[0].peak_memory()
            if profile:
                sequences.rewind(workload.n_depth)
                result.profile = _profile(runner, sequences)
            sequences.rewind(0)
            yield result


def _refuse_software(options: LoadOptions) -> None:
    hardware = hardware_of(options)
    gpus = hardware.named_gpus() if hardware.wants_gpus and not options.ray else None
    if gpus and "software" in map(gpus.backend.device_kind, gpus.indices):
        raise UnsupportedError(
            f"{gpus.backend.name} would run on a software adapter, whose speed says nothing about a GPU's"
        )


def _peers_gpu_layers(runner: Runner, options: LoadOptions) -> int:
    """The -ngl that places the same layers. llama.cpp counts the head too, and any layers that only draft."""
    config = runner.model.config
    local = [stage for stage in runner.stages if isinstance(stage, LocalStage)]
    placed = sum(len(stage.layers) for stage in local if stage.backend.is_gpu)
    if options.ray and hardware_of(options).wants_gpus:  # the nodes may have some
        placed = config.n_layers
    return placed and placed + 1 + config.n_draft_layers


def _warm_up(sequences: Sequences, on_gpu: bool) -> None:
    """A GPU loads kernels and captures graphs as it meets them, so both engines run the whole test."""
    workload = sequences.workload
    sequences.rewind(workload.n_depth if on_gpu else 0)
    sequences.read_prompts(workload.n_prompt if on_gpu else min(workload.n_prompt, WARM_UP_PROMPT))
    sequences.generate(workload.n_gen if on_gpu else WARM_UP_TOKENS)
    sequences.rewind(workload.n_depth if on_gpu else 0)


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


def _add_peers_repetition(
    result: Result, peer: Peer, model: Path, options: LoadOptions, warm_up: bool
) -> None:
    if peer.is_batched:
        prompt, generation = peer.batched_bench(model, options, result.workload, warm_up)
        result.prompt.peers[peer.prefix].append(prompt)
        result.generation.peers[peer.prefix].append(generation)
    elif peer.can_time(result.workload):
        result.whole.peers[peer.prefix].append(peer.bench(model, options, result.workload, warm_up))


def _profile(runner: Runner, sequences: Sequences) -> dict[str, KernelTime]:
    if len(runner.stages) > 1 or not isinstance(runner.stages[0], LocalStage):
        raise UnsupportedError("only a model whose layers are all on one device can be profiled")
    workload = sequences.workload
    with runner.backend.profile() as profile:
        sequences.read_prompts(workload.n_prompt)
        sequences.generate(workload.n_gen)
    launches = profile.launches if isinstance(profile, GpuProfile) else {}
    kernels = {
        name: KernelTime(seconds, profile.nbytes.get(name, 0), launches.get(name, 0))
        for name, seconds in profile.seconds.items()
    }
    if not workload.n_prompt:  # only the caller knows how much of the cache was in use
        for name, attends in (("attend", True), ("delta_rule", False), ("selective_scan", False)):
            if name in kernels:
                specs = [spec for spec in runner.specs if (spec.group is not CacheGroup.STATE) == attends]
                nbytes = workload.n_gen * cache_bytes_per_step(specs, workload)
                kernels[name] = kernels[name]._replace(nbytes=nbytes)
    return kernels
