"""From a model, some text and the name of an engine to a trace, and from that to a report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from refllm.backends import Backend, backend_names, open_backend
from refllm.backends.cache import CACHE_TYPES
from refllm.errors import ContextOverflowError, InvalidInputError
from refllm.files import ModelFile
from refllm.files.opening import ModelSource, as_model_file
from refllm.models import architecture_of
from refllm.text import Tokenizer
from refllm.tools.diff.judge import judge
from refllm.tools.diff.llama_cpp import record_llama_cpp
from refllm.tools.diff.report import Check, Report
from refllm.tools.diff.running import new_runner, record_backend
from refllm.tools.diff.tolerances import Tolerances
from refllm.tools.diff.trace import Trace

PathLike = str | os.PathLike[str]
LLAMA_CPP = "llama.cpp"
DEFAULT_PROMPT = "The capital of France is Paris, and 12 + 30 makes"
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
) -> Report:
    """Judge an engine on this model. The report is true if it agrees, so `assert diff(...)` is a test.

    `against` is "llama.cpp", a backend or its name, or a trace or its path. A trace has its own tokens, so a
    `prompt` or `tokens` given with one is only compared with them. The other options are those of `record`.
    """
    file = as_model_file(model)
    allowed = Tolerances(tolerances, tolerance_scale)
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
        _check_tokens(file, trace.tokens, 0)
    with open_backend("reference", threads) as backend, np.errstate(all="ignore"):
        report = judge(new_runner(file, backend, len(trace.tokens), "f32"), trace, allowed)
    if prompt is None and tokens is None:
        return report
    return replace(
        report, checks=(_compare_ids(_prompt_ids(file, prompt, tokens), trace.prompt), *report.checks)
    )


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
    ids = _prompt_ids(file, prompt, tokens)
    causal = architecture_of(file).read_config(file).causal
    if steps is None:
        steps = DEFAULT_STEPS if causal else 0
    if steps < 0 or (steps and not causal):
        raise InvalidInputError(
            f"steps cannot be {steps}" + ("" if causal else ": this model does not generate")
        )
    if cache_type not in CACHE_TYPES:
        raise InvalidInputError(
            f"there is no cache type {cache_type!r}; choose from {', '.join(CACHE_TYPES)}"
        )
    _check_tokens(file, ids, steps)
    if isinstance(engine, str) and engine.lower() == LLAMA_CPP:
        return record_llama_cpp(file, prompt, ids, steps, cache_type, threads, llama_cpp)
    if llama_cpp:
        raise InvalidInputError(f"a llama.cpp build is of use only against {LLAMA_CPP}")
    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(engine, threads)) if isinstance(engine, str) else engine
        return record_backend(new_runner(file, backend, len(ids) + steps, cache_type), ids, steps)


def _is_engine(name: str) -> bool:
    return name.lower() in (LLAMA_CPP, *map(str.lower, backend_names()))


def _load_trace(path: PathLike) -> Trace:
    if not Path(path).is_file():
        engines = ", ".join([LLAMA_CPP, *backend_names()])
        raise InvalidInputError(f"{os.fspath(path)!r} is neither a trace file nor one of {engines}")
    return Trace.load(path)


def _prompt_ids(file: ModelFile, prompt: str | None, tokens: Sequence[int] | None) -> list[int]:
    if tokens is not None:
        if prompt is not None:
            raise InvalidInputError("give a prompt or tokens, not both")
        return list(tokens)
    if prompt is None and file.get("tokenizer.ggml.model", str, "none") in ("none", "no_vocab"):
        n_vocab = architecture_of(file).read_config(file).n_vocab
        return np.random.default_rng(0).integers(n_vocab, size=16).tolist()
    return Tokenizer(file).encode(DEFAULT_PROMPT if prompt is None else prompt, True, True)


def _check_tokens(file: ModelFile, tokens: Sequence[int] | np.ndarray, steps: int) -> None:
    config = architecture_of(file).read_config(file)
    size = len(tokens) + steps
    if not len(tokens):
        raise InvalidInputError("the prompt has no tokens")
    for token in tokens:
        if not isinstance(token, int | np.integer) or not 0 <= token < config.n_vocab:
            raise InvalidInputError(f"token id {token} is outside the vocabulary of {config.n_vocab}")
    if size > (limit := config.max_positions or config.n_ctx_train):
        raise ContextOverflowError(f"{size} tokens do not fit this model's context of {limit}")


def _compare_ids(ours: list[int], theirs: list[int]) -> Check:
    wrong = [index for index, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b]
    at = wrong[0] if wrong else 0
    detail = f"the ids from there are {theirs[at : at + 6]}, not {ours[at : at + 6]}"
    return Check("tokens", "tokenize", None, "", len(wrong), 0, at, detail)
