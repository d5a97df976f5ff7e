"""Which files load, which are refused, and how an architecture is added."""

from dataclasses import replace

import numpy as np
import pytest

from refllm.backends import Batch, Span, open_backend
from refllm.errors import ContextOverflowError, InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.models import ARCHITECTURES, load_model, loading, register_architecture, tensors_of
from refllm.models.llama import LlamaModel
from refllm.quant import PackedTensor
from refllm.tools.synthetic import TINY_SHAPES
from tests.logits import Stepper
from tests.tiny_models import tiny_model

REFERENCE, TOKENS = open_backend("reference", 1), np.arange(20)


@pytest.fixture
def tiny(tmp_path_factory):
    return lambda like, **changes: open_model(
        tiny_model(tmp_path_factory.mktemp("tiny") / f"{like}.gguf", "Q8_0", like=like, **changes)
    )


def logits_of(file, **options):
    return Stepper(load_model(file, REFERENCE, **options), 64).feed(TOKENS)


def test_every_architecture_has_a_tiny_shape():
    assert {shape.architecture for shape in TINY_SHAPES.values()} == ARCHITECTURES.keys()


def test_fused_tensors_give_the_logits_of_split_ones(tiny):
    file = tiny("qwen35")
    expected = logits_of(file)
    for fused, parts in (("attn_qkv_gate", "attn_qkv attn_gate"), ("ssm_beta_alpha", "ssm_beta ssm_alpha")):
        first, second = (file.tensors.pop(f"blk.0.{part}.weight") for part in parts.split())
        shape, data = (first.shape[0] + second.shape[0], first.shape[1]), np.append(first.data, second.data)
        file.tensors[f"blk.0.{fused}.weight"] = PackedTensor(first.format, shape, data)
    assert np.array_equal(logits_of(file), expected)


def test_gemma4_files_may_keep_the_unused_keys_and_values_of_layers_that_share_a_cache(tiny):
    file = tiny("gemma4-ple")
    expected = logits_of(file)
    file.tensors["blk.3.attn_k.weight"] = file.tensors["blk.1.attn_k.weight"]
    file.tensors["blk.3.attn_k_norm.weight"] = file.tensors["blk.1.attn_k_norm.weight"]
    assert np.array_equal(logits_of(file), expected)


def test_qwen35moe_files_may_lack_a_dense_width_and_store_the_shared_gate_as_a_matrix(tiny):
    file = tiny("qwen35moe")
    expected = logits_of(file)
    del file.metadata["qwen35moe.feed_forward_length"]
    gate = file.tensors[name := "blk.0.ffn_gate_inp_shexp.weight"]
    file.tensors[name] = PackedTensor(gate.format, (1, *gate.shape), gate.data)
    assert np.array_equal(logits_of(file), expected)


