"""The host's time for a token on `webgpu`, on any adapter: `python benchmarks/webgpu_host.py`.

The model has Llama-2-7B's 32 layers and vocabulary, but is narrow. After the first reply every dispatch gets
zero workgroups, so the logits stay as they were. "All" is the clock's time, less that spent asleep while the
driver's queue runs. "Exposed" leaves out the encoding of the next step, which a busy GPU would hide.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from refllm.api import GenerationOptions, LoadOptions, Sampling, TextModel
from refllm.backends.webgpu import native
from refllm.backends.webgpu.submission import ComputePass
from refllm.machine import cache_dir
from refllm.tools.synthetic import SHAPES, write_random_model
from refllm.tools.tiny_vocabulary import vocabulary_for

SHAPE = replace(SHAPES["llama-2-7b"], width=256, ffn_width=512, n_heads=8, n_kv_heads=2, head_dim=32)
N_TOKENS = 200
ROUNDS = 7

seconds: Counter[str] = Counter()
passes: list[ComputePass] = []


def timed(name: str, function: Callable[..., Any], clock: Callable[[], float]) -> Callable[..., None]:
    def run(*arguments: Any) -> None:
        started = clock()
        function(*arguments)
        seconds[name] += clock() - started
        if name == "encoding":
            passes.append(arguments[0])

    return run


def per_token(model: TextModel, n_tokens: int) -> tuple[float, float]:
    seconds.clear()
    passes.clear()
    started = perf_counter()
    list(model.generate([1], GenerationOptions(max_tokens=n_tokens, sampling=Sampling(seed=0))))
    awake = perf_counter() - started - seconds["asleep"]
    return (awake - seconds["encoding"]) / len(passes), awake / len(passes)


def main() -> None:
    path = cache_dir("bench") / "narrow-32-layers.gguf"
    write_random_model(path, SHAPE, "Q4_0", metadata=vocabulary_for("llama", SHAPE.n_vocab))
    library = native._api.libf
    with TextModel(path, LoadOptions(backend="webgpu", n_ctx=1024, threads=1)) as model:
        ComputePass.encode = timed("encoding", ComputePass.encode, perf_counter)
        library.wgpuDevicePoll = timed(
            "asleep", library.wgpuDevicePoll, lambda: perf_counter() - thread_time()
        )
        per_token(model, 2)
        step = passes[-1]
        step.dispatches = [dispatch._replace(workgroups=0) for dispatch in step.dispatches]
        exposed, whole = 1e3 * np.median([per_token(model, N_TOKENS) for _ in range(ROUNDS)], axis=0)
        print(model.summary()["backend"])
        print(f"{len(step.dispatches)} dispatches: {exposed:.2f} ms exposed, {whole:.2f} ms in all")


if __name__ == "__main__":
    main()
