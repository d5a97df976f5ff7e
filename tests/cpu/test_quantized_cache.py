"""What a quantized cache adds to the error on SmolLM2 in F16, beside what it adds in llama.cpp."""

from functools import cache

import pytest

from tests.logits import kl, our_logits, peer_logits, prose_tokens
from tests.real_models import smollm2

IN_LLAMA_CPP = {"q8_0": 1.81e-4, "q4_0": 3.27e-2}  # mean KL from its own result with an F16 cache


@cache
def baseline():
    path = smollm2("F16")
    return path, prose_tokens(path), our_logits(path, prose_tokens(path))


@pytest.mark.real
@pytest.mark.parametrize("cache_type", IN_LLAMA_CPP)
def test_it_adds_no_more_than_in_llama_cpp(cache_type):
    path, tokens, plain = baseline()
    added = kl(plain, our_logits(path, tokens, cache_type=cache_type)).mean()
    print(f"{cache_type}: {added:.2e}")
    assert 0 < added <= 1.25 * IN_LLAMA_CPP[cache_type]


@pytest.mark.peer
def test_the_stored_figures_are_llama_cpps():
    path = smollm2("F16")
    tokens = prose_tokens(path)
    plain = peer_logits(path, tokens)
    live = {name: kl(plain, peer_logits(path, tokens, name)).mean() for name in IN_LLAMA_CPP}
    assert live == pytest.approx(IN_LLAMA_CPP, rel=0.15)
