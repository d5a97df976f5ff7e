"""The tokenizers of tiny test models: those of `refllm synth`, and a scored one."""

import numpy as np

from refllm.text.vocabulary import TokenType
from refllm.tools.tiny_vocabulary import _CORPUS, CHATML, N_VOCAB, _learn_merges, _token_lists, bpe_metadata

__all__ = ["CHATML", "N_VOCAB", "bpe_metadata", "spm_metadata"]


def spm_metadata():
    """Ids 0-2 are <unk>, <s> (BOS, added) and </s>; byte b is 3 + b. There is no chat template."""
    letters = sorted(set(_CORPUS.replace(" ", "▁")))
    merged = ["".join(pair) for pair in _learn_merges("▁", N_VOCAB - 3 - 256 - len(letters))]
    groups = [
        (TokenType.UNKNOWN, ["<unk>"]),
        (TokenType.CONTROL, ["<s>", "</s>"]),
        (TokenType.BYTE, [f"<0x{byte:02X}>" for byte in range(256)]),
        (TokenType.NORMAL, merged + letters),
    ]
    return _token_lists(groups) | {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.scores": -np.arange(N_VOCAB, dtype=np.float32),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
    }
