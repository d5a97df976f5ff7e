"""Each architecture, from a transformers checkpoint through our converter, gives transformers' logits."""

import json

import numpy as np
import pytest

from refllm.convert import convert_model
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.quant import dequantize
from tests.convert.checkpoints import write_files
from tests.logits import kl, our_logits, peer_logits
from tests.models import hf_models
from tests.models.agreement import estimated_kl, exact_limit
from tests.models.hf_models import MODELS, TOKENS, stored_layout, write_checkpoint


def converted(folder, outtype="F32"):
    return convert_model(folder, folder / "model.gguf", outtype)


def reference_logits(path):
    return our_logits(path, TOKENS, "reference", threads=1, cache_type="f32")


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_agrees_with_stored_results(name, tmp_path):
    path = converted(write_checkpoint(tmp_path, stored_layout(name)))
    assert estimated_kl(*hf_models.stored_sample(name), reference_logits(path)) < 1e-9


@pytest.mark.peer
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_agrees_with_transformers_here_and_in_llama_cpp(name, tmp_path):
    theirs = hf_models.transformers_logits(hf_models.transformers_model(name, tmp_path)[0])
    assert theirs.std() > 0.9
    path = converted(tmp_path)
    assert kl(theirs, ours := reference_logits(path)).mean() < 1e-9
    assert np.abs(theirs - ours).max() < 1e-3
    assert kl(theirs, peer_logits(path, TOKENS, "exact")).mean() < exact_limit(path)


def test_the_older_spelling_of_gemmas_config_means_the_same(tmp_path):
    layout = stored_layout("gemma3")
    for key in ("rope_parameters", "layer_types", "tie_word_embeddings"):
        layout["config"].pop(key, None)
    layout["config"] |= {"rope_scaling": {"rope_type": "linear", "factor": 8}, "rope_local_base_freq": 2000}
    path = converted(write_checkpoint(tmp_path, layout))
    assert estimated_kl(*hf_models.stored_sample("gemma3"), reference_logits(path)) < 1e-9


@pytest.mark.parametrize(
    ("name", "kept"),
    [("gpt-oss", "ffn_gate_inp.weight"), ("gpt-oss", "ffn_up_exps.bias"), ("qwen35", "ssm_conv1d.weight")],
)
def test_routers_biases_and_kernels_stay_in_f32(name, kept, tmp_path):
    tensors = open_model(converted(write_checkpoint(tmp_path, stored_layout(name)), "Q8_0")).tensors
    assert (tensors[f"blk.0.{kept}"].format.name, tensors["token_embd.weight"].format.name) == ("F32", "Q8_0")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("arcee", "hidden_act", "silu"),
        ("qwen2", "use_sliding_window", True),
        ("qwen3moe", "norm_topk_prob", False),
        ("qwen3moe", "mlp_only_layers", [0]),
        ("qwen35", "rope_parameters", {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5}),
        ("qwen35", "layer_types", ["mamba"] * 5),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gpt-oss", "swiglu_limit", 5.0),
        ("gpt-oss", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("bert", "position_embedding_type", "relative_key"),
    ],
)
def test_a_setting_that_gguf_cannot_hold_is_refused_by_name(name, key, value, tmp_path):
    layout = stored_layout(name)
    layout["config"][key] = value
    with pytest.raises(UnsupportedError, match=next(iter(value)) if isinstance(value, dict) else key):
        converted(write_checkpoint(tmp_path, layout))
    assert not (tmp_path / "model.gguf").exists()


def test_a_missing_expert_is_named(tmp_path):
    layout = stored_layout("mixtral")
    del layout["shapes"]["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    with pytest.raises(ModelFileError, match=r"experts\.3\.w2"):
        converted(write_checkpoint(tmp_path, layout))


def test_pooling_comes_from_the_sentence_transformers_files(tmp_path):
    def with_file(name, content):
        return open_model(converted(write_files(tmp_path, {name: json.dumps(content).encode()}))).metadata

    write_checkpoint(tmp_path, stored_layout("bert"))
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    assert with_file("1_Pooling/config.json", flags)["bert.pooling_type"] == 2
    assert with_file("1_Pooling/config.json", {"pooling_mode": "mean"})["bert.pooling_type"] == 1
    with pytest.raises(UnsupportedError, match="max_tokens"):
        with_file("1_Pooling/config.json", {"pooling_mode_max_tokens": True})
    with pytest.raises(UnsupportedError, match="Dense"):
        with_file("modules.json", [{"type": "sentence_transformers.models.Dense"}])


@pytest.mark.peer
def test_mxfp4_experts_keep_the_values_that_transformers_decodes(tmp_path, caplog):
    import torch
    from safetensors.torch import load, save
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    layout, weights = stored_layout("gpt-oss"), tmp_path / "model.safetensors"
    write_checkpoint(tmp_path, layout)
    floats, packed = load(weights.read_bytes()), load(weights.read_bytes())
    torch.manual_seed(0)
    for name in [name for name in floats if name.endswith("_proj")]:
        count, n_in, n_out = packed.pop(name).shape
        blocks = torch.randint(256, (count, n_out, n_in // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 126, blocks.shape[:3], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    weights.write_bytes(save(floats))
    expected = open_model(convert_model(tmp_path, tmp_path / "floats.gguf", "F32")).tensors

    weights.write_bytes(save(packed))
    layout["config"]["rope_parameters"]["truncate"] = False  # as published
    layout["config"]["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(layout["config"]))
    found = open_model(converted(tmp_path)).tensors
    assert "truncate" in caplog.text
    assert found["blk.1.ffn_up_exps.weight"].format.name == "MXFP4"
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert np.array_equal(dequantize(tensor), dequantize(expected[name])), name
