"""Each architecture, from a transformers checkpoint through our converter, gives transformers' logits."""

import json

import numpy as np
import pytest

from refllm.convert import convert_model
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.files.safetensors import read_safetensors
from refllm.quant import dequantize
from tests.convert.checkpoints import safetensors, write_files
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
    if name != "llama4-short-chunks":  # llama.cpp's are always 8,192 long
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
    [
        ("gpt-oss", "ffn_gate_inp.weight"),
        ("gpt-oss", "ffn_up_exps.bias"),
        ("qwen35", "ssm_conv1d.weight"),
        ("mamba2", "ssm_norm.weight"),
        ("qwen3next", "ffn_gate_inp.weight"),
        ("qwen3next", "ssm_conv1d.weight"),
    ],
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
        ("command-r", "use_qk_norm", True),
        ("deepseek-v2", "topk_method", "group_limited_greedy"),
        ("deepseek-v3", "rope_interleave", False),
        ("glm4-moe-lite", "mlp_layer_types", ["sparse", "dense"]),
        ("llama4-short-chunks", "use_qk_norm", False),
        ("exaone4", "sliding_window", 20),
        ("lfm2moe", "routed_scaling_factor", 2.0),
        ("minimax-m2", "scoring_func", "softmax"),
        ("lfm2", "conv_bias", True),
        ("mamba2", "time_step_limit", [0.001, 0.1]),
        ("mamba2", "use_conv_bias", False),
        ("granitehybrid", "mamba_proj_bias", True),
        ("nemotron_h", "layers_block_type", ["mamba", "sliding_attention"]),
        ("mellum", "mlp_layer_types", ["dense", "sparse"]),
        ("mistral3", "sliding_window", 20),
        ("phi2", "qk_layernorm", True),
        ("qwen2moe", "norm_topk_prob", True),
        ("smollm3", "no_rope_layers", [1, 0, 1, 0, 1]),
    ],
)
def test_a_setting_that_gguf_cannot_hold_is_refused_by_name(name, key, value, tmp_path):
    layout = stored_layout(name)
    layout["config"][key] = value
    with pytest.raises(UnsupportedError, match=next(iter(value)) if isinstance(value, dict) else key):
        converted(write_checkpoint(tmp_path, layout))
    assert not (tmp_path / "model.gguf").exists()


@pytest.mark.parametrize(
    ("name", "section", "removed", "added"),
    [
        ("gemma4", None, ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        (
            "granitehybrid",
            None,
            [],
            {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
        ),
        (
            "nemotron_h",
            None,
            ["layers_block_type", "head_dim", "n_groups"],
            {"hybrid_override_pattern": "M-M*-", "attention_head_dim": 32, "mamba_n_groups": 2},
        ),
        ("lfm2", None, ["layer_types", "intermediate_size"], {"block_ff_dim": 160}),
        (
            "qwen2vl",
            "text_config",
            ["rope_parameters"],
            {"rope_theta": 5000.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        ),
        (
            "olmo3",
            None,
            ["rope_parameters"],
            {
                "rope_theta": 5000,
                "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
            },
        ),
    ],
)
def test_older_spellings_of_a_config_mean_the_same(name, section, removed, added, tmp_path):
    layout = stored_layout(name)
    config = layout["config"][section] if section else layout["config"]
    for key in removed:
        del config[key]
    config |= added
    path = converted(write_checkpoint(tmp_path, layout))
    assert estimated_kl(*hf_models.stored_sample(name), reference_logits(path)) < 1e-9


@pytest.mark.parametrize(("name", "fused"), [("qwen35moe", True), ("qwen3vlmoe", False)])
def test_experts_in_the_published_layouts_convert_to_the_same_tensors(name, fused, tmp_path):
    """Qwen3.5's are stacked with gate and up fused. Qwen3-VL's are that already, and also transposed."""
    expected = open_model(converted(write_checkpoint(tmp_path, stored_layout(name)))).tensors
    stored = {
        key: dequantize(t.packed()) for key, t in read_safetensors(tmp_path / "model.safetensors").items()
    }
    tensors = {key: values for key, values in stored.items() if ".experts." not in key}
    for block in {key.partition(".experts.")[0] + ".experts" for key in stored.keys() - tensors.keys()}:
        if fused:
            gate, up, down = (
                np.stack([stored[f"{block}.{expert}.{part}_proj.weight"] for expert in range(5)])
                for part in ("gate", "up", "down")
            )
            tensors |= {
                f"{block}.gate_up_proj": np.concatenate([gate, up], axis=1),
                f"{block}.down_proj": down,
            }
        else:
            keys = f"{block}.gate_up_proj", f"{block}.down_proj"
            tensors |= {key: np.ascontiguousarray(stored[key].swapaxes(1, 2)) for key in keys}
    other = write_checkpoint(tmp_path / "other", stored_layout(name))
    found = open_model(converted(write_files(other, {"model.safetensors": safetensors(tensors)}))).tensors
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        assert np.array_equal(tensor.data, expected[key].data), key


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
