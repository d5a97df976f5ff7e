"""The mistakes that engines and converters usually make, op by op. `causes` tries them.

To add one, yield it from the function for its op: a description, and how to compute the wrong result.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refllm.backends import Batch, Rope, Span
from refllm.backends.activations import ACTIVATIONS, GATES, sigmoid
from refllm.backends.batch import pages_for
from refllm.backends.ops import Ops
from refllm.engine.attention_maps import each_head, head_weights
from refllm.engine.hooks import Intermediate
from refllm.quant import PackedTensor, dequantize
from refllm.tools.diff.layouts import to_halves, to_pairs
from refllm.tools.diff.trace import Trace

ROPE_BASES = (1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)
EPSILONS = (0.0, 1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3)
F16_MAX = 65504
_OPS = Ops()

Make = Callable[[Intermediate], np.ndarray]


@dataclass(frozen=True)
class Mistake:
    text: str  # completes "it matches with ..."
    make: Make  # the op's result with the mistake, from the op's arguments
    family: str = ""  # mistakes that differ only in a number; the best one is listed


@dataclass(frozen=True)
class Evidence:
    """What the fault itself suggests."""

    trace: Trace
    position: int  # of the first wrong token
    theirs: np.ndarray | None  # the engine's result of this very op, if the trace has it
    spans_layers: bool  # each trial then runs many layers, so the rarer mistakes are left out


def mistakes_for(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    if tensor.op in _BY_OP:
        yield from _BY_OP[tensor.op](tensor, evidence)
    if tensor.op == "route":
        return
    if np.abs(tensor.values).max() > F16_MAX:
        yield Mistake(f"{_role(tensor)} overflowing half precision", _overflowed)
        yield Mistake(f"{_role(tensor)} clamped to half precision's range", _clamped)
    if evidence.theirs is not None and evidence.theirs.shape == tensor.values.shape:
        ours = tensor.values.astype(np.float64)
        factor = float(f"{np.vdot(evidence.theirs, ours) / np.vdot(ours, ours):.6g}")
        text = f"{_role(tensor)} multiplied by {factor:.4g}"
        yield Mistake(text, lambda tensor: tensor.values * np.float32(factor))


def _rope(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    x, _, rope = tensor._arguments
    pairs = len(rope.frequencies)
    exponents = -np.arange(pairs) / pairs
    own_base = _base_of(rope.frequencies)
    is_scaled = not np.allclose(rope.frequencies, own_base**exponents, rtol=1e-4, atol=0)

    def changed(**fields: Any) -> Make:
        return _with_argument(2, lambda rope: replace(rope, **fields))

    def rebased(base: float) -> Make:
        return changed(frequencies=rope.frequencies * (base / own_base) ** exponents)

    def at(positions: np.ndarray) -> Make:
        # A batch refuses position -1, so rotate one position too far, and then back by one.
        def make(tensor: Intermediate) -> np.ndarray:
            x, _, rope = tensor._arguments
            x = _OPS.rope(x, _fresh_batch(len(x), positions + 1), rope)
            back = replace(rope, frequencies=-rope.frequencies, magnitude=1.0)
            return _OPS.rope(x, _fresh_batch(len(x), np.ones_like(positions)), back)

        return make

    bases = set(ROPE_BASES) | {float(f"{own_base:.4g}")}
    if evidence.theirs is not None and len(x) > 1 and pairs > 1:
        bases |= {float(f"{_base_of(_angles(x[1], evidence.theirs[1], rope)):.{n}g}") for n in (3, 5)}
    for base in sorted(base for base in bases if 1 < base < math.inf):
        yield Mistake(f"RoPE base {base:.0f}", rebased(base), "base")
        if is_scaled:
            plain = changed(frequencies=base**exponents, magnitude=1.0)
            yield Mistake(f"RoPE base {base:.0f} and no RoPE scaling", plain, "base")
    pairing = "(2i, 2i + 1)" if rope.neox else "(i, i + n/2), as in NeoX"
    yield Mistake(f"the other RoPE pairing, {pairing}", changed(neox=not rope.neox))
    yield Mistake("RoPE rotating the other way", changed(frequencies=-rope.frequencies))
    yield Mistake("no RoPE", lambda tensor: tensor._arguments[0])
    for factor in (2, 4, 8):
        yield Mistake(f"linear RoPE scaling by {factor}", changed(frequencies=rope.frequencies / factor), "/")
    if rope.magnitude != 1:
        yield Mistake("no YaRN magnitude (attention factor)", changed(magnitude=1.0))
    for n in {x.shape[-1] // 2, x.shape[-1] // 4} - {pairs, 0}:
        partly = changed(frequencies=own_base ** (-np.arange(n) / n), axes=None)
        yield Mistake(f"RoPE on {2 * n} dimensions of each head", partly)

    positions = np.arange(len(x))
    decoded = positions >= len(evidence.trace.prompt)
    for shift, word in ((1, "high"), (-1, "low")):
        if evidence.theirs is not None:  # attention depends on relative positions, and hides this one
            yield Mistake(f"every position one too {word}", at(positions + shift))
        if decoded.any():
            yield Mistake(f"the decode steps' positions one too {word}", at(positions + shift * decoded))
    if decoded.any():
        yield Mistake("position 0 in every decode step", at(np.where(decoded, 0, positions)))


def _norm(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    x, weight, *_, own_eps = tensor._arguments
    last = len(tensor._arguments) - 1
    role = _role(tensor)
    epsilons = set(EPSILONS)
    if evidence.theirs is not None and tensor.op == "rms_norm" and evidence.theirs.shape == x.shape:
        squares = np.mean(np.square(x, dtype=np.float64), axis=-1)
        gain = np.sum(evidence.theirs * (x * weight), axis=-1) / np.sum(np.square(x * weight), axis=-1)
        smallest = squares.argmin()  # where eps matters most
        epsilons.add(float(f"{gain.flat[smallest] ** -2.0 - squares.flat[smallest]:.2g}"))
    for eps in sorted(eps for eps in epsilons if eps >= 0 and not math.isclose(eps, own_eps, rel_tol=1e-3)):
        yield Mistake(f"norm eps {eps:g}", _with_argument(last, _constant(eps)), "eps")
    yield Mistake("1 added to the norm's weight, as in Gemma", _with_argument(1, lambda weight: weight + 1))
    yield Mistake("the norm's weight lacking Gemma's + 1", _with_argument(1, lambda weight: weight - 1))
    yield Mistake(f"no weight in {role}", _with_argument(1, np.ones_like))
    yield Mistake(f"no {role}", lambda tensor: tensor._arguments[0])
    for text, other in _similar_weights(tensor, evidence):
        yield Mistake(text, _with_argument(1, _constant(dequantize(other))))
    if tensor.op == "layer_norm":
        yield Mistake(f"no bias in {role}", _with_argument(2, np.zeros_like))
        yield Mistake("RMSNorm for LayerNorm", _from(lambda x, w, b, eps: _OPS.rms_norm(x, w, eps) + b))
        return
    yield Mistake("LayerNorm for RMSNorm", _from(lambda x, w, eps: _OPS.layer_norm(x, w, 0, eps)))
    yield Mistake("eps outside the square root", _from(lambda x, w, eps: x / (_rms(x * x) + eps) * w))
    if np.square(x).max() > F16_MAX:
        overflowing = _from(lambda x, w, eps: x / _rms(np.where(x * x > F16_MAX, np.inf, x * x + eps)) * w)
        yield Mistake("the norm's squares overflowing half precision", overflowing)


def _matmul(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    weight = tensor._arguments[1]
    role = _role(tensor)
    bias_at = 2 if tensor.op == "matmul" else 3
    if len(tensor._arguments) > bias_at and tensor._arguments[bias_at] is not None:
        yield Mistake(f"no bias in {role}", _with_argument(bias_at, _constant(None)))
        yield Mistake(f"the bias of {role} added twice", _with_argument(bias_at, lambda bias: 2 * bias))
    for text, other in _similar_weights(tensor, evidence):
        yield Mistake(text, _with_argument(1, _constant(other)))
    if tensor.op != "matmul" or tensor.layer is None:
        return

    def transposed(x: np.ndarray, weight: PackedTensor, bias: np.ndarray | None = None) -> np.ndarray:
        return x @ dequantize(weight).reshape(weight.shape[::-1]) + (0 if bias is None else bias)

    def stored_transposed(x: np.ndarray, weight: PackedTensor, bias: np.ndarray | None = None) -> np.ndarray:
        return x @ dequantize(weight).T.reshape(weight.shape).T + (0 if bias is None else bias)

    if not evidence.spans_layers or weight.shape[0] == weight.shape[1]:
        yield Mistake(f"the weight of {role} transposed", _from(transposed), f"{role}.T")
    if not evidence.spans_layers and weight.shape[0] != weight.shape[1]:
        yield Mistake(f"the weight of {role} transposed in memory", _from(stored_transposed), f"{role}.T")
    head_dim = tensor._model.config.head_dim
    if role in ("attn_q", "attn_k") and weight.shape[0] % head_dim == 0 and head_dim % 2 == 0:
        text = 'the rows of Q and K in Hugging Face\'s order (a trace can say so: qk_order "hf")'
        yield Mistake(text, lambda tensor: to_halves(tensor.values, head_dim))
        text = "the rows of Q and K permuted once more, as llama's converter does"
        yield Mistake(text, lambda tensor: to_pairs(tensor.values, head_dim))


def _attend(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    q, cache, batch, scale, *_ = tensor._arguments
    n_tokens, n_heads, head_dim = q.shape
    n_kv_heads = cache.spec.n_kv_heads
    window = cache.spec.window
    scales = {"1": 1.0, "1/sqrt(Dh)": head_dim**-0.5, "1/Dh": 1 / head_dim}
    scales["1/sqrt(D)"] = tensor._model.config.width**-0.5
    for name, other in scales.items():
        if not math.isclose(other, scale):
            yield Mistake(f"an attention scale of {name}", _with_argument(3, _constant(other)), "scale")
    if tensor.weight:
        yield Mistake("no attention sinks", _with_argument(4, _constant(None)))
    if 1 < n_kv_heads < n_heads:
        text = "query head h reading KV head h % Hkv, not h // (H / Hkv)"
        yield Mistake(text, _attention(sources=np.arange(n_heads) % n_kv_heads * (n_heads // n_kv_heads)))
    if n_kv_heads > 1:
        yield Mistake("every query head reading KV head 0", _attention(sources=np.zeros(n_heads, int)))
    yield Mistake("K and V swapped in the cache", _attention(swapped=True))
    for other in {0, window - 1, window + 1, evidence.position} - {window, -1}:
        if other < n_tokens and (other or window):
            text = f"a sliding window of {other}" if other else "no sliding window"
            yield Mistake(text, _attention(ranges=batch.key_ranges(other)), "window")

    ranges = batch.key_ranges(window)
    n_prompt = len(evidence.trace.prompt)
    decoded = np.arange(n_tokens) >= n_prompt
    first, stop = ranges.T
    if batch.causal:
        yield Mistake("no causal mask", _attention(ranges=np.stack([first, np.maximum(stop, n_prompt)], 1)))
        ahead = np.where(decoded, stop, np.minimum(stop + 1, n_prompt))
        yield Mistake("each token seeing the next one", _attention(ranges=np.stack([first, ahead], 1)))
        behind = np.maximum(stop - 1, 1)
        yield Mistake("no token seeing itself", _attention(ranges=np.stack([first, behind], 1)))
    else:
        causal = np.stack([first, np.arange(1, n_tokens + 1)], 1)
        yield Mistake("a causal mask", _attention(ranges=causal))
    if decoded.any():
        late = np.stack([np.where(decoded, n_prompt, first), stop], 1)
        yield Mistake("decode steps that do not see the prompt", _attention(ranges=late))
    text = f"the key and value of position {evidence.position} missing from the cache"
    yield Mistake(text, _attention(lost=evidence.position))


def _attention(
    ranges: np.ndarray | None = None,
    sources: np.ndarray | None = None,
    swapped: bool = False,
    lost: int | None = None,
) -> Make:
    """Attention over other key `ranges` [T, 2], or with head h reading the KV head of head `sources[h]`."""

    def make(tensor: Intermediate) -> np.ndarray:
        q, cache, batch, scale, *rest = tensor._arguments
        sinks = rest[0] if tensor.weight else np.full(q.shape[1], -np.inf)
        seen = batch.key_ranges(cache.spec.window) if ranges is None else ranges
        cached = [(v, k) if swapped else (k, v) for _, _, k, v in each_head(cache, batch, q.shape[1])]
        heads = np.empty_like(tensor.values)
        for head in range(q.shape[1]):
            k, v = (each.copy() for each in cached[head if sources is None else sources[head]])
            if lost is not None:
                k[lost] = v[lost] = 0
            heads[:, head] = head_weights(q[:, head], k, seen, scale, sinks[head]) @ v
        return heads

    return make


def _glu(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def gated_by(activation: Callable[[np.ndarray], np.ndarray]) -> Make:
        return _from(lambda gate, up, *_: activation(gate) * up)

    for kind, activation in _ALL_ACTIVATIONS.items():
        yield Mistake(f"the activation {kind}", gated_by(activation), "activation")
    swapped = _from(lambda gate, up, kind="silu": GATES[kind](up, gate))
    yield Mistake("gate and up swapped", swapped, "gate and up")


def _activate(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def applying(activation: Callable[[np.ndarray], np.ndarray]) -> Make:
        return lambda tensor: activation(tensor._arguments[0])

    for kind, activation in _ALL_ACTIVATIONS.items():
        yield Mistake(f"the activation {kind}", applying(activation), "activation")


def _scale(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    yield Mistake(f"no scale in {_role(tensor)}", lambda tensor: tensor._arguments[0])


def _add(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    yield Mistake(f"no residual connection in {_role(tensor)}", lambda tensor: tensor._arguments[1])
    yield Mistake(f"nothing added to the residual in {_role(tensor)}", lambda tensor: tensor._arguments[0])


def _look_up(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def shifted(shift: int) -> Make:
        def make(table: PackedTensor, batch: Batch, rows: Any = lambda batch: batch.tokens) -> np.ndarray:
            return dequantize(table.take_rows((rows(batch) + shift) % table.shape[0]))

        return _from(make)

    for shift, word in ((1, "high"), (-1, "low")):
        yield Mistake(f"the rows of {_role(tensor)} one too {word}", shifted(shift))


def _route(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    def weighted(weights_of: Callable[[np.ndarray], np.ndarray], normalize: bool = False) -> Make:
        def make(tensor: Intermediate) -> np.ndarray:
            experts = tensor.values[:, 0]
            weights = np.take_along_axis(weights_of(tensor._arguments[0]), experts.astype(int), axis=1)
            return np.stack([experts, weights / weights.sum(1, keepdims=True) if normalize else weights], 1)

        return make

    def softmax(scores: np.ndarray) -> np.ndarray:
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    yield Mistake("expert weights that are not renormalized after the top k", weighted(softmax))
    yield Mistake("sigmoid expert weights", weighted(sigmoid))
    yield Mistake("normalized sigmoid expert weights", weighted(sigmoid, normalize=True))
    yield Mistake("equal expert weights", weighted(np.ones_like, normalize=True))


def _recurrent(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake]:
    n_prompt = len(evidence.trace.prompt)
    n_tokens = len(tensor.values)

    def forgetting(tensor: Intermediate) -> np.ndarray:
        values = tensor.values.copy()
        n_inputs = len(tensor.inputs)  # the activations come first
        for t in range(n_prompt, n_tokens):
            rest = (_fresh_batch(1) if isinstance(x, Batch) else x for x in tensor._arguments[n_inputs:])
            values[t] = getattr(_OPS, tensor.op)(*(x[t, None] for x in tensor._arguments[:n_inputs]), *rest)
        return values

    if n_prompt < n_tokens:
        yield Mistake(f"the state of {tensor.op} lost before each decode step", forgetting)
    if tensor.op == "causal_conv":
        yield Mistake("the convolution's kernel reversed", _with_argument(1, lambda kernel: kernel[::-1]))
    elif (group := tensor._arguments[2].shape[1] // tensor._arguments[1].shape[1]) > 1:
        grouped = _from(lambda q, k, *rest: _OPS.delta_rule(q.repeat(group, 1), k.repeat(group, 1), *rest))
        yield Mistake("value head h reading key head h // (Hv / Hk), not h % Hk", grouped)


_BY_OP = {
    "rope": _rope,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "matmul": _matmul,
    "matmul_experts": _matmul,
    "attend": _attend,
    "swiglu": _glu,
    "glu": _glu,
    "activate": _activate,
    "scale": _scale,
    "add": _add,
    "embed": _look_up,
    "look_up": _look_up,
    "route": _route,
    "causal_conv": _recurrent,
    "delta_rule": _recurrent,
}
_ALL_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **ACTIVATIONS,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "quick gelu": lambda x: x * sigmoid(1.702 * x),
    "left out": lambda x: x,
}


def _from(function: Callable[..., np.ndarray]) -> Make:
    """Another function of the op's arguments."""
    return lambda tensor: function(*tensor._arguments)


