"""Run a DSpark drafter beside its target. `models/dspark.py` has the maths.

The drafter is one more stage at the end of every pass, which turns the target's hidden states into a KV cache
of its own. As that has the same page table as the target's, it is shared, shifted, saved and rolled back
with it, and nothing here has to keep track of a sequence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from refllm.backends import PAGE_SIZE, Batch, Span
from refllm.backends.batch import pages_for
from refllm.engine.capacity import CacheCapacity
from refllm.engine.job import Job
from refllm.engine.runner import Runner
from refllm.engine.speculation import Drafter
from refllm.engine.stage import ForwardPass, LocalStage, with_embeddings
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile
from refllm.files.file_guard import FileGuard
from refllm.models.dspark import DSparkModel
from refllm.quant import PackedTensor


class BlockStage(LocalStage):
    model: DSparkModel

    def allocate(self, capacity: CacheCapacity) -> None:
        model = self.model
        record = partial(self.backend.record, max_tokens=capacity.params.n_batch)
        self._taps = [capacity.taps[layer] for layer in model.tapped_layers]
        super().allocate(replace(capacity, taps={}))
        self._remember = record(partial(model.remember, cache=self.cache))
        self._scores = record(model.scores)
        self._markov_scores = record(model.markov_scores)

    def run(self, work: ForwardPass, x: np.ndarray | None) -> np.ndarray:
        assert x is not None
        taps = np.hstack([tap[: work.batch.size] for tap in self._taps])
        with self.files.unchanged():
            self._remember(with_embeddings(work.batch, taps))
        return x

    def guess(
        self, spans: Sequence[Span], last_tokens: Sequence[int], positions: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For blocks of one length: the logits [blocks, guesses, V], and the confidence in each guess.

        A block's keys and values are left in the slots that the next pass is about to write.
        """
        model = self.model
        size = spans[0].length
        x = np.concatenate([model.block(token, size) for token in last_tokens])
        block = Batch(
            spans, embeddings=x, positions=np.add.outer(positions, range(size)).ravel(), causal=False
        )
        hidden = self._program(hidden=True)(block)
        logits = self._scores(with_embeddings(block, hidden)).reshape(len(spans), size, -1)
        hidden = hidden.reshape(len(spans), size, -1)
        confidence = np.ones(logits.shape[:2])
        rows = Batch([Span(0, len(spans), [0] * pages_for(len(spans)))], last_tokens)
        previous = last_tokens
        for index in range(model.first_guess, size):
            markov_input = model.markov_input(previous)
            logits[:, index] += self._markov_scores(with_embeddings(rows, markov_input))
            if model.conf_proj:
                confidence[:, index] = model.confidence(hidden[:, index], markov_input)
            previous = logits[:, index].argmax(axis=-1).tolist()
        return logits[:, model.first_guess :], confidence[:, model.first_guess :]

    @property
    def tensors(self) -> Mapping[str, PackedTensor]:
        return {f"draft.{name}": tensor for name, tensor in super().tensors.items()}

    def describe(self) -> str:
        return f"a DSpark drafter with blocks of {self.model.block_size}"

    def close(self) -> None:
        """The backend is the target's."""


class BlockDrafter(Drafter):
    """Counterpart: `draft-dspark`. Making one empties the runner's cache."""

    cost_per_token = False

    def __init__(
        self, file: ModelFile, runner: Runner, max_tokens: int | None = None, min_probability: float = 0.0
    ) -> None:
        target = [stage.model for stage in runner.stages if type(stage) is LocalStage]
        if len(target) < len(runner.stages):
            raise UnsupportedError("a DSpark drafter needs all of its model in this process")
        model = DSparkModel(file, target)
        if min_probability and not model.conf_proj:
            raise InvalidInputError(f"{file.path} has no confidence head, so it takes no minimum probability")
        self.max_tokens = min(max_tokens or model.block_size, model.block_size - model.first_guess)
        self.min_probability = min_probability
        self.stage = BlockStage(model)
        self._files = FileGuard(t for each in (model, *target) for t in each.weights.tensors.values())
        runner.stages.append(self.stage)
        runner.tapped_layers = model.tapped_layers
        runner.allocate()

    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, list[int]]:
        """A whole block is computed even if less is wanted, since that is how the drafter was trained."""
        n_batch = self.stage.capacity.params.n_batch
        jobs = list(wanted)
        drafts = {}
        room = min(len(job.sequence.pages) * PAGE_SIZE - len(job.sequence.tokens) for job in jobs)
        size = min(self.max_tokens + self.stage.model.first_guess, n_batch, room)
        for start in range(0, len(jobs), n_batch // size):
            group = jobs[start : start + n_batch // size]
            with self._files.unchanged():
                logits, confidence = self.stage.guess(
                    [Span(len(job.sequence.tokens), size, job.sequence.pages) for job in group],
                    [job.tokens[-1] for job in group],
                    [job.images.position_of(len(job.sequence.tokens)) for job in group],
                )
            n_confident = np.cumprod(confidence >= self.min_probability, axis=1).sum(axis=1)
            for job, tokens, n in zip(group, logits.argmax(axis=-1).tolist(), n_confident, strict=True):
                drafts[job] = tokens[:n]
        return drafts
