"""A trace of llama.cpp. `libllama` runs it in another process, since it aborts on what it does not like.

That process knows no architecture: it reports what went into and came out of each op that used a weight. Our
own forward pass says which of our intermediates those are, so a new architecture needs nothing here.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refllm.engine.hooks import Intermediate
from refllm.errors import BackendError, UnsupportedError
from refllm.files import ModelFile, open_model, write_gguf
from refllm.machine import usable_cores
from refllm.models import Model
from refllm.quant import get_format
from refllm.tools.diff import libllama
from refllm.tools.diff.running import context_for, dry_run
from refllm.tools.diff.trace import UNTRACED, Trace

FOLDER_VARIABLE = "LLAMA_CPP_LIB_PATH"  # as for llama-cpp-python


def record_llama_cpp(
    file: ModelFile,
    prompt: str | None,
    tokens: Sequence[int],
    steps: int,
    cache_type: str,
    threads: int | None,
    folder: str | os.PathLike[str] | None,
) -> Trace:
    """With a `prompt`, llama.cpp finds the tokens itself."""
    library = find_library(folder)
    model, intermediates = dry_run(file, threads)
    request = {
        "library": str(library),
        "weights": list(file.tensors),
        "prompt": prompt,
        "tokens": [int(token) for token in tokens],
        "steps": steps,
        "n_ctx": context_for(len(tokens) + steps),
        "cache_type": get_format(cache_type).type_id,
        "threads": threads or usable_cores(),
        "causal": model.config.causal,
    }
    with tempfile.TemporaryDirectory(prefix="refllm-") as scratch:
        found = run_script(libllama.__file__, file, request, Path(scratch))
    ids = found.pop("tokens")
    return Trace(ids, _rename(found, intermediates, model), len(ids) - steps, "llama.cpp", cache_type)


def run_script(script: str, file: ModelFile, request: dict[str, Any], scratch: Path) -> dict[str, np.ndarray]:
    """The arrays that `libllama` or `libmtmd` saves."""
    request = request | {"model": str(_loadable_path(file, scratch))}
    output = scratch / "found.npz"
    command = [sys.executable, "-P", script, str(output)]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
    if done.returncode:
        reason = "; ".join(done.stderr.decode(errors="replace").strip().splitlines()[:2])
        raise BackendError(f"llama.cpp could not run {file.path} (status {done.returncode}): {reason}")
    with np.load(output) as arrays:
        return dict(arrays)


def find_library(folder: str | os.PathLike[str] | None) -> Path:
    if not (folder := folder or os.environ.get(FOLDER_VARIABLE)):
        package = importlib.util.find_spec("llama_cpp")
        if package is None or package.origin is None:
            raise BackendError(
                "llama.cpp was not found: name your build with --llama-cpp FOLDER, "
                "or pip install 'refllm[llama-cpp]'"
            )
        folder = Path(package.origin).parent
    for part in ("", "bin", "lib", "build/bin", "bin/Release", "build/bin/Release"):
        for name in ("libllama.so", "libllama.dylib", "llama.dll", "libllama.dll"):
            if (path := Path(folder).expanduser() / part / name).is_file():
                return path.absolute()
    raise BackendError(f"{folder} holds no libllama; build llama.cpp with -DBUILD_SHARED_LIBS=ON")


def _loadable_path(file: ModelFile, scratch: Path) -> Path:
    """llama.cpp no longer reads the older containers, so it gets a copy of such a model."""
    if file.container not in ("GGUF v2", "GGUF v3"):
        write_gguf(scratch / "copy.gguf", file.metadata, file.tensors, file.metadata_types)
        return scratch / "copy.gguf"
    stored = open_model(file.path).metadata
    for key, value in file.metadata.items():
        if not isinstance(value, list | np.ndarray) and stored.get(key) != value:
            raise UnsupportedError(f"llama.cpp reads the file as it is, so {key} cannot be overridden")
    return file.path


def _rename(
    found: dict[str, np.ndarray], intermediates: list[Intermediate], model: Model
) -> dict[str, np.ndarray]:
    """From the keys that `libllama.Observer` describes to our names, in the order of our forward pass."""
    by_name = {tensor.name: tensor for tensor in intermediates}
    named = dict[str, np.ndarray]()
    for tensor in intermediates:
        key, columns = _key(tensor, model)
        if tensor.op == "rope" and key in found and found[key].shape[1] != tensor.values.size:
            continue  # llama.cpp passed the unrotated columns through it too
        if key in found and not key.endswith("ssm_ba"):  # llama.cpp biases a copy of that
            named[tensor.name] = found[key][:, columns]
        if f"{key}:input" in found:
            source = by_name[tensor.inputs[0]]
            scale = model.weights.loaded.get(str(tensor.weight).removesuffix(".weight") + ".scale")
            # We scale a matrix's input, and llama.cpp its result. `affine` is the second half of a norm.
            if isinstance(scale, float) or tensor.op == "affine":
                source = by_name[source.inputs[0]]
            if found[f"{key}:input"].shape[1] == source.values.size:  # else it was only some columns
                named.setdefault(source.name, found[f"{key}:input"])
    named |= {name: found[name] for name in ("logits", UNTRACED) if name in found}
    shapes = {tensor.name: tensor.values.shape[1:] for tensor in intermediates} | {
        UNTRACED: (model.config.n_vocab,)
    }
    return {name: named[name].reshape(-1, *shape) for name, shape in shapes.items() if name in named}


def _key(tensor: Intermediate, model: Model) -> tuple[str, slice | np.ndarray]:
    if tensor.op == "embed" and tensor.weight in model.weights.rotations:  # llama.cpp shows the stored rows
        return "", slice(None)
    if tensor.op == "matmul" and tensor.weight == "output.weight":  # even if that is the embedding table
        return "output", slice(None)
    if tensor.op == "rope":
        return f"blk.{tensor.layer}.rope.{int('attn_k' in tensor.name)}", slice(None)
    if tensor.weight is None or tensor.op in ("attend", "delta_rule", "selective_scan", "route_by"):
        return tensor.name, slice(None)
    if tensor.op == "causal_conv" and f"{tensor.name}.bias" in model.weights.tensors:
        return "", slice(None)  # the key stands for the result with its bias, which `affine` gives
    if tensor.op == "matmul" and tensor.weight == "token_embd.weight":
        return "output", slice(None)
    whole, rows = model.weights.source(tensor.weight)
    return whole.removesuffix(".weight").removesuffix(".bias"), rows
