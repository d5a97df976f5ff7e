"""Cases for bad input. Kernels use raw memory, so a wrong shape, page or token id must never reach one."""

from collections.abc import Iterator

import numpy as np

from refllm.backends.batch import Batch, Span
from refllm.backends.cache import CacheSpec
from refllm.backends.conformance.case import Case, Trial
from refllm.backends.conformance.programs import FIRST, N_PAGES, N_VOCAB, WIDTH, small_model
from refllm.backends.hadamard import Hadamard
from refllm.backends.ops import Rope, Tensor
from refllm.backends.router import Router
from refllm.quant import random_tensor

THREE = Batch([Span(0, 3, [0])], [0, 1, 2])


def cases() -> Iterator[Case]:
    for check in (add, swiglu, rms_norm, rope, select, glu, layer_norm, given, mix):
        yield Case(f"{check.__name__}/refuses", check)
    for check in (multiply, hadamard, route_by, scale_experts):
        yield Case(f"{check.__name__}/refuses", check)
    yield Case("look_up/F32/refuses", look_up, ("F32",))
    yield Case("matmul_experts/Q8_0/refuses", matmul_experts, ("Q8_0",))
    yield Case("matmul/Q8_0/refuses", matmul, ("Q8_0",))
    yield Case("embed/F32/refuses", embed, ("F32",))
    yield Case("store/f16/refuses", store, (), ("f16",))
    yield Case("attend/f16/refuses", attend, (), ("f16",))
    yield Case("record/F32/refuses", record, ("F32",), ("f16",))


def _x(t: Trial, *shape: int) -> Tensor:
    return t.backend.from_numpy(t.normal(*shape))


def add(t: Trial) -> None:
    t.refuses("a sum of different widths", lambda: _x(t, 3, 32) + _x(t, 3, 16))
    t.refuses("a sum of different heights", lambda: _x(t, 3, 32) + _x(t, 2, 32))
    t.refuses("reshaping 32 values to 35", lambda: _x(t, 3, 32).reshape(-1, 5, 7))


def swiglu(t: Trial) -> None:
    t.refuses("a gate of another width", lambda: t.backend.swiglu(_x(t, 3, 32), _x(t, 3, 16)))


def rms_norm(t: Trial) -> None:
    weight = t.backend.load_vector(t.normal(16))
    t.refuses("a weight of another width", lambda: t.backend.rms_norm(_x(t, 3, 32), weight, 1e-5))


def rope(t: Trial) -> None:
    rope = Rope(np.ones(16))
    t.refuses("more pairs than a head has", lambda: t.backend.rope(_x(t, 3, 2, 16), THREE, rope))
    t.refuses("more rows than positions", lambda: t.backend.rope(_x(t, 5, 2, 32), THREE, rope))


def select(t: Trial) -> None:
    t.refuses("a row that is not there", lambda: t.backend.select(_x(t, 2, 32), THREE))


def matmul(t: Trial) -> None:
    ops = t.backend
    weight = ops.load_matrix(random_tensor("Q8_0", (20, 64), t.rng))
    bias = ops.load_vector(t.normal(16))
    t.refuses("too narrow an input", lambda: ops.matmul(_x(t, 3, 32), weight))
    t.refuses("too wide an input", lambda: ops.matmul(_x(t, 3, 96), weight))
    t.refuses("too short a bias", lambda: ops.matmul(_x(t, 3, 64), weight, bias))


def embed(t: Trial) -> None:
    table = t.backend.load_matrix(random_tensor("F32", (2, 32), t.rng))
    t.refuses("a token id beyond the table", lambda: t.backend.embed(table, THREE))
    narrow = Batch(THREE.spans, embeddings=t.normal(3, 16))
    t.refuses("an embedding of another width", lambda: t.backend.embed(table, narrow))


def glu(t: Trial) -> None:
    t.refuses("a gate of another width", lambda: t.backend.glu(_x(t, 3, 32), _x(t, 3, 16), "gelu"))


def layer_norm(t: Trial) -> None:
    good, short = (t.backend.load_vector(t.normal(size)) for size in (32, 16))
    t.refuses("too short a weight", lambda: t.backend.layer_norm(_x(t, 3, 32), short, good, 1e-5))
    t.refuses("too short a bias", lambda: t.backend.layer_norm(_x(t, 3, 32), good, short, 1e-5))


def given(t: Trial) -> None:
    t.refuses("a batch of token ids", lambda: t.backend.given(THREE, 32))
    t.refuses("another width", lambda: t.backend.given(Batch(THREE.spans, embeddings=t.normal(3, 16)), 32))


