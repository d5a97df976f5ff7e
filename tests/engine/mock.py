"""A model made of integers, under the real runner. Its logits hash every token and position that the page
table and the recurrent state show it, so any slip in the bookkeeping changes the text."""

import random
import zlib
from collections import deque
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np

from refllm.backends import PAGE_SIZE, CacheSpec
from refllm.backends.batch import cache_slots
from refllm.backends.cache_interface import CacheGroup
from refllm.backends.gpu_program import GpuProgram
from refllm.backends.state import StateSpec
from refllm.cluster.scheduler import PipelinedScheduler
from refllm.engine.job import Listener, Request
from refllm.engine.overlap import OverlappedScheduler
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.engine.speculation import Drafter
from refllm.engine.stage import Stage

V = 50
STALE = -7


def logits_of(entries, state):
    """`entries` [S, 4]: each token's id and its three positions."""
    seed = zlib.crc32(np.array(entries, np.int64).tobytes(), state)
    return np.random.default_rng(seed).random(V, np.float32)


def next_state(state, token):
    return (state * 31 + token + 1) % 1_000_003


def continuation(tokens, n, recurrent=False):
    """The next `n` greedy tokens, with no cache."""
    text = list(tokens)
    for _ in range(n):
        state = 0
        for token in text if recurrent else ():
            state = next_state(state, token)
        text.append(int(logits_of([[token, i, i, i] for i, token in enumerate(text)], state).argmax()))
    return text[len(tokens) :]


class MockStage(Stage):
    """With a `depth` above 1, work is put off until someone waits for it."""

    def __init__(self, recurrent=False, depth=1):
        self.recurrent, self.depth, self.asynchronous = recurrent, depth, depth > 1
        self.batches, self.faults, self._queue = [], {}, deque()  # `faults` are by a batch's number
        self.most_under_way = 0

    window_pages = True

    def allocate(self, capacity):
        self.capacity = capacity
        self.entries = np.full((capacity.n_pages * PAGE_SIZE, 4), STALE)
        self.window_entries = np.full((capacity.n_window_pages * PAGE_SIZE, 4), STALE)
        self.states = np.full(capacity.n_states, STALE)

    def run(self, work, x):
        assert work.batch.size <= self.capacity.params.n_batch
        if not self.asynchronous:
            return self._compute(work.batch)
        result = []
        self._queue.append(lambda: result.append(self._compute(work.batch)))
        self.most_under_way = max(self.most_under_way, len(self._queue))
        return result

    def wait(self, x):
        while self.asynchronous and not x:
            self._queue.popleft()()
        return x[0] if self.asynchronous else x

    def copy(self, group, source, target):
        def copy():
            store = {CacheGroup.FULL: self.entries, CacheGroup.WINDOW: self.window_entries}.get(
                group, self.states
            )
            store[target] = store[source]

        self._queue.append(copy) if self.asynchronous else copy()

    def move_back(self, source, target):
        def move():
            for window in {0, self.capacity.window}:
                store = self.window_entries if window else self.entries
                moved = store[source.for_window(window).slots] - target.positions.T * [0, 1, 1, 1]
                store[target.for_window(window).slots] = moved

        self._queue.append(move) if self.asynchronous else move()

    def _compute(self, batch):
        self.batches.append(batch)
        fault = self.faults.pop(len(self.batches), None)
        tokens = batch.embeddings[:, 0].astype(int) if batch.tokens is None else batch.tokens
        self.entries[batch.slots] = np.column_stack(
            [tokens, *np.broadcast_to(batch.positions, (3, batch.size))]
        )
        if window := self.capacity.window:  # within its window, such a layer must see what the others do
            windowed = batch.for_window(window)
            self.window_entries[windowed.slots] = self.entries[batch.slots]
            for span, other in zip(batch.spans, windowed.spans, strict=True):
                seen = max(0, span.start + 1 - window), span.stop
                full = self.entries[cache_slots(span.pages, *seen)]
                assert (self.window_entries[cache_slots(other.pages, *seen)] == full).all()
        rows = []
        for span, source, span_rows in zip(batch.spans, batch.state_in, batch.span_rows(), strict=True):
            state = int(self.states[source]) if source >= 0 else 0
            for row in span_rows:
                if self.recurrent:
                    state = next_state(state, int(tokens[row]))
                    if batch.state_out[row] >= 0:
                        self.states[batch.state_out[row]] = STALE if fault else state
                if row in batch.outputs:
                    stop = batch.indices[row] + 1 if batch.causal else span.stop
                    rows.append(logits_of(self.entries[cache_slots(span.pages, 0, stop)], state))
        if fault:
            if self.asynchronous:
                self._queue.clear()
                self.allocate(self.capacity)
            raise fault
        return np.array(rows, np.float32).reshape(-1, V)

    tensors = None

    def read(self, index, place): ...
    def write(self, index, place, arrays): ...
    def replace_tensor(self, name, tensor): ...
    def describe(self): ...
    def close(self): ...


