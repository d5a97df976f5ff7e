import pytest
import sentencepiece

from refllm.errors import ModelFileError, UnsupportedError
from refllm.text import Tokenizer
from tests.convert.checkpoints import TEMPLATE, bpe_files, spm_files
from tests.logits import PROSE
from tests.tiny_vocab import N_VOCAB, bpe_metadata, spm_metadata

TEXT = PROSE.read_text(encoding="utf-8")[:1500] + " 🦙"


def keys_of(model):
    return {
        key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in model.metadata.items()
    }


def test_a_bpe_vocabulary_is_copied_typed_and_padded(convert):
    keys, expected = keys_of(convert()), bpe_metadata()
    padding = [f"[PAD{index}]" for index in range(N_VOCAB, N_VOCAB + 8)]
    assert keys["tokens"] == expected["tokenizer.ggml.tokens"] + padding
    assert keys["token_type"].tolist() == [*expected["tokenizer.ggml.token_type"], *[5] * 8]
    assert keys["merges"] == expected["tokenizer.ggml.merges"]
    assert (keys["model"], keys["pre"], keys["chat_template"]) == ("gpt2", "gpt-2", TEMPLATE)
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (1, 2, False)


def test_a_post_processor_that_adds_bos_is_recorded(convert):
    files = bpe_files()
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "x"}}, {"Sequence": {"id": "A"}}],
    }
    files["tokenizer.json"]["post_processor"] = {
        "type": "Sequence",
        "processors": [{"type": "ByteLevel"}, template],
    }
    keys = keys_of(convert(tokenizer=files))
    assert (keys["add_bos_token"], keys["add_eos_token"]) == (True, False)


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_model_tokenizes_as_before(convert, prefix):
    files = spm_files(prefix) | {
        "added_tokens.json": {"<|im_end|>": N_VOCAB, "▁▁x": N_VOCAB + 1, "far": 10**6}
    }
    model = convert(tokenizer=files)
    original = sentencepiece.SentencePieceProcessor(model_proto=files["tokenizer.model"])
    assert Tokenizer(model).encode(TEXT) == [1, *original.encode(TEXT)]
    keys, added = keys_of(model), slice(N_VOCAB, N_VOCAB + 2)
    assert (keys["tokens"][added], keys["token_type"][added].tolist()) == (["<|im_end|>", "  x"], [3, 4])


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_vocabulary_saved_as_merges_tokenizes_as_the_original(convert, prefix):
    tokens, scores = (spm_metadata()[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores"))
    ids = {text: index for index, text in enumerate(tokens)}
    by_score = sorted(tokens[259:], key=lambda text: -scores[ids[text]])
    merges = [[t[:i], t[i:]] for t in by_score for i in range(1, len(t)) if t[:i] in ids and t[i:] in ids]
    tokenizer = {
        "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first" if prefix else "never"},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": merges},
        "added_tokens": [{"id": index, "content": tokens[index], "special": True} for index in range(3)],
    }
    model = convert(tokenizer={"tokenizer.json": tokenizer})
    assert Tokenizer(model).encode(TEXT) == Tokenizer(convert(tokenizer=spm_files(prefix))).encode(TEXT)


def test_template_files_come_before_the_config_and_named_ones_are_kept(convert):
    files = bpe_files() | {"chat_template.jinja": b"a\r\nb", "additional_chat_templates/tool-use.jinja": b"c"}
    files["tokenizer_config.json"]["chat_template"] = [{"name": n, "template": n} for n in ("default", "rag")]
    assert {key: value for key, value in keys_of(convert(tokenizer=files)).items() if "template" in key} == {
        "chat_template": "a\nb",
        "chat_template.rag": "rag",
        "chat_template.tool_use": "c",
        "chat_templates": ["rag", "tool_use"],
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "rule that refllm does not know.*Whitespace"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}}, "Lowercase"),
        ({"model": {"type": "WordLevel"}}, "WordLevel"),
        ({"model": {"vocab": {"a": 10**6}, "merges": []}}, "token 1000000.*vocab_size"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused(convert, changes, message):
    with pytest.raises((UnsupportedError, ModelFileError), match=message):
        convert(tokenizer={"tokenizer.json": bpe_files()["tokenizer.json"] | changes})
