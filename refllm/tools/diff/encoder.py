"""Judge an engine's vision encoder on one tile of an image, op by op, as `judge` does a text model.

The reference goes on from the engine's value for each intermediate, so an op answers for its own error alone.
A layer's tensors can take gigabytes, so a backend runs one layer ahead of the reference, and no further.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from refllm.backends import Backend, backend_names, open_backend
from refllm.backends.reference import ReferenceBackend
from refllm.engine.hooks import Hook, Intermediate, run_hooked_encoder
from refllm.errors import InvalidInputError
from refllm.files.opening import ModelSource, as_model_file
from refllm.models import architecture_of
from refllm.models.projector import Projector
from refllm.models.vision.encoder import PATCH_KERNEL
from refllm.models.vision.encoding import Pieces, finished
from refllm.quant.display import Table, printable
from refllm.tools.diff.comparison import LLAMA_CPP, PathLike
from refllm.tools.diff.mtmd import record_mtmd, with_our_names
from refllm.tools.diff.report import FAULTS_SHOWN, JSON_VERSION, Check
from refllm.tools.diff.running import DryRunBackend, Watch
from refllm.tools.diff.tolerances import Tolerances, error_scale, kind_of

CACHE_TYPES = ("f16", "f32")


@dataclass(frozen=True, repr=False)
class EncoderReport:
    """A check's `position` is a row: a patch, or in the head a token."""

    engine: str
    tile: tuple[int, int]  # its height and width in pixels
    checks: tuple[Check, ...]  # in the order of the forward pass
    notes: tuple[str, ...] = ()

    @property
    def first_fault(self) -> Check | None:
        return next((check for check in self.checks if not check.passed), None)

    @property
    def agrees(self) -> bool:
        return self.first_fault is None

    def __bool__(self) -> bool:
        return self.agrees

    @property
    def verdict(self) -> str:
        engine = printable(self.engine)
        if fault := self.first_fault:
            gap = f". The fault may also lie in {', '.join(fault.covers)}" if fault.covers else ""
            return f"DIFFER: {engine} first goes wrong at {fault.op} ({fault.name}), {fault.detail}{gap}"
        height, width = self.tile
        return f"AGREE: {engine} passes all {len(self.checks)} checks on a tile of {width} x {height} pixels"

    def text(self, everything: bool = False) -> str:
        shown = [check for check in self.checks if everything or not check.passed]
        caption = "Every tensor" if everything else f"{len(shown)} of {len(self.checks)} checks fail"
        if not shown:
            shown = list({(c.op, c.kind): c for c in sorted(self.checks, key=lambda c: c.share)}.values())
            caption = "The worst tensor of each op"
        elif not everything:
            shown = shown[:FAULTS_SHOWN]
        rows = [
            (
                c.name,
                c.op,
                c.kind,
                c.position,
                f"{c.error:.1e}",
                f"{c.tolerance:.1e}",
                "ok" if c.passed else "FAIL",
            )
            for c in shown
        ]
        table = Table(caption, ("tensor", "op", "type", "row", "error", "tolerance", ""), rows)
        return "\n".join([repr(table), "", *self.notes, self.verdict])

    def to_json(self) -> dict[str, Any]:
        checks = [
            asdict(c) | {"error": c.error if math.isfinite(c.error) else None, "passed": c.passed}
            for c in self.checks
        ]
        return {
            "version": JSON_VERSION,
            "agrees": self.agrees,
            "verdict": self.verdict,
            "engine": self.engine,
            "first_fault": next((check for check in checks if not check["passed"]), None),
            "notes": list(self.notes),
            "checks": checks,
        }

    def __repr__(self) -> str:
        return self.text()


