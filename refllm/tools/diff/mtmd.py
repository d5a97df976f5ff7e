"""The tensors of llama.cpp's vision encoder, under our names. As in `llama_cpp`, weights identify them."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from refllm.engine.hooks import Intermediate
from refllm.files import ModelFile
from refllm.machine import usable_cores
from refllm.models.pictures import decode_picture
from refllm.tools.diff import libmtmd
from refllm.tools.diff.llama_cpp import find_library, run_script

Found = dict[str, np.ndarray]


def record_mtmd(
    file: ModelFile,
    mmproj: ModelFile,
    image: bytes,
    max_tokens: int | None,
    cache_type: str,
    threads: int | None,
    folder: str | os.PathLike[str] | None,
) -> tuple[np.ndarray, Found]:
    """The first tile as llama.cpp scales it, uint8 [height, width, 3], and what `libllama.Observer` found."""
    with tempfile.TemporaryDirectory(prefix="refllm-") as scratch:
        np.save(picture := Path(scratch) / "picture.npy", np.asarray(decode_picture(image)))
        request = {
            "library": str(find_library(folder)),
            "mmproj": str(mmproj.path),
            "weights": list(mmproj.tensors),
            "picture": str(picture),
            "max_tokens": max_tokens,
            "flash_attention": cache_type == "f16",
            "threads": threads or usable_cores(),
        }
        found = run_script(libmtmd.__file__, file, request, Path(scratch))
    mean, deviation = (mmproj.get(f"clip.vision.image_{key}", np.ndarray) for key in ("mean", "std"))
    pixels = 255 * (found.pop("pixels").transpose(1, 2, 0) * deviation + mean)
    return np.rint(pixels).astype(np.uint8), found


def with_our_names(found: Found, intermediates: Sequence[Intermediate]) -> Found:
    """`intermediates` are ours, in order. Only their names, inputs, weights and shapes matter."""
    named: Found = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for tensor in intermediates:
        shapes[tensor.name] = tensor.values.shape
        if tensor.weight is None:
            continue
        whole, columns = tensor._model.weights.source(tensor.weight)
        key = whole.removesuffix(".weight")
        if key in found:
            rows = found[key].reshape(len(tensor.values), -1)
            named[tensor.name] = rows[:, columns].reshape(tensor.values.shape)
        source = tensor.inputs[0]
        if f"{key}:input" in found and source in shapes:
            named.setdefault(source, found[f"{key}:input"].reshape(shapes[source]))
        elif f"{key}:input" in found and tensor.name == f"v.blk.{tensor.layer}.ln1":  # from the step before
            before = f"v.blk.{tensor.layer - 1}.out" if tensor.layer else "v.inputs"
            named.setdefault(before, found[f"{key}:input"].reshape(shapes[before]))
    return named
