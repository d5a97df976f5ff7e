"""Cut a forward pass into parts that a GPU and the host run by turns, each recorded on its own backend.

The pass is traced once, as a list of ops. An op goes to the host if its weight is there, and so does what
follows it while the result still has a row for each expert. Counterpart: `ggml_backend_sched`.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from refllm.backends.batch import Batch
from refllm.backends.interface import Forward, Program
from refllm.backends.kernel_backend import KernelBackend
from refllm.backends.kernel_ops import KernelOps, n_tokens
from refllm.backends.recording import Buffer, TapeTensor, Workspace
from refllm.backends.tape import NotRecordable, Tape

GPU, HOST = 0, 1  # the remainder of a part's number by 2
BETWEEN_EXPERTS = ("columns", "glu", "swiglu", "activate", "hadamard", "mix")
THE_BATCH = object()  # stands for it among an op's arguments
RETURN = "return"  # the last step, which is no op


@dataclass(frozen=True, eq=False)
class OnHost:
    """A weight that the host's backend loaded."""

    weight: Any
    shape: tuple[int, ...]


class Value(NamedTuple):
    """An op's result, as another op takes it."""

    buffer: Buffer  # only names it
    row_shape: tuple[int, ...]


class Step(NamedTuple):
    op: str
    arguments: list[Any]
    options: dict[str, Any]
    result: Buffer | None


@dataclass
class Part:
    """Values come and go as rows of floats, one for each token. Those that go are laid side by side."""

    steps: list[Step] = field(default_factory=list)
    inputs: dict[Buffer, int] = field(default_factory=dict)  # each with its width
    outputs: dict[Buffer, int] = field(default_factory=dict)

    def forward(self, rows: dict[Buffer, np.ndarray], ops: Any, batch: Batch) -> TapeTensor:
        """At each replay, `rows` must hold the inputs."""
        tensors = {buffer: _read(ops, batch, rows, buffer, width) for buffer, width in self.inputs.items()}

        def resolved(argument: Any) -> Any:
            if isinstance(argument, Value):
                return tensors[argument.buffer].reshape(-1, *argument.row_shape)
            if isinstance(argument, OnHost):
                return argument.weight
            return batch if argument is THE_BATCH else argument

        for op, arguments, options, result in self.steps:
            if op == RETURN:
                return resolved(arguments[0])
            x = getattr(ops, op)(*map(resolved, arguments), **{k: resolved(v) for k, v in options.items()})
            if result:
                tensors[result] = x
        return reduce(ops.concat, [tensors[one].reshape(-1, width) for one, width in self.outputs.items()])


def record_by_turns(gpu: KernelBackend, host: KernelBackend, forward: Forward, max_tokens: int) -> Program:
    """Raises `NotRecordable` if the pass cannot be traced."""
    parts: dict[int, Part] = {}
    Tape(gpu, lambda ops, batch: _Tracer(parts, ops, batch).trace(forward), 1, 1)  # it knows the shapes
    if len(parts) == 1:
        return gpu.record(forward, max_tokens)
    rows: dict[Buffer, np.ndarray] = {}  # on their way between parts
    last_reader = {buffer: number for number in sorted(parts) for buffer in parts[number].inputs}
    workspaces = Workspace(), Workspace()  # or each layer would have one of its own
    turns = []
    for number, part in sorted(parts.items()):
        side = number % 2
        program = (gpu, host)[side].record(partial(part.forward, rows), max_tokens, workspaces[side])
        spent = [buffer for buffer in part.inputs if last_reader[buffer] == number]
        turns.append((program, part.outputs, spent))
    lock = threading.Lock()

    def run(batch: Batch) -> np.ndarray:
        with lock:
            for program, outputs, spent in turns:
                result = program(batch)
                start = 0
                for buffer, width in outputs.items():
                    rows[buffer] = result[:, start : start + width]
                    start += width
                for buffer in spent:
                    del rows[buffer]
            return result

    return run


class _Tracer:
    """The `ops` of a traced pass. Each side's ops keep their order, and join the earliest part they can."""

    def __init__(self, parts: dict[int, Part], recorder: Any, batch: Batch) -> None:
        self._parts = parts
        self._recorder = recorder
        self._batch = batch
        self._made_in: dict[Buffer, int] = {}
        self._latest = [GPU, HOST]  # the number of each side's part

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._run, op)

    def trace(self, forward: Forward) -> TapeTensor:
        result = forward(self, self._batch)  # type: ignore[arg-type]
        self._add_step(GPU, RETURN, (result,), {}, None)
        return result

    def _run(self, op: str, *arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        has_host_weight = any(isinstance(x, OnHost) for x in given)
        if has_host_weight:
            result = self._recorder.new(*_result_shape(op, *arguments))
        else:
            result = getattr(self._recorder, op)(*arguments, **options)
        buffer = None if result is None else result.buffer
        if buffer not in self._made_in:  # else the recorder has reused a result
            follows_experts = op in BETWEEN_EXPERTS and any(map(self._is_from_each_expert, given))
            self._add_step(
                HOST if has_host_weight or follows_experts else GPU, op, arguments, options, buffer
            )
        return None if result is None else replace(result, ops=self)  # so that `+` comes here

    def _add_step(
        self, side: int, op: str, arguments: tuple, options: dict[str, Any], result: Buffer | None
    ) -> None:
        inputs = [x for x in (*arguments, *options.values()) if self._is_result(x)]
        number = max([self._latest[side], *(self._made_in[x.buffer] for x in inputs)])
        if number % 2 != side:
            number += 1
        self._latest[side] = number
        part = self._parts.setdefault(number, Part())
        for x in inputs:
            if self._made_in[x.buffer] != number:
                if x.shape[0] is not self._recorder.count(self._batch, n_tokens):
                    raise NotRecordable
                part.inputs[x.buffer] = self._parts[self._made_in[x.buffer]].outputs[x.buffer] = x.width
        named = {name: self._stored(x) for name, x in options.items()}
        part.steps.append(Step(op, list(map(self._stored, arguments)), named, result))
        if result:
            self._made_in[result] = number

    def _stored(self, argument: Any) -> Any:
        if self._is_result(argument):
            return Value(argument.buffer, argument.shape[1:])
        return THE_BATCH if argument is self._batch else argument

    def _is_result(self, x: Any) -> bool:
        return isinstance(x, TapeTensor) and x.buffer in self._made_in

    def _is_from_each_expert(self, x: Any) -> bool:
        return self._is_result(x) and self._made_in[x.buffer] % 2 == HOST and len(x.shape) == 3


def _result_shape(op: str, x: TapeTensor, *others: Any) -> tuple[Any, ...]:
    """The host's recorder checks the arguments later."""
    if op == "scale_experts":
        return x.shape
    if op != "matmul_experts" or len(others) < 2:
        raise NotRecordable
    weights, routing = others[:2]
    return x.shape[0], routing.shape[-1], weights.shape[1]


def _read(
    ops: KernelOps, batch: Batch, rows: dict[Buffer, np.ndarray], buffer: Buffer, width: int
) -> TapeTensor:
    return ops.read(batch, lambda _: rows[buffer], ops.count(batch, n_tokens), width, dtype=np.float32)
