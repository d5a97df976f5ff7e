"""`python -m tests.engine.test_mtp` regenerates llama.cpp's stored results."""

import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from refllm import Llama
from refllm.api import Drafting
from refllm.api.drafting import load_drafters
from refllm.backends import open_backend
from refllm.convert import convert_model
from refllm.engine.job import Listener, Request
from refllm.engine.mtp_drafter import MtpDrafter
from refllm.engine.placement import load_stages
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.engine.snapshot import load_snapshot, save_snapshot
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import open_model, write_gguf
from refllm.models import load_model
from refllm.models.settings import Settings
from refllm.quant import dequantize
from refllm.tools.diff import check_file
from tests.engine.mock import complete, drain, submit, text
from tests.engine.mtp_files import mtp_model
from tests.engine.test_speculation import generate_all
from tests.logits import peer_program
from tests.outside import peer_path, run_peer

STORED = Path(__file__).with_name("mtp_from_llama_cpp.npz")
NAMES = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "glm4-moe-lite")
TOKENS = text(63, n_vocab=250)  # the draft crosses into a second page
LENGTH = 4


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(lambda name="qwen35": mtp_model(tmp_path_factory.mktemp("mtp"), name))


@pytest.fixture(scope="module")
def models(files):
    with open_backend("cpu", 1) as cpu, open_backend("reference", 1) as reference:
        backends = {"cpu": cpu, "reference": reference}
        yield cache(lambda name="qwen35", on="cpu": load_model(open_model(files(name)), backends[on]))


class Watched(MtpDrafter):
    """Notes the logits of each draft by the text before it. If it knows a text, it guesses from that."""

    min_tokens = LENGTH

    def __init__(self, path, runner, known=(), **options):
        super().__init__(open_model(path), runner, LENGTH, **options)
        self.known, self.logits, self.drafts, self._steps = known, {}, {}, []
        guess = self.stage.guess
        self.stage.guess = lambda *inputs: self._steps.append(found := guess(*inputs)) or found

    def propose(self, wanted):
        self._steps.clear()
        drafts = super().propose(wanted)
        for row, job in enumerate(wanted):
            self.drafts[tuple(job.tokens)] = drafts[job]
            self.logits[tuple(job.tokens)] = np.array([logits[row] for logits, _ in self._steps])
            if self.known:  # two right guesses, and then its own
                drafts[job] = self.known[len(job.tokens) :][:2] + drafts[job][2:]
        return drafts


class Forced:
    def __init__(self, token):
        self.token = token

    def sample(self, logits, tokens):
        return self.token


def first_draft(path, runner, tokens=TOKENS, **options):
    """The logits of the draft after these tokens, and the draft."""
    drafter = Watched(path, runner, **options)
    scheduler = Scheduler(runner, [drafter])
    scheduler.submit(Request(tokens[:-1], Forced(tokens[-1]), LENGTH + 2), Listener())
    drain(scheduler)
    return drafter.logits[tuple(tokens)], drafter.drafts[tuple(tokens)]


def exact_runner(model, stages=()):
    return Runner(model, 128, 32, 1, "f32", "f32", stages)


def from_llama_cpp(path):
    out = path.with_name("logits")
    run_peer(peer_program("peer_mtp.c"), path, LENGTH, out, input=np.int32(TOKENS).tobytes())
    return np.fromfile(out, np.float32).reshape(LENGTH, -1)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_the_drafts_are_llama_cpps(name, backend, files, models):
    logits, draft = first_draft(files(name), exact_runner(models(name, backend)))
    expected = np.load(STORED)[name]
    np.testing.assert_allclose(logits, expected, atol=5e-4)
    assert draft == expected.argmax(axis=1).tolist()


@pytest.mark.peer
@pytest.mark.parametrize("name", NAMES)
def test_the_stored_results_are_llama_cpps(name, files):
    np.testing.assert_allclose(np.load(STORED)[name], from_llama_cpp(files(name)), atol=2e-4)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["qwen35-vision", *NAMES[1:]])
def test_the_block_is_converted_as_llama_cpp_converts_it(name, tmp_path):
    ours = open_model(mtp_model(tmp_path, name))
    without_vocabulary = (
        "import conversion, convert_hf_to_gguf, conversion.base as base;"
        "write = base.ModelBase.write;"
        "base.ModelBase.write = lambda self: setattr(self, 'set_vocab', int) or write(self);"
        "convert_hf_to_gguf.main()"
    )
    options = tmp_path, "--outtype", "f32", "--outfile", tmp_path / "theirs.gguf"
    subprocess.run(
        [sys.executable, "-B", "-c", without_vocabulary, *options], cwd=peer_path("source"), check=True
    )
    theirs = open_model(tmp_path / "theirs.gguf")
    weights = {tensor_name: dequantize(tensor).ravel() for tensor_name, tensor in ours.tensors.items()}
    for fused, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        for key in (key for key in theirs.tensors if fused in key):  # it fuses these in dense Qwen3.5
            weights[key] = np.concatenate([weights.pop(key.replace(fused, part)) for part in parts])
    assert weights.keys() == theirs.tensors.keys()
    for tensor_name, tensor in theirs.tensors.items():
        np.testing.assert_allclose(weights[tensor_name], dequantize(tensor).ravel(), 1e-6)
    for key in ("block_count", "nextn_predict_layers"):
        assert Settings(ours).count(key) == Settings(theirs).count(key)


