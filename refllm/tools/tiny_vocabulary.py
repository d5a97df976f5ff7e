"""Complete GGUF tokenizer metadata for models with random weights: 384 tokens, in BPE or WordPiece."""

from collections import Counter
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from refllm.models.vision.qwen import IMAGE_END, IMAGE_PAD, IMAGE_START
from refllm.text.bpe import BYTE_LETTERS
from refllm.text.vocabulary import TokenType

N_VOCAB = 384
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = (
    "Hello world, the capital of France is Paris. The user asks a question and the assistant gives the "
    "answer. Once upon a time there was a little system that read one token after another, and then it "
    "wrote a story about the weather in the mountains, where nothing happens in winter"
)


def vocabulary_for(architecture: str, n_vocab: int = N_VOCAB) -> dict[str, Any]:
    """The kind that suits the architecture, padded with unused tokens up to `n_vocab`."""
    markers = (IMAGE_START, IMAGE_PAD, IMAGE_END) if architecture == "qwen35" else ()
    metadata = (
        wordpiece_metadata() if architecture.startswith(("bert", "nomic-bert")) else bpe_metadata(markers)
    )
    padding = _token_lists([(TokenType.UNUSED, [f"[PAD{token}]" for token in range(N_VOCAB, n_vocab)])])
    tokens, types = padding
    return metadata | {
        tokens: metadata[tokens] + padding[tokens],
        types: np.concatenate([metadata[types], padding[types]]),
    }


@cache
def _learn_merges(space: str, count: int) -> list[tuple[str, str]]:
    """Join the commonest pair of neighbours, again and again."""
    words = [list(space + word) for word in _CORPUS.split()]
    merges = list[tuple[str, str]]()
    while len(merges) < count:
        ((left, right), _) = Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0]
        merges.append((left, right))
        for word in words:
            for i in range(len(word)):
                if word[i : i + 2] == [left, right]:
                    word[i : i + 2] = [left + right]
    return merges


def _token_lists(groups: list[tuple[TokenType, list[str]]]) -> dict[str, Any]:
    return {
        "tokenizer.ggml.tokens": [text for _, texts in groups for text in texts],
        "tokenizer.ggml.token_type": np.array([kind for kind, texts in groups for _ in texts], np.int32),
    }


def bpe_metadata(markers: tuple[str, ...] = ()) -> dict[str, Any]:
    """Ids 0-2 are <|endoftext|> (EOS), <|im_start|> (BOS, not added) and <|im_end|>; byte b is 3 + b."""
    merges = _learn_merges("Ġ", N_VOCAB - 3 - 256 - len(markers) - 2)
    groups = [
        (TokenType.CONTROL, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]),
        (TokenType.NORMAL, [BYTE_LETTERS[byte] for byte in range(256)] + ["".join(pair) for pair in merges]),
        (TokenType.CONTROL, list(markers)),
        (TokenType.USER_DEFINED, ["<think>", "</think>"]),
    ]
    return _token_lists(groups) | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def wordpiece_metadata() -> dict[str, Any]:
    """Ids 0-4 are [PAD], [UNK], [CLS], [SEP] and [MASK]. Every text is put between [CLS] and [SEP]."""
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = _CORPUS.lower().split()
    pieces = [f"▁{letter}" for letter in letters] + letters
    pieces += [f"▁{word[:size]}" for word in words if word.isalpha() for size in range(2, len(word) + 1)]
    pieces += [word[-size:] for size in (2, 3, 4) for word in words if word.isalpha()]
    pieces += [f"▁{number}" for number in range(10, N_VOCAB)]
    markers = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    groups = [(TokenType.CONTROL, markers), (TokenType.NORMAL, list(dict.fromkeys(pieces))[: N_VOCAB - 5])]
    roles = ("padding", "unknown", "bos", "seperator", "mask")
    return _token_lists(groups) | {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.token_type_count": 2,
        **{f"tokenizer.ggml.{role}_token_id": token for token, role in enumerate(roles)},
    }
