"""What Mamba-2 and its hybrids need beyond the tests that every architecture has."""

import numpy as np
import pytest

from refllm.backends import Backend, conformance
from refllm.errors import ModelFileError
from refllm.files import open_model
from refllm.models import tensors_of
from refllm.tools.diff import diff
from refllm.tools.inspect import inspect_model
from refllm.tools.synthetic import TINY_SHAPES
from tests.logits import kl, our_logits, peer_logits
from tests.tiny_models import tiny_model
from tests.tools.test_quantize_recipes import planned, written_by_peer


class TilesTheGroups(Backend):
    def selective_scan(self, x, B, C, *rest):
        group = np.arange(x.shape[1]) % B.shape[1]
        return super().selective_scan(x, B[:, group], C[:, group], *rest)


class ForgetsTheSkip(Backend):
    def selective_scan(self, x, B, C, dt, rates, skip, *rest):
        return super().selective_scan(x, B, C, dt, rates, 0 * skip, *rest)


@pytest.mark.parametrize(("engine", "cause"), [(TilesTheGroups, "group h % G"), (ForgetsTheSkip, "ssm_d")])
def test_a_wrong_scan_fails_conformance_and_diff_says_why(engine, cause, tmp_path):
    with pytest.raises(conformance.Nonconforming):
        conformance.cases(match="selective_scan/heads-of-32")[0].run(engine(1))
    report = diff(tiny_model(tmp_path / "m.gguf", like="mamba2", n_layers=1), engine(1), tokens=range(9, 21))
    assert report.first_fault.name == "blk.0.selective_scan"
    assert cause in report.verdict


def test_mamba_needs_no_more_memory_for_a_longer_context(tmp_path):
    path = tiny_model(tmp_path / "m.gguf", "Q4_0", like="mamba2")
    short, long = (inspect_model(path, n_ctx=n_ctx).memory for n_ctx in (256, 4096))
    assert short.cache_bytes == long.cache_bytes


@pytest.mark.parametrize("key", ["ssm.group_count", "ssm.time_step_rank"])
def test_heads_that_do_not_fit_are_refused(key, tmp_path):
    file = open_model(tiny_model(tmp_path / "m.gguf", "Q4_0", like="mamba2"), {f"mamba2.{key}": 3})
    with pytest.raises(ModelFileError, match="cannot be cut into"):
        tensors_of(file)


@pytest.mark.peer
@pytest.mark.parametrize("like", ["mamba2", "granitehybrid", "nemotron_h", "nemotron_h_moe"])
@pytest.mark.parametrize("recipe", ["Q8_0", "Q5_K_M", "Q4_K_M", "Q3_K_M", "IQ4_XS"])
def test_recipes_give_llama_quantizes_types(like, recipe, tmp_path):
    source = tiny_model(tmp_path / "m.gguf", like=like)
    assert list(planned(source, recipe).items()) == written_by_peer(source, recipe)


@pytest.mark.peer
@pytest.mark.parametrize(
    "settings",
    [
        {"moe_latent_size": 0, "expert_feed_forward_length": 0, "expert_weights_norm": False},
        {
            "attention.head_count_kv": np.int32([0, 2, 0, 0]),
            "feed_forward_length": np.int32([0, 0, 64, 96]),
            "expert_feed_forward_length": np.int32([0, 0, 64, 96]),
            "expert_used_count": np.int32([0, 0, 3, 1]),
        },
    ],
    ids=["defaults", "pruned"],
)
def test_rarer_experts_mean_what_they_mean_to_llama_cpp(settings, tmp_path):
    like, tokens = "nemotron_h_moe", np.arange(100)
    settings = TINY_SHAPES[like].settings | settings
    n_layers = len(settings["feed_forward_length"])
    path = tiny_model(tmp_path / "m.gguf", like=like, settings=settings, n_layers=n_layers)
    ours = our_logits(path, tokens, "reference", cache_type="f32")
    assert kl(peer_logits(path, tokens, "exact"), ours).mean() < 1e-9
