"""Tiny transformers checkpoints of each architecture, with weights large enough to show a mistake.

How transformers lays each one out, and a sample of its logits, are stored for tests that have no torch.
To regenerate: python -m tests.models.hf_models [PATTERN]
"""

import copy
import io
import json
import re
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

from refllm.files.safetensors import read_safetensors
from refllm.models.projector import IMAGE_END, IMAGE_PAD, IMAGE_START
from tests.convert.checkpoints import bpe_files, safetensors, write_files
from tests.models.agreement import draw
from tests.models.results import load_results, save_results
from tests.tiny_vocab import N_VOCAB

TOKENS = np.random.default_rng(0).integers(N_VOCAB, size=100)  # longer than every window
BEFORE_IMAGE = [3 + byte for byte in b"Q:"]
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}

_LLAMA = {
    "vocab_size": N_VOCAB + 8,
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
_ENCODER = {key: _LLAMA[key] for key in list(_LLAMA)[:5]}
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
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 96}
_ROUTED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED_EXPERT = _ROUTED | {"shared_expert_intermediate_size": 32}
_QWEN35_MOE = {key: value for key, value in _QWEN35.items() if key != "intermediate_size"} | _SHARED_EXPERT
_LAYER_NORM = {key: value for key, value in _SPLIT_HEADS.items() if key != "rms_norm_eps"}
_COHERE = _LAYER_NORM | {"layer_norm_eps": 1e-3, "logit_scale": 0.9}
_GRANITE = _SPLIT_HEADS | {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
_GRANITE_HYBRID = _GRANITE | {
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 64,
    "mamba_n_heads": 12,
    "mamba_n_groups": 2,
    "mamba_d_state": 24,
    "mamba_chunk_size": 32,
}
_MAMBA = {key: _LLAMA[key] for key in ("vocab_size", "hidden_size", "bos_token_id", "eos_token_id")} | {
    "layer_norm_epsilon": 1e-3,
    "n_groups": 2,
    "chunk_size": 32,
}
_NEMOTRON = _MAMBA | {
    **{
        key: _LLAMA[key]
        for key in ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    },
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 24,
}
_NEMOTRON_MOE = _NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 6,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}
_MINISTRAL = _LLAMA | _rope(
    "yarn",
    factor=64.0,
    original_max_position_embeddings=32,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.2,
)
_GEMMA4 = _LLAMA | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "sliding_window": 20,
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": _LLAMA["vocab_size"],
    "tie_word_embeddings": False,  # or each token's own logit would drown the rest
}
_GEMMA4_LARGE = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_SMALL = {
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 20.0,
}
_MLA = _SPLIT_HEADS | {
    "rms_norm_eps": 1e-6,  # which transformers always uses for the two norms inside attention
    "num_key_value_heads": 6,
    "kv_lora_rank": 64,
    "q_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_MLA_YARN = {"factor": 64.0, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 1.0}
_MISTRAL4 = _MLA | _rope("yarn", **_MLA_YARN, llama_4_scaling_beta=0.2)
_LLAMA4 = _LLAMA | {
    "num_hidden_layers": 5,
    "intermediate_size": 64,
    "intermediate_size_mlp": 160,
    "num_local_experts": 5,
}
_GLM_MOE = _LLAMA | {
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "attention_bias": True,
}


def _window():
    return {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}


def _by_layer_type(full, sliding):
    ropes = {"full_attention": full["rope_parameters"], "sliding_attention": sliding["rope_parameters"]}
    return {"rope_parameters": ropes}


def _qwen3vl(text):
    vision = _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 25}
    return {"text_config": text | _rope(mrope_section=[6, 5, 5]), "vision_config": vision}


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
            "vision_start_token_id": N_VOCAB,
            "image_token_id": N_VOCAB + 1,
            "vision_end_token_id": N_VOCAB + 2,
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
            "vocab_size": N_VOCAB + 8,
            "n_embd": 96,
            "n_layer": 2,
            "n_head": 6,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
    ),
    "bert": ("BertModel", _ENCODER),
    # transformers gives the padding token no position, so it is one that is not among TOKENS.
    "xlm-roberta": (
        "XLMRobertaModel",
        _ENCODER | {"type_vocab_size": 1, "pad_token_id": 4, "layer_norm_eps": 1e-3},
    ),
    "nomic-bert": ("NomicBertModel", _ENCODER | _rope(theta=300.0) | {"layer_norm_eps": 1e-3}),
    "modern-bert": (
        "ModernBertModel",
        _ENCODER
        | _by_layer_type(_rope(), _rope(theta=300.0))
        | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
        | {"num_hidden_layers": 4, "local_attention": 20, "norm_eps": 1e-3},
    ),
    "gemma-embedding": ("Gemma3TextModel", _GEMMA | {"use_bidirectional_attention": True}),
    "gemma": ("GemmaForCausalLM", _LLAMA),
    "gemma4": ("Gemma4ForCausalLM", _GEMMA4 | _GEMMA4_LARGE),
    "gemma4-ple": ("Gemma4ForCausalLM", _GEMMA4 | _GEMMA4_SMALL),
    "gemma4-moe": (
        "Gemma4ForCausalLM",
        _GEMMA4
        | _GEMMA4_LARGE
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gemma4-vision": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": _GEMMA4 | _GEMMA4_SMALL,
            "vision_config": _VISION | {"num_hidden_layers": 1, "position_embedding_size": 8},
            "tie_word_embeddings": False,
        },
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        _LLAMA | {"sliding_window": 20, "query_pre_attn_scalar": 48, "attn_logit_softcapping": 3.0},
    ),
    "deepseek-v2": (
        "DeepseekV2ForCausalLM",
        _MLA
        | {"q_lora_rank": None, "first_k_dense_replace": 1}
        | _rope("yarn", **_MLA_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}),
    ),
    "deepseek-v3": (
        "DeepseekV3ForCausalLM",
        _MLA | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2} | _rope("yarn", **_MLA_YARN),
    ),
    "glm4-moe-lite": ("Glm4MoeLiteForCausalLM", _MLA),
    "mistral4": ("Mistral4ForCausalLM", _MISTRAL4),
    "mistral4-vision": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": _MISTRAL4 | {"model_type": "mistral4"},
            "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
            "tie_word_embeddings": False,
        },
    ),
    "llama4-short-chunks": (
        "Llama4ForCausalLM",
        _LLAMA4
        | {
            "attention_chunk_size": 20,
            "floor_scale": 16,
            "num_experts_per_tok": 2,
            "interleave_moe_layer_step": 2,
        },
    ),
    "llama4-vision": (
        "Llama4ForConditionalGeneration",
        {
            "text_config": _LLAMA4,
            "vision_config": _VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "vision_output_dim": 32}
            | {"projector_input_dim": 32, "projector_output_dim": 32},
        },
    ),
    "granite": ("GraniteForCausalLM", _GRANITE),
    "granitemoe": ("GraniteMoeForCausalLM", _GRANITE | _EXPERTS),
    "granitemoe-shared": (
        "GraniteMoeSharedForCausalLM",
        _GRANITE | _EXPERTS | {"shared_intermediate_size": 64},
    ),
    "smollm3": ("SmolLM3ForCausalLM", _SPLIT_HEADS | {"num_hidden_layers": 5}),
    "seed_oss": ("SeedOssForCausalLM", _LLAMA),
    "ernie4_5": ("Ernie4_5ForCausalLM", _LLAMA),
    "hunyuan-dense": ("HunYuanDenseV1ForCausalLM", _LLAMA | _rope("dynamic", alpha=100.0, factor=1.0)),
    "mistral3": ("Ministral3ForCausalLM", _MINISTRAL),
    "mistral3-vision": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": _LLAMA | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
            "tie_word_embeddings": False,
        },
    ),
    "olmo2": ("Olmo2ForCausalLM", _SPLIT_HEADS),
    "olmo3": ("Olmo3ForCausalLM", _SPLIT_HEADS | _window() | _by_layer_type(_YARN, _rope())),
    "exaone4": (
        "Exaone4ForCausalLM",
        _SPLIT_HEADS | {"sliding_window": None, "layer_types": ["full_attention"] * 2},
    ),
    "exaone4-32b": ("Exaone4ForCausalLM", _SPLIT_HEADS | {"sliding_window": 20, "num_hidden_layers": 64}),
    "glm4": ("Glm4ForCausalLM", _LLAMA),
    "glm4moe": (
        "Glm4MoeForCausalLM",
        _GLM_MOE | {"n_group": 3, "topk_group": 2, "n_shared_experts": 2, "use_qk_norm": True},
    ),
    "glm4moe-vision": (
        "Glm4vMoeForConditionalGeneration",
        {
            "text_config": _GLM_MOE
            | _rope(partial_rotary_factor=0.5, mrope_section=[2, 3, 3])
            | {"norm_topk_prob": False},
            "vision_config": _QWEN_VISION,
        },
    ),
    "minimax-m2": ("MiniMaxM2ForCausalLM", _LLAMA | _EXPERTS | {"rotary_dim": 16}),
    "lfm2moe": (
        "Lfm2MoeForCausalLM",
        _LAYER_NORM
        | _ROUTED
        | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1},
    ),
    "muse-glimmer": (
        "MuseGlimmerForConditionalGeneration",
        {
            "text_config": _LLAMA
            | {
                "num_hidden_layers": 4,
                "sliding_window": 20,
                "output_multiplier": 0.9,
                "qk_scale_factor": 1.5,
            },
            "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
            "out_hidden_size": 192,
            "projector_hidden_size": 32,
        },
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        _LAYER_NORM
        | {"num_hidden_layers": 3, "full_attn_idxs": [1], "norm_eps": 1e-3, "block_multiple_of": 32},
    ),
    "mamba2": (
        "Mamba2ForCausalLM",
        _MAMBA | {"num_hidden_layers": 2, "num_heads": 6, "head_dim": 32, "state_size": 24},
    ),
    "granitehybrid": ("GraniteMoeHybridForCausalLM", _GRANITE_HYBRID | _EXPERTS),
    "granitehybrid-dense": (
        "GraniteMoeHybridForCausalLM",
        _GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granite-4": (
        "GraniteMoeHybridForCausalLM",
        _GRANITE_HYBRID
        | {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": ["attention"] * 2},
    ),
    "nemotron_h": ("NemotronHForCausalLM", _NEMOTRON | {"hybrid_override_pattern": "M-M*-"}),
    "nemotron_h_moe": ("NemotronHForCausalLM", _NEMOTRON_MOE),
    "nemotron_h_moe-latent": (
        "NemotronHForCausalLM",
        _NEMOTRON_MOE | {"moe_latent_size": 32, "n_group": 3, "topk_group": 2, "norm_topk_prob": False},
    ),
    "starcoder2": ("Starcoder2ForCausalLM", _LAYER_NORM | {"norm_epsilon": 1e-3}),
    "phi2": ("PhiForCausalLM", _LAYER_NORM | {"layer_norm_eps": 1e-3}),
    "command-r": ("CohereForCausalLM", _COHERE),
    "command-r-plus": ("CohereForCausalLM", _COHERE | {"use_qk_norm": True, "num_hidden_layers": 64}),
    "cohere2": ("Cohere2ForCausalLM", _COHERE | _window()),
    "mellum": ("MellumForCausalLM", _LLAMA | _ROUTED | _window() | _by_layer_type(_YARN, _rope(theta=300.0))),
    "qwen2moe": ("Qwen2MoeForCausalLM", _SPLIT_HEADS | _SHARED_EXPERT),
    "qwen2vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            # llama.cpp never reads this architecture's epsilon, and computes with 0.
            "text_config": _SPLIT_HEADS | _rope(mrope_section=[2, 3, 3]) | {"rms_norm_eps": 1e-12},
            "vision_config": _QWEN_VISION,
        },
    ),
    "qwen3vl": ("Qwen3VLForConditionalGeneration", _qwen3vl(_LLAMA)),
    "qwen3vlmoe": ("Qwen3VLMoeForConditionalGeneration", _qwen3vl(_LLAMA | _ROUTED)),
    "qwen3next": ("Qwen3NextForCausalLM", _QWEN35 | _SHARED_EXPERT | _rope(partial_rotary_factor=0.5)),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", _QWEN35_MOE),
    "qwen35moe-vision": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _QWEN35_MOE, "vision_config": _QWEN_VISION},
    ),
}


