"""The mistakes that engines and converters usually make, op by op. `causes` tries them.

To add one, yield it from the function for its op: a description, and how to compute the wrong result.
"""

from collections.abc import Callable, Iterator

import numpy as np

from refllm.engine.hooks import ROUTERS, Intermediate
from refllm.tools.diff.mistakes.attention import attention_mistakes
from refllm.tools.diff.mistakes.feed_forward import (
    activation_mistakes,
    glu_mistakes,
    route_by_mistakes,
    router_mistakes,
)
from refllm.tools.diff.mistakes.linear import (
    look_up_mistakes,
    matmul_mistakes,
    residual_mistakes,
    scale_mistakes,
)
from refllm.tools.diff.mistakes.mistake import F16_MAX, Evidence, Make, Mistake, WrongNumber, role_of
from refllm.tools.diff.mistakes.norms import norm_mistakes
from refllm.tools.diff.mistakes.recurrent import recurrent_mistakes
from refllm.tools.diff.mistakes.rope import rope_mistakes

__all__ = ["Evidence", "Make", "Mistake", "WrongNumber", "mistakes_for"]

# In a gap, a factor in most other ops has the same effect as one in these, or in attention's scale.
BRANCH_OUTPUTS = ("attn_output", "ffn_down")
_BY_OP: dict[str, Callable[[Intermediate, Evidence], Iterator[Mistake | WrongNumber]]] = {
    "rope": rope_mistakes,
    "rms_norm": norm_mistakes,
    "layer_norm": norm_mistakes,
    "matmul": matmul_mistakes,
    "matmul_experts": matmul_mistakes,
    "matmul_heads": matmul_mistakes,
    "attend": attention_mistakes,
    "swiglu": glu_mistakes,
    "glu": glu_mistakes,
    "activate": activation_mistakes,
    "scale": scale_mistakes,
    "add": residual_mistakes,
    "embed": look_up_mistakes,
    "look_up": look_up_mistakes,
    "route": router_mistakes,
    "route_by": route_by_mistakes,
    "causal_conv": recurrent_mistakes,
    "delta_rule": recurrent_mistakes,
    "selective_scan": recurrent_mistakes,
}


def mistakes_for(tensor: Intermediate, evidence: Evidence) -> Iterator[Mistake | WrongNumber]:
    if tensor.op in _BY_OP:
        yield from _BY_OP[tensor.op](tensor, evidence)
    if tensor.op in ROUTERS:
        return
    if np.abs(tensor.values).max() > F16_MAX:
        yield Mistake(f"{role_of(tensor)} overflowing half precision", _overflowed)
        yield Mistake(f"{role_of(tensor)} clamped to half precision's range", _clamped)
    times = f"{role_of(tensor)} multiplied by {{:.4g}}"
    if evidence.theirs is not None and evidence.theirs.shape == tensor.values.shape:
        ours = tensor.values.astype(np.float64)
        factor = float(np.vdot(evidence.theirs, ours) / np.vdot(ours, ours))
        yield Mistake(times.format(factor), _multiplied(factor))
    elif role_of(tensor) in BRANCH_OUTPUTS:
        yield WrongNumber(times, _multiplied, 1.0)


def _multiplied(factor: float) -> Make:
    return lambda tensor: tensor.values * np.float32(factor)


def _overflowed(tensor: Intermediate) -> np.ndarray:
    return np.where(np.abs(tensor.values) > F16_MAX, np.copysign(np.inf, tensor.values), tensor.values)


def _clamped(tensor: Intermediate) -> np.ndarray:
    return np.clip(tensor.values, -F16_MAX, F16_MAX)
