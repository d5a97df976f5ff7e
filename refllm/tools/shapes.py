"""The sizes of some well-known models, and of a tiny one for each architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refllm.errors import InvalidInputError
from refllm.models.config import LAYER_NORM_EPS, RMS_NORM_EPS
from refllm.tools.tiny_vocabulary import N_VOCAB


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

    def metadata(self) -> dict[str, Any]:
        settings = {
            "block_count": self.n_layers,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.n_heads,
            "attention.head_count_kv": self.n_kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            LAYER_NORM_EPS if self.architecture in ("gpt2", "bert") else RMS_NORM_EPS: 1e-5,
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


def _biases(names: str) -> tuple[str, ...]:
    return tuple(f"{name}.bias" for name in names.split())


def _yarn(factor: float, trained_context: int) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": trained_context,
    }


def _delta_net(
    interval: int, key_heads: int, value_heads: int, head_dim: int, *sections: int
) -> dict[str, Any]:
    return {
        "full_attention_interval": interval,
        "ssm.conv_kernel": 4,
        "ssm.state_size": head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * head_dim,
        "rope.dimension_count": 2 * sum(sections),
        "rope.dimension_sections": np.array([*sections, 0], np.int32),
    }


_UNTIED = ("output.weight",)
_QKV_BIASES = _biases("attn_q attn_k attn_v")
_QWEN_EPS = {RMS_NORM_EPS: 1e-6}
_ALL_BIASES = _QKV_BIASES + _biases("attn_output ffn_up ffn_down")
_EXPERTS = {"expert_count": 6, "expert_used_count": 2}

SHAPES = {
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 64, 49152, 8192, 1e5),
    "llama-3.2-1b": Shape(16, 2048, 8192, 32, 8, 64, 128256, 131072, 5e5, optional=("rope_freqs.weight",)),
    "llama-2-7b": Shape(32, 4096, 11008, 32, 32, 128, 32000, 4096, optional=_UNTIED),
    "codellama-34b": Shape(48, 8192, 22016, 64, 8, 128, 32000, 16384, 1e6, optional=_UNTIED),
    "afm-4.5b": Shape(36, 2560, 18432, 20, 4, 128, 128005, 65536, 1e4, "arcee", _UNTIED, _yarn(20.0, 4096)),
    "qwen2.5-coder-1.5b": Shape(
        28, 1536, 8960, 12, 2, 128, 151936, 32768, 1e6, "qwen2", _QKV_BIASES, _QWEN_EPS
    ),
    "bonsai-1.7b": Shape(
        28, 2048, 6144, 16, 8, 128, 151669, 32768, 1e6, "qwen3", (), _QWEN_EPS | _yarn(4.0, 8192)
    ),
    "bonsai-8b": Shape(
        36, 4096, 12288, 32, 8, 128, 151669, 65536, 1e6, "qwen3", _UNTIED, _QWEN_EPS | _yarn(4.0, 16384)
    ),
    "bonsai-27b": Shape(
        64, 5120, 17408, 24, 4, 256, 248320, 262144, 1e7, "qwen35", _UNTIED,
        _QWEN_EPS | _delta_net(4, 16, 48, 128, 11, 11, 10),
    ),
}  # fmt: skip

# Rows are multiples of 256, so every format fits. Head counts differ, so that a wrong GQA mapping shows.
_TINY = Shape(2, 256, 512, 8, 2, 32, N_VOCAB, 4096, optional=_UNTIED)

TINY_SHAPES = {
    "llama": _TINY,
    "mixtral": replace(_TINY, ffn_width=256, settings=_EXPERTS),
    "arcee": replace(_TINY, architecture="arcee", settings=_yarn(20.0, 256)),
    "qwen2": replace(_TINY, architecture="qwen2", optional=_QKV_BIASES),
    "qwen3": replace(_TINY, architecture="qwen3", head_dim=64, settings=_yarn(4.0, 1024)),
    "qwen3moe": replace(
        _TINY, architecture="qwen3moe", settings=_EXPERTS | {"expert_feed_forward_length": 256}
    ),
    "qwen35": replace(
        _TINY,
        architecture="qwen35",
        n_layers=4,
        n_heads=4,
        head_dim=64,
        settings=_delta_net(3, 2, 8, 32, 6, 5, 5),
    ),
    "gemma3": replace(
        _TINY,
        architecture="gemma3",
        n_layers=4,
        rope_base=1e6,
        settings={
            "attention.sliding_window": 48,
            "attention.sliding_window_pattern": 3,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
            "final_logit_softcapping": 30.0,
        },
    ),
    "phi3": replace(
        _TINY,
        architecture="phi3",
        optional=(
            *_UNTIED,
            "attn_qkv.weight",
            "ffn_up.weight",
            "rope_factors_short.weight",
            "rope_factors_long.weight",
        ),
        settings={
            "rope.dimension_count": 24,
            "rope.scaling.original_context_length": 2048,
            "rope.scaling.attn_factor": 1.1,
        },
    ),
    "gpt-oss": replace(
        _TINY,
        architecture="gpt-oss",
        optional=_UNTIED
        + _QKV_BIASES
        + _biases("attn_output ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"),
        settings=_EXPERTS
        | _yarn(32.0, 128)
        | {"expert_feed_forward_length": 256, "attention.sliding_window": 48},
    ),
    # These two have no GQA.
    "gpt2": replace(
        _TINY, architecture="gpt2", n_kv_heads=8, n_ctx=1024, optional=(*_ALL_BIASES, "attn_qkv.weight")
    ),
    "bert": replace(
        _TINY,
        architecture="bert",
        n_kv_heads=8,
        n_ctx=512,
        optional=_ALL_BIASES,
        settings={"attention.causal": False, "pooling_type": 1},
    ),
}


_PROJECTOR_KEYS = "block_count embedding_length feed_forward_length attention.head_count projection_dim"
PROJECTOR_SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip([*_PROJECTOR_KEYS.split(), "patch_size", "image_size"], sizes, strict=True))
    for name, sizes in {
        "tiny": (2, 288, 336, 4, _TINY.width, 16, 80),  # as awkward as the real one: heads of 72, F = 16 n
        "bonsai-27b": (27, 1152, 4304, 16, 5120, 16, 768),
    }.items()
}


def named_shape(name: str) -> Shape:
    return _named(name, SHAPES, "shape")


def tiny_shape(architecture: str) -> Shape:
    return _named(architecture, TINY_SHAPES, "tiny model for")


def _named(name: str, shapes: Mapping[str, Shape], what: str) -> Shape:
    if name.lower() not in shapes:
        raise InvalidInputError(f"there is no {what} {name!r}; choose from {', '.join(shapes)}")
    return shapes[name.lower()]
