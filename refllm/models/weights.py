"""Hand a file's tensors to a backend, checking each shape. Counterpart: `llama_model_loader`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refllm.backends import Backend, Ops
from refllm.backends.deferred import StackedTensor, UnrotatedTable
from refllm.backends.hadamard import Hadamard
from refllm.backends.ops import Matrix, Tensor, Vector
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.models.rope import FREQUENCY_TENSORS
from refllm.models.rotations import EMBEDDINGS
from refllm.quant import PackedTensor, dequantize, quantize

# Ranges of a matrix's input, and of keys and values, for engines that hold those in FP4 or FP8. We do not.
CALIBRATION_SUFFIXES = (".input_scale", ".k_scale", ".v_scale")
CACHE_SCALES = (".attn_k.k_scale", ".attn_v.v_scale")


@dataclass(frozen=True)
class Linear:
    """A matrix [out, in], and the optional tensors that go with it."""

    weight: Matrix
    bias: Vector | None = None
    scale: float | None = None  # formats with a narrow range, such as F8_E4M3, keep one per matrix
    lora: tuple[Matrix, Matrix] | None = None  # A [rank, in] and B [out, rank]: the matrix is weight + B @ A
    rotation: Hadamard | None = None  # of the input, if the matrix is stored rotated


def linear(ops: Ops, x: Tensor, layer: Linear) -> Tensor:
    """x @ weight.T, with any rotation, scale, bias and adapter. [T, in] -> [T, out]"""
    y = x if layer.rotation is None else ops.hadamard(x, layer.rotation)
    y = ops.matmul(y if layer.scale is None else ops.scale(y, layer.scale), layer.weight, layer.bias)
    return y if layer.lora is None else y + ops.matmul(ops.matmul(x, layer.lora[0]), layer.lora[1])


class Experts(NamedTuple):
    weight: Matrix  # [E, out, in]
    bias: Vector | None  # [E, out]
    scales: Vector | None = None  # [E]
    rotation: Hadamard | None = None


def linear_experts(ops: Ops, x: Tensor, experts: Experts, routing: Tensor) -> Tensor:
    """`linear` by each of a token's chosen experts. [T, in] or [T, k, in] -> [T, k, out]"""
    x = x if experts.rotation is None else ops.hadamard(x, experts.rotation)
    y = ops.matmul_experts(x, experts.weight, routing, experts.bias)
    return y if experts.scales is None else ops.scale_experts(y, routing, experts.scales)


class LayerNorm(NamedTuple):
    weight: Vector
    bias: Vector


def layer_norm(ops: Ops, x: Tensor, norm: LayerNorm, eps: float) -> Tensor:
    return ops.layer_norm(x, norm.weight, norm.bias, eps)


class TensorSlice(NamedTuple):
    """The file's tensor that a weight is, or is part of."""

    name: str
    rows: slice | np.ndarray = slice(None)


