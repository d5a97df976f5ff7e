"""Read or replace the tensors inside a forward pass. Counterpart: llama.cpp's `cb_eval`.

The forward pass knows nothing of hooks. It does everything through `ops`, so a proxy for `ops` sees every op,
and names each result after the weight that made it or after its input: `blk.3.attn_q`, then
`blk.3.attn_q.rope`. Without hooks there is no proxy, and so no cost.
"""

import copy
import logging
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import numpy as np

from refllm.backends import Backend, Batch, Ops, Span
from refllm.backends.batch import pages_for
from refllm.backends.ops import Tensor
from refllm.engine.attention_maps import apply_attention_map, attention_map
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.models import Model
from refllm.models.vision import VisionEncoder
from refllm.models.vision.encoding import Step

logger = logging.getLogger(__name__)

MOVES = ("columns", "select", "given")  # these compute nothing, so their results keep the name of their input
ROUTERS = ("route", "route_by")  # the result of either is named "route"
ONE_PER_LAYER = ("attend", "delta_rule", "selective_scan", "mix")  # named after the op alone


@dataclass(frozen=True)
class Intermediate:
    """One op's result, as a hook receives it."""

    name: str
    op: str
    layer: int | None  # None before the first layer and after the last
    values: np.ndarray = field(repr=False)  # float32 [T, ...]; a read-only copy that the hook may keep
    positions: np.ndarray = field(repr=False)  # [T]: each row's index in its sequence
    inputs: tuple[str, ...]  # the intermediates that it was computed from
    weight: str | None  # the name in the model file of the weight that the op used
    _arguments: tuple[Any, ...] = field(repr=False)
    _model: Model = field(repr=False)
    # [T]: each row's prompt, as its index in the list that was given
    sequences: np.ndarray = field(repr=False, kw_only=True, default_factory=lambda: np.zeros(0, int))

    def logits(self) -> np.ndarray:
        """What the model would predict if these hidden states [T, D] were its last layer's. -> [T, V]"""
        model = self._model
        size = len(self.values)
        if isinstance(model, VisionEncoder):
            raise InvalidInputError(f"{self.name} is inside the vision encoder, which predicts no tokens")
        if self.values.shape[1:] != (model.config.width,):
            raise InvalidInputError(f"{self.name} has shape {self.values.shape}, not that of hidden states")
        if model.layer_range.stop < model.config.n_layers:
            raise UnsupportedError("logits() needs the whole model on one backend")
        if not size:
            return np.empty((0, model.config.n_vocab), np.float32)
        ops = model.weights.backend
        batch = Batch([Span(0, size, range(pages_for(size)))], [0] * size)
        return ops.to_numpy(model.head(ops, ops.from_numpy(self.values.copy()), batch))


@dataclass(eq=False)
class Hook:
    """Calls `function` for each intermediate whose name fits the pattern. What it returns takes its place."""

    pattern: str  # with * and ? and [0-5], as for file names
    function: Callable[[Intermediate], np.ndarray | None]
    _matched: bool | None = field(default=None, init=False, repr=False)  # None until a pass runs

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str) or not callable(self.function):
            raise InvalidInputError('a hook takes a pattern such as "blk.*.out", and then a function')

    @property
    def sees_images(self) -> bool:
        """Only a pattern that starts as their names do runs a vision encoder op by op."""
        return self.pattern.startswith(("v.", "mm."))

    def wants(self, name: str) -> bool:
        by_chance = name.endswith(".weights") and not self.pattern.endswith("weights")  # those are costly
        wanted = fnmatchcase(name, self.pattern) and not by_chance
        self._matched = self._matched or wanted
        return wanted

    def warn_if_unmatched(self) -> None:
        if self._matched is False:
            logger.warning('the hook on %r matched no intermediate; one on "*" sees every name', self.pattern)


