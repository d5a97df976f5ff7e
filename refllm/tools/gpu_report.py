"""Check and time a GPU backend on a real GPU, with nothing downloaded.

It runs the conformance suite, compares whole models with `reference`, and times two well-known shapes.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np

from refllm import machine
from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import Backend, backend_class, likely_gpu_backends
from refllm.backends.gpu import UnusableGpu, size_text
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk
from refllm.files import ModelFile, open_model
from refllm.files.scratch import scratch_folder
from refllm.tools.bench.measure import measure
from refllm.tools.bench.workload import Workload
from refllm.tools.diff import diff
from refllm.tools.diff.tolerances import TOLERANCES
from refllm.tools.divergence import kl_divergence
from refllm.tools.doctor import Finding, check_conformance, describe_machine
from refllm.tools.synthetic import SHAPES, TINY_SHAPES, Shape, write_random_model

# Given the backend, and a file name that it may write.
Step = Callable[[type[Backend], Path], Iterator[Finding]]

BENCHMARKS = {"llama-2-7b": "Q4_0", "bonsai-27b": "Q1_0"}
WORKLOADS = (Workload(n_prompt=512), Workload(n_gen=128), Workload(n_gen=128, n_depth=4096))
FEW_LAYERS = 4  # of a true shape, so that NumPy can run it too
SMALL_VOCAB = 4096
PROMPT = 130  # tokens; enough for several tiles of a product, and the attention of long prompts
STEPS = 3
FLOAT_KL = 1e-7


def examine_gpu(seconds: float = 480) -> Iterator[Finding]:
    """Findings as they are made. A step that starts too late to be sure of ending in time is left out."""
    started = time.monotonic()
    if (gpu := next(map(backend_class, likely_gpu_backends()), None)) is None:
        raise UnusableGpu(machine.NO_GPU)
    with gpu.open_device(0, checked=False) as backend:
        first = f"{backend.describe()}, {size_text(backend.free_bytes())} free"
    yield from describe_machine()
    yield Finding("GPU", f"{first}, one of {len(gpu.devices())} ({gpu.devices()[0]})")
    for topic, step in _steps().items():
        if time.monotonic() - started >= 7 / 8 * seconds:
            yield Finding(topic, "not run: out of time", healthy=False)
            continue
        try:
            with scratch_folder(parent=machine.cache_dir("bench")) as folder:  # /tmp may be in RAM
                yield from (replace(finding, topic=topic) for finding in step(gpu, folder / "random.gguf"))
        except Exception as error:  # the other steps may tell why
            yield Finding(topic, f"raised {type(error).__name__}: {error}", healthy=False)
    yield Finding("time", f"{time.monotonic() - started:.0f} s")


def _steps() -> dict[str, Step]:
    steps: dict[str, Step] = {"conformance": _conformance}
    steps |= {f"tiny {name}": partial(_tiny_model, shape) for name, shape in TINY_SHAPES.items()}
    for name, type_name in BENCHMARKS.items():
        steps[f"{name} {type_name}, cut"] = partial(_true_widths, SHAPES[name], type_name)
        steps[f"{name} {type_name}"] = partial(_benchmark, SHAPES[name], type_name)
    return steps


def _conformance(gpu: type[Backend], _: Path) -> Iterator[Finding]:
    with gpu.open_device(0, checked=False) as backend:
        yield from check_conformance(backend)


def _tiny_model(shape: Shape, gpu: type[Backend], path: Path) -> Iterator[Finding]:
    """Float weights show a small fault in the logits. Quantized ones take other kernels, judged op by op."""
    write_random_model(path, shape, "F32")
    placements = {"offloaded": LoadOptions(backend=gpu.name, n_gpu_layers="all")}
    can_split = not shape.settings.get("embedding_length_per_layer_input")  # else every layer reads tokens
    if can_split:
        placements["split"] = LoadOptions(backend="reference", n_gpu_layers=shape.n_layers // 2)
    if can_split and len(gpu.devices()) > 1:
        placements["on two GPUs"] = replace(placements["offloaded"], tensor_split=(1, 1))
    yield _compare(open_model(path), placements, "f32", FLOAT_KL)
    write_random_model(quantized := path.with_stem("quantized"), shape, "Q4_0")
    with gpu.open_device(0) as backend:
        report = diff(quantized, backend, tokens=range(20))
    yield Finding("", f"Q4_0: {report.verdict}", report.agrees)


def _true_widths(shape: Shape, type_name: str, gpu: type[Backend], path: Path) -> Iterator[Finding]:
    cut = replace(shape, n_layers=FEW_LAYERS, n_vocab=min(shape.n_vocab, SMALL_VOCAB))
    write_random_model(path, cut, type_name)
    placements = {f"{FEW_LAYERS} layers": LoadOptions(backend=gpu.name, n_gpu_layers="all")}
    yield _compare(open_model(path), placements, "f16", TOLERANCES["kl:quantized"])


def _benchmark(shape: Shape, type_name: str, gpu: type[Backend], path: Path) -> Iterator[Finding]:
    write_random_model(path, shape, type_name)
    for result in measure(path, LoadOptions(backend=gpu.name, n_gpu_layers="all"), WORKLOADS, repetitions=3):
        text = f"{result.workload}: {mean(result.whole.ours):.1f} tokens/s"
        if rate := result.bytes_per_second:
            limit = mean(result.bandwidths)
            text += f", {rate / 1e9:.0f} GB/s, {rate / limit:.0%} of the {limit / 1e9:.0f} GB/s measured"
        yield Finding("", text)


def _compare(file: ModelFile, placements: dict[str, LoadOptions], cache_type: str, limit: float) -> Finding:
    """The prompt and the decode steps run different kernels, so each has a median of its own."""
    truth = _logits(file, LoadOptions(backend="reference"), "f32", steps=0)
    worst = {}
    for name, options in placements.items():
        kl = kl_divergence(truth, _logits(file, options, cache_type, STEPS))
        worst[name] = np.maximum(np.median(kl[:-STEPS]), np.median(kl[-STEPS:]))
    figures = ", ".join(f"{name} {kl:.1e}" for name, kl in worst.items())
    return Finding("", f"KL {figures} (limit {limit:.0e})", all(kl <= limit for kl in worst.values()))


def _logits(file: ModelFile, options: LoadOptions, cache_type: str, steps: int) -> np.ndarray:
    """For the same tokens every time, the last `steps` of them fed singly. An encoder gives hidden states."""
    options = replace(options, n_ctx=PROMPT + STEPS, type_k=cache_type, type_v=cache_type)
    with load_runner(file, options) as runner:
        config = runner.model.config
        sequence = CachedSequence()
        tokens = np.random.default_rng(0).integers(config.n_vocab, size=PROMPT + STEPS).tolist()
        first = len(tokens) - steps if config.causal else len(tokens)
        batches = [tokens[:first], *([token] for token in tokens[first:])]
        return np.concatenate(
            [runner.step([Chunk(sequence, batch, len(batch))], not config.causal) for batch in batches]
        )
