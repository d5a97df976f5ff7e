import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refllm.engine import samplers
from refllm.engine.sampler import Sampler
from refllm.engine.samplers import Candidates
from refllm.engine.sampling import Sampling, samplers_by_letter, samplers_by_name
from refllm.errors import InvalidInputError
from tests.sampling.libllama import (
    CASES,
    RECORDED,
    RECORDED_SEEDS,
    Libllama,
    digest,
    distribution,
    only,
    random_input,
)


def ours(settings, vocabulary, logits, history):
    return distribution(*Sampler(settings, vocabulary).narrow(candidates(logits), history))


def candidates(logits):
    return Candidates(np.arange(len(logits)), np.asarray(logits, np.float32))


@pytest.mark.parametrize("name", CASES)
def test_samplers_keep_what_llama_cpps_were_recorded_to(name, vocabulary):
    for seed, expected in zip(RECORDED_SEEDS, json.loads(RECORDED.read_text())[name], strict=True):
        found = digest(ours(CASES[name], vocabulary, *random_input(seed)))
        assert found[:2] == expected[:2]
        assert found[2:] == pytest.approx(expected[2:], rel=1e-5, abs=1e-6)


@pytest.mark.peer
def test_samplers_keep_the_same_candidates_and_probabilities_as_llama_cpps(vocabulary, tiny_path):
    peer = Libllama(tiny_path)
    for name, settings in CASES.items():
        for seed in range(100):
            inputs = random_input(seed)
            found, expected = ours(settings, vocabulary, *inputs), peer.run(settings, *inputs)
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-30, err_msg=f"{name}, seed {seed}")


@pytest.mark.parametrize("name", ["dry", "dry, long breakers", "dry, short memory", "repeat", "xtc"])
def test_the_recorded_inputs_give_the_sampler_something_to_do(name, vocabulary):
    inputs = [random_input(seed) for seed in RECORDED_SEEDS]
    plain = Sampling(samplers=())
    assert any((ours(CASES[name], vocabulary, *x) != ours(plain, vocabulary, *x)).any() for x in inputs)


@pytest.mark.parametrize("z", [0.0, 0.5, 0.9, 0.99])
@pytest.mark.parametrize("seed", range(3))
def test_tail_free_follows_its_formula(z, seed, vocabulary):
    logits, _ = random_input(seed)
    p = sorted(distribution(np.arange(len(logits)), logits), reverse=True)
    bends = [abs(p[i] - 2 * p[i + 1] + p[i + 2]) for i in range(len(p) - 2)]
    n_kept = next(i for i in range(1, len(bends)) if sum(bends[: i + 1]) / sum(bends) > z)
    kept = np.flatnonzero(ours(only("tfs_z", tfs_z=z), vocabulary, logits, []) >= 0)
    assert set(kept) == set(np.argsort(-logits)[:n_kept])


@pytest.mark.parametrize("k", [1, 40, 5000])
@pytest.mark.parametrize("kind", ["random", "rising", "ties", "banned"])
def test_top_k_is_a_full_sort_on_a_large_vocabulary(k, kind):
    logits = np.random.default_rng(0).normal(size=128259).astype(np.float32)
    logits[-1] = 9  # in the few that do not fill a row of the table
    banned = np.where(logits > 3.5, logits, -np.inf)
    logits = {"random": logits, "rising": np.sort(logits), "ties": logits.round(), "banned": banned}[kind]
    assert np.array_equal(samplers.top_k(candidates(logits), k).ids, np.argsort(-logits, kind="stable")[:k])


def test_tokens_are_drawn_in_proportion(vocabulary):
    logits = np.full(vocabulary.n_vocab, -np.inf, np.float32)
    logits[[5, 9, 200]] = np.log([0.2, 0.5, 0.3])
    sampler = Sampler(Sampling(samplers=(), seed=1), vocabulary)
    counts = Counter(sampler.sample(logits, []) for _ in range(3000))
    assert {t: n / 3000 for t, n in counts.items()} == pytest.approx({5: 0.2, 9: 0.5, 200: 0.3}, abs=0.03)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [1.5, 4.0])
def test_mirostat_steers_the_surprise_to_its_target(version, tau, vocabulary):
    logits = (-1.1 * np.log(np.arange(1, vocabulary.n_vocab + 1))).astype(np.float32)
    sampler = Sampler(Sampling(mirostat=version, mirostat_tau=tau, temperature=1, seed=0), vocabulary)
    surprises = []
    for _ in range(500):
        probabilities = distribution(*sampler.narrow(candidates(logits), []))
        surprises.append(-math.log2(probabilities[sampler.sample(logits, [])]))
    assert np.mean(surprises[100:]) == pytest.approx(tau, abs=0.15)


