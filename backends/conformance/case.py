"""A case, and the helpers that all cases share: seeded inputs, and comparison with the NumPy definitions."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refllm.backends import open_backend
from refllm.backends.batch import Batch, Span, pages_for
from refllm.backends.interface import Backend
from refllm.backends.ops import Tensor
from refllm.backends.reference import ReferenceBackend
from refllm.errors import InvalidInputError

# The largest error allowed in any value, as a share of the root mean square of its row.
TOLERANCES = {
    **dict.fromkeys(["add", "select", "columns", "concat", "given", "export", "clamp"], 0.0),
    **dict.fromkeys(["scale", "multiply", "scale_experts", "embed", "look_up"], 1e-6),
    **dict.fromkeys(["rms_norm", "layer_norm", "rope", "route", "route_by", "mix", "causal_conv"], 1e-5),
    **dict.fromkeys(["delta_rule", "selective_scan"], 2e-4),
    "affine": 1e-5,
    **dict.fromkeys(["swiglu", "glu", "activate", "hadamard"], 2e-5),
    "matmul": 5e-5,  # float weights, or activations that int8 holds exactly
    "matmul, rounded": 0.04,  # quantized weights, in a backend that `rounds_activations`
    "attend": 1e-4,  # an f32 cache
    "attend, rounded": 5e-3,  # other caches: queries and weights may be rounded to float16
    "record": 5e-3,  # against the same ops run one by one; 0 if the backend is `batch_invariant`
}


class Nonconforming(AssertionError):
    """A backend did not do what the definition of an op says."""


@dataclass(frozen=True)
class Case:
    name: str  # "op/what it tries", with any weight format or cache type in between
    check: Callable[["Trial"], None] = field(repr=False)
    formats: tuple[str, ...] = ()
    cache_types: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name

    @property
    def op(self) -> str:
        return self.name.partition("/")[0]

    def run(self, backend: Backend | str, *, finite_only: bool = False) -> None:
        """Raise `Nonconforming` if the backend, given open or by name, fails this case.

        With `finite_only`, anything may stand where NaN or infinity should.
        """
        if isinstance(backend, str):
            with open_backend(backend) as opened:
                return self.run(opened, finite_only=finite_only)
        with np.errstate(all="ignore"):
            return self.check(Trial(self.name, backend, finite_only))


class Trial:
    """One run of a case. Its random numbers depend only on the case's name."""

    def __init__(self, name: str, backend: Backend, finite_only: bool = False) -> None:
        self._finite_only = finite_only
        self.name = name
        self.backend = backend
        self.reference = ReferenceBackend(1)
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def batch(self, *spans: tuple[int, int], n_vocab: int = 1, **options: Any) -> Batch:
        """Random tokens for spans given as (start, length). Their pages are scattered, never page 0."""
        counts = [pages_for(start + length) for start, length in spans]
        pages = np.split(1 + self.rng.permutation(sum(counts) + 2), np.cumsum(counts))
        tokens = self.rng.integers(n_vocab, size=sum(length for _, length in spans))
        return Batch(
            [Span(*span, own.tolist()) for span, own in zip(spans, pages, strict=False)], tokens, **options
        )

    def agree(self, tolerance: str, run: Callable[..., Tensor], *inputs: np.ndarray) -> None:
        """`run(ops, *inputs)` must give the definition's result, and leave its inputs as they were."""
        backend = self.backend
        tensors = [backend.from_numpy(array.copy()) for array in inputs]
        found = backend.to_numpy(run(backend, *tensors))
        self.close(found, run(self.reference, *inputs), TOLERANCES[tolerance], f"for {_shapes(inputs)}")
        for tensor, array in zip(tensors, inputs, strict=True):
            self.close(backend.to_numpy(tensor), array, 0.0, "an input was overwritten")

    def op_agrees(self, op: str, inputs: Iterable[np.ndarray], *others: Any) -> None:
        """`agree` for `ops.OP(*inputs, *others)`. Any array among the `others` is loaded as a vector."""

        def run(ops: Backend, *tensors: Tensor) -> Tensor:
            loaded = (ops.load_vector(x) if isinstance(x, np.ndarray) else x for x in others)
            return getattr(ops, op)(*tensors, *loaded)

        self.agree(op, run, *inputs)

    def close(self, found: np.ndarray, expected: np.ndarray, tolerance: float, context: str) -> None:
        """Values that should not be finite may be NaN or infinite alike."""
        if found.shape != expected.shape or found.dtype != expected.dtype:
            self.fail(f"{context}: got {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}")
        finite = np.isfinite(expected)
        size = np.sqrt(np.mean(np.square(np.where(finite, expected, 0), dtype=np.float64), -1, keepdims=True))
        good = np.where(
            finite, np.abs(found - expected) <= tolerance * size, ~np.isfinite(found) | self._finite_only
        )
        if not good.all():
            at = tuple(map(int, np.argwhere(~good)[0]))
            self.fail(
                f"{context}: {(~good).sum()} of {good.size} values are off; at {at} is {found[at]:.9g}, "
                f"not {expected[at]:.9g} within {tolerance * size[at[:-1]].item():.2g}"
            )

    def refuses(self, what: str, attempt: Callable[[], object]) -> None:
        try:
            attempt()
        except (InvalidInputError, ValueError, IndexError):  # the last two are how NumPy refuses
            return
        self.fail(f"{what} was accepted")

    def fail(self, reason: str) -> None:
        raise Nonconforming(f"{self.backend.name} fails {self.name}: {reason}")


def pages_needed(batch: Batch) -> int:
    return int(batch.page_table.max()) + 2


def _shapes(inputs: Sequence[np.ndarray]) -> str:
    return " and ".join(str(array.shape) for array in inputs) or "this batch"
