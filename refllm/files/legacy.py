"""Read the llama files that came before GGUF, and present them as if they were GGUF.

    magic  version (none in GGML)
    n_vocab  n_embd  n_mult  n_head  n_layer  n_rot  file type
    per token:   length, bytes, score (none in GGML)
    per tensor:  dimension count, name length, type id, dimensions, name, padding (GGJT only), data

Some hyperparameters can be read off the tensors' shapes. Three were never stored, so we guess and say so.
Counterpart: llama.cpp's convert_llama_ggml_to_gguf.py; llama.cpp itself dropped these files in 2023.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from refllm.errors import UnsupportedError
from refllm.files.legacy_blocks import OldLayout
from refllm.files.mapped import MAX_STRINGS, Cursor, MappedFile, decode, round_up
from refllm.files.model_file import (
    MAX_TENSORS,
    QUANTIZATION_VERSION,
    ModelFile,
    TensorEntry,
    checked_name,
    checked_shape,
    map_tensor,
)
from refllm.quant import get_format

CONTAINERS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT"}  # each name, as a little-endian number

# The tensor types of each container. GGML's Q4_1 is left out: nothing tells its two layouts apart.
_TYPE_IDS = {
    "GGML": (0, 1, 2),
    "GGMF v1": (0, 1, 2, 3),
    "GGJT v1": (0, 1, 2, 3, 6, 7, 8),
    "GGJT v2": (0, 1, 2, 3, 6, 7, 8),
    "GGJT v3": (0, 1, 2, 3, 6, 7, 8, 10, 11, 12, 13, 14),
}
_REFUSED_TYPES = {3: "Q4_1", 4: "Q4_2", 5: "Q4_3"}
_GLOBAL_NAMES = {"tok_embeddings": "token_embd", "norm": "output_norm", "output": "output"}
_LAYER_NAMES = {
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
_TENSOR_NAME = re.compile(r"(?:layers\.(?P<layer>0|[1-9][0-9]{0,5})\.)?(?P<role>.*)\.weight")
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6  # GGUF's token types
_LOST_BYTE = "\ufffd".encode()  # what the first files hold for every byte over 127
_GGJT_ALIGNMENT = 32
_MAX_TOKEN_BYTES = 4096
_NOT_LLAMA = "is damaged, or holds a model other than llama, which is all that refllm reads in legacy form"


class _Header(NamedTuple):
    vocab: int
    width: int
    ffn_multiple: int  # unused: the tensors' shapes give the FFN width
    heads: int
    layers: int
    rope_dims: int  # unused: often wrong, and llama rotates whole heads
    file_type: int


def read_legacy(file: MappedFile) -> ModelFile:
    cursor = Cursor(file)
    kind = CONTAINERS[cursor.take(4)]
    version = 1 if kind == "GGML" else cursor.u32()
    model = ModelFile((file.path,), kind if kind == "GGML" else f"{kind} v{version}")
    if model.container not in _TYPE_IDS:
        raise UnsupportedError(
            f"{file.path} is {model.container}; refllm reads {', '.join(_TYPE_IDS)} and GGUF"
        )
    sizes = _Header(*cursor.unpack("7I"))
    plausible = 3 <= sizes.vocab <= MAX_STRINGS and 0 < sizes.layers * len(_LAYER_NAMES) <= MAX_TENSORS
    if not plausible or not 0 < sizes.heads <= sizes.width or sizes.width % sizes.heads:
        raise file.error(_NOT_LLAMA)

    vocabulary = _read_vocabulary(cursor, sizes.vocab, scored=kind != "GGML")
    while cursor.offset < file.size:
        _read_tensor(model, cursor, sizes, version)
    _check_complete(model, file, sizes)
    for key, value in (_hyperparameters(model, sizes, version) | vocabulary).items():
        model.set(key, value)
    return model


def _read_vocabulary(cursor: Cursor, count: int, scored: bool) -> dict[str, Any]:
    texts = []
    scores = []
    kinds = []
    for index in range(count):
        length = cursor.u32()
        if length > _MAX_TOKEN_BYTES:
            raise cursor.file.error(_NOT_LLAMA)
        text, kind = _token(index, cursor.take(length))
        texts.append(text)
        kinds.append(kind)
        scores.append(cursor.unpack("f")[0] if scored else -index)  # ids follow the merge order
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": texts,
        "tokenizer.ggml.scores": np.array(scores, np.float32),
        "tokenizer.ggml.token_type": np.array(kinds, np.int32),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


def _token(index: int, raw: bytes) -> tuple[str, int]:
    """These files hold what a token prints as. GGUF wants SentencePiece's spelling of it."""
    if index < 3:
        return ("<unk>", "<s>", "</s>")[index], _CONTROL if index else _UNKNOWN
    if index < 3 + 256 and raw in (bytes([index - 3]), _LOST_BYTE):
        return f"<0x{index - 3:02X}>", _BYTE
    return decode(raw).replace(" ", "▁"), _NORMAL if raw else _CONTROL


