"""From bytes to metadata and packed tensors, and back: GGUF, legacy GGML files, safetensors and the hub."""

from refllm.files.atomic import atomic_write, check_output
from refllm.files.gguf_writer import LazyTensor, write_gguf
from refllm.files.model_file import REQUIRED, ModelFile, TensorEntry
from refllm.files.opening import open_model
from refllm.files.user_text import decode_text, read_text
from refllm.files.values import ValueType

__all__ = [
    "REQUIRED",
    "LazyTensor",
    "ModelFile",
    "TensorEntry",
    "ValueType",
    "atomic_write",
    "check_output",
    "decode_text",
    "open_model",
    "read_text",
    "write_gguf",
]
