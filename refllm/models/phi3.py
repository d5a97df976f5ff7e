"""Phi-3 and Phi-4: llama with its matrices stacked. Counterpart: `src/models/phi3.cpp`.

Like llama.cpp, this leaves `attention.sliding_window` unread: published files hold unreliable values there.
"""

from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.llama import LayerWeights, LlamaModel
from refllm.models.weights import Weights


class Phi3Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, neox=True)

    def load_layer(self, weights: Weights, index: int) -> LayerWeights:
        cfg = self.config.layers[index]
        weights.unfuse("ffn_up", ffn_gate=cfg.ffn_width, ffn_up=cfg.ffn_width)
        return LayerWeights(cfg, weights)
