"""The half of `Llama` that works on token ids: `eval`, `scores`, `sample`, `generate` and saved states.

Its state is only a list of tokens and their logits. Each `eval` sends the engine the whole list, and the
engine finds all but the new tokens in its prefix cache.
"""

import os
import random
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from refllm.api.llama_arguments import grammar_from, listed, sampling_from
from refllm.api.llama_types import (
    LlamaGrammar,
    LlamaState,
    LlamaTokenizer,
    StoppingCriteria,
    StoppingCriteriaList,
)
from refllm.api.text_model import TextModel
from refllm.backends.memory import lazy_zeros
from refllm.engine.hooks import Hook, Intermediate
from refllm.engine.job import check_tokens
from refllm.engine.logprobs import log_softmax
from refllm.engine.prefix_cache import common_prefix
from refllm.engine.sampler import RANDOM_SEEDS, LogitsProcessor, Sampler
from refllm.engine.sampling import Sampling, check_number
from refllm.errors import BackendError, Cancelled, InvalidInputError
from refllm.machine import after_fork
from refllm.quant import PackedTensor


class Scored:
    """Tokens that have been evaluated, and the logits after the last one, or after each."""

    def __init__(self, shape: tuple[int, int] | None) -> None:
        self.tokens: list[int] = []
        self.all = None if shape is None else lazy_zeros(shape, np.float32)
        self.last: np.ndarray | None = None
        self.n_scored = 0  # `last` follows this many tokens
        self.stale = False  # a hook or a replaced weight may have changed them

    def record(self, index: int, logits: np.ndarray) -> None:
        if self.all is not None:
            self.all[index : index + len(logits)] = logits
        self.n_scored = 0  # until `last` is whole
        self.last = logits[-1].copy()
        self.n_scored = index + len(logits)


