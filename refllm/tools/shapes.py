"""The sizes of some well-known models, and of a tiny one for each architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refllm.errors import InvalidInputError
from refllm.models.config import LAYER_NORM_EPS, RMS_NORM_EPS
from refllm.tools.tiny_vocabulary import N_VOCAB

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


def _biases(names: str) -> tuple[str, ...]:
    return tuple(f"{name}.bias" for name in names.split())


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int32)


def _yarn(factor: float, trained_context: int) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": trained_context,
    }


def _delta_net(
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
            "rope.dimension_sections": _integers(*sections, 0),
        }
    return keys


def _mla(latent: int, rope: int, nope: int, value: int, query_rank: int) -> dict[str, Any]:
    return {
        "attention.key_length": latent + rope,
        "attention.value_length": latent,
        "attention.key_length_mla": nope + rope,
        "attention.value_length_mla": value,
        "attention.kv_lora_rank": latent,
        "attention.q_lora_rank": query_rank,
        "rope.dimension_count": rope,
    }


def _mamba(n_heads: int, head_dim: int, n_groups: int, state_size: int) -> dict[str, Any]:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": state_size,
        "ssm.group_count": n_groups,
        "ssm.time_step_rank": n_heads,
        "ssm.inner_size": n_heads * head_dim,
    }


def _granite_h_micro(n_layers: int) -> Shape:
    """One layer in ten has attention."""
    settings = _mamba(64, 64, 1, 128) | {
        "attention.head_count_kv": _integers(*(8 if index % 10 == 5 else 0 for index in range(n_layers))),
        "attention.scale": 1 / 64,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 8.0,
        "rope.scaling.finetuned": False,
    }
    return Shape(n_layers, 2048, 8192, 32, 8, 64, 100352, 131072, 1e4, "granitehybrid", (), settings)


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
    "granite-4.0-h-micro": _granite_h_micro(40),
    "granite-4.0-h-micro-10l": _granite_h_micro(10),  # its first ten layers
    "bonsai-27b": Shape(
        64, 5120, 17408, 24, 4, 256, 248320, 262144, 1e7, "qwen35", _UNTIED,
        _QWEN_EPS | _delta_net(4, 16, 48, 128, 11, 11, 10),
    ),
    "qwen3.5-35b-a3b": Shape(
        40, 2048, 512, 16, 2, 256, 248320, 262144, 1e7, "qwen35moe", _UNTIED,
        _QWEN_EPS | _delta_net(4, 16, 32, 128, 11, 11, 10) | {
            "expert_count": 256, "expert_used_count": 8,
            "expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512,
        },
    ),
    "lfm2-1.2b": Shape(
        16, 2048, 8192, 32, 8, 64, 65536, 128000, 1e6, "lfm2", (),
        {
            "attention.head_count_kv": _integers(0, 0, 8, 0, 0, 8, 0, 0, 8, 0, 8, 0, 8, 0, 8, 0),
            "shortconv.l_cache": 3,
        },
    ),
    "glm-4.7-flash": Shape(
        47, 2048, 10240, 20, 1, 576, 154880, 202752, 1e6, "deepseek2", (*_UNTIED, "exp_probs_b.bias"),
        _mla(512, 64, 192, 256, 768) | {
            "leading_dense_block_count": 1, "expert_count": 64, "expert_used_count": 4,
            "expert_shared_count": 1, "expert_feed_forward_length": 1536, "expert_gating_func": 2,
            "expert_weights_norm": True, "expert_weights_scale": 1.8,
        },
    ),
    "gemma-4-e2b": Shape(
        35, 1536, 6144, 8, 1, 512, 262144, 131072, 1e6, "gemma4",
        ("rope_freqs.weight", "layer_output_scale.weight", "attn_v.weight"),
        _QWEN_EPS | {
            "feed_forward_length": _integers(*[6144] * 15, *[12288] * 20),
            "attention.sliding_window": 512, "attention.sliding_window_pattern": np.arange(35) % 5 < 4,
            "attention.key_length_swa": 256, "attention.value_length_swa": 256,
            "rope.dimension_count_swa": 256, "rope.freq_base_swa": 1e4, "attention.shared_kv_layers": 20,
            "embedding_length_per_layer_input": 256, "final_logit_softcapping": 30.0,
        },
    ),
}  # fmt: skip
SHAPES["glm-4.7-flash-4l"] = replace(SHAPES["glm-4.7-flash"], n_layers=4)  # 1.7 GB in Q4_K_M, not 18
SHAPES["qwen3.5-35b-a3b-4l"] = replace(SHAPES["qwen3.5-35b-a3b"], n_layers=4)  # 2.7 GB in Q4_K_M

# Rows are multiples of 256, so every format fits. Head counts differ, so that a wrong GQA mapping shows.
_TINY = Shape(2, 256, 512, 8, 2, 32, N_VOCAB, 4096, optional=_UNTIED)
_ROUTED = _EXPERTS | {"expert_feed_forward_length": 256}
_SHARED_EXPERT = {"expert_shared_feed_forward_length": 768}
_SELECTION_BIAS = _biases("exp_probs_b")
_SIGMOID_ROUTED = _ROUTED | {"expert_gating_func": 2}
_ALTERNATE_WINDOW = {"attention.sliding_window": 48, "attention.sliding_window_pattern": 2}
_ENCODER = {"attention.causal": False, "pooling_type": 1}
_GRANITE = {"attention.scale": 0.1, "embedding_scale": 3.0, "residual_scale": 0.6, "logit_scale": 1.5}
_QWEN3_VL = {"rope.dimension_sections": _integers(8, 4, 4, 0), "n_deepstack_layers": 1}
_GEMMA4 = {
    "attention.sliding_window": 48,
    "attention.sliding_window_pattern": np.array([True, True, False]),
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "rope.dimension_count_swa": 32,
    "rope.freq_base_swa": 500.0,
    "final_logit_softcapping": 20.0,
}
_DEEPSEEK = _ROUTED | {"leading_dense_block_count": 1, "expert_shared_count": 2}
_MLA_YARN = _yarn(16.0, 256) | {"rope.scaling.yarn_log_multiplier": 0.0707}


def _tiny(architecture: str, settings: Mapping[str, Any] | None = None, **changes: Any) -> Shape:
    return replace(_TINY, architecture=architecture, settings=settings or {}, **changes)


TINY_SHAPES = {
    "llama": _TINY,
    "mixtral": replace(_TINY, ffn_width=256, settings=_EXPERTS),
    "arcee": replace(_TINY, architecture="arcee", settings=_yarn(20.0, 256)),
    "qwen2": replace(_TINY, architecture="qwen2", optional=_QKV_BIASES),
    "qwen3": replace(_TINY, architecture="qwen3", head_dim=64, settings=_yarn(4.0, 1024)),
    "qwen3moe": _tiny("qwen3moe", _ROUTED),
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
        settings=_ENCODER,
    ),
    "nomic-bert": _tiny("nomic-bert", _ENCODER, n_kv_heads=8, optional=("attn_qkv.weight",)),
    "nomic-bert-moe": _tiny(
        "nomic-bert-moe",
        _ENCODER | _EXPERTS | {"moe_every_n_layers": 2},
        n_kv_heads=8,
        optional=(*_ALL_BIASES, "attn_qkv.weight"),
    ),
    "modern-bert": _tiny(
        "modern-bert",
        _ENCODER | _ALTERNATE_WINDOW | {"rope.freq_base_swa": 500.0},
        n_kv_heads=8,
        optional=("attn_qkv.weight", "ffn_up.weight"),
    ),
    "gemma-embedding": _tiny(
        "gemma-embedding", _ENCODER | _ALTERNATE_WINDOW | {"rope.freq_base_swa": 500.0}, optional=()
    ),
    # Its embeddings are tied and scaled up, so at the usual gain a token's own logit would drown the rest.
    "gemma": _tiny("gemma", optional=(), head_dim=64, embedding_gain=0.8),
    "gemma4": _tiny(
        "gemma4",
        _GEMMA4 | {"attention.head_count_kv": _integers(4, 4, 2), "embedding_length_per_layer_input": 0},
        n_layers=3,
        head_dim=64,
        optional=(*_UNTIED, "rope_freqs.weight", "layer_output_scale.weight"),
    ),
    "gemma4-ple": _tiny(
        "gemma4",
        _GEMMA4
        | {
            "attention.sliding_window_pattern": np.array([False, True, False, True, False]),
            "attention.shared_kv_layers": 2,
            "feed_forward_length": _integers(256, 256, 256, 512, 512),
            "embedding_length_per_layer_input": 64,
        },
        n_layers=5,
        head_dim=64,
        optional=(*_UNTIED, "rope_freqs.weight", "layer_output_scale.weight", "attn_v.weight"),
    ),
    "gemma2": _tiny(
        "gemma2",
        {"attention.sliding_window": 48, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 20.0},
        optional=(),
        head_dim=64,
        embedding_gain=0.8,
    ),
    "deepseek2": _tiny(
        "deepseek2",
        _mla(128, 32, 64, 96, 256)
        | _DEEPSEEK
        | _MLA_YARN
        | {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8}
        | {"expert_group_count": 3, "expert_group_used_count": 2},
        n_kv_heads=1,
        optional=(*_UNTIED, "exp_probs_b.bias"),
    ),
    # As DeepSeek-V2-Lite was first published, with `attn_kv_b` and a plain query matrix.
    "deepseek2-old": _tiny(
        "deepseek2",
        _DEEPSEEK
        | _MLA_YARN
        | {"attention.value_length": 64, "rope.dimension_count": 32}
        | {"attention.kv_lora_rank": 256, "attention.q_lora_rank": 0},
        n_heads=4,
        n_kv_heads=4,
        head_dim=96,
    ),
    "mistral4": _tiny(
        "mistral4",
        _mla(256, 64, 32, 64, 128)
        | _ROUTED
        | _MLA_YARN
        | {"expert_shared_count": 1, "expert_weights_norm": True}
        | {"attention.temperature_scale": 0.1, "attention.temperature_length": 32},
        n_heads=4,
        n_kv_heads=1,
        optional=(*_UNTIED, "ffn_gate_up_exps.weight"),
    ),
    "llama4": _tiny(
        "llama4",
        _ROUTED | {"interleave_moe_layer_step": 2},
        n_layers=4,
        optional=(*_UNTIED, "rope_freqs.weight"),
    ),
    "gemma4-moe": _tiny(
        "gemma4",
        _GEMMA4
        | _ROUTED
        | {
            "attention.sliding_window_pattern": np.array([True, False]),
            "embedding_length_per_layer_input": 0,
        },
        head_dim=64,
        optional=(*_UNTIED, "rope_freqs.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.scale"),
    ),
    "granite": _tiny("granite", _GRANITE),
    "granitemoe": _tiny("granitemoe", _GRANITE | _EXPERTS | _SHARED_EXPERT, ffn_width=256),
    "smollm3": _tiny("smollm3", n_layers=4, ffn_width=256),
    "seed_oss": _tiny("seed_oss", optional=_UNTIED + _QKV_BIASES, head_dim=64),
    "ernie4_5": _tiny("ernie4_5", head_dim=64),
    "hunyuan-dense": _tiny("hunyuan-dense", {"rope.scaling.alpha": 50.0}),
    "mistral3": _tiny(
        "mistral3",
        _yarn(16.0, 32)
        | {
            "rope.scaling.yarn_beta_fast": 4.0,
            "rope.scaling.yarn_beta_slow": 0.25,
            "rope.scaling.yarn_log_multiplier": 0.7,
            "attention.temperature_scale": 0.1,
        },
    ),
    "olmo2": _tiny("olmo2", _ALTERNATE_WINDOW | _yarn(8.0, 256)),
    "exaone4": _tiny("exaone4", optional=(*_UNTIED, "rope_freqs.weight")),
    "glm4": _tiny("glm4", {"rope.dimension_count": 16}, optional=(*_UNTIED, *_QKV_BIASES, "ffn_up.weight")),
    "glm4moe": _tiny(
        "glm4moe",
        _SIGMOID_ROUTED
        | {
            "rope.dimension_count": 16,
            "leading_dense_block_count": 1,
            "expert_count": 9,
            "expert_used_count": 3,
            "expert_group_count": 3,
            "expert_group_used_count": 2,
            "expert_shared_count": 1,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
        },
        optional=(*_UNTIED, *_QKV_BIASES, *_SELECTION_BIAS, "attn_q_norm.weight"),
    ),
    "minimax-m2": _tiny(
        "minimax-m2",
        _SIGMOID_ROUTED | {"rope.dimension_count": 32},
        ffn_width=256,
        head_dim=64,
        optional=_UNTIED + _SELECTION_BIAS,
    ),
    "muse-glimmer": _tiny(
        "muse-glimmer", _ALTERNATE_WINDOW | {"logit_scale": 0.8, "final_logit_softcapping": 20.0}
    ),
    "starcoder2": _tiny("starcoder2", optional=_ALL_BIASES),
    "phi2": _tiny("phi2", {"rope.dimension_count": 12}, optional=(*_UNTIED, *_ALL_BIASES, "output.bias")),
    "command-r": _tiny("command-r", {"logit_scale": 0.5}, optional=()),
    "cohere2": _tiny("cohere2", _ALTERNATE_WINDOW | {"logit_scale": 0.5}, optional=()),
    "lfm2": _tiny(
        "lfm2", {"attention.head_count_kv": _integers(0, 2, 0), "shortconv.l_cache": 3}, n_layers=3
    ),
    "lfm2moe": _tiny(
        "lfm2moe",
        _SIGMOID_ROUTED
        | {
            "attention.head_count_kv": _integers(0, 2, 0),
            "shortconv.l_cache": 3,
            "leading_dense_block_count": 1,
        },
        n_layers=3,
        optional=_UNTIED + _SELECTION_BIAS,
    ),
    "mamba2": _tiny("mamba2", _mamba(8, 64, 2, 32), n_layers=3, n_heads=0, n_kv_heads=0, ffn_width=0),
    "granitehybrid": _tiny(
        "granitehybrid",
        _GRANITE
        | _EXPERTS
        | _SHARED_EXPERT
        | _mamba(16, 32, 1, 64)
        | {"attention.head_count_kv": _integers(0, 2), "rope.scaling.finetuned": False},
        ffn_width=256,
    ),
    "nemotron_h": _tiny(
        "nemotron_h",
        _mamba(16, 48, 4, 32)
        | {
            "attention.head_count_kv": _integers(0, 0, 2, 0),
            "feed_forward_length": _integers(0, 512, 0, 0),
            LAYER_NORM_EPS: 1e-5,
        },
        n_layers=4,
    ),
    "nemotron_h_moe": _tiny(
        "nemotron_h_moe",
        _mamba(8, 64, 2, 32)
        | _ROUTED
        | _SHARED_EXPERT
        | {
            "attention.head_count_kv": _integers(0, 2, 0),
            "feed_forward_length": _integers(0, 0, 256),
            LAYER_NORM_EPS: 1e-5,
            "expert_weights_norm": True,
            "expert_weights_scale": 2.5,
            "moe_latent_size": 128,
        },
        n_layers=3,
        optional=(*_UNTIED, "exp_probs_b.bias"),
    ),
    "mellum": _tiny("mellum", _ROUTED | _ALTERNATE_WINDOW | _yarn(8.0, 256) | {"rope.freq_base_swa": 500.0}),
    "qwen2moe": _tiny("qwen2moe", _ROUTED | _SHARED_EXPERT, optional=_UNTIED + _QKV_BIASES),
    # llama.cpp never reads this architecture's epsilon, and computes with 0.
    "qwen2vl": _tiny(
        "qwen2vl", {RMS_NORM_EPS: 0.0, "rope.dimension_sections": _integers(4, 6, 6, 0)}, optional=_QKV_BIASES
    ),
    "qwen3vl": _tiny("qwen3vl", _QWEN3_VL),
    "qwen3vlmoe": _tiny("qwen3vlmoe", _ROUTED | _QWEN3_VL),
    "qwen35moe": _tiny(
        "qwen35moe",
        _ROUTED | _SHARED_EXPERT | _delta_net(2, 2, 8, 32, 6, 5, 5),
        n_heads=4,
        head_dim=64,
        optional=(*_UNTIED, "ffn_gate_up_exps.weight"),
    ),
    "qwen3next": _tiny(
        "qwen3next",
        _ROUTED | _SHARED_EXPERT | _delta_net(2, 2, 8, 32) | {"rope.dimension_count": 16},
        n_heads=4,
        head_dim=64,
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
