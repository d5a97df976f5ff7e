"""Cases for the KV cache, `store` and `attend`.

A backend may round keys and values its own way, so the two steps are judged apart: what the cache holds must
be close to what was stored, and attention must be right for what the cache holds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Batch, Span, cache_slots
from refllm.backends.cache import CACHE_TYPES, CacheSpec, LayerCache
from refllm.backends.conformance.case import TOLERANCES, Case, Trial, pages_needed
from refllm.backends.interface import Backend, Program
from refllm.backends.ops import Ops, Tensor

# The most that storing may change a value by, as a share of the root mean square of its head.
STORAGE_ERRORS = {"f32": 0.0, "f16": 3e-3, "q8_0": 0.04, "q4_0": 0.65}


@dataclass(frozen=True)
class Scenario:
    spans: tuple[tuple[int, int], ...] = ((0, 19), (130, 1), (61, 7), (64, 1))  # (cached, new) tokens
    n_heads: int = 6
    n_kv_heads: int = 2
    head_dim: int = 64
    window: int = 0
    sinks: bool = False
    causal: bool = True
    sharpness: float = 2.0  # the spread of the scores
    value_dim: int | None = None
    latent: bool = False
    chunked: bool = False
    score_cap: float = 0.0


SCENARIOS = {
    "first-token": Scenario(((0, 1),)),
    "several-sequences": Scenario(),
    "long-prompt": Scenario(((0, 150),), n_heads=2, n_kv_heads=1),
    "700-keys": Scenario(((699, 1), (610, 21)), n_heads=4, head_dim=32),
    "page-edges": Scenario(((62, 1), (63, 1), (63, 2), (127, 1), (128, 1))),
    "no-shared-heads": Scenario(n_heads=3, n_kv_heads=3, head_dim=96),
    "one-kv-head": Scenario(n_heads=17, n_kv_heads=1, head_dim=32),
    "heads-of-128": Scenario(n_heads=5, n_kv_heads=1, head_dim=128),
    "heads-of-256": Scenario(n_heads=4, head_dim=256),
    "heads-of-72": Scenario(head_dim=72),
    "heads-of-6": Scenario(head_dim=6),
    "window": Scenario(((0, 90), (200, 1), (120, 11)), window=37),
    "window-of-one": Scenario(window=1),
    "sinks": Scenario(sinks=True),
    "sinks-and-window": Scenario(((300, 1), (0, 70)), sinks=True, window=64),
    "not-causal": Scenario(((0, 70), (5, 9), (0, 1)), causal=False),
    "an-image": Scenario(((0, 300),), n_heads=2, head_dim=72, causal=False),
    "exp-overflows": Scenario(sharpness=40.0),
}
# These need a backend's `attention_variants`.
VARIANTS = {
    "narrow-values": Scenario(head_dim=192, value_dim=128),
    "wide-values": Scenario(head_dim=24, value_dim=70),
    "heads-of-512": Scenario(((0, 19), (70, 1)), n_heads=4, n_kv_heads=1, head_dim=512),
    "latent": Scenario(
        ((0, 19), (270, 1)), n_heads=5, n_kv_heads=1, head_dim=576, value_dim=512, latent=True
    ),
    "latent-of-44": Scenario(n_kv_heads=1, head_dim=52, value_dim=44, latent=True),
    "chunks": Scenario(((0, 90), (296, 1), (295, 1), (510, 11)), window=37, chunked=True),
    "capped-scores": Scenario(sharpness=6.0, score_cap=5.0),
}


def cases() -> Iterator[Case]:
    def case(name: str, check: Callable[..., None], types: tuple[str, str]) -> Case:
        return Case(name, partial(check, types=types), cache_types=types)

    for kind in CACHE_TYPES:
        types = (kind, kind)
        for name, scenario in SCENARIOS.items():
            if kind in ("f32", "f16") or scenario.head_dim % 32 == 0:
                yield case(f"attend/{kind}/{name}", partial(attend, scenario=scenario), types)
        yield case(f"attend/{kind}/batch-invariant", batch_invariant, types)
        yield case(f"attend/{kind}/window-pages", window_pages, types)
        yield case(f"store/{kind}/read-back", store, types)
        yield case(f"store/{kind}/beyond-float16", beyond_float16, types)
    for name, scenario in VARIANTS.items():
        for kind in ("f16", "q8_0") if scenario.head_dim > 256 else ("f16",):  # wide heads rotate differently
            yield case(f"attend/{kind}/{name}", partial(attend, scenario=scenario), (kind, kind))
    kinds = list(CACHE_TYPES)
    for types in zip(kinds, kinds[1:] + kinds[:1], strict=True):
        yield case(f"attend/{'+'.join(types)}/mixed", partial(attend, scenario=Scenario()), types)


def attend(t: Trial, scenario: Scenario, types: tuple[str, str]) -> None:
    if scenario in VARIANTS.values() and not t.backend.attention_variants:
        return
    options = {
        name: getattr(scenario, name) for name in ("window", "value_dim", "latent", "chunked", "score_cap")
    }
    spec = CacheSpec(scenario.n_kv_heads, scenario.head_dim, *types, **options)
    batch = t.batch(*scenario.spans, causal=scenario.causal)
    cache = _used_cache(t.backend, spec, pages_needed(batch))
    n_keys = sum(span.stop for span in batch.spans)
    whole = Batch([Span(0, span.stop, span.pages) for span in batch.spans], np.zeros(n_keys, int))
    k, v = (t.normal(whole.size, spec.n_kv_heads, part.width) for part in (spec.keys, spec.values))
    _store(t.backend, cache, k, v, whole)
    stored = k, k[..., -spec.values.width :] if spec.latent else v
    for found, expected, kind in zip(cache.read(whole.slots), stored, types, strict=True):
        if scenario in VARIANTS.values():  # `store` has the other widths
            t.close(found, expected, 1.5 * STORAGE_ERRORS[kind], "read after store")

    plain = t.reference.new_cache(replace(spec, type_k="f32", type_v="f32"), cache.n_pages)
    plain.write(whole.slots, *cache.read(whole.slots))
    sinks = 2 + 2 * t.normal(scenario.n_heads)
    scale = scenario.sharpness / scenario.head_dim**0.5

    def run(ops: Backend, q: Tensor) -> Tensor:
        its_cache = plain if ops is t.reference else cache
        return ops.attend(q, its_cache, batch, scale, ops.load_vector(sinks) if scenario.sinks else None)

    q = t.normal(batch.size, scenario.n_heads, scenario.head_dim).astype(np.float16).astype(np.float32)
    t.agree("attend" if types == ("f32", "f32") else "attend, rounded", run, q)


def window_pages(t: Trial, types: tuple[str, str]) -> None:
    """A sequence outgrows a window layer's cache, and lists a page of NaN for each freed one."""
    if not t.backend.window_pages:
        return
    backend = t.backend
    spec = CacheSpec(1, 32, *types, window=40)
    n_tokens = 9 * PAGE_SIZE
    inputs = t.normal(n_tokens, 96)

    def program_of(cache: LayerCache) -> Program:
        def forward(ops: Ops, batch: Batch) -> Tensor:
            x = ops.given(batch, 96)
            q, k, v = (ops.columns(x, start, start + 32).reshape(-1, 1, 32) for start in (0, 32, 64))
            ops.store(cache, k, v, batch)
            return ops.attend(q, cache, batch, 0.2)

        return backend.record(forward, PAGE_SIZE)

    keeping = program_of(backend.new_cache(spec, 9))
    freeing = program_of(_used_cache(backend, spec, 4))
    for start, stop in pairwise([*range(0, n_tokens - 2, 50), n_tokens - 2, n_tokens - 1, n_tokens]):
        n_freed = max(0, start + 1 - spec.window) // PAGE_SIZE
        ring = [0 if page < n_freed else 1 + page % 3 for page in range(9)]
        span = Span(start, stop - start, range(9))
        expected = keeping(Batch([span], embeddings=inputs[start:stop]))
        found = freeing(Batch([replace(span, window_pages=ring)], embeddings=inputs[start:stop]))
        t.close(found, expected, TOLERANCES["attend"], f"tokens {start} to {stop}")


