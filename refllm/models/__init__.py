"""Architectures: each reads its config and weights from a file, and defines a forward pass on the ops.

Read `llama` first: every other file says only how it differs.
"""

from refllm.models.config import Config
from refllm.models.llama import AttentionWeights, LayerWeights, LlamaModel, attention, feed_forward
from refllm.models.loading import (
    ARCHITECTURES,
    architecture_of,
    load_model,
    register_architecture,
    tensors_of,
)
from refllm.models.model import Model
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear

__all__ = [
    "ARCHITECTURES",
    "AttentionWeights",
    "Config",
    "LayerWeights",
    "LlamaModel",
    "Model",
    "Settings",
    "Weights",
    "architecture_of",
    "attention",
    "feed_forward",
    "linear",
    "load_model",
    "register_architecture",
    "tensors_of",
]
