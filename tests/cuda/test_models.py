"""Whole models on the emulator, against `reference`."""

from dataclasses import replace

import numpy as np
import psutil
import pytest

from refllm.api import Drafting, GenerationOptions, LoadOptions, Sampling, TextModel
from refllm.api.loading import load_runner
from refllm.backends import open_backend
from refllm.backends.cuda import CudaBackend
from refllm.backends.cuda.fusion import Fuser
from refllm.engine.pages import CachedSequence
from refllm.engine.placement import split_points_of
from refllm.engine.runner import Chunk
from refllm.files import open_model
from refllm.models import architecture_of
from refllm.models.projector import Projector
from refllm.tools.diff import diff
from refllm.tools.diff.trace import UNTRACED
from refllm.tools.synthetic import TINY_SHAPES, write_random_projector
from tests.logits import our_logits
from tests.tiny_models import CORE_SHAPES, ENCODERS, SAMPLED_SHAPES, UNUSUAL_SHAPES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked")]

TOKENS = np.random.default_rng(0).integers(256, size=54).tolist()  # more than a window holds
OTHER = TOKENS[::-1][:4]
EXACT = LoadOptions(threads=1, n_ctx=64, n_sequences=2, type_k="f32", type_v="f32")


def assert_reuses_a_prefix_and_drafts(path, backend):
    """Sharing a page, going back to a state and checking a draft all copy parts of the cache."""
    greedy = GenerationOptions(max_tokens=5, sampling=Sampling(temperature=0))

    def texts(**options):
        with TextModel(path, replace(EXACT, **options)) as model:
            prompts = TOKENS[:9], TOKENS[:6] + OTHER
            return [[t for piece in model.generate(p, greedy) for t in piece.tokens] for p in prompts]

    expected, drafting = texts(backend="reference"), Drafting(model=path, max_tokens=2, min_tokens=2)
    assert texts(backend=backend, drafting=drafting) == expected and all(expected)


def two_sequences(runner):
    """A prompt, a step that a second prompt joins, a step for both, and one alone."""
    first, second = CachedSequence(), CachedSequence()
    if not runner.model.config.causal:
        chunks = [Chunk(first, TOKENS, len(TOKENS)), Chunk(second, OTHER, len(OTHER))]
        return np.split(runner.step(chunks, hidden=True), [len(TOKENS)])
    prompt = runner.step([Chunk(first, TOKENS[:-3], len(TOKENS) - 3)])
    joined = runner.step([Chunk(first, TOKENS[-3:-2]), Chunk(second, OTHER[:-1], len(OTHER) - 1)])
    both = runner.step([Chunk(second, OTHER[-1:]), Chunk(first, TOKENS[-2:-1])])
    alone = runner.step([Chunk(first, TOKENS[-1:])])
    return np.vstack([prompt, joined[:1], both[1:], alone]), np.vstack([joined[1:], both[:1]])


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance * expected.std()


@pytest.mark.parametrize("split", [False, True], ids=["offloaded", "split"])
@pytest.mark.parametrize("name", SAMPLED_SHAPES)
def test_float_models_give_the_reference_logits(emulate, tiny, name, split):
    """A split has three stages where there are layers enough: the host and two GPUs."""
    machine, n_layers = emulate(archs=(90, 90), backwards=split), TINY_SHAPES[name].n_layers
    path, options = tiny(like=name), replace(EXACT, n_gpu_layers="all")
    if split:
        options = replace(EXACT, backend="reference", n_gpu_layers=n_layers - 1, tensor_split=(1, 1))
    with load_runner(open_model(path), options) as runner:
        expected = (
            ["reference", "cuda", "cuda"][: len(split_points_of(open_model(path))) - 1] if split else ["cuda"]
        )
        assert [stage.backend.name for stage in runner.stages] == expected
        results = two_sequences(runner)
    for tokens, found in zip((TOKENS, OTHER), results, strict=True):
        assert_close(found, our_logits(path, tokens, "reference", threads=1, cache_type="f32"), 2e-4)
    assert not machine.allocations and not machine.objects


@pytest.mark.parametrize("name", SAMPLED_SHAPES)
def test_quantized_models_agree_op_by_op_and_as_graphs(emulate, tiny, name):
    emulate()
    with CudaBackend() as backend:
        report = diff(
            tiny("Q4_0", like=name), backend, tokens=TOKENS[:17], steps=2 * (name not in ENCODERS), threads=1
        )
    assert report.agrees, report.verdict
    if name not in ENCODERS:  # fusion changes no arithmetic, though a last bit may move an int8 code
        hooked, replayed = report.trace.tensors["logits"], report.trace.tensors[UNTRACED]
        assert np.median(np.abs(replayed - hooked).max(axis=1)) <= 1e-4 * hooked.std()


