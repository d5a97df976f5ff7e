"""Each architecture, from a transformers checkpoint through our converter, gives transformers' logits."""

import json

import numpy as np
import pytest

from refllm.convert import convert_model
from refllm.files import open_model
from refllm.quant import dequantize
from tests.logits import kl, our_logits, peer_logits
from tests.models.hf_models import MODELS, saved_model
from tests.tiny_vocab import N_VOCAB

pytestmark = pytest.mark.peer

TOKENS = np.random.default_rng(0).integers(N_VOCAB, size=150)  # longer than every window


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_agrees_with_transformers_and_runs_in_llama_cpp(name, tmp_path):
    import torch

    model, path = saved_model(name, tmp_path)
    theirs = model(torch.tensor(TOKENS[None]))[0][0].numpy()
    assert theirs.std() > 0.9
    ours = our_logits(path, TOKENS, "reference", n_batch=64 if name != "bert" else 150, cache_type="f32")
    assert kl(theirs, ours).mean() < 1e-9
    assert np.abs(theirs - ours).max() < 1e-3
    has_gelu = name.startswith(("gemma3", "gpt2", "bert"))
    assert kl(theirs, peer_logits(path, TOKENS, "exact")).mean() < (1e-5 if has_gelu else 1e-9)


def test_mxfp4_experts_keep_the_values_that_transformers_decodes(tmp_path, caplog):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    saved_model("gpt-oss", tmp_path)
    floats, packed = load_file(tmp_path / "model.safetensors"), {}
    for name, tensor in floats.items():
        if name.endswith("_proj"):
            count, n_in, n_out = tensor.shape
            blocks = torch.randint(256, (count, n_out, n_in // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 126, blocks.shape[:3], dtype=torch.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        else:
            packed[name] = tensor
    save_file(floats, tmp_path / "floats")
    save_file(packed, tmp_path / "packed")
    (tmp_path / "floats").replace(tmp_path / "model.safetensors")
    expected = open_model(convert_model(tmp_path, tmp_path / "floats.gguf", "F32")).tensors

    (tmp_path / "packed").replace(tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"]["truncate"] = False  # as published
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    found = open_model(convert_model(tmp_path, tmp_path / "packed.gguf", "F32")).tensors
    assert "truncate" in caplog.text
    assert found["blk.1.ffn_up_exps.weight"].format.name == "MXFP4"
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert np.array_equal(dequantize(tensor), dequantize(expected[name])), name
