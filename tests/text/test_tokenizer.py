from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.text import Tokenizer
from refllm.text.bpe import BYTE_LETTERS, BpeEncoder
from refllm.text.split_patterns import PRE_TOKENIZERS, name_split_rule
from refllm.text.vocabulary import TokenType
from tests.outside import shared_file
from tests.text.vocabularies import check_vectors, tokenizer_of, with_tokens
from tests.tiny_vocab import N_VOCAB, bpe_metadata, spm_metadata

BPE, SPM = tokenizer_of(bpe_metadata()), tokenizer_of(spm_metadata(), add_space_prefix=False)
both_kinds = pytest.mark.parametrize("tokenizer", [BPE, SPM], ids=["bpe", "spm"])


def pieces(tokenizer, text, **options):
    return [tokenizer.piece(token, special=True).decode() for token in tokenizer.encode(text, **options)]


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "llama-spm", "phi-3"])
def test_llama_cpp_vectors_pass(name):
    path = shared_file(f"vocab/ggml-vocab-{name}.gguf")
    check_vectors(path, Tokenizer(open_model(path)))


@both_kinds
@given(data=st.binary() | st.text(st.characters(codec="utf-8", exclude_characters="▁")).map(str.encode))
def test_any_bytes_round_trip(tokenizer, data):
    assert tokenizer.decode(tokenizer.encode(data)) == data


@both_kinds
def test_half_a_character_becomes_byte_tokens(tokenizer):
    assert tokenizer.encode(b"\xe6\xad", add_special=False) == [3 + 0xE6, 3 + 0xAD]
    assert tokenizer.decode(tokenizer.encode("a\ud83db")) == "a\ufffdb".encode()


@pytest.mark.parametrize("name", ["tiny-bpe", "tiny-spm", "gpt-2", "llama-spm"])
def test_long_runs_of_one_character_round_trip(name):
    tiny = {"tiny-bpe": BPE, "tiny-spm": SPM}.get(name)
    tokenizer = tiny or Tokenizer(open_model(shared_file(f"vocab/ggml-vocab-{name}.gguf")))
    for character in b"Z", b" ", b"\n":
        text = character * 131072
        assert tokenizer.decode(tokenizer.encode(text)) == b" " * tokenizer.add_space_prefix + text


@pytest.mark.parametrize("rule", ["llama-bpe", "qwen35", "gpt-4o", "deepseek-llm", "deepseek-v3", "default"])
def test_long_runs_do_not_defeat_a_split_pattern(rule):
    tokenizer = tokenizer_of(bpe_metadata(), pre=rule)
    for text in b"Z" * 131072, b" " * 131072 + b"1", b"\n" * 131072:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_merges_apply_by_rank_and_a_repeat_keeps_its_first():
    metadata = with_tokens(bpe_metadata(), ["XY", "YZ", "XYZ"], TokenType.NORMAL)
    assert pieces(tokenizer_of(metadata, merges=["Y Z", "X Y", "Y Z"]), "XYZ") == ["X", "YZ"]
    assert pieces(tokenizer_of(metadata, merges=["X Y", "no such", "", "Y Z"]), "XYZ") == ["XY", "Z"]
    assert pieces(tokenizer_of(metadata, merges=["X Y"], pre="llama-bpe"), "XYZ") == ["XYZ"]


def test_the_best_score_merges_first():
    metadata = with_tokens(spm_metadata(), ["X", "Y", "Z", "XY", "YZ"], TokenType.NORMAL)
    for best, expected in (-2, ["XY", "Z"]), (-1, ["X", "YZ"]):
        scores = metadata["tokenizer.ggml.scores"].copy()
        scores[best] = 1
        assert pieces(tokenizer_of(metadata, scores=scores), "XYZ") == ["<s>", " ", *expected]


@pytest.mark.parametrize(
    ("rule", "expected"), [("gpt-2", ["1234"]), ("llama-bpe", ["123", "4"]), ("qwen2", ["1", "2", "3", "4"])]
)
def test_the_split_rule_decides_how_digits_group(rule, expected):
    metadata = with_tokens(bpe_metadata(), ["12", "123", "1234"], TokenType.NORMAL)
    assert pieces(tokenizer_of(metadata, pre=rule, merges=["1 2", "12 3", "123 4"]), "1234") == expected


def test_a_byte_with_no_token_is_dropped_but_keeps_its_neighbours_apart():
    metadata = with_tokens(bpe_metadata(), ["!!"], TokenType.NORMAL)
    metadata["tokenizer.ggml.tokens"][3 + 4] = "gone"
    assert pieces(tokenizer_of(metadata, merges=["! !"]), "!!\n!\x04!") == ["!!", "\n", "!", "!"]


