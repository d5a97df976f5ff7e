"""Cases for the ops that treat each token alone, at sizes that fill no whole vector."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from refllm.backends.activations import ACTIVATIONS, GATES
from refllm.backends.batch import Batch
from refllm.backends.conformance.case import Case, Trial
from refllm.backends.hadamard import Hadamard
from refllm.backends.ops import Rope

SHAPES = [(1, 1), (1, 64), (3, 17), (5, 100), (2, 1031), (67, 96), (4, 3, 40)]
FREQUENCIES = 10000.0 ** -np.linspace(0, 1, 36, endpoint=False)
ROPES = {  # with the head width
    "neighbours": (Rope(FREQUENCIES[:32]), 64),
    "neox": (Rope(FREQUENCIES, neox=True), 72),
    "neighbours-partial": (Rope(FREQUENCIES[::7]), 40),
    "neox-partial": (Rope(FREQUENCIES[::4], neox=True), 80),
    "magnitude": (Rope(FREQUENCIES[::2], magnitude=1.3), 48),
    "three-axes": (Rope(FREQUENCIES[:32], neox=True, axes=np.arange(32) % 3), 128),
}


def cases() -> Iterator[Case]:
    yield Case("add/sizes", add)
    yield Case("scale/sizes", scale)
    yield Case("multiply/sizes", multiply)
    yield Case("clamp/sizes", clamp)
    yield Case("affine/sizes", affine)
    yield Case("select/rows", select)
    yield Case("rms_norm/sizes", rms_norm)
    yield Case("rms_norm/eps-dominates", partial(rms_norm, size=1e-3))
    yield Case("rms_norm/zeros", partial(rms_norm, size=0.0))
    yield Case("rms_norm/beyond-float16", partial(rms_norm, size=1e6))
    yield Case("swiglu/sizes", swiglu)
    yield Case("swiglu/exp-overflows", partial(swiglu, size=200.0))
    yield Case("layer_norm/sizes", layer_norm)
    yield Case("layer_norm/eps-dominates", partial(layer_norm, size=1e-3))
    yield Case("layer_norm/far-from-zero", partial(layer_norm, mean=10.0))
    yield Case("columns/sizes", columns)
    yield Case("concat/sizes", concat)
    yield Case("hadamard/sizes", hadamard)
    yield Case("given/embeddings", given)
    yield Case("export/rows", export)
    for kind in GATES:
        yield Case(f"glu/{kind}", partial(glu, kind=kind))
    for kind in ACTIVATIONS:
        yield Case(f"activate/{kind}", partial(activate, kind=kind))
    for name, (rope, head_dim) in ROPES.items():
        yield Case(f"rope/{name}", partial(rotate, rope=rope, head_dim=head_dim))


def add(t: Trial) -> None:
    for shape in SHAPES:
        t.agree("add", lambda ops, x, y: x + y, t.normal(*shape), t.normal(*shape))
    t.agree("add", lambda ops, x: (x + x).reshape(-1, 5, 7), t.normal(3, 35))


def scale(t: Trial) -> None:
    for shape in SHAPES:
        t.op_agrees("scale", [t.normal(*shape)], -33.9)


def multiply(t: Trial) -> None:
    for shape in SHAPES:
        t.op_agrees("multiply", [t.normal(*shape), t.normal(*shape)])
        t.op_agrees("multiply", [t.normal(*shape), t.normal(*shape[:-1], 1)])
    t.op_agrees("multiply", [t.normal(4, 1, 37), t.normal(4, 3, 1)])


def clamp(t: Trial) -> None:
    for shape in SHAPES:
        t.op_agrees("clamp", [t.normal(*shape)], -0.5, 1.25)
    t.op_agrees("clamp", [t.normal(3, 17)], -np.inf, 0.0)
    t.op_agrees("clamp", _with_nan(t, 1), -0.5, 1.25)


def affine(t: Trial) -> None:
    for shape in SHAPES[1:-1]:
        weight, bias = t.normal(2, shape[1])
        for vectors in ((weight, bias), (weight, None), (None, bias)):
            t.op_agrees("affine", [t.normal(*shape)], *vectors)


def select(t: Trial) -> None:
    for outputs in (None, [6], [3, 6], [5, 0, 5], []):
        batch = t.batch((0, 4), (9, 3), outputs=outputs)
        t.op_agrees("select", [t.normal(7, 37)], batch)


def rms_norm(t: Trial, size: float = 1.0) -> None:
    for shape in SHAPES:
        t.op_agrees("rms_norm", [size * t.normal(*shape)], t.normal(shape[-1]), 1e-5)


def swiglu(t: Trial, size: float = 3.0) -> None:
    for shape in SHAPES[1:]:
        t.op_agrees("swiglu", [size * t.normal(*shape), t.normal(*shape)])


def layer_norm(t: Trial, size: float = 1.0, mean: float = 0.0) -> None:
    for shape in SHAPES:
        t.op_agrees("layer_norm", [mean + size * t.normal(*shape)], *t.normal(2, shape[-1]), 1e-5)


def glu(t: Trial, kind: str) -> None:
    for shape, size in zip(SHAPES[1:], (1, 5, 5, 200, 5, 5), strict=True):
        t.op_agrees("glu", [size * t.normal(*shape), 5 * t.normal(*shape)], kind)
    t.op_agrees("glu", _with_nan(t, 2), kind)


def activate(t: Trial, kind: str) -> None:
    for shape, size in zip(SHAPES[1:], (1, 3, 3, 200, 3, 3), strict=True):
        t.op_agrees("activate", [size * t.normal(*shape)], kind)
    t.op_agrees("activate", _with_nan(t, 1), kind)


def _with_nan(t: Trial, count: int) -> np.ndarray:
    """Inputs with one NaN each, which a careless minimum or maximum would swallow."""
    inputs = t.normal(count, 2, 40)
    inputs[range(count), 0, range(count)] = np.nan
    return inputs


def columns(t: Trial) -> None:
    for start, stop in ((0, 100), (0, 1), (3, 40), (64, 100)):
        t.op_agrees("columns", [t.normal(5, 100)], start, stop)
        t.op_agrees("columns", [t.normal(2, 3, 100)], start, stop)


def concat(t: Trial) -> None:
    for a, b in (((5, 64), (5, 64)), ((1, 1), (1, 100)), ((2, 3, 37), (2, 3, 5)), ((4, 1, 8), (4, 3, 70))):
        t.op_agrees("concat", [t.normal(*a), t.normal(*b)])


def hadamard(t: Trial) -> None:
    for block_size, shape in ((1, (2, 5)), (4, (3, 20)), (32, (2, 3, 96)), (1024, (3, 2048))):
        order = t.rng.permutation(shape[-1]).astype(np.int32)
        t.op_agrees("hadamard", [t.normal(*shape)], Hadamard(block_size, np.sign(t.normal(shape[-1])), order))


def given(t: Trial) -> None:
    batch = Batch(t.batch((0, 3)).spans, embeddings=t.normal(3, 37))
    t.op_agrees("given", [], batch, 37)


def export(t: Trial) -> None:
    x, into = t.normal(3, 37), t.normal(5, 37)
    expected = np.concatenate([x, into[3:]])
    t.backend.export(t.backend.from_numpy(x), into)
    t.close(into, expected, 0.0, "the caller's array")


def rotate(t: Trial, rope: Rope, head_dim: int) -> None:
    def at(positions: np.ndarray | None) -> None:
        batch = t.batch((0, 5), (700, 2), positions=positions)
        t.op_agrees("rope", [t.normal(7, 3, head_dim)], batch, rope)

    at(None)
    at(t.rng.integers(250_000, size=7))  # angles computed in float32 are far off by here
    at(t.rng.integers(100, size=(3, 7)))
