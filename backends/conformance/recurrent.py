"""Cases for the ops that carry a state from token to token: `causal_conv` and the two scans."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from refllm.backends.batch import Batch, Span
from refllm.backends.conformance.case import TOLERANCES, Case, Trial
from refllm.backends.interface import Backend
from refllm.backends.ops import Tensor
from refllm.backends.state import LayerState, ScanStateSpec, StateSpec

N_SLOTS = 9
N_KEY_HEADS = 2
SPECS = {
    "heads-of-128": StateSpec(4, 128, 1024, 4),
    "heads-of-32": StateSpec(6, 32, 320, 4),
    "odd-sizes": StateSpec(2, 20, 37, 2),
}
SCAN_SPECS = {
    "heads-of-80": ScanStateSpec(4, 80, 832, 4, state_size=128),
    "heads-of-32": ScanStateSpec(6, 32, 320, 4, state_size=64),
    "odd-sizes": ScanStateSpec(2, 7, 37, 2, state_size=21),
}
SPECS_OF: dict[str, Mapping[str, StateSpec]] = {
    "causal_conv": SPECS,
    "delta_rule": SPECS,
    "selective_scan": SCAN_SPECS,
}
Step = Callable[..., Tensor]  # (ops, *inputs, state=, batch=)


def cases() -> Iterator[Case]:
    for op, specs in SPECS_OF.items():
        for name, spec in specs.items():
            yield Case(f"{op}/{name}", partial(slots, op=op, spec=spec))
        yield Case(f"{op}/batch-invariant", partial(batch_invariant, op=op))
        yield Case(f"{op}/refuses", partial(refuses, op=op))


def slots(t: Trial, op: str, spec: StateSpec) -> None:
    """A fresh sequence, one that updates its slot, one that keeps copies, and one that keeps nothing."""
    state_out = np.full(82, -1)
    state_out[[69, 70, 71, 73, 75, 80]] = [0, 1, 5, 2, 6, 7]  # slot 2 is overwritten in mid-span
    batch = t.batch((0, 70), (9, 1), (4, 5), (3, 5), (1, 1), state_in=[-1, 1, 2, 3, 3], state_out=state_out)
    states = {ops: ops.new_state(spec, N_SLOTS) for ops in (t.backend, t.reference)}
    for slot in range(N_SLOTS):
        stale = 1.0 if slot in (1, 2, 3, 4) else np.nan  # a fresh sequence must not read what was left
        contents = stale * t.normal(*spec.history_shape), stale * t.normal(*spec.memory_shape)
        for state in states.values():
            state.write(slot, *contents)
    step, inputs = _operands(t, op, spec, batch.size)
    t.agree(op, lambda ops, *inputs: step(ops, *inputs, state=states[ops], batch=batch), *inputs)
    for state in states.values():
        state.copy(2, 8)
    for slot in range(N_SLOTS):
        for found, expected in zip(states[t.backend].read(slot), states[t.reference].read(slot), strict=True):
            t.close(found, expected, TOLERANCES[op], f"in slot {slot}")


def batch_invariant(t: Trial, op: str) -> None:
    ops = t.backend
    spec = SPECS_OF[op]["heads-of-32"]
    step, inputs = _operands(t, op, spec, 80)
    state = ops.new_state(spec, 1)

    def run(start: int, stop: int) -> np.ndarray:
        size = stop - start
        slots = {"state_in": [0 if start else -1], "state_out": [-1] * (size - 1) + [0]}
        batch = Batch([Span(start, size, [0, 1])], [0] * size, **slots)  # type: ignore[arg-type]
        return ops.to_numpy(
            step(ops, *(ops.from_numpy(x[start:stop]) for x in inputs), state=state, batch=batch)
        )

    whole = run(0, 80).copy()
    for start, stop in pairwise((0, 1, 3, 4, 70, 80)):
        tolerance = 0.0 if ops.batch_invariant else TOLERANCES[op]
        t.close(run(start, stop), whole[start:stop], tolerance, f"tokens {start} to {stop} on their own")


def refuses(t: Trial, op: str) -> None:
    ops = t.backend
    spec = SPECS_OF[op]["heads-of-32"]
    step, inputs = _operands(t, op, spec, 2)

    def attempt(batch: Batch, spec: StateSpec = spec) -> Callable[[], Tensor]:
        return lambda: step(ops, *map(ops.from_numpy, inputs), state=ops.new_state(spec, 2), batch=batch)

    t.refuses("reading a slot beyond the store", attempt(t.batch((5, 2), state_in=[2])))
    t.refuses("writing a slot beyond the store", attempt(t.batch((0, 2), state_out=[-1, 2])))
    t.refuses("continuing from no state", attempt(t.batch((5, 2))))
    t.refuses("too few rows", attempt(t.batch((0, 3))))
    t.refuses("a state of another shape", attempt(t.batch((0, 2)), SPECS_OF[op]["odd-sizes"]))


def _operands(t: Trial, op: str, spec: StateSpec, size: int) -> tuple[Step, list[np.ndarray]]:
    kernel = t.normal(spec.conv_taps, spec.conv_channels)
    rates = -np.exp(t.normal(spec.n_heads) - 2)

    def convolve(ops: Backend, x: Tensor, state: LayerState, batch: Batch) -> Tensor:
        return ops.causal_conv(x, ops.load_vector(kernel), state, batch)

    def delta_rule(ops: Backend, *inputs: Tensor, state: LayerState, batch: Batch) -> Tensor:
        q, k, v, alpha, beta = inputs
        return ops.delta_rule(q, k, v, alpha, beta, ops.load_vector(rates), state, batch, 1e-6)

    if op == "causal_conv":
        return convolve, [t.normal(size, spec.conv_channels)]
    if op == "selective_scan":
        return _scan_operands(t, spec, rates, size)
    q, k = t.normal(2, size, N_KEY_HEADS, spec.head_dim)
    alpha, beta = 2 * t.normal(2, size, spec.n_heads)
    k[1] *= 1e-4  # where eps matters
    alpha[-1, 0] = 100
    beta[-1, -1] = -100  # where exp overflows
    return delta_rule, [q, k, t.normal(size, spec.n_heads, spec.head_dim), alpha, beta]


def _scan_operands(t: Trial, spec: StateSpec, rates: np.ndarray, size: int) -> tuple[Step, list[np.ndarray]]:
    n_heads, state_size, head_dim = spec.memory_shape
    skip = t.normal(n_heads)

    def scan(ops: Backend, *inputs: Tensor, state: LayerState, batch: Batch) -> Tensor:
        x, B, C, dt = inputs
        return ops.selective_scan(x, B, C, dt, ops.load_vector(rates), ops.load_vector(skip), state, batch)

    B, C = t.normal(2, size, N_KEY_HEADS, state_size)
    dt = 2 * t.normal(size, n_heads)
    dt[-1, 0] = 100  # where exp overflows
    dt[-1, -1] = -100
    return scan, [t.normal(size, n_heads, head_dim), B, C, dt]
