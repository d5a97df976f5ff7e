"""`Llama`, with the arguments, defaults and results of llama-cpp-python's, so that its scripts run."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from refllm.api import llama_arguments as arguments
from refllm.api.chat import ChatOptions, ChatPrompt, Messages
from refllm.api.chat_handler import projector_path
from refllm.api.drafting import drafting_from
from refllm.api.embedding import RankPrompts, check_text, embed_all, naming, truncated
from refllm.api.generation import Generation, GenerationOptions
from refllm.api.image_sources import ImageSources
from refllm.api.llama_tokens import LlamaTokens, Scored
from refllm.api.llama_types import (
    ContextSizes,
    LlamaGrammar,
    LlamaRAMCache,
    StoppingCriteria,
    StoppingCriteriaList,
)
from refllm.api.loading import LoadOptions
from refllm.api.replies import ChatReply, CompletionReply, Json, embedding_reply
from refllm.api.text_model import Prompt, TextModel
from refllm.engine.sampler import LogitsProcessor
from refllm.engine.sampling import Sampling
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.machine import Closing
from refllm.models.config import POOLINGS
from refllm.text import ChatTemplate

logger = logging.getLogger(__name__)

MAX_BATCH = 16  # prompts of a list that are generated at once
ANYWHERE = ImageSources(any_file=True, hosts=("*",))  # as in llama-cpp-python


class LlamaSetup(NamedTuple):
    """All that it takes to load a `Llama` again."""

    model_path: str
    options: LoadOptions
    chat_format: str | None
    pooling_type: int
    seed: int | None
    last_n_tokens_size: int
    logits_all: bool
    spm_infill: bool
    verbose: bool


class Llama(LlamaTokens, Closing):
    """A GGUF model. docs/python.md lists the arguments, and where we differ from llama-cpp-python."""

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_gpu_layers: int | str = 0,
        tensor_split: Sequence[float] | None = None,
        vocab_only: bool = False,
        kv_overrides: Mapping[str, Any] | None = None,
        seed: int | None = 0xFFFFFFFF,
        n_ctx: int = 512,
        n_batch: int = 512,
        n_threads: int | None = None,
        rope_scaling_type: int | None = -1,
        pooling_type: int = -1,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_orig_ctx: int = 0,
        logits_all: bool = False,
        embedding: bool = False,
        last_n_tokens_size: int = 64,
        lora_scale: float = 1.0,
        lora_path: str | os.PathLike[str] | None = None,
        chat_format: str | None = None,
        chat_handler: Any = None,
        draft_model: Any = None,
        type_k: int | str | None = None,
        type_v: int | str | None = None,
        spm_infill: bool = False,
        verbose: bool = True,
        backend: str | None = None,
        ray: str | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
        swa_full: bool | None = None,
        cpu_moe: bool = False,
        n_cpu_moe: int = 0,
        **kwargs: Any,
    ) -> None:
        self.verbose = verbose
        if idle := arguments.check_other_arguments(kwargs):
            with self._log_shown():
                logger.info("no effect in refllm: %s", ", ".join(idle))
        if pooling_type not in range(-1, len(POOLINGS)):
            raise UnsupportedError(f"pooling_type {pooling_type} is not supported; use -1 to 4")
        options = LoadOptions(
            backend=backend,
            threads=None if n_threads in (0, -1) else n_threads,
            n_ctx=n_ctx,
            n_batch=n_batch,
            type_k=arguments.cache_type(type_k),
            type_v=arguments.cache_type(type_v),
            swa_full=bool(swa_full),
            kv_overrides=kv_overrides or {},
            rope_scaling=arguments.rope_scaling(rope_scaling_type),
            rope_freq_base=rope_freq_base,
            rope_freq_scale=rope_freq_scale,
            yarn_orig_ctx=yarn_orig_ctx,
            lora=[(lora_path, lora_scale)] if lora_path else [],
            n_gpu_layers=arguments.gpu_layers(n_gpu_layers, backend, ray),
            tensor_split=() if tensor_split is None else tensor_split,
            cpu_moe=bool(cpu_moe),
            n_cpu_moe=n_cpu_moe,
            ray=ray,
            drafting=drafting_from(draft_model),
            mmproj=projector_path(mmproj, chat_handler),
            image_min_tokens=image_min_tokens,
            image_max_tokens=image_max_tokens,
            vocab_only=vocab_only,
        )
        self._load(
            LlamaSetup(
                os.fspath(model_path), options, chat_format=chat_format, pooling_type=pooling_type, seed=seed,
                last_n_tokens_size=last_n_tokens_size, logits_all=logits_all, spm_infill=spm_infill,
                verbose=verbose,
            )
        )  # fmt: skip

    def _load(self, setup: LlamaSetup) -> None:
        self._setup = setup
        self.model_path = setup.model_path
        self.verbose = setup.verbose
        options = replace(setup.options, chat_template=arguments.template_from(setup.chat_format))
        with self._log_shown():
            model = TextModel(setup.model_path, options)
            if model.template.fallback:  # llama-cpp-python takes a file with no template for Llama 2
                model.template = ChatTemplate(model.file, model.tokenizer, default="llama2")
            for line in model.describe():
                logger.info("%s", line)
        logits_all = setup.logits_all and not options.vocab_only
        super().__init__(model, logits_all, setup.seed, setup.last_n_tokens_size)
        self.n_batch = min(options.n_batch, model.n_ctx)
        self.n_threads = options.threads if options.vocab_only else model.engine.runner.backend.threads
        self.metadata = arguments.metadata_texts(model.file.metadata)

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: Sequence[str] | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """A model from Hugging Face, fetched once. `filename` may be a pattern such as "*Q8_0.gguf"."""
        if additional_files or cache_dir:
            warnings.warn(
                "additional_files and cache_dir are ignored: all shards are fetched, into REFLLM_CACHE",
                stacklevel=2,
            )
        return cls(arguments.fetch_pretrained(repo_id, filename, local_dir), **kwargs)

    def create_completion(
        self,
        prompt: Prompt | Sequence[Prompt],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = (),
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        logits_processor: LogitsProcessor | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Any:
        """Continue a text or a list of ids. A list of prompts runs as one batch, with a choice for each.

        Returns a dict, or with `stream` an iterator of dicts.
        """
        echo = echo and not stream  # as in llama-cpp-python
        sampling = arguments.sampling_from(
            temperature, top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, tfs_z=tfs_z,
            mirostat_mode=mirostat_mode, mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta,
            repeat_penalty=repeat_penalty, frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty, logit_bias=logit_bias,
        )  # fmt: skip
        options = self._options(sampling, seed, max_tokens, stop, grammar, logits_processor)
        options = replace(options, logprobs=logprobs, prompt_logprobs=echo and logprobs is not None)
        if stopping_criteria is not None:
            options = replace(options, stop_when=StoppingCriteriaList(arguments.listed(stopping_criteria)))
        prompts = _as_list(prompt)
        texts = [each if isinstance(each, str) else None for each in prompts]
        if suffix is not None and self._model.can_infill:
            prompts = [self._model.infill_prompt(each, suffix, self._setup.spm_infill) for each in prompts]
            suffix = None
        ids = [self._model.tokenize(each) for each in prompts]

        def reply(generations: list[Generation]) -> CompletionReply:
            return CompletionReply(self._model, model or self.model_path, generations, echo, texts)

        if stream:
            return (_with_suffix(chunk, suffix) for chunk in self._stream(ids, options, reply))
        with self._running(ids, options) as generations:
            result = reply(generations).whole()
        for choice, tokens in zip(result["choices"], ids, strict=True):
            if options.prompt_logprobs and tokens[0] == self.token_bos():
                choice["logprobs"] = _without_bos(choice["logprobs"])
        return _with_suffix(result, suffix)

    __call__ = create_completion

    def create_chat_completion(
        self,
        messages: Messages,
        functions: Sequence[Mapping[str, Any]] | None = None,
        function_call: str | Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
        response_format: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessor | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_sources: ImageSources = ANYWHERE,
    ) -> Any:
        """The assistant's next message. Returns a dict, or with `stream` an iterator of dicts."""
        sampling = arguments.sampling_from(
            temperature, top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p, tfs_z=tfs_z,
            mirostat_mode=mirostat_mode, mirostat_tau=mirostat_tau, mirostat_eta=mirostat_eta,
            repeat_penalty=repeat_penalty, frequency_penalty=frequency_penalty,
            presence_penalty=presence_penalty, logit_bias=logit_bias,
        )  # fmt: skip
        options = self._options(sampling, seed, max_tokens, stop, grammar, logits_processor)
        options = replace(options, logprobs=(top_logprobs or 0) if logprobs else None)
        if functions is not None:  # the older spelling of tools
            tools = [{"type": "function", "function": function} for function in functions]
        if function_call is not None:
            tool_choice = function_call if isinstance(function_call, str) else {"function": function_call}
        chat = ChatOptions(
            tools=tools,
            tool_choice=tool_choice,
            response_format=response_format,
            template_variables=chat_template_kwargs or {},
            image_sources=image_sources,
        )
        with self._log_shown():
            prompt = self._model.chat_prompt(messages, chat)

        def reply(generations: list[Generation]) -> ChatReply:
            return ChatReply(self._model, model or self.model_path, generations)

        legacy = functions is not None or isinstance(tool_choice, Mapping)
        if stream:
            return (
                _with_function_call(chunk, "delta", legacy)
                for chunk in self._stream([prompt], options, reply)
            )
        with self._running([prompt], options) as generations:
            return _with_function_call(reply(generations).whole(), "message", legacy)

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """`create_chat_completion`, with its results as objects of the `openai` package."""
        try:
            from openai.types.chat import ChatCompletion, ChatCompletionChunk
        except ImportError:
            raise UnsupportedError("create_chat_completion_openai_v1 needs the openai package") from None
        reply = self.create_chat_completion(*args, **kwargs)
        # `construct` does not validate, so it lets our finish reason "cancelled" through.
        if isinstance(reply, dict):
            return ChatCompletion.construct(**reply)
        return (ChatCompletionChunk.construct(**chunk) for chunk in reply)

    @property
    def context_params(self) -> ContextSizes:
        return ContextSizes(self.n_ctx(), self.n_batch, self.n_threads)

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Json:
        return embedding_reply(model or self.model_path, *self._embed(input, False, True))

    def embed(
        self,
        input: str | Sequence[str],
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
    ) -> Any:
        """A vector for each text, or with no pooling a vector for each of its tokens."""
        vectors, n_tokens = self._embed(input, normalize, truncate)
        output = vectors[0].tolist() if isinstance(input, str) else [vector.tolist() for vector in vectors]
        return (output, n_tokens) if return_count else output

    def rank(self, query: str, documents: Sequence[str], truncate: bool = False) -> list[float]:
        """A reranker's score for each document, in their order. `truncate` cuts one that is too long."""
        if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
            raise InvalidInputError(f"documents must be a list of strings, not {type(documents).__name__}")
        prompts = RankPrompts(self._model, query, truncate, "; pass truncate=True to cut it")
        texts = [prompts.tokens(index, document) for index, document in enumerate(documents)]
        return [float(scores[0]) for scores in embed_all(self._model, texts, "rank")]

    @property
    def chat_format(self) -> str | None:
        return self._setup.chat_format

    @chat_format.setter
    def chat_format(self, name: str | None) -> None:
        model = self._model
        model.template = ChatTemplate(model.file, model.tokenizer, arguments.template_from(name))
        self._setup = self._setup._replace(chat_format=name)

    def set_cache(self, cache: LlamaRAMCache | None) -> None:
        """Earlier prompts are always reused, from one context's worth of memory. This gives them more."""
        if not isinstance(cache, LlamaRAMCache | None):
            raise InvalidInputError(f"set_cache takes a LlamaRAMCache, not {type(cache).__name__}")
        if cache is not None:
            runner = self._model.engine.runner
            n_contexts = cache.capacity_bytes * runner.n_sequences // max(1, runner.cache_bytes)
            self._model.allow_sequences(min(1 + n_contexts, MAX_BATCH))

    def pooling_type(self) -> int:
        asked = self._setup.pooling_type
        return asked if asked >= 0 else POOLINGS.index(self._model.pooling or "none")

    def close(self) -> None:
        """Free the model's memory and threads. Any later use is an error."""
        if model := self._text_model:
            model.close()
        self._text_model = None  # the tokenizer is large too
        self._scored = Scored(None)

    def __del__(self) -> None:
        with suppress(Exception):  # loading may have failed, or the interpreter may be half gone
            self.close()

    def __repr__(self) -> str:
        state = f"n_ctx={self.n_ctx()}" if self._text_model else "closed"
        return f"Llama({Path(self.model_path).name!r}, {state})"

    def _repr_html_(self) -> str | None:
        return self._text_model._repr_html_() if self._text_model else None

    def __getstate__(self) -> LlamaSetup:
        """A pickled model is loaded again from its file."""
        return self._setup

    def __setstate__(self, state: LlamaSetup | dict[str, Any]) -> None:
        if isinstance(state, dict):  # as version 0.1.0 pickled it
            Llama.__init__(self, **state)
        else:
            self._load(state)

    def _options(
        self,
        sampling: Sampling,
        seed: int | None,
        max_tokens: int | None,
        stop: str | Sequence[str] | None,
        grammar: LlamaGrammar | None,
        logits_processor: LogitsProcessor | None,
    ) -> GenerationOptions:
        """From the arguments that completions and chats share."""
        return GenerationOptions(
            sampling=self._seeded(sampling, seed),
            max_tokens=None if isinstance(max_tokens, Integral) and max_tokens <= 0 else max_tokens,
            stop=stop or (),
            grammar=arguments.grammar_from(grammar),
            logits_processors=arguments.listed(logits_processor),
        )

    @contextmanager
    def _running(
        self, prompts: Sequence[list[int] | ChatPrompt], options: GenerationOptions
    ) -> Iterator[list[Generation]]:
        """Start the generations. Afterwards the last one is the sequence that `eval` and `scores` see."""
        self._model.allow_sequences(min(len(prompts), MAX_BATCH))
        scored = self._new_scored()
        last = prompts[-1]
        tokens = last.tokens if isinstance(last, ChatPrompt) else last
        first = max(0, len(tokens) - 1)
        with self._lock:
            if scored.all is not None and self._scored.all is not None:
                first = min(first, self._n_reusable(tokens))
                scored.all[:first] = self._scored.all[:first]
        generations = []
        try:
            for index, each in enumerate(prompts[:-1]):
                generations.append(self._model.generate(each, replace(options, index=index)))
            options = replace(options, index=len(prompts) - 1)
            has_images = isinstance(last, ChatPrompt) and last.images  # `eval` cannot go on from ids alone
            if self._logits_all and not has_images:
                options = replace(options, on_logits=scored.record, logits_from=first)
            elif not has_images:
                options = replace(options, on_last_logits=scored.record)
            generations.append(self._model.generate(last, options))
            yield generations
        finally:
            for generation in generations:
                generation.cancel()
        n_evaluated = scored.n_scored
        if options.on_last_logits and generations[-1].timings.n_generated:  # even if the logits were gone
            n_evaluated = len(generations[-1].context) - 1
        scored.tokens = generations[-1].context[:n_evaluated]
        with self._lock:
            self._scored = scored
        with self._log_shown():
            for generation in generations:
                logger.info("%s", generation.timings)

    def _stream(
        self,
        prompts: Sequence[list[int] | ChatPrompt],
        options: GenerationOptions,
        make_reply: Callable[[list[Generation]], CompletionReply | ChatReply],
    ) -> Iterator[Json]:
        with self._running(prompts, options) as generations:
            reply = make_reply(generations)
            streams = dict(enumerate(map(iter, generations)))
            while streams:  # a piece from each in turn
                for index, pieces in list(streams.items()):
                    if (piece := next(pieces, None)) is None:
                        del streams[index]
                    else:
                        yield from reply.chunks(index, piece)

    def _embed(self, input: Any, normalize: bool, truncate: bool) -> tuple[list[np.ndarray], int]:
        texts = [] if isinstance(input, list | tuple) and not input else _as_list(input)
        pooling = POOLINGS[self.pooling_type()]
        ids = []
        for index, text in enumerate(texts):
            with naming(f"input {index}"):
                tokens = self.tokenize(text) if isinstance(text, str) else self._model.tokenize(text)
            if truncate and len(tokens) > self.n_ctx():
                # Last-token pooling reads the closing token, so it must survive the cut.
                is_closed = pooling == "last" and tokens[-1] in self._model.vocabulary.control
                tokens = truncated(self._model, tokens, n_closing=int(is_closed))
            ids.append(check_text(self._model, tokens, f"input {index}"))
        return embed_all(self._model, ids, pooling, normalize), sum(map(len, ids))

    @contextmanager
    def _log_shown(self) -> Iterator[None]:
        """With `verbose`, our log goes to stderr for a while, unless the program has set up logging."""
        ours = logging.getLogger("refllm")
        handler = logging.StreamHandler(sys.stderr)
        level = ours.level
        if not self.verbose or logging.getLogger().handlers or len(ours.handlers) > 1:
            yield
            return
        ours.addHandler(handler)
        ours.setLevel(logging.INFO)
        try:
            yield
        finally:
            ours.removeHandler(handler)
            ours.setLevel(level)


