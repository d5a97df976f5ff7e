"""Whole models, against `reference`."""

from dataclasses import replace

import numpy as np
import pytest

from refllm.api import LoadOptions
from refllm.api.loading import load_runner
from refllm.backends import open_backend
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk
from refllm.files import open_model
from refllm.models import architecture_of
from refllm.models.projector import Projector
from refllm.tools.diff import diff
from refllm.tools.synthetic import TINY_SHAPES, write_random_projector
from tests.cuda.test_models import (
    EXACT,
    OTHER,
    TOKENS,
    assert_close,
    assert_reuses_a_prefix_and_drafts,
    two_sequences,
)
from tests.logits import our_logits
from tests.outside import run_refllm
from tests.real_models import smollm2
from tests.tiny_models import ENCODERS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked")]


def shapes(*in_ci):
    return [pytest.param(name, marks=() if name in in_ci else pytest.mark.peer) for name in TINY_SHAPES]


@pytest.mark.parametrize("name", shapes("llama", "gpt-oss", "bert", "deepseek2", "nemotron_h"))
def test_float_models_give_the_reference_logits(tiny, name):
    path = tiny(like=name)
    with load_runner(open_model(path), replace(EXACT, backend="webgpu")) as runner:
        results = two_sequences(runner)
    for tokens, found in zip((TOKENS, OTHER), results, strict=True):
        assert_close(found, our_logits(path, tokens, "reference", threads=1, cache_type="f32"), 2e-4)


@pytest.mark.parametrize("name", shapes("llama"))
def test_quantized_models_agree_op_by_op_and_replayed(tiny, backend, name):
    steps = 0 if name in ENCODERS else 2
    report = diff(tiny("Q4_0", like=name), backend, tokens=TOKENS[:17], steps=steps, threads=1)
    assert report.agrees, report.verdict


def test_a_split_with_the_cpu(tiny):
    with load_runner(open_model(tiny()), replace(EXACT, backend="webgpu", n_gpu_layers=1)) as runner:
        assert [stage.backend.name for stage in runner.stages] == ["cpu", "webgpu"]
        found, _ = two_sequences(runner)
    assert_close(found, our_logits(tiny(), TOKENS, "reference", threads=1, cache_type="f32"), 2e-4)


@pytest.mark.parametrize(
    "type_name, cache_type, n_tokens",
    [("Q4_0", "f16", 1), ("Q4_0", "f16", 40), pytest.param("Q4_K_M", "q8_0", 3, marks=pytest.mark.peer)],
)
def test_a_step_is_one_submission_with_eight_dispatches_for_a_layer(
    tiny, submissions, type_name, cache_type, n_tokens
):
    path = tiny(type_name, n_layers=2, width=256, ffn_width=256)
    options = LoadOptions(backend="webgpu", n_ctx=256, type_k=cache_type, type_v=cache_type)
    with load_runner(open_model(path), options) as runner:
        runner.step([Chunk(CachedSequence(), TOKENS[:n_tokens])])
        submissions.clear()
        runner.step([Chunk(CachedSequence(), TOKENS[:n_tokens])])
    product = "matmul" if n_tokens > 16 else "matvec"
    layer = [product, product, "store", "attend", "merge", product, product, product]
    assert submissions == [[*layer, *layer, "gather", "matvec"]]


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_the_engine_reuses_a_prefix_and_drafts(tiny, name):
    assert_reuses_a_prefix_and_drafts(tiny(like=name), "webgpu")


@pytest.mark.peer
def test_an_image_is_encoded_as_by_the_reference(tiny, tmp_path):
    write_random_projector(tmp_path / "mmproj.gguf")
    file = open_model(tiny(like="qwen35"))
    config, results = architecture_of(file).read_config(file), []
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    for name in ("webgpu", "reference"):
        with open_backend(name, 1) as backend:
            projector = Projector(open_model(tmp_path / "mmproj.gguf"), backend, config, cache_type="f32")
            results.append(projector.encode(pixels))
    assert_close(*results, 2e-4)


@pytest.mark.peer
def test_smollm2_answers():
    arguments = "-p", "What is the capital of France?", "-cnv", "-st", "--temp", 0, "-n", 8, "-c", 256
    result = run_refllm("completion", "-m", smollm2(), "--backend", "webgpu", *arguments)
    assert "The capital of France is Paris" in result.stdout, result.stderr
    assert "webgpu, GPU 0" in result.stderr