def _with_argument(index: int, change: Callable[[Any], Any]) -> Make:
    """The same op, with one argument changed."""

    def make(tensor: Intermediate) -> np.ndarray:
        arguments = list(tensor._arguments)
        arguments[index] = change(arguments[index])
        return getattr(_OPS, tensor.op)(*arguments)

    return make


def _constant(value: Any) -> Callable[[Any], Any]:
    return lambda _: value


def _role(tensor: Intermediate) -> str:
    """Its name without the layer, so that a mistake in every layer is one mistake."""
    return re.sub(r"^blk\.\d+\.", "", tensor.name)


def _similar_weights(tensor: Intermediate, evidence: Evidence) -> Iterator[tuple[str, PackedTensor]]:
    """Weights of the same shape that the op's own could be mixed up with, and how to say so."""
    tensors = tensor._model.weights.tensors
    own = tensors.get(tensor.weight or "")
    if own is None or own.shape != tensor._arguments[1].shape:  # it is a part of a fused tensor
        return
    role = _role(tensor)
    prefix = "" if tensor.layer is None else f"blk.{tensor.layer}."
    for name, other in tensors.items():
        stem = name.removeprefix(prefix).removesuffix(".weight")
        is_sibling = name.startswith(prefix) and name.endswith(".weight") and "." not in stem
        if is_sibling and other is not own and other.shape == own.shape:
            if evidence.theirs is None:  # else only one of the two is seen to be wrong
                yield "the weights of {} and {} swapped".format(*sorted((stem, role))), other
            if not evidence.spans_layers:
                yield f"the weight of {stem} in {role}", other
    if tensor.layer is not None and not evidence.spans_layers:
        for step, word in ((-1, "previous"), (1, "next")):
            other = tensors.get(f"blk.{tensor.layer + step}.{role}.weight", own)
            if other is not own and other.shape == own.shape:
                yield f"the {word} layer's weight in {role}", other