def diff_encoder(
    model: ModelSource,
    mmproj: ModelSource,
    image: bytes,
    against: str | Backend = "cpu",
    *,
    max_tokens: int | None = None,
    cache_type: str = "f16",
    threads: int | None = None,
    llama_cpp: PathLike | None = None,
    tolerances: Mapping[str, float] | None = None,
    tolerance_scale: float = 1.0,
) -> EncoderReport:
    """Judge "llama.cpp" or a backend on the first tile of an image file's bytes."""
    is_peer = isinstance(against, str) and against.lower() == LLAMA_CPP
    if isinstance(against, str) and not is_peer and against not in backend_names():
        engines = ", ".join([LLAMA_CPP, *backend_names()])
        raise InvalidInputError(f"a vision encoder is judged against one of {engines}, not {against!r}")
    if llama_cpp and not is_peer:
        raise InvalidInputError(f"a llama.cpp build is of use only against {LLAMA_CPP}")
    if (cache_type := cache_type.lower()) not in CACHE_TYPES:
        raise InvalidInputError(f"a vision encoder's cache is {' or '.join(CACHE_TYPES)}, not {cache_type}")
    file = as_model_file(model)
    mmproj = as_model_file(mmproj)
    open_on = partial(Projector, mmproj, text=architecture_of(file).read_config(file), max_tokens=max_tokens)
    judge = _Judge(Tolerances(tolerances, tolerance_scale), cache_type, is_peer)
    reference = open_on(ReferenceBackend(threads), cache_type="f32")
    pixels = reference.prepare(image).tiles[0].pixels
    if is_peer:
        theirs, found = record_mtmd(file, mmproj, image, max_tokens, cache_type, threads, llama_cpp)
        judge.theirs = with_our_names(found, _dry_run(open_on(DryRunBackend(threads)), theirs))
        finished(_watched(reference, theirs, judge.check))
        return judge.report(LLAMA_CPP, theirs, _scaling_notes(pixels, theirs))
    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(against, threads)) if isinstance(against, str) else against
        ahead = _watched(open_on(backend, cache_type=cache_type), pixels, judge.record)
        for _ in zip_longest(ahead, _watched(reference, pixels, judge.check)):
            pass
        return judge.report(backend.describe(), pixels, [])


def _watched(projector: Projector, pixels: np.ndarray, watch: Watch) -> Pieces:
    return projector.encode_in_pieces(pixels, partial(run_hooked_encoder, [Hook("*", watch)], 0))


def _dry_run(projector: Projector, pixels: np.ndarray) -> list[Intermediate]:
    """Every intermediate, with its shape but none of its values."""
    intermediates: list[Intermediate] = []

    def note(tensor: Intermediate) -> None:
        nothing = np.broadcast_to(np.float32(0), tensor.values.shape)
        intermediates.append(replace(tensor, values=nothing, _arguments=()))

    finished(_watched(projector, pixels, note))
    return intermediates


def _scaling_notes(ours: np.ndarray, theirs: np.ndarray) -> list[str]:
    if ours.shape != theirs.shape:
        return [f"refllm makes this tile {ours.shape[1]} x {len(ours)} pixels; the checks use llama.cpp's"]
    if largest := np.abs(ours.astype(int) - theirs).max():
        return [f"refllm's pixels differ by up to {largest} of 255; the checks use llama.cpp's"]
    return []


class _Judge:
    def __init__(self, tolerances: Tolerances, cache_type: str, is_peer: bool) -> None:
        self.theirs: dict[str, np.ndarray] = {}
        self._tolerances = tolerances
        self._cache_type = cache_type
        self._is_peer = is_peer
        self._checks: list[Check] = []
        self._gap: dict[
            str, float
        ] = {}  # what the engine has not shown since the last check, with tolerances

    def record(self, tensor: Intermediate) -> None:
        self.theirs[tensor.name] = tensor.values

    def check(self, tensor: Intermediate) -> np.ndarray | None:
        kind = kind_of(tensor, self._cache_type)
        if self._is_peer and tensor.weight == PATCH_KERNEL:
            kind = "F16"  # llama.cpp's convolution rounds to that, whatever the kernel's type
        tolerance = self._tolerances.of(tensor.op, kind)
        if (theirs := self.theirs.pop(tensor.name, None)) is None:
            self._gap[tensor.name] = tolerance
            return None
        errors = np.abs(theirs - tensor.values) / np.maximum(error_scale(tensor), 1e-37)
        errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
        at = np.unravel_index(errors.argmax(), errors.shape)
        row, *column = map(int, at)
        detail = f"row {row}: value {column} is {theirs[at]:.7g}, not {tensor.values[at]:.7g}"
        tolerance += sum(self._gap.values())
        error = float(errors[at])
        self._checks.append(
            Check(tensor.name, tensor.op, tensor.layer, kind, error, tolerance, row, detail, tuple(self._gap))
        )
        self._gap = {}
        return theirs

    def report(self, engine: str, pixels: np.ndarray, notes: list[str]) -> EncoderReport:
        unchecked = (
            [f"{engine} does not show {', '.join(self._gap)}, so that is unchecked"] if self._gap else []
        )
        return EncoderReport(
            engine, (len(pixels), pixels.shape[1]), tuple(self._checks), (*notes, *unchecked)
        )