class MockGpuStage(MockStage, GpuProgram):
    """Its own program. As with a queue of work, nothing asked of it later can overtake a pass."""

    tensors = MappingProxyType({})

    @property
    def gpu_program(self):
        return self

    def start(self, batch, n_candidates=0):
        rows = self._compute(batch)
        return lambda: rows


def mock_runner(
    n_ctx=256,
    n_batch=32,
    n_sequences=4,
    *,
    state_bytes=0,
    depth=1,
    causal=True,
    rope=True,
    window=0,
    gpu=False,
    **options,
):
    config = SimpleNamespace(
        n_vocab=V, width=2, causal=causal, max_positions=None, rope_of=lambda layer: rope or None
    )
    specs = [
        CacheSpec(1, 2),
        CacheSpec(1, 2, window=window),
        *([StateSpec(state_bytes // 4, 1, 1, 1)] if state_bytes else []),
    ]
    model = SimpleNamespace(
        config=config, weights=SimpleNamespace(backend=None), cache_specs=lambda *_: specs
    )
    stage = (MockGpuStage if gpu else MockStage)(bool(state_bytes), depth)
    return Runner(model, n_ctx, n_batch, n_sequences, stages=[stage], **options)


def mock_scheduler(*args, drafters=(), **options):
    runner = mock_runner(*args, **options)
    if runner.gpu_programs:
        return OverlappedScheduler(runner)
    return (Scheduler if runner.depth == 1 else PipelinedScheduler)(runner, drafters)


class Greedy:
    def sample(self, logits, tokens):
        return int(logits.argmax())


class Recorder(Listener):
    def __init__(self):
        self.tokens, self.logits, self.rows, self.n_finishes = [], [], [], 0

    def on_rows(self, index, rows):
        self.rows += [(index + offset, row.tobytes()) for offset, row in enumerate(rows)]

    def on_token(self, token, logits):
        self.tokens.append(token)
        self.logits.append(logits.tobytes())

    def on_finish(self, job):
        self.n_finishes += 1


def submit(scheduler, prompt, n=8, sampler=None, listener=None, **options):
    return scheduler.submit(Request(prompt, sampler or Greedy(), n, **options), listener or Recorder())


def drain(scheduler):
    for _ in range(10_000):
        if not scheduler.busy:
            return
        scheduler.step()
    raise AssertionError("the scheduler makes no progress")


def complete(scheduler, *args, **options):
    job = submit(scheduler, *args, **options)
    drain(scheduler)
    if job.error:
        raise job.error
    return job


def assert_all_freed(cache):
    cache.clear()
    assert not cache.active
    assert cache.page_manager.n_free == cache.page_manager.n_pages
    assert cache.page_manager.states.n_free == cache.page_manager.states.size
    if windows := cache.page_manager.windows:
        assert windows.allocator.n_free == windows.allocator.size


def text(n, seed=0, n_vocab=V):
    return random.Random(seed).choices(range(n_vocab), k=n)


class Oracle(Drafter):
    """Knows the mock model's text, and gets a share of it wrong."""

    def __init__(self, wrong=0.0, recurrent=False, length=5):
        self.wrong, self.recurrent, self.random = wrong, recurrent, random.Random(0)
        self.max_tokens = self.min_tokens = length

    def propose(self, wanted):
        return {
            job: [
                (token + (self.random.random() < self.wrong)) % V
                for token in continuation(job.tokens, length, self.recurrent)
            ]
            for job, length in wanted.items()
        }


@dataclass
class Picture:
    seed: int
    rows: int = 4
    columns: int = 5
    n_vocab: int = V
    n_encoded: int = 0

    @property
    def digest(self):
        return repr((self.seed, self.rows, self.columns)).encode()

    @property
    def n_positions(self):
        return max(self.rows, self.columns)

    def positions(self, first):
        row, column = np.divmod(np.arange(self.rows * self.columns), self.columns)
        return first + np.stack([0 * row, row, column])

    @property
    def embeddings(self):
        self.n_encoded += 1
        return np.repeat(np.float32(text(self.rows * self.columns, self.seed))[:, None], 2, axis=1)