def _fresh_batch(size: int, positions: np.ndarray | None = None) -> Batch:
    """The start of a sequence, with no recurrent state to read or write."""
    return Batch([Span(0, size, range(pages_for(size)))], [0] * size, positions=positions)


def _angles(before: np.ndarray, after: np.ndarray, rope: Rope) -> np.ndarray:
    """The angle by which each pair of one token's heads [H, Dh] was rotated. -> [pairs]"""
    pairs = len(rope.frequencies)
    first = np.arange(pairs) if rope.neox else 2 * np.arange(pairs)
    second = first + (pairs if rope.neox else 1)
    old, new = (x[:, first].astype(np.float64) + 1j * x[:, second] for x in (before, after))
    return np.angle(np.sum(new * old.conj(), axis=0))


def _base_of(frequencies: np.ndarray) -> float:
    """From the first two pairs, which the scalings for long contexts leave in proportion."""
    return float(np.abs(frequencies[0] / frequencies[1]) ** len(frequencies)) if len(frequencies) > 1 else 1e4


def _rms(squares: np.ndarray) -> np.ndarray:
    return np.sqrt(squares.mean(axis=-1, keepdims=True))


def _overflowed(tensor: Intermediate) -> np.ndarray:
    return np.where(np.abs(tensor.values) > F16_MAX, np.copysign(np.inf, tensor.values), tensor.values)


def _clamped(tensor: Intermediate) -> np.ndarray:
    return np.clip(tensor.values, -F16_MAX, F16_MAX)
