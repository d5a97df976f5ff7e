"""The sizes and blocks that llama's descendants share, under the names that Hugging Face gives them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.plan import ConversionPlan, Transform, Weight, module, stack_layers
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.config import MAX_LAYERS

_MAX_HEAD_DIM = _MAX_EXPERTS = 1 << 16
# A text model may be saved on its own, without a head, or as part of a vision-language model.
_RENAMES = {
    r"^(model\.(language|text)_model|language_model\.model)\.|^(?=(layers|embed_tokens|norm)\.)": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
_NOT_TEXT = (
    r"rotary_emb\.inv_freq$"
    r"|^(model\.)?(visual|vision_tower|vision_model|connector|multi_modal_projector|mtp)\."
)


def plus_one(weight: np.ndarray) -> np.ndarray:
    """For models whose RMSNorm computes x * (1 + weight)."""
    return weight + 1


class Decoder:
    """The config of a llama-like model, and builders for the weights of its usual blocks."""

    def __init__(self, config: JsonConfig, norm_transform: Transform | None = None) -> None:
        self.config = config
        self.norm_transform = norm_transform
        self.layers = config.positive("num_hidden_layers", int)
        self.vocab = config.positive("vocab_size", int)
        self.width = config.positive("hidden_size", int)
        self.ffn = config.positive("intermediate_size", int)
        self.heads = config.positive("num_attention_heads", int)
        self.kv_heads = config.positive("num_key_value_heads", int, self.heads)
        self.head_dim = config.positive("head_dim", int, self.width // self.heads)
        self.context = config.positive("max_position_embeddings", int, 2048)
        if self.heads % self.kv_heads or self.head_dim % 2 or self.head_dim > _MAX_HEAD_DIM:
            raise ModelFileError(
                f"{config.source}: {self.heads} heads of width {self.head_dim} "
                f"cannot use {self.kv_heads} KV heads"
            )

    def norm(self, name: str, source: str, size: int | None = None) -> list[Weight]:
        return module(name, source, (size or self.width,), self.norm_transform)[:1]

    def norms(self, second: str = "ffn_norm") -> list[Weight]:
        return self.norm("attn_norm", "input_layernorm") + self.norm(second, "post_attention_layernorm")

    def head_norms(self) -> list[Weight]:
        return [w for x in "qk" for w in self.norm(f"attn_{x}_norm", f"self_attn.{x}_norm", self.head_dim)]

    def attention(self, reorder: Transform | None = None, gated: bool = False) -> list[Weight]:
        q_width = self.heads * self.head_dim
        kv_width = self.kv_heads * self.head_dim
        return [
            *module("attn_q", "self_attn.q_proj", (2 * q_width if gated else q_width, self.width), reorder),
            *module("attn_k", "self_attn.k_proj", (kv_width, self.width), reorder),
            *module("attn_v", "self_attn.v_proj", (kv_width, self.width)),
            *module("attn_output", "self_attn.o_proj", (self.width, q_width)),
        ]

    def feed_forward(self, gated: bool = True) -> list[Weight]:
        return [
            *(module("ffn_gate", "mlp.gate_proj", (self.ffn, self.width)) if gated else []),
            *module("ffn_up", "mlp.up_proj", (self.ffn, self.width)),
            *module("ffn_down", "mlp.down_proj", (self.width, self.ffn)),
        ]

    def expert_keys(self, ffn: int) -> dict[str, int]:
        config = self.config
        count = config.positive("num_experts", int, None) or config.positive("num_local_experts", int)
        used = config.positive("num_experts_per_tok", int)
        if not used <= count <= _MAX_EXPERTS:
            raise ModelFileError(f"{config.source}: a token cannot use {used} of {count} experts")
        return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": ffn}

    def experts(self, keys: dict[str, int], block: str, gate: str, up: str, down: str) -> list[Weight]:
        """A checkpoint has three matrices per expert, and GGUF stacks each into one 3D tensor."""
        count = keys["expert_count"]
        ffn = keys["expert_feed_forward_length"]

        def stack(name: str, source: str, *shape: int) -> Weight:
            sources = {f"{block}.experts.{expert}.{source}.weight": shape for expert in range(count)}
            return Weight(f"ffn_{name}_exps.weight", (count, *shape), sources)

        return [
            *module("ffn_gate_inp", f"{block}.gate", (count, self.width), format="F32"),
            stack("gate", gate, ffn, self.width),
            stack("up", up, ffn, self.width),
            stack("down", down, self.width, ffn),
        ]

    def layers_of_type(self, wanted: str, period: int) -> np.ndarray:
        """A flag for each layer. The others, by default one in every `period`, have full attention."""
        if self.layers > MAX_LAYERS:
            raise ModelFileError(f"{self.config.source}: {self.layers} layers are too many")
        usual = [wanted if (index + 1) % period else "full_attention" for index in range(self.layers)]
        types = self.config.get("layer_types", list, usual)
        if len(types) != self.layers or any(kind not in (wanted, "full_attention") for kind in types):
            raise UnsupportedError(
                f"{self.config.source}: layer_types must say {wanted} or full_attention {self.layers} times"
            )
        return np.array([kind == wanted for kind in types])

    def window_keys(self, period: int) -> dict[str, Any]:
        return {
            "attention.sliding_window": self.config.positive("sliding_window", int),
            "attention.sliding_window_pattern": self.layers_of_type("sliding_attention", period),
        }

    def plan(
        self,
        architecture: str,
        layer: Callable[[int], list[Weight]],
        rope: tuple[dict[str, Any], dict[str, np.ndarray]],
        keys: dict[str, Any] | None = None,
    ) -> ConversionPlan:
        def weights() -> Iterator[Weight]:
            yield from module("token_embd", "model.embed_tokens", (self.vocab, self.width))
            yield from stack_layers(self.layers, layer, "model.layers")
            yield from self.norm("output_norm", "model.norm")
            tied = self.config.get("tie_word_embeddings", bool, False)
            yield from module("output", "lm_head", (self.vocab, self.width), required=not tied)

        hyperparameters = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.config.positive("rms_norm_eps", float, 1e-6),
            "vocab_size": self.vocab,
        }
        return ConversionPlan(
            architecture, hyperparameters | rope[0] | (keys or {}), weights(), rope[1], _NOT_TEXT, _RENAMES
        )
