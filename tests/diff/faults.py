"""Engines with one planted fault each, most of them in one layer only. All are otherwise the reference."""

from dataclasses import dataclass, replace

import numpy as np

from refllm.backends import Batch
from refllm.backends.reference import ReferenceBackend
from refllm.quant import dequantize, quantize


class Engine(ReferenceBackend):
    """Knows which layer it is in, and rounds activations as fast engines do, for a fault to hide behind."""

    name, layer = "planted", None

    def matmul(self, x, weight, bias=None):
        self.layer = int(weight.name.split(".")[1]) if weight.name.startswith("blk.") else None
        if weight.format.block_size > 1:
            x = dequantize(quantize(x, "Q8_0"))
        return super().matmul(x, weight, bias)


@dataclass(frozen=True)
class Fault:
    engine: type
    like: str
    layer: int | None
    op: str
    name: str
    position: int


FAULTS = []
N_PROMPT = 52  # with the steps, longer than a window and a page


def planted(like, layer, op, name, position=0):
    name = name if layer is None else f"blk.{layer}.{name}"
    return lambda engine: FAULTS.append(Fault(engine, like, layer, op, name, position)) or engine


@planted("llama", 1, "rope", "attn_q.rope", position=1)
class WrongRopePairing(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, replace(rope, neox=self.layer == 1))


@planted("arcee", 0, "rope", "attn_q.rope")
class NoYarnMagnitude(Engine):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, replace(rope, magnitude=1.0))


@planted("llama", 0, "rope", "attn_q.rope", position=N_PROMPT)
class DecodesOnePositionLate(Engine):
    def rope(self, x, batch, rope):
        return super().rope(
            x, Batch(batch.spans, batch.tokens, positions=batch.indices + (batch.size == 1)), rope
        )


@planted("llama", 1, "attend", "attend")
class WrongKvHeadMap(Engine):
    def attend(self, q, cache, batch, scale, sinks=None):
        order = np.argsort(np.arange(q.shape[1]) % (2 if self.layer == 1 else 1), kind="stable")
        return super().attend(q[:, order], cache, batch, scale)[:, np.argsort(order)]


@planted("llama", 1, "attend", "attend", position=N_PROMPT + 2)
class LosesACachedToken(Engine):
    def store(self, cache, k, v, batch):
        if (self.layer, batch.indices[0]) != (1, N_PROMPT + 2):
            super().store(cache, k, v, batch)


@planted("gemma3", 0, "attend", "attend", position=48)
class WindowOneTooWide(Engine):
    def new_cache(self, spec, n_pages):
        return super().new_cache(replace(spec, window=spec.window and spec.window + 1), n_pages)


@planted("gpt-oss", 1, "attend", "attend")
class DroppedSinks(Engine):
    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, scale, None if self.layer == 1 else sinks)


@planted("qwen2", 1, "matmul", "attn_k")
class DroppedBias(Engine):
    def matmul(self, x, weight, bias=None):
        return super().matmul(x, weight, None if weight.name == "blk.1.attn_k.weight" else bias)


@planted("llama", 0, "rms_norm", "attn_norm")
class WrongEps(Engine):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, 1e-6)


@planted("llama", 1, "matmul", "ffn_down")
class OneCorruptBlock(Engine):
    def load_matrix(self, tensor):
        if tensor.name == "blk.1.ffn_down.weight":
            tensor = replace(tensor, data=tensor.data.copy())
            tensor.blocks["qs"][100, 5] = 99
        return tensor


@planted("gemma3", 2, "glu", "ffn_gate.glu")
class SiluForGelu(Engine):
    def glu(self, gate, up, kind):
        return super().glu(gate, up, "silu" if self.layer == 2 else kind)


@planted("gemma3", None, "scale", "token_embd.scale")
class UnscaledEmbeddings(Engine):
    def scale(self, x, factor):
        return super().scale(x, 1.0 if factor == 16 else factor)


@planted("qwen3moe", 1, "route", "route")
class UnnormalizedExpertWeights(Engine):
    def route(self, scores, k):
        routing = super().route(scores, k)
        if self.layer == 1:
            routing[:, 1] = np.take_along_axis(np.exp(scores), routing[:, 0].astype(int), 1)
            routing[:, 1] /= np.exp(scores).sum(1, keepdims=True)
        return routing


@planted("qwen35", 1, "delta_rule", "delta_rule")
class WrongValueHeadMap(Engine):
    def delta_rule(self, q, k, *rest):
        q, k = (x.repeat(4 if self.layer == 1 else 1, axis=1) for x in (q, k))
        return super().delta_rule(q, k, *rest)


@planted("qwen35", 3, "causal_conv", "ssm_conv1d", position=N_PROMPT)
class ForgetsConvolutionHistory(Engine):
    def causal_conv(self, x, kernel, state, batch):
        if self.layer == 3:
            state.history[:] = 0
        return super().causal_conv(x, kernel, state, batch)


@planted("llama", None, "replay", "logits.untraced", position=N_PROMPT)
class ReplaysAStaleToken(Engine):
    """Right op by op, and wrong only as a recorded program."""

    def record(self, forward, max_tokens):
        run = super().record(forward, max_tokens)
        return lambda batch: run(batch if batch.size > 1 else Batch(batch.spans, [0]))
