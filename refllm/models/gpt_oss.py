"""OpenAI's gpt-oss: MoE with a clamped SwiGLU, and attention sinks. Counterpart: `openai-moe.cpp`.

A sink is a learned score that lets a head attend to nothing. Every other layer has sliding-window attention,
and every projection has a bias.
"""

from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import MixtralModel, MixtralWeights
from refllm.models.rope import read_rope
from refllm.models.settings import Settings
from refllm.models.weights import Weights


class GptOssModel(MixtralModel):
    gating = "clamped"

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        config = Config.read(file, neox=True).with_experts(file)
        settings = Settings(file)
        rope = config.rope
        if base := settings.number("rope.freq_base_swa", 0.0):
            rope = read_rope(settings, config.head_dim, neox=True, base=base)
        return config.with_window(file, period=2, rope=rope)

    def load_layer(self, weights: Weights, index: int) -> MixtralWeights:
        layer = MixtralWeights(self.config.layers[index], weights, norm_name="post_attention_norm")
        layer.attn_sinks = weights.vector("attn_sinks", self.config.layers[index].n_heads)
        return layer
