"""A layer may name no cache, several, or another layer's, and a state may have any shapes."""

from dataclasses import replace

import numpy as np
import pytest

from refllm.backends import CacheOf, CacheSpec, StateShapes, open_backend
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.engine.snapshot import load_snapshot, save_snapshot
from refllm.errors import UnsupportedError
from refllm.files import open_model
from refllm.models import LlamaModel, Weights, attention, feed_forward, linear
from tests.engine.mock import assert_all_freed, complete, text
from tests.tiny_models import tiny_model

TAPS = 3
PROMPT = text(140, n_vocab=250)


class Patchwork(LlamaModel):
    """Layer 0 attends and convolves, layer 1 only feeds forward, and layer 2 reads layer 0's KV cache."""

    @classmethod
    def cache_specs(cls, config, type_k="f16", type_v="f16"):
        kv = CacheSpec(config.n_kv_heads, config.head_dim, type_k, type_v)
        return [(kv, StateShapes(history=(TAPS - 1, config.width))), None, CacheOf(0)]

    def load_input(self, weights):
        super().load_input(weights)
        self.kernel = weights.backend.load_vector(np.full((TAPS, self.config.width), 0.4))

    def layer(self, ops, index, x, batch, cache):
        cfg, w = self.config, self.layers[index]
        normed = ops.rms_norm(x, w.attn_norm, cfg.norm_eps)
        if index == 0:
            x = x + attention(ops, cfg, w, normed, batch, cache[0])
            return x + ops.causal_conv(normed, self.kernel, cache[1], batch)
        if index == 1:
            assert cache is None
            return x + feed_forward(ops, w, normed)
        q = ops.rope(linear(ops, normed, w.attn_q).reshape(-1, cfg.n_heads, cfg.head_dim), batch, cfg.rope)
        heads = ops.attend(q, cache[0], batch, cfg.attention_scale)
        return x + linear(ops, heads.reshape(-1, cfg.n_heads * cfg.head_dim), w.attn_output)


@pytest.fixture
def patchwork(tmp_path):
    file = open_model(tiny_model(tmp_path / "model.gguf", n_layers=3))

    def load(backend, layers=None):
        return Patchwork(Patchwork.read_config(file), Weights(file.tensors, open_backend(backend, 1)), layers)

    return load


def test_prefix_reuse_and_saved_states_need_no_more_than_the_specs(patchwork):
    model = patchwork("cpu")
    saver, loader = (Scheduler(Runner(model, 192, n_batch, 2)) for n_batch in (192, 13))
    assert len(saver.runner.specs) == 2
    branch = [*PROMPT[:135], 1, 2, 3]
    expected = complete(saver, branch, 3).listener.logits
    saver.cache.clear()
    complete(saver, PROMPT, 3)
    resumed = complete(saver, branch, 3)
    assert (resumed.timings.n_cached, resumed.listener.logits) == (132, expected)
    load_snapshot(loader.cache, save_snapshot(saver.cache, branch, bytes(32)), bytes(32), "it")
    restored = complete(loader, branch, 3)
    assert (restored.timings.n_cached, restored.listener.logits) == (132, expected)
    assert_all_freed(loader.cache)


def test_cpu_agrees_with_the_reference(patchwork):
    fast, plain = (Runner(patchwork(name), 192, 50).logits(PROMPT) for name in ("cpu", "reference"))
    np.testing.assert_allclose(fast, plain, atol=0.02)


def test_last_layers_that_store_nothing_see_only_the_wanted_rows(patchwork):
    model = patchwork("reference")
    everything = Runner(model, 192, 50).logits(PROMPT)
    rows_seen = []
    layer = model.layer
    model.layer = lambda ops, index, x, *rest: (
        rows_seen.append((index, len(x))) or layer(ops, index, x, *rest)
    )
    np.testing.assert_allclose(Runner(model, 192, 100).logits(PROMPT, 3), everything[-3:], atol=0.02)
    assert rows_seen == [(0, 100), (1, 100), (0, 40), (1, 40), (2, 3)]


def test_a_layer_cannot_be_parted_from_the_cache_that_it_reads(patchwork):
    with pytest.raises(UnsupportedError, match="layer 2 reads the cache of layer 0"):
        Runner(patchwork("reference", range(1, 3)), 64)


def test_values_may_be_narrower_than_keys():
    spec = CacheSpec(2, 64, "f32", "f32")
    narrow = replace(spec, value_dim=32)
    assert (spec.bytes_per_slot, narrow.bytes_per_slot) == (1024, 768)
    cache = narrow.create(open_backend("reference"), 64)
    k, v = np.ones((1, 2, 64)), np.full((1, 2, 32), 2.0)
    cache.write(np.array([3]), k, v)
    cache.copy_slots(np.array([3]), np.array([9]))
    assert [part.tolist() for part in cache.read(np.array([9]))] == [k.tolist(), v.tolist()]
