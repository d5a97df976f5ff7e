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
    "bert": (
        "BertModel",
        {key: _LLAMA[key] for key in list(_LLAMA)[:5]},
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
        weights[name] = (
            np.random.default_rng(zlib.crc32(name.encode())).normal(mean, spread, shape).astype("f")
        )
    settings = bpe_files() | {"config.json": layout["config"], "preprocessor_config.json": COLOURS}
    for token, text in enumerate((IMAGE_START, IMAGE_PAD, IMAGE_END), N_VOCAB):
        settings["tokenizer.json"]["added_tokens"].append({"id": token, "content": text, "special": True})
    files = {name: json.dumps(content).encode() for name, content in settings.items()}
    return write_files(folder, files | {"model.safetensors": safetensors(weights)})


def transformers_model(name, folder):
    """Write a checkpoint in the layout that transformers saves. Returns it loaded, and the layout."""
    import torch
    import transformers

    torch.set_num_threads(1)
    model_class = getattr(transformers, MODELS[name][0])
    model_class(model_class.config_class(**copy.deepcopy(MODELS[name][1]))).save_pretrained(folder)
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
