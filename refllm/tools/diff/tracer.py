"""Make a trace of a model that is written in PyTorch or NumPy. docs/tracing.md shows how."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from refllm.errors import InvalidInputError
from refllm.tools.diff.trace import Trace

Values = TypeVar("Values")
_HALVES = {"float16": "F16", "bfloat16": "BF16"}


class Tracer:
    """Collects one sequence's tensors by name. The options are those of `Trace`."""

    def __init__(
        self,
        engine: str = "the traced model",
        *,
        cache_type: str = "f16",
        qk_order: str = "gguf",
        weights: str = "file",
    ) -> None:
        self._options: dict[str, Any] = {
            "engine": engine, "cache_type": cache_type, "qk_order": qk_order, "weights": weights
        }  # fmt: skip
        self._parts: dict[str, list[np.ndarray]] = {}
        self._stored_as: dict[str, str] = {}

    def add(self, name: str, values: Values) -> Values:
        """Copy an array or tensor, and return it. Its values must lie token by token, as in [1, T, ...].

        Adding to the same name again appends the tokens of the next pass.
        """
        array: Any = values
        if dtype := _HALVES.get(str(getattr(array, "dtype", "")).removeprefix("torch.")):
            self._stored_as[name] = dtype
        if hasattr(array, "detach"):
            array = array.detach().float().cpu().numpy()
        self._parts.setdefault(name, []).append(np.array(array, np.float32, order="C").reshape(-1))
        return values

    @contextmanager
    def watch(
        self, model: Any, outputs: Mapping[str, str], inputs: Mapping[str, str] | None = None
    ) -> Iterator[None]:
        """Add what a `torch.nn.Module`'s submodules return, and are given, while the block runs.

        Both mappings go from a submodule's name to a tensor's. A `*` in them stands for a layer's number.
        """
        modules = dict(model.named_modules())
        with ExitStack() as hooks:
            for module, name in _matches(modules, inputs or {}):
                hook = module.register_forward_pre_hook(partial(self._add_input, name), with_kwargs=True)
                hooks.callback(hook.remove)
            for module, name in _matches(modules, outputs):
                hooks.callback(module.register_forward_hook(partial(self._add_output, name)).remove)
            yield

    def trace(self, tokens: Sequence[int] | Any, n_prompt: int | None = None) -> Trace:
        """`tokens` are the ids of all passes so far, of which the first `n_prompt` ran together."""
        ids = np.ravel(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
        tensors = {}
        for name, parts in self._parts.items():
            values = np.concatenate(parts)
            if not len(ids) or len(values) % len(ids):
                raise InvalidInputError(
                    f"{name} has {len(values)} values from {len(parts)} calls, "
                    f"which is not the same number for each of {len(ids)} tokens"
                )
            tensors[name] = values.reshape(len(ids), -1)
        return Trace(ids, tensors, n_prompt, stored_as=dict(self._stored_as), **self._options)

    def save(
        self, path: str | os.PathLike[str], tokens: Sequence[int] | Any, n_prompt: int | None = None
    ) -> None:
        self.trace(tokens, n_prompt).save(path)

    def _add_input(self, name: str, module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.add(name, (*arguments, *options.values())[0])

    def _add_output(self, name: str, module: Any, arguments: tuple[Any, ...], result: Any) -> None:
        # Many modules return a tuple or a record that starts with their result.
        self.add(name, result if hasattr(result, "dtype") else _first(result))


def _first(result: Any) -> Any:
    return next(iter(result.values() if isinstance(result, Mapping) else result))


def _matches(modules: Mapping[str, Any], names: Mapping[str, str]) -> list[tuple[Any, str]]:
    found = []
    for pattern, name in names.items():
        fits: Callable[[str], re.Match[str] | None]
        fits = re.compile(re.escape(pattern).replace(r"\*", r"(\d+)")).fullmatch
        matches = [match for match in map(fits, modules) if match]
        if not matches:
            raise InvalidInputError(f"the model has no submodule {pattern!r}; `named_modules()` lists them")
        if name.count("*") != pattern.count("*") or name.count("*") > 1:
            raise InvalidInputError(f"{pattern!r} and {name!r} must both have one *, or neither")
        found += [(modules[match[0]], name.replace("*", "".join(match.groups()))) for match in matches]
    return found