def write_checkpoint(folder, layout):
    """A checkpoint with seeded weights. `layout` holds its config.json and the shapes of its tensors."""
    weights = {}
    for name, shape in layout["shapes"].items():
        if len(shape) == 1:
            mean, spread = -2.0 if "A_log" in name else name.endswith("weight"), 0.3
        else:  # gpt-oss gets activations large enough to be clamped
            mean, spread = (
                0,
                0.04 if "patch_embed" in name else 0.3 if name.endswith("gate_up_proj") else 0.12,
            )
        if "q_norm" in name and layout["config"]["model_type"].startswith("gemma4"):
            mean, spread = 0.2, 0.06  # nothing else scales its scores, and a sharp softmax magnifies rounding
        weights[name] = (
            np.random.default_rng(zlib.crc32(name.encode())).normal(mean, spread, shape).astype("f")
        )
    settings = bpe_files() | {"config.json": layout["config"], "preprocessor_config.json": COLOURS}
    for token, text in enumerate((IMAGE_START, IMAGE_PAD, IMAGE_END), N_VOCAB):
        settings["tokenizer.json"]["added_tokens"].append({"id": token, "content": text, "special": True})
    files = {name: json.dumps(content).encode() for name, content in settings.items()}
    return write_files(folder, files | {"model.safetensors": safetensors(weights)})


