import json

import numpy as np
import pytest

from refllm.engine.grammar import Grammar, Matcher
from refllm.engine.sampler import Sampler
from refllm.engine.sampling import Sampling
from refllm.errors import InvalidInputError
from tests.outside import peer_path


def accepts(grammar, vocabulary, text):
    """Both as the tokenizer would cut the text, and a byte at a time."""
    verdicts = set()
    for tokens in (vocabulary.encode(text.encode()), [3 + byte for byte in text.encode()]):
        matcher = Matcher(grammar, vocabulary)
        for token in [*tokens, 0]:
            allowed = matcher.allows(token)
            assert allowed == (token in matcher.allowed())
            if not allowed:
                break
            matcher.accept(token)
        verdicts.add(allowed)
    (verdict,) = verdicts
    return verdict


def generate(grammar, vocabulary, seed):
    random, text = np.random.default_rng(seed), b""
    sampler = Sampler(Sampling(seed=seed), vocabulary, grammar)
    while (token := sampler.sample(random.normal(size=384).astype(np.float32), [])) not in vocabulary.ends:
        text += vocabulary.piece(token)
    return text.decode()


def test_infill_ends_an_unsure_text_only_where_the_grammar_allows(vocabulary):
    grammar = Grammar.from_text("root ::= [a-z]{8} [a-z]*")
    sampler = Sampler(Sampling(seed=0, samplers=("top_k", "infill")), vocabulary, grammar)
    pieces = []
    while (token := sampler.sample(np.zeros(vocabulary.n_vocab, np.float32), [])) not in vocabulary.ends:
        pieces.append(vocabulary.piece(token))
    assert b"".join(pieces).islower() and len(b"".join(pieces[:-1])) < 8 <= len(b"".join(pieces))


def test_infill_does_not_end_with_a_banned_token(vocabulary):
    for banned in (False, True):
        sampler = Sampler(Sampling(seed=0, samplers=("top_k", "infill"), ignore_eos=banned), vocabulary)
        unsure = np.linspace(0, 1, vocabulary.n_vocab, dtype=np.float32)
        assert (sampler.sample(unsure, []) in vocabulary.ends) != banned


@pytest.mark.parametrize(
    ("text", "good", "bad"),
    [
        ('root ::= "a" "bc" | "ab" "d"', ["abc", "abd"], ["ab", "abcd"]),  # a greedy lexer refuses abc
        ('root ::= word " "? word\nword ::= [a-z]+', ["the", "the capital"], ["t", "the "]),
        ('root ::= "🦙歪" [ぁ-ゟ]', ["🦙歪あ"], ["🦙", "🦙歪a"]),
        (r'root ::= "\x41\u00e9\n\"\\" [\]\-^]', ['Aé\n"\\]', 'Aé\n"\\^'], ['Aé\n"\\a']),
        ('root ::= [^a-c|] . "|"', ["d\n|", "é🦙|"], ["bx|", "|x|"]),
        ('root ::= "a"{2} "b"{1,} "c"{0,2} "d"{0}', ["aab", "aabbbcc"], ["ab", "aabccc", "aabd"]),
        ('# note\r\nroot ::= (\r\n "a" | # why\r\n | "b" ) My-Rule\r\nMy-Rule ::= "c"', ["ac", "c"], ["ab"]),
        ('root ::= root "a" | "b"', ["b", "baaa"], ["a", ""]),
        ('root ::= ("a"*)*', ["", "aaa"], ["b"]),
        ("root ::= [a-] [-+]", ["a+", "--"], ["b+"]),
    ],
)
def test_gbnf_keeps_its_language(text, good, bad, vocabulary):
    assert [each for each in good + bad if accepts(Grammar(text), vocabulary, each)] == good


def test_gbnf_can_name_tokens(vocabulary):
    matcher = Matcher(Grammar("root ::= <think> !</think> <[383]>"), vocabulary)
    assert matcher.allowed().tolist() == [382]
    matcher.accept(382)
    assert matcher.allows(70) and not matcher.allows(383)
    matcher.accept(70)
    assert matcher.allowed().tolist() == [383]


