"""Tiny transformers models of each architecture, with weights large and uneven enough to show a mistake."""

import json

import numpy as np

from refllm.convert import convert_model
from tests.convert.checkpoints import bpe_files, write_files
from tests.tiny_vocab import N_VOCAB

_LLAMA = {
    "vocab_size": N_VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 0,
}
_SPLIT_HEADS = {key: value for key, value in _LLAMA.items() if key != "head_dim"}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}


def _rope(kind="default", theta=5000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


def _phi3(trained):
    factors = {"short_factor": [*np.linspace(1, 2, 6)], "long_factor": [*np.linspace(2, 9, 6)]}
    rope = _rope("longrope", partial_rotary_factor=0.75, original_max_position_embeddings=trained, **factors)
    return (
        _SPLIT_HEADS | rope | {"original_max_position_embeddings": trained, "max_position_embeddings": 8192}
    )


_YARN = _rope("yarn", factor=8.0, original_max_position_embeddings=256)
_GEMMA = _LLAMA | {
    "num_hidden_layers": 7,
    "sliding_window": 20,
    "query_pre_attn_scalar": 48,
    "final_logit_softcapping": 20.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
    },
}
_QWEN35 = _LLAMA | _rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2]) | {
    "num_hidden_layers": 5,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}  # fmt: skip
_VISION = {"hidden_size": 48, "intermediate_size": 80, "patch_size": 16}

MODELS = {
    "llama-3": (
        "LlamaForCausalLM",
        _LLAMA
        | _rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "mistral": ("MistralForCausalLM", _LLAMA),
    "mixtral": ("MixtralForCausalLM", _LLAMA | _EXPERTS),
    "arcee": ("ArceeForCausalLM", _LLAMA | _YARN),
    "qwen2": ("Qwen2ForCausalLM", _SPLIT_HEADS | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA | _YARN),
    "qwen3moe": (
        "Qwen3MoeForCausalLM",
        _LLAMA
        | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "qwen35": ("Qwen3_5ForCausalLM", _QWEN35),
    "qwen35-vision": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": _QWEN35,
            "vision_config": _VISION
            | {"depth": 2, "num_heads": 2, "out_hidden_size": 96, "num_position_embeddings": 25},
            "vision_start_token_id": 379,
            "image_token_id": 380,
            "vision_end_token_id": 381,
        },
    ),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _GEMMA | {"final_logit_softcapping": None},
            "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
            "mm_tokens_per_image": 4,
        },
    ),
    "phi3-short": ("Phi3ForCausalLM", _phi3(trained=4096)),
    "phi3-long": ("Phi3ForCausalLM", _phi3(trained=64)),
    "gpt-oss": ("GptOssForCausalLM", _LLAMA | _EXPERTS | _YARN | {"sliding_window": 20}),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "vocab_size": N_VOCAB,
            "n_embd": 96,
            "n_layer": 2,
            "n_head": 6,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
    ),
    "bert": (
        "BertModel",
        {key: _LLAMA[key] for key in list(_LLAMA)[:5]},
    ),
}


def saved_model(name, folder):
    """Returns the model, and the F32 GGUF file that our converter made of it."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model_class = getattr(transformers, MODELS[name][0])
    settings = json.loads(json.dumps(MODELS[name][1]))  # a copy, since transformers writes into it
    model = model_class(model_class.config_class(**settings, attn_implementation="eager"))
    model.requires_grad_(False).eval()
    for key, tensor in model.named_parameters():
        if tensor.ndim == 1:
            tensor.normal_(-2.0 if "A_log" in key else float(key.endswith("weight")), 0.3)
        else:  # gpt-oss gets activations large enough to be clamped
            tensor.normal_(
                0, 0.04 if "patch_embed" in key else 0.3 if "gate_up" in key and "oss" in name else 0.12
            )
    model.save_pretrained(folder)
    files = bpe_files() | {
        "preprocessor_config.json": {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
    }
    write_files(folder, {file: json.dumps(content).encode() for file, content in files.items()})
    return model, convert_model(folder, folder / "model.gguf", "F32")
