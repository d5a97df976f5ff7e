"""Tiny seeded models that can fail: unequal head counts, uneven norm weights, logits far from uniform."""

from dataclasses import replace

import pytest

from refllm.tools.synthetic import TINY_SHAPES, write_random_model
from refllm.tools.tiny_vocabulary import vocabulary_for

TINY = TINY_SHAPES["llama"]
# A test of all shapes runs the others only with `-m slow`.
CORE_SHAPES = list(TINY_SHAPES)[: list(TINY_SHAPES).index("bert") + 1]
ALL_SHAPES = [
    pytest.param(name, marks=() if name in CORE_SHAPES else pytest.mark.slow) for name in TINY_SHAPES
]
ENCODERS = [name for name, shape in TINY_SHAPES.items() if not shape.settings.get("attention.causal", True)]
# Those of the others that give an op a new kind of shape, for tests that are too long even for `-m slow`.
UNUSUAL_SHAPES = (
    "deepseek2",
    "gemma4",
    "gemma4-ple",
    "lfm2",
    "mistral3",
    "nemotron_h",
    "qwen2moe",
    "qwen3next",
)
SAMPLED_SHAPES = [shape for shape in ALL_SHAPES if shape.values[0] in (*CORE_SHAPES, *UNUSUAL_SHAPES)]


def tiny_model(path, type_name="F32", *, like="llama", seed=0, metadata=None, **changes):
    """Write one of `TINY_SHAPES`, with a vocabulary and a chat template. `changes` are fields of `Shape`."""
    shape = replace(TINY_SHAPES[like], **changes)
    metadata = vocabulary_for(shape.architecture) if metadata is None else metadata
    write_random_model(path, shape, type_name, seed, metadata)
    return path
