"""Stream tensors into other formats.

Chunks of rows go from the mapped input, through a thread pool, into the output, so memory holds a few chunks
however large the model is.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from refllm.errors import InvalidInputError
from refllm.files import LazyTensor, ModelFile
from refllm.files.gguf_writer import parts_of
from refllm.quant import PackedTensor, dequantize
from refllm.tools.recipes import Choice

_CHUNK = 2**20  # weights that a thread takes at a time


class Encoder(NamedTuple):
    encode: Callable[[np.ndarray, int], PackedTensor]  # rows [n, in], and the expert that they are all from
    min_rows: int = 1  # that it wants at a time


Encoders = Callable[[Choice], Encoder]  # is asked for each tensor that changes, in the order of the file


@contextmanager
def converted_tensors(
    model: ModelFile,
    choices: Sequence[Choice],
    encoders: Encoders,
    threads: int,
    progress: Callable[[int, int], None] | None,
) -> Iterator[list[LazyTensor]]:
    """Tensors for `write_gguf`. `progress` is called with the weights done and their total."""
    done = 0
    total = sum(math.prod(choice.shape) for choice in choices)

    def produce(choice: Choice) -> Iterator[PackedTensor]:
        nonlocal done
        encoder = None if choice.format is choice.source else encoders(choice)
        for chunk in _converted(model.tensors[choice.name], choice, encoder, pool, threads):
            yield chunk
            done += math.prod(chunk.shape)
            if progress:
                progress(done, total)

    pool = ThreadPoolExecutor(threads, "refllm-quantize")
    try:
        yield [LazyTensor(c.name, c.format, c.shape, partial(produce, c)) for c in choices]
    finally:
        pool.shutdown(cancel_futures=True)


def _converted(
    tensor: PackedTensor | LazyTensor, choice: Choice, encoder: Encoder | None, pool: Executor, threads: int
) -> Iterator[PackedTensor]:
    """The tensor's rows in their new format, in order. Only a few chunks per thread are in flight."""
    if not math.prod(choice.shape):
        return
    step = max(encoder.min_rows if encoder else 1, _CHUNK // choice.shape[-1])
    expert_rows = choice.shape[-2] if len(choice.shape) > 1 else 1
    done = 0  # rows, over all parts
    pending: deque[Future[PackedTensor]] = deque()
    for part in parts_of(tensor):
        n_rows = math.prod(part.shape[:-1])
        start = 0
        while start < n_rows:
            expert, within = divmod(done, expert_rows)
            rows = range(start, start + min(step, n_rows - start, expert_rows - within))
            pending.append(pool.submit(_convert_chunk, part, rows, expert, choice.name, encoder))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
            start = rows.stop
            done += len(rows)
    while pending:
        yield pending.popleft().result()


def _convert_chunk(
    part: PackedTensor, rows: range, expert: int, name: str, encoder: Encoder | None
) -> PackedTensor:
    chunk = part.take_rows(slice(rows.start, rows.stop))
    weights = dequantize(chunk)
    if encoder:
        result = encoder.encode(weights, expert)
    elif np.isfinite(weights).all():
        result = replace(chunk, data=chunk.data.copy())
    else:
        raise InvalidInputError(f"{name} holds NaN or infinite weights")
    row_bytes = part.format.nbytes(part.shape[-1:])
    part.release(rows.start * row_bytes, rows.stop * row_bytes)
    return result
