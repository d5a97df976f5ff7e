"""Run llama.cpp's vision encoder on an image's first tile. A script, like `libllama`."""

import ctypes
import json
import os
import runpy
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

IMAGE_CHUNK = 1  # `mtmd_input_chunk_type`


class InputText(ctypes.Structure):
    _fields_ = [("text", c_char_p), ("length", c_size_t), ("add_special", c_bool), ("parse_special", c_bool)]


def open_mtmd(libllama: Path, params_type: type) -> ctypes.CDLL:
    path = libllama.with_name(libllama.name.replace("llama", "mtmd"))
    if not path.exists():
        sys.exit(f"error: this build has no {path.name}")
    mtmd = ctypes.CDLL(str(path))
    signatures: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
        "mtmd_bitmap_init": (c_void_p, c_uint32, c_uint32, c_void_p),
        "mtmd_context_params_default": (params_type,),
        "mtmd_default_marker": (c_char_p,),
        "mtmd_encode_chunk": (c_int32, c_void_p, c_void_p),
        "mtmd_init_from_file": (c_void_p, c_char_p, c_void_p, params_type),
        "mtmd_input_chunk_get_type": (c_int32, c_void_p),
        "mtmd_input_chunks_get": (c_void_p, c_void_p, c_size_t),
        "mtmd_input_chunks_init": (c_void_p,),
        "mtmd_input_chunks_size": (c_size_t, c_void_p),
        "mtmd_log_set": (None, c_void_p, c_void_p),
        "mtmd_tokenize": (c_int32, c_void_p, c_void_p, POINTER(InputText), POINTER(c_void_p), c_size_t),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(mtmd, name, None) or sys.exit(f"error: {path} has no {name}")
        function.restype = result
        function.argtypes = arguments
    return mtmd


def new_context(mtmd: ctypes.CDLL, model: int, request: dict[str, Any], callback: Any) -> int:
    params = mtmd.mtmd_context_params_default()
    words = params.words
    # Fields come and go, so find the two limits on tokens by what follows them: no callback, and no data.
    at = next((i for i in range(8, 32, 2) if words[i : i + 6] == [-1, -1, 0, 0, 0, 0]), None)
    if at is None or ctypes.sizeof(c_void_p) != 8:
        sys.exit("error: this build's mtmd_context_params has a layout that refllm does not know")
    words[at - 7] = request["threads"]
    words[at - 2 : at] = [request["flash_attention"], False]  # and no warm-up
    if request["max_tokens"]:
        words[at : at + 2] = [1, request["max_tokens"]]
    c_void_p.from_buffer(params, 4 * (at + 2)).value = ctypes.cast(callback, c_void_p).value
    context = mtmd.mtmd_init_from_file(os.fsencode(request["mmproj"]), model, params)
    return context or sys.exit("error: the projector did not load")


def first_tile(mtmd: ctypes.CDLL, context: int, picture: np.ndarray) -> int:
    bitmap = c_void_p(mtmd.mtmd_bitmap_init(picture.shape[1], len(picture), picture.ctypes.data))
    marker = mtmd.mtmd_default_marker()
    chunks = mtmd.mtmd_input_chunks_init()
    if mtmd.mtmd_tokenize(context, chunks, InputText(marker, len(marker), False, True), bitmap, 1):
        sys.exit("error: the image could not be prepared")
    parts = (mtmd.mtmd_input_chunks_get(chunks, i) for i in range(mtmd.mtmd_input_chunks_size(chunks)))
    return next(part for part in parts if mtmd.mtmd_input_chunk_get_type(part) == IMAGE_CHUNK)


def main(request: dict[str, Any], output: str) -> None:
    """Each tensor is saved flat. "pixels" is the encoder's input, [3, height, width]."""
    libllama = runpy.run_path(str(Path(__file__).with_name("libllama.py")))
    lib, model, log = libllama["load_model"](request)
    mtmd = open_mtmd(Path(request["library"]), libllama["OpaqueParams"])
    mtmd.mtmd_log_set(log, None)
    observer = libllama["Observer"](lib, request["weights"])
    observer.start(1)

    def observe(pointer: Any, ask: bool, data: object) -> bool:
        for source in (each.contents for each in pointer.contents.src[:2] if each):
            if source.name == b"inp_raw" and "pixels" not in observer.found:
                observer.found["pixels"] = observer.read(source).reshape(source.ne[2::-1])
        return observer(pointer, ask, data)

    context = new_context(mtmd, model, request, callback := libllama["EvalCallback"](observe))
    if status := mtmd.mtmd_encode_chunk(context, first_tile(mtmd, context, np.load(request["picture"]))):
        sys.exit(f"error: mtmd_encode_chunk returned {status}")
    np.savez(output, **observer.found)
    del callback  # it had to outlive the encoding


if __name__ == "__main__":
    main(json.load(sys.stdin), sys.argv[1])
    os._exit(0)  # llama.cpp may log while it unloads, when the callback is gone
