"""llama.cpp's own product of a matrix and a vector, on one thread, for notebook 5 to race against.

It needs a Linux build with shared libraries, such as the one that `.ci/peer` makes.
"""

import itertools
from collections.abc import Callable
from ctypes import CDLL, CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_size_t, c_void_p, cast, memmove
from pathlib import Path

import numpy as np

from refllm.quant import PackedTensor

F32 = 0
_IGNORE = CFUNCTYPE(None)(lambda: None)


class _Settings(Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def product(folder: str, matrix: PackedTensor, x: np.ndarray, repacked: bool) -> Callable[[], np.ndarray]:
    """A function that computes matrix @ x, with the rows as stored or interleaved as llama.cpp prefers."""
    library = CDLL(str(next(Path(folder).rglob("libggml-cpu.so"))))

    def ggml(name: str, *args: int | bytes | Structure | None) -> int:
        function = library[f"ggml_{name}"]
        function.restype = c_void_p
        return function(*(c_void_p(arg) if isinstance(arg, int) else arg for arg in args))

    ggml("log_set", cast(_IGNORE, c_void_p).value, None)
    ggml("cpu_init")
    memory = ggml("backend_cpu_buffer_type")
    if repacked:
        registry = ggml("backend_cpu_reg")
        address = ggml("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        kinds = CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(ggml("backend_reg_dev_get", registry, 0))
        named = {
            c_char_p(ggml("backend_buft_name", kind)).value: kind for kind in itertools.takewhile(bool, kinds)
        }
        memory = named[b"CPU_REPACK"]

    (n_out, n_in), model = matrix.shape, ggml("init", _Settings(1 << 16, None, True))
    weights = ggml("new_tensor_2d", model, matrix.format.type_id, n_in, n_out)
    ggml("backend_alloc_ctx_tensors_from_buft", model, memory)
    ggml("backend_tensor_set", weights, matrix.data.ctypes.data, 0, len(matrix.data))

    work = ggml("init", _Settings(1 << 26, None, False))
    vector, graph = ggml("new_tensor_1d", work, F32, n_in), ggml("new_graph", work)
    memmove(ggml("get_data", vector), x.astype(np.float32).tobytes(), 4 * n_in)
    result = ggml("mul_mat", work, weights, vector)
    ggml("build_forward_expand", graph, result)
    y = np.empty(n_out, np.float32)

    def run() -> np.ndarray:
        ggml("graph_compute_with_ctx", work, graph, 1)
        memmove(y.ctypes.data, ggml("get_data", result), y.nbytes)
        return y

    return run
