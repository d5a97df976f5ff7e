"""Calibration text: the caller's, or text that the model writes itself, which needs no corpus."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from refllm.api.chat import ChatPrompt
from refllm.api.generation import GenerationOptions
from refllm.api.loading import LoadOptions
from refllm.api.text_model import TextModel
from refllm.engine.sampling import Sampling
from refllm.files.opening import ModelSource
from refllm.models import architecture_of
from refllm.tools.calibration import Calibration
from refllm.tools.corpus import open_causal_model, text_chunks

__all__ = ["calibration_text"]

log = logging.getLogger(__name__)

_LENGTH = 256  # of a sampled sequence; with `_AT_ONCE`, it bounds the KV cache
_SHORTEST = 64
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
)  # fmt: skip
_QUESTIONS = (
    "Explain something surprising from science.", "Write a short program, and explain how it works.",
    "Tell me a story.", "I need some advice about my job.", "Make up a maths problem and solve it.",
    "Plan a weekend trip for me.", "Describe an event in history, and why it mattered.",
    "Draft a polite email for me.", "Compare two ideas in philosophy.", "Hi! What can you do?",
    "How do I debug a crash in my web server?",
)  # fmt: skip


def calibration_text(
    model: ModelSource, calibration: Calibration | None = None, threads: int | None = None
) -> list[list[int]]:
    """Sequences of token ids. On one machine, the same model always gives the same ones."""
    calibration = calibration or Calibration()
    file = open_causal_model(model, LoadOptions())
    widest = max(tensor.shape[-1] for tensor in file.tensors.values())
    n_tokens = calibration.n_tokens or int(np.clip(widest, 8192, 32768))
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
                model.generate(prompt, _sampling(seed, each, is_chat=isinstance(prompt, ChatPrompt)))
                for seed, prompt in itertools.islice(prompts, n_more)
            ]
            for generation in running:
                generation.wait()
                ending = [] if generation.end_token is None else [generation.end_token]
                sequences.append([*generation.prompt, *generation.tokens, *ending][:each])
                done += len(sequences[-1])
            progress("sampling text", min(done, n_tokens), n_tokens)
    return sequences


def _prompts(model: TextModel) -> Iterator[str | ChatPrompt]:
    """Two openings, and then a question if the model can chat; endlessly."""
    chats = []
    if "tokenizer.chat_template" in model.file.metadata:
        chats = [model.chat_prompt([{"role": "user", "content": question}]) for question in _QUESTIONS]
    questions = itertools.cycle([chat for chat in chats if len(chat.tokens) < model.n_ctx])
    openings = itertools.cycle(_OPENINGS)
    while True:
        yield from itertools.islice(openings, 2)
        yield from itertools.islice(questions, 1)


def _sampling(seed: int, max_tokens: int, is_chat: bool) -> GenerationOptions:
    # Little truncation, for variety. A chat model would end most plain texts after a line.
    sampling = Sampling(temperature=1, top_k=200, top_p=1, min_p=0, ignore_eos=not is_chat, seed=seed)
    return GenerationOptions(sampling=sampling, max_tokens=max_tokens)
