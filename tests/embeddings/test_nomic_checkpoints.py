"""Nomic's own checkpoints. transformers has no class for those with experts."""

import numpy as np
import pytest

from refllm.backends.activations import ACTIVATIONS
from refllm.convert import convert_model
from refllm.files.safetensors import read_safetensors
from refllm.quant import dequantize
from tests.convert.checkpoints import safetensors, write_files
from tests.logits import kl, our_logits, peer_logits
from tests.models.agreement import estimated_kl
from tests.models.hf_models import TOKENS, stored_layout, stored_sample, write_checkpoint

E, F, D = 4, 160, 96
CONFIG = {
    "architectures": ["NomicBertModel"],
    "model_type": "nomic_bert",
    "auto_map": {},
    "activation_function": "swiglu",
    "n_embd": D,
    "n_head": 6,
    "n_inner": F,
    "n_layer": 2,
    "n_positions": 8192,
    "layer_norm_epsilon": 1e-3,
    "rotary_emb_base": 300,
    "rotary_emb_fraction": 1.0,
    "vocab_size": 392,
}
WITH_EXPERTS = {"activation_function": "gelu", "moe_every_n_layers": 2, "num_experts": E, "moe_top_k": 2}


def states(folder):
    return our_logits(convert_model(folder, folder / "m.gguf", "F32"), TOKENS, "reference", cache_type="f32")


@pytest.fixture
def with_experts(tmp_path):
    shapes = stored_layout("nomic-bert")["shapes"]
    shapes = {name: shape for name, shape in shapes.items() if ".mlp." not in name}
    dense = {"fc1.weight": [F, D], "fc1.bias": [F], "fc2.weight": [D, F], "fc2.bias": [D]}
    sparse = {"router.layer.weight": [E, D], "experts.mlp.w1": [E * F, D], "experts.mlp.w2": [E * F, D]}
    for index, mlp in enumerate((dense, sparse)):
        shapes |= {f"encoder.layers.{index}.mlp.{name}": shape for name, shape in mlp.items()}
    return write_checkpoint(tmp_path, {"config": CONFIG | WITH_EXPERTS, "shapes": shapes})


def test_nomics_own_config_means_what_transformers_does(tmp_path):
    folder = write_checkpoint(tmp_path, stored_layout("nomic-bert") | {"config": CONFIG})
    assert estimated_kl(*stored_sample("nomic-bert"), states(folder)) < 1e-9


def test_experts_follow_their_formula(with_experts):
    """With the experts silenced and the last norm neutral, the output shows the experts' input."""

    def norm(x, eps=1e-3):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)

    last = "encoder.layers.1."
    stored = read_safetensors(with_experts / "model.safetensors")
    weights = {name: np.array(dequantize(tensor.packed())) for name, tensor in stored.items()}
    for name in ("norm1", "norm2"):
        weights |= {f"{last}{name}.weight": np.ones(D, "f"), f"{last}{name}.bias": np.zeros(D, "f")}
    router, up, down = (
        weights[f"{last}mlp.{n}"] for n in ("router.layer.weight", "experts.mlp.w1", "experts.mlp.w2")
    )
    silenced = weights | {f"{last}mlp.experts.mlp.w2": 0 * down}
    x = norm(states(write_files(with_experts / "silenced", files_of(with_experts, silenced))), eps=0)

    probabilities = np.exp(x @ router.T) / np.exp(x @ router.T).sum(-1, keepdims=True)
    chosen = probabilities * (probabilities >= np.sort(probabilities)[:, -2:-1])
    hidden = ACTIVATIONS["gelu_erf"](x @ up.T) * np.repeat(chosen, F, axis=1)
    found = states(write_files(with_experts / "whole", files_of(with_experts, weights)))
    np.testing.assert_allclose(found, norm(x + hidden @ down), atol=5e-3)


def files_of(folder, weights):
    return {path.name: path.read_bytes() for path in folder.glob("*.json")} | {
        "model.safetensors": safetensors(weights)
    }


@pytest.mark.peer
def test_llama_cpp_runs_the_converted_experts_as_we_do(with_experts):
    ours = states(with_experts)
    assert kl(peer_logits(with_experts / "m.gguf", TOKENS, "exact"), ours).mean() < 1e-5
