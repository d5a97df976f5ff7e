"""Every architecture works with what the engine adds to a forward pass, and gives the same tokens."""

import numpy as np
import pytest

from refllm import Llama
from refllm.llama_speculative import LlamaPromptLookupDecoding
from refllm.tools.synthetic import TINY_SHAPES
from tests.logits import our_logits
from tests.tiny_models import ENCODERS, tiny_model

PROMPT = np.random.default_rng(0).integers(3, 250, size=50).tolist() * 3  # past a window and two pages
UNUSUAL_CACHES = ("gemma4-ple", "lfm2", "mamba2", "qwen3next")
SHAPES = [
    pytest.param(name, marks=() if name in UNUSUAL_CACHES else pytest.mark.slow)
    for name in TINY_SHAPES
    if name not in ENCODERS
]


def greedy(llm, prompt):
    return [token for token, _ in zip(llm.generate(prompt, temp=0), range(12), strict=False)]


@pytest.mark.parametrize("like", SHAPES)
def test_prefix_reuse_saved_state_and_speculation_change_no_token(like, tmp_path):
    path = tiny_model(tmp_path / "m.gguf", "Q4_0", like=like)
    options = {"model_path": str(path), "n_ctx": 256, "n_threads": 1, "verbose": False}
    with Llama(**options) as llm:
        greedy(llm, [*PROMPT[:140], 7, 8])
        tokens = greedy(llm, PROMPT)
        llm.reset()
        llm.eval(PROMPT)
        state = llm.save_state()
    whole = our_logits(path, PROMPT + tokens, threads=1)
    assert tokens == whole[len(PROMPT) - 1 : -1].argmax(axis=1).tolist()
    with Llama(**options) as llm:
        llm.load_state(state)
        assert greedy(llm, PROMPT + tokens[:1])[:-1] == tokens[1:]
    with Llama(**options, draft_model=LlamaPromptLookupDecoding(1, 4)) as llm:
        plain = llm.create_completion(PROMPT, max_tokens=12, temperature=0)["choices"][0]["text"]
    with Llama(**options) as llm:
        assert plain == llm.create_completion(PROMPT, max_tokens=12, temperature=0)["choices"][0]["text"]