def test_control_tokens_are_read_and_shown_only_on_request():
    text = "a<|im_end|><think>"
    assert BPE.encode(text, parse_special=True) == [3 + ord("a"), 2, N_VOCAB - 2]
    assert 2 not in BPE.encode(text) and BPE.encode(text)[-1] == N_VOCAB - 2
    assert BPE.decode([2, N_VOCAB - 2]) == b"<think>"
    assert BPE.decode([2, N_VOCAB - 2], special=True) == b"<|im_end|><think>"
    assert BPE.control_tokens == SPM.control_tokens == {0, 1, 2}


def test_the_longer_special_token_wins_even_if_it_starts_later():
    assert pieces(
        tokenizer_of(with_tokens(bpe_metadata(), ["[a]", "]long["])), "[a]long[", parse_special=True
    ) == [
        *"[a",
        "]long[",
    ]


def test_a_space_is_put_before_each_stretch_of_text():
    tokenizer = tokenizer_of(spm_metadata(), add_eos_token=True)
    assert pieces(tokenizer, "the</s>the", parse_special=True) == ["<s>", " the", "</s>", " the", "</s>"]
    assert tokenizer.encode("") == [1, 2] and tokenizer.encode("", add_special=False) == []


def test_some_models_markers_swallow_white_space():
    phi3 = tokenizer_of(with_tokens(spm_metadata(), ["<|user|>"]) | {"general.name": "Phi-3 mini"})
    assert phi3.split_special("a <|user|>\n b<s> c", True) == ["a ", N_VOCAB, "b", 1, " c"]
    jina = tokenizer_of(with_tokens(bpe_metadata(), ["<mask>"]), pre="jina-v2-code")
    assert jina.split_special("a <mask> b", True) == ["a", N_VOCAB, " b"]


def test_the_end_of_a_turn_ends_generation_and_is_not_text_even_if_mistyped():
    tokenizer = tokenizer_of(with_tokens(spm_metadata(), ["<end_of_turn>"], TokenType.NORMAL))
    assert (tokenizer.eos, tokenizer.eot) == (2, N_VOCAB)
    assert tokenizer.end_of_generation == {2, N_VOCAB}
    assert tokenizer.piece(N_VOCAB) == b""


def test_in_harmony_the_end_of_a_channel_does_not_end_generation():
    tokenizer = tokenizer_of(
        with_tokens(spm_metadata(), ["<|end|>", "<|call|>", "<|return|>", "<|channel|>"])
    )
    assert tokenizer.end_of_generation == {2, N_VOCAB + 1, N_VOCAB + 2}
    assert tokenizer.decode(range(N_VOCAB, N_VOCAB + 4)) == b"<|end|><|channel|>"


def test_fill_in_the_middle_tokens_are_found_by_key_or_by_spelling():
    metadata = with_tokens(bpe_metadata(), ["<|fim_prefix|>", "<|fim_suffix|>", "<|file_sep|>"])
    tokenizer = tokenizer_of(metadata, middle_token_id=7, fim_suf_token_id=8)
    assert (tokenizer.fim_prefix, tokenizer.fim_suffix, tokenizer.fim_middle) == (N_VOCAB, 8, 7)
    assert tokenizer.fim_repo is None and tokenizer.fim_separator in tokenizer.end_of_generation


def test_suppressed_tokens_are_those_of_the_file_that_exist():
    assert tokenizer_of(bpe_metadata(), suppress_tokens=np.array([5, -1, N_VOCAB])).suppressed == {5}


def test_a_space_prefix_for_bpe_is_refused():
    with pytest.raises(UnsupportedError, match="prepend_scheme"):
        tokenizer_of(bpe_metadata(), **{"metaspace.prepend_scheme": "first"})


def test_an_unknown_pre_tokenizer_is_named_and_a_missing_one_warns(caplog):
    with pytest.raises(UnsupportedError, match="'foo'"):
        tokenizer_of(bpe_metadata(), pre="foo")
    metadata = with_tokens(bpe_metadata(), ["'s"], TokenType.NORMAL) | {"tokenizer.ggml.merges": ["' s"]}
    assert pieces(tokenizer_of(metadata), "'s") == ["'s"]
    assert pieces(tokenizer_of(metadata, pre=None), "'s") == ["'", "s"]
    assert "tokenizer.ggml.pre" in caplog.text


@pytest.mark.parametrize("token", [-1, N_VOCAB, 2**70, 1.0, "1", None])
def test_a_bad_id_is_refused(token):
    with pytest.raises(InvalidInputError, match="token id"):
        BPE.decode([5, token])