def _as_list(prompt: Any) -> list[Any]:
    """One prompt or several, as a list of prompts."""
    kinds = str | list | tuple | np.ndarray
    if not isinstance(prompt, kinds):
        raise InvalidInputError(f"a prompt must be a string or token ids, not {type(prompt).__name__}")
    several = not isinstance(prompt, str) and len(prompt) and isinstance(prompt[0], kinds)
    return list(prompt) if several else [prompt]


def _without_bos(logprobs: Json) -> Json:
    """llama-cpp-python leaves BOS out of an echo, and still gives the first token no log-probability."""
    table = {name: column[1:] for name, column in logprobs.items()}
    if table["tokens"]:
        table["token_logprobs"][0] = table["top_logprobs"][0] = None
    return table


def _with_suffix(reply: Json, suffix: str | None) -> Json:
    """For a model that cannot fill in the middle, a suffix only follows the text."""
    for choice in reply["choices"]:
        if suffix and choice["finish_reason"]:
            choice["text"] += suffix
    return reply


def _with_function_call(reply: Json, key: str, wanted: bool) -> Json:
    """llama-cpp-python repeats a named call under the key that OpenAI's API used to have."""
    message = reply["choices"][0][key]
    if wanted and "tool_calls" in message:
        message["function_call"] = message["tool_calls"][0]["function"]
    return reply
