"""GGUF's quantization formats (ggml types), each described once: bytes, formula, decode, encode.

Read `linear`, then `k_quants`; `nonlinear`, `codebooks`, `ternary` and `floats` stand alone.
Counterpart: ggml-common.h and ggml-quants.c.
"""

from refllm.quant import grids
from refllm.quant.codec import dequantize, quantize
from refllm.quant.format import Codes, Format, PackedTensor
from refllm.quant.registry import FORMATS, get_format, register_format
from refllm.quant.synthetic import random_tensor

__all__ = [
    "FORMATS",
    "Codes",
    "Format",
    "PackedTensor",
    "dequantize",
    "get_format",
    "grids",
    "quantize",
    "random_tensor",
    "register_format",
]
