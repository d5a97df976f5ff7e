"""Tiny models rewritten with the keys and tensors that Ollama's converter gives them."""

import numpy as np
import pytest

from refllm import Llama
from refllm.errors import UnsupportedError
from refllm.files import open_model, write_gguf
from refllm.quant import quantize
from tests.logits import our_logits
from tests.tiny_models import tiny_model


def rewritten(source, path, keys, tensors=None):
    """The tiny Gemma 3 with only these RoPE, epsilon and softcap keys."""
    kept = {
        k: v for k, v in source.metadata.items() if not any(w in k for w in (".rope.", "epsilon", "softcap"))
    }
    write_gguf(
        path, kept | {f"gemma3.{key}": value for key, value in keys.items()}, source.tensors | (tensors or {})
    )
    return path


def logits(path):
    return our_logits(path, list(range(3, 40)), "reference")


@pytest.fixture
def gemma(tmp_path):
    return open_model(tiny_model(tmp_path / "gemma.gguf", like="gemma3"))


EPSILON = {"attention.layer_norm_rms_epsilon": 1e-6}


def test_gemma3_1b(gemma, tmp_path, caplog):
    theirs = {"rope.global.freq_base": 5e5, "rope.local.freq_base": 2e3, "final_logit_softcapping": 30.0}
    ours = {"rope.freq_base": 5e5, "rope.freq_base_swa": 2e3}
    found = logits(rewritten(gemma, tmp_path / "sha256-1234", EPSILON | theirs))
    assert np.array_equal(found, logits(rewritten(gemma, tmp_path / "ours", EPSILON | ours)))
    assert not np.allclose(found, logits(rewritten(gemma, tmp_path / "default", EPSILON)), atol=1e-3)
    assert not caplog.text


def test_gemma3_with_its_image_encoder(gemma, tmp_path):
    ours = EPSILON | {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    expected = logits(rewritten(gemma, tmp_path / "ours", ours))
    n_tokens = len(gemma.metadata["tokenizer.ggml.tokens"])
    gemma.metadata["tokenizer.ggml.tokens"].append("<image_soft_token>")
    tensors = dict.fromkeys(
        ("v.post_layernorm.weight", "mm.mm_soft_emb_norm.weight"), quantize(np.ones(8), "F32")
    )
    blob = rewritten(gemma, tmp_path / "blob", {"vision.block_count": 1, "mm.tokens_per_image": 4}, tensors)
    assert np.array_equal(logits(blob), expected)
    assert len(open_model(blob).metadata["tokenizer.ggml.tokens"]) == n_tokens


@pytest.mark.parametrize(
    ("like", "keys"),
    [("gpt-oss", {"general.architecture": "gptoss"}), ("qwen35", {"qwen35.vision.block_count": 1})],
)
def test_other_layouts_are_refused_by_name(tmp_path, like, keys):
    with pytest.raises(UnsupportedError, match="in Ollama's own layout"):
        Llama(str(tiny_model(tmp_path / "blob", like=like)), kv_overrides=keys, verbose=False)
