"""`--cpu-moe`: experts in RAM on the `cpu` kernels, and the rest of their layers on an emulated GPU."""

import gc
import json
import logging
import re
import weakref

import numpy as np
import pytest

from refllm import Llama
from refllm.api import GenerationOptions, Sampling, TextModel
from refllm.api.drafting import Drafting
from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import partition
from refllm.backends.cuda import CudaBackend, OutOfGpuMemory
from refllm.backends.host_experts import stays_in_ram
from refllm.cli.main import main
from refllm.engine import offload
from refllm.engine.capacity import ContextParams
from refllm.engine.hooks import Hook
from refllm.engine.offload import MemoryEstimate
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk
from refllm.errors import InvalidInputError
from refllm.files import open_model
from refllm.tools.divergence import kl_divergence
from tests.cuda.emulator.idle import IdleMachine
from tests.engine.mtp_files import mtp_model

slow = pytest.mark.slow
BASE = {"threads": 1, "n_ctx": 64, "n_batch": 8, "type_k": "f32", "type_v": "f32"}
SAMPLE = [
    "mixtral",
    "gpt-oss",
    "llama4",
    "nemotron_h_moe",
]  # plain; biases; weights first; no gate, and state
OTHERS = """qwen3moe nomic-bert-moe deepseek2 deepseek2-old mistral4 gemma4-moe granitemoe glm4moe minimax-m2
    lfm2moe granitehybrid mellum qwen2moe qwen3vlmoe qwen35moe qwen3next"""


@pytest.fixture(autouse=True)
def small_margin(monkeypatch, unchecked):
    monkeypatch.setattr(offload, "MARGIN", 1 << 20)


@pytest.fixture(scope="module")
def file(tiny):
    return open_model(tiny("Q8_0", like="mixtral", n_layers=4))


def outputs(runner):
    """Of a prompt whose batches are full, padded and without outputs, and of two decode steps."""
    sequence = CachedSequence()
    if not runner.model.config.causal:
        return runner.step([Chunk(sequence, range(11), 11)], hidden=True)
    prompt = list(runner.feed(sequence, range(19), 5))
    return np.concatenate([*prompt, *(runner.step([Chunk(sequence, [token])]) for token in (7, 3))])


def run(file, hooks=(), **options):
    with load_runner(file, LoadOptions(**BASE | options)) as runner:
        runner.hooks += hooks
        return outputs(runner)


@pytest.mark.parametrize(
    "like",
    [
        *(pytest.param(like, marks=slow) for like in SAMPLE),
        *(pytest.param(like, marks=pytest.mark.peer) for like in OTHERS.split()),
    ],
)
def test_logits_agree_with_reference_and_are_recorded(emulate, tiny, like):
    machine, file = emulate(processors=4), open_model(tiny("F32", like=like))
    expected = run(file, backend="reference")
    with load_runner(file, LoadOptions(**BASE, n_sequences=2, backend="cuda", cpu_moe=True)) as runner:
        assert "with experts on cpu" in runner.describe()
        assert kl_divergence(expected, outputs(runner)).max() < 1e-9
        calls = machine.listen()
        runner.step([Chunk(CachedSequence(), [1])], not runner.model.config.causal)
    names = [name for name, *_ in calls]
    with_experts = {name.split(".")[1] for name in file.tensors if stays_in_ram(name, 99)}
    assert names.count("graphLaunch") == len(with_experts) + 1 and "launchKernel" not in names
    assert not machine.allocations and not machine.objects


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"n_cpu_moe": 1},
        {"n_cpu_moe": 3, "n_gpu_layers": 2},
        {"cpu_moe": True, "tensor_split": [1, 1]},
        {"cpu_moe": True, "n_gpu_layers": "all", "backend": "reference"},
        {"cpu_moe": True, "hooks": [Hook("*.mix", lambda result: None)]},
    ],
    ids="+".join,
)
def test_it_works_with_splits_another_host_and_hooks(emulate, tiny, options):
    emulate(archs=(90, 90), processors=4)
    file = open_model(tiny("F32", like="gpt-oss", n_layers=4))
    assert kl_divergence(run(file, backend="reference"), run(file, **options)).max() < 1e-9


@slow
def test_hooks_see_the_same_names(emulate, tiny):
    emulate(processors=4)
    file, seen = open_model(tiny("F32", like="gpt-oss")), ([], [])
    for names, options in zip(seen, ({"backend": "reference"}, {"cpu_moe": True}), strict=True):
        run(file, [Hook("blk.0.*", lambda result, names=names: names.append(result.name))], **options)
    assert seen[0] == seen[1] and "blk.0.ffn_down_exps" in seen[0]


@pytest.mark.parametrize(
    ("name", "stays"),
    [
        ("blk.1.ffn_gate_up_exps.weight", True),
        ("blk.1.ffn_down_exps.scale", True),
        ("blk.0.ffn_up.7.weight", True),
        ("blk.2.ffn_up_exps.weight", False),
        ("blk.10.ffn_up_exps.weight", False),
        ("blk.0.ffn_up_shexp.weight", False),
        ("blk.0.ffn_gate_inp.weight", False),
        ("blk.0.ffn_up.weight", False),
    ],
)
def test_only_routed_experts_of_the_first_layers_stay(name, stays):
    assert stays_in_ram(name, 2) == stays


