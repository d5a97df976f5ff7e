"""DSpark: a draft model for speculative decoding, whose few qwen3 layers draft a block of tokens in one pass.

Its KV cache is computed not from tokens but from the target model's residual stream at a few layers. Its
input is the last token followed by mask tokens, which attend to that cache and to each other. So the block's
tokens are drafted independently; a low-rank "Markov" head then conditions each on the draft token before it.
Counterpart: llama.cpp's `src/models/dflash.cpp` and `dspark.cpp`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refllm.backends import Batch, Ops
from refllm.backends.activations import ACTIVATIONS, sigmoid
from refllm.backends.ops import Tensor
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.llama import LlamaModel
from refllm.models.model import Model
from refllm.models.settings import Settings
from refllm.models.weights import Weights, linear
from refllm.quant import PackedTensor, dequantize

PACKINGS = ("dflash", "dspark")  # architecture names: llama.cpp's, and the one published with Bonsai
MASK_KEY = "tokenizer.ggml.mask_token_id"
MAX_BLOCK = 64
NOISE_FEATURES = 128

_BONSAI_NAMES = {
    "dspark.hidden_norm.": "enc.output_norm.",
    "dspark.markov_head_a.": "markov_w1.",
    "dspark.markov_head_b.": "markov_w2.",
    "dspark.confidence_head.": "conf_proj.",
    "dspark.": "",
}
# Other drafters of the family use these, and each changes the maths.
_UNIMPLEMENTED = (
    "embedding_scale",
    "attention.scale",
    "attention.value_scale",
    "attention.sliding_window",
    "attention.rope_pattern",
    "attention.kv_lora_rank",
    "hyper_connection.count",
)


class DSparkModel(LlamaModel):
    """`token_embd` and `markov_w1` are only looked up by row, so they stay in their files."""

    # The tensors and the tokenizer's keys say the same.
    ignored_keys = ("has_confidence_head", "mask_token_id")

    def __init__(self, file: ModelFile, target: Sequence[Model]) -> None:
        """`target` is the model that it drafts for, as ranges of layers. It runs where the last one does."""
        file = _in_llama_cpp_layout(file)
        target_cfg = target[0].config
        settings = Settings(file)
        _refuse_unimplemented(settings)
        self.block_size = settings.count("block_size", at_most=MAX_BLOCK)
        self.first_guess = 0 if settings.get("sample_from_anchor", bool, True) else 1  # its row in the block
        self.tapped_layers: list[int] = settings.get("target_layers", np.ndarray).tolist()
        self.mask_token = file.get(MASK_KEY, int)

        config = replace(Config.read(file, neox=True, causal=False), qk_norm=True)
        if (config.width, config.n_vocab) != (target_cfg.width, target_cfg.n_vocab):
            raise ModelFileError(
                f"{file.path} drafts for a model of width {config.width} with {config.n_vocab} tokens, "
                f"not {target_cfg.width} with {target_cfg.n_vocab}"
            )
        if not self.tapped_layers or not all(i in range(target_cfg.n_layers + 1) for i in self.tapped_layers):
            raise ModelFileError(f"{file.path} reads layers {self.tapped_layers}, of {target_cfg.n_layers}")
        if not 0 <= self.mask_token < config.n_vocab or self.block_size <= self.first_guess:
            raise ModelFileError(f"{file.path} has an impossible mask token or block size")
        self._target = target
        super().__init__(config, Weights(file.tensors, target[-1].weights.backend))
        self.weights.refuse_unused()
        settings.warn_of_unread_keys(self.ignored_keys)

    def remember(self, ops: Ops, batch: Batch, cache: Mapping[int, Any]) -> Tensor:
        """Fill the KV cache for the text so far, from the tapped layers side by side [T, taps * D]."""
        x = linear(ops, ops.given(batch, len(self.tapped_layers) * self.config.width), self.fc)  # [T, D]
        x = ops.rms_norm(x, self.enc_output_norm, self.config.norm_eps)
        for index, w in self.layers.items():
            cfg = self.config.layers[index]
            k = linear(ops, x, w.attn_k).reshape(-1, cfg.n_kv_heads, cfg.head_dim)
            v = linear(ops, x, w.attn_v).reshape(-1, cfg.n_kv_heads, cfg.head_dim)
            k = ops.rope(ops.rms_norm(k, w.attn_k_norm, cfg.norm_eps), batch, cfg.rope)
            ops.store(cache[index], k, v, batch)
        return x

    def block(self, last_token: int, size: int) -> np.ndarray:
        """The embeddings of the last token and the mask tokens after it. -> [size, D]"""
        is_mask = np.minimum(np.arange(size), 1)
        return (_rows(self.token_embd, [last_token, self.mask_token]) + self.noise)[is_mask]

    def embed(self, ops: Ops, batch: Batch) -> Tensor:
        return ops.given(batch, self.config.width)

    def scores(self, ops: Ops, batch: Batch) -> Tensor:
        """Logits, from the block's final hidden states. [T, D] -> [T, V]"""
        return linear(ops, ops.given(batch, self.config.width), self.output)

    def markov_input(self, previous_tokens: Sequence[int]) -> np.ndarray:
        """The Markov head's embedding of each previous token. -> [T, rank]"""
        return _rows(self.markov_w1, previous_tokens)

    def markov_scores(self, ops: Ops, batch: Batch) -> Tensor:
        """What the Markov head adds to the logits. [T, rank] -> [T, V]"""
        return linear(ops, ops.given(batch, self.markov_w1.shape[1]), self.markov_w2)

    def confidence(self, hidden: np.ndarray, markov_input: np.ndarray) -> np.ndarray:
        """The drafter's own estimate that each draft token will be accepted. -> [T]"""
        assert self.conf_proj is not None
        weight, bias = self.conf_proj
        features = np.hstack([hidden, markov_input])[:, : weight.shape[1]]  # some use the hidden state alone
        return sigmoid(features @ weight[0] + bias)

    def load_input(self, weights: Weights) -> None:
        V, D = self.config.n_vocab, self.config.width
        self.fc = weights.linear("fc", D, len(self.tapped_layers) * D)
        self.enc_output_norm = weights.vector("enc.output_norm", D)
        if weights.has("token_embd"):
            self.token_embd = weights.packed("token_embd.weight", (V, D))
        else:
            self.token_embd = self._target[0].weights.embeddings()
        self.noise = np.zeros((2, D), np.float32)  # added to the first row of a block, and to the others
        if weights.has("log_snr_fc1"):
            angles = np.outer([1000, 0], 10000 ** -np.linspace(0, 1, NOISE_FEATURES // 2, endpoint=False))
            w1, b1 = _dense(weights, "log_snr_fc1", D, NOISE_FEATURES)
            w2, b2 = _dense(weights, "log_snr_fc2", D, D)
            features = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
            self.noise = ACTIVATIONS["silu"](features @ w1.T + b1) @ w2.T + b2

    def load_output(self, weights: Weights) -> None:
        V, D = self.config.n_vocab, self.config.width
        self.output_norm = weights.vector("output_norm", D)
        self.output = (weights if weights.has("output") else self._target[-1].weights).output(V, D)
        rank = weights.tensors["markov_w1.weight"].shape[-1]
        self.markov_w1 = weights.packed("markov_w1.weight", (V, rank))
        self.markov_w2 = weights.linear("markov_w2", V, rank)
        self.conf_proj = None
        if weights.has("conf_proj"):
            n_in = D if weights.tensors["conf_proj.weight"].shape[-1] == D else D + rank
            self.conf_proj = _dense(weights, "conf_proj", 1, n_in)


def _rows(table: PackedTensor, tokens: Sequence[int]) -> np.ndarray:
    return dequantize(table.take_rows(np.array(tokens)))


def _dense(weights: Weights, name: str, n_out: int, n_in: int) -> tuple[np.ndarray, np.ndarray]:
    """A matrix and its bias, in float."""
    stored = weights.tensors.get(name + ".weight")
    flat = n_out == 1 and stored is not None and len(stored.shape) == 1  # files drop a leading axis of one
    packed = weights.packed(name + ".weight", (n_in,) if flat else (n_out, n_in))
    matrix = dequantize(packed).reshape(n_out, n_in)
    if not weights.has(name, ".bias"):
        return matrix, np.zeros(n_out, np.float32)
    return matrix, dequantize(weights.packed(name + ".bias", (n_out,)))


def _in_llama_cpp_layout(file: ModelFile) -> ModelFile:
    """A view of the file with llama.cpp's names for its keys and tensors."""
    view = replace(file, metadata=dict(file.metadata), metadata_types=dict(file.metadata_types))
    if file.get("general.architecture", str) == "dspark":
        view.set("general.architecture", "dflash")
        for key, value in file.metadata.items():
            if key.startswith("dspark."):
                view.metadata["dflash." + key.replace("dspark.", "")] = value
        view.set(MASK_KEY, file.get("dspark.dspark.mask_token_id", int))
        # This file lists layers whose output is read; llama.cpp lists layers whose input is.
        view.metadata["dflash.target_layers"] = file.get("dspark.dspark.target_layers", np.ndarray) + 1
        view.tensors = {}
        for name, tensor in file.tensors.items():
            old = next((old for old in _BONSAI_NAMES if name.startswith(old)), "")
            view.tensors[_BONSAI_NAMES.get(old, "") + name.removeprefix(old)] = tensor
    if "markov_w1.weight" not in view.tensors:
        raise UnsupportedError(f"{file.path} has no Markov head; of the DFlash drafters, refllm runs DSpark")
    view.set("dflash.vocab_size", view.tensors["markov_w1.weight"].shape[0])
    return view


def _refuse_unimplemented(settings: Settings) -> None:
    file = settings.file
    found = [key for key in _UNIMPLEMENTED if np.any(settings.get(key, object, 0))]
    if settings.get("hidden_activation", str, "silu") != "silu":
        found.append("hidden_activation")
    if "d2t" in file.directory:
        found.append("a reduced vocabulary (d2t)")
    if found:
        raise UnsupportedError(f"{file.path}: drafters with {found[0]} are not supported")
    if settings.get("log_snr_conditioning", bool, False) and "log_snr_fc1.weight" not in file.tensors:
        raise ModelFileError(f"{file.path} asks for noise conditioning, but has no log_snr_fc1 tensor")
