"""A model's sizes, and the metadata that each kind of layer adds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refllm.models.config import LAYER_NORM_EPS, RMS_NORM_EPS

LOGIT_GAIN = 3  # about the deviation of a random model's logits
_WITH_LAYER_NORM = (
    "bert",
    "modern-bert",
    "nomic-bert",
    "nomic-bert-moe",
    "cohere2",
    "command-r",
    "gpt2",
    "phi2",
    "starcoder2",
)


@dataclass(frozen=True)
class Shape:
    n_layers: int
    width: int
    ffn_width: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    n_vocab: int
    n_ctx: int
    rope_base: float = 10000.0
    architecture: str = "llama"
    # Optional or fused tensors to include, such as "output.weight", "attn_q.bias" or "attn_qkv.weight".
    optional: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # more keys under the architecture's name
    embedding_gain: float = field(default=LOGIT_GAIN, kw_only=True)  # the length of a row of `token_embd`

    def metadata(self) -> dict[str, Any]:
        settings = {
            "block_count": self.n_layers,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            LAYER_NORM_EPS if self.architecture in _WITH_LAYER_NORM else RMS_NORM_EPS: 1e-5,
            "vocab_size": self.n_vocab,
            "context_length": self.n_ctx,
            "rope.freq_base": self.rope_base,
            **self.settings,
        }
        return {
            "general.architecture": self.architecture,
            **{f"{self.architecture}.{key}": value for key, value in settings.items()},
            "tokenizer.ggml.model": "none",
        }


def biases(names: str) -> tuple[str, ...]:
    return tuple(f"{name}.bias" for name in names.split())


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int32)


def yarn(factor: float, trained_context: int) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": trained_context,
    }


def delta_net(
    interval: int, key_heads: int, value_heads: int, head_dim: int, *sections: int
) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "full_attention_interval": interval,
        "ssm.conv_kernel": 4,
        "ssm.state_size": head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * head_dim,
    }
    if sections:
        keys |= {
            "rope.dimension_count": 2 * sum(sections),
            "rope.dimension_sections": integers(*sections, 0),
        }
    return keys


def mla(latent: int, rope: int, nope: int, value: int, query_rank: int) -> dict[str, Any]:
    return {
        "attention.key_length": latent + rope,
        "attention.value_length": latent,
        "attention.key_length_mla": nope + rope,
        "attention.value_length_mla": value,
        "attention.kv_lora_rank": latent,
        "attention.q_lora_rank": query_rank,
        "rope.dimension_count": rope,
    }


def mamba(n_heads: int, head_dim: int, n_groups: int, state_size: int) -> dict[str, Any]:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": state_size,
        "ssm.group_count": n_groups,
        "ssm.time_step_rank": n_heads,
        "ssm.inner_size": n_heads * head_dim,
    }


UNTIED = ("output.weight",)
QKV_BIASES = biases("attn_q attn_k attn_v")
