"""Mistakes in attention: its scale, its head map, its mask and the KV cache."""

import math
from collections.abc import Iterator

import numpy as np

from refllm.engine.attention_maps import each_head, head_weights
from refllm.engine.hooks import Intermediate
from refllm.tools.diff.mistakes.mistake import (
    Evidence,
    Make,
    Mistake,
    WrongNumber,
    constant,
    with_argument,
)


def attention_mistakes(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake | WrongNumber]:
    q, cache, batch, scale, *_ = tensor._arguments
    n_tokens, n_heads, head_dim = q.shape
    n_kv_heads = cache.spec.n_kv_heads
    window = cache.spec.window
    scales = {"1": 1.0, "1/sqrt(Dh)": head_dim**-0.5, "1/Dh": 1 / head_dim}
    scales["1/sqrt(D)"] = tensor._model.config.width**-0.5
    for name, other in scales.items():
        if not math.isclose(other, scale):
            yield Mistake(f"an attention scale of {name}", with_argument(3, constant(other)), "scale")
    text = "an attention scale {:.5g} times the right one"
    yield WrongNumber(text, lambda factor: with_argument(3, lambda scale: scale * factor), 1.0, (), "scale")
    if tensor.weight:
        yield Mistake("no attention sinks", with_argument(4, constant(None)))
    if 1 < n_kv_heads < n_heads:
        text = "query head h reading KV head h % Hkv, not h // (H / Hkv)"
        yield Mistake(text, _attention(sources=np.arange(n_heads) % n_kv_heads * (n_heads // n_kv_heads)))
    if n_kv_heads > 1:
        yield Mistake("every query head reading KV head 0", _attention(sources=np.zeros(n_heads, int)))
    if cache.spec.values.width == head_dim:
        yield Mistake("K and V swapped in the cache", _attention(swapped=True))
    if cache.spec.score_cap:
        yield Mistake("no softcapping of attention scores", _attention(capped=False))
    if cache.spec.chunked:
        yield Mistake("a sliding window in place of chunks", _attention(ranges=batch.key_ranges(window)))
    for other in {0, window - 1, window + 1, evidence.position} - {window, -1}:
        if other < n_tokens and (other or window):
            text = f"a sliding window of {other}" if other else "no sliding window"
            yield Mistake(text, _attention(ranges=batch.key_ranges(other)), "window")

    ranges = cache.spec.key_ranges(batch)
    n_prompt = len(evidence.trace.prompt)
    decoded = np.arange(n_tokens) >= n_prompt
    first, stop = ranges.T
    if batch.causal:
        yield Mistake("no causal mask", _attention(ranges=np.stack([first, np.maximum(stop, n_prompt)], 1)))
        ahead = np.where(decoded, stop, np.minimum(stop + 1, n_prompt))
        yield Mistake("each token seeing the next one", _attention(ranges=np.stack([first, ahead], 1)))
        behind = np.maximum(stop - 1, 1)
        yield Mistake("no token seeing itself", _attention(ranges=np.stack([first, behind], 1)))
    else:
        causal = np.stack([first, np.arange(1, n_tokens + 1)], 1)
        yield Mistake("a causal mask", _attention(ranges=causal))
    if decoded.any():
        late = np.stack([np.where(decoded, n_prompt, first), stop], 1)
        yield Mistake("decode steps that do not see the prompt", _attention(ranges=late))
    text = f"the key and value of position {evidence.position} missing from the cache"
    yield Mistake(text, _attention(lost=evidence.position))


def _attention(
    ranges: np.ndarray | None = None,
    sources: np.ndarray | None = None,
    swapped: bool = False,
    lost: int | None = None,
    capped: bool = True,
) -> Make:
    """Attention over other key `ranges` [T, 2], or with head h reading the KV head of head `sources[h]`."""

    def make(tensor: Intermediate) -> np.ndarray:
        q, cache, batch, scale, *rest = tensor._arguments
        sinks = rest[0] if tensor.weight else np.full(q.shape[1], -np.inf)
        seen = cache.spec.key_ranges(batch) if ranges is None else ranges
        cap = cache.spec.score_cap if capped else 0.0
        cached = [(v, k) if swapped else (k, v) for _, _, k, v in each_head(cache, batch, q.shape[1])]
        heads = np.empty_like(tensor.values)
        for head in range(q.shape[1]):
            k, v = (each.copy() for each in cached[head if sources is None else sources[head]])
            if lost is not None:
                k[lost] = v[lost] = 0
            heads[:, head] = head_weights(q[:, head], k, seen, scale, sinks[head], cap) @ v
        return heads

    return make
