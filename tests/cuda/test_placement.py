"""`-ngl` and `--tensor-split`, on emulated GPUs."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refllm import Llama
from refllm.api.drafting import Drafting
from refllm.api.loading import LoadOptions, load_engine, load_runner
from refllm.backends.cuda import CudaBackend, OutOfGpuMemory
from refllm.backends.cuda.device import Device
from refllm.backends.cuda.weights import bytes_on_gpu
from refllm.cli.main import main
from refllm.engine import offload
from refllm.engine.capacity import ContextParams
from refllm.engine.offload import MemoryEstimate
from refllm.engine.placement import split_layers, split_sizes
from refllm.errors import InvalidInputError
from refllm.files import open_model
from refllm.tools.bench import measure
from refllm.tools.bench.workload import Workload
from refllm.tools.synthetic import write_random_projector

N_LAYERS, N_CTX, MARGIN = 6, 1024, 1 << 20
BASE = {"threads": 1, "n_ctx": N_CTX, "n_batch": 8}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def file(tiny):
    return open_model(tiny("Q8_0", n_layers=N_LAYERS))


@pytest.fixture(autouse=True)
def small_margin(monkeypatch, unchecked):
    monkeypatch.setattr(offload, "MARGIN", MARGIN)


def estimate_of(file):
    return MemoryEstimate(file, ContextParams(N_CTX, 8), range(N_LAYERS), CudaBackend)


def room_for(file, count):
    return estimate_of(file).total(range(N_LAYERS - count, N_LAYERS))


def places(runner):
    """Each stage as its backend's name or its GPU's number, and how many layers it has."""
    return [
        (
            stage.backend.device.index if stage.backend.name == "cuda" else stage.backend.name,
            len(stage.layers),
        )
        for stage in runner.stages
    ]


def placed(file, **options):
    with load_runner(file, LoadOptions(**BASE | options)) as runner:
        assert np.isfinite(runner.logits([1, 2])).all()
        return places(runner)


@pytest.mark.parametrize(
    ("sizes", "shares", "lengths"),
    [
        ([1] * 8, [3, 1], [6, 2]),
        ([1] * 8, [0.25, 0, 0.75, 0], [2, 0, 6, 0]),
        ([1, 1, 1, 1, 4], [1, 1], [4, 1]),
        ([1] * 4, [1000, 1, 1], [2, 1, 1]),
        ([1] * 4, [1, 1000], [1, 3]),
        ([1] * 2, [1, 1, 1], [1, 1, 0]),
    ],
)
def test_runs_follow_the_shares(sizes, shares, lengths):
    parts = split_sizes(sizes, shares)
    assert list(map(len, parts)) == lengths and [n for part in parts for n in part] == list(range(len(sizes)))


def test_runs_stop_only_at_the_split_points():
    assert split_sizes([1] * 8, [1, 1], [0, 1, 2, 8]) == [range(2), range(2, 8)]
    assert split_sizes([1] * 8, [1, 1, 1], [0, 1, 8]) == [range(1), range(1, 8), range(8, 8)]


@slow
@pytest.mark.parametrize(("asked", "expected"), [(4, [("cpu", 1), (0, 4)]), (3, [("cpu", 5)])])
def test_layers_that_share_a_cache_stay_together(emulate, tiny, caplog, asked, expected):
    emulate()
    assert placed(open_model(tiny(like="gemma4-ple")), n_gpu_layers=asked) == expected
    assert ("can take 0 or 4, not 3" in caplog.text) == (asked == 3)


def test_a_file_is_split_by_its_bytes(file):
    assert split_layers(file, [1, 1]) == [range(3), range(3, 6)]


@pytest.mark.parametrize(
    "options",
    [
        {"n_gpu_layers": -1},
        {"n_gpu_layers": "some"},
        {"n_gpu_layers": 1.5},
        {"n_gpu_layers": 0, "backend": "cuda"},
        {"tensor_split": [1, -1]},
        {"tensor_split": [float("nan")]},
        {"tensor_split": "3,1"},
        {"tensor_split": 3},
    ],
    ids=str,
)
def test_senseless_options_are_refused(options):
    with pytest.raises(InvalidInputError, match=r"n_gpu_layers|tensor_split|-ngl"):
        LoadOptions(**options)


@slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(0, 6)]),
        ({"n_gpu_layers": 99}, [(0, 6)]),
        ({"n_gpu_layers": "all"}, [(0, 6)]),
        ({"n_gpu_layers": 2}, [("cpu", 4), (0, 2)]),
        ({"n_gpu_layers": 0}, [("cpu", 6)]),
        ({"backend": "reference"}, [("reference", 6)]),
        ({"backend": "reference", "n_gpu_layers": 1}, [("reference", 5), (0, 1)]),
        ({"backend": "CUDA"}, [(0, 6)]),
        ({"backend": "cuda", "n_gpu_layers": 5}, [("cpu", 1), (0, 5)]),
        ({"tensor_split": [2, 1]}, [(0, 4), (1, 2)]),
        ({"tensor_split": [0, 1, 0]}, [(1, 6)]),
        ({"tensor_split": [0, 0]}, [(0, 6)]),
        ({"tensor_split": [1, 1], "n_gpu_layers": 4}, [("cpu", 2), (0, 2), (1, 2)]),
    ],
    ids=str,
)
def test_layers_go_where_they_are_asked_to(emulate, file, options, expected):
    machine = emulate(archs=(90, 90))
    assert placed(file, **options) == expected
    assert not machine.allocations and not machine.objects


def test_freeing_neither_opens_another_gpu_nor_leaves_the_current_one(emulate):
    machine = emulate(archs=(90, 90, 90))
    second, third = Device(1), Device(2)
    blocks = [second.allocate(16), second.allocate(16)]
    with ThreadPoolExecutor(1) as thread:  # which CUDA says is on GPU 0
        thread.submit(blocks.__delitem__, 0).result()
    third.wait()
    blocks.clear()
    assert not machine.allocations and machine.opened == {1, 2} and machine.getDevice() == 2


@slow
def test_more_shares_than_gpus_are_refused(emulate, file):
    emulate()
    with pytest.raises(InvalidInputError, match="2 shares, but the number of GPUs is 1"):
        placed(file, tensor_split=[1, 1])


@slow
def test_auto_takes_what_fits(emulate, file):
    emulate(memory=(room_for(file, 4),))
    assert placed(file) == [("cpu", 2), (0, 4)]
    assert placed(file, n_ctx=64) == [("cpu", 1), (0, 5)]
    emulate(memory=(room_for(file, 1) - 1,))
    assert placed(file) == [("cpu", 6)]
    emulate(archs=(90, 90), memory=(room_for(file, 4), room_for(file, 2)))
    assert placed(file) == [(0, 4), (1, 2)]


@slow
def test_a_gpu_that_is_too_old_or_too_full_is_passed_over(emulate, file):
    emulate(archs=(52, 90))
    assert placed(file) == placed(file, n_gpu_layers="all") == [(1, 6)]
    emulate(archs=(90, 90), memory=(room_for(file, 3), room_for(file, 6)))
    assert placed(file) == [(1, 6)]


@slow
def test_the_estimate_is_close_to_what_is_taken(emulate, file):
    """The margin, which is left out here, covers the megabytes that attention takes to fill a large GPU."""
    machine, estimate = emulate(processors=4), estimate_of(file)
    with load_runner(file, LoadOptions(**BASE)) as runner:
        runner.logits(range(8))
        held, total = estimate.resident(range(N_LAYERS)), estimate.total(range(N_LAYERS)) - MARGIN
        table = bytes_on_gpu(file.tensors["token_embd.weight"])
        assert held <= machine.used() - table <= total < 1.1 * held


@slow
def test_running_out_says_what_was_needed_and_what_fits(emulate, file):
    machine = emulate(memory=(room_for(file, 4),))
    with pytest.raises(OutOfGpuMemory) as caught:
        placed(file, n_gpu_layers=6)
    sizes = r"6 layers need [\d.]+ MiB for weights and 1.5 MiB for the cache, and [\d.]+ MiB is free"
    assert re.fullmatch(rf"GPU 0 is out of memory: {sizes}; try -ngl 4", str(caught.value))
    assert not machine.allocations and not machine.objects
    assert placed(file, n_gpu_layers=4) == [("cpu", 2), (0, 4)]

    emulate(memory=(room_for(file, 6),))
    with pytest.raises(OutOfGpuMemory, match=r"try -ngl 3, or -c 1024$"):
        placed(file, n_gpu_layers="all", n_ctx=4096)
    assert placed(file, n_gpu_layers="all", n_ctx=1024) == [(0, 6)]


@slow
def test_a_drafter_that_overfills_the_gpu_costs_layers(emulate, file, caplog):
    machine, options = emulate(memory=(room_for(file, 6),)), BASE | {"drafting": Drafting(model=file.path)}
    with pytest.raises(OutOfGpuMemory, match=r"is needed for .*; try -ngl 4$"):
        load_engine(file, LoadOptions(**options, n_gpu_layers="all"))
    assert not machine.allocations
    with caplog.at_level(logging.INFO), load_engine(file, LoadOptions(**options)).runner as runner:
        assert places(runner) == [("cpu", 2), (0, 4)] and "trying again" in caplog.text


@slow
def test_auto_leaves_room_for_a_projector(emulate, tiny, tmp_path):
    file = open_model(tiny("Q8_0", like="qwen2vl", n_layers=N_LAYERS))
    emulate(memory=(room_for(file, 6),))
    write_random_projector(tmp_path / "mmproj.gguf")
    assert placed(file) == [(0, 6)]
    assert placed(file, mmproj=tmp_path / "mmproj.gguf") == [("cpu", 1), (0, 5)]


@slow
def test_a_benchmark_times_no_recording_of_graphs(emulate, tiny, monkeypatch):
    machine, calls, repeat = emulate(), [], measure._add_repetition

    def listening(*arguments):
        heard = machine.listen()
        repeat(*arguments)
        calls.extend(name for name, *_ in heard)

    monkeypatch.setattr(measure, "_add_repetition", listening)
    list(measure.measure(tiny("Q8_0"), LoadOptions(n_batch=8), [Workload(n_prompt=42)], repetitions=1))
    assert "graphLaunch" in calls and "graphInstantiate" not in calls


@slow
def test_the_commands_and_llama_take_the_flags(emulate, file, capsys):
    emulate(archs=(90, 90), memory=(16 << 20,))
    common = ["-m", str(file.path), "-t", "1"]
    assert main(["completion", *common, "-p", "a", "-n", "2", "-c", "64", "-ngl", "4", "-ts", "1/1"]) == 0
    log = capsys.readouterr().err
    assert re.search(r"0 to 1 on cpu.*2 to 3 on cuda, GPU 0.*4 to 5 on cuda, GPU 1", log)

    assert main(["bench", *common, "-ngl", "99,3", "-p", "4", "-n", "2", "-r", "1", "-o", "json"]) == 0
    records = json.loads(capsys.readouterr().out)
    assert [record["backends"] for record in records] == ["cuda", "cuda", "cpu+cuda", "cpu+cuda"]
    assert [bool(record["bandwidth_share"]) for record in records] == [False, True, False, False]

    for arguments, expected in (
        ({"n_gpu_layers": -1, "tensor_split": [1, 2]}, [(0, 2), (1, 4)]),
        ({"backend": "cuda"}, [(0, 6)]),
    ):
        with Llama(file.path, n_ctx=64, n_threads=1, verbose=False, **arguments) as llm:
            assert places(llm._model.engine.runner) == expected
