"""What "agrees with llama.cpp" means, and small stored results that let it be checked without llama.cpp.

*Exact* is llama.cpp's result on the file expanded to F32, with an F32 cache. `reference` must match it.
A fast backend may stray from it about as far as llama.cpp's own default path does.

Exact logits are too large to keep. But for two close distributions, KL(p, q) is half the mean of
(log p(x) - log q(x))^2 over x drawn from p, so one drawn token per position measures it.

To regenerate: python -m tests.models.agreement [PATTERN]
"""

import re
import sys
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refllm.convert import resolve_model
from refllm.files import open_model
from refllm.machine import cache_dir
from refllm.tools.quantize import quantize_model
from refllm.tools.synthetic import TINY_SHAPES, write_tiny_model
from tests.logits import exact_logits, kl, log_softmax, our_logits, peer_logits, prose_tokens
from tests.models.results import load_results, save_results
from tests.outside import SMOLLM2
from tests.tiny_models import CORE_SHAPES, ENCODERS
from tests.tiny_vocab import N_VOCAB

REPOS = {
    "smollm2": SMOLLM2,
    "real-gpt2": "openai-community/gpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
WITH_GELU = (
    "bert",
    "gemma-embedding",
    "nomic-bert-moe",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma4",
    "gpt2",
    "phi2",
    "starcoder2",
)
TINY_CASES = [
    f"{name}:{type_name}"
    for name in TINY_SHAPES
    for type_name in (("F16", "Q4_0") if name in CORE_SHAPES else ("Q8_0", "Q4_K_M"))
]
REAL_CASES = [
    *(f"smollm2:{type_name}" for type_name in ("F16", "Q8_0", "Q4_0", "Q4_K_M")),
    *("real-gpt2:Q4_K_M", "minilm:F16", "minilm:Q8_0"),
]


class Result(NamedTuple):
    checksum: int  # of the weights
    drawn: np.ndarray  # a token per position
    log_probs: np.ndarray  # the exact ones of those tokens
    default_kl: np.ndarray  # the median and the mean, for llama.cpp's default path


def model_and_tokens(case, folder):
    name, type_name = case.split(":")
    count = 512 if name in (*ENCODERS, "minilm") else 1024  # an encoder takes them in one batch
    if name in REPOS:
        path = real_model(name, type_name)
        return path, prose_tokens(path, count)
    path = folder / f"{name}-{type_name}.gguf"
    if "_K" in type_name:  # random K blocks make attention sharp enough to show llama.cpp's F32 RoPE angles
        write_tiny_model(folder / "source.gguf", name)
        quantize_model(folder / "source.gguf", path, type_name)
    else:
        write_tiny_model(path, name, type_name)
    return path, np.random.default_rng(0).integers(N_VOCAB, size=count)


def real_model(name, type_name):
    source = resolve_model(repo=f"{REPOS[name]}:F16")
    path = source if type_name == "F16" else cache_dir("tests") / f"{name}-{type_name}.gguf"
    if not path.exists():
        quantize_model(source, path, type_name)
    return path


def measure(path, tokens):
    """Run llama.cpp. Returns the exact logits, and what is stored of them."""
    exact = exact_logits(path, tokens)
    default = kl(exact, peer_logits(path, tokens))
    return exact, Result(_checksum(path), *draw(exact), np.array([np.median(default), default.mean()]))


def draw(logits):
    """A token from each position's distribution, and its log-probability."""
    rng = np.random.default_rng(0)
    drawn = np.array([rng.choice(len(row), p=np.exp(log_softmax(row))) for row in logits], np.uint16)
    return drawn, _log_probs(logits, drawn).astype(np.float32)


def stored(case):
    name, type_name = case.split(":")
    results = load_results("llama_cpp", name)
    return Result(*(results[f"{type_name}:{field}"] for field in Result._fields))


def estimated_kl(drawn, log_probs, logits):
    return np.mean((_log_probs(logits, drawn) - log_probs) ** 2) / 2


def exact_limit(path):
    """llama.cpp takes GELU from a table of F16 values."""
    return 1e-5 if open_model(path).get("general.architecture", str) in WITH_GELU else 1e-9


def check_stored(case, folder):
    (path, tokens), result = model_and_tokens(case, folder), stored(case)
    assert _checksum(path) == result.checksum, "the weights have changed: regenerate the stored results"
    reference = our_logits(path, tokens, "reference", threads=1, cache_type="f32")
    _check_reference(path, estimated_kl(result.drawn, result.log_probs, reference))
    _check_fast(path, tokens, reference, result)


def check_live(path, tokens):
    exact, result = measure(path, tokens)
    reference = our_logits(path, tokens, "reference", threads=1, cache_type="f32")
    _check_reference(path, kl(exact, reference).mean())
    _check_fast(path, tokens, exact, result)


def _check_reference(path, mean_kl):
    print(f"{path.name}: reference {mean_kl:.1e}")
    assert mean_kl < exact_limit(path)


def _check_fast(path, tokens, exact, result):
    ours, (median, mean) = kl(exact, our_logits(path, tokens, "cpu", threads=1)), result.default_kl
    print(f"{path.name}: cpu {np.median(ours):.1e} / {ours.mean():.1e}, llama.cpp {median:.1e} / {mean:.1e}")
    assert np.median(ours) <= max(1.25 * median, 1e-5)
    if not any("_exps" in name for name in open_model(path).tensors):  # one flipped expert decides a mean
        assert ours.mean() <= max(1.5 * mean, 1e-5)


def _log_probs(logits, tokens):
    return np.array([log_softmax(row)[token] for row, token in zip(logits, tokens, strict=True)])


def _checksum(path):
    checksum = 0
    for _, tensor in sorted(open_model(path).tensors.items()):
        checksum = zlib.crc32(tensor.data, checksum)
    return checksum


def regenerate(pattern=""):
    """For the models whose names match."""
    models = defaultdict(dict)
    for case in TINY_CASES + REAL_CASES:
        name, type_name = case.split(":")
        if re.search(pattern, name):
            with tempfile.TemporaryDirectory() as folder:
                result = measure(*model_and_tokens(case, Path(folder)))[1]
            models[name] |= {f"{type_name}:{field}": value for field, value in result._asdict().items()}
    for name, arrays in models.items():
        save_results("llama_cpp", name, arrays)


if __name__ == "__main__":
    regenerate(*sys.argv[1:])
