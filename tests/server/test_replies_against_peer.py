"""Scripted models under llama.cpp's sample templates, served by refllm and by a live llama-server."""

import json
import re

import numpy as np
import pytest

from refllm.files import open_model, write_gguf
from refllm.quant import quantize
from refllm.text.bpe import BYTE_LETTERS
from refllm.text.vocabulary import TokenType
from tests.server.serving import llama_server, serving
from tests.text.real_templates import load, source_of
from tests.text.replies import ASK, TOOLS, written_reply
from tests.text.vocabularies import with_tokens
from tests.tiny_models import tiny_model
from tests.tiny_vocab import N_VOCAB, bpe_metadata

pytestmark = pytest.mark.peer

ARGUMENTS = {"city": "São Paulo", "days": 2}
ONE_OF_EACH_SYNTAX = [
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
    "GLM-4.7-Flash",
    "MiniMax-M2",
    "LFM2.5-8B-A1B",
    "ByteDance-Seed-OSS",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2",
    "moonshotai-Kimi-K2",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "muse-glimmer",
]


def scripted_model(path, name, script):
    """Its layers add nothing, so each token depends only on the last. The script is cut into new tokens."""
    metadata, pieces = bpe_metadata(), []
    for word in re.findall(r"(?s).{1,9}", script):
        piece = "".join(BYTE_LETTERS[byte] for byte in word.encode())
        if pieces and piece in (*pieces, *metadata["tokenizer.ggml.tokens"]):
            pieces[-1] += piece
        else:
            pieces.append(piece)
    metadata = with_tokens(metadata, pieces, TokenType.NORMAL) | {"tokenizer.chat_template": source_of(name)}
    tokenizer = load(name)[1]
    ends = [
        tokenizer.piece(token, special=True).decode()
        for token in tokenizer.end_of_generation
        if token >= N_VOCAB
    ]
    metadata = with_tokens(metadata, ends)
    n_vocab = len(metadata["tokenizer.ggml.tokens"])
    file = open_model(tiny_model(path.with_suffix(".random"), metadata=metadata, n_vocab=n_vocab, n_ctx=8192))
    weights = {key: np.zeros(tensor.shape, np.float32) for key, tensor in file.tensors.items()}
    weights["output_norm.weight"][:] = 1
    weights["output.weight"] = np.zeros_like(weights["token_embd.weight"])
    weights["token_embd.weight"][:, 0] = 1  # any prompt is at step 0
    for step, token in enumerate(range(N_VOCAB, N_VOCAB + len(pieces))):
        weights["output.weight"][token, step] = 1
        weights["token_embd.weight"][token, [0, step + 1]] = 0, 1
    weights["output.weight"][metadata["tokenizer.ggml.eos_token_id"], len(pieces)] = 1
    tensors = {key: quantize(array, "F32", name=key) for key, array in weights.items()}
    write_gguf(path, file.metadata, tensors, file.metadata_types)
    return path


def answers(tmp_path, name, script, **body):
    """(thinking, content, calls, finish reason) from refllm and from llama-server."""
    path = scripted_model(tmp_path / "scripted.gguf", name, script)
    flags = ("-c", 8192, "-np", 1)
    found = []
    for server in serving(path, *flags), llama_server(tmp_path / "log", "-m", path, "-t", 1, *flags):
        with server as client:
            (choice,) = client.chat(ASK, max_tokens=100, **body)["choices"]
        message = choice["message"]
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        texts = [(message.get(field) or "").strip() for field in ("reasoning_content", "content")]
        found.append((*texts, calls, choice["finish_reason"]))
    return found


@pytest.mark.parametrize("name", ONE_OF_EACH_SYNTAX)
def test_both_read_the_same_call(tmp_path, name):
    call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": ARGUMENTS}}
    message = {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [call]}
    script = written_reply(*load(name), message, TOOLS).rstrip()
    ours, theirs = answers(tmp_path, name, script, tools=TOOLS[:1])
    assert ours == ("Hm" if "Hm" in script else "", "", [("weather", ARGUMENTS)], "tool_calls")
    assert ours[1:] == theirs[1:]
    assert ours[0] == theirs[0].removesuffix("\n</think>")  # which it keeps if that is not one token


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("Qwen-Qwen3-0.6B", '<think>\nHm\n</think>\n\n{"a": 1}'),
        (
            "openai-gpt-oss-120b",
            '<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>{"a": 1}',
        ),
    ],
)
def test_both_let_thinking_come_before_json(tmp_path, name, script):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    ours, theirs = answers(
        tmp_path, name, script, response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    assert ours == theirs == ("Hm", '{"a": 1}', [], "stop")


def test_both_take_a_call_that_cuts_the_thinking_short(tmp_path):
    script = "I need it.\n<tool_call>\n<function=weather>\n"
    script += "<parameter=city>\nLima\n</parameter>\n</function>\n</tool_call>"
    ours, theirs = answers(tmp_path, "Qwen3.5-4B", script, tools=TOOLS[:1])
    assert ours == theirs == ("I need it.", "", [("weather", {"city": "Lima"})], "tool_calls")
