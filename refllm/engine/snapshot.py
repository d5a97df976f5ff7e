"""A sequence's cache as bytes, to be put back later. Counterpart: `llama_state_seq_get_data`.

Version 1, little-endian: the header below; the token ids as int32; each layer's keys and then its values
[S, Hkv, Dh], as float16 if the cache is and as float32 otherwise; a CRC-32 of all that.
"""

import struct
import zlib

import numpy as np

from refllm.backends.batch import cache_slots
from refllm.engine.prefix_cache import PrefixCache
from refllm.engine.scheduler import check_tokens
from refllm.errors import ContextOverflowError, InvalidInputError

MAGIC = b"refllmKV"
VERSION = 1
_HEADER = struct.Struct("<8sI32sII")  # magic, version, the model's fingerprint, tokens, exact tokens


def save_snapshot(cache: PrefixCache, tokens: list[int], fingerprint: bytes) -> bytes:
    """As many of these tokens as are in the cache."""
    history, n_tokens = cache.best_match(tokens, approximate=True)
    slots = cache_slots(history.pages, 0, n_tokens)
    data = bytearray(_HEADER.pack(MAGIC, VERSION, fingerprint, n_tokens, min(n_tokens, history.n_exact)))
    data += np.array(tokens[:n_tokens], "<i4").tobytes()
    for layer in cache.runner.cache:
        for array, kind in zip(layer.read(slots), (layer.spec.type_k, layer.spec.type_v), strict=True):
            data += array.astype(_stored_type(kind)).tobytes()
    data += struct.pack("<I", zlib.crc32(data))
    return bytes(data)


def load_snapshot(cache: PrefixCache, data: bytes, fingerprint: bytes, name: str) -> list[int]:
    """Add the sequence to the cache and return its tokens. `name` is what an error calls the data."""
    runner = cache.runner
    if len(data) < _HEADER.size + 4 or not data.startswith(MAGIC):
        raise InvalidInputError(f"{name} is not a refllm prompt cache")
    _, version, saved_by, n_tokens, n_exact = _HEADER.unpack_from(data)
    if version != VERSION:
        raise InvalidInputError(f"{name} has format version {version}; this refllm reads version {VERSION}")
    if zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
        raise InvalidInputError(f"{name} is damaged or incomplete: its checksum does not match")
    if saved_by != fingerprint:
        raise InvalidInputError(f"{name} is from another model, or other adapters, backend or cache types")
    if n_tokens > runner.n_ctx:
        raise ContextOverflowError(
            f"{name} holds {n_tokens} tokens, too many for a context of {runner.n_ctx}"
        )

    offset = _HEADER.size

    def read(dtype: str, *shape: int) -> np.ndarray:
        nonlocal offset
        start, offset = offset, offset + np.dtype(dtype).itemsize * int(np.prod(shape))
        if offset > len(data) - 4:
            raise InvalidInputError(f"{name} is damaged: it is too short for {n_tokens} tokens")
        return np.frombuffer(memoryview(data)[start:offset], dtype).reshape(shape)

    tokens = check_tokens(read("<i4", n_tokens).tolist(), runner.model.config.n_vocab)
    history = cache.open([])
    try:
        cache.make_room(history, n_tokens)
        slots = cache_slots(history.pages, 0, n_tokens)
        for layer in runner.cache:
            spec = layer.spec
            keys, values = (
                read(_stored_type(kind), n_tokens, spec.n_kv_heads, spec.head_dim).astype(np.float32)
                for kind in (spec.type_k, spec.type_v)
            )
            layer.write(slots, keys, values)
        history.tokens += tokens
        history.moved_from = n_exact if n_exact < n_tokens else None
    finally:
        cache.close(history)
    return tokens


def _stored_type(cache_type: str) -> str:
    return "<f2" if cache_type == "f16" else "<f4"
