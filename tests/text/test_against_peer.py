"""Token ids, pieces, roles and built-in templates against libllama, on llama.cpp's own files."""

import ctypes
import json
import random
import re
import sys
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest

from refllm.convert.checkpoint import Checkpoint
from refllm.convert.vocabulary import convert_vocabulary
from refllm.errors import ChatTemplateError
from refllm.files import open_model, write_gguf
from refllm.text import Tokenizer
from refllm.text.split_patterns import PRE_TOKENIZERS
from refllm.text.spm import BYTE_NAMES
from tests.convert.checkpoints import write_files
from tests.outside import peer_path, run_peer, run_refllm
from tests.text.vocabularies import check_vectors, template_of, user
from tests.tiny_vocab import bpe_metadata, spm_metadata

pytestmark = pytest.mark.peer

WITH_VECTORS = (
    "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 "
    "refact starcoder"
)
WORDS = (
    "the The THE hello World camelCase HTTPServer I'm we'LL don't 'S 've naïve ÉCOLE Straße ǅ ſ İ "
    '1 22 333 4444 1234567 3.14 ½ ² ٣٤٥ Ⅳ ０ . , ... !? -- => // /* $ + ^ ~ | ` _ \\ " ( ] { < > @a #B '
    "中文 日本語です カタカナ 한국어 Привет МИР γειά عربى हिन्दी ไทย "
    "🦙 👨‍👩‍👧 ❤️ € © — “ 。 ！ ▁ Ġ <0x41> 𐐀 "
    "ㄅㄆ ㄱ 、 … ، । ｶ 㐀 ΟΔΟΣ / <sentinel:12> IMGIMGABZ [\u200c <\u200c \u200d"
)
SHARED_TEMPLATES = (
    "chatml phi3 phi4 falcon3 llama3 llama4 granite command-r gemma llama2-sys llama2-sys-bos "
    "llama2-sys-strip mistral-v1 mistral-v3 mistral-v3-tekken mistral-v7 mistral-v7-tekken vicuna "
    "vicuna-orca openchat deepseek deepseek2 deepseek3"
)
BITS = [
    *WORDS.split(),
    *[" "] * 12,
    *[
        "  ",
        "    ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        " \n ",
        "\x0b",
        "\x0c",
        "\x00",
        "\x04",
        "\x1c",
        "\x7f",
        "\x85",
    ],
    *["\xa0", "\u2028", "\u3000", "\u200b", "\ufeff", "\ufffd", "e\u0301", "\u0301", "\ue000", "\U000e0041"],
]


class Opaque(ctypes.Structure):
    """Room for llama_model_params, which we pass along unread but for `vocab_only`."""

    _fields_ = [("bytes", ctypes.c_uint8 * 256)]


@cache
def libllama():
    library = ctypes.CDLL(peer_path(f"build/bin/libllama.{'dylib' if sys.platform == 'darwin' else 'so'}"))
    library.llama_model_default_params.restype = Opaque
    library.llama_model_load_from_file.restype = library.llama_model_get_vocab.restype = ctypes.c_void_p
    return library


class PeerVocabulary:
    def __init__(self, pointer):
        self.pointer = ctypes.c_void_p(pointer)

    def ask(self, name, *args):
        return getattr(libllama(), f"llama_vocab_{name}")(self.pointer, *args)

    def encode(self, text, parse_special):
        data = text.encode()
        out = (ctypes.c_int32 * (3 * len(data) + 16))()
        return out[
            : libllama().llama_tokenize(self.pointer, data, len(data), out, len(out), 1, parse_special)
        ]

    def piece(self, token, special):
        out = ctypes.create_string_buffer(2048)
        length = libllama().llama_token_to_piece(self.pointer, token, out, len(out), 0, special)
        return out.raw[:length]


@contextmanager
def peer_vocabulary(path):
    params = libllama().llama_model_default_params()
    params.bytes[vocab_only_offset()] = 1
    model = ctypes.c_void_p(libllama().llama_model_load_from_file(bytes(path), params))
    assert model
    yield PeerVocabulary(libllama().llama_model_get_vocab(model))
    libllama().llama_model_free(model)