class Weights:
    """A model's tensors by name. Each is loaded once, however often it is asked for."""

    def __init__(
        self,
        tensors: Mapping[str, PackedTensor],
        backend: Backend,
        rotations: Mapping[str, Hadamard] | None = None,
    ) -> None:
        self.tensors = dict(tensors)
        self.rotations = rotations or {}  # see rotations.py
        self.backend = backend
        self.loaded: dict[str, Any] = {}
        self.adapters: dict[str, tuple[PackedTensor, PackedTensor]] = {}  # see lora.py
        self.directions: dict[int, PackedTensor] = {}  # by layer; see control_vectors.py
        self.adapted: set[str] = set()
        self._parts: dict[str, TensorSlice] = {}  # of fused tensors
        self._stacks: dict[str, list[str]] = {}  # the separate matrices behind a stack of experts
        self._constants: dict[str, Any] = {}
        self._prefix = ""
        backend.expect_weights(sum(tensor.data.nbytes for tensor in tensors.values()))

    def layer(self, index: int) -> "Weights":
        """The same weights, with names that start at `blk.<index>.`."""
        return self.under(f"blk.{index}.")

    def under(self, prefix: str) -> "Weights":
        view = copy.copy(self)
        view._prefix += prefix
        return view

    def has(self, name: str, suffix: str = ".weight") -> bool:
        full_name = self._prefix + name + suffix
        return full_name in self.tensors or full_name in self._parts

    def matrix(self, name: str, n_out: int, n_in: int) -> Matrix:
        def load(tensor: PackedTensor) -> Matrix:
            is_table = f"{self._prefix}{name}.weight" == EMBEDDINGS
            return self.backend.load_matrix(self.embeddings() if is_table else tensor)

        return self._load(name + ".weight", (n_out, n_in), load)

    def embeddings(self) -> PackedTensor:
        """The token embedding table, in the basis of the residual stream."""
        stored = self.tensors[EMBEDDINGS]
        return UnrotatedTable(stored, self.rotations[EMBEDDINGS]) if EMBEDDINGS in self.rotations else stored

    def vector(self, name: str, size: int, suffix: str = ".weight") -> Vector:
        return self.array(name + suffix, (size,))

    def array(self, full_name: str, shape: tuple[int, ...], transpose: bool = False) -> Vector:
        """A small tensor of any shape, in float."""

        def load(tensor: PackedTensor) -> Vector:
            values = dequantize(tensor)
            return self.backend.load_vector(np.ascontiguousarray(values.T) if transpose else values)

        return self._load(full_name, shape, load)

    def flattened(self, full_name: str, shape: tuple[int, ...]) -> Vector:
        """A vector that the file stores with more axes."""
        return self._load(
            full_name, shape, lambda tensor: self.backend.load_vector(dequantize(tensor).ravel())
        )

    def scalar(self, name: str, suffix: str) -> float | None:
        """An optional tensor of one value."""
        if not self.has(name, suffix):
            return None
        return self._load(name + suffix, (1,), lambda tensor: dequantize(tensor).item())

    def row(self, name: str, n_in: int) -> Matrix:
        """A matrix of one row, which most files store as a vector."""

        def load(tensor: PackedTensor) -> Matrix:
            return self.backend.load_matrix(PackedTensor(tensor.format, (1, n_in), tensor.data, tensor.name))

        stored = self.tensors.get(self._prefix + name + ".weight")
        return self._load(name + ".weight", (1, n_in) if stored and len(stored.shape) > 1 else (n_in,), load)

    def constant(self, name: str, values: np.ndarray) -> Any:
        """A vector or matrix that the architecture fixes, so the file lacks it. All layers share the name."""

        def load(tensor: PackedTensor) -> Any:
            if values.ndim == 1:
                return self.backend.load_vector(dequantize(tensor))
            return self.backend.load_matrix(tensor)

        if name not in self._constants:
            self._constants[name] = self._prepare(quantize(values.astype(np.float32), "F32", name=name), load)
        return self._constants[name]

    def skip(self, **shapes: tuple[int, ...]) -> None:
        """Let the file have these weights, which are known to play no part."""
        for name, shape in shapes.items():
            if self.has(name):
                self.packed(name + ".weight", shape)

    def packed(self, full_name: str, shape: tuple[int, ...]) -> PackedTensor:
        """A tensor that no op reads, as the file has it."""
        return self._load(full_name, shape, lambda tensor: tensor)

    def layer_norm(self, name: str, size: int) -> LayerNorm:
        return LayerNorm(self.vector(name, size), self.vector(name, size, ".bias"))

    def experts(self, name: str, n_experts: int, n_out: int, n_in: int) -> Experts:
        if not self.has(name) and self.has(f"{name.removesuffix('_exps')}.0"):
            self._stack(name, n_experts)
        own = self.under("")
        own.backend = self.backend.loader_for_experts(f"{self._prefix}{name}.weight")
        bias = own.array(name + ".bias", (n_experts, n_out)) if self.has(name, ".bias") else None
        weight = own._load(name + ".weight", (n_experts, n_out, n_in), own.backend.load_experts)
        scales = own.vector(name, n_experts, ".scale") if self.has(name, ".scale") else None
        if self.has(name, ".scale") and self.has(name, ".bias"):
            raise UnsupportedError(f"{self._prefix}{name} has both a scale and a bias; refllm takes one")
        return Experts(weight, bias, scales, self.rotations.get(self._prefix + name + ".weight"))

    def head_matrices(self, name: str, n_heads: int, n_out: int, n_in: int) -> Matrix:
        """For `matmul_heads`. llama.cpp saves those of a single head as a plain matrix."""
        shape = n_heads, n_out, n_in

        def load(tensor: PackedTensor) -> Matrix:
            return self.backend.load_experts(
                PackedTensor(tensor.format, shape, tensor.data, tensor.name, tensor.release)
            )

        stored = self.tensors.get(self._prefix + name + ".weight")
        is_plain = n_heads == 1 and stored and len(stored.shape) == 2
        return self._load(name + ".weight", shape[1:] if is_plain else shape, load)

    def linear(self, name: str, n_out: int, n_in: int) -> Linear:
        bias = self.vector(name, n_out, ".bias") if self.has(name, ".bias") else None
        scale = None if name == "token_embd" else self.scalar(name, ".scale")  # `embed` would not apply it
        weight = self.matrix(name, n_out, n_in)
        full_name = self._prefix + name + ".weight"
        return Linear(
            weight, bias, scale, self._lora(full_name), self.rotations.get(self.source(full_name).name)
        )

    def output(self, n_vocab: int, width: int) -> Linear:
        """The output matrix. A model with tied embeddings has none, and reuses the embedding table."""
        if EMBEDDINGS in self.rotations and not self.has("output"):  # a product needs the rows as stored
            self._parts["output.weight"] = TensorSlice(EMBEDDINGS)
        return self.linear("output" if self.has("output") else "token_embd", n_vocab, width)

    def unfuse(self, fused: str, **rows: int) -> None:
        """If the file has this fused tensor, such as QKV, make its parts available under their own names."""
        self._share_scale(fused, rows)
        for suffix in (".weight", ".bias"):
            whole = self.tensors.get(whole_name := self._prefix + fused + suffix)
            if whole is None:
                continue
            if whole.shape[0] != sum(rows.values()):
                raise ModelFileError(f"{whole_name} has {whole.shape[0]} rows; its parts need {rows}")
            start = 0
            for part, count in rows.items():
                self._parts[self._prefix + part + suffix] = TensorSlice(
                    whole_name, slice(start, start + count)
                )
                start += count

    def gather(self, whole: str, n_rows: int, **rows: np.ndarray) -> None:
        """As `unfuse`, for parts whose rows are interleaved or repeated. Unlike a slice, each is a copy."""
        stored = self.tensors.get(whole_name := self._prefix + whole + ".weight")
        if stored and stored.shape[0] != n_rows:
            raise ModelFileError(f"{whole_name} has {stored.shape[0]} rows; its parts need {n_rows}")
        self._share_scale(whole, rows)
        self._parts |= {f"{self._prefix}{part}.weight": TensorSlice(whole_name, rows[part]) for part in rows}

    def replace(self, name: str, tensor: PackedTensor) -> None:
        if name not in self.used():
            raise InvalidInputError(f"the model has no weight named {name!r}")
        if tensor.shape != self.tensors[name].shape:
            raise InvalidInputError(f"{name} has shape {self.tensors[name].shape}, not {tensor.shape}")
        self.tensors[name] = tensor
        for loaded_name in [key for key in self.loaded if self.source(key).name == name]:
            del self.loaded[loaded_name]

    def source(self, name: str) -> TensorSlice:
        return self._parts.get(name, TensorSlice(name))

    def used(self) -> set[str]:
        used = {self.source(name).name for name in self.loaded}
        return used.union(*self._stacks.values())

    def refuse_unused(self) -> None:
        """A tensor that the forward pass ignores would give fluent, wrong text."""
        used = self.used()
        stems = (name.removesuffix(".weight") for name in (*used, *self.loaded))
        calibration = {stem + suffix for stem in stems for suffix in CALIBRATION_SUFFIXES}
        calibration |= {name for name in self.tensors if name.endswith(CACHE_SCALES)}  # MLA has no attn_k
        if unused := sorted(self.tensors.keys() - used - calibration - FREQUENCY_TENSORS):
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise UnsupportedError(f"the file has tensors that refllm would ignore: {unused[0]}{more}")

    def _share_scale(self, fused: str, parts: Iterable[str]) -> None:
        if (name := f"{self._prefix}{fused}.scale") in self.tensors:
            self._parts |= {f"{self._prefix}{part}.scale": TensorSlice(name) for part in parts}

    def _stack(self, name: str, n_experts: int) -> None:
        """The first Mixtral files have a tensor for each expert, such as `ffn_up.3.weight`."""
        stem = self._prefix + name.removesuffix("_exps")
        names = [f"{stem}.{expert}.weight" for expert in range(n_experts)]
        first = self.tensors[names[0]]
        for each in names:
            if each not in self.tensors:
                raise ModelFileError(f"the file has no tensor {each}")
            if (self.tensors[each].format, self.tensors[each].shape) != (first.format, first.shape):
                raise UnsupportedError(f"{each} differs from {names[0]} in format or shape")
        stacked = self._prefix + name + ".weight"
        self.tensors[stacked] = StackedTensor([self.tensors[each] for each in names], stacked)
        self._stacks[stacked] = names

    def _lora(self, name: str) -> tuple[Matrix, Matrix] | None:
        source, rows = self.source(name)
        if source not in self.adapters:
            return None
        self.adapted.add(source)
        a, b = self.adapters[source]
        return self.backend.load_matrix(a), self.backend.load_matrix(_rows_of(b, rows))

    def _load(self, name: str, shape: tuple[int, ...], load: Callable[[PackedTensor], Any]) -> Any:
        name = self._prefix + name
        if name not in self.loaded:
            source, rows = self.source(name)
            if source not in self.tensors:
                raise ModelFileError(f"the file has no tensor {source}")
            whole = self.tensors[source]
            n_rows = len(range(whole.shape[0])[rows]) if isinstance(rows, slice) else len(rows)
            if (found := (n_rows, *whole.shape[1:])) != shape:
                raise ModelFileError(f"{name} has shape {found}; the model's metadata calls for {shape}")
            self.loaded[name] = self._prepare(whole, lambda tensor: load(_rows_of(tensor, rows)))
        return self.loaded[name]

    def _prepare(self, tensor: PackedTensor, load: Callable[[PackedTensor], Any]) -> Any:
        return load(tensor)


class DryRunWeights(Weights):
    """Checks names and shapes and reads nothing, so a bad file is refused before gigabytes are loaded."""

    def __init__(self, tensors: Mapping[str, PackedTensor]) -> None:
        super().__init__(tensors, Backend(threads=1))

    def _prepare(self, tensor: PackedTensor, load: Callable[[PackedTensor], Any]) -> None:
        return None


def _rows_of(tensor: PackedTensor, rows: slice | np.ndarray) -> PackedTensor:
    """Part of the first axis. A slice is still mapped from the file."""
    if not isinstance(rows, slice):
        gathered = tensor.take_rows(rows)
        tensor.release(0, len(tensor.data))
        return gathered
    if rows == slice(None):
        return tensor
    start, stop = (tensor.format.nbytes((row, *tensor.shape[1:])) for row in (rows.start, rows.stop))
    return PackedTensor(
        tensor.format,
        (rows.stop - rows.start, *tensor.shape[1:]),
        tensor.data[start:stop],
        tensor.name,
        lambda first, last: tensor.release(start + first, start + last),
    )
