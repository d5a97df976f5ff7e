"""llama.cpp's sample templates, each with a tiny vocabulary that has its special tokens."""

import re
from functools import cache

import pytest

from refllm.text import ChatTemplate, Tokenizer
from refllm.text.vocabulary import TokenType
from tests.outside import PEER
from tests.text.vocabularies import model_file, with_tokens
from tests.tiny_vocab import bpe_metadata

FOLDER = PEER / "source/models/templates"
NO_CHAT = ("-tts", "translategemma")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not any(word in path.stem for word in NO_CHAT))
_SPECIAL = r"<\|[\w:\"]+\|>|<\|\w+>|<\w+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|<\|ifm\|\w+\|>"
_EOS = {
    "Apertus": "<|assistant_end|>",
    "Cohere": "<|END_OF_TURN_TOKEN|>",
    "Kimi-K3": "<|end_of_msg|>",
    "Inkling": "<|content_model_end_sampling|>",
    "Nano-v2": "<SPECIAL_12>",
    "Hy3": "<｜hy_eos:opensource｜>",
    "Seed-OSS": "<seed:eos>",
    "GigaChat3.1": "<|message_sep|>",
    "MiniMax-M1": "<end_of_sentence>",
    "MiniMax-M2": "[e~[",
    "MiniMax-M3": "[e~[",
    "gemma-2": "<end_of_turn>",
    "Reka": "<sep>",
    "-ling-": "<|role_end|>",
    "Laguna": "</assistant>",
}
_NOT_IN_THE_TEMPLATE = {
    "LFM2": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "gpt-oss": ["<|constrain|>"],
    "Llama-3": ["<|python_tag|>"],
    "Solar": ["<|flush|>"],
    "llm-jp": ["<|call|>", "<|return|>"],
}


def source_of(name):
    path = FOLDER / f"{name}.jinja"
    if not path.exists():
        pytest.skip("llama.cpp's source is not there")
    return path.read_text(encoding="utf-8")


def metadata_of(name):
    source, metadata = source_of(name), bpe_metadata()
    found = re.findall(_SPECIAL, source) + [
        t for key, ts in _NOT_IN_THE_TEMPLATE.items() if key in name for t in ts
    ]
    found += [text for key, text in _EOS.items() if key in name]
    new = [text for text in dict.fromkeys(found) if text not in metadata["tokenizer.ggml.tokens"]]
    metadata = with_tokens(metadata, new)
    metadata = with_tokens(metadata, ["<tool_call>", "</tool_call>"], TokenType.USER_DEFINED)
    for key, text in _EOS.items():
        if key in name and text in new:
            metadata["tokenizer.ggml.eos_token_id"] = metadata["tokenizer.ggml.tokens"].index(text)
    return metadata | {"tokenizer.chat_template": source}


@cache
def load(name):
    file = model_file(metadata_of(name))
    tokenizer = Tokenizer(file)
    return ChatTemplate(file, tokenizer), tokenizer
