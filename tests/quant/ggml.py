"""llama.cpp's own encoders and decoders, called through its library.

`python -m tests.quant.ggml` records their answers on the inputs below, for tests that run without it.
"""

import ctypes
import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np

from refllm.quant import FORMATS, PackedTensor, dequantize
from tests.outside import peer_path

KNOWN = [name for name in FORMATS if name not in ("Q2_0_G128", "PQ2_0")]
ROUNDING = [name for name in KNOWN if not FORMATS[name].searches]
SEARCHING = [name for name in KNOWN if FORMATS[name].encode_weighted]
MEASURED = [*SEARCHING, "NVFP4"]  # its encoder takes no importance
RECORD = Path(__file__).with_name("ggml_answers.json")


@cache
def library():
    return ctypes.CDLL(str(next(peer_path("build/bin").glob("*ggml-base*"))))


def pointer(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def ggml_quantize(weights, name, importance=None):
    format = FORMATS[name]
    weights = np.ascontiguousarray(weights, np.float32)
    if importance is None and name in ("IQ1_S", "IQ2_XXS", "IQ2_XS"):  # it stops without one
        importance = np.ones(weights.shape[-1], np.float32)
    data = np.zeros(format.nbytes(weights.shape), np.uint8)
    sizes = map(ctypes.c_int64, (0, *weights.shape))
    library().ggml_quantize_chunk(
        format.type_id, pointer(weights), pointer(data), *sizes, pointer(importance)
    )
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


def random_bytes(name):
    """Every field at random, infinite and NaN scales included. RandomState's numbers never change."""
    format, shape = FORMATS[name], (256, 512)
    data = np.random.RandomState(0).randint(256, size=format.nbytes(shape), dtype=np.uint8)
    return PackedTensor(format, shape, data)


def awkward_weights():
    """F16 values of many sizes, with exact ties, equal peaks of both signs, zeros and constants."""
    rng = np.random.RandomState(1)
    bell = np.ldexp(rng.standard_normal((96, 512)), rng.randint(-16, 5, (96, 1))).astype(np.float16)
    ties = [rng.randint(-top, top + 1, (4, 512)) / 32 for top in (2, 12, 15, 16, 31, 32, 254)]
    constants = np.array([[0.0], [-0.0], [0.3], [-7], [np.nextafter(np.float32(256), np.float32(0))]])
    return np.vstack([bell, *ties, constants.repeat(512, axis=1)]).astype(np.float32)


def bell_weights():
    rng = np.random.RandomState(2)
    weights, importance = 0.05 * rng.standard_t(6, (64, 1024)), rng.lognormal(0, 1, 1024)
    return weights.astype(np.float32), importance.astype(np.float32)


def digest(array):
    if array.dtype.kind == "f":  # NaN and zero each have several bit patterns
        array = np.where(np.isnan(array), np.float32(np.nan), array) + np.float32(0)
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def rmse(weights, packed, importance=None):
    squares = np.square(dequantize(packed) - weights, dtype=np.float64).mean(axis=0)
    return float(np.sqrt(np.average(squares, weights=importance)))


def ask_ggml():
    weights, importance = bell_weights()
    return {
        "decoded": {name: digest(ggml_dequantize(random_bytes(name))) for name in KNOWN},
        "encoded": {name: digest(ggml_quantize(awkward_weights(), name).data) for name in ROUNDING},
        "rmse": {name: round(rmse(weights, ggml_quantize(weights, name)), 7) for name in MEASURED},
        "weighted_rmse": {
            name: round(rmse(weights, ggml_quantize(weights, name, importance), importance), 7)
            for name in SEARCHING
        },
    }


@cache
def recorded():
    return json.loads(RECORD.read_text())


if __name__ == "__main__":
    RECORD.write_text(json.dumps(ask_ggml(), indent=1) + "\n")
