"""Cases for `record`: a recorded forward pass must do what its ops do one by one, for every later batch."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from refllm.backends.batch import Batch, Span
from refllm.backends.cache import CacheSpec
from refllm.backends.conformance.case import TOLERANCES, Case, Trial
from refllm.backends.gpu_program import DeviceRow, GpuProgram, LogitsGone
from refllm.backends.interface import Forward
from refllm.backends.ops import Ops, Rope, Tensor
from refllm.backends.state import StateSpec
from refllm.quant import random_tensor

N_VOCAB = 50
WIDTH = 128
N_PAGES = 6
MAX_TOKENS = 80
FIRST = [4, 1, 3]  # one sequence's pages
SECOND = [2, 5]  # another's


def cases() -> Iterator[Case]:
    for format in ("F32", "F16", "Q8_0", "Q4_0"):
        for name, check in (("equals-eager", equals_eager), ("batch-invariant", batch_invariant)):
            yield Case(f"record/{format}/{name}", partial(check, format=format), (format,), ("f16",))
        yield Case(f"record/{format}/experts-and-state", partial(experts_and_state, format=format), (format,))
    yield Case("record/F32/numpy-in-between", numpy_in_between, ("F32",), ("f16",))
    yield Case("record/F32/overlapped", overlapped, ("F32",), ("f16",))
    yield Case("record/candidates", candidates)


def hybrid_model(t: Trial, format: str, exported: np.ndarray) -> Forward:
    """The ops that llama does without: Gated DeltaNet, then a mixture of experts."""
    backend = t.backend
    rng = np.random.default_rng(0)
    table, positions, gates, router = (
        backend.load_matrix(random_tensor(format, (rows, WIDTH), rng, WIDTH**-0.5))
        for rows in (N_VOCAB, 512, 4, 5)
    )
    up, down = (backend.load_experts(random_tensor(format, (5, WIDTH, WIDTH), rng, 0.1)) for _ in range(2))
    norm, kernel, rates = (
        backend.load_vector(rng.uniform(-1.5, -0.5, size).astype(np.float32))
        for size in (WIDTH, (4, WIDTH), 2)
    )
    state = backend.new_state(StateSpec(2, 32, WIDTH, 4), 2)

    def forward(ops: Ops, batch: Batch) -> Tensor:
        x = ops.embed(table, batch) + ops.look_up(positions, batch, lambda batch: batch.positions[0])
        x = ops.layer_norm(x, norm, norm, 1e-5)
        u = ops.activate(ops.causal_conv(x, kernel, state, batch), "silu")
        g = ops.matmul(x, gates)
        q, k, v = (
            ops.columns(u, a, b).reshape(-1, (b - a) // 32, 32) for a, b in ((0, 32), (32, 64), (64, 128))
        )
        y = ops.delta_rule(q, k, v, ops.columns(g, 0, 2), ops.columns(g, 2, 4), rates, state, batch, 1e-6)
        ops.export(y.reshape(-1, 64), exported)
        routing = ops.route(ops.matmul(x, router), 2)
        h = ops.matmul_experts(u, up, routing)
        return ops.select(ops.mix(ops.matmul_experts(ops.glu(h, h, "gelu"), down, routing), routing), batch)

    return forward


def small_model(t: Trial, format: str) -> Forward:
    """Two layers, with a cache of their own. Every call gives the same weights."""
    backend = t.backend
    rng = np.random.default_rng(0)
    table, wq, wk, wv, wo, gate, up = (
        backend.load_matrix(random_tensor(format, (rows, WIDTH), rng, WIDTH**-0.5))
        for rows in (N_VOCAB, WIDTH, 64, 64, WIDTH, WIDTH, WIDTH)
    )
    norm, bias = (backend.load_vector(rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)) for _ in range(2))
    caches = [backend.new_cache(CacheSpec(2, 32, window=window), N_PAGES) for window in (0, 20)]
    ropes = [Rope(base ** -np.linspace(0, 1, 16), neox) for base, neox in ((1e4, False), (1e2, True))]

    def forward(ops: Ops, batch: Batch) -> Tensor:
        x = ops.scale(ops.embed(table, batch), 8.0)
        for cache, rope in zip(caches, ropes, strict=True):
            h = ops.rms_norm(x, norm, 1e-5)
            q = ops.rope(ops.matmul(h, wq, bias).reshape(-1, 4, 32), batch, rope)
            k = ops.rope(ops.matmul(h, wk).reshape(-1, 2, 32), batch, rope)
            ops.store(cache, k, ops.matmul(h, wv).reshape(-1, 2, 32), batch)
            x = x + ops.matmul(ops.attend(q, cache, batch, 0.2).reshape(-1, WIDTH), wo)
            g = ops.matmul(x, gate)
            x = x + ops.swiglu(g, ops.matmul(x, up)) + g  # g is used twice, so fusion may not drop it
        return ops.matmul(ops.select(x, batch), table)

    return forward


def equals_eager(t: Trial, format: str) -> None:
    _compare(t, small_model(t, format), small_model(t, format), format)


def experts_and_state(t: Trial, format: str) -> None:
    recorded, eager = np.zeros((2, MAX_TOKENS, 64), np.float32)
    _compare(t, hybrid_model(t, format, recorded), hybrid_model(t, format, eager), format)
    t.close(recorded, eager, _tolerance(t, format), "what was exported")


def numpy_in_between(t: Trial) -> None:
    """An op that the backend does not know, as a newer refllm may bring, passes through NumPy."""

    def with_detour(inner: Forward) -> Forward:
        return lambda ops, batch: ops.scale(ops.from_numpy(np.tanh(ops.to_numpy(inner(ops, batch)))), 2.0)

    _compare(t, with_detour(small_model(t, "F32")), with_detour(small_model(t, "F32")), "F32")


def batch_invariant(t: Trial, format: str) -> None:
    if not t.backend.batch_invariant:
        return
    tokens = t.rng.integers(N_VOCAB, size=MAX_TOKENS)
    whole = t.backend.record(small_model(t, format), MAX_TOKENS)(Batch([Span(0, MAX_TOKENS, FIRST)], tokens))
    program = t.backend.record(small_model(t, format), 60)
    start = 0
    for step, length in enumerate((1, 7, 55, 1, 2, 14)):
        spans = [Span(step, 1, SECOND), Span(start, length, FIRST)]
        found = program(Batch(spans, [step, *tokens[start : start + length]]))[1:]
        t.close(found, whole[start : start + length], 0.0, f"{length} tokens from {start}, with a neighbour")
        start += length


def overlapped(t: Trial) -> None:
    """It changes nothing to prepare a batch, rightly or wrongly, or to start a pass before the last ends."""
    plain, program = (t.backend.record(small_model(t, "F32"), 2) for _ in range(2))
    if not isinstance(program, GpuProgram):
        return
    batches = [Batch([Span(start, 1, FIRST)], [0]) for start in range(5)]
    waits = []
    for number, batch in enumerate(batches):
        program.prepare(Batch([Span(0, 1, SECOND)], [0]) if number == 2 else batch)
        batch.tokens = np.array([number + 1], np.int32)
        waits.append(program.start(batch))
    for number, (wait, batch) in enumerate(zip(waits, batches, strict=True)):
        t.close(np.asarray(wait()), plain(batch), 0.0, f"pass {number}")
    program.prepare(batches[0])
    batches[0].tokens = np.array([N_VOCAB], np.int32)
    t.refuses("a prepared batch with a token beyond the table", lambda: program(batches[0]))


def candidates(t: Trial, widths: tuple[int, ...] = (300, 8200, 20001)) -> None:
    """A `DeviceRow` has the largest logits, whatever their ties, and any that is not finite."""
    for width in widths:
        program = t.backend.record(partial(_wanted_inputs, width=width), 4)
        if not isinstance(program, GpuProgram):
            return
        x = t.normal(4, width)
        x[1] = np.round(x[1])
        x[2] = np.sort(x[2]) - 10
        x[3, [0, width // 2, -1]] = -np.inf, np.nan, np.inf
        for outputs, wanted in (([0, 1, 2], 40), ([3], 100)):
            rows = program.start(Batch(t.batch((0, 4)).spans, embeddings=x, outputs=outputs), wanted)()
            for row, logits in zip(rows, x[outputs], strict=True):
                if isinstance(row, DeviceRow):
                    _check_candidates(t, row, logits, wanted)
        program(Batch(t.batch((0, 1)).spans, embeddings=x[:1]))
        with suppress(LogitsGone):
            if isinstance(rows[0], DeviceRow):
                t.close(_ranks(rows[0].download()), _ranks(x[3]), 0.0, "a row of an earlier pass")


def _wanted_inputs(ops: Ops, batch: Batch, width: int) -> Tensor:
    return ops.select(ops.given(batch, width), batch)


def _check_candidates(t: Trial, row: DeviceRow, logits: np.ndarray, wanted: int) -> None:
    what = f"candidates among {len(logits)}"
    ranks = _ranks(logits)
    largest = np.sort(ranks)[-max(wanted, len(row.ids)) :]
    t.close(np.sort(_ranks(row.logits)), largest, 0.0, what)
    ascending = np.unique(row.ids.clip(0, len(logits) - 1))
    t.close(row.ids.astype(np.float32), ascending.astype(np.float32), 0.0, f"the ids of {what}")
    t.close(_ranks(row.logits), ranks[row.ids], 0.0, f"the logits of {what}")
    t.close(_ranks(row.download()), ranks, 0.0, f"the whole row of {what}")


def _ranks(logits: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(logits), logits, np.float32(1e9))


def _compare(t: Trial, recorded: Forward, eager: Forward, format: str) -> None:
    backend = t.backend

    def batch(*spans: Span, **options: Any) -> Batch:
        tokens = t.rng.integers(N_VOCAB, size=sum(span.length for span in spans))
        slots = [int(span.pages is SECOND) for span in spans]  # each sequence keeps its last state
        options["state_in"] = [slot if span.start else -1 for span, slot in zip(spans, slots, strict=True)]
        options["state_out"] = np.full(len(tokens), -1)
        options["state_out"][np.cumsum([span.length for span in spans]) - 1] = slots
        return Batch(spans, None if "embeddings" in options else tokens, **options)

    batches = [
        batch(Span(0, 5, FIRST)),
        batch(Span(5, 57, FIRST), outputs=[]),
        *(batch(Span(start, 1, FIRST)) for start in range(62, 66)),  # into a new page
        batch(Span(0, 9, SECOND), Span(66, MAX_TOKENS - 9, FIRST), outputs=[8, MAX_TOKENS - 1]),
        batch(Span(137, 1, FIRST), Span(9, 1, SECOND), positions=[500, 3]),
        batch(Span(10, 4, SECOND), causal=False),
        batch(Span(14, 1, SECOND), embeddings=t.normal(1, WIDTH) / 8),
        batch(Span(0, 1, SECOND)),
    ]
    program = backend.record(recorded, MAX_TOKENS)
    results = [program(batch) for batch in batches]  # kept, since a later run must not overwrite them
    for number, (found, given) in enumerate(zip(results, batches, strict=True)):
        t.close(found, backend.to_numpy(eager(backend, given)), _tolerance(t, format), f"batch {number}")


def _tolerance(t: Trial, format: str) -> float:
    """Fusing ops may move a last bit, and that may round an activation the other way."""
    rounded = t.backend.rounds_activations and format not in ("F32", "F16")
    return 0.0 if t.backend.batch_invariant else TOLERANCES["matmul, rounded" if rounded else "record"]