def look_up(t: Trial) -> None:
    table = t.backend.load_matrix(random_tensor("F32", (2, 32), t.rng))
    t.refuses("a row beyond the table", lambda: t.backend.look_up(table, THREE, lambda b: b.indices))
    t.refuses("a negative row", lambda: t.backend.look_up(table, THREE, lambda b: b.indices - 1))


def multiply(t: Trial) -> None:
    t.refuses("another width", lambda: t.backend.multiply(_x(t, 3, 32), _x(t, 3, 16)))
    t.refuses("too few heads", lambda: t.backend.multiply(_x(t, 3, 4, 32), _x(t, 3, 2, 1)))


def hadamard(t: Trial) -> None:
    rotation = Hadamard(16, np.ones(32, np.float32), np.arange(32, dtype=np.int32))
    t.refuses("another width", lambda: t.backend.hadamard(_x(t, 3, 64), rotation))


def route_by(t: Trial) -> None:
    ops = t.backend
    scores = _x(t, 3, 8)
    t.refuses("unequal groups", lambda: ops.route_by(scores, 2, Router(n_groups=3)))
    t.refuses("more experts than their groups have", lambda: ops.route_by(scores, 3, Router(n_groups=4)))
    t.refuses("too short a bias", lambda: ops.route_by(scores, 2, Router(), ops.load_vector(t.normal(4))))


def scale_experts(t: Trial) -> None:
    ops = t.backend
    routing = ops.route(_x(t, 3, 4), 2)
    scales = ops.load_vector(t.normal(4))
    t.refuses("more outputs than experts", lambda: ops.scale_experts(_x(t, 3, 3, 32), routing, scales))


def mix(t: Trial) -> None:
    routing = t.backend.route(_x(t, 3, 4), 2)
    t.refuses("more outputs than experts", lambda: t.backend.mix(_x(t, 3, 3, 32), routing))
    t.refuses("more tokens than were routed", lambda: t.backend.mix(_x(t, 4, 2, 32), routing))


def matmul_experts(t: Trial) -> None:
    ops = t.backend
    weights = ops.load_experts(random_tensor("Q8_0", (4, 20, 64), t.rng))
    routing = ops.route(_x(t, 3, 4), 2)
    t.refuses("too narrow an input", lambda: ops.matmul_experts(_x(t, 3, 32), weights, routing))
    t.refuses("too few tokens", lambda: ops.matmul_experts(_x(t, 2, 64), weights, routing))
    t.refuses("more inputs than experts", lambda: ops.matmul_experts(_x(t, 3, 3, 64), weights, routing))


def store(t: Trial) -> None:
    ops = t.backend
    good = _x(t, 3, 2, 32)
    cache = ops.new_cache(CacheSpec(2, 32), 2)
    outside = Batch([Span(0, 3, [2])], [0, 0, 0])
    t.refuses("a page beyond the cache", lambda: ops.store(cache, good, good, outside))
    t.refuses("a key of another width", lambda: ops.store(cache, _x(t, 3, 2, 64), good, THREE))
    t.refuses("too few values", lambda: ops.store(cache, good, _x(t, 2, 2, 32), THREE))


def attend(t: Trial) -> None:
    ops = t.backend
    good = _x(t, 3, 4, 32)
    cache = ops.new_cache(CacheSpec(2, 32), 2)
    outside = Batch([Span(64, 3, [2, 0])], [0, 0, 0])
    sinks = ops.load_vector(t.normal(2))
    t.refuses("an earlier page beyond the cache", lambda: ops.attend(good, cache, outside, 1.0))
    t.refuses("a query of another width", lambda: ops.attend(_x(t, 3, 4, 64), cache, THREE, 1.0))
    t.refuses("3 heads for 2 KV heads", lambda: ops.attend(_x(t, 3, 3, 32), cache, THREE, 1.0))
    t.refuses("too few queries", lambda: ops.attend(_x(t, 2, 4, 32), cache, THREE, 1.0))
    t.refuses("too few sinks", lambda: ops.attend(good, cache, THREE, 1.0, sinks))


def record(t: Trial) -> None:
    """A program checks every batch, not only its first, and a refusal does it no harm."""
    program = t.backend.record(small_model(t, "F32"), 8)
    span = Span(0, 2, FIRST)
    before = program(Batch([span], [1, 2])).copy()
    t.refuses("a token id beyond the table", lambda: program(Batch([span], [1, N_VOCAB])))
    t.refuses("a page beyond the cache", lambda: program(Batch([Span(0, 2, [N_PAGES])], [1, 2])))
    t.refuses("too wide an embedding", lambda: program(Batch([span], embeddings=t.normal(2, 2 * WIDTH))))
    t.close(program(Batch([span], [1, 2])), before, 0.0, "after the refusals")
