"""llama.cpp's own encoders and decoders, called through its library."""

import ctypes
from functools import cache

import numpy as np

from refllm.quant import FORMATS, PackedTensor
from tests.outside import peer_path

KNOWN = [name for name in FORMATS if name not in ("Q2_0_G128", "PQ2_0")]


@cache
def library():
    return ctypes.CDLL(str(next(peer_path("build/bin").glob("*ggml-base*"))))


def pointer(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def ggml_quantize(weights, name, importance=None):
    format = FORMATS[name]
    weights = np.ascontiguousarray(weights, np.float32)
    data = np.zeros(format.nbytes(weights.shape), np.uint8)
    sizes = map(ctypes.c_int64, (0, *weights.shape))
    library().ggml_quantize_chunk(format.type_id, pointer(weights), pointer(data), *sizes, pointer(importance))
    return PackedTensor(format, weights.shape, data)


def ggml_dequantize(packed):
    name = packed.format.name
    if name == "F32":
        return packed.data.view(np.float32).reshape(packed.shape)
    special = {"F16": "ggml_fp16_to_fp32_row", "BF16": "ggml_bf16_to_fp32_row"}
    function = getattr(library(), special.get(name, "dequantize_row_" + name.lower().replace("_k", "_K")))
    weights = np.empty(packed.shape, np.float32)
    function(pointer(packed.data), pointer(weights), ctypes.c_int64(weights.size))
    return weights
