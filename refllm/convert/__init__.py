"""Hugging Face checkpoints, LoRA adapters and legacy files to GGUF, and a model's name to a local file.

Read `llama` to see how an architecture is described, then `conversion`.
"""

from refllm.convert.adapters import convert_adapter, merge_adapters
from refllm.convert.conversion import convert_model
from refllm.convert.resolve import resolve_model, resolve_projector

__all__ = ["convert_adapter", "convert_model", "merge_adapters", "resolve_model", "resolve_projector"]
