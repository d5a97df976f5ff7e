"""Multi-head latent attention (MLA): what is cached, and the spellings of published files."""

import numpy as np
import pytest

from refllm.backends import CacheSpec, open_backend
from refllm.backends.reference import ReferenceBackend
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk, Runner
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile, open_model, write_gguf
from refllm.models import architecture_of, load_model
from refllm.quant import dequantize, quantize
from refllm.tools.synthetic import SHAPES, TINY_SHAPES
from tests.logits import kl, our_logits
from tests.tiny_models import tiny_model

TOKENS = np.random.default_rng(0).integers(250, size=70).tolist()


def config_of(metadata):
    file = ModelFile(("header.gguf",), "GGUF v3")
    for key, value in metadata.items():
        file.set(key, value)
    return architecture_of(file), architecture_of(file).read_config(file)


def as_old_file(path, cfg):
    """The same weights as llama.cpp's converter wrote them before it split `attn_kv_b`."""
    file = open_model(path)
    tensors = {
        name: x for name, x in file.tensors.items() if "attn_k_b" not in name and "attn_v_b" not in name
    }
    for index in range(cfg.n_layers):
        k, v = (dequantize(file.tensors[f"blk.{index}.attn_{x}_b.weight"]) for x in "kv")
        fused = np.concatenate([k.swapaxes(1, 2), v], axis=1).reshape(-1, cfg.latent_dim)
        name = f"blk.{index}.attn_kv_b.weight"
        tensors[name] = quantize(fused, "F32", name=name)
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith("_mla")}
    sizes = {
        "head_count_kv": cfg.n_heads,
        "key_length": cfg.nope_dim + cfg.rope_dim,
        "value_length": cfg.output_dim,
    }
    metadata |= {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    write_gguf(old := path.with_name("old.gguf"), metadata, tensors)
    return old


def test_absorbing_the_matrices_gives_what_expanding_the_latent_does(tmp_path):
    path = tiny_model(tmp_path / "new.gguf", like="deepseek2")
    old = as_old_file(path, config_of(open_model(path).metadata)[1])
    absorbed, expanded = (
        our_logits(each, TOKENS, "reference", threads=1, cache_type="f32") for each in (path, old)
    )
    assert absorbed.std() > 1 and kl(expanded, absorbed).mean() < 1e-9


def test_the_cache_holds_the_latent_once():
    architecture, config = config_of(SHAPES["glm-4.7-flash"].metadata())
    assert architecture.cache_specs(config)[0].bytes_per_slot == 2 * (512 + 64)
    assert architecture.cache_specs(config, "q8_0", "f32")[0].bytes_per_slot == 34 * (512 + 64) // 32


@pytest.mark.parametrize("like", ["deepseek2", "deepseek2-old"])
def test_a_context_shift_turns_only_the_rotated_part_of_a_key(like, tmp_path):
    """With one layer, a key depends only on its token and its position."""
    path = tiny_model(tmp_path / "m.gguf", like=like, n_layers=1)
    runner = Runner(
        load_model(open_model(path), open_backend("reference", 1)), 128, type_k="f32", type_v="f32"
    )
    runner.step([Chunk(sequence := CachedSequence(), TOKENS)])
    runner.move_back(sequence, 30, 70, 20)
    kept = TOKENS[:10] + TOKENS[30:]
    sequence.tokens[:] = kept
    expected = our_logits(path, [*kept, 5], "reference", threads=1, cache_type="f32")[-1:]
    np.testing.assert_allclose(runner.step([Chunk(sequence, [5])]), expected, atol=1e-3)


def test_the_first_glm_files_have_a_sigmoid_router_without_saying_so():
    metadata = SHAPES["glm-4.7-flash"].metadata()
    del metadata["deepseek2.expert_gating_func"]
    assert config_of(metadata)[1].router.sigmoid
    assert not config_of(metadata | {"deepseek2.vocab_size": 102400})[1].router.sigmoid


@pytest.mark.parametrize(
    ("key", "value"), [("head_count_kv", 2), ("kv_lora_rank", 64), ("key_length_mla", 32)]
)
def test_sizes_that_contradict_each_other_are_refused(key, value):
    with pytest.raises(ModelFileError, match=r"MLA needs|must be wider"):
        config_of(TINY_SHAPES["deepseek2"].metadata() | {f"deepseek2.attention.{key}": value})


@pytest.mark.parametrize("variant", [{"latent": True}, {"chunked": True}, {"score_cap": 50.0}], ids=str)
def test_a_backend_with_attention_of_its_own_must_say_that_it_has_the_variants(variant):
    class Older(ReferenceBackend):
        def attend(self, q, cache, batch, scale, sinks=None):
            raise AssertionError

    CacheSpec(1, 64, window=8).create(Older(1), 64)
    with pytest.raises(UnsupportedError, match="latent, chunked or capped"):
        CacheSpec(1, 64, window=8, **variant).create(Older(1), 64)
