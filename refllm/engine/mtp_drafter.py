"""Draft with a model's own multi-token prediction (MTP) block. `models/mtp.py` has the maths.

As with DSpark, the block is one more stage at the end of every pass, and its KV cache has the target's page
table. A token's input includes the target's hidden state for the token before, which an earlier pass may have
computed, or another request. So those states are kept in the same slots too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refllm.backends import PAGE_SIZE, Batch, Span
from refllm.backends.batch import cache_slots
from refllm.backends.cache_interface import Cache, CacheGroup, SlotArray, Spec
from refllm.backends.memory import lazy_zeros
from refllm.engine.capacity import CacheCapacity
from refllm.engine.drafters import likely_token
from refllm.engine.job import Job
from refllm.engine.runner import Runner
from refllm.engine.speculation import Drafter
from refllm.engine.stage import ForwardPass, LocalStage, with_embeddings
from refllm.errors import UnsupportedError
from refllm.files import ModelFile
from refllm.files.file_guard import FileGuard
from refllm.models.mtp import MtpModel


@dataclass(frozen=True)
class HiddenSpec(Spec):
    width: int
    dtype: str

    @property
    def group(self) -> CacheGroup:
        return CacheGroup.FULL

    @property
    def slot_arrays(self) -> list[SlotArray]:
        return [SlotArray(self.dtype, (self.width,))]

    def create(self, backend: Any, n_slots: int) -> "HiddenCache":
        return HiddenCache(self, n_slots)


class HiddenCache(Cache):
    """The target's final hidden state for each cached token, in host memory."""

    def __init__(self, spec: HiddenSpec, n_slots: int) -> None:
        self.spec = spec
        self.rows = lazy_zeros((n_slots, spec.width), np.dtype(spec.dtype).type)

    def before(self, span: Span) -> np.ndarray:
        """For each token of the span, that of the token before it. A text starts from zeros. -> [T, D]"""
        rows = self.rows[cache_slots(span.pages, max(span.start - 1, 0), span.stop - 1)].astype(np.float32)
        return rows if span.start else np.vstack([np.zeros(self.spec.width, np.float32), rows])

    def read_slots(self, slots: np.ndarray) -> Sequence[np.ndarray]:
        return [self.rows[slots]]

    def write_slots(self, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        self.rows[slots] = arrays[0]


class MtpStage(LocalStage):
    model: MtpModel

    def allocate(self, capacity: CacheCapacity) -> None:
        model = self.model
        width, n_batch = model.config.width, capacity.params.n_batch
        self._last_layer_output = capacity.taps[model.config.n_layers]
        super().allocate(replace(capacity, taps={}))
        spec = HiddenSpec(width, "<f4" if capacity.params.type_k == "f32" else "<f2")
        self.hidden = spec.create(self.backend, capacity.n_slots(spec))
        self.specs = [*self.specs, spec]
        self._embed = model.embedder.weights.backend.record(model.embed, n_batch)
        self._head = self.backend.record(lambda ops, b: model.head(ops, ops.given(b, width), b), n_batch)

    def run(self, work: ForwardPass, x: np.ndarray | None) -> np.ndarray:
        """Bring both caches up to date with what the target has just read."""
        assert x is not None
        batch = work.batch
        with self.files.unchanged():
            self.hidden.write_slots(
                batch.slots, [self.model.target_hidden(self._last_layer_output[: batch.size])]
            )
            self._advance(batch, np.concatenate([self.hidden.before(span) for span in batch.spans]))
        return x

    def guess(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From tokens and the hidden states before them: the logits [T, V] and hidden states [T, D] after.

        Their keys and values are left in slots that the next pass is about to write.
        """
        hidden = self._advance(batch, hidden)
        return self._head(with_embeddings(batch, hidden)), hidden

    def _advance(self, batch: Batch, hidden: np.ndarray) -> np.ndarray:
        x = self.model.block_input(self._embed(batch), hidden)
        return self._program(hidden=False)(with_embeddings(batch, x))

    def copy(self, group: CacheGroup, source: np.ndarray, target: np.ndarray) -> None:
        super().copy(group, source, target)
        if group is self.hidden.spec.group:
            self.hidden.copy_slots(source, target)

    def move_back(self, source: Batch, target: Batch) -> None:
        super().move_back(source, target)
        self.hidden.copy_slots(source.slots, target.slots)

    def read(self, index: int, slots: np.ndarray) -> Sequence[np.ndarray]:
        return self._caches[index].read_slots(slots)

    def write(self, index: int, slots: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        self._caches[index].write_slots(slots, arrays)

    @property
    def _caches(self) -> list[Cache]:
        return [*(cache for _, cache in self.owned), self.hidden]

    def describe(self) -> str:
        return "an MTP drafter"

    def close(self) -> None:
        """The backend is the target's."""


class MtpDrafter(Drafter):
    """The block's greedy choices. Counterpart: `draft-mtp`. Making one empties the runner's cache."""

    def __init__(
        self, file: ModelFile, runner: Runner, max_tokens: int = 8, min_probability: float = 0.0
    ) -> None:
        target = [stage.model for stage in runner.stages if type(stage) is LocalStage]
        if len(target) < len(runner.stages):
            raise UnsupportedError("an MTP drafter needs all of its model in this process")
        self.max_tokens = min(max_tokens, PAGE_SIZE)  # the room that `Speculation` makes in a job's pages
        self.min_probability = min_probability
        self.stage = MtpStage(MtpModel(file, target))
        self._files = FileGuard(
            t for each in (self.stage.model, *target) for t in each.weights.tensors.values()
        )
        runner.stages.append(self.stage)
        runner.tapped_layers = [runner.model.config.n_layers]
        runner.allocate()

    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, list[int]]:
        """Each pass of the block adds a token to all the drafts that are still too short."""
        drafts: dict[Job, list[int]] = {job: [] for job in wanted}
        hidden = {job: self.stage.hidden.before(_span_after(job, 0))[0] for job in wanted}
        while hidden:
            jobs = list(hidden)
            spans = [_span_after(job, len(drafts[job])) for job in jobs]
            tokens = [(drafts[job] or job.tokens)[-1] for job in jobs]
            positions = [job.images.position_of(span.start) for job, span in zip(jobs, spans, strict=True)]
            with self._files.unchanged():
                results = self.stage.guess(
                    Batch(spans, tokens, positions=positions), np.stack([*hidden.values()])
                )
            hidden = {}
            for job, logits, state in zip(jobs, *results, strict=True):
                if (token := likely_token(logits, self.min_probability)) is not None:
                    drafts[job].append(token)
                    if len(drafts[job]) < wanted[job]:
                        hidden[job] = state
        return drafts


def _span_after(job: Job, n_drafted: int) -> Span:
    """The place of the last token of a job's text and draft."""
    return Span(len(job.sequence.tokens) + n_drafted, 1, job.sequence.pages)