def room_for(file, n_cpu_moe):
    sizes = ContextParams(64, 8, 1, "f32", "f32")
    return MemoryEstimate(file, sizes, range(4), CudaBackend, n_cpu_moe=n_cpu_moe).total(range(4))


def gpu_layers(file, **options):
    with load_runner(file, LoadOptions(**BASE | options)) as runner:
        return sum(len(stage.layers) for stage in runner.stages if stage.backend.is_gpu)


def test_auto_and_the_advice_count_the_experts_that_stay(file, monkeypatch, caplog):
    IdleMachine(memory=(room_for(file, 2),)).install(monkeypatch).processors = 4
    with caplog.at_level(logging.INFO):
        assert gpu_layers(file) < 4 and "with --n-cpu-moe 2, all would" in caplog.text
    assert gpu_layers(file, n_cpu_moe=1) < 4
    assert gpu_layers(file, n_cpu_moe=2) == gpu_layers(file, cpu_moe=True) == 4
    IdleMachine(memory=(room_for(file, 3),)).install(monkeypatch).processors = 4
    with pytest.raises(OutOfGpuMemory, match=r"try -ngl \d, or --n-cpu-moe 3$"):
        gpu_layers(file, n_gpu_layers="all")
    assert gpu_layers(file, n_gpu_layers="all", n_cpu_moe=3) == 4


def test_layers_share_their_workspace_and_nothing_outlives_the_runner(tiny, monkeypatch):
    machine, beyond_the_estimate = IdleMachine().install(monkeypatch), []
    rows, forward = [], partition.Part.forward
    monkeypatch.setattr(partition.Part, "forward", lambda part, *a: rows.append(a[0]) or forward(part, *a))
    for n_layers in (3, 9):
        file = open_model(tiny("Q8_0", like="mixtral", n_layers=n_layers))
        with load_runner(file, LoadOptions(n_ctx=256, threads=1, cpu_moe=True)) as runner:
            runner.logits(range(256), 1)
            estimate = MemoryEstimate(
                file, ContextParams(256, 256), range(n_layers), CudaBackend, n_cpu_moe=99
            )
            beyond_the_estimate.append(machine.used() - estimate.resident(range(n_layers)))
            assert not rows[-1]
    assert 0 < beyond_the_estimate[1] < 1.1 * beyond_the_estimate[0]
    gc.disable()
    try:
        experts = weakref.ref(runner.model.weights.loaded["blk.0.ffn_up_exps.weight"])
        del runner
        assert experts() is None
    finally:
        gc.enable()


def test_the_commands_and_llama_take_it(file, tiny, monkeypatch, capsys):
    IdleMachine().install(monkeypatch)
    common = ["-m", str(file.path), "-t", "1"]
    for flags, which in (("-cmoe", "with experts"), ("--n-cpu-moe 2", "with the experts before layer 2")):
        assert main(["completion", *common, "-p", "a", "-n", "1", "-c", "64", *flags.split()]) == 0
        log = capsys.readouterr().err
        assert re.search(f"cuda, .*, {which} on cpu", log) and "no effect" not in log
    assert main(["bench", *common, "-ncmoe", "0,3", "-p", "2", "-n", "0", "-r", "1", "-o", "json"]) == 0
    assert [record.get("n_cpu_moe") for record in json.loads(capsys.readouterr().out)] == [None, 3]
    with Llama(file.path, n_gpu_layers=-1, n_cpu_moe=1, n_ctx=64, n_threads=1, verbose=False) as llm:
        assert "experts before layer 1" in llm._model.engine.runner.describe()
    assert main(["completion", "-m", str(tiny("Q8_0")), "-t", "1", "-p", "a", "-n", "1", "-cmoe"]) == 0
    assert "no expert stays in RAM" in capsys.readouterr().err
    with pytest.raises(InvalidInputError, match="n_cpu_moe"):
        LoadOptions(n_cpu_moe=-1)


@pytest.mark.peer
def test_an_mtp_layer_drafts_with_its_experts_in_ram(emulate, tmp_path, caplog):
    emulate(processors=4)
    path = mtp_model(tmp_path, "glm4moe")
    greedy = GenerationOptions(max_tokens=6, sampling=Sampling(temperature=0, ignore_eos=True))
    texts = []
    caplog.set_level(logging.INFO)
    for options in (
        {"backend": "reference"},
        {"cpu_moe": True, "drafting": Drafting(mtp=True, min_tokens=2)},
    ):
        with TextModel(path, LoadOptions(**BASE | options)) as model:
            texts.append([piece.text for piece in model.generate([5, 6, 7], greedy)])
    assert "".join(texts[0]) == "".join(texts[1]) != "" and "op by op" not in caplog.text
