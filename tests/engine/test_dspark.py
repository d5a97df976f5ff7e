"""`python -m tests.engine.test_dspark` regenerates llama.cpp's stored results."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from refllm.backends import Span, open_backend
from refllm.engine.block_drafter import BlockDrafter
from refllm.engine.pages import CachedSequence
from refllm.engine.placement import load_stages
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.errors import ModelFileError, UnsupportedError
from refllm.files import open_model
from refllm.quant import dequantize
from tests.engine.drafter_files import BLOCK, MASK, repack_as_bonsai, tiny_drafter
from tests.engine.mock import complete, text
from tests.logits import peer_program
from tests.outside import run_peer
from tests.tiny_models import tiny_model

STORED = Path(__file__).with_name("dspark_from_llama_cpp.npz")
TOKENS = text(71, n_vocab=250)
CASES = {
    "own tables": ("qwen3", {}),
    "borrowed tables": (
        "qwen35",
        {"tables": False, "settings": {"target_layers": np.array([1, 3], np.int32)}},
    ),
    "bonus anchor": ("qwen3", {"settings": {"sample_from_anchor": False}}),
}


def from_llama_cpp(folder, case):
    like, options = CASES[case]
    files = tiny_model(folder / "target.gguf", like=like), tiny_drafter(folder / "draft.gguf", **options)
    run_peer(peer_program("peer_dspark.c"), *files, BLOCK, folder / "out", input=np.int32(TOKENS).tobytes())
    return np.fromfile(folder / "out", np.float32).reshape(BLOCK, -1)


def guess(runner, path, tokens=TOKENS):
    """The block's logits, with the confidence as a last column."""
    drafter, sequence = BlockDrafter(open_model(path), runner), CachedSequence()
    list(runner.feed(sequence, tokens[:-1]))
    span = Span(len(tokens) - 1, BLOCK, sequence.pages)
    logits, confidence = drafter.stage.guess([span], tokens[-1:], [span.start])
    return np.column_stack([logits[0], confidence[0]])


def exact_runner(model):
    return Runner(model, 128, n_batch=32, type_k="f32", type_v="f32")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_draft_logits_and_confidence_are_llama_cpps(loaded, tmp_path, case, backend):
    like, options = CASES[case]
    ours = guess(exact_runner(loaded(like, backend, "F32")), tiny_drafter(tmp_path / "draft.gguf", **options))
    assert len(ours) == BLOCK - (case == "bonus anchor")
    np.testing.assert_allclose(ours, np.load(STORED)[case][-len(ours) :], atol=2e-4)


@pytest.mark.peer
@pytest.mark.parametrize("case", CASES)
def test_the_stored_results_are_llama_cpps(tmp_path, case):
    np.testing.assert_allclose(np.load(STORED)[case], from_llama_cpp(tmp_path, case), atol=1e-4)


def test_bonsais_packing_is_the_same_drafter(loaded, tmp_path):
    """Its noise conditioning, which llama.cpp lacks, is checked against the formula."""
    settings = {"target_layers": np.array([1, 2], np.int32)}
    upstream = tiny_drafter(tmp_path / "draft.gguf", noise=True, settings=settings)
    bonsai = repack_as_bonsai(file := open_model(upstream), tmp_path / "bonsai.gguf")
    model = loaded("qwen3", "reference", "F32")
    assert np.array_equal(guess(exact_runner(model), bonsai), guess(exact_runner(model), upstream))

    w = {name.removesuffix(".weight"): dequantize(tensor) for name, tensor in file.tensors.items()}
    block = BlockDrafter(open_model(bonsai), exact_runner(model)).stage.model.block(9, 3)
    for row, token, t in zip(block, (9, MASK, MASK), (1000, 0, 0), strict=True):
        features = [wave(t * 10000 ** (-i / 64)) for wave in (np.sin, np.cos) for i in range(64)]
        inner = w["log_snr_fc1"] @ features + w["log_snr_fc1.bias"]
        noise = w["log_snr_fc2"] @ (inner / (1 + np.exp(-inner))) + w["log_snr_fc2.bias"]
        np.testing.assert_allclose(row, w["token_embd"][token] + noise, atol=1e-5)


def test_it_drafts_for_a_split_model(tiny, loaded, tmp_path):
    path = tiny_drafter(tmp_path / "draft.gguf", tables=False)
    plan = [(open_backend("reference", 1), range(index, index + 1)) for index in range(2)]
    stages = load_stages(open_model(tiny("qwen3", "F32")), plan)
    split = Runner(stages[0].model, 128, 32, 1, "f32", "f32", stages)
    assert np.array_equal(guess(split, path), guess(exact_runner(loaded("qwen3", "reference", "F32")), path))


def test_drafts_are_the_same_after_cache_hits_and_rejected_drafts(loaded, tmp_path):
    path, model, drafts = tiny_drafter(tmp_path / "draft.gguf"), loaded("qwen35"), []

    class Watched(BlockDrafter):
        min_tokens = BLOCK

        def propose(self, wanted):
            proposed = super().propose(wanted)
            drafts.extend((list(job.tokens), draft) for job, draft in proposed.items())
            return proposed

    runner = Runner(model, 128)
    scheduler = Scheduler(runner, [Watched(open_model(path), runner)])
    complete(scheduler, TOKENS, 1)
    assert complete(scheduler, TOKENS, 6).timings.n_cached == 63
    tokens, draft = drafts[-1]
    assert len(tokens) > 73 and draft == guess(Runner(model, 128), path, tokens)[:, :-1].argmax(1).tolist()

    confidence = guess(Runner(model, 128), path, drafts[0][0])[:, -1]
    expected, drafts[:] = drafts[0][1][: confidence.argmin()], []
    scheduler.speculation.drafters[0].min_probability = confidence.min() + 1e-4
    complete(scheduler, TOKENS, 6)
    assert drafts[0][1] == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"settings": {"target_layers": np.array([0, 9], np.int32)}}, ModelFileError, "reads layers"),
        ({"settings": {"embedding_length": 128}}, ModelFileError, "width 128"),
        ({"settings": {"attention.sliding_window": 8}}, UnsupportedError, "sliding_window"),
        ({"settings": {"log_snr_conditioning": True}}, ModelFileError, "log_snr_fc1"),
        ({"extra": {"joint_proj.weight": (96, 320)}}, UnsupportedError, "joint_proj"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(loaded, tmp_path, options, error, message):
    runner = Runner(loaded("qwen3", "reference", "F32"), 64)
    with pytest.raises(error, match=message):
        BlockDrafter(open_model(tiny_drafter(tmp_path / "draft.gguf", **options)), runner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        np.savez(STORED, **{case: from_llama_cpp(Path(folder), case) for case in CASES})
