"""The suite must be able to fail: each backend here has one fault that real kernels have had."""

from dataclasses import replace

import numpy as np
import pytest

from refllm.backends import Batch, Span, conformance
from refllm.backends.reference import ReferenceBackend
from refllm.quant import dequantize

FAULTS = {}


def caught_by(pattern):
    return lambda backend: FAULTS.setdefault(backend, pattern) and backend


@caught_by("rms_norm/eps-dominates")
class EpsOutsideTheRoot(ReferenceBackend):
    def rms_norm(self, x, weight, eps):
        return x / (np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) + np.float32(eps)) * weight


@caught_by("rope/neox")
class AlwaysNeighbours(ReferenceBackend):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, replace(rope, neox=False))


@caught_by("rope/neighbours")
class Float32Frequencies(ReferenceBackend):
    def rope(self, x, batch, rope):
        return super().rope(x, batch, replace(rope, frequencies=rope.frequencies.astype(np.float32)))


@caught_by("scale/sizes")
class WritesInPlace(ReferenceBackend):
    def scale(self, x, factor):
        x *= np.float32(factor)
        return x


@caught_by("matmul/Q8_0/extremes")
class Saturates(ReferenceBackend):
    """u8 x s8 with sums of pairs clipped to 16 bits, as pmaddubsw does."""

    def matmul(self, x, weight, bias=None):
        codes, scales = weight.blocks["qs"].astype(int), weight.blocks["d"].astype(np.float32)
        x = x.reshape(len(x), 1, -1, 32)
        pairs = ((codes + 128) * x).reshape(*x.shape[:1], *codes.shape[:2], 16, 2).sum(-1)
        sums = np.clip(pairs, -32768, 32767).sum(-1) - 128 * x.sum(-1)
        return (sums * scales).sum(-1).astype(np.float32)


@caught_by("matmul/Q4_K/token-counts")
class OneWrongBit(ReferenceBackend):
    def load_matrix(self, tensor):
        data = tensor.data.copy()
        data[-1] ^= 1
        return replace(tensor, data=data)


@caught_by("matmul/F16/token-counts")
class SkipsTheLastTile(ReferenceBackend):
    def matmul(self, x, weight, bias=None):
        y = super().matmul(x, weight, bias)
        y[:, y.shape[1] // 16 * 16 :] = 0
        return y


@caught_by("matmul/F16/zero-huge-and-nan")
class HalfPrecisionActivations(ReferenceBackend):
    def matmul(self, x, weight, bias=None):
        return super().matmul(x.astype(np.float16).astype(np.float32), weight, bias)


@caught_by("matmul/F32/batch-invariant")
class SumsDifferentlyForOneToken(ReferenceBackend):
    batch_invariant = True

    def matmul(self, x, weight, bias=None):
        products = x[:, None] * dequantize(weight)
        return products.sum(-1) if len(x) > 1 else products[..., ::-1].cumsum(-1)[..., -1]


@caught_by("attend/f16/several-sequences")
class WrongKvHead(ReferenceBackend):
    def attend(self, q, cache, batch, scale, sinks=None):
        order = np.argsort(np.arange(q.shape[1]) % cache.spec.n_kv_heads, kind="stable")
        return super().attend(q[:, order], cache, batch, scale)[:, np.argsort(order)]


@caught_by("attend/f16/window")
class WindowOneTooWide(ReferenceBackend):
    def new_cache(self, spec, n_pages):
        return super().new_cache(replace(spec, window=spec.window + 1), n_pages)


@caught_by("attend/f32/sinks")
class IgnoresSinks(ReferenceBackend):
    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, scale)


@caught_by("attend/f32/first-token")
class MultipliesUnusedSlotsByZero(ReferenceBackend):
    def attend(self, q, cache, batch, scale, sinks=None):
        return super().attend(q, cache, batch, scale) + 0 * cache.read(batch.slots[-1:] + 1)[1].sum()


@caught_by("attend/f32/700-keys")
class AssumesPagesAreInOrder(ReferenceBackend):
    def attend(self, q, cache, batch, scale, sinks=None):
        spans = [Span(span.start, span.length, sorted(span.pages)) for span in batch.spans]
        return super().attend(q, cache, Batch(spans, batch.tokens), scale)


@caught_by("record/F32/equals-eager")
class ReusesItsOutput(ReferenceBackend):
    def record(self, forward, max_tokens):
        run, out = super().record(forward, max_tokens), np.empty((max_tokens, 50), np.float32)

        def replay(batch):
            result = run(batch)
            out[: len(result)] = result
            return out[: len(result)]

        return replay


@caught_by("embed/F32/refuses")
class WrapsTokenIds(ReferenceBackend):
    def embed(self, table, batch):
        return dequantize(table.take_rows(batch.tokens % table.shape[0]))


@caught_by("route/ties")
class HigherExpertWinsTies(ReferenceBackend):
    def route(self, scores, k):
        routing = super().route(scores[:, ::-1], k)
        routing[:, 0] = scores.shape[1] - 1 - routing[:, 0]
        return routing


@caught_by("matmul_experts/Q4_0/token-counts")
class FirstExpertsBias(ReferenceBackend):
    def matmul_experts(self, x, weights, routing, bias=None):
        return super().matmul_experts(x, weights, routing) + np.float32(0 if bias is None else bias[0])


@caught_by("delta_rule/heads-of-32")
class GroupsHeadsAsAttentionDoes(ReferenceBackend):
    def delta_rule(self, q, k, v, *rest):
        group = v.shape[1] // k.shape[1]
        return super().delta_rule(q.repeat(group, axis=1), k.repeat(group, axis=1), v, *rest)


@caught_by("causal_conv/odd-sizes")
class KeepsOnlyTheLastState(ReferenceBackend):
    def causal_conv(self, x, kernel, state, batch):
        last = np.isin(range(batch.size), [rows[-1] for rows in batch.span_rows()])
        slots = {"state_in": batch.state_in, "state_out": np.where(last, batch.state_out, -1)}
        return super().causal_conv(x, kernel, state, Batch(batch.spans, batch.tokens, **slots))


@pytest.mark.parametrize("backend", FAULTS, ids=lambda backend: backend.__name__)
def test_a_wrong_backend_fails(backend):
    (case,) = conformance.cases(match=FAULTS[backend])
    with pytest.raises(conformance.Nonconforming, match=case.name):
        case.run(backend(1))