def vocab_only_offset():
    """Count along llama.h: before `vocab_only` there are only pointers and 4-byte fields."""
    header = peer_path("source/include/llama.h").read_text()
    fields = header.split("struct llama_model_params {")[1].split("bool vocab_only")[0]
    offset = 0
    for line in fields.splitlines():
        if ";" in (field := line.split("//")[0]):
            size = 8 if "*" in field or "callback" in field or "size_t" in field else 4
            offset += -offset % size + size
    return offset


def vocabulary_path(name):
    return peer_path(f"source/models/ggml-vocab-{name}.gguf")


def compare_on_random_text(ours, theirs, special, count):
    rng = random.Random(0)
    special = [ours.piece(token, True).decode() for token in rng.sample(special, min(len(special), 8))]
    for _ in range(count):
        text = "".join(rng.choices(BITS + special, k=rng.randrange(14)))
        for parse_special in (False, True):
            assert ours.encode(text, True, parse_special) == theirs.encode(text, parse_special), ascii(text)


def compare_everything(path):
    file = open_model(path)
    ours = Tokenizer(file)
    types = file.metadata.get("tokenizer.ggml.token_type", [])
    special = sorted({token for token, kind in enumerate(types) if kind == 4} | ours.control_tokens)
    with peer_vocabulary(path) as theirs:
        compare_on_random_text(ours, theirs, special, 1500)
        tokens = range(ours.n_vocab)
        assert ours.end_of_generation == {token for token in tokens if theirs.ask("is_eog", token) & 0xFF}
        for token in {*special, *tokens[:400], *tokens[::37]}:
            if b"[UNK_BYTE_" in theirs.piece(token, 0):  # stored as plain text; libllama prints a complaint
                assert ours.piece(token) == file.metadata["tokenizer.ggml.tokens"][token].encode()
                continue
            assert [ours.piece(token, s) for s in (False, True)] == [theirs.piece(token, s) for s in (0, 1)]
        roles = [ours.bos, ours.eos, ours.fim_prefix, ours.fim_suffix, ours.fim_middle, ours.fim_separator]
        names = ["bos", "eos", "fim_pre", "fim_suf", "fim_mid", "fim_sep"]
        assert [-1 if token is None else token for token in roles] == [theirs.ask(name) for name in names]


@pytest.mark.parametrize("name", WITH_VECTORS.split())
def test_upstream_vectors_pass(name):
    check_vectors(vocabulary_path(name), Tokenizer(open_model(vocabulary_path(name))))


@pytest.mark.parametrize("name", [*WITH_VECTORS.split(), "aquila", "baichuan", "gpt-neox"])
def test_ids_pieces_and_roles_are_libllamas(name):
    compare_everything(vocabulary_path(name))


def write_vocabulary(path, metadata):
    shape = open_model(vocabulary_path("gpt-2")).metadata
    write_gguf(
        path, {key: value for key, value in shape.items() if not key.startswith("tokenizer.")} | metadata, {}
    )
    return path


@pytest.mark.parametrize("metadata", [bpe_metadata, spm_metadata])
def test_the_tiny_vocabularies_mean_the_same_to_libllama(metadata, tmp_path):
    compare_everything(write_vocabulary(tmp_path / "tiny.gguf", metadata()))


