"""Heads, FFN width, routing, window and RoPE belong to a layer."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from refllm.backends import open_backend
from refllm.errors import ModelFileError
from refllm.files import open_model
from refllm.models import Config, LlamaModel, architecture_of, load_model, loading
from refllm.models.rope import read_rope
from refllm.models.settings import Settings
from refllm.quant import dequantize, quantize
from refllm.tools.synthetic import TINY_SHAPES
from tests.logits import Stepper, kl, our_logits
from tests.tiny_models import tiny_model

TOKENS = np.arange(40)
SIZES = {
    "attention.head_count": ("n_heads", [4, 8]),
    "attention.head_count_kv": ("n_kv_heads", [4, 2]),
    "feed_forward_length": ("ffn_width", [512, 256]),
}
ROUTING = {
    "expert_used_count": ("n_experts_used", [1, 3]),
    "expert_feed_forward_length": ("ffn_width", [64, 256]),
}


def with_settings(path, like, settings):
    return tiny_model(path, like=like, settings=TINY_SHAPES[like].settings | settings)


@pytest.mark.parametrize(
    ("like", "keys"), [("llama", SIZES), ("gpt2", SIZES), ("phi3", SIZES), ("gpt-oss", SIZES | ROUTING)]
)
def test_a_file_with_arrays_runs_each_layer_as_a_uniform_file_of_its_sizes_does(like, keys, tmp_path):
    arrays = {key: np.array(values, np.int32) for key, (_, values) in keys.items()}
    mixed, backend = with_settings(tmp_path / "mixed.gguf", like, arrays), open_backend("reference", 1)
    x = TOKENS
    for index in range(2):  # a random tensor depends only on its name and shape
        scalars = {key: values[index] for key, (_, values) in keys.items()}
        uniform = open_model(with_settings(tmp_path / f"{index}.gguf", like, scalars))
        x = Stepper(load_model(uniform, backend, range(index, index + 1), 64), 64).feed(x)
    model = load_model(open_model(mixed), backend, n_ctx=64)
    assert np.array_equal(Stepper(model, 64).feed(TOKENS), x)
    assert kl(x, our_logits(mixed, TOKENS, "cpu", threads=1)).mean() < 1e-4
    for name, values in dict(keys.values()).items():
        assert [getattr(cfg, name) for cfg in model.config.layers] == values
        assert getattr(model.config, name) == max(values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.array([2], np.int32), "1 entries for 2 layers"),
        (np.array([2, -1], np.int32), "head_count_kv is -1"),
        (np.array([2, 3], np.int32), "8 query heads cannot share 3"),
        (np.array([2, 2], np.float32), "should be an integer"),
    ],
)
def test_a_bad_array_is_refused(values, message, tmp_path):
    file = open_model(tiny_model(tmp_path / "m.gguf"))
    file.set("llama.attention.head_count_kv", values)
    with pytest.raises(ModelFileError, match=message):
        Config.read(file)


def test_a_subclass_that_inherits_layer_gets_the_rope_of_its_sliding_layers(tmp_path, monkeypatch):
    class Sliding(LlamaModel):
        @classmethod
        def read_config(cls, file):
            cfg = Config.read(file)
            return cfg.with_window(file, 0, read_rope(Settings(file), cfg.head_dim, base=50.0))

    monkeypatch.setitem(loading.ARCHITECTURES, "sliding", Sliding)
    settings = {"attention.sliding_window": 64}
    sliding = tiny_model(tmp_path / "sliding.gguf", architecture="sliding", settings=settings)
    plain = tiny_model(tmp_path / "plain.gguf", rope_base=50.0)
    assert np.array_equal(*(our_logits(path, TOKENS, "reference", threads=1) for path in (sliding, plain)))


def test_layers_keep_the_class_and_follow_changes_to_the_model(tmp_path):
    @dataclass(frozen=True)
    class Own(Config):
        gain: float = 1.0

    file = open_model(tiny_model(tmp_path / "m.gguf"))
    config = replace(Own.read(file).with_layers(gain=[2.0, 3.0], window=[9, 9]), ffn_width=7)
    found = [(type(cfg), cfg.gain, cfg.ffn_width) for cfg in config.layers]
    assert found == [(Own, 2.0, 7), (Own, 3.0, 7)]
    assert [spec.window for spec in architecture_of(file).cache_specs(config)] == [9, 9]


def test_key_widths_may_differ_by_layer(tmp_path):
    def written(name, widths):
        keys = {"attention.key_length": widths, "attention.value_length": widths, "rope.dimension_count": 16}
        return with_settings(tmp_path / name, "llama", keys)

    mixed, backend, x = (
        written("mixed.gguf", np.array([32, 16], np.int32)),
        open_backend("reference", 1),
        TOKENS,
    )
    for index, width in enumerate([32, 16]):
        uniform = open_model(written(f"{index}.gguf", width))
        x = Stepper(load_model(uniform, backend, range(index, index + 1), 64), 64).feed(x)
    assert np.array_equal(Stepper(load_model(open_model(mixed), backend, n_ctx=64), 64).feed(TOKENS), x)
    assert kl(x, our_logits(mixed, TOKENS, "cpu", threads=1)).mean() < 1e-4


def test_narrow_values_act_as_wide_ones_that_are_padded_with_zeros(tmp_path):
    path = with_settings(tmp_path / "narrow.gguf", "llama", {"attention.value_length": 8})
    narrow, wide = (
        load_model(open_model(each), open_backend("reference", 1))
        for each in (path, with_settings(tmp_path / "wide.gguf", "llama", {}))
    )
    cfg = wide.config
    for index in range(cfg.n_layers):
        names = [f"blk.{index}.attn_{part}.weight" for part in ("v", "output")]
        v, out = (dequantize(narrow.weights.tensors[name]) for name in names)
        v = np.pad(v.reshape(cfg.n_kv_heads, 8, -1), [(0, 0), (0, cfg.head_dim - 8), (0, 0)])
        out = np.pad(out.reshape(cfg.width, -1, 8), [(0, 0), (0, 0), (0, cfg.head_dim - 8)])
        wide.replace_tensor(names[0], quantize(v.reshape(-1, cfg.width), "F32"))
        wide.replace_tensor(names[1], quantize(out.reshape(cfg.width, -1), "F32"))
    np.testing.assert_allclose(*(Stepper(model, 64).feed(TOKENS) for model in (narrow, wide)), atol=2e-3)
    assert kl(Stepper(narrow, 64).feed(TOKENS), our_logits(path, TOKENS, "cpu", threads=1)).mean() < 1e-4
