"""The Unigram tokenizer, against the `tokenizers` package and llama.cpp."""

import json
import random

import numpy as np
import pytest
import tokenizers

from refllm.convert import convert_model
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import open_model
from tests.convert.checkpoints import write_files
from tests.embeddings import pipelines
from tests.text.test_against_peer import compare_everything, write_vocabulary
from tests.text.vocabularies import tokenizer_of

BITS = [
    "the",
    "capital",
    "winter",
    "Paris",
    "ｆｕｌｌ",
    "①",
    "ﬁ",
    "中文",
    "🦙",
    "?",
    "12",
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
]


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    path = pipelines.converted("xlm-roberta-reranker", tmp_path_factory.mktemp("unigram"))
    return {key: value for key, value in open_model(path).metadata.items() if key.startswith("tokenizer.")}


@pytest.mark.skipif(not tokenizers.__version__.startswith("0."), reason="the oracle is version 0.2x")
def test_ids_are_those_of_the_tokenizers_package(metadata):
    ours = tokenizer_of(metadata)
    theirs = tokenizers.Tokenizer.from_str(json.dumps(pipelines.unigram()))
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices([*BITS, "</s>"], k=rng.randrange(12)))
        assert ours.encode(text, parse_special=True) == theirs.encode(text).ids, ascii(text)


def test_text_is_normalized_and_unknown_runs_are_one_token(metadata):
    tokenizer = tokenizer_of(metadata)
    tokens = tokenizer.encode("  ｔｈｅ\t\tend ".encode() + "🦙中".encode() + b"\xff")
    assert tokenizer.decode(tokens, special=True) == b"<s> the end <unk></s>"
    assert tokenizer.eos not in tokenizer.encode("</s>")[:-1]


def test_a_damaged_character_map_is_refused(metadata):
    sound = metadata["tokenizer.ggml.precompiled_charsmap"]
    wild_link = np.concatenate([sound[:4], np.array([0, 0, 255, 127], np.uint8), sound[8:]])
    for damaged in (sound[:3], sound[:5000], sound[:-1], sound[: len(sound) - 2000], wild_link):
        with pytest.raises(ModelFileError, match="precompiled_charsmap is damaged"):
            tokenizer_of(metadata, precompiled_charsmap=damaged)


def test_a_normalizer_that_gguf_cannot_hold_is_refused(tmp_path):
    folder = pipelines.checkpoint("xlm-roberta-reranker", tmp_path)
    lowercasing = pipelines.unigram() | {"normalizer": {"type": "Lowercase"}}
    with pytest.raises(UnsupportedError, match="Lowercase"):
        convert_model(
            write_files(folder, {"tokenizer.json": json.dumps(lowercasing).encode()}), tmp_path / "m.gguf"
        )


@pytest.mark.peer
@pytest.mark.parametrize("merge_spaces", [True, False])
def test_ids_are_llama_cpps(metadata, merge_spaces, tmp_path):
    metadata = metadata | {"tokenizer.ggml.remove_extra_whitespaces": merge_spaces}
    compare_everything(write_vocabulary(tmp_path / "v.gguf", metadata))
