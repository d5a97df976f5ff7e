"""How a sentence-transformers checkpoint turns the hidden states of a text into one embedding.

Its `modules.json` lists the steps, each with a folder: the transformer, a pooling, and perhaps dense layers.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from refllm.convert.checkpoint import Checkpoint, JsonConfig
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.config import POOLINGS
from refllm.models.pooling import DENSE_LAYERS
from refllm.quant import dequantize

_OLD_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
# LogitScore is a Qwen3 reranker's "yes" against "no", which its own plan converts.
_ORDER = re.compile(r"(Transformer )?(LogitScore |(Pooling (Dense ){0,2})?(Normalize )?)")
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "GELU": "gelu", "SiLU": "silu"}


class PoolingPlan(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, np.ndarray]


def convert_pooling(checkpoint: Checkpoint, width: int) -> PoolingPlan:
    """Empty if the checkpoint names no pooling. Normalizing is left to whoever asks for the embedding."""
    modules = checkpoint.settings("modules.json", list_key="modules")
    steps = [(step.get("type", str).rpartition(".")[2], step) for step in modules.sections("modules")]
    if not _ORDER.fullmatch("".join(f"{kind} " for kind, _ in steps)):
        kinds = ", ".join(kind for kind, _ in steps)
        raise UnsupportedError(
            f"{modules.source} has the modules {kinds:.200}; refllm converts Transformer, Pooling, "
            "up to two of Dense, and Normalize, in that order"
        )
    folder = next((_folder(step, "1_Pooling") for kind, step in steps if kind == "Pooling"), "1_Pooling")
    plan = PoolingPlan(_pooling_keys(checkpoint.settings(f"{folder}/config.json")), {})
    folders = [_folder(step, "2_Dense") for kind, step in steps if kind == "Dense"]
    for name, folder in zip(DENSE_LAYERS, folders, strict=False):
        width = _add_dense(plan, name, checkpoint, folder, width)
    return plan


def _folder(step: JsonConfig, usual: str) -> str:
    path = step.get("path", str, "")
    return path if re.fullmatch(r"\w+", path) else usual


def _pooling_keys(settings: JsonConfig) -> dict[str, int]:
    if not settings.values:
        return {}
    flagged = [
        key.removeprefix("pooling_mode_") for key, on in settings.values.items() if "mode_" in key and on
    ]
    mode = settings.get("pooling_mode", str, " and ".join(flagged))
    if (name := _OLD_FLAGS.get(mode, mode)) not in _OLD_FLAGS.values():
        raise UnsupportedError(f"{settings.source}: refllm cannot convert the pooling {mode!r:.60}")
    return {"pooling_type": POOLINGS.index(name)}


def _add_dense(plan: PoolingPlan, name: str, checkpoint: Checkpoint, folder: str, n_in: int) -> int:
    """Returns the width of its output."""
    dense = Checkpoint(checkpoint.folder / folder)
    config = dense.config
    config.expect("use_residual", False)
    n_out = config.positive("out_features", int)
    activation = config.get("activation_function", str, "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(f"{config.source}: refllm cannot convert the activation {activation!r:.60}")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (n_out, n_in)}
    if config.get("bias", bool, True):
        shapes["linear.bias"] = (n_out,)
    stored = dense.tensors()
    if (found := {key: tensor.shape for key, tensor in stored.items()}) != shapes:
        raise ModelFileError(
            f"{dense.folder} holds {found!s:.200}; its place in the model calls for {shapes}"
        )
    checkpoint.paths += dense.paths
    plan.tensors.update({key.replace("linear", name): dequantize(stored[key].packed()) for key in shapes})
    plan.keys.update({f"{name}_feat_in": n_in, f"{name}_feat_out": n_out, "embedding_length_out": n_out})
    if _ACTIVATIONS[activation]:  # llama.cpp has no such key
        plan.keys[f"{name}_activation"] = _ACTIVATIONS[activation]
    return n_out