@cache
def revealing_metadata(byte_level):
    """Any two bytes or letters of BITS merge, in shuffled order, so almost any wrong cut changes the ids."""
    metadata = bpe_metadata()
    tokens = metadata["tokenizer.ggml.tokens"][:259]
    letters = [tokens[3 + byte] for byte in sorted(set("".join(BITS).encode()))]
    if not byte_level:
        letters = sorted(set("".join(BITS)) - set(" \0é中🦙"))  # those left out need byte fallback
        tokens = [*tokens[:3], *BYTE_NAMES.values(), *letters]
        metadata["tokenizer.ggml.unknown_token_id"] = 2
    pairs = [(left, right) for left in letters for right in letters]
    random.Random(0).shuffle(pairs)
    tokens += [*map("".join, pairs), "hello"]  # no merge makes the last
    del metadata["tokenizer.ggml.token_type"], metadata["tokenizer.ggml.add_bos_token"]
    return metadata | {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": [*map(" ".join, pairs)]}


def test_we_know_every_pre_tokenizer_that_llama_cpp_knows():
    source = peer_path("source/src/llama-vocab.cpp").read_text(encoding="utf-8")
    assert PRE_TOKENIZERS.keys() == set(re.findall(r'tokenizer_pre == "([^"]+)"', source))


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_every_split_rule_cuts_as_libllamas(name, tmp_path):
    metadata = revealing_metadata(PRE_TOKENIZERS[name].byte_level) | {"tokenizer.ggml.pre": name}
    if name == "whitespace":
        metadata["tokenizer.ggml.model"] = name
    if name == "domyn-small":
        metadata["tokenizer.ggml.metaspace.prepend_scheme"] = "first"
    path = write_vocabulary(tmp_path / "v.gguf", metadata)
    first_of_its_family = name == next(
        n for n, rule in PRE_TOKENIZERS.items() if rule == PRE_TOKENIZERS[name]
    )
    with peer_vocabulary(path) as theirs:
        compare_on_random_text(
            Tokenizer(open_model(path)), theirs, [0, 2], 1500 if first_of_its_family else 100
        )


def test_gemma_4s_vocabulary_survives_conversion(tmp_path):
    """From llama.cpp's file to the tokenizer.json that it was made of, and back."""
    original = open_model(vocabulary_path("gemma-4")).metadata
    texts, types, merges = (original[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type", "merges"))
    special = [token for token, kind in enumerate(types) if kind in (3, 4)]
    model = {
        "vocab": {text: token for token, text in enumerate(texts)},
        "merges": [m.split(" ") for m in merges],
    }
    files = {
        "config.json": {"model_type": "gemma4_text"},
        "tokenizer_config.json": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"},
        "tokenizer.json": {
            "added_tokens": [{"id": token, "content": texts[token], "special": True} for token in special],
            "model": model | {"type": "BPE", "byte_fallback": True},
        },
    }
    write_files(tmp_path, {name: json.dumps(content).encode() for name, content in files.items()})
    converted = convert_vocabulary(Checkpoint(tmp_path), len(texts))
    for key in ("model", "tokens", "token_type", "merges", "bos_token_id", "add_space_prefix"):
        assert np.all(converted[f"tokenizer.ggml.{key}"] == original[f"tokenizer.ggml.{key}"]), key
    path = write_vocabulary(tmp_path / "v.gguf", converted)
    check_vectors(vocabulary_path("gemma-4"), Tokenizer(open_model(path)))
    compare_everything(path)


@pytest.mark.parametrize("flags", ["", "--ids --show-count", "--no-bos --no-parse-special --no-escape"])
def test_the_command_prints_what_llama_tokenize_prints(flags):
    arguments = ["-m", vocabulary_path("phi-3"), "-p", r"<|user|> 🦙\tHi\x41\q\\n<s>", *flags.split()]
    ours = run_refllm("tokenize", *arguments, encoding=None)
    assert ours.stdout == run_peer("llama-tokenize", *arguments).stdout


@pytest.mark.parametrize("name", SHARED_TEMPLATES.split())
def test_built_in_templates_write_what_libllamas_write(name):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
    chat = (ctypes.c_char_p * 8)(*(text.encode() for turn in turns for text in turn))
    out = ctypes.create_string_buffer(1024)
    libllama().llama_chat_apply_template(name.encode(), chat, ctypes.c_size_t(4), True, out, len(out))
    messages = [{"role": role, "content": content} for role, content in turns]
    theirs = out.value.decode().replace("<｜end▁of▁sentence｜>", "</s>")  # we write the model's own EOS
    assert template_of(name, spm_metadata()).render(messages) == theirs


def test_every_upstream_chat_template_renders():
    paths = sorted(peer_path("source/models/templates").glob("*.jinja"))
    assert len(paths) > 70
    for path in paths:
        template = template_of(path.read_text(encoding="utf-8"))
        if path.stem.endswith("-tts") or "translategemma" in path.stem:  # these take no plain chat
            with pytest.raises(ChatTemplateError, match=r"rejected the messages|'tts_\w+' is undefined"):
                template.render([user("Why is the sky blue?")])
        else:
            messages = [{"role": "system", "content": "Be brief."}, user("Why is the sky blue?")]
            text = template.render(messages, functions="[]", datetime="today")  # for FireFunction
            assert "Be brief." in text and "Why is the sky blue?" in text, path.name