@pytest.mark.parametrize("metadata", [bpe_metadata, spm_metadata])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokens", None),
        ("tokens", []),
        ("tokens", np.arange(4)),
        ("token_type", np.ones(3, np.int32)),
        ("scores", np.full(N_VOCAB, np.nan)),
        ("scores", "high"),
        ("bos_token_id", "one"),
        ("add_bos_token", 1.5),
        ("model", 3),
    ],
)
def test_damaged_metadata_is_named(metadata, key, value):
    with pytest.raises(ModelFileError, match=f"tokenizer.ggml.{key}"):
        tokenizer_of(metadata(), **{key: value})


def test_a_special_id_outside_the_vocabulary_is_ignored_with_a_warning(caplog):
    assert tokenizer_of(spm_metadata(), bos_token_id=10**6).encode("") == [1]
    assert "bos_token_id = 1000000" in caplog.text


@pytest.mark.parametrize("metadata", [bpe_metadata, spm_metadata])
@pytest.mark.parametrize("kind", [*TokenType, 99])
def test_odd_tokens_do_no_harm_to_the_others(metadata, kind):
    odd = ["", "", "a b", "\0", "twice", "twice", "<0xZZ>", "\udcff\udcfe", "Q" * 20000]
    tokenizer = tokenizer_of(with_tokens(metadata(), odd, kind))
    assert tokenizer.encode("Hello world") == tokenizer_of(metadata()).encode("Hello world")
    assert len(tokenizer.decode(range(N_VOCAB, tokenizer.n_vocab), special=True)) < 20100


def test_a_model_with_no_tokenizer_fails_only_when_text_is_needed():
    tokenizer = tokenizer_of({"general.architecture": "llama", "llama.vocab_size": 99}, model="none")
    assert (tokenizer.n_vocab, tokenizer.bos, tokenizer.end_of_generation) == (99, None, frozenset())
    for use in (lambda: tokenizer.encode("a"), lambda: tokenizer.piece(0)):
        with pytest.raises(UnsupportedError, match="no tokenizer"):
            use()


def test_a_tokenizer_json_is_matched_to_its_rule():
    def name(*steps, **model):
        return name_split_rule(
            {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "model": model}
        )

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    assert name(byte_level) == "gpt-2"
    assert name({"type": "Digits", "individual_digits": True}, byte_level) == "smollm"
    assert name({"type": "Whitespace"}, byte_level) is None
    words = "(?i:'s|'t|'re|'ve|'m|'ll|'d)" + PRE_TOKENIZERS["llama-bpe"].patterns[0].split(")", 1)[1]
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated"}
    assert name(split, byte_level | {"use_regex": False}, ignore_merges=True) == "llama-bpe"
    assert name(split, byte_level | {"use_regex": False}) == "dbrx"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("tekken-num3", "a1234567", "a|1|234|567"),
        ("superbpe", "to be 12345", "to be |12|345"),
        ("kimi-k2", "abc中文It's", "abc|中文|It's"),
        ("exaone-moe", "to be, or", "to be|,| or"),
        ("bloom", "don't, 42", "don't|,| 42"),
        ("mmbert", "a b\n\nc", "▁a|▁b|\n\n|▁c"),
        ("soprano", "To \t BE42", "to| |be|4|2"),
        ("whitespace", "To \t be", "To|be"),
    ],
)
def test_rarer_rules_cut_where_llama_cpp_cuts(name, text, words):
    rule = replace(PRE_TOKENIZERS[name], ignore_merges=True, byte_level=False)
    ids = {word: token for token, word in enumerate(dict.fromkeys(words.split("|")))}
    assert BpeEncoder(ids, len(ids), [], rule)(text) == [ids[word] for word in words.split("|")]


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "gemma4"])
@given(
    merges=st.lists(st.tuples(*[st.text("abc", min_size=1, max_size=2)] * 2).map(" ".join), max_size=30),
    text=st.text("abcé ", min_size=1, max_size=30),
)
def test_a_tokenizer_of_only_the_spelled_tokens_gives_the_same_ids(name, merges, text):
    names = [*BYTE_LETTERS.values(), *(merge.replace(" ", "") for merge in merges[1:]), "abca"]
    ids = {name: token for token, name in enumerate(dict.fromkeys(names))}
    encoder = BpeEncoder(ids, len(ids), merges, PRE_TOKENIZERS[name])
    first = encoder(text)
    encoder("a" * 3000)  # from here on, the whole vocabulary is used
    assert encoder(text) == first


def test_a_first_prompt_does_not_build_the_whole_tokenizer():
    tokenizer = tokenizer_of(bpe_metadata())
    assert tokenizer.encode("Hello world")
    assert "_whole" not in vars(tokenizer._encode_fragment)