def test_a_grammar_that_gets_ever_slower_is_stopped(vocabulary, monkeypatch):
    monkeypatch.setattr("refllm.engine.grammar.MAX_STEP_SECONDS", 0.002)
    with pytest.raises(InvalidInputError, match="too ambiguous"):
        accepts(Grammar('root ::= root root | "a"'), vocabulary, "a" * 1000)


def test_a_grammar_with_no_text_says_so(vocabulary):
    with pytest.raises(InvalidInputError, match="no token can continue"):
        generate(Grammar("root ::= root"), vocabulary, 0)


def test_a_control_token_is_not_its_spelling(vocabulary):
    assert 1 not in Matcher(Grammar("root ::= .*"), vocabulary).allowed()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('start ::= "a"', "does not define the rule 'root'"),
        ("root ::= other", "does not define the rule 'other'"),
        ('root ::= "a"\nb ::= "open', "line 2"),
        ('root ::= ("a"', "never closed"),
        ("root ::= *", "nothing to repeat"),
        ('root ::= "a"{3,1}', "in order"),
        (r'root ::= "\q"', "not an escape"),
        ("root ::= <nope>", "not a token"),
        ("root ::= <[999]>", "cannot be used"),
        ("root ::= [z-a]", "cannot be used"),
        ("root ::= " + "(" * 5000, "nested"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_grammar_names_its_fault(text, cause, vocabulary):
    with pytest.raises(InvalidInputError, match=cause):
        Matcher(Grammar(text), vocabulary)


@pytest.mark.parametrize("seed", range(5))
def test_random_logits_still_give_json_that_fits_the_schema(seed, vocabulary):
    properties = {
        "ok": {"type": "boolean"},
        "n": {"type": "integer", "minimum": 3, "maximum": 12},
        "tags": {"type": "array", "items": {"enum": ["é", "b"]}, "minItems": 1, "maxItems": 3},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    grammar = Grammar.from_json_schema(schema | {"additionalProperties": False})
    value = json.loads(generate(grammar, vocabulary, seed))
    assert list(value) == ["ok", "n", "tags"]
    assert isinstance(value["ok"], bool) and 3 <= value["n"] <= 12
    assert 1 <= len(value["tags"]) <= 3 and set(value["tags"]) <= {"é", "b"}


A, B = ({"properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (A, '{"a": 1}', ['{"a": 1, "b": 2}', "7"]),
        (
            {"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": A}},
            '[{"a":1}]',
            ['[{"a":1,"b":2}]'],
        ),
        ({"anyOf": [A, B]}, '{"b": 2}', ['{"a": 1, "b": 2}']),
        (A | {"additionalProperties": True}, '{"a": 1, "b": 2}', ["{}"]),
        (A | {"required": ["a", "b"]}, '{"a": 1, "b": 2}', ['{"a": 1}']),
        ({"allOf": [{"$ref": "#/$defs/a"}, B], "$defs": {"a": A}}, '{"a": 1, "b": 2}', ['{"a": 1}']),
        ({"const": A}, json.dumps(A), ["{}"]),
    ],
)
def test_an_object_has_only_the_properties_listed_unless_the_schema_wants_more(schema, good, bad, vocabulary):
    grammar = Grammar.from_json_schema(schema)
    assert [text for text in [good, *bad] if accepts(grammar, vocabulary, text)] == [good]


@pytest.mark.parametrize("schema", ["{", "[]", '{"type": "nope"}', '{"$ref": "#/nowhere"}', "false"])
def test_a_schema_that_is_not_valid_is_refused(schema, vocabulary):
    with pytest.raises(InvalidInputError, match="schema"):
        Matcher(Grammar.from_json_schema(schema), vocabulary)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "good"),
    [
        ("arithmetic", "a+1=b\n"),
        ("c", "int f(){return 1;}"),
        ("chess", "1. e4 e5\n2. Nf3 Nc6\n"),
        ("english", "Hello, world!"),
        ("japanese", "こんにちは"),
        ("json", '{"a": [1, null]}'),
        ("json_arr", '[\n{"a": 1}]'),
        ("list", "- one\n- two\n"),
    ],
)
def test_llama_cpps_sample_grammars(name, good, vocabulary):
    grammar = Grammar(peer_path(f"source/grammars/{name}.gbnf").read_text(encoding="utf-8"))
    assert accepts(grammar, vocabulary, good)
    assert not accepts(grammar, vocabulary, "\x01" + good)
