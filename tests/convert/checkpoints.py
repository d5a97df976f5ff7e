"""A tiny Hugging Face checkpoint with seeded weights, as a dict of file names and contents."""

import json
import struct

import numpy as np
from sentencepiece import sentencepiece_model_pb2

from refllm.quant import quantize
from tests.tiny_vocab import N_VOCAB, bpe_metadata, spm_metadata

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": N_VOCAB + 8,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000,
    "eos_token_id": 0,
}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


def hf_weights(biases=False):
    width, ffn, vocab = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["vocab_size"]
    shapes = {"model.embed_tokens": (vocab, width), "model.norm": (width,), "lm_head": (vocab, width)}
    for layer in range(2):
        block = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        block |= {f"self_attn.{x}_proj": (rows, width) for x, rows in zip("qkv", (128, 64, 64), strict=True)}
        block |= {"self_attn.o_proj": (width, 128), "mlp.down_proj": (width, ffn)}
        block |= {"mlp.gate_proj": (ffn, width), "mlp.up_proj": (ffn, width)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        if biases and name.endswith("_proj"):
            weights[f"{name}.bias"] = rng.normal(0, 0.2, shape[0]).astype(np.float32)
    return weights


def safetensors(weights, dtype="F32"):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        raw = values.tobytes() if dtype == "F32" else quantize(values, dtype).data.tobytes()
        header[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def bpe_files():
    tokens, kinds, merges = (
        bpe_metadata()[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges")
    )
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": i == 0, **flags}
            for i in np.flatnonzero(kinds != 1).tolist()
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {text: i for i, text in enumerate(tokens[:-2])},
            "merges": [merge.split(" ") for merge in merges],
        },
    }
    config = {"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": config}


def spm_files(prefix=True):
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.add_dummy_prefix = prefix
    lists = (spm_metadata()[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
    for text, score, kind in zip(*lists, strict=True):
        model.pieces.add(piece=text, score=float(score), type=int(kind))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return {"tokenizer.model": model.SerializeToString(), "tokenizer_config.json": config}


def checkpoint_files(weights=None, tokenizer=None, dtype="F32", shards=1, **config):
    weights = hf_weights() if weights is None else weights
    files = {"config.json": CONFIG | config, **(bpe_files() if tokenizer is None else tokenizer)}
    if shards == 1:
        files["model.safetensors"] = safetensors(weights, dtype)
    else:
        places = {
            name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(weights)
        }
        files["model.safetensors.index.json"] = {"weight_map": places}
        for shard in set(places.values()):
            files[shard] = safetensors(
                {name: weights[name] for name in weights if places[name] == shard}, dtype
            )
    return {
        name: data if isinstance(data, bytes) else json.dumps(data).encode() for name, data in files.items()
    }


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
