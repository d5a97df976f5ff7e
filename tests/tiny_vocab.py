"""The tokenizers of tiny test models."""

from refllm.tools.tiny_vocabulary import CHATML, N_VOCAB, bpe_metadata, spm_metadata

__all__ = ["CHATML", "N_VOCAB", "bpe_metadata", "spm_metadata"]
