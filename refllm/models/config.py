"""A model's hyperparameters, read from its metadata. Counterpart: `llama_hparams`.

Layers may differ in heads, window, RoPE, FFN or routing, so a forward pass reads `config.layers[index]`.
An architecture with settings of its own adds them in a subclass.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from refllm.backends import Rope
from refllm.backends.router import Router
from refllm.backends.state import StateSpec
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.rope import read_rope, trained_context
from refllm.models.rotations import refuse_unknown_rotations
from refllm.models.settings import Settings

MAX_LAYERS = 4096
POOLINGS = ("none", "mean", "cls", "last", "rank")  # in the order of GGUF's numbers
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
    qk_norm: bool = False  # QK norm: an RMSNorm on each query and key head, before RoPE
    long_rope: tuple[int, Rope] | None = None  # LongRoPE: replaces `rope` in a context longer than this
    max_positions: int | None = None  # learned position embeddings, this many, take the place of RoPE
    n_token_types: int = 0  # BERT's segment embeddings
    window: int = 0  # sliding-window attention (SWA): the keys that a token sees, its own included
    sliding_layers: frozenset[int] = frozenset()  # those that have `window` and `sliding_rope`
    sliding_rope: Rope | None = None
    state: StateSpec | None = None  # the recurrent state that a layer keeps in place of a KV cache
    recurrent_layers: frozenset[int] = frozenset()  # those that have `state`
    n_state_key_heads: int = 0
    n_experts: int = 0  # E
    n_experts_used: int = 0  # k
    logit_cap: float = 0.0  # logit softcapping; an architecture that sets it applies it in its `head`
    causal: bool = True  # if not, the model is an encoder: it reads a whole text and gives embeddings
    pooling: str = "none"  # how the hidden states of a text become one embedding
    n_draft_layers: int = 0  # multi-token prediction (MTP) blocks after the last layer; see mtp.py
    _: KW_ONLY
    value_dim: int | None = None  # the width of a value head, if it is not `head_dim`
    router: Router | None = None  # how experts are chosen, if not as in Mixtral
    per_layer: Mapping[str, Sequence[Any]] = field(default_factory=dict, hash=False)  # see `with_layers`

    @classmethod
    def read(
        cls,
        file: ModelFile,
        *,
        neox: bool = False,
        eps_key: str = RMS_NORM_EPS,
        causal: bool = True,
        hybrid: bool = False,
        any_widths: bool = False,
    ) -> Self:
        """What all architectures share. `neox` is RoPE's pairing, which no key states.

        In a `hybrid`, a layer with 0 KV heads has no attention, and one with an FFN width of 0 no FFN. With
        `any_widths`, the widths of key and value heads may differ from each other, and from layer to layer.
        """
        settings = Settings(file)
        _refuse_unimplemented(settings, causal)
        n_blocks = settings.count("block_count", at_most=MAX_LAYERS)
        n_draft_layers = settings.count("nextn_predict_layers", 0, at_least=0, at_most=n_blocks - 1)
        width = settings.count("embedding_length")
        fewest_heads = 0 if hybrid else 1
        n_heads = settings.counts("attention.head_count", at_least=fewest_heads)
        n_kv_heads = settings.counts("attention.head_count_kv", n_heads, at_least=fewest_heads)
        for heads, kv_heads in zip(n_heads, n_kv_heads, strict=True):
            if kv_heads and (not heads or heads % kv_heads):
                raise ModelFileError(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
        usual_dim = width // max(n_heads[0], 1)
        key_dims = settings.counts("attention.key_length", [usual_dim] * len(n_heads), at_most=4096)
        value_dims = settings.counts("attention.value_length", key_dims, at_most=4096)
        head_dim = max(key_dims)
        if not head_dim:
            raise ModelFileError(f"{n_heads[0]} heads do not fit a width of {width}")
        one_width = {*key_dims, *value_dims} == {head_dim}
        if not (one_width or any_widths):
            raise UnsupportedError("keys and values of different widths are not supported")
        long_rope = None
        if "rope_factors_long.weight" in file.tensors:
            long_rope = trained_context(settings), read_rope(settings, head_dim, neox, long=True)
        only_experts = settings.has("expert_feed_forward_length") and not settings.has("feed_forward_length")
        ffn_key = "expert_feed_forward_length" if only_experts else "feed_forward_length"
        ffn_width = settings.counts(ffn_key, at_least=0 if hybrid else 1)
        config = cls(
            n_vocab=_vocabulary_size(file, settings),
            n_layers=n_blocks - n_draft_layers,
            width=width,
            ffn_width=max(ffn_width),
            n_heads=max(n_heads),
            n_kv_heads=max(n_kv_heads),
            head_dim=head_dim,
            n_ctx_train=settings.count("context_length"),
            norm_eps=settings.number(eps_key),
            attention_scale=1 / math.sqrt(head_dim),
            rope=read_rope(settings, head_dim, neox),
            long_rope=long_rope,
            causal=causal,
            pooling=_pooling(settings),
            n_draft_layers=n_draft_layers,
        ).with_layers(ffn_width=ffn_width, n_heads=n_heads, n_kv_heads=n_kv_heads)
        if one_width:
            return config
        return config.with_layers(
            head_dim=key_dims,
            value_dim=value_dims,
            attention_scale=[1 / math.sqrt(dim) for dim in key_dims],
            rope=[read_rope(settings, dim, neox) for dim in key_dims],
        )

    @property
    def value_head_dim(self) -> int:
        return self.value_dim or self.head_dim

    @cached_property
    def layers(self) -> tuple[Self, ...]:
        """A config for each layer, in which every field has that layer's value."""
        return tuple(replace(self, **self._values_of(index)) for index in range(self.n_layers))

    def with_layers(self, **values: Sequence[Any]) -> Self:
        """Give fields a value for each layer. The model's own value of a size becomes the largest of them."""
        per_layer = {**self.per_layer, **values}
        sizes = {name: max(each) for name, each in values.items() if all(type(n) is int for n in each)}
        for name in sizes.keys() - {"window"}:  # which only `sliding_layers` would inherit
            if len(set(values[name])) == 1:
                del per_layer[name]  # so that `replace` on the model's config still reaches the layers
        return replace(self, per_layer=per_layer, **sizes)

    def with_experts(self, file: ModelFile) -> Self:
        settings = Settings(file)
        n_experts = settings.count("expert_count", at_most=2**16)
        return replace(self, n_experts=n_experts).with_layers(
            n_experts_used=settings.counts("expert_used_count", at_most=n_experts),
            ffn_width=settings.counts("expert_feed_forward_length", [cfg.ffn_width for cfg in self.layers]),
        )

    def with_window(self, file: ModelFile, period: int, rope: Rope, *usual_window: int) -> Self:
        """SWA in all layers but the last of every `period`, unless the file has a pattern of its own."""
        settings = Settings(file)
        key = "attention.sliding_window_pattern"
        layers = settings.flagged_layers(key, self.n_layers)
        if layers is None:
            layers = all_but_every(settings.count(key, period, at_least=0), self.n_layers)
        window = settings.count("attention.sliding_window", *usual_window)
        return replace(self, window=window, sliding_layers=layers, sliding_rope=rope)

    def for_context(self, n_ctx: int | None) -> Self:
        if self.long_rope and (n_ctx or self.n_ctx_train) > self.long_rope[0]:
            return replace(self, rope=self.long_rope[1])
        return self

    def for_layer(self, index: int) -> Self:
        return self.layers[index]

    def window_of(self, index: int) -> int:
        return self.layers[index].window

    def rope_of(self, index: int) -> Rope | None:
        """The RoPE applied to this layer's cached keys, or None."""
        return None if self.max_positions or self.layers[index].state else self.layers[index].rope

    def _values_of(self, index: int) -> dict[str, Any]:
        sliding = index in self.sliding_layers
        return {
            "window": self.window if sliding else 0,
            "rope": self.sliding_rope if sliding and self.sliding_rope else self.rope,
            "state": self.state if index in self.recurrent_layers else None,
            **{name: values[index] for name, values in self.per_layer.items()},
        }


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
    refuse_unknown_rotations(settings.file)
