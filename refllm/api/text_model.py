"""A loaded model that takes and gives text. Counterpart: llama.cpp's `common_init_result`."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from html import escape
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from refllm.api.chat import ChatOptions, ChatPrompt, Messages
from refllm.api.generation import Generation, GenerationOptions, Piece
from refllm.api.loading import (
    LoadOptions,
    fingerprint,
    load_engine,
    open_file,
    open_images,
    suggested_sampling,
)
from refllm.api.task import Embedding, Evaluation
from refllm.engine.engine import Engine
from refllm.engine.job import Request, check_tokens
from refllm.engine.prefix_cache import PrefixCache
from refllm.engine.sampling import Sampling
from refllm.engine.snapshot import load_snapshot, save_snapshot
from refllm.engine.vocabulary import TokenBytes
from refllm.errors import BackendError, InvalidInputError, UnsupportedError
from refllm.files import ModelFile, atomic_write
from refllm.files.file_guard import FileGuard
from refllm.files.model_file import full_name
from refllm.machine import Closing
from refllm.models.pooling import Pooler
from refllm.quant import PackedTensor, quantize
from refllm.text import ChatTemplate, Tokenizer

Prompt = str | Sequence[int]


class TextModel(Closing):
    """Safe to use from several threads. Up to `n_sequences` requests share each forward pass."""

    def __init__(self, path: str | os.PathLike[str], options: LoadOptions | None = None) -> None:
        started = time.perf_counter()
        self.options = options = options or LoadOptions()
        self._file: ModelFile | None = open_file(path, options)
        self.path = self.file.path
        self.tokenizer = Tokenizer(self.file)
        self.template = ChatTemplate(self.file, self.tokenizer, options.chat_template)
        self._engine = None if options.vocab_only else load_engine(self.file, options)
        self.images = open_images(self._engine, self.tokenizer, options) if self._engine else None
        self.n_vocab = self._engine.runner.model.config.n_vocab if self._engine else self.tokenizer.n_vocab
        self.n_ctx = self._engine.runner.n_ctx if self._engine else options.n_ctx or 0
        self._replaced: set[str] = set()
        self.load_s = time.perf_counter() - started

    @property
    def file(self) -> ModelFile:
        if self._file is None:
            raise BackendError("the model has been closed")
        return self._file

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise InvalidInputError(f"only the vocabulary of {self.file.path} was loaded")
        return self._engine

    @cached_property
    def vocabulary(self) -> TokenBytes:
        tokenizer = self.tokenizer
        n_text = tokenizer.n_vocab if tokenizer.has_text else 0  # a model's table may be padded beyond it

        def known(tokens: Iterable[int]) -> frozenset[int]:
            return frozenset(int(token) for token in tokens if 0 <= token < self.n_vocab)

        return TokenBytes(
            self.n_vocab,
            lambda token: tokenizer.piece(token, special=True) if token < n_text else b"",
            lambda text: tokenizer.encode(text, add_special=False),
            known(tokenizer.control_tokens) | frozenset(range(n_text, self.n_vocab)),
            known(tokenizer.end_of_generation),
            known(tokenizer.suppressed),
        )

    @cached_property
    def default_sampling(self) -> Sampling:
        return suggested_sampling(self.file)

    def describe(self) -> list[str]:
        """A few lines for a log."""
        return [f"{name}: {text}" for name, text in self.summary().items()]

    def summary(self) -> dict[str, str]:
        if self._engine is None:
            return {"model": str(self.file.path), "vocabulary": f"{self.n_vocab} tokens, and no weights"}
        runner = self.engine.runner
        tensors = self.file.tensors.values()
        sizes: dict[str, int] = {}
        for tensor in tensors:
            sizes[tensor.format.name] = sizes.get(tensor.format.name, 0) + tensor.data.nbytes
        types = ", ".join(f"{name} {size / 2**20:.1f} MiB" for name, size in sorted(sizes.items()))
        millions = sum(int(np.prod(tensor.shape)) for tensor in tensors) / 1e6
        config = runner.model.config
        architecture = self.file.get("general.architecture", str)
        return {
            "model": str(self.path),
            "shape": f"{architecture}, {millions:.0f}M weights, {config.n_layers} layers, "
            f"width {config.width}, vocabulary {self.n_vocab}",
            "weights": types,
            "context": f"{runner.n_sequences} x {runner.n_ctx} tokens (trained on {config.n_ctx_train}), "
            f"batch {runner.n_batch}",
            "cache": f"{runner.type_k}/{runner.type_v}, growing to {runner.cache_bytes / 2**20:.0f} MiB",
            "backend": runner.describe(),
            **({"images": self.images.describe()} if self.images else {}),
        }

    def _repr_html_(self) -> str:
        """The file's folder is left out, since notebooks get shared."""
        name = self.path.name
        facts = self.summary() | {"model": name} if self._file else {"model": f"{name} (closed)"}
        cell = 'style="text-align:left"'
        rows = (
            f"<tr><th {cell}>{name}</th><td {cell}>{escape(text)}</td></tr>" for name, text in facts.items()
        )
        return f"<table>{''.join(rows)}</table>"

    def tokenize(self, prompt: Prompt) -> list[int]:
        """A raw prompt's ids: its markers count, and BOS is added if the model wants. Ids pass through."""
        if not isinstance(prompt, str):
            return check_tokens(prompt, self.n_vocab)
        tokens = self.tokenizer.encode(prompt, add_special=True, parse_special=True)
        bos = self.tokenizer.bos
        return tokens if tokens or bos is None else [bos]  # the model needs something to start from

    @property
    def can_infill(self) -> bool:
        return None not in (self.tokenizer.fim_prefix, self.tokenizer.fim_suffix, self.tokenizer.fim_middle)

    def infill_prompt(self, prefix: Prompt, suffix: Prompt, suffix_first: bool = False) -> list[int]:
        """The prompt that asks for what goes between two texts."""
        t = self.tokenizer
        if t.fim_prefix is None or t.fim_suffix is None or t.fim_middle is None:
            raise UnsupportedError("this model has no fill-in-the-middle tokens")
        before, after = (
            [marker, *(t.encode(part, add_special=False) if isinstance(part, str) else self.tokenize(part))]
            for marker, part in ((t.fim_prefix, prefix), (t.fim_suffix, suffix))
        )
        start = [t.bos] if t.add_bos and t.bos is not None else []
        return [*start, *(after + before if suffix_first else before + after), t.fim_middle]

    def chat_prompt(self, messages: Messages, options: ChatOptions | None = None) -> ChatPrompt:
        return ChatPrompt(self.template, self.tokenizer, messages, options or ChatOptions(), self.images)

    def generate(
        self,
        prompt: Prompt | ChatPrompt,
        options: GenerationOptions | None = None,
        on_piece: Callable[[Piece], object] | None = None,
    ) -> Generation:
        """Check a request and queue it. It runs when iterated or waited for, or after `engine.start()`."""
        engine = self.engine
        ready = prompt if isinstance(prompt, ChatPrompt) else self.tokenize(prompt)
        options = options or GenerationOptions()
        return Generation(self.tokenizer, self.vocabulary, ready, options, on_piece).start(engine)

    def evaluate(
        self, tokens: Sequence[int], first: int, on_logits: Callable[[int, np.ndarray], None]
    ) -> None:
        """Give `on_logits` each batch's index and logits [n, V], for the tokens from `first` on."""
        Evaluation(on_logits).submit(self.engine, Request(tokens, rows_from=first)).wait()

    @cached_property
    def pooler(self) -> Pooler:
        return Pooler(self.file, self.engine.runner.model.config)

    @property
    def pooling(self) -> str | None:
        """How the file says to pool embeddings, if it does. A reranker's may not, but has a rank head."""
        if f"{self.file.get('general.architecture', str)}.pooling_type" in self.file.metadata:
            return self.engine.runner.model.config.pooling
        return "rank" if self.pooler.rank_head else None

    def embed(
        self,
        prompt: Prompt,
        pooling: str | None = None,
        normalize: bool = True,
        on_done: Callable[[Embedding], object] | None = None,
        index: int = 0,
    ) -> Embedding:
        """Queue a text; `.result()` is its vector. `pooling` defaults to the file's, or else the mean."""
        tokens = self.tokenize(prompt)
        pooling = pooling or self.pooling or "mean"
        rows_from = len(tokens) - 1 if self.pooler.rows_pooled(pooling) == "last" else 0
        request = Request(tokens, rows_from=rows_from, hidden=True, index=index)
        return Embedding(self.pooler, pooling, normalize, on_done).submit(self.engine, request)

    def allow_sequences(self, n_sequences: int) -> None:
        """Make room to generate this many at once, unless other threads are. The cache starts afresh."""
        if n_sequences > self.engine.runner.n_sequences:
            self.engine.resize(n_sequences)

    def clear_cache(self) -> None:
        self.engine.between_steps(lambda: self._cache.clear())

    def snapshot(self, tokens: Sequence[int]) -> bytes:
        """The KV cache's contents for as many of these tokens as it holds."""
        return self.engine.between_steps(
            lambda: save_snapshot(self._cache, list(tokens), self._fingerprint())
        )

    def restore(self, snapshot: bytes, name: str = "the saved state") -> list[int]:
        """Put a snapshot back, so that prompts that start with its tokens are cached. Returns those."""
        return self.engine.between_steps(
            lambda: load_snapshot(self._cache, snapshot, self._fingerprint(), name)
        )

    @property
    def _cache(self) -> PrefixCache:
        """Look it up only between steps: it is replaced after an interrupt."""
        return self.engine.scheduler.cache

    def _fingerprint(self) -> bytes:
        with FileGuard(self.engine.runner.tensors.values()).unchanged():
            return fingerprint(self.file, self.engine.runner, self._replaced)

    def save_prompt_cache(self, path: str | os.PathLike[str], tokens: Sequence[int]) -> None:
        with atomic_write(path, self.file.paths) as file:
            file.write(self.snapshot(tokens))

    def load_prompt_cache(self, path: str | os.PathLike[str]) -> list[int]:
        return self.restore(Path(path).read_bytes(), os.fspath(path))

    def tensor(self, name: str) -> PackedTensor:
        tensors = self.engine.runner.tensors
        return tensors[full_name(name, tensors, "the model")]

    def replace_tensor(self, name: str, tensor: PackedTensor | ArrayLike) -> None:
        """Use other weights from now on; an array is kept as F32. Running requests are cancelled."""
        name = full_name(name, self.engine.runner.tensors, "the model")
        packed = tensor if isinstance(tensor, PackedTensor) else quantize(tensor, "F32", name=name)
        scheduler = self.engine.scheduler

        def replace() -> None:
            scheduler.runner.replace_tensor(name, packed)
            self._replaced.add(name)
            for job in self.engine.jobs:
                if job.preempted or job in scheduler.running:
                    scheduler.finish(job, "cancelled")
            scheduler.cache.clear()

        self.engine.between_steps(replace)

    def close(self) -> None:
        """Cancel what is running, stop the threads and free the memory."""
        if engine := self._engine:
            engine.close()
        self._file = self._engine = self.images = None
        vars(self).pop("pooler", None)  # which holds tensors of the file