def test_a_split_with_the_cpu_backend_on_a_t4(emulate, tiny):
    emulate(archs=(75,))
    path = tiny("Q8_0")
    with load_runner(open_model(path), replace(EXACT, n_gpu_layers=1, type_k="f16", type_v="f16")) as runner:
        assert [stage.backend.name for stage in runner.stages] == ["cpu", "cuda"]
        found, _ = two_sequences(runner)
    assert_close(found, our_logits(path, TOKENS, "reference", threads=1), 0.15)


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen35"])
def test_a_step_is_one_upload_one_graph_and_one_download(emulate, tiny, name):
    machine, sequence = emulate(), CachedSequence()
    with load_runner(open_model(tiny("Q4_0", like=name)), LoadOptions(n_ctx=64)) as runner:
        runner.step([Chunk(sequence, [1])])
        calls = machine.listen()
        runner.step([Chunk(sequence, [2])])
        names = [name for name, *_ in calls if name != "setDevice"]
        assert names == ["memcpyAsync", "graphLaunch", "memcpyAsync", "streamSynchronize"]


def launches_for_one_token(machine, path):
    with load_runner(open_model(path), LoadOptions(n_ctx=64)) as runner:
        calls = machine.listen()
        runner.logits([1])
        (graph,) = (arguments[0] for name, arguments, _ in calls if name == "graphLaunch")
        return [name for name, *_ in machine.objects[graph]]


def test_a_llama_layer_is_six_launches(emulate, tiny):
    layer = ["matvec", "store", "attend", "matvec", "matvec", "matvec"]
    expected = ["embed", "cos_sin", "normalize", *layer, *layer, "gather", "normalize", "matvec"]
    assert launches_for_one_token(emulate(), tiny("Q4_0", n_layers=2)) == expected


def test_a_delta_net_layer_is_seven_launches(emulate, tiny):
    layer = ["matvec", "convolve", "delta_rule", "normalize", "matvec", "matvec", "matvec"]
    assert launches_for_one_token(emulate(), tiny("Q4_0", like="qwen35"))[:17] == [
        "embed",
        "cos_sin",
        "normalize",
        *layer,
        *layer,
    ]


@pytest.mark.parametrize("type_name", ["F32", "Q4_0"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in (*CORE_SHAPES, *UNUSUAL_SHAPES) else pytest.mark.peer)
        for name in TINY_SHAPES
        if name not in ENCODERS
    ],
)
def test_fusion_does_not_change_decode(emulate, tiny, monkeypatch, name, type_name):
    """Blocks run backwards in the fused pass, so a different one is the last to arrive."""

    def decode(backwards):
        emulate(backwards=backwards)
        return our_logits(tiny(type_name, like=name), TOKENS[:3], "cuda", n_batch=1, cache_type="f32")

    fused = decode(backwards=True)
    monkeypatch.setattr(Fuser, "fuse", lambda _, launches: launches)
    assert_close(fused, decode(backwards=False), 1e-5)


def test_offloaded_weights_leave_the_hosts_memory(emulate, tiny):
    emulate()
    path = tiny(n_layers=8)

    def resident():
        return sum(part.rss for part in psutil.Process().memory_maps() if part.path == str(path))

    with load_runner(open_model(path), LoadOptions(n_ctx=64)) as runner:
        assert resident() < path.stat().st_size / 5
        assert runner.describe().startswith("cuda")


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_the_engine_reuses_a_prefix_and_drafts(emulate, tiny, name):
    emulate()
    assert_reuses_a_prefix_and_drafts(tiny(like=name), "cuda")


def test_an_image_is_encoded_as_by_the_reference(emulate, tiny, tmp_path):
    emulate()
    write_random_projector(tmp_path / "mmproj.gguf")
    file = open_model(tiny(like="qwen35"))
    config, results = architecture_of(file).read_config(file), []
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    for name in ("cuda", "reference"):
        with open_backend(name, 1) as backend:
            projector = Projector(open_model(tmp_path / "mmproj.gguf"), backend, config, cache_type="f32")
            results.append(projector.encode(pixels))
    assert_close(*results, 2e-4)
