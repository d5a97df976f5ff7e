"""What is timed: random tokens through the model, with no tokenizer and no sampling."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refllm.backends import PAGE_SIZE
from refllm.backends.cache_interface import CacheGroup, Spec
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk, Runner
from refllm.files import ModelFile

WARM_UP_PROMPT = 40  # tokens; enough to take the path of a long prompt
LOOKED_UP = ("token_embd.weight", "position_embd.weight")


@dataclass(frozen=True)
class Workload:
    """Each sequence starts with `n_depth` cached tokens, reads a prompt and then generates."""

    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0
    n_sequences: int = 1

    def __str__(self) -> str:
        parts = [f"{name}{n}" for name, n in (("pp", self.n_prompt), ("tg", self.n_gen)) if n]
        return "+".join(parts) + (f" @ d{self.n_depth}" if self.n_depth else "")

    @property
    def n_ctx(self) -> int:
        return self.n_depth + self.n_prompt + self.n_gen


class Sequences:
    """The sequences of a workload in a runner's cache, ready to be run any number of times."""

    def __init__(self, runner: Runner, workload: Workload) -> None:
        self.runner = runner
        self.workload = workload
        self._sequences = [
            CachedSequence(checkpoints=[workload.n_depth]) for _ in range(workload.n_sequences)
        ]
        self._random = np.random.default_rng(0)

    def rewind(self, n_tokens: int) -> None:
        """Leave exactly this many tokens in each sequence. A recurrent model has to compute them again."""
        for sequence in self._sequences:
            if len(sequence.tokens) > n_tokens:
                self.runner.page_manager.truncate(sequence, 0 if self.runner.state_bytes else n_tokens)
        self.read_prompts(n_tokens - len(self._sequences[0].tokens))

    def invent(self, n_tokens: int) -> None:
        """Fill empty sequences with random keys and values, which is far quicker than reading a prompt."""
        page_manager = self.runner.page_manager
        parts = [
            (stage, index, spec) for stage in self.runner.stages for index, spec in enumerate(stage.specs)
        ]
        pages = [
            (*part, self._random_page(part[2])) for part in parts if part[2].group is not CacheGroup.STATE
        ]
        for sequence in self._sequences:
            for start in range(0, n_tokens, PAGE_SIZE):
                page_manager.grow(sequence, start + PAGE_SIZE)
                sequence.tokens += self._tokens(min(PAGE_SIZE, n_tokens - start))
                for stage, index, spec, page in pages:
                    group = self.runner.capacity.group_of(spec)
                    stage.write(index, sequence.slots(group, start, start + PAGE_SIZE), page)
            if sequence.states:
                sequence.states[n_tokens] = sequence.states.pop(0)

    def _random_page(self, spec: Any) -> list[np.ndarray]:
        shape = PAGE_SIZE, spec.n_kv_heads
        return [
            part.encode(self._random.normal(size=(*shape, part.width))) for part in (spec.keys, spec.values)
        ]

    def read_prompts(self, n_tokens: int) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        for sequence in self._sequences if n_tokens else ():
            for _ in self.runner.feed(sequence, self._tokens(n_tokens)):
                pass
        return time.perf_counter() - started

    def generate(self, n_tokens: int) -> float:
        tokens = self._tokens(n_tokens)
        started = time.perf_counter()
        for token in tokens:
            self.runner.step([Chunk(sequence, [token]) for sequence in self._sequences])
        return time.perf_counter() - started

    def _tokens(self, count: int) -> list[int]:
        return self._random.integers(self.runner.model.config.n_vocab, size=count).tolist()


def weight_bytes_per_step(file: ModelFile) -> float:
    """What decoding one token must read: no table that is only looked up, and only the chosen experts."""
    prefix = file.get("general.architecture", str)
    chosen = file.get(f"{prefix}.expert_used_count", int, 1) / max(
        1, file.get(f"{prefix}.expert_count", int, 1)
    )
    skipped = LOOKED_UP if "output.weight" in file.tensors else LOOKED_UP[1:]
    return sum(
        tensor.data.nbytes * (chosen if "_exps." in name else 1)
        for name, tensor in file.tensors.items()
        if name not in skipped
    )


def cache_bytes_per_step(specs: Sequence[Spec], workload: Workload) -> float:
    """The same for the cache, on average over the workload's generated tokens."""
    depth = workload.n_ctx - workload.n_gen / 2
    return workload.n_sequences * sum(
        spec.bytes_per_slot * (1 if spec.group is CacheGroup.STATE else min(depth, spec.window or depth))
        for spec in specs
    )