def batch_invariant(t: Trial, types: tuple[str, str]) -> None:
    backend = t.backend
    mine, other = t.batch((0, 300), (0, 3)).spans
    if not backend.batch_invariant:
        return
    q, (k, v) = t.normal(303, 6, 64), t.normal(2, 303, 2, 64)

    def run(cache: LayerCache, start: int, stop: int, neighbour: bool) -> np.ndarray:
        rows = list(range(start, stop))
        spans = [Span(start, stop - start, mine.pages)]
        if neighbour:
            rows = [300, 301, 302, *rows]
            spans.insert(0, other)
        batch = Batch(spans, [0] * len(rows))
        _store(backend, cache, k[rows], v[rows], batch)
        return backend.to_numpy(backend.attend(backend.from_numpy(q[rows]), cache, batch, 0.2))[
            start - stop :
        ]

    for window in (0, 70):
        first, second = (backend.new_cache(CacheSpec(2, 64, *types, window=window), 9) for _ in range(2))
        whole = run(first, 0, 300, False).copy()
        cuts = (0, 1, 8, 63, 65, 66, 280, 299, 300)
        for number, (start, stop) in enumerate(pairwise(cuts)):
            part = run(second, start, stop, number % 2 == 1)
            t.close(part, whole[start:stop], 0.0, f"tokens {start} to {stop} on their own, window {window}")