def run_hooked(
    model: Model,
    hooks: Sequence[Hook],
    forward: Callable[[Model, Ops, Batch], Tensor],
    batch: Batch,
    sequences: Sequence[int],
) -> np.ndarray:
    """One pass, op by op, on the model's backend."""
    watcher = _Watcher(model, hooks, batch, sequences)
    watched = copy.copy(model)
    watched.layer = partial(watcher.run_layer, partial(type(model).layer, watched))  # type: ignore[method-assign]
    watched.head = partial(watcher.run_head, partial(type(model).head, watched))  # type: ignore[method-assign]

    def run(_: Ops, batch: Batch) -> Tensor:
        return watcher.finish(forward(watched, cast(Ops, watcher), batch)).tensor

    return Backend.record(model.weights.backend, run, batch.size)(batch)


def run_hooked_encoder(
    hooks: Sequence[Hook], prompt_index: int, encoder: VisionEncoder, step: Step, batch: Batch
) -> np.ndarray:
    """One step of a vision encoder, op by op."""
    watcher = _Watcher(cast(Model, encoder), hooks, batch, [prompt_index] * len(batch.spans), prefix="v.")
    watched = copy.copy(encoder)
    watched.layer = partial(watcher.run_layer, partial(type(encoder).layer, watched))  # type: ignore[method-assign]

    def run(_: Ops, batch: Batch) -> Tensor:
        return watcher.finish(step.run(watched, cast(Ops, watcher), batch), step.result).tensor

    return Backend.record(encoder.weights.backend, run, batch.size)(batch)


@dataclass(eq=False)
class _Named:
    """A backend's tensor, and where it came from."""

    watcher: "_Watcher"
    tensor: Tensor
    name: str
    stem: str  # the last weight on its way, after which later results are named

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def reshape(self, *shape: int) -> "_Named":
        return replace(self.watcher.finish(self), tensor=self.tensor.reshape(*shape))

    def __add__(self, other: "_Named") -> "_Named":
        return self.watcher.run("add", self, other)


