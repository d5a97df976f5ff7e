"""What a model takes in memory, each measured in a process of its own."""

import ctypes
import json
import struct

import numpy as np
import psutil
import pytest

from refllm.api.loading import LoadOptions, load_runner
from refllm.backends import open_backend
from refllm.backends.cpu import backend
from refllm.files import open_model
from refllm.tools.synthetic import SHAPES, write_random_model
from tests.logits import our_logits
from tests.outside import run_python
from tests.tiny_models import tiny_model

UP_EXPERTS = "blk.0.ffn_up_exps.weight"
PRELUDE = """
import json, sys
import numpy as np, psutil
from refllm import machine
from refllm.api.loading import LoadOptions, load_runner, open_file
from refllm.backends.cpu import backend
from refllm.tools.bench.workload import Sequences, Workload
def load(**options):
    return load_runner(open_file(sys.argv[1], LoadOptions()), LoadOptions(n_gpu_layers=0, **options))
"""


def measure(path, code):
    """The value that the code leaves in `result`."""
    done = run_python("-c", f"{PRELUDE}{code}\nprint(json.dumps(result))", path, timeout=7200)
    assert done.returncode == 0, done.stderr
    print(done.stdout, done.stderr)
    return json.loads(done.stdout)


@pytest.fixture
def shaped(tmp_path):
    def write(name, type_name):
        write_random_model(tmp_path / "model.gguf", SHAPES[name], type_name)
        return tmp_path / "model.gguf"

    yield write
    (tmp_path / "model.gguf").unlink()  # pytest would keep these gigabytes


@pytest.mark.parametrize(("like", "type_name"), [("llama", "F16"), ("mixtral", "Q8_0")])
def test_running_from_the_mapping_changes_no_bit(tmp_path, monkeypatch, caplog, like, type_name):
    path, tokens = tiny_model(tmp_path / "tiny.gguf", type_name, like=like), np.arange(91)
    resident = our_logits(path, tokens)
    monkeypatch.setattr(backend, "usable_memory", lambda: 1000)
    for n_batch in (512, 9):
        assert np.array_equal(our_logits(path, tokens, n_batch=n_batch), resident)
    assert "runs from its file" in caplog.text


def committed_bytes(array):
    """From the array's start, as Windows reports it."""
    region = ctypes.create_string_buffer(48)  # a MEMORY_BASIC_INFORMATION
    assert ctypes.windll.kernel32.VirtualQuery(
        ctypes.c_void_p(array.ctypes.data), region, ctypes.c_size_t(48)
    )
    size, state = struct.unpack_from("<QI", region, 24)
    return size if state == 0x1000 else 0


@pytest.mark.skipif(not psutil.WINDOWS, reason="other systems overcommit")
def test_windows_commits_the_cache_as_it_is_used(tmp_path):
    file = open_model(tiny_model(tmp_path / "tiny.gguf", like="qwen35"))
    with load_runner(file, LoadOptions(backend="cpu", threads=1, n_ctx=100_000)) as runner:
        caches = runner.stages[0].cache.values()
        keys = next(cache.keys for cache in caches if hasattr(cache, "keys"))
        states = next(cache.memory for cache in caches if hasattr(cache, "memory"))
        for n_tokens, n_pages in ((3, 1), (200, 4)):
            runner.logits(np.arange(n_tokens) % 50)
            assert 0 <= committed_bytes(keys) - keys[:n_pages].nbytes < 4096
            assert 0 <= committed_bytes(states) - states[:1].nbytes < 4096


def test_an_expert_is_repacked_when_a_token_first_chooses_it(tmp_path):
    tensor = open_model(tiny_model(tmp_path / "tiny.gguf", "Q8_0", like="mixtral")).tensors[UP_EXPERTS]
    with open_backend("cpu", 1) as ops:
        experts = ops.load_experts(tensor)

        def repacked_after(*chosen):
            routing = ops.from_numpy(np.array([[chosen, [0.5, 0.5]]]))
            ops.matmul_experts(ops.from_numpy(np.ones((1, 256))), experts, routing)
            return np.flatnonzero(experts.panels.buffer.array.any(axis=(1, 2))).tolist()

        assert repacked_after(4, 1) == [1, 4]
        assert repacked_after(1, 5) == [1, 4, 5]


@pytest.mark.skipif(not psutil.LINUX, reason="needs the resident size of one mapping")
def test_repacked_experts_do_not_stay_in_memory_twice(tmp_path):
    path = tiny_model(tmp_path / "tiny.gguf", "Q8_0", like="mixtral")
    tensor = open_model(path).tensors[UP_EXPERTS]
    with open_backend("cpu", 1) as ops:
        routing = ops.route(ops.from_numpy(np.ones((1, 6))), 6)
        ops.matmul_experts(ops.from_numpy(np.ones((1, 256))), ops.load_experts(tensor), routing)
        (mapping,) = (each for each in psutil.Process().memory_maps() if each.path == str(path))
        assert mapping.rss < tensor.data.nbytes / 2


@pytest.mark.slow
def test_a_context_costs_nothing_until_it_is_used(model):
    code = """
result = []
for n_ctx in (512, 512, 262144):  # the first may compile
    machine.reset_peak_memory()
    with load(n_ctx=n_ctx) as runner:
        runner.logits([1, 2, 3])
        result += [(machine.peak_memory(), runner.cache_bytes)]
"""
    _, (small, _), (large, reserved) = measure(model, code)
    assert large - small < 20e6 < reserved / 4


@pytest.mark.peer
@pytest.mark.skipif(not psutil.LINUX, reason="needs the size of a process's own memory")
def test_a_file_larger_than_the_memory_allowed_generates_within_it(shaped):
    code = """
backend.usable_memory = lambda: 600e6
sequences = Sequences(load(n_ctx=64), Workload())
sequences.read_prompts(40), sequences.generate(4)
memory = psutil.Process().memory_info()
result = memory.rss - memory.shared  # the system can drop a file's pages whenever it needs to
"""
    path = shaped("llama-3.2-1b", "Q8_0")
    assert measure(path, code) < 600e6 < path.stat().st_size / 2


@pytest.mark.peer
def test_a_prompt_takes_no_memory_beyond_its_cache_from_3k_to_30k_tokens(model):
    code = """
load().close()  # it may compile
runner, result = load(n_ctx=30720), []
sequences = Sequences(runner, Workload())
for depth in (3072, 30720):
    machine.reset_peak_memory()
    sequences.rewind(depth)
    result += [machine.peak_memory() - depth * runner.cache_bytes // runner.n_ctx]
"""
    shallow, deep = measure(model, code)
    assert deep - shallow < 10e6  # one head's scores for a batch would be 63 MB


@pytest.mark.peer
def test_bonsai_27b_decodes_after_100k_tokens_within_6_8_gb(shaped):
    code = """
from benchmarks.depth import invent
sequences = Sequences(load(n_ctx=262144, type_k="q4_0", type_v="q4_0"), Workload())
invent(sequences, 100_000)
print(sequences.generate(3) / 3, "seconds a token", file=sys.stderr)
result = machine.peak_memory()
"""
    assert 5.2e9 < measure(shaped("bonsai-27b", "Q1_0"), code) <= 6.8e9
