"""How well a model predicts a text, and how far its predictions are from a base model's.

Each chunk of the text runs on its own, and only its second half is scored, so that every prediction has
some context. Perplexity is exp(mean negative log-likelihood). Under mild quantization its errors in both
directions cancel; KL divergence from the base counts them all. Counterpart: llama-perplexity.
"""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from refllm.api.loading import LoadOptions, load_runner
from refllm.engine.runner import Runner
from refllm.errors import InvalidInputError, NumericalError
from refllm.files import ModelFile
from refllm.files.base_logits import FLOOR, BaseLogits, write_base_logits
from refllm.files.opening import ModelSource
from refllm.text import Tokenizer
from refllm.tools.corpus import open_causal_model, text_chunks, with_bos
from refllm.tools.divergence import kl_divergence, log_softmax

__all__ = ["Perplexity", "measure_divergence", "measure_perplexity"]

log = logging.getLogger(__name__)

_REFERENCE_LIMIT = (
    500_000_000  # weights; above it, `reference` would need hours for a text of the usual length
)


@dataclass(frozen=True)
class Perplexity:
    """One entry per scored token. The last three lists are empty if there was no base."""

    surprise: list[float] = field(default_factory=list, repr=False)  # NLL: -log p of the next token
    base_surprise: list[float] = field(default_factory=list, repr=False)
    kl: list[float] = field(default_factory=list, repr=False)
    same_top: list[bool] = field(default_factory=list, repr=False)

    @property
    def value(self) -> float:
        return _exp_of_mean(self.surprise)[0]

    @property
    def error(self) -> float:
        """The standard error of `value`."""
        return _exp_of_mean(self.surprise)[1]

    def __repr__(self) -> str:
        lines = []
        if self.kl:
            median, p99 = np.percentile(self.kl, [50, 99])
            lines = [
                "Base PPL        = {:.4f} +/- {:.5f}".format(*_exp_of_mean(self.base_surprise)),
                "PPL / base PPL  = {:.5f} +/- {:.5f}".format(
                    *_exp_of_mean(np.subtract(self.surprise, self.base_surprise).tolist())
                ),
                "Mean KL         = {:.4g} +/- {:.2g}".format(*_mean_and_error(self.kl))
                + f" (median {median:.4g}, 99% {p99:.4g}, worst {max(self.kl):.4g})",
                "Same top token  = {:.2%} +/- {:.2%}".format(*_mean_and_error(self.same_top)),
            ]
        return "\n".join([*lines, f"Final estimate: PPL = {self.value:.4f} +/- {self.error:.5f}"])


def measure_perplexity(
    model: ModelSource,
    text: str,
    *,
    against: ModelSource | None = None,
    n_ctx: int = 512,
    chunks: int | None = None,
    options: LoadOptions | None = None,
    progress: Callable[[Perplexity, int, int], None] | None = None,
    save_logits: str | os.PathLike[str] | None = None,
) -> Perplexity:
    """Score `text` in chunks of `n_ctx` tokens. A `ModelFile` is taken as it is, edited tensors and all.

    With `against`, a small model's default backend is `reference`, whose float activations leave only the
    weights to differ. The base has no adapters and an F16 cache, so a file against itself measures those.
    `progress` gets the result so far, the chunks done and their number. `save_logits` names a file to write
    for `measure_divergence`.
    """
    options = replace(options or LoadOptions(), n_ctx=n_ctx, n_sequences=1)
    file = open_causal_model(model, options)
    is_small = sum(math.prod(tensor.shape) for tensor in file.tensors.values()) <= _REFERENCE_LIMIT
    if against is not None and is_small and not options.backend and options.n_gpu_layers in (0, "auto"):
        options = replace(options, backend="reference")
    parts = text_chunks(file, text, n_ctx, chunks)
    result = Perplexity()
    base_file = None if against is None else open_causal_model(against, options)
    with ExitStack() as stack:
        runner = stack.enter_context(load_runner(file, options))
        base = None
        if base_file:
            plain = replace(
                options, lora=(), control_vectors=(), control_vector_layers=None, type_k="f16", type_v="f16"
            )
            base = stack.enter_context(load_runner(base_file, plain))
            _check_comparable(file, runner, base_file, base)
        save = None
        if save_logits is not None:
            inputs = [*file.paths, *(base_file.paths if base_file else ())]
            save = stack.enter_context(
                write_base_logits(save_logits, parts, runner.model.config.n_vocab, inputs)
            )
        for done, tokens in enumerate(parts, 1):
            logits = _scored_logits(file, runner, tokens)
            result.surprise.extend(_surprise(logits, tokens))
            if save:
                for row in logits:
                    save(log_softmax(row))
            if base and base_file:
                truth = _scored_logits(base_file, base, tokens)
                result.base_surprise.extend(_surprise(truth, tokens))
                result.kl.extend(kl_divergence(truth, logits).tolist())
                result.same_top.extend((truth.argmax(axis=1) == logits.argmax(axis=1)).tolist())
            if progress:
                progress(result, done, len(parts))
    return result


