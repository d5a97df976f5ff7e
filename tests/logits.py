"""Logits from refllm and from llama.cpp, and the distance between them."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from refllm.backends import open_backend
from refllm.engine.runner import Runner
from refllm.files import open_model, write_gguf
from refllm.models import load_model
from refllm.quant import dequantize, quantize
from tests.outside import peer_path, run_peer

PROSE = Path(__file__).parent / "data" / "prose.txt"  # about 1,150 tokens


def prose_tokens(path, count=1024):
    from refllm.text import Tokenizer

    tokens = Tokenizer(open_model(path)).encode(PROSE.read_text(encoding="utf-8"))
    assert len(tokens) >= count
    return tokens[:count]


def our_logits(path, tokens, backend="cpu", n_batch=512, threads=None, cache_type="f16"):
    with open_backend(backend, threads) as opened:
        model = load_model(open_model(path), opened)
        return Runner(model, len(tokens), n_batch, type_k=cache_type, type_v=cache_type).logits(tokens)


def peer_logits(path, tokens, mode="default"):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits"
        run_peer(_peer_program(), path, mode, output, input=np.array(tokens, np.int32).tobytes())
        return np.fromfile(output, np.float32).reshape(len(tokens), -1)


def exact_logits(path, tokens):
    """llama.cpp on the file expanded to F32, with an F32 cache: its result with no rounding shortcuts."""
    file = open_model(path)
    tensors = {name: quantize(dequantize(tensor), "F32", name=name) for name, tensor in file.tensors.items()}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(Path(folder) / "f32.gguf", file.metadata, tensors, file.metadata_types)
        return peer_logits(Path(folder) / "f32.gguf", tokens, "exact")


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def kl(truth, other):
    """KL divergence of `other` from `truth`, for each token."""
    rows = zip(map(log_softmax, truth), map(log_softmax, other), strict=True)
    return np.array([np.exp(p) @ (p - q) for p, q in rows])


@cache
def _peer_program():
    source, libraries = peer_path("source"), peer_path("build/bin")
    with tempfile.TemporaryDirectory(dir=libraries) as folder:
        built = Path(folder) / "peer-logits"
        includes = [f"-I{source / 'include'}", f"-I{source / 'ggml' / 'include'}"]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
        code = Path(__file__).with_name("peer_logits.c")
        subprocess.run(["cc", "-O1", code, *includes, *linking, "-o", built], check=True)
        return built.replace(libraries / built.name).name
