"""How a step is divided among many threads, and that no division changes a bit."""

import numpy as np
import pytest

from refllm.backends import Batch, Span, open_backend
from refllm.backends.cpu.executable import MOST_PHASES_AHEAD, Launch, fuse, group_phases
from refllm.backends.cpu.kernels import attention, rows
from refllm.backends.cpu.ops.pieces import split_attention
from refllm.backends.cpu.replay import ITEMS
from refllm.backends.recording import TapeTensor
from refllm.files import open_model
from refllm.models import load_model
from tests.logits import Stepper, our_logits
from tests.tiny_models import tiny_model

TOKENS = np.arange(3, 10)


def items_in_decode(path, threads):
    with open_backend("cpu", threads) as backend:
        stepper = Stepper(load_model(open_model(path), backend), 64)
        dispatches = []
        backend.pool.on_finish = lambda dispatch, _: dispatches.append(dispatch)
        stepper.feed(TOKENS[:1])
        names = [name for name, _ in dispatches[-1].executable.labels]
        return dict(zip(names, dispatches[-1].loops[:, ITEMS].tolist(), strict=True))


@pytest.mark.parametrize(
    ("like", "cache_type"),
    [
        ("qwen3", "f16"),
        pytest.param("qwen3", "q4_0", marks=pytest.mark.slow),
        pytest.param("qwen35moe", "f16", marks=pytest.mark.slow),
        pytest.param("deepseek2", "f16", marks=pytest.mark.slow),
    ],
)
def test_slices_of_rows_give_the_bits_of_whole_rows(tmp_path, like, cache_type):
    path = tiny_model(tmp_path / "tiny.gguf", "Q8_0", like=like)
    sliced = our_logits(path, TOKENS, n_batch=3, threads=16, cache_type=cache_type)
    assert np.array_equal(sliced, our_logits(path, TOKENS, threads=1, cache_type=cache_type))


def test_decode_divides_heads_and_the_gate_but_not_a_norm(model):
    items = items_in_decode(model, threads=2)
    assert items["rope + encode + put_floats"] == 2  # KV heads
    assert items["finish + quantize"] == 8  # query heads
    assert items["glu + quantize"] == 2  # 512 values
    assert items["add + rms_norm + quantize"] == 1
    assert items_in_decode(model, threads=1)["finish + quantize"] == 1


@pytest.mark.parametrize(
    ("threads", "heads"), [(2, [(0, 20)]), (4, [(0, 12), (12, 8)]), (64, [(i, 4) for i in range(0, 20, 4)])]
)
def test_query_heads_are_divided_only_when_segments_are_too_few(threads, heads):
    two_segments = Batch([Span(300, 1, range(5))], [0])
    pieces = split_attention(two_segments, 0, 20, threads, 1).pieces
    found = pieces[:, [attention.FIRST_SEGMENT, attention.FIRST_HEAD, attention.N_HEADS]].tolist()
    assert found == [[segment, *part] for segment in range(2) for part in heads]


def phases_of(*copies):
    """The phase of each (source, target). Each use of an array is a tensor of its own."""
    arrays = [np.zeros((1, 1), np.float32) for _ in range(1 + np.max(copies))]
    launches = [
        Launch(rows.select, (TapeTensor.holding(arrays[source]), None, TapeTensor.holding(arrays[target])), 1)
        for source, target in copies
    ]
    loops = fuse(launches)
    phases = {id(loop): number for number, phase in enumerate(group_phases(loops)) for loop in phase}
    return [phases[id(loop)] for loop in loops]


def test_a_loop_joins_the_first_phase_after_its_last_conflict():
    chain = (0, 1), (1, 2), (2, 3)
    assert phases_of(*chain, (0, 4)) == [0, 1, 2, 0]
    assert phases_of(*chain, (1, 4)) == [0, 1, 2, 1]  # it reads what phase 0 writes
    assert phases_of(*chain, (4, 1)) == [0, 1, 2, 2]  # it overwrites what phase 1 reads
    assert phases_of(*((i, i + 1) for i in range(20)), (0, 21))[-1] == 20 - MOST_PHASES_AHEAD