def measure_divergence(
    model: ModelSource,
    base_logits: str | os.PathLike[str],
    *,
    chunks: int | None = None,
    options: LoadOptions | None = None,
    progress: Callable[[Perplexity, int, int], None] | None = None,
) -> Perplexity:
    """As `measure_perplexity` with `against`, from the base's saved logits. They hold the text too."""
    base = BaseLogits(base_logits)
    if chunks is not None and chunks < 1:
        raise InvalidInputError(f"the number of chunks must be at least 1, not {chunks}")
    options = replace(options or LoadOptions(), n_ctx=base.n_ctx, n_sequences=1)
    file = open_causal_model(model, options)
    parts = with_bos(Tokenizer(file), base.chunks[:chunks])
    result = Perplexity()
    with load_runner(file, options) as runner:
        if (n_vocab := runner.model.config.n_vocab) != base.n_vocab:
            raise InvalidInputError(f"{base_logits} is for a vocabulary of {base.n_vocab}, not of {n_vocab}")
        for index, tokens in enumerate(parts):
            logits = _scored_logits(file, runner, tokens)
            rows = zip(
                base.log_probabilities(index), map(log_softmax, logits), tokens[-len(logits) :], strict=True
            )
            for log_p, log_q, token in rows:
                kept = log_p > FLOOR  # the file has rounded the rest up
                result.surprise.append(-float(log_q[token]))
                result.base_surprise.append(-float(log_p[token]))
                result.kl.append(float(np.exp(log_p[kept]) @ (log_p[kept] - log_q[kept])))
                result.same_top.append(bool(log_p.argmax() == log_q.argmax()))
            if progress:
                progress(result, index + 1, len(parts))
    return result


def _scored_logits(file: ModelFile, runner: Runner, tokens: list[int]) -> np.ndarray:
    """The predictions made in the chunk's second half. Nothing follows the last token, so it is not run."""
    logits = runner.logits(tokens[:-1], n_outputs=len(tokens) - 1 - len(tokens) // 2)
    if not np.isfinite(logits).all():
        raise NumericalError(f"{file.path} gives logits that are NaN or infinite")
    return logits


def _surprise(logits: np.ndarray, tokens: list[int]) -> Iterator[float]:
    for row, token in zip(logits, tokens[-len(logits) :], strict=True):
        yield -float(log_softmax(row)[token])


def _check_comparable(file: ModelFile, runner: Runner, base_file: ModelFile, base: Runner) -> None:
    ours, theirs = (each.get("tokenizer.ggml.tokens", list, []) for each in (file, base_file))
    if ours != theirs or runner.model.config.n_vocab != base.model.config.n_vocab:
        raise InvalidInputError(
            f"{file.path} and {base_file.path} have different vocabularies, so their predictions cannot "
            "be compared"
        )
    if runner.backend.rounds_activations:
        log.warning("the %s backend rounds activations, which adds to the KL", runner.backend.name)


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _exp_of_mean(values: list[float]) -> tuple[float, float]:
    mean, error = _mean_and_error(values)
    with np.errstate(over="ignore"):  # a broken model's perplexity is infinite
        value = float(np.exp(mean))
    return value, value * error
