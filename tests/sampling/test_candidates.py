"""A sampler that is given only the largest logits must choose what it would from the whole row."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refllm.backends.gpu_program import DeviceRow
from refllm.engine.grammar import Grammar
from refllm.engine.sampler import Sampler
from refllm.engine.sampling import NAMES, ORDER, Sampling

N_STEPS = 8


def mostly(usual, *others):
    return st.sampled_from([usual] * 2 * len(others) + list(others))


SAMPLINGS = st.builds(
    Sampling,
    seed=st.integers(0, 99),
    temperature=st.sampled_from([0, 0.8, 5]),
    top_k=st.sampled_from([0, 1, 3, 40]),
    top_p=st.sampled_from([1, 0.9]),
    min_p=st.sampled_from([0, 0.05]),
    typical_p=mostly(1, 0.5),
    top_n_sigma=mostly(-1, 1),
    repeat_last_n=st.sampled_from([4, -1]),
    repeat_penalty=mostly(1, 0.2, 1.1, 50),
    frequency_penalty=mostly(0, -5, 5),
    presence_penalty=mostly(0, -5, 5),
    dry_multiplier=mostly(0, 9),
    xtc_probability=mostly(0, 0.5),
    dynatemp_range=mostly(0, 0.5),
    adaptive_target=mostly(-1, 0.3),
    mirostat=mostly(0, 1, 2),
    ignore_eos=st.booleans(),
    logit_bias=mostly({}, {7: 9}, dict.fromkeys(range(0, 384, 2), -2), dict.fromkeys(range(300), -math.inf)),
    samplers=st.just(ORDER) | st.lists(st.sampled_from(NAMES), unique=True),
)


def on_device(logits, n, downloads):
    """Of those that tie for the last place, it has the highest ids: the opposite of what top-k keeps."""
    ids = np.sort(logits.argsort(kind="stable")[-n:]).astype(np.int32)
    return DeviceRow(ids, logits[ids], lambda: downloads.append(n) or logits)


def n_downloads(sampling, vocabulary, step=1e-6, grammar=None, processors=(), n_history=200):
    """Sample both ways from logits that are multiples of `step`, and compare."""
    random = np.random.default_rng(sampling.seed)
    whole, short = (Sampler(sampling, vocabulary, grammar, processors) for _ in range(2))
    history = random.integers(vocabulary.n_vocab, size=n_history).tolist()
    downloads = []
    for _ in range(N_STEPS):
        logits = (np.round(random.normal(0, 2, vocabulary.n_vocab) / step) * step).astype(np.float32)
        row = on_device(logits, short.n_candidates or 64, downloads)  # as if another job had asked for some
        token = whole.sample(logits, history)
        assert short.sample(row, history) == token
        history.append(token)
    return len(downloads)


@settings(max_examples=300)
@given(sampling=SAMPLINGS, step=st.sampled_from([1e-6, 1, 5]), constrained=mostly(False, True))
def test_any_settings_give_the_same_tokens(vocabulary, sampling, step, constrained):
    grammar = Grammar.from_text("root ::= [ -~]+") if constrained and not sampling.logit_bias else None
    n_downloads(sampling, vocabulary, step, grammar)


@pytest.mark.parametrize(
    "changes",
    [{}, {"temperature": 0}, {"ignore_eos": True}, {"repeat_penalty": 1.3, "dry_multiplier": 1}],
    ids=str,
)
def test_usual_settings_need_no_whole_row(vocabulary, changes):
    assert n_downloads(Sampling(seed=0, **changes), vocabulary) == 0


@pytest.mark.parametrize(
    "changes",
    [{"top_k": 0}, {"mirostat": 2}, {"top_n_sigma": 1}, {"logit_bias": {3: 1}}, {"presence_penalty": -1}],
    ids=str,
)
def test_settings_that_weigh_every_token_ask_for_whole_rows(vocabulary, changes):
    sampling = Sampling(seed=0, **changes)
    assert not Sampler(sampling, vocabulary).n_candidates
    assert n_downloads(sampling, vocabulary) == N_STEPS


def test_ties_heavy_penalties_and_processors_fall_back(vocabulary):
    assert n_downloads(Sampling(seed=0), vocabulary, step=100) == N_STEPS
    everything_seen = Sampling(seed=0, repeat_last_n=-1, presence_penalty=9)
    assert n_downloads(everything_seen, vocabulary, n_history=2000) == N_STEPS
    assert n_downloads(Sampling(seed=0), vocabulary, processors=[lambda _, logits: -logits]) == N_STEPS
