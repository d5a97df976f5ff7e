"""A model's sizes and constants, read from its metadata. Counterpart: `llama_hparams`."""

import math
from dataclasses import dataclass, replace
from typing import Self

from refllm.backends import Rope
from refllm.backends.state import StateSpec
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.rope import read_rope, trained_context
from refllm.models.settings import Settings

MAX_LAYERS = 4096
POOLINGS = ("none", "mean", "cls", "last")  # in the order of GGUF's numbers
LAYER_NORM_EPS, RMS_NORM_EPS = "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"


@dataclass(frozen=True)
class Config:
    n_vocab: int  # V
    n_layers: int
    width: int  # D
    ffn_width: int  # F; with experts, of each one
    n_heads: int  # H
    n_kv_heads: int  # Hkv
    head_dim: int  # Dh
    n_ctx_train: int
    norm_eps: float
    attention_scale: float
    rope: Rope

    # How other architectures differ from llama.
    qk_norm: bool = False  # each query and key head is normalized before RoPE
    long_rope: tuple[int, Rope] | None = None  # replaces `rope` in a context longer than this
    max_positions: int | None = None  # a learned table of this many positions takes the place of RoPE
    n_token_types: int = 0  # rows of a further table, which tells the texts of a pair apart
    window: int = 0  # the keys that a token sees in a sliding layer, its own included
    sliding_layers: frozenset[int] = frozenset()
    sliding_rope: Rope | None = None
    state: StateSpec | None = None  # what a recurrent layer keeps in place of keys and values
    recurrent_layers: frozenset[int] = frozenset()
    n_state_key_heads: int = 0
    n_experts: int = 0  # E
    n_experts_used: int = 0  # k
    logit_cap: float = 0.0
    causal: bool = True  # if not, the model reads a whole text at once and gives embeddings, never logits
    pooling: str = "none"  # how the hidden states of a text become one embedding
    n_draft_layers: int = 0  # further blocks in the file, which predict later tokens and are not run

    @classmethod
    def read(
        cls, file: ModelFile, *, neox: bool = False, eps_key: str = RMS_NORM_EPS, causal: bool = True
    ) -> Self:
        """What all architectures share. `neox` is RoPE's pairing, which no key states."""
        settings = Settings(file)
        _refuse_unimplemented(settings, causal)
        width, n_heads = settings.count("embedding_length"), settings.count("attention.head_count")
        n_kv_heads = settings.count("attention.head_count_kv", n_heads)
        if n_heads % n_kv_heads:
            raise ModelFileError(f"{n_heads} query heads cannot share {n_kv_heads} KV heads evenly")
        head_dim = settings.count("attention.key_length", width // n_heads, at_most=4096)
        if settings.count("attention.value_length", head_dim) != head_dim:
            raise UnsupportedError("keys and values of different widths are not supported")
        n_blocks = settings.count("block_count", at_most=MAX_LAYERS)
        n_draft_layers = settings.count("nextn_predict_layers", 0, at_least=0, at_most=n_blocks - 1)
        long_rope = None
        if "rope_factors_long.weight" in file.tensors:
            long_rope = trained_context(settings), read_rope(settings, head_dim, neox, long=True)
        return cls(
            n_vocab=_vocabulary_size(file, settings),
            n_layers=n_blocks - n_draft_layers,
            width=width,
            ffn_width=settings.count("feed_forward_length"),
            n_heads=n_heads,
            n_kv_heads=n_kv_heads,
            head_dim=head_dim,
            n_ctx_train=settings.count("context_length"),
            norm_eps=settings.number(eps_key),
            attention_scale=1 / math.sqrt(head_dim),
            rope=read_rope(settings, head_dim, neox),
            long_rope=long_rope,
            causal=causal,
            pooling=_pooling(settings),
            n_draft_layers=n_draft_layers,
        )

    def with_experts(self, file: ModelFile) -> Self:
        settings = Settings(file)
        n_experts = settings.count("expert_count", at_most=2**16)
        return replace(
            self,
            n_experts=n_experts,
            n_experts_used=settings.count("expert_used_count", at_most=n_experts),
            ffn_width=settings.count("expert_feed_forward_length", self.ffn_width),
        )

    def with_window(self, file: ModelFile, period: int, rope: Rope) -> Self:
        """All layers slide but the last of every `period`, unless the file has a pattern of its own."""
        settings, key = Settings(file), "attention.sliding_window_pattern"
        layers = settings.flagged_layers(key, self.n_layers)
        if layers is None:
            layers = all_but_every(settings.count(key, period, at_least=0), self.n_layers)
        window = settings.count("attention.sliding_window")
        return replace(self, window=window, sliding_layers=layers, sliding_rope=rope)

    def for_context(self, n_ctx: int | None) -> Self:
        if self.long_rope and (n_ctx or self.n_ctx_train) > self.long_rope[0]:
            return replace(self, rope=self.long_rope[1])
        return self

    def for_layer(self, index: int) -> Self:
        return replace(self, rope=self.sliding_rope or self.rope) if index in self.sliding_layers else self

    def window_of(self, index: int) -> int:
        return self.window if index in self.sliding_layers else 0

    def rope_of(self, index: int) -> Rope | None:
        """What turned the keys that this layer has cached, if anything did."""
        return None if self.max_positions or index in self.recurrent_layers else self.for_layer(index).rope


def all_but_every(period: int, n_layers: int) -> frozenset[int]:
    return frozenset(index for index in range(n_layers) if not period or (index + 1) % period)


def _vocabulary_size(file: ModelFile, settings: Settings) -> int:
    if (table := file.directory.get("token_embd.weight")) and table.shape[0]:
        return table.shape[0]
    return settings.count("vocab_size", len(file.get("tokenizer.ggml.tokens", list, [])))


def _pooling(settings: Settings) -> str:
    number = settings.get("pooling_type", int, 0)
    if not 0 <= number < len(POOLINGS):
        raise UnsupportedError(f"pooling_type {number} is not supported; refllm has {', '.join(POOLINGS)}")
    return POOLINGS[number]


def _refuse_unimplemented(settings: Settings, causal: bool) -> None:
    if settings.get("attention.causal", bool, causal) != causal:
        raise UnsupportedError(
            f"{settings.prefix}attention.causal = {str(not causal).lower()} is not supported"
        )
    if rotated := [key for key in settings.file.metadata if key.startswith("prism.hadamard.")]:
        raise UnsupportedError(f"files with rotated weights ({rotated[0]}) are not supported")
