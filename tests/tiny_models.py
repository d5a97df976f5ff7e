"""Tiny seeded models that can fail: unequal head counts, uneven norm weights, logits far from uniform."""

from dataclasses import replace

from refllm.tools.synthetic import TINY_SHAPES, write_random_model
from refllm.tools.tiny_vocabulary import vocabulary_for

TINY = TINY_SHAPES["llama"]


def tiny_model(path, type_name="F32", *, like="llama", seed=0, metadata=None, **changes):
    """Write one of `TINY_SHAPES`, with a vocabulary and a chat template. `changes` are fields of `Shape`."""
    shape = replace(TINY_SHAPES[like], **changes)
    metadata = vocabulary_for(shape.architecture) if metadata is None else metadata
    write_random_model(path, shape, type_name, seed, metadata)
    return path
