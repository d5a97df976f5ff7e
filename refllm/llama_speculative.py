"""The module in which llama-cpp-python's scripts look for these."""

from refllm.api.drafting import LlamaDraftModel, LlamaPromptLookupDecoding

__all__ = ["LlamaDraftModel", "LlamaPromptLookupDecoding"]
