"""Tiny seeded models that can fail: unequal head counts, uneven norm weights, logits far from uniform."""

from dataclasses import replace

from refllm.tools.synthetic import Shape, write_random_model
from tests.tiny_vocab import N_VOCAB, bpe_metadata

TINY = Shape(
    n_layers=2,
    width=256,
    ffn_width=512,
    n_heads=8,
    n_kv_heads=2,
    head_dim=32,
    n_vocab=N_VOCAB,
    n_ctx=4096,
    optional=("output.weight",),
)


def tiny_model(path, type_name="F32", *, seed=0, metadata=None, **changes):
    """Write one with a BPE vocabulary and a chat template. `changes` are fields of `Shape`."""
    metadata = bpe_metadata() if metadata is None else metadata
    write_random_model(path, replace(TINY, **changes), type_name, seed, metadata)
    return path
