"""Qwen2 and Qwen3: llama's blocks with other settings. Counterparts: `src/models/qwen{2,3,3moe}.cpp`.

All pair RoPE's dimensions as GPT-NeoX does. Qwen2 has biases on Q, K and V, which `linear` finds by itself.
Qwen3, and so the small Bonsai models, have no biases but QK norm: an RMSNorm on each query and key head.
"""

from dataclasses import replace

from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.experts import MixtralModel
from refllm.models.llama import LlamaModel


class Qwen2Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Config.read(file, neox=True)


class Qwen3Model(LlamaModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return replace(Config.read(file, neox=True), qk_norm=True)


class Qwen3MoeModel(MixtralModel):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        return Qwen3Model.read_config(file).with_experts(file)
