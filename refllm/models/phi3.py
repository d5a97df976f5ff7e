"""Phi-3 and Phi-4: llama with fused QKV and gate-up matrices. Counterpart: `src/models/phi3.cpp`."""

from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.llama import LayerWeights, LlamaModel
from refllm.models.weights import Weights


class Phi3Model(LlamaModel):
    ignored_keys = ("attention.sliding_window",)  # published files hold unreliable values there

    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, neox=True)

    def load_layer(self, weights: Weights, index: int) -> LayerWeights:
        cfg = self.config.layers[index]
        weights.unfuse("ffn_up", ffn_gate=cfg.ffn_width, ffn_up=cfg.ffn_width)
        return LayerWeights(cfg, weights)