@pytest.mark.parametrize("target", [0.1, 0.25, 0.6])
def test_adaptive_p_steers_the_chosen_tokens_probability_to_its_target(target, vocabulary):
    logits = np.full(vocabulary.n_vocab, -np.inf, np.float32)
    probabilities = np.array([0.6, 0.25, 0.1, 0.04, 0.01])
    logits[:5] = np.log(probabilities)
    sampler = Sampler(only("adaptive_p", adaptive_target=target, seed=0), vocabulary)
    chosen = [sampler.sample(logits, []) for _ in range(1000)]
    assert probabilities[chosen].mean() == pytest.approx(target, abs=0.03)  # plain sampling gives 0.43


def test_adaptive_p_is_off_unless_it_is_named_and_has_a_target(vocabulary):
    def run(settings):
        sampler = Sampler(replace(settings, seed=0), vocabulary)
        return [sampler.sample(*random_input(seed)) for seed in range(20)]

    plain = run(Sampling(samplers=()))
    assert run(only("adaptive_p", adaptive_target=-0.01)) == plain
    assert run(Sampling(samplers=(), adaptive_target=0.2)) == plain
    assert run(only("adaptive_p", adaptive_target=0.2)) != plain


@pytest.mark.peer
@pytest.mark.parametrize(("target", "decay"), [(0.0, 0.9), (0.3, 0.9), (0.8, 0.5), (1.0, 0.0)])
def test_adaptive_p_follows_llama_cpps_from_token_to_token(target, decay, vocabulary, tiny_path, monkeypatch):
    inputs = [random_input(seed)[0] for seed in range(100)]
    sampler = Sampler(only("adaptive_p", adaptive_target=target, adaptive_decay=decay), vocabulary)
    for logits, (token, expected) in zip(
        inputs, Libllama(tiny_path).adaptive_p(target, decay, inputs), strict=True
    ):
        np.testing.assert_allclose(distribution(*sampler.adapted(candidates(logits))), expected, rtol=1e-3)
        monkeypatch.setattr(samplers, "draw", lambda weights, uniform, token=token: token)
        sampler.sample(logits, [])


def test_zero_is_a_seed_and_no_seed_is_random(vocabulary):
    def run(seed):
        sampler = Sampler(Sampling(seed=seed), vocabulary)
        return [sampler.sample(np.zeros(vocabulary.n_vocab, np.float32), []) for _ in range(32)]

    assert run(0) == run(0) != run(1)
    assert all(run(seed) != run(seed) for seed in (None, -1, 2**32 - 1))


def test_banned_tokens_are_never_chosen(vocabulary):
    logits = -np.arange(vocabulary.n_vocab, dtype=np.float32)
    assert Sampler(Sampling(temperature=0, ignore_eos=True), vocabulary).sample(logits, []) == 1
    assert Sampler(Sampling(temperature=0), replace(vocabulary, suppressed={0, 1})).sample(logits, []) == 2
    nothing = Sampling(logit_bias=dict.fromkeys(range(vocabulary.n_vocab), -math.inf))
    with pytest.raises(InvalidInputError, match="no token is left"):
        Sampler(nothing, vocabulary).sample(logits, [])


_FLOATS = [name for name, value in vars(Sampling()).items() if isinstance(value, float)]
_EXTREMES = st.sampled_from([0.0, 1e-300, 1e-30, 1e-6, 0.5, 1.0, 1e6, 1e30, 1e299, -1.0, -1e299])


@given(st.lists(st.dictionaries(st.sampled_from(_FLOATS), _EXTREMES, max_size=4), min_size=20, max_size=20))
def test_any_setting_is_refused_or_gives_a_token(vocabulary, all_changes):
    logits, history = random_input(0)
    for index, changes in enumerate(all_changes):
        try:
            sampler = Sampler(Sampling(**changes, mirostat=index % 3, ignore_eos=True), vocabulary)
        except InvalidInputError:
            continue
        assert all(0 < sampler.sample(logits, history) < vocabulary.n_vocab for _ in range(3))


@pytest.mark.parametrize(
    "changes",
    [{"temperature": math.nan}, {"top_k": 1.5}, {"top_p": "1"}, {"mirostat": 3}, {"repeat_penalty": 0}],
)
def test_a_bad_setting_is_named(changes):
    with pytest.raises(InvalidInputError, match=next(iter(changes))):
        Sampling(**changes)


@pytest.mark.filterwarnings("error")
def test_numpy_numbers_are_settings_like_any_other():
    assert Sampling(temperature=np.float32(0.5), top_k=np.int8(3)) == Sampling(temperature=0.5, top_k=3)
    with pytest.raises(InvalidInputError, match="finite"):
        Sampling(temperature=np.float16("inf"))


def test_samplers_are_named_as_in_llama_cpp():
    expected = ("top_k", "top_p", "typ_p", "temperature")
    assert samplers_by_name("top-k; nucleus;typical;temp") == samplers_by_letter("kpyt") == expected
    assert samplers_by_name(["adaptive-p"]) == samplers_by_letter("a") == ("adaptive_p",)
    with pytest.raises(InvalidInputError, match="best_p"):
        Sampling(samplers=samplers_by_name(["best-p"]))
