"""What a trace holds and what it leaves out, from a pass of the reference that it does not affect."""

import difflib
from collections.abc import Iterable

import numpy as np

from refllm.engine.hooks import Intermediate
from refllm.errors import InvalidInputError
from refllm.tools.diff.report import Check
from refllm.tools.diff.trace import UNTRACED, Trace

ACROSS_TOKENS = ("attend", "causal_conv", "delta_rule", "selective_scan")
# Ops whose errors are worth simulating.
SUMMING = ("matmul", "matmul_experts", "matmul_heads", *ACROSS_TOKENS)


class Survey:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.ops: dict[str, str] = {}  # of every intermediate, by name
        self.covers: dict[str, tuple[str, ...]] = {}  # the unseen intermediates behind each one
        self.drift: dict[str, float] = {}  # the accumulated error of those that the trace holds

    def watch(self, tensor: Intermediate) -> None:
        name = tensor.name
        self.ops[name] = tensor.op
        unseen = [each for each in tensor.inputs if each not in self.trace.tensors and each in self.covers]
        covered = (earlier for each in unseen for earlier in (*self.covers[each], each))
        self.covers[name] = tuple(dict.fromkeys(covered))
        if name in self.trace.tensors:
            ours = tensor.values[self.trace.rows_of(name)].astype(np.float64)
            gap = np.linalg.norm(self.trace.like(name, ours) - ours)
            self.drift[name] = float(gap / (np.linalg.norm(ours) + 1e-30))

    def refuse_unknown_names(self) -> None:
        """A misspelt name would otherwise pass unchecked."""
        known = {*self.ops, UNTRACED} if "logits" in self.trace.tensors else set(self.ops)
        if unknown := [name for name in self.trace.tensors if name not in known]:
            close = difflib.get_close_matches(unknown[0], self.ops, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidInputError(f"the trace has {unknown[0]!r}, which this model does not compute{hint}")

    def after_gaps(self) -> set[str]:
        """The trace's tensors that follow an unseen matmul or attention, or a row of other weights."""
        ops = (*SUMMING, "embed", "look_up") if self.trace.weights == "original" else SUMMING
        return {
            name
            for name, covered in self.covers.items()
            if name in self.trace.tensors and any(self.ops[each] in ops for each in covered)
        }

    def missed_by(self, checks: Iterable[Check]) -> tuple[str, ...]:
        judged = {name for check in checks for name in (check.name, *check.covers)}
        return tuple(name for name in self.ops if name not in judged)
