"""Check a model file against its source: another model file, a checkpoint folder or a hub repository.

Two engines agree on a badly converted file, so only its source can show that the file is wrong. A checkpoint
is converted by our own converter first; `huggingface` is the oracle that does not depend on it.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from refllm.backends import open_backend
from refllm.convert.conversion import open_source, write_converted
from refllm.convert.resolve import resolve_source
from refllm.errors import InvalidInputError, RefllmError
from refllm.files import ModelFile, open_model
from refllm.files.opening import ModelSource, as_model_file
from refllm.files.scratch import scratch_folder
from refllm.models import architecture_of
from refllm.tools.diff.file_report import FileCheck, FileReport
from refllm.tools.diff.file_text import check_text
from refllm.tools.diff.file_weights import check_weights
from refllm.tools.diff.prompts import check_tokens, prompt_ids
from refllm.tools.diff.report import UNEXPLAINED
from refllm.tools.diff.rounding import distance, simulate
from refllm.tools.diff.running import dry_run, new_runner, run_whole
from refllm.tools.diff.tolerances import Tolerances
from refllm.tools.diff.trace import Trace
from refllm.tools.divergence import kl_divergence

ARCHITECTURE = "general.architecture"
# Both sides run in float, so of an engine's rounding only that of float32 is left.
FLOAT_SHARE = 0.01
_SCRATCH = "refllm-source-"


def check_file(
    model: ModelSource,
    source: ModelSource,
    *,
    prompt: str | None = None,
    tokens: Sequence[int] | None = None,
    threads: int | None = None,
    offline: bool = False,
) -> FileReport:
    """Compare a file's metadata, tokenizer, chat template, end tokens, weights and behaviour with a source's.

    The source is taken to be right. Behaviour is compared on the `prompt` or `tokens`.
    """
    file = as_model_file(model)
    with ExitStack() as stack, np.errstate(all="ignore"):
        truth = source if isinstance(source, ModelFile) else _open(locate(source, offline), stack, file)
        weights, weights_missed = check_weights(file, truth)
        text, text_missed = check_text(file, truth)
        behaviour, behaviour_missed = _check_behaviour(file, truth, prompt, tokens, threads)
        checks = (*_check_metadata(file, truth), *text, *weights, *behaviour)
    name = source.path.name if isinstance(source, ModelFile) else os.fspath(source)
    missed = (*weights_missed, *text_missed, *behaviour_missed)
    if truth is not source and truth.path.parent.name.startswith(_SCRATCH):
        missed += ("a fault that refllm's converter has too (use --against transformers)",)
    return FileReport(file.path.name, name, checks, missed)


def locate(source: str | os.PathLike[str], offline: bool) -> Path:
    """The local file or folder. A hub repository is downloaded once."""
    path = Path(source)
    if path.exists():
        return path
    if not is_hub_name(source):
        raise InvalidInputError(f"{os.fspath(source)!r} is not a file, a folder or a hub name (OWNER/REPO)")
    return resolve_source(os.fspath(source), offline=offline)


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """A mistyped path should not be sent to the hub."""
    path = Path(source)
    if not isinstance(source, str) or len(path.parts) != 2 or path.is_absolute() or source.startswith("."):
        return False
    return not Path(path.parts[0]).exists() and path.suffix not in (".gguf", ".safetensors", ".bin")


def _open(path: Path, stack: ExitStack, like: ModelFile) -> ModelFile:
    """A checkpoint goes to a temporary file in its own precision, which is mapped and so takes no memory."""
    if not path.is_dir():
        return open_model(path)
    has_mtp = any(".nextn." in name for name in like.tensors)  # a file may do without that block
    converted = open_source(path, "auto", None, None, mtp=has_mtp)
    folder = stack.enter_context(scratch_folder(_SCRATCH))
    write_converted(folder / "source.gguf", converted)
    return open_model(folder / "source.gguf")


def _check_metadata(file: ModelFile, truth: ModelFile) -> Iterator[FileCheck]:
    """Converters differ in which defaults they write, so a missing key counts only if that has effect."""
    ours, theirs = (each.metadata.get(ARCHITECTURE) for each in (file, truth))
    if ours != theirs:
        yield FileCheck("metadata", ARCHITECTURE, False, f"is {ours}, not {theirs}")
        return
    keys = [key for key in truth.metadata | file.metadata if key.startswith(f"{theirs}.")]
    yield FileCheck("metadata", f"{len(keys)} keys", True, f"of {theirs} were compared")
    config = _config(truth, truth.metadata)
    for key in keys:
        value = file.metadata.get(key)
        right = truth.metadata.get(key)
        if value is not None and right is not None:
            if not _same(value, right, broadcast=True):
                yield FileCheck("metadata", key, False, f"is {_show(value)}, not {_show(right)}")
            continue
        changed = {name: x for name, x in (truth.metadata | {key: value}).items() if x is not None}
        harmless = config is not None and _same(_config(truth, changed), config)
        detail = f"is {_show(value)}, and the source has no such key"
        if value is None:
            detail = f"is missing, and the source has {_show(right)}"
        yield FileCheck("metadata", key, harmless, detail + ("; that has no effect" if harmless else ""))


def _config(file: ModelFile, metadata: dict[str, Any]) -> Any:
    """What refllm would make of the file with this metadata, or None if it refuses."""
    changed = replace(file, metadata=metadata, keys_read=set())
    try:
        return architecture_of(changed).read_config(changed)
    except RefllmError:
        return None


def _same(a: Any, b: Any, broadcast: bool = False) -> bool:
    """Equal to float32's precision. With `broadcast`, one value equals that value for every layer."""
    if is_dataclass(a) and type(a) is type(b):
        return all(_same(getattr(a, field.name), getattr(b, field.name)) for field in fields(a))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float | int | np.ndarray) and isinstance(b, float | int | np.ndarray):
        fits = np.shape(a) == np.shape(b) or (broadcast and () in (np.shape(a), np.shape(b)))
        exact = all(np.asarray(x).dtype.kind != "f" for x in (a, b))
        return fits and np.allclose(a, b, rtol=0 if exact else 1e-6, atol=0)
    return type(a) is type(b) and bool(a == b)


