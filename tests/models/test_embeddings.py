"""WordPiece, and real GPT-2 and all-MiniLM-L6-v2 against transformers."""

from unicodedata import category, ucd_3_2_0

import numpy as np
import pytest

from refllm import Llama
from refllm.convert import resolve_model
from refllm.files import open_model
from refllm.text import Tokenizer
from refllm.tools.tiny_vocabulary import wordpiece_metadata
from tests.logits import PROSE, kl, our_logits, prose_tokens
from tests.models.agreement import REPOS, real_model
from tests.outside import shared_file
from tests.text.vocabularies import check_vectors, tokenizer_of

TEXTS = [
    "A man is eating food.",
    "Someone has a meal.",
    "Ünïcödé: 한국어, 日本語 and हिन्दी — ΟΔΟΣ İ\x00\u200b\xa0$5!",
]


def test_llama_cpp_vectors_pass():
    path = shared_file("vocab/ggml-vocab-bert-bge.gguf")
    check_vectors(path, Tokenizer(open_model(path)))


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("Héllo,TOKENS", {}, " hello| ,| token|s"),
        (b"hel\xfflo\x00\ttoken", {}, " hello| token"),
        ("hello wor🦙ld 猫猫", {}, " hello|[UNK]|[UNK]|[UNK]"),
        ("Hello héllo hello", {"normalizer.lowercase": False}, "[UNK]|[UNK]| hello"),
        ("Héllo Hello", {"normalizer.strip_accents": False}, "[UNK]| hello"),
    ],
)
def test_words_are_cleaned_cut_and_put_between_cls_and_sep(text, changes, expected):
    tokenizer = tokenizer_of(wordpiece_metadata(), **changes)
    pieces = [tokenizer.piece(token, special=True).decode() for token in tokenizer.encode(text)]
    assert "|".join(pieces) == f"[CLS]|{expected}|[SEP]"


@pytest.mark.real
def test_minilm_puts_texts_of_one_meaning_together():
    with Llama(str(real_model("minilm", "F16")), embedding=True, verbose=False) as model:
        eating, meal, other = np.array(model.embed(TEXTS, normalize=True))
    assert eating @ meal > 0.4 > 0.15 > eating @ other


@pytest.mark.peer
def test_minilm_agrees_with_transformers_from_text_to_embedding():
    from transformers import AutoModel, AutoTokenizer

    tokenizer, theirs = (auto.from_pretrained(REPOS["minilm"]) for auto in (AutoTokenizer, AutoModel))
    path = resolve_model(repo=f"{REPOS['minilm']}:F32")
    # Libraries differ in how much of recent Unicode they know.
    settled = [c for c in map(chr, range(0xD800)) if ucd_3_2_0.category(c) == category(c) != "Cn"]
    everything = " a".join(settled) + PROSE.read_text(encoding="utf-8")
    assert Tokenizer(open_model(path)).encode(everything) == tokenizer(everything).input_ids
    with Llama(str(path), embedding=True, verbose=False) as model:
        for text, ours in zip(TEXTS, model.embed(TEXTS), strict=True):
            hidden = theirs(**tokenizer(text, return_tensors="pt")).last_hidden_state
            np.testing.assert_allclose(ours, hidden[0].mean(0).detach(), atol=1e-3)


@pytest.mark.peer
def test_gpt2_agrees_with_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    path = resolve_model(repo=f"{REPOS['real-gpt2']}:F32")
    tokens, model = prose_tokens(path, 256), AutoModelForCausalLM.from_pretrained(REPOS["real-gpt2"])
    theirs = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert kl(theirs, our_logits(path, tokens, "reference", cache_type="f32")).mean() < 1e-9