def transformers_model(name, folder, models=MODELS):
    """Write a checkpoint in the layout that transformers saves. Returns it loaded, and the layout."""
    import torch
    import transformers

    torch.set_num_threads(1)
    model_class = getattr(transformers, models[name][0])
    model_class(model_class.config_class(**copy.deepcopy(models[name][1]))).save_pretrained(folder)
    shapes = {key: tensor.shape for key, tensor in read_safetensors(folder / "model.safetensors").items()}
    layout = {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}
    model = model_class.from_pretrained(write_checkpoint(folder, layout), attn_implementation="eager")
    return model.requires_grad_(False), layout


def transformers_logits(model):
    import torch

    return model(torch.tensor(TOKENS[None]))[0][0].numpy()


def transformers_logits_after_image(model, data):
    import torch
    from PIL import Image
    from transformers import Qwen2VLImageProcessorPil

    size = {"shortest_edge": 8 * 32 * 32, "longest_edge": 4096 * 32 * 32}
    image = Qwen2VLImageProcessorPil(patch_size=16, size=size, **COLOURS)(
        Image.open(io.BytesIO(data)), return_tensors="pt"
    )
    start, pad, end = range(N_VOCAB, N_VOCAB + 3)
    tokens = torch.tensor([[*BEFORE_IMAGE, start, *[pad] * (len(image.pixel_values) // 4), end, *TOKENS]])
    return model(tokens, mm_token_type_ids=(tokens == pad).int(), **image).logits[0, -len(TOKENS) :].numpy()


def noise_png(width, height):
    from PIL import Image

    noise = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def stored_layout(name):
    return json.loads(load_results("transformers", name)["layout"].item())


def stored_sample(name, prompt="text"):
    results = load_results("transformers", name)
    return results[f"{prompt}:drawn"], results[f"{prompt}:log_probs"]


def regenerate(pattern=""):
    """For the models whose names match."""
    for name in filter(re.compile(pattern).search, MODELS):
        with tempfile.TemporaryDirectory() as folder:
            model, layout = transformers_model(name, Path(folder))
            results = {"text": transformers_logits(model)}
            if name == "qwen35-vision":
                results["image"] = transformers_logits_after_image(model, noise_png(230, 100))
        arrays = {"layout": np.array(json.dumps(layout).encode())}
        for prompt, logits in results.items():
            arrays[f"{prompt}:drawn"], arrays[f"{prompt}:log_probs"] = draw(logits)
        save_results("transformers", name, arrays)


if __name__ == "__main__":
    regenerate(*sys.argv[1:])
