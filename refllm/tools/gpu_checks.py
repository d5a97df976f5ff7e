"""What `gpu-report` checks: the conformance suite, whole models against `reference`, and speed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import mean

import numpy as np

from refllm.api.loading import LoadOptions
from refllm.backends import Backend, backend_class, open_backend
from refllm.backends.conformance import Case, Nonconforming, cases
from refllm.backends.gpu import size_text
from refllm.backends.host_experts import EVERY_LAYER, HostExperts, stays_in_ram
from refllm.engine.gpus import Gpus, device_name
from refllm.engine.pages import CachedSequence
from refllm.engine.placement import load_stages, split_layers
from refllm.engine.runner import Chunk, Runner
from refllm.files import ModelFile, open_model
from refllm.files.scratch import scratch_folder
from refllm.tools.bench.measure import measure
from refllm.tools.bench.workload import Workload
from refllm.tools.diff import diff
from refllm.tools.diff.tolerances import TOLERANCES
from refllm.tools.divergence import kl_divergence
from refllm.tools.doctor import Finding
from refllm.tools.isolation import Check
from refllm.tools.synthetic import SHAPES, TINY_SHAPES, Shape, write_random_model

BENCHMARKS = {"llama-2-7b": "Q4_0", "bonsai-27b": "Q1_0"}
WORKLOADS = (Workload(n_prompt=512), Workload(n_gen=128), Workload(n_gen=128, n_depth=4096))
FEW_LAYERS = 4  # of a true shape, so that NumPy can run it too
SMALL_VOCAB = 4096
PROMPT = 130  # tokens; enough for several tiles of a product, and the attention of long prompts
STEPS = 3
FLOAT_KL = 1e-7
THREADS = 2  # of NumPy, as several checks run at once

Opener = Callable[[], Backend]
REFERENCE: Opener = partial(open_backend, "reference", THREADS)


def all_checks(gpus: Gpus, folder: Path) -> list[Check]:
    """The longest come first, so that processes end together. Model files are written in `folder`."""
    first = gpus.backend.name, gpus.indices[0]
    checks = []
    for name, type_name in BENCHMARKS.items():
        arguments = gpus, folder, SHAPES[name], type_name
        checks.append(Check(f"widths/{name}", partial(_true_widths, *arguments, PROMPT)))
        checks.append(Check(f"speed/{name}", partial(_benchmark, *arguments, WORKLOADS)))
    for case in sorted(cases(), key=lambda case: not case.formats):
        checks.append(Check(f"conformance/{case.name}", partial(_conformance, *first, case.name)))
    for name, shape in TINY_SHAPES.items():
        checks.append(Check(f"tiny/{name}/F32", partial(_float_model, gpus, folder, shape, PROMPT)))
        checks.append(Check(f"tiny/{name}/Q4_0", partial(_quantized_model, gpus, folder, shape)))
    return checks


def describe_gpu(gpus: Gpus) -> Iterator[Finding]:
    index = gpus.indices[0]
    with gpus.backend.open_device(index, checked=False) as backend:
        state = f"{gpus.kind}, {size_text(backend.free_bytes())} free, one of {len(gpus.indices)}"
        yield Finding("", f"{backend.describe()}; {state} ({gpus.backend.devices()[index]})")


def _conformance(backend: str, index: int, name: str) -> Iterator[Finding]:
    try:
        _cases()[name].run(_unchecked_backend(backend, index))
    except Nonconforming as error:
        yield Finding("", str(error).removeprefix(f"{backend} fails {name}: "), healthy=False)


@cache
def _cases() -> dict[str, Case]:
    return {case.name: case for case in cases()}


@cache
def _unchecked_backend(backend: str, index: int) -> Backend:
    return backend_class(backend).open_device(index, checked=False)


def _float_model(gpus: Gpus, folder: Path, shape: Shape, n_prompt: int) -> Iterator[Finding]:
    """Float weights show a small fault in the logits."""
    first = partial(gpus.backend.open_device, gpus.indices[0], THREADS)
    placements: dict[str, list[Opener]] = {"offloaded": [first]}
    can_split = not shape.settings.get("embedding_length_per_layer_input")  # else every layer reads tokens
    if can_split:
        placements["split"] = [REFERENCE, first]
    if can_split and len(gpus.indices) > 1:
        placements["on two GPUs"] = [first, partial(gpus.backend.open_device, gpus.indices[1], THREADS)]
    with _random_model(folder, shape, "F32") as path:
        file = open_model(path)
        if any(stays_in_ram(name, EVERY_LAYER) for name in file.tensors):
            placements["experts in RAM"] = [lambda: HostExperts(first(), open_backend("cpu", 1), EVERY_LAYER)]
        yield _compare(file, placements, "f32", FLOAT_KL, n_prompt)


def _quantized_model(gpus: Gpus, folder: Path, shape: Shape) -> Iterator[Finding]:
    """Quantized weights take other kernels, which are judged op by op."""
    with _random_model(folder, shape, "Q4_0") as path, gpus.backend.open_device(gpus.indices[0]) as backend:
        report = diff(path, backend, tokens=range(20), threads=THREADS)
    yield Finding("", report.verdict, report.agrees)


def _true_widths(gpus: Gpus, folder: Path, shape: Shape, type_name: str, n_prompt: int) -> Iterator[Finding]:
    cut = replace(shape, n_layers=FEW_LAYERS, n_vocab=min(shape.n_vocab, SMALL_VOCAB))
    first: Opener = partial(gpus.backend.open_device, gpus.indices[0], THREADS)
    placements = {f"{FEW_LAYERS} layers of {type_name}": [first]}
    with _random_model(folder, cut, type_name) as path:
        yield _compare(open_model(path), placements, "f16", TOLERANCES["kl:quantized"], n_prompt)


def _benchmark(
    gpus: Gpus, folder: Path, shape: Shape, type_name: str, workloads: tuple[Workload, ...]
) -> Iterator[Finding]:
    options = LoadOptions(device=device_name(gpus.backend.name, gpus.indices[0]), n_gpu_layers="all")
    with _random_model(folder, shape, type_name) as path:
        for result in measure(path, options, workloads, repetitions=3):
            text = f"{type_name} {result.workload}: {mean(result.whole.ours):.1f} tokens/s"
            if rate := result.bytes_per_second:
                text += f", {rate / 1e9:.0f} GB/s"
            if rate and result.bandwidths:
                limit = max(result.bandwidths)
                text += f", {rate / limit:.0%} of the {limit / 1e9:.0f} GB/s measured"
            yield Finding("", text)


@contextmanager
def _random_model(folder: Path, shape: Shape, type_name: str) -> Iterator[Path]:
    with scratch_folder(parent=folder) as own:
        write_random_model(path := own / "random.gguf", shape, type_name)
        yield path


def _compare(
    file: ModelFile, placements: dict[str, list[Opener]], cache_type: str, limit: float, n_prompt: int
) -> Finding:
    """The prompt and the decode steps run different kernels, so each has a median of its own."""
    truth = _logits(file, [REFERENCE], "f32", n_prompt, steps=0)
    worst = {}
    for name, openers in placements.items():
        kl = kl_divergence(truth, _logits(file, openers, cache_type, n_prompt, STEPS))
        worst[name] = np.maximum(np.median(kl[:-STEPS]), np.median(kl[-STEPS:]))
    figures = ", ".join(f"{name} {kl:.1e}" for name, kl in worst.items())
    return Finding("", f"KL {figures} (limit {limit:.0e})", all(kl <= limit for kl in worst.values()))


def _logits(file: ModelFile, openers: list[Opener], cache_type: str, n_prompt: int, steps: int) -> np.ndarray:
    """For the same tokens every time, the last `steps` of them fed singly. An encoder gives hidden states."""
    with _runner(file, openers, n_prompt + STEPS, cache_type) as runner:
        config = runner.model.config
        sequence = CachedSequence()
        tokens = np.random.default_rng(0).integers(config.n_vocab, size=n_prompt + STEPS).tolist()
        first = len(tokens) - steps if config.causal else len(tokens)
        batches = [tokens[:first], *([token] for token in tokens[first:])]
        return np.concatenate(
            [runner.step([Chunk(sequence, batch, len(batch))], not config.causal) for batch in batches]
        )


@contextmanager
def _runner(file: ModelFile, openers: list[Opener], n_ctx: int, cache_type: str) -> Iterator[Runner]:
    """Each backend gets an equal share of the layers. No GPU is asked for its free memory: WebGPU finds that
    out by taking all of it, which would fail the checks that run beside this one.
    """
    with ExitStack() as opened:
        shares = zip(openers, split_layers(file, [1] * len(openers)), strict=True)
        plan = [(opened.enter_context(open_it()), layers) for open_it, layers in shares if layers]
        stages = load_stages(file, plan, n_ctx=n_ctx)
        yield Runner(stages[0].model, n_ctx, type_k=cache_type, type_v=cache_type, stages=stages)
