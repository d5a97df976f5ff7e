"""LoRA adapters: a fine-tune stored as a low-rank update B @ A to some of a model's matrices.

The base weights stay packed, and `linear` adds (x @ A.T) @ B.T to their product. Several adapters stack into
one of a higher rank. Counterpart: `llama_adapter_lora`.
"""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.control_vectors import add_control_vector, is_control_vector
from refllm.models.model import Model
from refllm.quant import dequantize, quantize

logger = logging.getLogger(__name__)

EMBEDDINGS = "token_embd.weight"
_MERGE = "try `refllm convert BASE --lora`"


def apply_adapters(model: Model, base: ModelFile, adapters: Sequence[tuple[ModelFile, float]]) -> None:
    """Adapt a freshly loaded model with these files, each at its scale."""
    weights = model.weights
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for file, scale in adapters:
        if is_control_vector(file):
            add_control_vector(model, file, scale)
            continue
        check_adapter(file, base, scale)
        for name, a, b in read_pairs(file, base, scale):
            if name in weights.tensors:  # a range of layers has only its own
                pairs.setdefault(name, []).append((a, b))
    for name, parts in pairs.items():
        a = np.concatenate([a for a, _ in parts])
        b = np.concatenate([b for _, b in parts], axis=1)
        if name != EMBEDDINGS:
            weights.adapters[name] = (quantize(a, "F32", name=name), quantize(b, "F32", name=name))
        elif name in weights.rotations:
            raise UnsupportedError(f"cannot adapt {name}, which is stored rotated; {_MERGE}")
        elif "output.weight" in base.tensors:  # `embed` is no matmul, so merge the update into the table
            weights.replace(name, quantize(dequantize(weights.tensors[name]) + b @ a, "F32", name=name))
        else:
            raise UnsupportedError(
                f"cannot adapt {name}: this model also uses it as its output matrix; {_MERGE}"
            )
    model.load(weights)
    if unused := sorted(weights.adapters.keys() - weights.adapted):
        raise UnsupportedError(f"refllm cannot apply an adapter to {unused[0]}")


def check_adapter(file: ModelFile, base: ModelFile, scale: float) -> None:
    if (file.get("general.type", str, ""), file.get("adapter.type", str, "")) != ("adapter", "lora"):
        raise ModelFileError(f"{file.path} is not a LoRA adapter")
    adapted, loaded = (each.get("general.architecture", str) for each in (file, base))
    if adapted != loaded:
        raise ModelFileError(
            f"{file.path} adapts the architecture {adapted!r}, but the model's is {loaded!r}"
        )
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise UnsupportedError(f"{file.path} is an activated LoRA, which is not supported")
    if not math.isfinite(scale):
        raise InvalidInputError(f"the scale of {file.path} must be finite, not {scale}")


def read_pairs(
    file: ModelFile, base: ModelFile, scale: float
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each adapted matrix's name, A [rank, in] and B [out, rank], with every scale folded into B."""
    alpha = file.get("adapter.lora.alpha", float, 0.0)
    norms = {name for name in file.tensors if name.endswith("_norm.weight")}
    if norms:
        logger.warning("%s has %d norm weights, which are left out, as in llama.cpp", file.path, len(norms))
    adapted = {key.removesuffix(".lora_a").removesuffix(".lora_b") for key in file.tensors.keys() - norms}
    for name in sorted(adapted):
        if name in file.tensors or not {f"{name}.lora_a", f"{name}.lora_b"} <= file.tensors.keys():
            raise ModelFileError(f"{file.path}: {name} needs exactly a .lora_a and a .lora_b")
        if name == "output.weight" and name not in base.tensors:
            raise UnsupportedError(f"{file.path} adapts a tied output matrix; {_MERGE}")
        if name not in base.tensors:
            raise ModelFileError(
                f"{file.path} adapts {name}, which the model lacks; is it for another model?"
            )
        a, b = (dequantize(file.tensors[f"{name}.lora_{part}"]) for part in "ab")
        if name == EMBEDDINGS:  # stored for lookup by row
            a, b = b.T, a
        shape = base.tensors[name].shape
        rank = len(a)
        if not rank or a.ndim != 2 or (b.shape, a.shape[1:]) != ((shape[0], rank), shape[1:]):
            raise ModelFileError(
                f"{file.path}: {b.shape} x {a.shape} does not fit {name} {shape}; is it for another model?"
            )
        yield name, a, b * np.float32(scale * alpha / rank if alpha else scale)
