"""Run GGUF language models in nothing but Python."""

import logging
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# In a checkout, quant/ and backends/ lie beside this folder; a wheel puts them inside it.
if not (Path(__file__).parent / "quant").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

logging.getLogger("refllm").addHandler(logging.NullHandler())

if TYPE_CHECKING:
    from refllm.api.drafting import LlamaDraftModel, LlamaPromptLookupDecoding
    from refllm.api.drop_in import install_as_llama_cpp
    from refllm.api.llama import Llama
    from refllm.api.llama_types import (
        GGML_TYPE_F16,
        GGML_TYPE_F32,
        GGML_TYPE_Q4_0,
        GGML_TYPE_Q8_0,
        LLAMA_POOLING_TYPE_CLS,
        LLAMA_POOLING_TYPE_LAST,
        LLAMA_POOLING_TYPE_MEAN,
        LLAMA_POOLING_TYPE_NONE,
        LLAMA_POOLING_TYPE_RANK,
        LLAMA_ROPE_SCALING_TYPE_LINEAR,
        LLAMA_ROPE_SCALING_TYPE_NONE,
        LLAMA_ROPE_SCALING_TYPE_YARN,
        LlamaCache,
        LlamaGrammar,
        LlamaRAMCache,
        LlamaState,
        LogitsProcessorList,
        StoppingCriteriaList,
    )
    from refllm.engine.hooks import Intermediate

__all__ = [
    "GGML_TYPE_F16",
    "GGML_TYPE_F32",
    "GGML_TYPE_Q4_0",
    "GGML_TYPE_Q8_0",
    "LLAMA_POOLING_TYPE_CLS",
    "LLAMA_POOLING_TYPE_LAST",
    "LLAMA_POOLING_TYPE_MEAN",
    "LLAMA_POOLING_TYPE_NONE",
    "LLAMA_POOLING_TYPE_RANK",
    "LLAMA_ROPE_SCALING_TYPE_LINEAR",
    "LLAMA_ROPE_SCALING_TYPE_NONE",
    "LLAMA_ROPE_SCALING_TYPE_YARN",
    "Intermediate",
    "Llama",
    "LlamaCache",
    "LlamaDraftModel",
    "LlamaGrammar",
    "LlamaPromptLookupDecoding",
    "LlamaRAMCache",
    "LlamaState",
    "LogitsProcessorList",
    "StoppingCriteriaList",
    "install_as_llama_cpp",
]

_HOMES = {
    "Intermediate": "engine.hooks",
    "Llama": "api.llama",
    "LlamaDraftModel": "api.drafting",
    "LlamaPromptLookupDecoding": "api.drafting",
    "install_as_llama_cpp": "api.drop_in",
}


def __getattr__(name: str) -> Any:
    """The public names are imported on first use, which keeps `import refllm` instant."""
    if name not in __all__:
        raise AttributeError(f"module 'refllm' has no attribute {name!r}")
    return getattr(import_module("refllm." + _HOMES.get(name, "api.llama_types")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
