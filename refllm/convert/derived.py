"""A conversion plan derived from the architecture itself.

Given the GGUF keys, the model says which tensors it loads and in what shapes. So a converter only has to say
where a checkpoint keeps those that are not under llama's names.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from refllm.convert.decoder import Decoder
from refllm.convert.plan import ConversionPlan, TensorShape, Transform, Weight
from refllm.files import ModelFile
from refllm.models.tensor_shapes import TensorShapes, tensor_shapes

Rule: TypeAlias = Callable[[str, TensorShape], Weight]  # from a tensor's name and shape to its sources
Origins: TypeAlias = Mapping[str, str | Rule | None]  # by GGUF name; None for one that the plan computes


def module(source: str, transform: Transform | None = None) -> Rule:
    """A module's `.weight` or `.bias`."""
    return lambda name, shape: Weight(name, shape, {f"{source}.{name.rpartition('.')[2]}": shape}, transform)


def parameter(
    source: str, stored: Callable[..., TensorShape] | None = None, transform: Transform | None = None
) -> Rule:
    """A tensor by its full name. `stored` takes the sizes that it has in GGUF, and gives the checkpoint's."""

    def rule(name: str, shape: TensorShape) -> Weight:
        if stored is None:
            return Weight(name, shape, {source: shape}, transform)
        return Weight(name, shape, {source: stored(*shape)}, transform or np.asarray)

    return rule


def each_expert(source: str) -> Rule:
    """A matrix for each expert, whose number replaces the braces."""
    return lambda name, shape: Weight(name, shape, {source.format(e): shape[1:] for e in range(shape[0])})


def half(source: str, which: int) -> Rule:
    """The first or second half of the rows of a fused gate and up matrix, or of a stack of them."""

    def stored(*shape: int) -> TensorShape:
        return *shape[:-2], 2 * shape[-2], shape[-1]

    return parameter(source, stored, lambda fused: np.split(fused, 2, axis=-2)[which])


def transposed_experts(source: str, n_parts: int, part: int) -> Rule:
    """A stack stored [E, in, out], whose outputs may be several matrices side by side."""
    return parameter(
        source,
        lambda n_experts, n_out, n_in: (n_experts, n_in, n_parts * n_out),
        lambda stack: np.split(stack.swapaxes(1, 2), n_parts, axis=1)[part],
    )


def conv_kernel(source: str) -> Rule:
    return parameter(source, lambda channels, taps: (channels, 1, taps))


def first_of(*rules: Rule) -> Rule:
    """For a tensor whose layout depends on the version of transformers that saved it."""

    def rule(name: str, shape: TensorShape) -> Weight:
        first, *others = (each(name, shape) for each in rules)
        return replace(first, alternatives=tuple(others))

    return rule


FUSED_EXPERTS = {
    "ffn_gate_exps": half("mlp.experts.gate_up_proj", 0),
    "ffn_up_exps": half("mlp.experts.gate_up_proj", 1),
    "ffn_down_exps": parameter("mlp.experts.down_proj"),
}
LLAMA_ORIGINS: Origins = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": parameter("mlp.shared_expert_gate.weight", lambda width: (1, width)),
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    **{
        f"ffn_{x}_exps": first_of(
            each_expert(f"mlp.experts.{{}}.{x}_proj.weight"), FUSED_EXPERTS[f"ffn_{x}_exps"]
        )
        for x in ("gate", "up", "down")
    },
}
_KEPT_IN_F32 = ("ffn_gate_inp", "ssm_conv1d", "shortconv.conv", "ssm_norm")  # small, though not vectors


def derive_plan(
    model: Decoder,
    architecture: str,
    rope: tuple[dict[str, Any], dict[str, np.ndarray]],
    keys: Mapping[str, Any] | None = None,
    origins: Origins | None = None,
    optional: tuple[str, ...] = (),
) -> ConversionPlan:
    """A key whose value is None is left out. `optional` names optional and fused tensors to write."""
    plan = model.plan(architecture, lambda index: [], rope, dict(keys or {}))
    hyperparameters = {key: value for key, value in plan.hyperparameters.items() if value is not None}
    file = ModelFile((Path(model.config.source),), "safetensors")
    file.set("general.architecture", architecture)
    for key, value in hyperparameters.items():
        file.set(f"{architecture}.{key}", value)
    shapes = tensor_shapes(file, ("output.weight", *optional))
    return replace(
        plan,
        hyperparameters=hyperparameters,
        weights=_weights(model, shapes, {**LLAMA_ORIGINS, **(origins or {})}),
    )


def _weights(model: Decoder, shapes: TensorShapes, origins: Origins) -> Iterator[Weight]:
    tied = model.config.get("tie_word_embeddings", bool, False)
    for full_name, shape in shapes.items():
        block = re.match(r"blk\.(\d+)\.", full_name)
        name = full_name[block.end() :] if block else full_name
        stem = name.removesuffix(".weight").removesuffix(".bias")
        if (rule := origins[stem]) is None:
            continue
        if isinstance(rule, str):
            rule = module(rule, model.norm_transform if stem.endswith("_norm") else None)
        weight = replace(
            rule(name, shape),
            required=not (tied and stem == "output"),
            format="F32" if stem in _KEPT_IN_F32 or stem.endswith("_norm") else None,
        )
        found = [weight]
        if list(weight.sources.values()) == [shape] and len(shape) == 2:  # a plain matrix may have a bias
            bias = rule(f"{stem}.bias", shape[:1])
            if bias.sources.keys() != weight.sources.keys():
                found.append(replace(bias, required=False))
        yield from (each.within(block[0], f"model.layers.{block[1]}.") if block else each for each in found)
