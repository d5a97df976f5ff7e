"""A sequence's KV cache and recurrent state as bytes. Counterpart: `llama_state_seq_get_data`.

Version 2, little-endian: the header below; as uint32, the first token that sliding-window layers still hold;
the token ids as int32; as int32, the length of the sequence at each recurrent state; the caches in order; a
CRC-32 of all that. A KV cache is its keys and then its values [S, Hkv, bytes of a head], encoded as in
memory. Recurrent state is the float32 arrays of each state in turn.

Version 1 lacks the uint32: its sliding-window layers hold every token.
"""

import math
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from refllm.backends.batch import PAGE_SIZE, pages_for
from refllm.backends.cache_interface import CacheGroup, Spec
from refllm.engine.job import check_tokens
from refllm.engine.pages import FREED, CachedSequence
from refllm.engine.prefix_cache import PrefixCache
from refllm.engine.runner import Runner
from refllm.engine.stage import Stage
from refllm.errors import ContextOverflowError, InvalidInputError

MAGIC = b"refllmKV"
VERSION = 2
MAX_STATES = 2  # the last one to go on from, and the one before it to run the same prompt again
_HEADER = struct.Struct("<8sI32sIII")  # magic, version, the model's fingerprint, tokens, exact tokens, states


def save_snapshot(cache: PrefixCache, tokens: list[int], fingerprint: bytes) -> bytes:
    """As many of these tokens as are in the cache."""
    sequence, n_tokens = cache.best_match(tokens, approximate=True)
    lengths = sorted(n for n in sequence.states if 0 < n <= n_tokens)[-MAX_STATES:]
    window_pages = sequence.window_pages[: pages_for(n_tokens)]
    window_start = PAGE_SIZE * max((i + 1 for i, page in enumerate(window_pages) if page == FREED), default=0)
    data = bytearray(
        _HEADER.pack(MAGIC, VERSION, fingerprint, n_tokens, min(n_tokens, sequence.n_exact), len(lengths))
    )
    data += np.array([window_start, *tokens[:n_tokens], *lengths], "<i4").tobytes()
    for stage, index, spec, slots in _parts(cache.runner, sequence, window_start, n_tokens, lengths):
        for array, (dtype, _) in zip(stage.read(index, slots), spec.slot_arrays, strict=True):
            data += array.astype(dtype).tobytes()
    data += struct.pack("<I", zlib.crc32(data))
    return bytes(data)


def load_snapshot(cache: PrefixCache, data: bytes, fingerprint: bytes, name: str) -> list[int]:
    """Add the sequence to the cache and return its tokens. `name` is what an error calls the data."""
    runner = cache.runner
    version, n_tokens, n_exact, n_states = _check_header(data, fingerprint, name)
    if n_tokens > runner.n_ctx:
        raise ContextOverflowError(
            f"{name} holds {n_tokens} tokens, too many for a context of {runner.n_ctx}"
        )
    offset = _HEADER.size

    def read(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        nonlocal offset
        start = offset
        offset += np.dtype(dtype).itemsize * math.prod(shape)
        if offset > len(data) - 4:
            raise InvalidInputError(f"{name} is damaged: it is too short for {n_tokens} tokens")
        return np.frombuffer(memoryview(data)[start:offset], dtype).reshape(shape)

    window_start = read("<u4", ()).item() if version > 1 else 0
    tokens = check_tokens(read("<i4", (n_tokens,)).tolist(), runner.model.config.n_vocab)
    lengths = read("<i4", (n_states,)).tolist()
    last = [n_tokens] if cache.page_manager.recurrent and n_tokens else []
    if lengths[-1:] != last or lengths != sorted({n for n in lengths if n > 0})[-MAX_STATES:]:
        raise InvalidInputError(f"{name} is damaged: its recurrent states do not fit its tokens")
    window = runner.capacity.window
    if window_start % PAGE_SIZE or window_start > (max(0, n_tokens + 1 - window) if window else 0):
        raise InvalidInputError(f"{name} lacks keys that this model's sliding-window layers need")
    if not tokens:
        return tokens
    n_freed = 0
    if windows := cache.page_manager.windows:  # the file may hold more of these layers than there is room for
        share = windows.allocator.size // runner.n_sequences
        cache.free_window_pages(min(share, pages_for(n_tokens - window_start)))
        n_surplus = pages_for(n_tokens) - min(share, windows.allocator.n_free)
        n_freed = max(window_start // PAGE_SIZE, min(n_surplus, windows.in_window(n_tokens).start))
    sequence = cache.open([])
    try:
        sequence.window_pages = [FREED] * n_freed
        _make_room(cache, sequence, n_tokens, lengths, name)
        for stage, index, spec, slots in _parts(runner, sequence, n_freed * PAGE_SIZE, n_tokens, lengths):
            n_skipped = n_freed * PAGE_SIZE - window_start if spec.window else 0
            arrays = [read(dtype, (n_skipped + len(slots), *shape)) for dtype, shape in spec.slot_arrays]
            stage.write(index, slots, [array[n_skipped:] for array in arrays])
        sequence.tokens += tokens
        sequence.altered_from = n_exact if n_exact < n_tokens else None
    finally:
        cache.close(sequence)
    return tokens


def _make_room(
    cache: PrefixCache, sequence: CachedSequence, n_tokens: int, lengths: list[int], name: str
) -> None:
    page_manager = cache.page_manager
    cache.grow(sequence, n_tokens)
    page_manager.drop_states(sequence, [0])
    cache.free_states(len(lengths))
    if page_manager.states.n_free < len(lengths):
        raise ContextOverflowError(f"running requests leave no room for the recurrent states of {name}")
    sequence.states = {n: page_manager.touch(page_manager.states.take()) for n in lengths}


def _check_header(data: bytes, fingerprint: bytes, name: str) -> list[int]:
    if len(data) < _HEADER.size + 4 or not data.startswith(MAGIC):
        raise InvalidInputError(f"{name} is not a refllm prompt cache")
    _, version, saved_by, *counts = _HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise InvalidInputError(f"{name} has format version {version}; this refllm reads 1 to {VERSION}")
    if zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
        raise InvalidInputError(f"{name} is damaged or incomplete: its checksum does not match")
    if saved_by != fingerprint:
        raise InvalidInputError(
            f"{name} is from another model, or other adapters, drafter, backend or cache types"
        )
    return [version, *counts]


def _parts(
    runner: Runner, sequence: CachedSequence, window_start: int, n_tokens: int, lengths: list[int]
) -> Iterator[tuple[Stage, int, Spec, np.ndarray]]:
    """Each run of slots that is stored, in order, after the stage and the cache that hold it."""
    runs = {
        CacheGroup.FULL: [sequence.slots(CacheGroup.FULL, 0, n_tokens)],
        CacheGroup.STATE: [np.array([sequence.states[n]]) for n in lengths],
    }
    if runner.capacity.window:
        runs[CacheGroup.WINDOW] = [sequence.slots(CacheGroup.WINDOW, window_start, n_tokens)]
    for stage in runner.stages if n_tokens else ():
        for index, spec in enumerate(stage.specs):
            for slots in runs[runner.capacity.group_of(spec)]:
                yield stage, index, spec, slots
