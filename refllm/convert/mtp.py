"""Keep a checkpoint's multi-token prediction (MTP) block, as one more block after the last layer.

The tensors decide, not config.json: transformers drops the block when it saves a model, but keeps the key.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from refllm.convert.plan import ConversionPlan, Weight, module
from refllm.convert.weights import usual_name
from refllm.models.mtp import MTP_ARCHITECTURES

# Qwen's names for what GLM and DeepSeek keep in a layer after the last.
_QWEN_NAMES = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
}
_NORMS = {"enorm": "enorm", "hnorm": "hnorm", "shared_head_norm": "shared_head.norm"}
_PER_LAYER_KEYS = (
    "attention.recurrent_layers",
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
)


def with_mtp_block(plan: ConversionPlan, tensor_names: Iterable[str]) -> ConversionPlan:
    """The plan as it is, unless the checkpoint has a block that refllm can draft with."""
    if plan.architecture not in MTP_ARCHITECTURES:
        return plan
    keys = plan.hyperparameters
    n_layers = keys["block_count"]
    source = f"model.layers.{n_layers}."
    renames = {rf"^(model\.)?mtp\.{re.escape(name)}": source + usual for name, usual in _QWEN_NAMES.items()}
    renamed = replace(plan, renames={**plan.renames, **renames})
    if not any(usual_name(name, renamed) == source + "eh_proj.weight" for name in tensor_names):
        return plan
    recurrent = keys.get("attention.recurrent_layers")
    like = n_layers - 1 if recurrent is None else int(np.flatnonzero(~recurrent).max(initial=0))
    longer = {
        key: np.append(keys[key], keys[key][like]) for key in _PER_LAYER_KEYS if np.ndim(keys.get(key, 0))
    }
    return replace(
        renamed,
        hyperparameters=keys | longer | {"block_count": n_layers + 1, "nextn_predict_layers": 1},
        weights=_with_block(plan, like),
    )


def _with_block(plan: ConversionPlan, like: int) -> Iterator[Weight]:
    """The block has the tensors of layer `like`, and those that join it to the model."""
    layer = {}
    for weight in plan.weights:
        yield weight
        if weight.name.startswith(f"blk.{like}."):
            relative = _relative(weight, like)
            layer[relative.name] = relative
    n_layers, V, D = (plan.hyperparameters[key] for key in ("block_count", "vocab_size", "embedding_length"))
    norm_transform = layer["attn_norm.weight"].transform
    block = [
        *layer.values(),
        *(module(f"nextn.{name}", source, (D,), norm_transform)[0] for name, source in _NORMS.items()),
        module("nextn.eh_proj", "eh_proj", (D, 2 * D))[0],
        module("nextn.embed_tokens", "embed_tokens", (V, D), required=False)[0],
        module("nextn.shared_head_head", "shared_head.head", (V, D), required=False)[0],
    ]
    yield from (weight.within(f"blk.{n_layers}.", f"model.layers.{n_layers}.") for weight in block)


def _relative(weight: Weight, index: int) -> Weight:
    """Undo `Weight.within`."""
    return replace(
        weight,
        name=weight.name.removeprefix(f"blk.{index}."),
        sources={
            name.removeprefix(f"model.layers.{index}."): shape for name, shape in weight.sources.items()
        },
        alternatives=tuple(_relative(other, index) for other in weight.alternatives),
    )
