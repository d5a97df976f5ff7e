"""A sequence's cache as bytes, to be put back later. Counterpart: `llama_state_seq_get_data`.

Version 1, little-endian: the header below; the token ids as int32; as int32, the length of the sequence at
each recurrent state; the layers in order; a CRC-32 of all that. An attention layer is its keys and then its
values [S, Hkv, bytes of a head], encoded as in the cache. A recurrent layer is the two float32 arrays of
each state.
"""

import math
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from refllm.backends.batch import cache_slots
from refllm.backends.state import StateSpec
from refllm.engine.job import check_tokens
from refllm.engine.prefix_cache import PrefixCache
from refllm.engine.runner import Runner
from refllm.engine.stage import Place, Stage
from refllm.errors import ContextOverflowError, InvalidInputError

MAGIC = b"refllmKV"
VERSION = 1
MAX_STATES = 2  # the last one to go on from, and the one before it to run the same prompt again
_HEADER = struct.Struct("<8sI32sIII")  # magic, version, the model's fingerprint, tokens, exact tokens, states

Layout = list[tuple[str, tuple[int, ...]]]  # the type and shape of each array


def save_snapshot(cache: PrefixCache, tokens: list[int], fingerprint: bytes) -> bytes:
    """As many of these tokens as are in the cache."""
    sequence, n_tokens = cache.best_match(tokens, approximate=True)
    lengths = sorted(n for n in sequence.states if 0 < n <= n_tokens)[-MAX_STATES:]
    data = bytearray(
        _HEADER.pack(MAGIC, VERSION, fingerprint, n_tokens, min(n_tokens, sequence.n_exact), len(lengths))
    )
    data += np.array(tokens[:n_tokens] + lengths, "<i4").tobytes()
    slots, states = cache_slots(sequence.pages, 0, n_tokens), [sequence.states[n] for n in lengths]
    for stage, index, place, layout in _parts(cache.runner, slots, states):
        for array, (dtype, _) in zip(stage.read(index, place), layout, strict=True):
            data += array.astype(dtype).tobytes()
    data += struct.pack("<I", zlib.crc32(data))
    return bytes(data)


def load_snapshot(cache: PrefixCache, data: bytes, fingerprint: bytes, name: str) -> list[int]:
    """Add the sequence to the cache and return its tokens. `name` is what an error calls the data."""
    runner, page_manager = cache.runner, cache.page_manager
    n_tokens, n_exact, n_states = _check_header(data, fingerprint, name)
    if n_tokens > runner.n_ctx:
        raise ContextOverflowError(
            f"{name} holds {n_tokens} tokens, too many for a context of {runner.n_ctx}"
        )
    offset = _HEADER.size

    def read(dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        nonlocal offset
        start, offset = offset, offset + np.dtype(dtype).itemsize * math.prod(shape)
        if offset > len(data) - 4:
            raise InvalidInputError(f"{name} is damaged: it is too short for {n_tokens} tokens")
        return np.frombuffer(memoryview(data)[start:offset], dtype).reshape(shape)

    tokens = check_tokens(read("<i4", (n_tokens,)).tolist(), runner.model.config.n_vocab)
    lengths = read("<i4", (n_states,)).tolist()
    last = [n_tokens] if page_manager.recurrent and n_tokens else []
    if lengths[-1:] != last or lengths != sorted({n for n in lengths if n > 0})[-MAX_STATES:]:
        raise InvalidInputError(f"{name} is damaged: its recurrent states do not fit its tokens")
    if not tokens:
        return tokens
    sequence = cache.open([])
    try:
        cache.grow(sequence, n_tokens)
        page_manager.drop_states(sequence, [0])
        cache.free_states(n_states)
        if page_manager.states.n_free < n_states:
            raise ContextOverflowError(f"running requests leave no room for the recurrent states of {name}")
        sequence.states = {n: page_manager.touch(page_manager.states.take()) for n in lengths}
        slots = cache_slots(sequence.pages, 0, n_tokens)
        for stage, index, place, layout in _parts(runner, slots, list(sequence.states.values())):
            stage.write(index, place, [read(*kind) for kind in layout])
        sequence.tokens += tokens
        sequence.altered_from = n_exact if n_exact < n_tokens else None
    finally:
        cache.close(sequence)
    return tokens


def _check_header(data: bytes, fingerprint: bytes, name: str) -> list[int]:
    if len(data) < _HEADER.size + 4 or not data.startswith(MAGIC):
        raise InvalidInputError(f"{name} is not a refllm prompt cache")
    _, version, saved_by, *counts = _HEADER.unpack_from(data)
    if version != VERSION:
        raise InvalidInputError(f"{name} has format version {version}; this refllm reads version {VERSION}")
    if zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
        raise InvalidInputError(f"{name} is damaged or incomplete: its checksum does not match")
    if saved_by != fingerprint:
        raise InvalidInputError(
            f"{name} is from another model, or other adapters, drafter, backend or cache types"
        )
    return counts


def _parts(
    runner: Runner, slots: np.ndarray, states: list[int]
) -> Iterator[tuple[Stage, int, Place, Layout]]:
    for stage in runner.stages:
        for index, spec in enumerate(stage.specs):
            if isinstance(spec, StateSpec):
                for state in states:
                    yield stage, index, state, [("<f4", spec.history_shape), ("<f4", spec.memory_shape)]
            elif len(slots):
                rows = (len(slots), spec.n_kv_heads)
                yield (
                    stage,
                    index,
                    slots,
                    [("u1", (*rows, part.row_bytes)) for part in (spec.keys, spec.values)],
                )
