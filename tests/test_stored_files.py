"""What users stored with an earlier version still opens. Never write these files again; add a new folder.

python -m tests.test_stored_files tests/data/stored_N
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from refllm import Llama
from refllm.tools.diff import diff, record
from refllm.tools.synthetic import TINY_SHAPES
from tests.tiny_models import tiny_model

FOLDERS = sorted((Path(__file__).parent / "data").glob("stored_*"))
PROMPTS = {"stored_1": [5, 6, 7, 8, 9], "stored_2": [5 + i % 90 for i in range(650)]}
NEXT = 10


def load(folder):
    return Llama(folder / "model.gguf", n_ctx=1024, n_batch=64, backend="reference", verbose=False)


def write(folder):
    """Version 1's model is recurrent. This one has a sliding window, whose first pages are given back."""
    folder.mkdir()
    sizes = {"n_layers": 2, "width": 64, "ffn_width": 64, "n_heads": 2, "n_kv_heads": 1}
    settings = TINY_SHAPES["gemma3"].settings | {"attention.sliding_window_pattern": 2}
    model = tiny_model(folder / "model.gguf", "Q4_0", like="gemma3", settings=settings, **sizes)
    record(model, "reference", tokens=[5, 6], steps=1).save(folder / "trace.safetensors")
    with load(folder) as llm:
        llm.eval(PROMPTS[folder.name])
        llm.save_prompt_cache(folder / "prompt.cache")
        (folder / "state.pickle").write_bytes(pickle.dumps(llm.save_state()))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def test_a_prompt_cache_opens(folder):
    with load(folder) as llm:
        assert llm.load_prompt_cache(folder / "prompt.cache") == PROMPTS[folder.name]


def test_a_pickled_state_goes_on_as_a_fresh_run_does(folder):
    prompt = PROMPTS[folder.name]
    with load(folder) as restored, load(folder) as fresh:
        restored.load_state(pickle.loads((folder / "state.pickle").read_bytes()))
        restored.eval([NEXT])
        fresh.eval([*prompt, NEXT])
        np.testing.assert_allclose(restored.scores[len(prompt)], fresh.scores[len(prompt)], atol=0.02)


def test_a_trace_still_agrees_with_its_model(folder):
    report = diff(folder / "model.gguf", folder / "trace.safetensors")
    assert report.agrees and len(report.checks) > 20


if __name__ == "__main__":
    write(Path(sys.argv[1]))
