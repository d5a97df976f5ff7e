"""What is timed: random tokens through the model, with no tokenizer and no sampling."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refllm.backends.cache_interface import CacheGroup, Spec
from refllm.engine.overlap import PreparedStep
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk, Runner
from refllm.files import ModelFile

WARM_UP_PROMPT = 40  # tokens; enough to take the path of a long prompt
LOOKED_UP = ("token_embd.weight", "position_embd.weight", "per_layer_token_embd.weight")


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
        self.cached = [CachedSequence(checkpoints=[workload.n_depth]) for _ in range(workload.n_sequences)]
        self._random = np.random.default_rng(0)

    def rewind(self, n_tokens: int) -> None:
        """Leave exactly this many tokens in each sequence. A recurrent model has to compute them again."""
        for sequence in self.cached:
            if len(sequence.tokens) > n_tokens:
                self.runner.page_manager.truncate(sequence, 0 if self.runner.state_bytes else n_tokens)
        self.read_prompts(n_tokens - len(self.cached[0].tokens))

    def read_prompts(self, n_tokens: int) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        for sequence in self.cached if n_tokens else ():
            for _ in self.runner.feed(sequence, self._tokens(n_tokens)):
                pass
        return time.perf_counter() - started

    def generate(self, n_tokens: int) -> float:
        tokens = self._tokens(n_tokens)
        started = time.perf_counter()
        if tokens and self.runner.gpu_programs:
            self._generate_on_gpus(tokens)
        else:
            for token in tokens:
                self.runner.step(self._chunks(token))
        return time.perf_counter() - started

    def _generate_on_gpus(self, tokens: list[int]) -> None:
        """Each pass is prepared during the last, as in the engine. All logits return, as in llama-bench."""
        wait = self.runner.start(self._chunks(tokens[0]))
        for token in tokens[1:]:
            step = PreparedStep(self.runner, self._chunks(0))
            wait()
            wait = step.launch([token] * len(self.cached))
        wait()

    def _chunks(self, token: int) -> list[Chunk]:
        return [Chunk(sequence, [token]) for sequence in self.cached]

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
