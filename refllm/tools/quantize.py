"""Quantize a model: rewrite its file with the weights in other formats.

`recipes` decides the formats before any work starts. Then chunks of rows stream from the mapped input,
through a thread pool, into the output, so memory holds a few chunks however large the model is.
Counterpart: `llama_model_quantize` in llama-quant.cpp.
"""

import logging
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from refllm.backends.interface import MAX_THREADS
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import LazyTensor, ModelFile, check_output, write_gguf
from refllm.files.gguf_writer import parts_of
from refllm.files.imatrix import ImportanceMatrix, read_imatrix
from refllm.files.model_file import QUANTIZATION_VERSION
from refllm.files.opening import ModelSource, as_model_file
from refllm.machine import usable_cores
from refllm.quant import PackedTensor, dequantize, quantize
from refllm.tools.recipes import Choice, Recipe, choose_formats, get_recipe

__all__ = ["Report", "quantize_model"]

log = logging.getLogger(__name__)

_CHUNK = 2**20  # weights that a thread takes at a time


@dataclass(frozen=True)
class Report:
    """What was written, or would be. Sizes count tensors only. Print it for a summary."""

    recipe: str
    tensors: tuple[Choice, ...]

    @property
    def weights(self) -> int:
        return sum(math.prod(choice.shape) for choice in self.tensors)

    @property
    def source_nbytes(self) -> int:
        return sum(choice.source.nbytes(choice.shape) for choice in self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(choice.format.nbytes(choice.shape) for choice in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(self.weights, 1)

    def __str__(self) -> str:
        lines = [f"{'format':<10}{'tensors':>8}{'weights':>9}{'MiB':>11}"]
        for format, count in Counter(choice.format for choice in self.tensors).most_common():
            part = Report(self.recipe, tuple(choice for choice in self.tensors if choice.format is format))
            share = part.weights / max(self.weights, 1)
            lines.append(f"{format.name:<10}{count:>8}{share:>9.1%}{part.nbytes / 2**20:>11.2f}")
        fallbacks = Counter(
            (c.wanted, c.format, c.shape[-1]) for c in self.tensors if c.wanted is not c.format
        )
        lines += [
            f"{count} of {len(self.tensors)} tensors fell back from {wanted.name} to {format.name}: "
            f"rows of {width} are not a multiple of {wanted.block_size}"
            for (wanted, format, width), count in fallbacks.most_common()
        ]
        lines.append(
            f"{self.recipe}: {self.source_nbytes / 2**20:.2f} MiB -> {self.nbytes / 2**20:.2f} MiB, "
            f"{self.bits_per_weight:.2f} bits per weight"
        )
        return "\n".join(lines)


def quantize_model(
    source: ModelSource,
    output: str | os.PathLike[str] | None,
    type_name: str,
    *,
    threads: int | None = None,
    imatrix: ImportanceMatrix | str | os.PathLike[str] | None = None,
    pure: bool = False,
    allow_requantize: bool = False,
    tensor_types: Mapping[str, str] | None = None,
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    dry_run: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Write `source` to `output` by the recipe `type_name`, such as "Q4_K_M", "F16" or "COPY".

    `pure` gives every matrix the recipe's base format. `tensor_types` maps regular expressions to
    formats; the first that a tensor's name contains decides. `progress` is called with the weights done
    and their total. A `ModelFile` may hold `LazyTensor`s. Only a dry run needs no `output`.
    """
    recipe = get_recipe(type_name)
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InvalidInputError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
    if output is None and not dry_run:
        raise InvalidInputError("name an output file, or ask for a dry run")
    model = as_model_file(source)
    matrix = imatrix if imatrix is None or isinstance(imatrix, ImportanceMatrix) else read_imatrix(imatrix)
    inputs = [*model.paths, *([matrix.path] if matrix and matrix.path else [])]
    if output is not None:
        check_output(output, inputs)

    choices = choose_formats(
        model,
        recipe,
        has_imatrix=matrix is not None,
        pure=pure,
        tensor_types=tensor_types,
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
    )
    changed = [choice for choice in choices if choice.format is not choice.source]
    importance = _importance(matrix, changed, model) if matrix else {}
    for choice in changed:
        if problem := _refusal(choice, recipe, allow_requantize, choice.name in importance):
            if not dry_run:
                raise problem
            log.warning("a real run would stop: %s", problem)
            break
    report = Report(recipe.name, tuple(choices))
    if dry_run or output is None:
        return report

    done = 0
    total = report.weights
    threads = threads or usable_cores()

    def produce(choice: Choice) -> Iterator[PackedTensor]:
        nonlocal done
        tensor = model.tensors[choice.name]
        for chunk in _converted(tensor, choice, importance.get(choice.name), pool, threads):
            yield chunk
            done += math.prod(chunk.shape)
            if progress:
                progress(done, total)

    kept = {key: value for key, value in model.metadata.items() if not _is_outdated(key, recipe)}
    metadata = kept | _new_metadata(recipe, matrix if importance else None)
    types = {key: kind for key, kind in model.metadata_types.items() if key in kept}
    tensors = [
        LazyTensor(choice.name, choice.format, choice.shape, partial(produce, choice)) for choice in choices
    ]
    pool = ThreadPoolExecutor(threads, "refllm-quantize")
    try:
        write_gguf(output, metadata, tensors, types, inputs=inputs)
    finally:
        pool.shutdown(cancel_futures=True)
    return report


def _converted(
    tensor: PackedTensor | LazyTensor,
    choice: Choice,
    importance: np.ndarray | None,
    pool: Executor,
    threads: int,
) -> Iterator[PackedTensor]:
    """The tensor's rows in their new format, in order. Only a few chunks per thread are in flight."""
    if not math.prod(choice.shape):
        return
    step = max(1, _CHUNK // choice.shape[-1])
    first_row = 0
    pending: deque[Future[PackedTensor]] = deque()
    for part in parts_of(tensor):
        rows = math.prod(part.shape[:-1])
        for start in range(0, rows, step):
            span = range(start, min(start + step, rows))
            pending.append(pool.submit(_convert_chunk, part, span, first_row, choice, importance))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        first_row += rows
    while pending:
        yield pending.popleft().result()


def _convert_chunk(
    part: PackedTensor, rows: range, first_row: int, choice: Choice, importance: np.ndarray | None
) -> PackedTensor:
    chunk = part.take_rows(slice(rows.start, rows.stop))
    weights = dequantize(chunk)
    if choice.format is not choice.source:
        if importance is not None and len(importance) > 1:
            importance = importance[(first_row + np.array(rows)) // choice.shape[-2]]  # each row's expert
        result = quantize(weights, choice.format, importance, choice.name)
    elif np.isfinite(weights).all():
        result = replace(chunk, data=chunk.data.copy())
    else:
        raise InvalidInputError(f"{choice.name} holds NaN or infinite weights")
    row_bytes = part.format.nbytes(part.shape[-1:])
    part.release(rows.start * row_bytes, rows.stop * row_bytes)
    return result


def _refusal(
    choice: Choice, recipe: Recipe, allow_requantize: bool, has_importance: bool
) -> Exception | None:
    if choice.format.encode is None:
        return UnsupportedError(
            f"refllm reads {choice.format.name} but cannot write it, as {choice.name} needs"
        )
    if choice.source.bits_per_weight < 16 and not allow_requantize:
        return InvalidInputError(
            f"{choice.name} is already quantized ({choice.source.name}), and a second rounding adds its own "
            "error; start from an F16 file, or use `refllm quantize --allow-requantize`"
        )
    is_layer = choice.name.startswith("blk.")
    if recipe.name == "Q2_K_S" and choice.format is recipe.base and is_layer and not has_importance:
        return InvalidInputError(
            f"Q2_K_S needs an importance matrix that covers {choice.name}; make one with `refllm imatrix`"
        )
    return None


def _importance(matrix: ImportanceMatrix, changed: list[Choice], model: ModelFile) -> dict[str, np.ndarray]:
    """The importance [experts, in] of each tensor whose encoder can use it."""
    if not matrix.sums.keys() & model.tensors.keys():
        raise InvalidInputError("the importance matrix names none of this model's tensors")
    wanting = [choice for choice in changed if choice.format.encode_weighted]
    found = {}
    for choice in wanting:
        if choice.name in matrix.sums:
            values = matrix.importance(choice.name)
            shape = (math.prod(choice.shape[:-2]), choice.shape[-1])
            if values.size == math.prod(shape):
                found[choice.name] = values.reshape(shape)
            elif choice.name != "token_embd.weight":  # llama-imatrix may count its rows instead
                raise InvalidInputError(
                    f"the importance matrix has {values.size} values for {choice.name}, which needs "
                    f"{math.prod(shape)}; was it made for another model?"
                )
    missing = [
        choice.name for choice in wanting if choice.name not in found and choice.name.startswith("blk.")
    ]
    if missing:
        log.warning("the importance matrix lacks %d tensors, such as %s", len(missing), missing[0])
    elif not found:
        log.warning("the importance matrix has no effect: none of the chosen formats uses one")
    return found


def _is_outdated(key: str, recipe: Recipe) -> bool:
    about_formats = ("general.file_type", "general.quantization_version", "quantize.imatrix.")
    return key.startswith("split.") or (recipe.base is not None and key.startswith(about_formats))


def _new_metadata(recipe: Recipe, matrix: ImportanceMatrix | None) -> dict[str, Any]:
    metadata: dict[str, Any] = {"general.quantization_version": QUANTIZATION_VERSION}
    metadata["general.file_type"] = recipe.file_type
    if matrix:  # names only: a published file should not give away its maker's folders
        metadata |= {
            "quantize.imatrix.file": matrix.path and matrix.path.name,
            "quantize.imatrix.dataset": PureWindowsPath(matrix.datasets[0]).name if matrix.datasets else None,
            "quantize.imatrix.entries_count": len(matrix.sums),
            "quantize.imatrix.chunks_count": matrix.chunk_count or None,
        }
    return {key: value for key, value in metadata.items() if value is not None}