@pytest.mark.parametrize("name", ["qwen35", "glm4-moe-lite"])
def test_drafts_are_the_same_after_cache_hits_rollbacks_and_a_saved_state(name, files, models):
    path, model = files(name), models(name)
    known = complete(Scheduler(Runner(model, 128)), TOKENS, 30).tokens
    drafter = Watched(path, runner := Runner(model, 128), known)
    scheduler = Scheduler(runner, [drafter])
    complete(scheduler, [*TOKENS[:-3], 7, 8, 9], 1)
    job = complete(scheduler, TOKENS, 16)
    assert job.tokens == known[: len(job.tokens)]
    assert job.timings.n_cached >= 55 and 0 < job.timings.n_accepted < job.timings.n_drafted
    saved = save_snapshot(scheduler.cache, job.tokens, bytes(32))

    restored = Watched(path, runner := Runner(model, 128))
    scheduler = Scheduler(runner, [restored])
    n_saved = len(load_snapshot(scheduler.cache, saved, bytes(32), "it"))
    assert complete(scheduler, job.tokens, LENGTH + 2).timings.n_cached == n_saved > len(TOKENS)
    for tokens, logits in (list(drafter.logits.items())[3], next(iter(restored.logits.items()))):
        assert np.array_equal(logits, first_draft(path, Runner(model, 128), list(tokens))[0])


def test_it_goes_on_drafting_after_a_context_shift(files, models):
    def run(*drafters):
        return complete(Scheduler(runner, drafters), TOKENS[:30], 30, keep=4)

    runner = Runner(models("glm4-moe-lite"), 40)
    expected = run()
    drafter = Watched(files("glm4-moe-lite"), runner)
    job = run(drafter)
    assert job.truncated and job.tokens == expected.tokens
    assert any(tokens[:30] != tuple(TOKENS[:30]) for tokens in drafter.drafts)


def test_sequences_in_a_batch_get_the_drafts_that_they_get_alone(files, models):
    drafter = Watched(files(), runner := Runner(models(), 128, n_sequences=2))
    scheduler = Scheduler(runner, [drafter])
    jobs = [submit(scheduler, prompt, 1 + 1 + LENGTH) for prompt in (TOKENS, TOKENS[20:])]
    scheduler.step(), scheduler.step()
    assert len(drafter.logits) == len(jobs)
    for tokens, logits in drafter.logits.items():
        assert np.array_equal(logits, first_draft(files(), Runner(models(), 128), list(tokens))[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen35", "glm4-moe-lite"])
def test_it_is_lossless(name, files, models):
    file = open_model(files(name))
    expected, _ = generate_all(file, Runner(models(name), 128), [])
    runner = Runner(models(name), 128, n_batch=40, n_sequences=3)
    results, timings = generate_all(
        file, runner, load_drafters(Drafting(mtp=True, min_tokens=2), file, runner)
    )
    assert results == expected
    assert sum(each.n_drafted for each in timings) > 100


def test_a_draft_ends_before_an_unlikely_guess(files, models):
    logits, draft = first_draft(files(), exact_runner(models()))
    chances = 1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    _, shorter = first_draft(files(), exact_runner(models()), min_probability=chances.min() + 1e-4)
    assert shorter == draft[: chances.argmin()]


def test_it_drafts_for_a_split_model(files, models):
    plan = [(open_backend("reference", 1), layers) for layers in (range(2), range(2, 5))]
    stages = load_stages(open_model(files()), plan)
    whole = first_draft(files(), exact_runner(models(on="reference")))[0]
    assert np.array_equal(first_draft(files(), exact_runner(stages[0].model, stages))[0], whole)


def test_the_block_may_be_a_file_of_its_own(files, tmp_path):
    whole = open_model(files())
    block = {name: tensor for name, tensor in whole.tensors.items() if not re.match(r"blk\.[0-4]\.", name)}
    write_gguf(alone := tmp_path / "mtp.gguf", whole.metadata, block, whole.metadata_types)
    trunk = convert_model(files().parent, tmp_path / "trunk.gguf", "F32", mtp=False)
    assert not any("blk.5." in name for name in open_model(trunk).tensors)
    assert check_file(trunk, files().parent, tokens=TOKENS[:8], threads=1)

    texts = []
    for path, drafting in (
        (trunk, None),
        (trunk, Drafting(model=alone, min_tokens=2)),
        (files(), Drafting(mtp=True)),
    ):
        with Llama(str(path), n_ctx=128, n_threads=1, draft_model=drafting, verbose=False) as llm:
            texts.append(llm.create_completion(TOKENS, max_tokens=8, temperature=0)["choices"][0]["text"])
    assert texts[0] == texts[1] == texts[2]
    runner = exact_runner(load_model(open_model(trunk), open_backend("reference", 1)))
    np.testing.assert_allclose(first_draft(alone, runner)[0], np.load(STORED)["qwen35"], atol=5e-4)


def test_a_file_that_cannot_draft_is_refused_by_name(files, models, tiny, loaded):
    def attempt(file, runner, **options):
        load_drafters(Drafting(mtp=True, **options), file, runner)

    with pytest.raises(UnsupportedError, match="architecture llama; MTP drafts for"):
        attempt(open_model(tiny()), Runner(loaded(), 64))
    with pytest.raises(ModelFileError, match="has no MTP block"):
        attempt(open_model(tiny("qwen35")), Runner(loaded("qwen35"), 64))
    with pytest.raises(ModelFileError, match=r"enorm.weight has shape \(96,\)"):
        attempt(open_model(tiny("qwen35")), Runner(loaded("qwen35"), 64), model=files())
    with pytest.raises(InvalidInputError, match="qwen35moe"):
        attempt(open_model(files()), Runner(models(), 64), model=files("qwen35moe"))
    with pytest.raises(UnsupportedError, match="2 MTP blocks"):
        attempt(open_model(files(), {"qwen35.nextn_predict_layers": 2}), Runner(models(), 64))


if __name__ == "__main__":
    results = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = from_llama_cpp(mtp_model(Path(folder), name))
    np.savez(STORED, **results)
