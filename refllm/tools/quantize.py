"""Quantize a model: rewrite its file with the weights in other formats.

`recipes` decides the formats, or `calibration` does for a target size. Then `converting` streams the rows.
Counterpart: `llama_model_quantize` in llama-quant.cpp.
"""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from refllm.backends.interface import MAX_THREADS
from refllm.engine.sampling import check_number
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile, check_output, write_gguf
from refllm.files.gguf_writer import most_overhead
from refllm.files.imatrix import ImportanceMatrix, read_imatrix
from refllm.files.model_file import QUANTIZATION_VERSION
from refllm.files.opening import ModelSource, as_model_file
from refllm.files.scratch import scratch_folder
from refllm.machine import usable_cores
from refllm.quant import PackedTensor, quantize
from refllm.tools.calibration import Calibration
from refllm.tools.converting import Encoder, Encoders, converted_tensors
from refllm.tools.recipes import Choice, Recipe, choose_formats, get_recipe

__all__ = ["Calibration", "Report", "quantize_model"]

log = logging.getLogger(__name__)

_NEED_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")  # as in llama.cpp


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
    type_name: str | None,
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
    calibration: Calibration | None = None,
    target_size: int | None = None,
    target_bpw: float | None = None,
) -> Report:
    """Write `source` to `output` by the recipe `type_name`, such as "Q4_K_M", "F16" or "COPY".

    `pure` gives every matrix the recipe's base format. `tensor_types` maps regular expressions to
    formats; the first that a tensor's name contains decides. `progress` is called with the weights done
    and their total. A `ModelFile` may hold `LazyTensor`s. Only a dry run needs no `output`.

    `calibration` turns on error feedback. A target, for the file's bytes or the bits per weight, does so too,
    and takes the recipe's place: `type_name` is then None.
    """
    has_target = target_size is not None or target_bpw is not None
    if [type_name, target_size, target_bpw].count(None) != 2:
        raise InvalidInputError("give one of a type, a target size and target bits per weight")
    if pure and has_target:
        raise InvalidInputError("a target mixes formats, so leave out --pure")
    calibration = calibration or (Calibration() if has_target else None)
    if calibration and imatrix is not None:
        raise InvalidInputError("calibration measures its own importance matrix; leave out --imatrix")
    recipe = get_recipe("Q8_0" if type_name is None else type_name)  # a target changes all its choices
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
        has_imatrix=matrix is not None or calibration is not None,
        pure=pure or has_target,
        tensor_types=tensor_types,
        output_tensor_type=output_tensor_type,
        token_embedding_type=token_embedding_type,
    )
    changed = [c for c in choices if c.format is not c.source or (has_target and c.by_recipe)]
    importance = _importance(matrix, changed, model) if matrix else {}
    for choice in changed:
        has_importance = choice.name in importance or calibration is not None
        if problem := _refusal(choice, recipe, allow_requantize, has_importance):
            if not dry_run:
                raise problem
            log.warning("a real run would stop: %s", problem)
            break

    threads = threads or usable_cores()
    encoders: Encoders = partial(_imatrix_encoder, importance)
    if calibration and (has_target or not dry_run):
        from refllm.tools.calibration.calibrator import Calibrator  # loads the engine

        budget = _budget(model, choices, target_size, target_bpw)
        calibrator = Calibrator(model, calibration, threads)
        with _fast_copy(model, output, threads) as runnable:
            choices = calibrator.prepare(choices, budget, runnable)
        encoders = calibrator.encoder
        recipe = _label(choices) if has_target else recipe
    report = Report(recipe.name, tuple(choices))
    if not dry_run and output is not None:
        kept = {key: value for key, value in model.metadata.items() if not _is_outdated(key, recipe)}
        metadata = kept | _new_metadata(recipe, matrix if importance else None)
        types = {key: kind for key, kind in model.metadata_types.items() if key in kept}
        one_blas_thread = threadpool_limits(1) if calibration else nullcontext()  # in each of our threads
        with one_blas_thread, converted_tensors(model, choices, encoders, threads, progress) as tensors:
            write_gguf(output, metadata, tensors, types, inputs=inputs)
    return report


def _imatrix_encoder(importance: Mapping[str, np.ndarray], choice: Choice) -> Encoder:
    def encode(rows: np.ndarray, expert: int) -> PackedTensor:
        values = importance[choice.name][expert] if choice.name in importance else None
        return quantize(rows, choice.format, values, choice.name)

    return Encoder(encode)


def _budget(model: ModelFile, choices: list[Choice], size: int | None, bpw: float | None) -> int | None:
    """The bytes that all tensors may take."""
    if size is not None:
        check_number("the target size", size, whole=True, low=1)
        metadata = model.metadata | _new_metadata(get_recipe("Q8_0"), None)
        return size - most_overhead(metadata, model.tensors, model.metadata_types)
    if bpw is not None:
        check_number("the target bits per weight", bpw, low=1, high=32)
        return int(bpw * sum(math.prod(choice.shape) for choice in choices) / 8)
    return None


@contextmanager
def _fast_copy(
    model: ModelFile, output: str | os.PathLike[str] | None, threads: int
) -> Iterator[Callable[[], ModelFile]]:
    """Makes it on demand. Run whole, it is twice as fast as F16, in under a third of the memory."""
    beside = None if output is None else Path(output).parent  # the system's own folder may be in RAM
    with scratch_folder(".refllm-", beside) as folder:

        @cache
        def make() -> ModelFile:
            path = folder / "q4_0.gguf"
            quantize_model(model, path, "Q4_0", threads=threads, allow_requantize=True)
            return as_model_file(path)

        try:
            yield make
        finally:
            make.cache_clear()  # Windows cannot delete a file that is still mapped


def _label(choices: list[Choice]) -> Recipe:
    """A file with chosen formats is named after the one that holds most weights."""
    weights: Counter[str] = Counter()
    for choice in choices:
        weights[choice.format.name] += math.prod(choice.shape)
    return get_recipe(weights.most_common(1)[0][0])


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
    is_coarse = choice.format.name in _NEED_IMPORTANCE or (recipe.name, choice.format.name) == (
        "Q2_K_S",
        "Q2_K",
    )
    if is_coarse and is_layer and not has_importance:
        return InvalidInputError(
            f"{recipe.name} needs an importance matrix that covers {choice.name}; add --calibrate, or "
            "make one with `refllm imatrix`"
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
