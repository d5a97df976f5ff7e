"""A key under the architecture's name is read, known to have no effect, or named in a warning."""

import numpy as np
import pytest

from refllm import Llama
from refllm.backends import open_backend
from refllm.convert import convert_model
from refllm.files import open_model
from refllm.models import load_model, tensors_of
from refllm.models.dspark import DSparkModel
from refllm.quant import quantize
from refllm.tools.synthetic import TINY_SHAPES
from tests.engine.drafter_files import repack_as_bonsai, tiny_drafter
from tests.models.agreement import REPOS, real_model
from tests.models.hf_models import MODELS, stored_layout, write_checkpoint
from tests.tiny_models import tiny_model


def warnings_for(file, caplog):
    caplog.clear()
    tensors_of(file)
    return caplog.messages


@pytest.mark.parametrize("like", TINY_SHAPES)
def test_every_key_of_a_tiny_model_is_read(like, tmp_path, caplog):
    assert not warnings_for(open_model(tiny_model(tmp_path / "m.gguf", "Q4_0", like=like)), caplog)


@pytest.mark.parametrize("name", MODELS)
def test_every_key_of_a_converted_model_is_read(name, tmp_path, caplog):
    path = convert_model(write_checkpoint(tmp_path, stored_layout(name)), tmp_path / "m.gguf", "F32")
    assert not warnings_for(open_model(path), caplog)


@pytest.mark.real
@pytest.mark.parametrize("name", REPOS)
def test_every_key_of_a_real_model_is_read(name, caplog):
    assert not warnings_for(open_model(real_model(name, "F16")), caplog)


@pytest.mark.parametrize(
    ("like", "settings"),
    [
        ("llama", {"attention.scale": 0.01, "residual_scale": 0.2}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("qwen3moe", {"expert_gating_func": 2, "expert_weights_scale": 2.5}),
        ("qwen2", {"attention.sliding_window": 8}),  # which only phi3 is known to ignore
        ("qwen3", {"attention.recurrent_layers": np.ones(2, bool)}),
    ],
)
def test_unread_keys_are_named_in_one_warning(like, settings, tmp_path, caplog):
    path = tiny_model(tmp_path / "m.gguf", "Q4_0", like=like, settings=TINY_SHAPES[like].settings | settings)
    Llama(str(path), n_ctx=64, backend="reference", verbose=False).close()
    keys = ", ".join(f"{like}.{key}" for key in settings)
    assert [m for m in caplog.messages if "ignores" in m] == [f"{path} has keys that refllm ignores: {keys}"]


@pytest.mark.parametrize(
    ("like", "settings"),
    [
        ("llama", {"expert_count": 0, "expert_used_count": 0, "rope.scaling.finetuned": True}),
        ("granitehybrid", {"expert_count": 0, "expert_used_count": 0, "rope.dimension_count": 32}),
        ("phi3", {"attention.sliding_window": 2047}),
        ("gpt-oss", {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_truncate": False}),
    ],
)
def test_keys_that_llama_cpp_also_ignores_are_not(like, settings, tmp_path, caplog):
    path = tiny_model(tmp_path / "m.gguf", "Q4_0", like=like, settings=TINY_SHAPES[like].settings | settings)
    assert not warnings_for(open_model(path), caplog)


@pytest.mark.parametrize("bonsai", [False, True])
def test_a_drafters_unread_keys_are_named_too(bonsai, tmp_path, caplog):
    target = load_model(open_model(tiny_model(tmp_path / "m.gguf", "Q4_0")), open_backend("reference", 1))
    path = tiny_drafter(tmp_path / "d.gguf", "Q4_0", settings={"logit_scale": 2.0})
    if bonsai:
        repack_as_bonsai(open_model(path), path := tmp_path / "bonsai.gguf")
    DSparkModel(open_model(path), [target])
    assert caplog.messages == [f"{path} has keys that refllm ignores: dflash.logit_scale"]


def test_what_llama_cpps_converter_adds_or_leaves_out_is_accepted(tmp_path, caplog):
    dense = open_model(tiny_model(tmp_path / "a.gguf", like="granite"), {"granite.ssm.state_size": 128})
    hybrid = open_model(tiny_model(tmp_path / "b.gguf", like="granitehybrid"))
    del hybrid.metadata["granitehybrid.logit_scale"]
    latent = open_model(tiny_model(tmp_path / "c.gguf", like="deepseek2"))
    latent.tensors["blk.0.attn_k.k_scale"] = quantize([0.5], "F32")
    assert [warnings_for(file, caplog) for file in (dense, hybrid, latent)] == [[], [], []]
