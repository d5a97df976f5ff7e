"""Checkpoints of Mamba-2, and of its hybrids with attention: Granite 4.0-H and Nemotron-H.

Counterparts: llama.cpp's conversion/{mamba,granite,nemotron}.py.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from refllm.convert.checkpoint import JsonConfig
from refllm.convert.decoder import Decoder
from refllm.convert.derived import Origins, conv_kernel, derive_plan, each_expert, first_of, parameter
from refllm.convert.llama_family import granite_parts
from refllm.convert.plan import ConversionPlan
from refllm.convert.rope import convert_rope
from refllm.errors import ModelFileError, UnsupportedError
from refllm.models.config import LAYER_NORM_EPS, MAX_LAYERS, RMS_NORM_EPS

MAMBA_CONTEXT = 1 << 20  # nothing limits it; llama.cpp's converter writes this too
_NO_ROPE: tuple[dict[str, Any], dict[str, np.ndarray]] = {}, {}
_BACKBONE_RENAMES = {
    r"^(model\.)?backbone\.|^(?=(embeddings|norm_f)\.)": "model.",
    r"^model\.embeddings?\.": "model.embed_tokens.",
    r"^model\.lm_head\.": "lm_head.",
}
# Each kind of layer, by its letter in Nemotron's pattern, and its names in a list of layer types.
_KINDS = {
    "M": ("mamba", "linear_attention"),
    "*": ("attention", "full_attention"),
    "-": ("mlp",),
    "E": ("moe",),
}


def plan_mamba2(config: JsonConfig) -> ConversionPlan:
    config.expect("hidden_act", "silu", "swish")
    config = config.with_defaults(num_heads=128, head_dim=64, n_groups=8, state_size=128)
    keys = _ssm_keys(config, "num_heads", "head_dim", "n_groups", "state_size", "conv_kernel") | {
        "context_length": MAMBA_CONTEXT,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        **dict.fromkeys(("attention.head_count_kv", "attention.key_length", "attention.value_length")),
        RMS_NORM_EPS: config.positive("layer_norm_epsilon", float, 1e-5),
    }
    model = Decoder(config.with_defaults(intermediate_size=1, num_attention_heads=1))  # it has neither
    return _backbone_plan(model, "mamba2", keys, {})


def plan_granitehybrid(config: JsonConfig) -> ConversionPlan:
    """Some Granite 4.0 checkpoints of this class have no Mamba-2 layer. Those become plain Granite."""
    config.expect("hidden_act", "silu", "swish")
    config.expect("normalization_function", "rmsnorm")
    has_experts = config.get("num_local_experts", int, 8) != 0
    config = config.with_defaults(shared_intermediate_size=1024, mamba_n_heads=128, mamba_d_state=256)
    model = Decoder(config.with_defaults(num_local_experts=8, num_experts_per_tok=2))
    keys, origins = granite_parts(model, has_experts)
    if not has_experts:  # its shared expert is the whole FFN
        keys["feed_forward_length"] = config.positive("shared_intermediate_size", int)
        origins = {**origins, **{f"ffn_{x}": origins[f"ffn_{x}_shexp"] for x in ("gate", "up", "down")}}
    has_rope = config.get("position_embedding_type", str, None) == "rope"
    keys["rope.scaling.finetuned"] = has_rope  # GGUF reuses this key
    rope = convert_rope(config, model.head_dim)

    kinds = _layer_kinds(config, "layer_types", "M*") or "M" * min(model.layers, MAX_LAYERS)
    if len(kinds) != model.layers:
        raise ModelFileError(f"{config.source}: layer_types must name {model.layers} layers")
    if "M" not in kinds and (has_rope or not has_experts):  # `granitemoe` always has RoPE
        return derive_plan(model, "granitemoe" if has_experts else "granite", rope, keys, origins)
    inner = config.positive("mamba_expand", int, 2) * model.width
    sized = replace(
        config, values=config.values | {"mamba_d_head": inner // config.positive("mamba_n_heads", int)}
    )
    keys |= _ssm_keys(sized, *(f"mamba_{x}" for x in ("n_heads", "d_head", "n_groups", "d_state", "d_conv")))
    keys["attention.head_count_kv"] = _where(kinds, "*", model.kv_heads)
    return derive_plan(model, "granitehybrid", rope, keys, {**origins, **_mamba_origins("mamba")})


def plan_nemotron_h(config: JsonConfig) -> ConversionPlan:
    config.expect("mamba_hidden_act", "silu", "swish")
    config.expect("mlp_hidden_act", "relu2")
    config.expect("sliding_window")
    kinds = _layer_kinds(config, "layers_block_type", "M*-E") or config.get("hybrid_override_pattern", str)
    if unknown := set(kinds) - set(_KINDS):
        raise UnsupportedError(f"{config.source}: hybrid_override_pattern has the layer {min(unknown)!r}")
    older_names = {
        "head_dim": "attention_head_dim",
        "n_groups": "mamba_n_groups",
        "conv_kernel": "mamba_d_conv",
    }
    config = config.with_defaults(
        **{name: config.values[older] for name, older in older_names.items() if older in config.values}
    ).with_defaults(head_dim=128, n_groups=8, ssm_state_size=128)
    model = Decoder(replace(config, values=config.values | {"num_hidden_layers": len(kinds)}))
    keys = _ssm_keys(
        config, "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
    ) | {
        "attention.head_count_kv": _where(kinds, "*", model.kv_heads),
        "feed_forward_length": _where(kinds, "-", model.ffn),
        **dict.fromkeys((RMS_NORM_EPS, LAYER_NORM_EPS), config.positive("layer_norm_epsilon", float, 1e-5)),
    }
    origins: Origins = {
        **{f"attn_{x}": f"mixer.{x}_proj" for x in "qkv"},
        "attn_output": "mixer.o_proj",
        **{f"ffn_{x}": f"mixer.{x}_proj" for x in ("up", "down")},
    }
    if "E" not in kinds:
        return _backbone_plan(model, "nemotron_h", keys, origins)
    if "-" in kinds:
        raise UnsupportedError(f"{config.source}: GGUF's nemotron_h_moe has no dense FFN layers")
    expert_keys, expert_origins = _nemotron_experts(model, kinds)
    return _backbone_plan(
        model, "nemotron_h_moe", keys | expert_keys, {**origins, **expert_origins}, ("exp_probs_b.bias",)
    )


def _nemotron_experts(model: Decoder, kinds: str) -> tuple[dict[str, Any], Origins]:
    config = model.config
    config.expect("mlp_bias", False)
    width = config.positive("moe_intermediate_size", int)
    counted = Decoder(config.with_defaults(num_experts=config.positive("n_routed_experts", int)))
    keys = counted.expert_keys(width) | {
        "feed_forward_length": _where(kinds, "E", width),
        "expert_shared_feed_forward_length": config.positive("moe_shared_expert_intermediate_size", int),
        "expert_weights_norm": config.get("norm_topk_prob", bool, True),
        "expert_weights_scale": config.positive("routed_scaling_factor", float, 1.0),
        "expert_group_count": config.positive("n_group", int, 1),
        "expert_group_used_count": config.positive("topk_group", int, 1),
        "moe_latent_size": config.positive("moe_latent_size", int, None),
    }
    origins: dict[str, Any] = {
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b": parameter("mixer.gate.e_score_correction_bias"),
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    }
    for x in ("up", "down"):
        origins[f"ffn_{x}_shexp"] = f"mixer.shared_experts.{x}_proj"
        origins[f"ffn_{x}_exps"] = first_of(
            each_expert(f"mixer.experts.{{}}.{x}_proj.weight"), parameter(f"mixer.experts.{x}_proj")
        )
    return keys, origins


def _backbone_plan(
    model: Decoder, architecture: str, keys: dict[str, Any], origins: Origins, optional: tuple[str, ...] = ()
) -> ConversionPlan:
    """For checkpoints with Mamba's names, in which a layer is a `norm` and a `mixer`."""
    origins = {"attn_norm": "norm", "output_norm": "model.norm_f", **_mamba_origins("mixer"), **origins}
    plan = derive_plan(model, architecture, _NO_ROPE, keys, origins, optional)
    return replace(plan, renames={**plan.renames, **_BACKBONE_RENAMES})


