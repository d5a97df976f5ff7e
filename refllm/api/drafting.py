"""Choose and load the drafters of speculative decoding. Counterpart: `common_params_speculative`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refllm.engine.block_drafter import BlockDrafter
from refllm.engine.drafters import ModelDrafter, NgramDrafter, as_text
from refllm.engine.job import Job
from refllm.engine.mtp_drafter import MtpDrafter
from refllm.engine.runner import Runner
from refllm.engine.sampling import check_number
from refllm.engine.speculation import Drafter
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import ModelFile, open_model
from refllm.models import load_model
from refllm.models.dspark import PACKINGS
from refllm.models.mtp import is_mtp_alone

MAX_DRAFT = 1024
MAX_PADDING = 512  # by which the vocabularies of two models of a family may differ in size
DEFAULT_MODEL_DRAFT = 8


@dataclass(frozen=True, kw_only=True)
class Drafting:
    """The drafters that are set are asked in this order: n-grams, `function`, `model` or `mtp`."""

    ngram: bool = False
    ngram_shortest: int = 3  # tokens that must match
    ngram_longest: int = 48  # a longer match is preferred, up to this
    ngram_max_tokens: int = 48
    function: Callable[[np.ndarray], ArrayLike] | None = None  # from the tokens so far to a draft
    model: str | os.PathLike[str] | None = None  # a small model, a DSpark drafter or an MTP block
    max_tokens: int | None = None  # in one of the model's drafts
    min_tokens: int = 0  # ask the model for this many even if that seems not to pay
    min_probability: float = 0.0  # its draft ends before a guess that it is less sure of
    mtp: bool = False  # draft with the multi-token prediction block of `model`, or else of the model itself

    def __post_init__(self) -> None:
        for name in ("ngram_shortest", "ngram_longest", "ngram_max_tokens"):
            check_number(name, getattr(self, name), whole=True, low=1, high=MAX_DRAFT)
        check_number("the longest draft", self.max_tokens or 0, whole=True, low=0, high=MAX_DRAFT)
        check_number("the shortest draft", self.min_tokens, whole=True, low=0, high=MAX_DRAFT)
        check_number("a draft's minimum probability", self.min_probability, low=0, high=1)


def load_drafters(options: Drafting, file: ModelFile, runner: Runner) -> list[Drafter]:
    """For the model of this file and runner. A draft model shares its backend, and so its threads."""
    drafters: list[Drafter] = []
    if options.ngram:
        drafters.append(NgramDrafter(options.ngram_max_tokens, options.ngram_shortest, options.ngram_longest))
    if options.function is not None:
        drafters.append(FunctionDrafter(options.function))
    if (options.model is not None or options.mtp) and options.max_tokens != 0:
        draft = file if options.model is None else open_model(options.model)
        drafters.append(_load(draft, options, file, runner))
        drafters[-1].min_tokens = options.min_tokens
    return drafters


def _load(draft: ModelFile, options: Drafting, file: ModelFile, runner: Runner) -> Drafter:
    architecture = draft.get("general.architecture", str)
    if options.mtp or is_mtp_alone(draft):
        if architecture != (wanted := file.get("general.architecture", str)):
            raise InvalidInputError(
                f"{draft.path} is of the architecture {architecture}; an MTP block for this model is {wanted}"
            )
        return MtpDrafter(draft, runner, options.max_tokens or DEFAULT_MODEL_DRAFT, options.min_probability)
    if architecture in PACKINGS:
        return BlockDrafter(draft, runner, options.max_tokens, options.min_probability)
    ours, theirs = (source.get("tokenizer.ggml.tokens", list, []) for source in (file, draft))
    # Padding and a few special tokens vary within a family. They can only cost a wrong guess.
    n_differing = sum(a != b for a, b in zip(ours, theirs, strict=False))
    model = load_model(draft, runner.backend, n_ctx=runner.n_ctx)
    if not model.config.causal:
        raise UnsupportedError(f"{draft.path} is an encoder, so it cannot draft")
    sizes = model.config.n_vocab, runner.model.config.n_vocab
    if abs(sizes[0] - sizes[1]) > MAX_PADDING or n_differing > len(ours) // 100:
        raise InvalidInputError(
            f"{draft.path} cannot draft for {file.path}: their vocabularies differ "
            f"({sizes[0]} and {sizes[1]} tokens, {n_differing} of them unlike)"
        )
    own = Runner(model, runner.n_ctx, runner.n_batch, runner.n_sequences)
    return ModelDrafter(own, options.max_tokens or DEFAULT_MODEL_DRAFT, options.min_probability)


class FunctionDrafter(Drafter):
    max_tokens = 64
    cost_per_token = False

    def __init__(self, function: Callable[[np.ndarray], ArrayLike]) -> None:
        self._function = function

    def propose(self, wanted: Mapping[Job, int]) -> dict[Job, Sequence[int]]:
        drafts = {job: np.asarray(self._function(np.array(job.tokens, np.intc))) for job in wanted}
        if any(draft.ndim != 1 or (draft.size and draft.dtype.kind not in "iu") for draft in drafts.values()):
            raise InvalidInputError("a draft model must return a flat array of token ids")
        return {job: draft.tolist() for job, draft in drafts.items()}


class LlamaDraftModel(ABC):
    """As in llama-cpp-python: from the token ids so far to a guess at the next few."""

    @abstractmethod
    def __call__(self, input_ids: np.ndarray, /, **kwargs: Any) -> np.ndarray: ...


class LlamaPromptLookupDecoding(LlamaDraftModel):
    """Guess that the text goes on as it did the last time that it ended in the same few tokens."""

    def __init__(self, max_ngram_size: int = 2, num_pred_tokens: int = 10) -> None:
        self.max_ngram_size = max_ngram_size
        self.num_pred_tokens = num_pred_tokens

    def __call__(self, input_ids: np.ndarray, /, **kwargs: Any) -> np.ndarray:
        tokens = input_ids.tolist()
        drafter = NgramDrafter(self.num_pred_tokens, 1, self.max_ngram_size)
        return np.array(drafter.look_up(as_text(tokens), tokens, self.num_pred_tokens), np.intc)


def drafting_from(draft_model: Any) -> Drafting:
    """From `Llama`'s argument."""
    if type(draft_model) is LlamaPromptLookupDecoding:  # the engine's own keeps its text from step to step
        longest = draft_model.max_ngram_size
        n_tokens = draft_model.num_pred_tokens
        return Drafting(ngram=True, ngram_shortest=1, ngram_longest=longest, ngram_max_tokens=n_tokens)
    if isinstance(draft_model, str | os.PathLike):
        return Drafting(model=draft_model)
    if isinstance(draft_model, Drafting):
        return draft_model
    if draft_model is not None and not callable(draft_model):
        raise InvalidInputError("draft_model must be a LlamaDraftModel, or the path of a model file")
    return Drafting(function=draft_model)
