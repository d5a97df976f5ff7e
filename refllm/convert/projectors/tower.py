"""The sizes and blocks that vision encoders share, under the names that Hugging Face gives them."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from refllm.convert.checkpoint import PROCESSOR_CONFIG, Checkpoint, JsonConfig
from refllm.convert.plan import ConversionPlan, Transform, Weight, module, stack_layers
from refllm.errors import ModelFileError

# The text model and any audio encoder. `model.` has been taken off the front.
_NOT_VISION = (
    r"^(?!visual\.|vision_tower\.|vision_model\.|connector\.|multi_modal_projector\.|embed_vision\.)"
)
_POOLING_HEAD = r"^vision_tower\.head\."  # SigLIP's own, which no language model uses
_RENAMES = {r"^model\.(?=\w)": "", r"^vision_tower\.vision_model\.": "vision_tower."}


class Tower:
    """`vision` is the `vision_config`, with the keys under their usual names."""

    def __init__(self, vision: JsonConfig, out_width: int) -> None:
        vision.expect("num_channels", 3)
        self.config = vision
        self.out_width = out_width
        self.layers = vision.positive("num_hidden_layers", int)
        self.width = vision.positive("hidden_size", int)
        self.ffn = vision.positive("intermediate_size", int)
        self.heads = vision.positive("num_attention_heads", int)
        self.patch = vision.positive("patch_size", int)
        self.head_dim = self.width // self.heads
        vision.expect("head_dim", self.head_dim)
        vision.expect("num_key_value_heads", self.heads)
        self.kernel_shape = (self.width, 3, self.patch, self.patch)

    def norms(self, **sources: str) -> list[Weight]:
        return [weight for name, source in sources.items() for weight in module(name, source, (self.width,))]

    def attention(
        self, block: str, out: str, reorder: Transform | None = None, inner: str = ""
    ) -> list[Weight]:
        shape = self.width, self.width
        return [
            *module("attn_q", f"{block}.q_proj{inner}", shape, reorder),
            *module("attn_k", f"{block}.k_proj{inner}", shape, reorder),
            *module("attn_v", f"{block}.v_proj{inner}", shape),
            *module("attn_out", f"{block}.{out}{inner}", shape),
        ]

    def feed_forward(self, up: str, down: str, gate: str | None = None) -> list[Weight]:
        return [
            *(module("ffn_gate", gate, (self.ffn, self.width)) if gate else []),
            *module("ffn_up", up, (self.ffn, self.width)),
            *module("ffn_down", down, (self.width, self.ffn)),
        ]

    def gated_feed_forward(self, block: str, inner: str = "") -> list[Weight]:
        return self.feed_forward(*(f"{block}.{part}_proj{inner}" for part in ("up", "down", "gate")))

    def patch_kernel(self, source: str, flat: bool = False) -> list[Weight]:
        """`flat` is for a linear layer that reads a patch pixel by pixel, in place of a convolution."""
        kernel, bias = module("v.patch_embd", source, self.kernel_shape, format="F32")
        if not flat:
            return [kernel, bias]

        def by_colour(matrix: np.ndarray) -> np.ndarray:
            return matrix.reshape(self.width, self.patch, self.patch, 3).transpose(0, 3, 1, 2)

        sources = {f"{source}.weight": (self.width, 3 * self.patch**2)}
        return [Weight(kernel.name, kernel.shape, sources, by_colour, format="F32"), bias]

    def stack(self, layer: list[Weight], source_prefix: str) -> Iterable[Weight]:
        return stack_layers(self.layers, lambda index: layer, source_prefix, "v.blk")

    def plan(
        self,
        projector_type: str,
        processor: JsonConfig,
        keys: Mapping[str, Any],
        *weights: Iterable[Weight],
        activation: str = "gelu",
    ) -> ConversionPlan:
        """`keys` go under `clip.vision`, unless they are None."""
        vision = {
            "projection_dim": self.out_width,
            "patch_size": self.patch,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": self.config.positive("layer_norm_eps", float, 1e-6),
            "image_mean": _per_channel(processor, "image_mean", 0),
            "image_std": _per_channel(processor, "image_std", 1),
            **keys,
        }
        kind = {"has_vision_encoder": True, "projector_type": projector_type, f"use_{activation}": True}
        return ConversionPlan(
            "clip",
            kind | {f"vision.{key}": value for key, value in vision.items() if value is not None},
            chain(*weights),
            ignored=f"{_NOT_VISION}|{_POOLING_HEAD}",
            renames=_RENAMES,
            metadata={"general.type": "mmproj"},
        )


def image_processor(checkpoint: Checkpoint) -> JsonConfig:
    """transformers 5 keeps its settings inside the processor's, and 4 in a file apart."""
    settings = checkpoint.settings(PROCESSOR_CONFIG).section("image_processor")
    return settings if settings.values else checkpoint.settings("preprocessor_config.json")


def text_width(config: JsonConfig) -> int:
    return config.section("text_config").positive("hidden_size", int)


def _per_channel(processor: JsonConfig, key: str, neutral: int) -> np.ndarray:
    values = processor.get(key, list) if processor.get("do_normalize", bool, True) else [neutral] * 3
    if len(values) != 3 or not all(type(value) in (int, float) and abs(value) < 1e6 for value in values):
        raise ModelFileError(f"{processor.source}: {key} should be three numbers")
    return np.array(values, np.float32)
