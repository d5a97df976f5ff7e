"""Engines with one planted fault each, most of them in one layer only. All are otherwise the reference."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from refllm.backends import Batch, Span
from refllm.backends.activations import sigmoid
from refllm.backends.reference import ReferenceBackend
from refllm.quant import dequantize, quantize


class Engine(ReferenceBackend):
    """Knows which layer it is in, and rounds activations as fast engines do, for a fault to hide behind."""

    name, layer = "planted", None

    def __init__(self, threads):
        super().__init__(threads)
        self.decoded = cache(dequantize)

    def matmul(self, x, weight, bias=None):
        self.layer = int(weight.name.split(".")[1]) if weight.name.startswith("blk.") else None
        if weight.format.block_size > 1:
            x = dequantize(quantize(x, "Q8_0"))
        elif weight.format.name == "F16":
            x = x.astype(np.float16).astype(np.float32)
        return x @ self.decoded(weight).T + (0 if bias is None else bias)


@dataclass(frozen=True)
class Fault:
    engine: type
    like: str
    layer: int | None
    op: str
    name: str
    position: int
    cause: str | None  # a part of the right cause's text; None if `diff` knows no such mistake

    @property
    def needs_long_prompt(self):
        """Those that show in the first decode step do so after any prompt."""
        return self.position > 1 and self.position != N_PROMPT


FAULTS = []
N_PROMPT = 52  # with the steps, longer than a window and a page


def planted(like, layer, op, name, cause, position=0):
    name = name if layer is None else f"blk.{layer}.{name}"
    return lambda engine: FAULTS.append(Fault(engine, like, layer, op, name, position, cause)) or engine


@planted("llama", 1, "rope", "attn_q.rope", "other RoPE pairing", position=1)
class WrongRopePairing(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, replace(rope, neox=self.layer == 1))


@planted("arcee", 0, "rope", "attn_q.rope", "no YaRN magnitude")
class NoYarnMagnitude(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, replace(rope, magnitude=1.0))


@planted("llama", 0, "rope", "attn_q.rope", "decode steps' positions one too high", position=N_PROMPT)
class DecodesOnePositionLate(Engine):
    def rope(self, x, batch, rope):
        return super().rope(
            x, Batch(batch.spans, batch.tokens, positions=batch.indices + (batch.size == 1)), rope
        )


@planted("llama", 1, "attend", "attend", "KV head h % Hkv")
class WrongKvHeadMap(Engine):
    def attend(self, q, cache, batch, scale, sinks=None):
        n_groups = cache.spec.n_kv_heads if self.layer == 1 else 1
        order = np.argsort(np.arange(q.shape[1]) % n_groups, kind="stable")
        return super().attend(q[:, order], cache, batch, scale)[:, np.argsort(order)]


@planted("llama", 1, "attend", "attend", "position 54 missing", position=N_PROMPT + 2)
class LosesACachedToken(Engine):
    def store(self, cache, k, v, batch):
        if (self.layer, batch.indices[0]) != (1, N_PROMPT + 2):
            super().store(cache, k, v, batch)


@planted("gemma3", 0, "attend", "attend", "window of 49", position=48)
class WindowOneTooWide(Engine):
    def new_cache(self, spec, n_pages):
        return super().new_cache(replace(spec, window=spec.window and spec.window + 1), n_pages)


@planted("gpt-oss", 1, "attend", "attend", "no attention sinks")
class DroppedSinks(Engine):
    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, scale, None if self.layer == 1 else sinks)


@planted("qwen2", 1, "matmul", "attn_k", "no bias in attn_k")
class DroppedBias(Engine):
    def matmul(self, x, weight, bias=None):
        return super().matmul(x, weight, None if weight.name == "blk.1.attn_k.weight" else bias)


@planted("llama", 0, "rms_norm", "attn_norm", "eps 1e-06")
class WrongEps(Engine):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 1e-6)


@planted("llama", 1, "matmul", "ffn_down", "row 100 of")
class OneCorruptBlock(Engine):
    def load_matrix(self, tensor):
        if tensor.name == "blk.1.ffn_down.weight":
            tensor = replace(tensor, data=tensor.data.copy())
            if tensor.format.block_size > 1:
                tensor.blocks["qs" if "qs" in tensor.blocks.dtype.names else "ql"][100, 1] = 99
            else:
                tensor.blocks[100, 32:64] = np.abs(tensor.blocks[100]).max()
        return tensor


@planted("gemma3", 2, "glu", "ffn_gate.glu", "activation silu")
class SiluForGelu(Engine):
    def glu(self, gate, up, kind):
        return super().glu(gate, up, "silu" if self.layer == 2 else kind)


@planted("gemma3", None, "scale", "token_embd.scale", "no scale")
class UnscaledEmbeddings(Engine):
    def scale(self, x, factor):
        return super().scale(x, 1.0 if factor == 16 else factor)


@planted("qwen3moe", 1, "route", "route", "not renormalized")
class UnnormalizedExpertWeights(Engine):
    def route(self, scores, k):
        routing = super().route(scores, k)
        if self.layer == 1:
            routing[:, 1] = np.take_along_axis(np.exp(scores), routing[:, 0].astype(int), 1)
            routing[:, 1] /= np.exp(scores).sum(1, keepdims=True)
        return routing


@planted("qwen35", 1, "delta_rule", "delta_rule", "key head h // ")
class WrongValueHeadMap(Engine):
    def delta_rule(self, q, k, *rest):
        q, k = (x.repeat(4 if self.layer == 1 else 1, axis=1) for x in (q, k))
        return super().delta_rule(q, k, *rest)


@planted("qwen35", 3, "causal_conv", "ssm_conv1d", "state of causal_conv lost", position=N_PROMPT)
class ForgetsConvolutionHistory(Engine):
    def causal_conv(self, x, kernel, state, batch):
        if self.layer == 3:
            state.history[:] = 0
        return super().causal_conv(x, kernel, state, batch)


@planted("llama", None, "replay", "logits.untraced", None, position=N_PROMPT)
class ReplaysAStaleToken(Engine):
    """Right op by op, and wrong only as a recorded program."""

    def record(self, forward, max_tokens):
        run = super().record(forward, max_tokens)
        return lambda batch: run(batch if batch.size > 1 else Batch(batch.spans, [0]))


@planted("llama", 0, "rope", "attn_q.rope", "RoPE base 25000", position=1)
class AnUnusualRopeBase(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, _with_base(rope, 25_000))


@planted("llama", 0, "rope", "attn_q.rope", "RoPE base 500000", position=1)
class AnotherModelsRopeBase(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, _with_base(rope, 500_000))


def _with_base(rope, base):
    pairs = len(rope.frequencies)
    return replace(rope, frequencies=float(base) ** -np.linspace(0, 1, pairs, endpoint=False))


@planted("llama", 1, "rope", "attn_q.rope", "the other way", position=1)
class RotatesBackwards(Engine):
    def rope(self, x, batch, rope):
        backwards = replace(rope, frequencies=-rope.frequencies)
        return super().rope(x, batch, backwards if self.layer == 1 else rope)


@planted("llama", 0, "rope", "attn_q.rope", "position 0 in every decode step", position=N_PROMPT)
class TakesTheRowForThePosition(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, Batch(batch.spans, batch.tokens, positions=np.arange(len(x))), rope)


@planted("llama", 0, "rope", "attn_q.rope", "every position one too high")
class CountsPositionsFromOne(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, Batch(batch.spans, batch.tokens, positions=batch.indices + 1), rope)


@planted("llama", 1, "attend", "attend", "attention scale of 1/Dh", position=1)
class ForgetsTheSquareRoot(Engine):
    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, scale**2 if self.layer == 1 else scale)


@planted("llama", 1, "attend", "attend", "attention scale 1.1", position=1)
class AttentionScaleATenthHigh(Engine):
    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, scale * 1.1 if self.layer == 1 else scale)


@planted("llama", 0, "attend", "attend", "no causal mask")
class NoCausalMask(Engine):
    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, Batch(batch.spans, batch.tokens, causal=False), scale)


@planted("llama", 1, "attend", "attend", "K and V swapped")
class StoresValuesAsKeys(Engine):
    def store(self, cache, k, v, batch):
        super().store(cache, *((v, k) if self.layer == 1 else (k, v)), batch)


@planted("llama", 1, "matmul", "attn_output", "attn_output transposed")
class TransposedOutput(Engine):
    def load_matrix(self, tensor):
        if tensor.name != "blk.1.attn_output.weight":
            return tensor
        return quantize(dequantize(tensor).reshape(tensor.shape[::-1]).T, "F32", name=tensor.name)


@planted("llama", 0, "matmul", "attn_q", "Hugging Face's order")
class UnpermutedQueriesAndKeys(Engine):
    def load_matrix(self, tensor):
        if not tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
            return tensor
        head_dim = {256: 32, 576: 64}[tensor.shape[1]]  # of the tiny llama, and of SmolLM2
        rows = np.arange(tensor.shape[0]).reshape(-1, head_dim)
        return tensor.take_rows(np.hstack([rows[:, 0::2], rows[:, 1::2]]).ravel())


@planted("llama", 1, "matmul", "ffn_down", "previous layer's weight")
class ReusesAWeight(Engine):
    def matmul(self, x, weight, bias=None):
        if weight.name == "blk.0.ffn_down.weight":
            self.stale = weight
        return super().matmul(x, self.stale if weight.name == "blk.1.ffn_down.weight" else weight, bias)


@planted("llama", 1, "matmul", "ffn_up", "ffn_up skipping its last 8")
class SkipsTheLastColumns(Engine):
    def matmul(self, x, weight, bias=None):
        if weight.name == "blk.1.ffn_up.weight":
            x = np.where(np.arange(x.shape[1]) < x.shape[1] - 8, x, np.float32(0))
        return super().matmul(x, weight, bias)


@planted("llama", 1, "swiglu", "ffn_gate.glu", "gate and up swapped")
class GatesWithUp(Engine):
    def swiglu(self, gate, up):
        return super().swiglu(*((up, gate) if self.layer == 1 else (gate, up)))


@planted("llama", 1, "swiglu", "ffn_gate.glu", "activation relu")
class ReluForSilu(Engine):
    def swiglu(self, gate, up):
        return np.maximum(gate, 0) * up if self.layer == 1 else super().swiglu(gate, up)


@planted("llama", 0, "rms_norm", "attn_norm", "LayerNorm for RMSNorm")
class SubtractsTheMean(Engine):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x - x.mean(axis=-1, keepdims=True), weight, eps)


@planted("gemma3", 0, "rms_norm", "attn_norm", "1 added to the norm's weight")
class AddsGemmasOneAgain(Engine):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, 1 + weight, eps)


@planted("gpt2", 0, "layer_norm", "attn_norm", "no bias in attn_norm")
class DroppedNormBias(Engine):
    def layer_norm(self, x, weight, bias, eps):
        self.first = getattr(self, "first", bias)
        return super().layer_norm(x, weight, 0 * bias if bias is self.first else bias, eps)


@planted("gpt2", None, "look_up", "position_embd", "position_embd one too high")
class LearnedPositionsOffByOne(Engine):
    def look_up(self, table, batch, rows):
        return super().look_up(table, batch, lambda batch: rows(batch) + 1)


@planted("arcee", 1, "activate", "ffn_up.activate", "activation relu")
class ReluNotSquared(Engine):
    def activate(self, x, kind):
        return np.maximum(x, 0) if self.layer == 1 else super().activate(x, kind)


@planted("mixtral", 1, "route", "route", "sigmoid expert weights")
class SigmoidRouter(Engine):
    def route(self, scores, k):
        routing = super().route(scores, k)
        if self.layer == 1:
            routing[:, 1] = sigmoid(np.take_along_axis(scores, routing[:, 0].astype(int), 1))
        return routing


@planted("gpt-oss", 1, "matmul_experts", "ffn_down_exps", "no bias in ffn_down_exps")
class DroppedExpertBias(Engine):
    def matmul_experts(self, x, weights, routing, bias=None):
        dropped = weights.name == "blk.1.ffn_down_exps.weight"
        return super().matmul_experts(x, weights, routing, None if dropped else bias)


@planted("mixtral", 1, "mix", "mix", None)
class MixesOneExpert(Engine):
    def mix(self, y, routing):
        return y[:, 0] if self.layer == 1 else super().mix(y, routing)


@planted("qwen35", 1, "delta_rule", "delta_rule", "state of delta_rule lost", position=N_PROMPT)
class ForgetsTheRecurrentState(Engine):
    def delta_rule(self, q, k, v, alpha, beta, rates, state, batch, eps):
        if self.layer == 1 and batch.size == 1:
            batch = Batch([Span(0, 1, [0])], batch.tokens)
        return super().delta_rule(q, k, v, alpha, beta, rates, state, batch, eps)


@planted("qwen35", 1, "causal_conv", "ssm_conv1d", "kernel reversed")
class ReversedConvolution(Engine):
    def causal_conv(self, x, kernel, state, batch):
        return super().causal_conv(x, kernel[::-1] if self.layer == 1 else kernel, state, batch)


@planted("deepseek2", 1, "attend", "attend", "attention scale of 1/sqrt(Dh)", position=1)
class ScalesByTheLatentsWidth(Engine):
    attention_variants = True

    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, q.shape[-1] ** -0.5 if self.layer == 1 else scale)


@planted("deepseek2", 0, "attend", "attend", "an attention scale 0.", position=1)
class NoYarnInTheLatentScale(Engine):
    attention_variants = True

    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, (64 + 32) ** -0.5)


@planted("deepseek2", 0, "rope", "attn_q_b.rope", "other RoPE pairing", position=1)
class PairsTheDecoupledRopeAsNeox(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, replace(rope, neox=True))


@planted("deepseek2", 1, "rms_norm", "attn_kv_a_norm", "no attn_kv_a_norm")
class CachesTheLatentBeforeItsNorm(Engine):
    def rms_norm(self, x, weight, eps):
        return x if (self.layer, x.shape[-1]) == (1, 128) else super().rms_norm(x, weight, eps)


@planted("deepseek2", 1, "route_by", "route", "without their scale")
class UnscaledRoutedExperts(Engine):
    def route_by(self, scores, k, router, bias=None):
        return super().route_by(scores, k, replace(router, scale=1.0) if self.layer == 1 else router, bias)
