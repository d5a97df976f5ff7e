"""Files as large as real models, with random weights, load and generate."""

import json
import math
import struct

import pytest

from refllm.files import open_model
from refllm.files.legacy import _GLOBAL_NAMES, _LAYER_NAMES
from refllm.tools.synthetic import SHAPES, write_random_model
from refllm.tools.tiny_vocabulary import vocabulary_for
from tests.outside import run_python

pytestmark = pytest.mark.peer

GENERATE = """
import json, sys
import numpy as np
from refllm import Llama, machine
from refllm.backends import CacheSpec
from refllm.engine.stage import LocalStage
path, n_prompt, n_filled, run = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), LocalStage.run

def run_or_fill(stage, work, x):
    span = work.batch.spans[0]
    if span.start + span.length > n_filled:
        return run(stage, work, x)
    for cache in stage.cache.values():
        if isinstance(cache.spec, CacheSpec):
            ones = np.ones((span.length, cache.spec.n_kv_heads, cache.spec.head_dim), np.float32)
            cache.write(work.batch.slots, ones, ones)
    return np.empty((0, stage.model.config.n_vocab), np.float32)

LocalStage.run = run_or_fill
with Llama(path, n_ctx=4096, verbose=False) as model:
    prompt = [3 + index % 256 for index in range(n_prompt)]
    reply = model(prompt, max_tokens=4, temperature=0, logprobs=1)
print(json.dumps([reply["choices"][0]["logprobs"]["token_logprobs"], machine.peak_memory()]))
"""


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for path in tmp_path.iterdir():  # pytest would keep these gigabytes
        path.unlink()


def random_model(folder, name, type_name):
    shape, path = SHAPES[name], folder / "model.gguf"
    write_random_model(path, shape, type_name, metadata=vocabulary_for(shape.architecture, shape.n_vocab))
    return path


def generate(path, n_prompt=8, n_filled=0):
    """Returns the peak memory, once four tokens have come from distributions that are far from flat.

    The first `n_filled` tokens' keys and values are written into the cache instead of being computed.
    """
    result = run_python("-c", GENERATE, path, n_prompt, n_filled, timeout=7200)
    assert result.returncode == 0, result.stderr
    log_probs, peak = json.loads(result.stdout)
    assert len(log_probs) == 4 and all(-8 < value <= 0 for value in log_probs)
    print(f"{path.stat().st_size / 1e9:.2f} GB file, {peak / 1e9:.2f} GB peak")
    return peak


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_afm_generates(folder, type_name):
    path = random_model(folder, "afm-4.5b", type_name)
    assert sum(math.prod(tensor.shape) for tensor in open_model(path).tensors.values()) == 4_619_189_760
    generate(path)


def test_llama_2_generates_from_a_ggjt_file(folder):
    shape, source = SHAPES["llama-2-7b"], open_model(random_model(folder, "llama-2-7b", "Q6_K"))
    names = {new: old for old, new in _GLOBAL_NAMES.items()}
    names |= {f"blk.{i}.{new}": f"layers.{i}.{old}" for old, new in _LAYER_NAMES.items() for i in range(32)}
    texts = [b"", b"", b"", *(bytes([byte]) for byte in range(256))]
    texts += [f" t{token}".encode() for token in range(len(texts), shape.n_vocab)]
    with (folder / "model.bin").open("wb") as file:
        file.write(b"tjgg" + struct.pack("<8I", 3, shape.n_vocab, shape.width, 256, 32, 32, 128, 18))
        file.writelines(struct.pack(f"<I{len(text)}sf", len(text), text, 0) for text in texts)
        for name, tensor in source.tensors.items():
            old, rank = f"{names[name.removesuffix('.weight')]}.weight".encode(), len(tensor.shape)
            file.write(
                struct.pack(f"<{3 + rank}I", rank, len(old), tensor.format.type_id, *tensor.shape[::-1]) + old
            )
            file.write(bytes(-file.tell() % 32))
            file.write(tensor.data)
            tensor.release(0, len(tensor.data))
    assert open_model(folder / "model.bin").container == "GGJT v3"
    generate(folder / "model.bin")


@pytest.mark.parametrize("n_filled", [3584, 0], ids=["last_batch", "every_batch"])
def test_bonsai_27b_in_one_bit_fills_a_4k_context_within_5_2_gb(folder, n_filled):
    path = random_model(folder, "bonsai-27b", "Q1_0")
    assert sum(len(tensor.data) for tensor in open_model(path).tensors.values()) == 3_792_459_776
    assert generate(path, 4090, n_filled) <= 5.2e9


@pytest.mark.parametrize(("type_name", "nbytes"), [("Q2_0", 7_574_337_536), ("Q2_0_G128", 7_154_128_896)])
def test_ternary_bonsai_27b_generates(folder, type_name, nbytes):
    path = random_model(folder, "bonsai-27b", type_name)
    assert sum(len(tensor.data) for tensor in open_model(path).tensors.values()) == nbytes
    generate(path)
