"""Attention in two steps, for those who want to see its weights. `Ops.attend` never holds them all."""

from collections.abc import Iterator

import numpy as np

from refllm.backends import Batch, LayerCache
from refllm.backends.batch import cache_slots
from refllm.backends.ops import attention_weights
from refllm.quant import PackedTensor, dequantize


def attention_map(
    q: np.ndarray, cache: LayerCache, batch: Batch, scale: float, sinks: PackedTensor | None
) -> np.ndarray:
    """How much each token's heads read from each token of its sequence. -> [T, H, S]

    S is the length of the longest sequence. With sinks, a head's weights sum to less than one.
    """
    n_heads = q.shape[1]
    weights = np.zeros((batch.size, n_heads, max(span.stop for span in batch.spans)), np.float32)
    sink_scores = np.full(n_heads, -np.inf) if sinks is None else dequantize(sinks)
    ranges = cache.spec.key_ranges(batch)
    for rows, head, k, _ in each_head(cache, batch, n_heads):
        weights[rows, head, : len(k)] = head_weights(
            q[rows, head], k, ranges[rows], scale, sink_scores[head], cache.spec.score_cap
        )
    return weights


def apply_attention_map(weights: np.ndarray, cache: LayerCache, batch: Batch) -> np.ndarray:
    """[T, H, S] -> [T, H, Dh]"""
    heads = np.empty((*weights.shape[:2], cache.spec.values.width), np.float32)
    for rows, head, _, v in each_head(cache, batch, weights.shape[1]):
        heads[rows, head] = weights[rows, head, : len(v)] @ v
    return heads


def each_head(
    cache: LayerCache, batch: Batch, n_heads: int
) -> Iterator[tuple[slice, int, np.ndarray, np.ndarray]]:
    """For each span and query head: the span's rows, the head, and its keys and values [S, Dh]."""
    group = n_heads // cache.spec.n_kv_heads  # GQA
    for span, rows in zip(batch.for_window(cache.spec.window).spans, batch.span_rows(), strict=True):
        k, v = cache.read(cache_slots(span.pages, 0, span.stop))
        if cache.spec.window:  # what has left the window may be anyone's by now
            gone = slice(max(0, span.start + 1 - cache.spec.window))
            k[gone] = v[gone] = 0
        for head in range(n_heads):
            yield slice(rows.start, rows.stop), head, k[:, head // group], v[:, head // group]


def head_weights(
    q: np.ndarray, k: np.ndarray, ranges: np.ndarray, scale: float, sink: float, cap: float = 0.0
) -> np.ndarray:
    """softmax(scale * q.k) over the keys in each token's range. -> [T, S]"""
    keys = np.arange(len(k))
    return attention_weights(scale * (q @ k.T), (keys < ranges[:, :1]) | (keys >= ranges[:, 1:]), sink, cap)
