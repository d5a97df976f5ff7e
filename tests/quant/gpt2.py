"""Real weights with real importances: GPT-2's matrices, and their inputs' mean squares on some prose."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np

from refllm.files.safetensors import read_safetensors
from tests.outside import ROOT

HEADS, TOKENS = 12, 256


@cache
def gpt2_matrices():
    """Name -> (weights [out, in], importance [in])."""
    from huggingface_hub import hf_hub_download

    stored = read_safetensors(Path(hf_hub_download("openai-community/gpt2", "model.safetensors")))
    w = {name: tensor.data.view("<f4").reshape(tensor.shape) for name, tensor in stored.items()}
    vocabulary = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_bytes())
    words = re.findall(r" ?\w+|[.,]", (ROOT / "tests/data/prose.txt").read_text("utf-8"))
    pieces = [word.replace(" ", "Ġ") for word in words]
    tokens = [vocabulary[piece] for piece in pieces if piece in vocabulary][:TOKENS]  # rare words drop out
    matrices = {}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[name + ".weight"] + w[name + ".bias"]

    def linear(x, name):
        matrices[name] = np.ascontiguousarray(w[name + ".weight"].T), np.square(x).mean(0, dtype=np.float32)
        return x @ w[name + ".weight"] + w[name + ".bias"]

    x = w["wte.weight"][tokens] + w["wpe.weight"][:TOKENS]
    for layer in (f"h.{index}." for index in range(12)):
        qkv = linear(norm(x, layer + "ln_1"), layer + "attn.c_attn")
        q, k, v = qkv.reshape(TOKENS, 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(TOKENS, dtype=bool), q @ k.swapaxes(1, 2) / 8, np.float32(-np.inf))
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        heads = (shares / shares.sum(-1, keepdims=True)) @ v
        x = x + linear(heads.swapaxes(0, 1).reshape(TOKENS, -1), layer + "attn.c_proj")
        up = linear(norm(x, layer + "ln_2"), layer + "mlp.c_fc")
        x = x + linear(up / (1 + np.exp(-1.702 * up)), layer + "mlp.c_proj")
    return matrices
