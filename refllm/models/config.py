"""A model's sizes and constants, read from its metadata. Counterpart: `llama_hparams`."""

import math
from dataclasses import dataclass
from typing import Self

from refllm.backends import Rope
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.rope import read_rope
from refllm.models.settings import Settings

MAX_LAYERS = 4096


@dataclass(frozen=True)
class Config:
    n_vocab: int  # V
    n_layers: int
    width: int  # D
    ffn_width: int  # F
    n_heads: int  # H
    n_kv_heads: int  # Hkv
    head_dim: int  # Dh
    n_ctx_train: int
    norm_eps: float
    attention_scale: float
    rope: Rope

    @classmethod
    def read(cls, file: ModelFile) -> Self:
        settings = Settings(file)
        _refuse_unimplemented(settings)
        width, n_heads = settings.count("embedding_length"), settings.count("attention.head_count")
        n_kv_heads = settings.count("attention.head_count_kv", n_heads)
        if n_heads % n_kv_heads:
            raise ModelFileError(f"{n_heads} query heads cannot share {n_kv_heads} KV heads evenly")
        head_dim = settings.count("attention.key_length", width // n_heads, at_most=4096)
        if settings.count("attention.value_length", head_dim) != head_dim:
            raise UnsupportedError("keys and values of different widths are not supported")
        return cls(
            n_vocab=_vocabulary_size(file, settings),
            n_layers=settings.count("block_count", at_most=MAX_LAYERS),
            width=width,
            ffn_width=settings.count("feed_forward_length"),
            n_heads=n_heads,
            n_kv_heads=n_kv_heads,
            head_dim=head_dim,
            n_ctx_train=settings.count("context_length"),
            norm_eps=settings.number("attention.layer_norm_rms_epsilon"),
            attention_scale=1 / math.sqrt(head_dim),
            rope=read_rope(settings, head_dim),
        )


def _vocabulary_size(file: ModelFile, settings: Settings) -> int:
    if (table := file.directory.get("token_embd.weight")) and table.shape[0]:
        return table.shape[0]
    return settings.count("vocab_size", len(file.get("tokenizer.ggml.tokens", list, [])))


def _refuse_unimplemented(settings: Settings) -> None:
    if settings.get("expert_count", int, 0):
        raise UnsupportedError("mixtures of experts are not supported")
    if not settings.get("attention.causal", bool, True):
        raise UnsupportedError("models with attention.causal = false are not supported")
    if rotated := [key for key in settings.file.metadata if key.startswith("prism.hadamard.")]:
        raise UnsupportedError(f"files with rotated weights ({rotated[0]}) are not supported")