class _Watcher:
    """The proxy for `ops`. A result is shown when the next step begins, so a layer's last can be renamed."""

    def __init__(
        self, model: Model, hooks: Sequence[Hook], batch: Batch, sequences: Sequence[int], prefix: str = ""
    ) -> None:
        self._model = model
        self._prefix = prefix  # of names that no weight gives
        self._backend = model.weights.backend
        self._hooks = hooks
        self._batch = batch
        loaded = model.weights.loaded.items()
        self._weight_names = {id(weight): name for name, weight in loaded if not isinstance(weight, float)}
        self._sequences = np.take(sequences, batch.span_of)
        self._rows = np.arange(batch.size)  # of the batch, that `select` has left
        self._layer: int | None = None
        self._layer_input = ""
        self._stored: tuple[str, ...] = ()  # the keys and values that last went into the KV cache
        self._uses = Counter[str]()  # of each name; a repeated one gets a number
        self._waiting: tuple[_Named, Intermediate] | None = None

    def __getattr__(self, op: str) -> Any:
        return partial(self.run, op)

    def run_layer(self, layer: Callable[..., _Named], ops: Ops, index: int, x: _Named, *rest: Any) -> _Named:
        self._layer_input = self.finish(x).name
        self._layer = index
        result = self.finish(layer(ops, index, x, *rest), f"{self._prefix}blk.{index}.out")
        self._layer = None
        return result

    def run_head(self, head: Callable[..., _Named], *arguments: Any) -> _Named:
        return self.finish(head(*arguments), "logits")

    def finish(self, x: Any, name: str | None = None) -> Any:
        """Show the result that is waiting, under `name` if that result is x. Returns x."""
        if self._waiting:
            result, about = self._waiting
            self._waiting = None
            if name and result is x:
                result.name = result.stem = name
            values = self._show(
                replace(about, name=result.name), lambda: self._backend.to_numpy(result.tensor)
            )
            if values is not None:
                result.tensor = self._backend.from_numpy(values)
        return x

    def run(self, op: str, *arguments: Any, **options: Any) -> Any:
        self.finish(None)
        given = (*arguments, *options.values())
        inputs = [x for x in given if isinstance(x, _Named)]
        weight = next((self._weight_names[id(x)] for x in given if id(x) in self._weight_names), None)
        name, stem = self._name(op, inputs, weight)
        sources = tuple(x.name for x in inputs) + (self._stored if op == "attend" else ())
        plain = tuple(map(_plain, given))
        about = Intermediate(
            name, op, self._layer, np.empty(0), self._batch.indices[self._rows], sources, weight, plain,
            self._model, sequences=self._sequences[self._rows],
        )  # fmt: skip

        result = self._attend_by_map(about) if op == "attend" else None
        if result is None:
            compute = operator.add if op == "add" else getattr(self._backend, op)
            result = compute(*map(_plain, arguments), **{key: _plain(x) for key, x in options.items()})
        if op == "store":
            self._stored = sources
        elif op == "select":
            self._rows = self._batch.outputs
        if not isinstance(result, self._backend.tensor_type) or op == "to_numpy":
            return result
        named = _Named(self, result, name, stem)
        if op not in MOVES:
            self._waiting = named, about
        return named

    def _name(self, op: str, inputs: list[_Named], weight: str | None) -> tuple[str, str]:
        prefix = self._prefix + ("" if self._layer is None else f"blk.{self._layer}.")
        if op in MOVES and inputs:
            return inputs[0].name, inputs[0].stem
        if op in ROUTERS:
            name = stem = prefix + "route"
        elif op in ONE_PER_LAYER or not (inputs or weight):
            name = stem = prefix + op
        elif weight:
            tied = op == "matmul" and weight == "token_embd.weight"
            whole = weight.endswith(".scale")  # or it would be named as its matrix is
            name = stem = "output" if tied else weight if whole else weight.rpartition(".")[0]
        elif op == "add" and self._layer is not None and self._layer_input in [x.name for x in inputs]:
            name = stem = prefix + "mid"
        else:  # Q and K are called the same, with or without a norm before the rotation
            stem = inputs[0].stem.removesuffix("_norm") if op == "rope" else inputs[0].stem
            name = f"{stem}.{'glu' if op == 'swiglu' else op}"
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}.{self._uses[name]}", stem

    def _attend_by_map(self, about: Intermediate) -> Tensor | None:
        """No kernel ever holds attention's weights, so they are worked out here if a hook asks for them."""
        q, cache, batch, *rest = about._arguments
        sinks = None if about.weight is None else self._model.weights.tensors[about.weight]
        weights = self._show(
            replace(about, name=about.name + ".weights"),
            lambda: attention_map(self._backend.to_numpy(q), cache, batch, rest[0], sinks),
        )
        return (
            None if weights is None else self._backend.from_numpy(apply_attention_map(weights, cache, batch))
        )

    def _show(self, about: Intermediate, read: Callable[[], np.ndarray]) -> np.ndarray | None:
        """Call the hooks that want it, each on what the one before left. Returns the replacement, if any."""
        values = None
        replaced = False
        for hook in self._hooks:
            if hook.wants(about.name):
                values = np.array(read()) if values is None else values
                values.flags.writeable = False
                answer = hook.function(shown := replace(about, values=values))
                if answer is not None and answer is not values:
                    values = _checked(answer, shown)
                    replaced = True
        return np.array(values) if replaced else None


def _plain(x: Any) -> Any:
    return x.tensor if isinstance(x, _Named) else x


def _checked(answer: Any, old: Intermediate) -> np.ndarray:
    if np.shape(answer) != old.values.shape:
        raise InvalidInputError(
            f"a hook on {old.name} must return None or an array of shape {old.values.shape}, "
            f"not {type(answer).__name__} of shape {np.shape(answer)}"
        )
    values = np.array(answer, np.float32, order="C")
    if old.op in ROUTERS:  # kernels use these numbers as addresses
        experts = np.sort(values[:, 0])
        if not np.isin(experts, range(old._arguments[0].shape[1])).all() or not np.diff(experts).all():
            raise InvalidInputError(f"a hook on {old.name} must give each token different experts that exist")
    return values
