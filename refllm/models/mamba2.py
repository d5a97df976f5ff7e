"""Mamba-2: a state space model (SSM), with no attention and no FFN. Counterpart: `src/models/mamba2.cpp`.

Each layer folds the text so far into a recurrent state of one matrix per head, so there is no KV cache, and a
token costs the same at any depth. In the file, `ssm_a` is already -exp(A_log).

Shapes: H heads of width Dh, G groups of heads that share B and C, N the state size.
"""

from dataclasses import replace
from typing import Any, TypeVar

from refllm.backends import Batch, Ops
from refllm.backends.ops import Tensor
from refllm.backends.state import LayerState, ScanStateSpec
from refllm.errors import ModelFileError
from refllm.files import ModelFile
from refllm.models.blocks import unit_weight
from refllm.models.config import Config
from refllm.models.llama import LlamaModel
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear

AnyConfig = TypeVar("AnyConfig", bound=Config)


class MambaWeights:
    def __init__(self, cfg: Config, weights: Weights) -> None:
        spec = cfg.state
        assert spec is not None
        H, G, channels = spec.n_heads, cfg.n_state_key_heads, spec.conv_channels
        inner = H * spec.head_dim
        self.ssm_in = weights.linear("ssm_in", inner + channels + H, cfg.width)  # gives z, xBC and dt
        self.ssm_conv1d = weights.array("ssm_conv1d.weight", (channels, spec.conv_taps), transpose=True)
        self.ssm_conv1d_bias = weights.vector("ssm_conv1d", channels, ".bias")
        self.ssm_dt_bias = weights.vector("ssm_dt", H, ".bias")
        self.ssm_a = weights.flattened("ssm_a", (H, 1))
        self.ssm_d = weights.flattened("ssm_d", (H, 1))
        self.ssm_norm = weights.flattened("ssm_norm.weight", (G, inner // G))
        self.ones = unit_weight(weights, inner // G)
        self.ssm_out = weights.linear("ssm_out", cfg.width, inner)


def mamba(ops: Ops, cfg: Config, w: MambaWeights, x: Tensor, batch: Batch, state: LayerState) -> Tensor:
    """The Mamba-2 mixer: a short convolution, the selective scan, and a gated norm. [T, D] -> [T, D]"""
    H, N, Dh = state.spec.memory_shape
    G, inner = cfg.n_state_key_heads, H * Dh
    channels = inner + 2 * G * N
    projected = linear(ops, x, w.ssm_in)
    z = ops.columns(projected, 0, inner)  # the gate
    xBC = ops.columns(projected, inner, inner + channels)
    dt = ops.affine(ops.columns(projected, inner + channels, inner + channels + H), None, w.ssm_dt_bias)

    xBC = ops.causal_conv(xBC, w.ssm_conv1d, state, batch)  # over the last few tokens
    xBC = ops.activate(ops.affine(xBC, None, w.ssm_conv1d_bias), "silu")
    x = ops.columns(xBC, 0, inner).reshape(-1, H, Dh)  # x, B and C play the parts of V, K and Q
    B = ops.columns(xBC, inner, inner + G * N).reshape(-1, G, N)
    C = ops.columns(xBC, inner + G * N, channels).reshape(-1, G, N)
    y = ops.selective_scan(x, B, C, dt, w.ssm_a, w.ssm_d, state, batch).reshape(-1, inner)

    groups = ops.swiglu(z, y).reshape(-1, G, inner // G)
    normed = ops.rms_norm(groups, w.ones, cfg.norm_eps).reshape(-1, inner)  # each group on its own
    return linear(ops, ops.affine(normed, w.ssm_norm), w.ssm_out)


def with_mamba(cfg: AnyConfig, file: ModelFile, layers: frozenset[int]) -> AnyConfig:
    settings = Settings(file)
    inner, G, N = (settings.count(f"ssm.{key}") for key in ("inner_size", "group_count", "state_size"))
    H = settings.count("ssm.time_step_rank")  # Mamba-1's key; here each head has one time step
    if inner % H or H % G:
        raise ModelFileError(f"an ssm.inner_size of {inner} cannot be cut into {H} heads in {G} groups")
    taps = settings.count("ssm.conv_kernel", at_least=2)
    state = ScanStateSpec(H, inner // H, inner + 2 * G * N, taps, state_size=N)
    return replace(cfg, state=state, recurrent_layers=layers, n_state_key_heads=G)


class Mamba2Weights(MambaWeights):
    def __init__(self, cfg: Config, weights: Weights) -> None:
        self.attn_norm = weights.vector("attn_norm", cfg.width)
        super().__init__(cfg, weights)


class Mamba2Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Config.read(file, hybrid=True)
        return with_mamba(cfg, file, frozenset(range(cfg.n_layers)))

    def layer(self, ops: Ops, index: int, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        cfg, w = self.config.layers[index], self.layers[index]
        return x + mamba(ops, cfg, w, ops.rms_norm(x, w.attn_norm, cfg.norm_eps), batch, cache)

    def load_layer(self, weights: Weights, index: int) -> Mamba2Weights:
        return Mamba2Weights(self.config.layers[index], weights)
