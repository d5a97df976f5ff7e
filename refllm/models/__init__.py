"""Architectures: each reads its config and weights from a file, and defines a forward pass on the ops.

Read `llama` first: every other file says only how it differs.
"""

from refllm.models.config import Config
from refllm.models.loading import (
    ARCHITECTURES,
    architecture_of,
    load_model,
    register_architecture,
    tensors_of,
)
from refllm.models.model import Model
from refllm.models.weights import Weights, linear

__all__ = [
    "ARCHITECTURES",
    "Config",
    "Model",
    "Weights",
    "architecture_of",
    "linear",
    "load_model",
    "register_architecture",
    "tensors_of",
]