def _read_tensor(model: ModelFile, cursor: Cursor, sizes: _Header, version: int) -> None:
    file = cursor.file
    rank, name_length, type_id = cursor.unpack("3I")
    if rank not in (1, 2):
        raise file.error(_NOT_LLAMA)
    dimensions = cursor.unpack("I" * rank)
    name = _gguf_name(file, checked_name(file, decode(cursor.take(name_length))), sizes.layers)
    shape = checked_shape(file, name, dimensions)
    if 0 in shape:
        raise file.damaged(f"{name} is empty")
    if type_id not in _TYPE_IDS[model.container]:
        raise UnsupportedError(
            f"{file.path}: refllm cannot read {_REFUSED_TYPES.get(type_id, f'type {type_id}')} tensors in a "
            f"{model.container} file; get the model as GGUF"
        )
    layout = OldLayout(get_format(type_id), version)
    offset = round_up(cursor.offset, _GGJT_ALIGNMENT) if model.container.startswith("GGJT") else cursor.offset
    entry = TensorEntry(name, type_id, layout.format, shape, file.path, offset, layout.nbytes(shape))
    model.add_entry(file, entry)
    cursor.offset = offset + entry.nbytes
    if layout.is_current and offset % 4 == 0:
        model.tensors[name] = map_tensor(file, entry, layout.format)
    else:
        model.tensors[name] = layout.upgrade(name, shape, file.view(offset, entry.nbytes))
        file.release(offset, cursor.offset)


def _gguf_name(file: MappedFile, name: str, layers: int) -> str:
    if match := _TENSOR_NAME.fullmatch(name):
        layer = match["layer"]
        role = match["role"]
        if layer is None and role in _GLOBAL_NAMES:
            return f"{_GLOBAL_NAMES[role]}.weight"
        if layer is not None and int(layer) < layers and role in _LAYER_NAMES:
            return f"blk.{layer}.{_LAYER_NAMES[role]}.weight"
    raise file.error(f"{_NOT_LLAMA}: it has a tensor named {name}")


def _check_complete(model: ModelFile, file: MappedFile, sizes: _Header) -> None:
    """Nothing states the tensor count, so a file cut between two tensors would otherwise look whole."""
    expected = len(_GLOBAL_NAMES) + sizes.layers * len(_LAYER_NAMES)
    if len(model.tensors) < expected:
        raise file.error(f"is incomplete: expected {expected} tensors, found {len(model.tensors)}")
    columns = model.tensors["token_embd.weight"].shape[-1]
    if columns < sizes.width and sizes.width % columns == 0:
        raise UnsupportedError(
            f"{file.path} is one of {sizes.width // columns} parts of a {model.container} model, which "
            "refllm cannot join; get the model as GGUF"
        )


def _hyperparameters(model: ModelFile, sizes: _Header, version: int) -> dict[str, Any]:
    head_dim = sizes.width // sizes.heads
    kv_heads = model.tensors["blk.0.attn_k.weight"].shape[0] // head_dim
    epsilon, context, rope_base = _guess_unstored(sizes, kv_heads, version)
    guesses = {
        "llama.attention.layer_norm_rms_epsilon": epsilon,
        "llama.context_length": context,
        "llama.rope.freq_base": rope_base,
    }
    model.assumed = list(guesses)
    return {
        "general.architecture": "llama",
        "general.name": model.path.stem,
        "general.file_type": sizes.file_type,
        "general.quantization_version": QUANTIZATION_VERSION,
        "llama.block_count": sizes.layers,
        "llama.embedding_length": sizes.width,
        "llama.feed_forward_length": model.tensors["blk.0.ffn_gate.weight"].shape[0],
        "llama.attention.head_count": sizes.heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.rope.dimension_count": head_dim,
        **guesses,
    }


def _guess_unstored(sizes: _Header, kv_heads: int, version: int) -> tuple[float, int, float]:
    """RMSNorm epsilon, context and RoPE base, from the only model family that fits the file."""
    if sizes.vocab == 32016 or (sizes.layers, sizes.width) == (48, 8192):
        return 1e-5, 16384, 1e6  # Code Llama
    if kv_heads != sizes.heads:
        return 1e-5, 4096, 1e4  # Llama 2 70B
    if version < 3 or sizes.width in (6656, 8192):
        return 1e-6, 2048, 1e4  # LLaMA 1: from before Llama 2, or of a size that Llama 2 lacks
    return 5e-6, 2048, 1e4  # LLaMA 1 or Llama 2, so take llama.cpp's compromise
