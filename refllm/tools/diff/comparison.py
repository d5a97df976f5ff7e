"""From a model, some text and the name of an engine to a trace, and from that to a report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from refllm.backends import Backend, backend_names, open_backend
from refllm.backends.cache import CACHE_TYPES
from refllm.errors import InvalidInputError
from refllm.files import ModelFile, gguf_reader, legacy
from refllm.files.mapped import MappedFile
from refllm.files.opening import ModelSource, as_model_file
from refllm.models import architecture_of
from refllm.tools.diff.causes import find_causes
from refllm.tools.diff.file_check import is_hub_name, locate
from refllm.tools.diff.huggingface import FLOAT_TOLERANCES, check_text, record_transformers
from refllm.tools.diff.judge import judge
from refllm.tools.diff.layouts import in_file_order
from refllm.tools.diff.llama_cpp import record_llama_cpp
from refllm.tools.diff.prompts import check_tokens, compare_ids, prompt_ids
from refllm.tools.diff.report import Report
from refllm.tools.diff.running import dry_run, new_runner, record_backend
from refllm.tools.diff.tolerances import Tolerances
from refllm.tools.diff.trace import Trace

PathLike = str | os.PathLike[str]
LLAMA_CPP = "llama.cpp"
TRANSFORMERS = "transformers"
DEFAULT_STEPS = 4


def diff(
    model: ModelSource,
    against: PathLike | Backend | Trace = "cpu",
    *,
    prompt: str | None = None,
    tokens: Sequence[int] | None = None,
    steps: int | None = None,
    cache_type: str | None = None,
    threads: int | None = None,
    llama_cpp: PathLike | None = None,
    tolerances: Mapping[str, float] | None = None,
    tolerance_scale: float = 1.0,
    source: PathLike | None = None,
    offline: bool = False,
) -> Report:
    """Judge an engine on this model. The report is true if it agrees, so `assert diff(...)` is a test.

    `against` is "llama.cpp", a backend or its name, or a trace or its path. A trace has its own tokens, so a
    `prompt` or `tokens` given with one is only compared with them. The other options are those of `record`.

    Against "transformers", it is the file that is judged: `source` is the original checkpoint's folder or hub
    name. To compare a file with its source without transformers, use `check_file`.
    """
    file = as_model_file(model)
    allowed = Tolerances(tolerances, tolerance_scale)
    if isinstance(against, str) and against.lower() == TRANSFORMERS:
        if cache_type or llama_cpp:
            raise InvalidInputError(f"{TRANSFORMERS} takes no cache type or llama.cpp build")
        allowed = Tolerances(FLOAT_TOLERANCES | dict(tolerances or {}), tolerance_scale)
        ids, steps = _ids_and_steps(file, prompt, tokens, steps)
        return _against_transformers(file, _checkpoint(source, offline), ids, steps, allowed, threads)
    if source is not None:
        raise InvalidInputError(f"a source is of use only against {TRANSFORMERS}")
    if isinstance(against, Backend) or (isinstance(against, str) and _is_engine(against)):
        trace = record(
            file, against, prompt=prompt, tokens=tokens, steps=steps,
            cache_type=cache_type or "f16", threads=threads, llama_cpp=llama_cpp,
        )  # fmt: skip
    else:
        trace = against if isinstance(against, Trace) else _load_trace(against)
        if steps is not None or cache_type or llama_cpp:
            raise InvalidInputError(
                "a trace has already run, so it takes no steps, cache type or llama.cpp build"
            )
        check_tokens(file, trace.tokens, 0)
    report = _judge_and_explain(file, trace, allowed, threads)
    if prompt is None and tokens is None:
        return report
    ids_check = compare_ids(prompt_ids(file, prompt, tokens), trace.prompt)
    causes = report.causes if ids_check.passed else ()  # they explain the first fault
    return replace(report, checks=(ids_check, *report.checks), causes=causes)


def record(
    model: ModelSource,
    engine: str | Backend = "cpu",
    *,
    prompt: str | None = None,
    tokens: Sequence[int] | None = None,
    steps: int | None = None,
    cache_type: str = "f16",
    threads: int | None = None,
    llama_cpp: PathLike | None = None,
) -> Trace:
    """Trace a prompt, given as text or ids, and then `steps` greedy tokens (by default 4).

    `llama_cpp` is the folder of a build with shared libraries; by default llama-cpp-python's is used.
    """
    file = as_model_file(model)
    cache_type = cache_type.lower()
    ids, steps = _ids_and_steps(file, prompt, tokens, steps)
    if cache_type not in CACHE_TYPES:
        raise InvalidInputError(
            f"there is no cache type {cache_type!r}; choose from {', '.join(CACHE_TYPES)}"
        )
    if isinstance(engine, str) and engine.lower() == LLAMA_CPP:
        return record_llama_cpp(file, prompt, ids, steps, cache_type, threads, llama_cpp)
    if llama_cpp:
        raise InvalidInputError(f"a llama.cpp build is of use only against {LLAMA_CPP}")
    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(engine, threads)) if isinstance(engine, str) else engine
        return record_backend(new_runner(file, backend, len(ids) + steps, cache_type), ids, steps)


def names_a_source(against: str) -> bool:
    """Whether `--against` means a model file, a checkpoint folder or a hub repository, for `check_file`."""
    path = Path(against)
    if _is_engine(against) or against.lower() == TRANSFORMERS:
        return False
    if path.is_file():
        return MappedFile(path).bytes[:4] in (gguf_reader.MAGIC, *legacy.CONTAINERS)
    return path.is_dir() or is_hub_name(against)


def _ids_and_steps(
    file: ModelFile, prompt: str | None, tokens: Sequence[int] | None, steps: int | None
) -> tuple[list[int], int]:
    ids = prompt_ids(file, prompt, tokens)
    causal = architecture_of(file).read_config(file).causal
    if steps is None:
        steps = DEFAULT_STEPS if causal else 0
    if steps < 0 or (steps and not causal):
        raise InvalidInputError(
            f"steps cannot be {steps}" + ("" if causal else ": this model does not generate")
        )
    check_tokens(file, ids, steps)
    return ids, steps


def _checkpoint(source: PathLike | None, offline: bool) -> Path:
    if source is None:
        raise InvalidInputError(
            f"{TRANSFORMERS} needs the original checkpoint: --source FOLDER or OWNER/REPO"
        )
    folder = locate(source, offline)
    if not (folder / "config.json").is_file():
        raise InvalidInputError(f"{os.fspath(source)} is not a checkpoint folder: it has no config.json")
    return folder


def _against_transformers(
    file: ModelFile, folder: Path, ids: list[int], steps: int, tolerances: Tolerances, threads: int | None
) -> Report:
    report = _judge_and_explain(
        file, record_transformers(file, folder, ids, steps, threads), tolerances, threads
    )
    checks, notes = check_text(file, folder)
    return replace(report, checks=(*report.checks, *checks), notes=(*report.notes, *notes), blames_file=True)


def _judge_and_explain(file: ModelFile, trace: Trace, tolerances: Tolerances, threads: int | None) -> Report:
    with open_backend("reference", threads) as backend, np.errstate(all="ignore"):
        ordered = in_file_order(trace, dry_run(file, threads)[1]) if trace.qk_order == "hf" else trace
        report, criterion = judge(new_runner(file, backend, len(trace.tokens), "f32"), ordered, tolerances)
        if report.first_fault and criterion:
            causes = find_causes(file, ordered, report.first_fault, criterion, threads)
            note = "No cause was looked for, since too much of the model is unseen; add each blk.N.out"
            notes = (*report.notes, note) if causes is None else report.notes
            report = replace(report, causes=causes or (), notes=notes)
    return replace(report, trace=trace)


def _is_engine(name: str) -> bool:
    return name.lower() in (LLAMA_CPP, *map(str.lower, backend_names()))


def _load_trace(path: PathLike) -> Trace:
    if not Path(path).is_file():
        engines = ", ".join([LLAMA_CPP, TRANSFORMERS, *backend_names()])
        raise InvalidInputError(
            f"{os.fspath(path)!r} is neither a trace file nor a source, nor one of {engines}"
        )
    return Trace.load(path)
