"""Tokenizers and templates for tests, made from metadata with no file."""

from pathlib import Path

import numpy as np

from refllm.files import ModelFile
from refllm.text import ChatTemplate, Tokenizer
from refllm.text.vocabulary import TokenType
from tests.tiny_vocab import bpe_metadata


def model_file(metadata, **changes):
    """`changes` name keys under tokenizer.ggml; None removes one."""
    metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return ModelFile((Path("tiny.gguf"),), "GGUF v3", {k: v for k, v in metadata.items() if v is not None})


def tokenizer_of(metadata, **changes):
    return Tokenizer(model_file(metadata, **changes))


def with_tokens(metadata, texts, kind=TokenType.CONTROL):
    grown = {"tokenizer.ggml.tokens": metadata["tokenizer.ggml.tokens"] + texts}
    for key, value in (("tokenizer.ggml.token_type", kind), ("tokenizer.ggml.scores", 0)):
        if key in metadata:
            grown[key] = np.append(metadata[key], np.full(len(texts), value, metadata[key].dtype))
    return metadata | grown


def template_of(source, metadata=None):
    return ChatTemplate(model_file(metadata or bpe_metadata()), template=source)


def user(content):
    return {"role": "user", "content": content}


def check_vectors(vocabulary_path, tokenizer):
    separator = b"\n__ggml_vocab_test__\n"  # some files end with one, and some do not
    texts = Path(f"{vocabulary_path}.inp").read_bytes().removesuffix(separator).split(separator)
    lines = Path(f"{vocabulary_path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, add_special=False) == [int(token) for token in line.split()], text