def test_blocks_that_only_predict_later_tokens_are_left_out(tiny):
    file = tiny("qwen35")
    expected = logits_of(file)
    file.tensors["blk.4.nextn.enorm.weight"] = file.tensors["output_norm.weight"]
    with pytest.raises(UnsupportedError, match=r"would ignore: blk\.4\.nextn"):
        logits_of(file)
    file.override({"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1})
    assert np.array_equal(logits_of(file), expected)


def test_phi3_chooses_its_rope_by_the_context(tiny):
    file = tiny("phi3")
    short, edge, long, default = (logits_of(file, n_ctx=n_ctx) for n_ctx in (64, 2048, 2049, None))
    assert np.array_equal(short, edge) and np.array_equal(long, default) and np.abs(short - long).max() > 0.1


def test_a_range_of_layers_has_only_its_own_tensors(tiny):
    def stems(layers):
        return {".".join(name.split(".")[:2]).removesuffix(".weight") for name in tensors_of(file, layers)}

    file = tiny("qwen35", optional=())
    assert stems(range(1)) == {"token_embd", "blk.0"}
    assert stems(range(1, 3)) == {"blk.1", "blk.2"}
    assert stems(range(3, 4)) == {"blk.3", "output_norm", "token_embd"}  # the head is tied
    with pytest.raises(InvalidInputError, match="not a run of the layers"):
        load_model(file, REFERENCE, range(3, 5))
    with pytest.raises(InvalidInputError, match="takes embeddings"):
        logits_of(file, layers=range(1, 3))


@pytest.mark.parametrize(
    ("like", "key", "value", "error", "message"),
    [
        ("gemma3", "prism.hadamard.block_size", 1024, UnsupportedError, r"prism\.hadamard\.block_size"),
        ("llama", "general.architecture", "foo", UnsupportedError, "'foo'; refllm runs .*llama, "),
        ("llama", "llama.attention.causal", False, UnsupportedError, "causal = false"),
        ("bert", "bert.pooling_type", 5, UnsupportedError, "pooling_type 5"),
        ("mixtral", "llama.expert_used_count", 7, ModelFileError, "expert_used_count is 7"),
        ("qwen3moe", "qwen3moe.expert_count", 5, ModelFileError, r"ffn_gate_inp.* shape \(6, 256\)"),
        ("qwen35", "qwen35.ssm.group_count", 3, ModelFileError, "3 key heads"),
        ("qwen35", "qwen35.rope.dimension_sections", np.zeros(4, np.int32), ModelFileError, "sections"),
        ("qwen35", "qwen35.rope.section_order", "yxtz", UnsupportedError, "section_order"),
        ("gemma3", "gemma3.attention.sliding_window_pattern", np.ones(2, bool), ModelFileError, "2 entries"),
        ("glm4moe", "glm4moe.expert_gating_func", 4, UnsupportedError, "expert_gating_func = 4"),
        ("glm4moe", "glm4moe.expert_group_count", 2, ModelFileError, "2 equal groups of 9"),
        ("glm4moe", "glm4moe.expert_used_count", 7, ModelFileError, "7 experts cannot be chosen from 6"),
        ("gemma4-ple", "gemma4.attention.shared_kv_layers", 1, ModelFileError, "4 cannot share .* layer 3"),
        ("mellum", "mellum.expert_gating_func", 2, UnsupportedError, "expert_gating_func = 2"),
        ("mellum", "mellum.expert_weights_norm", False, UnsupportedError, "expert_weights_norm = False"),
        ("llama", "llama.attention.head_count_kv", 0, ModelFileError, "head_count_kv is 0"),
        ("qwen3next", "qwen3next.ssm.group_count", 4, ModelFileError, "ssm_conv1d.weight has 384 rows"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused_by_name(tiny, like, key, value, error, message):
    file = tiny(like)
    file.set(key, value)
    with pytest.raises(error, match=message):
        load_model(file, REFERENCE)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_models_with_learned_positions_refuse_what_they_cannot_do(tiny, backend):
    with open_backend(backend, 1) as opened:
        with pytest.raises(ContextOverflowError, match=r"20 tokens .* 16 positions"):
            Stepper(load_model(tiny("gpt2", n_ctx=16), opened), 64).feed(TOKENS)
        bert = load_model(tiny("bert"), opened)
        with pytest.raises(InvalidInputError, match="each text whole"):
            Stepper(bert, 64).program(Batch([Span(0, 2, [0])], [1, 2]))
        with pytest.raises(UnsupportedError, match="cannot generate"):
            Stepper(bert, 64, hidden=False).feed(TOKENS)


class DoubledModel(LlamaModel):
    def head(self, ops, x, batch):
        return ops.scale(super().head(ops, x, batch), 2.0)


@pytest.mark.parametrize("name", ["doubled", "smollm3"])
@pytest.mark.parametrize("installed", [False, True])
def test_outside_code_can_add_or_replace_an_architecture(tiny, installed, name, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "ARCHITECTURES", dict(ARCHITECTURES))
    if installed:
        (package := tmp_path / "doubled-1.dist-info").mkdir()
        (package / "METADATA").write_text("Name: doubled\nVersion: 1\n")
        (package / "entry_points.txt").write_text(
            f"[refllm.architectures]\n{name} = {__name__}:DoubledModel\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
    else:
        register_architecture(name, DoubledModel)
    assert np.array_equal(logits_of(tiny("llama", architecture=name)), 2 * logits_of(tiny("llama")))
    with pytest.raises(InvalidInputError, match="subclass of Model"):
        register_architecture("other", replace)