class LlamaTokens:
    def __init__(self, model: TextModel, logits_all: bool, seed: int | None, last_n_tokens_size: int) -> None:
        self._text_model: TextModel | None = model
        self._logits_all = logits_all
        self.last_n_tokens_size = last_n_tokens_size
        self._new_lock()
        after_fork(self, LlamaTokens._new_lock)
        self._scored = self._new_scored()
        self._n_cancels = 0
        self.set_seed(seed)

    def tokenize(self, text: bytes | str, add_bos: bool = True, special: bool = False) -> list[int]:
        return self._model.tokenizer.encode(text, add_special=add_bos, parse_special=special)

    def detokenize(
        self, tokens: Iterable[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """A token's bytes never depend on `prev_tokens`."""
        ids = list(tokens)
        tokenizer = self._model.tokenizer
        text = tokenizer.decode(ids, special)
        return text.removeprefix(b" ") if ids[:1] == [tokenizer.bos] and tokenizer.add_space_prefix else text

    def tokenizer(self) -> LlamaTokenizer:
        return LlamaTokenizer(self.tokenize, self.detokenize)

    def n_ctx(self) -> int:
        return self._model.n_ctx

    def n_vocab(self) -> int:
        return self._model.n_vocab

    def n_embd(self) -> int:
        file = self._model.file
        return file.get(f"{file.get('general.architecture', str)}.embedding_length", int)

    def token_bos(self) -> int:
        return -1 if (token := self._model.tokenizer.bos) is None else token

    def token_eos(self) -> int:
        return -1 if (token := self._model.tokenizer.eos) is None else token

    def token_nl(self) -> int:
        return self.tokenize("\n", add_bos=False)[-1]

    def set_seed(self, seed: int | None) -> None:
        if seed is not None:
            check_number("seed", seed, whole=True)
        self._seed = None if seed in RANDOM_SEEDS else seed

    @property
    def n_tokens(self) -> int:
        """How many tokens have been evaluated. Lower it to take some back."""
        return len(self._scored.tokens)

    @n_tokens.setter
    def n_tokens(self, n: int) -> None:
        check_number("n_tokens", n, whole=True, low=0, high=self.n_tokens)
        del self._scored.tokens[n:]

    @property
    def input_ids(self) -> np.ndarray:
        """[n_ctx], of which the first `n_tokens` count."""
        ids = np.zeros(self.n_ctx(), np.intc)
        ids[: self.n_tokens] = self._scored.tokens
        return ids

    @property
    def scores(self) -> np.ndarray:
        """[n_ctx, V]: row i is the logits after token i. Without `logits_all`, only the last token's."""
        with self._lock:
            if self._scored.all is not None:
                return self._scored.all
            scores = lazy_zeros((self.n_ctx(), self.n_vocab()), np.float32)
            if self.n_tokens:
                scores[self.n_tokens - 1] = self._last_logits()
            return scores

    # llama-cpp-python marks these two as private, but its own examples use them.
    @property
    def _input_ids(self) -> np.ndarray:
        return self.input_ids[: self.n_tokens]

    @property
    def _scores(self) -> np.ndarray:
        return self.scores[: self.n_tokens]

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(self._scored.tokens, maxlen=self.n_ctx())

    @property
    def eval_logits(self) -> deque[list[float]]:
        kept = self.n_ctx() if self._logits_all else 1
        return deque(self._scores[-kept:].tolist(), maxlen=kept)

    def reset(self) -> None:
        """Forget the evaluated tokens, and empty the cache."""
        with self._lock:
            self._model.clear_cache()
            self._scored.tokens = []

    def eval(self, tokens: Iterable[int]) -> None:
        """Add tokens to the sequence. If it fails or is cancelled, none is added."""
        with self._lock:
            scored = self._scored
            everything = scored.tokens + check_tokens(tokens, self.n_vocab())
            if len(everything) > len(scored.tokens):
                first = len(scored.tokens) if self._logits_all else len(everything) - 1
                self._model.evaluate(everything, first, scored.record)
                scored.tokens = everything

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessor | None = None,
        grammar: LlamaGrammar | None = None,
        idx: int | None = None,
    ) -> int:
        """A token to follow those evaluated, or the one at `idx`. The penalties look at them all."""
        sampling = sampling_from(
            temp, top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, tfs_z=tfs_z,
            mirostat_mode=mirostat_mode, mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta,
            repeat_penalty=repeat_penalty, frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
        )  # fmt: skip
        sampler = self._sampler(
            replace(sampling, penalize_prompt=True), penalize_nl, grammar, logits_processor
        )
        with self._lock:
            if idx is None or idx == self.n_tokens - 1:
                return sampler.sample(self._last_logits(), self._scored.tokens)
            if not self._logits_all or not 0 <= idx < self.n_tokens:
                raise InvalidInputError(f"idx must be below {self.n_tokens}, and needs logits_all=True")
            return sampler.sample(self.scores[idx], self._scored.tokens[: idx + 1])

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessor | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        grammar: LlamaGrammar | None = None,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Tokens, end of text included, until the context is full. Tokens that are sent in are added too."""
        sampling = sampling_from(
            temp, top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, tfs_z=tfs_z,
            mirostat_mode=mirostat_mode, mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta,
            repeat_penalty=repeat_penalty, frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty,
        )  # fmt: skip
        sampler = self._sampler(sampling, penalize_nl, grammar, logits_processor)
        n_cancels = self._n_cancels
        criteria = StoppingCriteriaList(listed(stopping_criteria))
        context = ([] if reset else self._scored.tokens) + check_tokens(tokens, self.n_vocab())
        while True:
            if n_cancels != self._n_cancels:
                raise Cancelled("the generation was cancelled")
            with self._lock:  # another thread may have used the model since the last token
                self.n_tokens = self._n_reusable(context)
                self._scored.stale = False
                self.eval(context[self.n_tokens :])
                logits = self._last_logits()
            token = sampler.sample(logits, context)
            if criteria and criteria(np.array(context, np.intc), logits):
                return
            sent = yield token
            context += [token, *check_tokens(() if sent is None else sent, self.n_vocab())]
            if len(context) > self.n_ctx():
                return

    def cancel(self) -> None:
        """From another thread: stop whatever is running, in its prompt too."""
        self._n_cancels += 1
        self._model.engine.cancel_all()

    def save_state(self) -> LlamaState:
        with self._lock:
            tokens = self._scored.tokens
            rows = self._scores if self._logits_all else self._scores[-1:]
            data = self._model.snapshot(tokens)
            return LlamaState(
                np.array(tokens, np.intc), rows.copy(), len(tokens), data, len(data), self._seed
            )

    def load_state(self, state: LlamaState) -> None:
        """A state from another model, or a damaged one, is refused and changes nothing."""
        if not isinstance(state, LlamaState):
            raise InvalidInputError(f"load_state takes what save_state returns, not {type(state).__name__}")
        with self._lock:
            self._model.restore(state.llama_state)
            tokens = check_tokens(state.input_ids[: state.n_tokens], self.n_vocab())
            self._scored = self._new_scored()
            self._seed = state.seed
            if len(tokens) > self.n_ctx() or (self._logits_all and len(state.scores) < len(tokens)):
                self.eval(tokens)  # it was saved without all its logits
            elif tokens:
                self._scored.record(len(tokens) - len(state.scores), state.scores)
                self._scored.tokens = tokens

    def save_prompt_cache(self, path: str | os.PathLike[str]) -> None:
        """Write the cache for the evaluated tokens to a file, as `--prompt-cache` does."""
        self._model.save_prompt_cache(path, self._scored.tokens)

    def load_prompt_cache(self, path: str | os.PathLike[str]) -> list[int]:
        """Read such a file. Prompts that start with the tokens that it returns need not compute them."""
        return self._model.load_prompt_cache(path)

    @contextmanager
    def hook(self, pattern: str, function: Callable[[Intermediate], np.ndarray | None]) -> Iterator[None]:
        """Within the `with` block, call `function` on each intermediate that fits; see docs/hooks.md."""
        try:
            with self._model.engine.hooked(Hook(pattern, function)):
                yield
        finally:
            self._scored.stale = True

    def tensor(self, name: str) -> PackedTensor:
        """A weight as it is stored; `refllm.quant.dequantize` makes an array of it."""
        return self._model.tensor(name)

    def replace_tensor(self, name: str, tensor: PackedTensor | ArrayLike) -> None:
        """Use other values for a weight from now on, and `reset`. The file is not changed."""
        with self._lock:
            self._scored.stale = True
            self._model.replace_tensor(name, tensor)
            self.reset()

    @staticmethod
    def logits_to_logprobs(logits: ArrayLike, axis: int = -1) -> np.ndarray:
        return log_softmax(np.asarray(logits, np.float32), axis)

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return common_prefix(list(a), list(b))

    @property
    def _model(self) -> TextModel:
        if self._text_model is None:
            raise BackendError("the model has been closed")
        return self._text_model

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def _new_scored(self) -> Scored:
        return Scored((self.n_ctx(), self.n_vocab()) if self._logits_all else None)

    def _n_reusable(self, tokens: list[int]) -> int:
        """How many of these tokens have logits that need not be computed again."""
        hooked = self._scored.stale or self._model.engine.runner.hooks
        return 0 if hooked else common_prefix(self._scored.tokens, tokens)

    def _last_logits(self) -> np.ndarray:
        scored = self._scored
        if not scored.tokens:
            raise InvalidInputError("no token has been evaluated yet")
        if scored.all is not None:
            return scored.all[len(scored.tokens) - 1].copy()
        if scored.last is None or scored.n_scored != len(scored.tokens):  # tokens were taken back
            self._model.evaluate(scored.tokens, len(scored.tokens) - 1, scored.record)
        assert scored.last is not None
        return scored.last

    def _seeded(self, sampling: Sampling, seed: int | None = None) -> Sampling:
        """A call with no seed of its own takes the next in the series that the model's seed starts."""
        if seed is None and self._seed is not None:
            seed = self._seed = random.Random(int(self._seed)).randrange(2**32 - 1)
        return replace(sampling, seed=seed, repeat_last_n=self.last_n_tokens_size)

    def _sampler(
        self,
        sampling: Sampling,
        penalize_nl: bool,
        grammar: LlamaGrammar | None,
        processor: LogitsProcessor | None,
    ) -> Sampler:
        if not penalize_nl:
            warnings.warn("penalize_nl has no effect, here or in llama-cpp-python", stacklevel=3)
        return Sampler(
            self._seeded(sampling), self._model.vocabulary, grammar_from(grammar), listed(processor)
        )
