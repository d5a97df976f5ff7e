"""Cut a batch's attention into pieces for the threads: by tokens, and if those are too few, by keys too.

The second is split-KV, also known as flash-decoding. If that still leaves threads idle, the query heads that
share a KV head are divided as well, at the price of reading its pages more than once.
"""

from typing import NamedTuple

import numpy as np

from refllm.backends.batch import PAGE_SIZE, Batch
from refllm.backends.cache import CacheSpec
from refllm.backends.cpu.kernels.attention import SEGMENT_PAGES, TILE_TOKENS
from refllm.backends.cpu.kernels.page_products import FEW_ROWS
from refllm.backends.recording import ceil_div, round_up

SEGMENT = SEGMENT_PAGES * PAGE_SIZE
PIECES_PER_THREAD = 8
TILE_BYTES = 384 << 10
EXTRA_RESULTS = 2048  # room for results of single segments, beyond one result for each token


class AttentionSplit(NamedTuple):
    pieces: np.ndarray  # a row for each, as `kernels.attention` describes
    result_starts: np.ndarray  # [T + 1]: where each token's results start


def tokens_in_a_tile(spec: CacheSpec, group: int) -> int:
    """Fewer if many wide heads share a KV head, so that a tile's queries and sums stay in the L2 cache."""
    token_bytes = 4 * group * (spec.head_dim + spec.values.width)
    return max(1, min(TILE_TOKENS, TILE_BYTES // token_bytes))


def split_attention(
    batch: Batch, window: int, group: int, threads: float, tile_tokens: int
) -> AttentionSplit:
    """`threads` is how many there are for each KV head, and `group` how many query heads."""
    tiles = []
    token = 0
    for span in batch.spans:
        for start in range(span.start, span.stop, tile_tokens):
            count = min(tile_tokens, span.stop - start)
            first_key = max(0, start + 1 - window) if window else 0
            stop_key = start + count if batch.causal else span.stop
            tiles.append((token, count, range(first_key // SEGMENT, ceil_div(stop_key, SEGMENT))))
            token += count

    n_results = sum(count * len(segments) for _, count, segments in tiles)
    by_keys = len(tiles) < int(PIECES_PER_THREAD * threads) and n_results <= batch.size + EXTRA_RESULTS
    pieces = []
    starts = [0]
    for token, count, segments in tiles:
        result = starts[-1]
        stride = len(segments) if by_keys else 1
        if by_keys:
            pieces += [(token, count, s, s + 1, result + i, stride) for i, s in enumerate(segments)]
        else:
            pieces.append((token, count, segments.start, segments.stop, result, stride))
        starts += range(result + stride, result + stride * count + 1, stride)

    n_parts = max(1, int(threads / len(pieces)))
    n_heads = round_up(ceil_div(group, n_parts), FEW_ROWS)
    heads = [(first, min(n_heads, group - first)) for first in range(0, group, n_heads)]
    rows = [piece + part for piece in pieces for part in heads]
    return AttentionSplit(np.array(rows, np.int32), np.array(starts, np.int32))