def store(t: Trial, types: tuple[str, str]) -> None:
    batch = t.batch((0, 70), (63, 2), (5, 1))
    cache = t.backend.new_cache(CacheSpec(3, 64, *types), pages_needed(batch))
    everywhere = np.arange(cache.n_pages * PAGE_SIZE)
    cache.write(everywhere, *t.normal(2, len(everywhere), 3, 64))
    others = np.setdiff1d(everywhere, batch.slots)
    before = cache.read(others)
    stored = t.normal(2, batch.size, 3, 64)
    _store(t.backend, cache, stored[0], stored[1], batch)

    held = cache.read(batch.slots)
    for found, expected, kind in zip(held, stored, types, strict=True):
        t.close(found, expected, STORAGE_ERRORS[kind], "read after store")
    t.close(np.stack(cache.read(others)), np.stack(before), 0.0, "slots outside the batch changed")
    cache.write_bytes(others[: batch.size], *cache.read_bytes(batch.slots))
    copied = np.stack(cache.read(others[: batch.size]))
    t.close(copied, np.stack(held), 0.0, "copying the bytes changed them")
    plain = t.reference.new_cache(cache.spec, cache.n_pages)  # saved states move between backends as bytes
    plain.write_bytes(batch.slots, *cache.read_bytes(batch.slots))
    t.close(np.stack(plain.read(batch.slots)), np.stack(held), 1e-5, "the bytes are not in the plain layout")


def beyond_float16(t: Trial, types: tuple[str, str]) -> None:
    """One infinite key would spoil every later token, so a narrow cache must clip."""
    batch = t.batch((0, 3))
    cache = t.backend.new_cache(CacheSpec(1, 32, *types), pages_needed(batch))
    k, v = 1e9 * t.normal(2, 3, 1, 32)
    _store(t.backend, cache, k, v, batch)
    if not np.isfinite(cache.read(cache_slots(batch.spans[0].pages, 0, 3))).all():
        t.fail("large keys or values became infinite")


def _used_cache(backend: Backend, spec: CacheSpec, n_pages: int) -> LayerCache:
    """A cache whose last owner left NaN in every slot. Giving those a weight of zero does not hide them."""
    cache = backend.new_cache(spec, n_pages)
    batch = Batch([Span(0, n_pages * PAGE_SIZE, range(n_pages))], np.zeros(n_pages * PAGE_SIZE, int))
    k, v = (
        np.full((batch.size, spec.n_kv_heads, part.width), np.nan, "f") for part in (spec.keys, spec.values)
    )
    _store(backend, cache, k, v, batch)
    return cache


def _store(backend: Backend, cache: LayerCache, k: np.ndarray, v: np.ndarray, batch: Batch) -> None:
    backend.store(cache, backend.from_numpy(k), None if cache.spec.latent else backend.from_numpy(v), batch)
