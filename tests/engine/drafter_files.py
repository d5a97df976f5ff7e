"""Tiny seeded DSpark drafters for the tiny models, in either packing."""

import numpy as np

from refllm.files import ModelFile, write_gguf
from refllm.tools.synthetic import Shape, _write_random_tensors
from refllm.tools.tiny_vocabulary import N_VOCAB, vocabulary_for

D, F, RANK, BLOCK, MASK = 256, 192, 32, 4, 7
H, HKV, DH = 6, 2, 64
BONSAI_NAMES = {
    "fc": "dspark.fc",
    "enc.output_norm": "dspark.hidden_norm",
    "markov_w1": "dspark.markov_head_a",
    "markov_w2": "dspark.markov_head_b",
    "conf_proj": "dspark.confidence_head",
    "log_snr_fc1": "dspark.log_snr_fc1",
    "log_snr_fc2": "dspark.log_snr_fc2",
}


def tiny_drafter(path, type_name="F32", *, tables=True, noise=False, settings=None, extra=None):
    """In llama.cpp's packing. Without `tables` it borrows the embeddings and the head of its target."""
    shapes = {"fc": (D, 2 * D), "enc.output_norm": (D,), "output_norm": (D,), "conf_proj": (1, D + RANK)}
    shapes |= dict.fromkeys(("markov_w1", "markov_w2"), (N_VOCAB, RANK))
    shapes |= dict.fromkeys(("token_embd", "output") if tables else (), (N_VOCAB, D))
    layer = {
        "attn_q": (H * DH, D),
        "attn_k": (HKV * DH, D),
        "attn_v": (HKV * DH, D),
        "attn_output": (D, H * DH),
    }
    layer |= {"ffn_gate": (F, D), "ffn_up": (F, D), "ffn_down": (D, F), "attn_norm": (D,), "ffn_norm": (D,)}
    layer |= {"attn_q_norm": (DH,), "attn_k_norm": (DH,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"log_snr_fc1": (D, 128), "log_snr_fc2": (D, D)} if noise else {}
    biased = [name for name in shapes if name.startswith(("conf_proj", "log_snr"))]
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": shapes[name][:1] for name in biased} | (extra or {})

    settings = {"block_size": BLOCK, "target_layers": np.array([0, 1], np.int32), **(settings or {})}
    shape = Shape(2, D, F, H, HKV, DH, N_VOCAB, 4096, 1e6, "dflash", settings=settings)
    file = ModelFile((path,), "GGUF v3")
    for key, value in {
        **shape.metadata(),
        **vocabulary_for("qwen3"),
        "tokenizer.ggml.mask_token_id": MASK,
    }.items():
        file.set(key, value)
    _write_random_tensors(file, tensors, type_name, seed=3)
    return path


def repack_as_bonsai(file, path):
    own = {
        "block_size": BLOCK,
        "mask_token_id": MASK,
        "target_layers": file.metadata["dflash.target_layers"] - 1,
    }
    metadata = {"general.architecture": "dspark", "tokenizer.ggml.model": "none"}
    metadata |= {f"dspark.dspark.{key}": value for key, value in own.items()}
    for key, value in file.metadata.items():
        if key.startswith("dflash.") and key[7:] not in own:
            metadata["dspark." + key[7:]] = value
    tensors = {}
    for name, tensor in file.tensors.items():
        stem, _, suffix = name.rpartition(".")
        tensors[f"{BONSAI_NAMES.get(stem, stem)}.{suffix}"] = tensor
    write_gguf(path, metadata, tensors)
    return path
