"""The host's time for a token on `webgpu`, on any adapter: `python benchmarks/webgpu_host.py`.

The model has Llama-2-7B's 32 layers and vocabulary, but is narrow. After the first reply every dispatch gets
zero workgroups, so the logits stay as they were. Time spent waiting for the driver's queue is left out.
"""

import time
from dataclasses import replace
from statistics import median
from typing import Any

from refllm.api import GenerationOptions, LoadOptions, Sampling, TextModel
from refllm.backends.webgpu import native
from refllm.machine import cache_dir
from refllm.tools.synthetic import SHAPES, write_random_model
from refllm.tools.tiny_vocabulary import vocabulary_for

SHAPE = replace(SHAPES["llama-2-7b"], width=256, ffn_width=512, n_heads=8, n_kv_heads=2, head_dim=32)
N_TOKENS = 200
ROUNDS = 5


def main() -> None:
    path = cache_dir("bench") / "narrow-32-layers.gguf"
    write_random_model(path, SHAPE, "Q4_0", metadata=vocabulary_for("llama", SHAPE.n_vocab))
    encode, poll = native.encode, native._api.libf.wgpuDevicePoll
    emptied: dict[int, list[native.Dispatch]] = {}
    waits: list[float] = []

    def encode_empty(compute_pass: Any, dispatches: list[native.Dispatch]) -> None:
        if id(dispatches) not in emptied:
            emptied[id(dispatches)] = [dispatch._replace(workgroups=0) for dispatch in dispatches]
        encode(compute_pass, emptied[id(dispatches)])

    def timed_poll(*arguments: Any) -> None:
        started = time.perf_counter() - time.thread_time()
        poll(*arguments)
        waits.append(time.perf_counter() - time.thread_time() - started)

    with TextModel(path, LoadOptions(backend="webgpu", n_ctx=1024, threads=1)) as model:

        def seconds_per_token(n_tokens: int) -> float:
            waits.clear()
            started = time.perf_counter()
            list(model.generate([1], GenerationOptions(max_tokens=n_tokens, sampling=Sampling(seed=0))))
            return (time.perf_counter() - started - sum(waits)) / len(waits)

        native._api.libf.wgpuDevicePoll = timed_poll
        seconds_per_token(1)
        native.encode = encode_empty
        seconds = median(seconds_per_token(N_TOKENS) for _ in range(ROUNDS))
        (dispatches,) = emptied.values()
        print(f"{model.summary()['backend']}\n{len(dispatches)} dispatches, {1e3 * seconds:.2f} ms a token")


if __name__ == "__main__":
    main()