def _ssm_keys(
    config: JsonConfig, heads: str, head_dim: str, groups: str, state: str, taps: str
) -> dict[str, Any]:
    """The arguments are this checkpoint's names for the sizes."""
    for key in ("use_bias", "mamba_proj_bias"):
        config.expect(key, False)
    for key in ("use_conv_bias", "mamba_conv_bias"):
        config.expect(key, True)
    for key in ("time_step_limit", "mamba_dt_limit"):  # GGUF cannot clamp the time step
        config.expect(key, [0, math.inf], [0, {"__float__": "Infinity"}])
    return {
        "ssm.conv_kernel": config.positive(taps, int, 4),
        "ssm.state_size": config.positive(state, int),
        "ssm.group_count": config.positive(groups, int, 1),
        "ssm.time_step_rank": config.positive(heads, int),
        "ssm.inner_size": config.positive(heads, int) * config.positive(head_dim, int),
    }


def _mamba_origins(mixer: str) -> Origins:
    kernel = conv_kernel(f"{mixer}.conv1d.weight")
    bias = parameter(f"{mixer}.conv1d.bias")

    def flat(*shape: int) -> tuple[int]:
        return (math.prod(shape),)

    return {
        "ssm_in": f"{mixer}.in_proj",
        "ssm_conv1d": lambda name, shape: (bias if name.endswith(".bias") else kernel)(name, shape),
        "ssm_dt": parameter(f"{mixer}.dt_bias"),
        "ssm_a": parameter(f"{mixer}.A_log", flat, lambda logs: -np.exp(logs)),
        "ssm_d": parameter(f"{mixer}.D", flat),
        "ssm_norm": parameter(f"{mixer}.norm.weight", flat),
        "ssm_out": f"{mixer}.out_proj",
    }


def _layer_kinds(config: JsonConfig, key: str, allowed: str) -> str:
    """A letter for each layer, or nothing if the config has no such list."""
    letters = {name: letter for letter in allowed for name in _KINDS[letter]}
    names = [str(name) for name in config.get(key, list, [])]
    if unknown := set(names) - letters.keys():
        raise UnsupportedError(f"{config.source}: {key} has the layer {min(unknown)!r:.60}")
    return "".join(letters[name] for name in names)


def _where(kinds: str, wanted: str, size: int) -> np.ndarray:
    return np.array([size if kind == wanted else 0 for kind in kinds], np.int32)
