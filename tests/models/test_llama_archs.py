"""Files written by llama.cpp's own `test-llama-archs`: an independent check of names, shapes and wiring."""

import re
import subprocess

import numpy as np
import pytest

from refllm.files import open_model, write_gguf
from refllm.models import ARCHITECTURES
from refllm.quant import dequantize, quantize
from tests.logits import kl, our_logits, peer_logits
from tests.models.agreement import exact_limit
from tests.outside import peer_path
from tests.tiny_models import ENCODERS

pytestmark = pytest.mark.peer

TOKENS = np.random.default_rng(0).integers(128, size=64)
UNSET = (0, 2**32 - 1)
# llama.cpp loads these biases and never adds them. We add any that a file has.
NOT_APPLIED = {"ernie4_5": "attn_output.bias", "qwen2vl": "output.bias"}


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    source, libraries = peer_path("source"), peer_path("build/bin")
    program = tmp_path_factory.mktemp("archs") / "test-llama-archs"
    includes = [f"-I{source / part}" for part in ("include", "ggml/include", "common", "src", "vendor")]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    linking += [f"-l{name}" for name in ("llama-common", "llama", "ggml", "ggml-base", "ggml-cpu")]
    code = source / "tests" / "test-llama-archs.cpp"
    subprocess.run(["c++", "-std=c++17", "-w", code, *includes, *linking, "-o", program], check=True)
    return program


def cleaned(path):
    """As written, a file has every key, and norms and scales near 0, so that its layers hardly matter."""
    file = open_model(path)
    metadata = {
        key: value
        for key, value in file.metadata.items()
        if type(value) not in (int, float) or value not in UNSET or key.endswith("epsilon")
    }
    architecture = metadata["general.architecture"]
    tensors = {}
    for name, tensor in file.tensors.items():
        if ".ssm_in." in name and name.replace("ssm_in", "attn_qkv") in file.tensors:  # which replaces it
            continue
        if name.endswith(NOT_APPLIED.get(architecture, ())):
            continue
        if not re.search(r"\.(input_|k_|v_)?scale$|^cls\.", name):
            mean = 1 if re.search(r"(norm|layer_output_scale|rope_\w+)\.weight$", name) else 0
            if "attn_q_norm" in name and architecture == "gemma4":
                mean = 0.2  # nothing else scales its scores, and a sharp softmax magnifies GELU's table
            tensors[name] = quantize(dequantize(tensor) + mean, "F32", name=name)
    if "rope_factors_long.weight" in tensors:  # the two engines' contexts differ, and choose between these
        tensors["rope_factors_long.weight"] = tensors["rope_factors_short.weight"]
    write_gguf(clean := path.with_suffix(".clean"), metadata, tensors, file.metadata_types)
    return clean


@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - set(ENCODERS)))  # it writes no encoders
def test_the_reference_agrees_on_llama_cpps_own_tiny_files(name, writer, tmp_path):
    subprocess.run([writer, "-s", "1", "-a", f"^{name}$", "-o", tmp_path], check=True, capture_output=True)
    paths = [cleaned(path) for path in tmp_path.glob("*.gguf")]
    assert paths
    for path in paths:
        ours = our_logits(path, TOKENS, "reference", threads=1, cache_type="f32")
        assert kl(peer_logits(path, TOKENS, "exact"), ours).mean() < exact_limit(path), path.name
