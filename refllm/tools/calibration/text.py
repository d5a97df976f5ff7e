"""Calibration text: the caller's, or text that the model writes itself, which needs no corpus."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from refllm.api.generation import Generation, GenerationOptions
from refllm.api.loading import LoadOptions
from refllm.api.text_model import TextModel
from refllm.engine.prefix_cache import common_prefix
from refllm.engine.sampling import Sampling
from refllm.errors import ChatTemplateError
from refllm.files.opening import ModelSource
from refllm.models import architecture_of
from refllm.tools.calibration import Calibration
from refllm.tools.corpus import open_causal_model, text_chunks

__all__ = ["calibration_text"]

log = logging.getLogger(__name__)

_LENGTH = 256  # of a sampled sequence; with `_AT_ONCE`, it bounds the KV cache
_SHORTEST = 64
_SHORTEST_REPLY = 16
_AT_ONCE = 16
_FILE_CHUNK = 512

# What the model continues. They only need to send it in many directions.
_OPENINGS = (
    "The history of", "import os\nimport sys\n\n\ndef", "It was late in the evening when",
    "Abstract. We", "#include <stdio.h>\n\n", "The city council voted on Tuesday to",
    "Theorem 2. Let", "export async function", '"I never said that," she',
    "In biology,", "class", "Dear", "Ingredients:\n", "SELECT", "Chapter 1\n\n", "# Installation\n\n",
    "El", "public class", "Many people believe that", "Die", '{\n  "', "According to a new study,",
    "Les", "fn main() {\n", "A", "中国", "The", "In 18",
    "The match ended", "Version 2.1 was released", "Patients with", "Section 4. The tenant",
)  # fmt: skip
_QUESTIONS = (
    "Explain something surprising from science.", "Write a short program, and explain how it works.",
    "Tell me a story.", "I need some advice about my job.", "Make up a maths problem and solve it.",
    "Plan a weekend trip for me.", "Describe an event in history, and why it mattered.",
    "Draft a polite email for me.", "Compare two ideas in philosophy.", "Hi! What can you do?",
    "How do I debug a crash in my web server?",
)  # fmt: skip
# The starts of messages that the model finishes itself, since it reads more than its own kind of reply.
_UNFINISHED = (
    ("system", "You are a"), ("user", "My"), ("system", "You work for"), ("user", "why does"),
    ("system", "Answer"), ("user", "Can you"), ("system", "Your task is to"), ("user", "I tried"),
)  # fmt: skip


def calibration_text(
    model: ModelSource, calibration: Calibration | None = None, threads: int | None = None
) -> list[list[int]]:
    """Sequences of token ids. On one machine a model repeats them, unless its template prints the date."""
    calibration = calibration or Calibration()
    file = open_causal_model(model, LoadOptions())
    widest = max(tensor.shape[-1] for tensor in file.tensors.values())
    n_tokens = calibration.n_tokens or int(np.clip(1.5 * widest, 8192, 32768))
    longest = architecture_of(file).read_config(file).n_ctx_train or _FILE_CHUNK
    if calibration.text is None:
        return _sample(file.path, n_tokens, min(_LENGTH, longest), threads, calibration.progress)
    length = min(_FILE_CHUNK, longest)
    chunks = text_chunks(file, calibration.text, length, parse_special=True, remedy="give more text")
    if len(chunks) < n_tokens // length:
        log.warning("calibrating on only %d tokens of the %d wanted", len(chunks) * length, n_tokens)
    # Evenly spread, since a long file often holds one kind of text after another.
    chosen = np.linspace(0, len(chunks) - 1, min(len(chunks), n_tokens // length)).round()
    return [chunks[int(index)] for index in chosen]


def _sample(
    path: Path, n_tokens: int, length: int, threads: int | None, progress: Callable[[str, int, int], None]
) -> list[list[int]]:
    sequences: list[list[int]] = []
    done = 0
    progress("sampling text", 0, n_tokens)
    options = LoadOptions(threads=threads, n_ctx=length, n_sequences=_AT_ONCE)
    with TextModel(path, options) as model:
        prompts = enumerate(_prompts(model))
        while done < n_tokens:
            # The last few tokens come from shorter sequences, not from fewer: a full batch is far faster.
            each = min(length, max(_SHORTEST, math.ceil((n_tokens - done) / _AT_ONCE)))
            n_more = min(_AT_ONCE, math.ceil((n_tokens - done) / each))
            running = [
                _continue(model, prompt, is_chat, seed, each)
                for seed, (prompt, is_chat) in itertools.islice(prompts, n_more)
            ]
            for generation in running:
                generation.wait()
                sequences.append([*generation.prompt, *generation.tokens])
                done += len(sequences[-1])
            progress("sampling text", min(done, n_tokens), n_tokens)
    return sequences


def _prompts(model: TextModel) -> Iterator[tuple[list[int], bool]]:
    """Two openings, then a chat if the model has a template; endlessly. With each, whether it is a chat."""
    offered = _chats(model) if "tokenizer.chat_template" in model.file.metadata else ()
    # A template's own system prompt may leave no room for a reply.
    chats = itertools.cycle(tokens for tokens in offered if len(tokens) + _SHORTEST_REPLY <= model.n_ctx)
    openings = itertools.cycle(map(model.tokenize, _OPENINGS))
    while True:
        yield from ((tokens, False) for tokens in itertools.islice(openings, 2))
        yield from ((tokens, True) for tokens in itertools.islice(chats, 1))


def _chats(model: TextModel) -> Iterator[list[int]]:
    """Questions and unfinished messages, in turns."""
    for question, (role, start) in zip(_QUESTIONS, itertools.cycle(_UNFINISHED)):
        asking = {"role": "user", "content": question}
        yield model.chat_prompt([asking]).tokens
        after = [] if role == "user" else [asking]
        versions = [[{"role": role, "content": f"{start} {word}"}, *after] for word in ("one", "two")]
        try:
            one, two = (model.chat_prompt(messages).tokens for messages in versions)
        except ChatTemplateError:  # some refuse a system message
            continue
        yield one[: common_prefix(one, two)]


def _continue(model: TextModel, prompt: list[int], is_chat: bool, seed: int, length: int) -> Generation:
    # A chat goes on past the end of a turn, and the model writes both sides. A plain text may not end,
    # as a chat model would end most of them after a line.
    vocabulary = replace(model.vocabulary, ends=()) if is_chat else model.vocabulary
    # Little truncation, for variety.
    sampling = Sampling(temperature=1, top_k=200, top_p=1, min_p=0, ignore_eos=not is_chat, seed=seed)
    options = GenerationOptions(sampling=sampling, max_tokens=max(length - len(prompt), _SHORTEST_REPLY))
    return Generation(model.tokenizer, vocabulary, prompt, options).start(model.engine)