def _show(value: Any) -> str:
    text = f"{value:.7g}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= 60 else text[:57] + "..."


def _check_behaviour(
    file: ModelFile, truth: ModelFile, prompt: str | None, tokens: Sequence[int] | None, threads: int | None
) -> tuple[list[FileCheck], list[str]]:
    """Run both in float. Their outputs may differ by as much as the weights' formats explain."""
    try:
        name = dry_run(truth, threads)[1][-1].name
    except RefllmError as error:
        return [], [f"a fault in behaviour, since refllm cannot run the source: {error}"]
    ids = prompt_ids(truth, prompt, tokens)
    check_tokens(truth, ids, 0)

    def run(each: ModelFile) -> np.ndarray:
        values = run_whole(new_runner(each, backend, len(ids), "f32"), ids, None)
        _release(each)
        return values

    with open_backend("reference", threads) as backend:
        right = run(truth)
        if not np.isfinite(right).all():
            return [], ["a fault in behaviour, since the source itself gives NaN or infinity"]
        try:
            found = run(file)
        except RefllmError as error:
            return [FileCheck("behaviour", "the model", False, f"does not run: {error}")], []
        if found.shape != right.shape or not np.isfinite(found).all():
            problem = "are not finite" if found.shape == right.shape else f"have shape {found.shape}"
            return [FileCheck("behaviour", f"its {name}", False, problem)], []
        variance = np.zeros(len(ids))
        trace = Trace(np.array(ids), {name: right}, cache_type="f32", weights="original")
        for each in _rounded(file, truth):
            model = new_runner(each, backend, len(ids), "f32").model
            variance += (
                simulate(model, trace, Tolerances(scale=FLOAT_SHARE), [name], restart=False)[name] ** 2
            )
            _release(each)

    ratio = float(np.median(distance(found, right) / np.sqrt(variance)))
    detail = f"are {ratio:.1f} times as far from the source's as the formats explain"
    if name == "logits":
        same_top = np.mean(found.argmax(axis=1) == right.argmax(axis=1))
        detail += f"; KL mean {kl_divergence(right, found).mean():.1e}, the top token agrees {same_top:.0%}"
    what = "logits" if name == "logits" else "hidden states"
    return [FileCheck("behaviour", f"the {what} of {len(ids)} tokens", ratio <= UNEXPLAINED, detail)], []


def _rounded(file: ModelFile, truth: ModelFile) -> list[ModelFile]:
    """Those of the two whose rounding counts: the file, and a source that is not clearly more precise."""
    ours, theirs = (max(t.format.error_bound for t in each.tensors.values()) for each in (file, truth))
    is_quantized = any(tensor.format.bits_per_weight < 16 for tensor in truth.tensors.values())
    return [file, truth] if is_quantized or theirs > ours else [file]


def _release(file: ModelFile) -> None:
    for tensor in file.tensors.values():
        tensor.release(0, len(tensor.data))
