"""The host's part in a step: what crosses the bus, what overlaps, and that no token changes by it."""

import gc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from refllm import Llama
from refllm.api import Drafting, Generation, GenerationOptions, LoadOptions, Sampling, TextModel
from refllm.api.loading import load_runner
from refllm.backends.cuda.device import Device
from refllm.backends.cuda.graph import GraphCache
from refllm.backends.cuda.weights import bytes_on_gpu
from refllm.cli.main import main
from refllm.engine.grammar import Grammar
from refllm.engine.offload import MemoryEstimate
from refllm.engine.runner import Chunk
from refllm.errors import BackendError, NumericalError
from refllm.files import open_model
from refllm.quant import dequantize
from refllm.tools.bench.workload import Sequences, Workload
from tests.cuda.emulator.machine import CudaError, Stream
from tests.server.serving import serving

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unchecked")]

PROMPT = [5, 80, 9, 33, 120]
EXACT = LoadOptions(threads=1, n_ctx=128, n_sequences=2, type_k="f32", type_v="f32", backend="cuda")
REFERENCE = replace(EXACT, backend="reference")
CANDIDATES = 2 * 4 * 64  # bytes, for a row


def options(max_tokens=5, sampling=None, **others):
    sampling = Sampling(**{"seed": 1, "ignore_eos": True} | (sampling or {}))
    return GenerationOptions(max_tokens=max_tokens, sampling=sampling, **others)


def tokens_of(model, prompt=PROMPT, *arguments, **others):
    return model.generate(prompt, options(*arguments, **others)).wait().tokens


def copies(machine, calls, kind):
    """The size of each copy in one direction."""
    return [args[2] for name, args, _ in calls if name == "memcpyAsync" and args[3] == getattr(machine, kind)]


def downloads(machine, calls):
    return Counter(copies(machine, calls, "memcpyDeviceToHost"))


@pytest.fixture
def both(emulate, tiny):
    """Call it with `tiny`'s arguments, for the machine and the model on it and on `reference`."""
    models = []

    def load(load_options=EXACT, archs=(90,), **shape):
        machine, path = emulate(archs=archs), tiny(**shape)
        models.append(TextModel(path, load_options))
        models.append(TextModel(path, replace(REFERENCE, n_ctx=load_options.n_ctx)))
        return machine, *models

    yield load
    for model in models:
        model.close()


@pytest.mark.parametrize(
    ("like", "placement"),
    [("llama", {}), ("qwen35", {}), ("gpt2", {}), ("gemma3", {}), ("llama", {"tensor_split": (1, 1)})],
    ids=["llama", "recurrent", "learned-positions", "window", "two-gpus"],
)
def test_a_pass_is_prepared_and_launched_before_the_last_token_is_reported(
    both, monkeypatch, like, placement
):
    machine, model, reference = both(replace(EXACT, **placement), archs=(90, 90), like=like)
    prompt = [*range(3, 3 + 60)]  # the reply starts a new page
    events = []
    stage = GraphCache._stage

    def noting(program, batch):
        if program is model.engine.runner.gpu_programs[-1]:
            events.append("prepared" if program._prepared[1].belongs_to(batch) else "unprepared")
        return stage(program, batch)

    def on_piece(piece):
        if not piece.progress:
            monkeypatch.setattr(GraphCache, "_stage", noting)
            events.extend(["token"] * len(piece.tokens))

    generation = model.generate(prompt, options(7), on_piece=on_piece)
    publish = generation._publish
    generation._publish = lambda text: publish("x")  # so that half a character holds no token back
    calls = machine.listen()
    assert generation.wait().tokens == tokens_of(reference, prompt, 7)
    assert events == ["token", "prepared", *["prepared", "token"] * 5, "token"]
    assert downloads(machine, calls)[CANDIDATES] == 7 and 4 * model.n_vocab not in downloads(machine, calls)


def test_a_step_copies_little_and_only_through_pinned_memory(both):
    machine, model, _ = both(type_name="Q4_0")
    tokens_of(model, [1, 2, 3], 2)
    calls = machine.listen()
    tokens_of(model, [4, 5, 6], 3)
    step = ["memcpyAsync", "graphLaunch", "graphLaunch", "memcpyAsync", "streamSynchronize"]
    assert [name for name, *_ in calls if name != "setDevice"] == 3 * step
    for name, (*addresses, size, kind, _), _ in (call for call in calls if call[0] == "memcpyAsync"):
        assert machine.is_pinned(addresses[kind == machine.memcpyHostToDevice], size), name
    assert max(copies(machine, calls, "memcpyHostToDevice")) < 2048  # a few ids, each padded to 256 bytes


@pytest.mark.parametrize(
    ("settings", "n_whole_rows"),
    [
        ({"sampling": {"temperature": 0}}, 0),
        ({"sampling": {"repeat_penalty": 1.5, "dry_multiplier": 1, "logit_bias": {7: -3}}}, 0),
        ({"sampling": {"logit_bias": {7: 3}}}, 4),
        ({"sampling": {"top_k": 0}}, 4),
        ({"logprobs": 3}, 4),
        ({"logits_processors": [lambda tokens, logits: -logits]}, 4),
        ({"stop_when": lambda tokens, logits: logits.shape[0] < 0}, 4),
        ({"grammar": Grammar.from_text('root ::= "qzqzqzqz"')}, 4),
    ],
    ids=["greedy", "penalties", "raising-bias", "no-top-k", "logprobs", "processor", "stop-when", "grammar"],
)
def test_whole_rows_are_downloaded_only_where_they_are_needed(both, settings, n_whole_rows):
    machine, model, reference = both()
    calls = machine.listen()
    found, expected = (each.generate(PROMPT, options(4, **settings)).wait() for each in (model, reference))
    assert found.tokens == expected.tokens and len(found.tokens) == 4
    assert downloads(machine, calls)[4 * model.n_vocab] == n_whole_rows
    for ours, theirs in zip(found.logprobs, expected.logprobs, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


def test_a_subclass_of_generation_gets_whole_rows(both):
    class Watched(Generation):
        def on_token(self, token, logits):
            shapes.append(logits.shape)
            return super().on_token(token, logits)

    _, model, _ = both()
    shapes = []
    Watched(model.tokenizer, model.vocabulary, PROMPT, options(3)).start(model.engine).wait()
    assert shapes == [(model.n_vocab,)] * 3


@pytest.mark.parametrize("like", ["llama", "qwen35"])
def test_requests_join_leave_and_stop_while_a_pass_is_in_flight(both, like):
    _, *models = both(like=like)

    def scenario(model):
        first = model.generate(PROMPT, options(9))
        model.engine.run_until(lambda: len(first.tokens) >= 3)
        second = model.generate([*PROMPT, *first.tokens[:3], 7], options(3, {"seed": 2}))  # shares its pages
        second.wait(), first.wait()
        stopped = model.generate([9, 8], options(9, stop_when=lambda tokens, _: len(tokens) == 4)).wait()
        cancelled = model.generate([6], options(9))
        model.engine.run_until(lambda: len(cancelled.tokens) >= 3)
        cancelled.cancel()
        resumed = [tokens_of(model, [*each.context, 4], 2) for each in (stopped, cancelled.wait())]
        return first.tokens, second.tokens, stopped.tokens, cancelled.tokens, resumed

    assert scenario(models[0]) == scenario(models[1])


def test_a_context_shift_and_a_preempted_stream(both):
    _, *models = both(replace(EXACT, n_ctx=12, n_sequences=1))

    def scenario(model):
        half_read = model.generate([1, 2], options(6))
        model.engine.run_until(lambda: len(half_read.tokens) >= 3)
        return tokens_of(model, PROMPT, 12, keep=2), half_read.wait().tokens

    assert scenario(models[0]) == scenario(models[1])


def test_a_split_with_the_host_and_a_drafter_get_candidates_too(both, tiny):
    split = replace(REFERENCE, n_gpu_layers=1, drafting=Drafting(model=tiny(), max_tokens=2, min_tokens=2))
    machine, model, reference = both(split)
    calls = machine.listen()
    generation = model.generate(PROMPT, options(6, {"temperature": 0})).wait()
    assert generation.tokens == tokens_of(reference, PROMPT, 6, {"temperature": 0})
    assert generation.timings.n_accepted and all(size % CANDIDATES == 0 for size in downloads(machine, calls))
    assert max(downloads(machine, calls)) == 4 * CANDIDATES  # three rows, padded


@pytest.mark.parametrize("stop", [False, True], ids=["length", "stop-string"])
def test_llama_downloads_the_last_row_only_and_has_its_scores(emulate, tiny, stop):
    machine = emulate()
    llamas = [Llama(str(tiny()), n_ctx=64, backend=name, verbose=False) for name in ("cuda", "reference")]
    settings = {"max_tokens": 6, "seed": 1}
    if stop:
        text = llamas[1](PROMPT, **settings | {"max_tokens": 4})["choices"][0]["text"]
        settings["stop"] = text[-1]
    calls = machine.listen()
    found, expected = (llama(PROMPT, **settings)["choices"][0] for llama in llamas)
    assert found == expected and found["finish_reason"] == ("stop" if stop else "length")
    assert downloads(machine, calls)[4 * llamas[0].n_vocab()] == (not stop)
    assert llamas[0].eval_tokens == llamas[1].eval_tokens
    np.testing.assert_allclose(*(llama._scores[-1] for llama in llamas), atol=0.05)


@pytest.mark.parametrize("command", [["completion", "-no-cnv"], ["cli", "-st"]], ids=lambda words: words[0])
def test_the_command_line_downloads_only_candidates(emulate, tiny, command):
    machine = emulate()
    calls = machine.listen()
    assert not main([*command, "-m", str(tiny()), "-p", "Hi", "-n", "3", "-c", "128", "--ignore-eos"])
    assert downloads(machine, calls) == {CANDIDATES: 3}


def test_the_server_downloads_only_candidates(emulate, tiny):
    machine = emulate()
    with serving(tiny(), "--backend", "cuda", "-c", "128") as client:
        calls = machine.listen()
        assert client.chat(max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    assert downloads(machine, calls) == {CANDIDATES: 3}


def test_logits_that_are_not_finite_are_reported_from_candidates(both):
    _, model, _ = both()
    stored = model.tensor("token_embd.weight")
    table = dequantize(stored).copy()
    first = tokens_of(model, PROMPT, 1)[0]
    assert "output.weight" in model.file.tensors and first not in PROMPT
    table[first] = np.nan
    model.replace_tensor("token_embd.weight", replace(stored, data=table.view(np.uint8).ravel()))
    with pytest.raises(NumericalError, match="NaN first comes out of embed"):
        tokens_of(model)


@pytest.mark.parametrize("like", ["llama", "qwen35"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), CudaError(700, "fault")], ids=["ctrl-c", "fault"])
def test_a_wait_that_is_cut_short_spoils_no_later_request(both, monkeypatch, like, fault):
    machine, model, reference = both(like=like)
    generation = model.generate(PROMPT, options(9))
    model.engine.run_until(lambda: len(generation.tokens) >= 3)

    def fail(stream):
        monkeypatch.delattr(machine, "streamSynchronize")
        raise fault

    monkeypatch.setattr(machine, "streamSynchronize", fail)
    with pytest.raises(BackendError if isinstance(fault, CudaError) else KeyboardInterrupt):
        generation.wait()
    prompt = [*PROMPT, *generation.tokens, 4]
    assert tokens_of(model, prompt) == tokens_of(reference, prompt)


def test_closing_with_a_pass_in_flight_frees_everything(emulate, tiny):
    machine = emulate()
    with TextModel(tiny(), EXACT) as model:
        generation = model.generate(PROMPT, options(9))
        model.engine.run_until(lambda: len(generation.tokens) >= 3)
        assert any(stream.copies for stream in machine.objects.values() if isinstance(stream, Stream))
    assert not machine.allocations and not machine.objects


def test_kept_candidates_do_not_keep_a_replaced_cache_on_the_gpu(emulate, tiny):
    machine = emulate()
    with TextModel(tiny(), EXACT) as model:
        rows = []
        generation = model.generate(PROMPT, options(4, on_last_logits=lambda _, row: rows.append(row)))
        model.engine.run_until(lambda: len(generation.tokens) >= 2)
        used = machine.used()
        model.engine.resize(EXACT.n_sequences)
        assert machine.used() <= used
        assert len(generation.wait().tokens) == 4 and len(rows) == 1


def test_the_emulator_notices_one_staging_buffer_for_two_steps(both):
    _, model, _ = both()
    tokens_of(model, PROMPT[::-1], 1)  # a new graph would bring the two buffers back
    (program,) = model.engine.runner.gpu_programs
    program._staging[1] = program._staging[0]
    with pytest.raises(AssertionError, match="written while a copy was under way"):
        tokens_of(model)


def test_the_emulator_delivers_a_download_late_and_guards_its_memory(emulate):
    machine = emulate()
    device = Device(0)
    memory, pinned = device.allocate(4), device.allocate_pinned(4)
    device.upload(memory, np.arange(4, dtype=np.uint8))
    with device.current():
        device.start_download(pinned, memory, 4)
        assert bytes(pinned.bytes) == b"\xff" * 4
        device.synchronize()
        assert list(pinned.bytes) == [0, 1, 2, 3]
        device.start_download(pinned, memory, 4)
        with pytest.raises(AssertionError, match="a copy is under way"):
            machine.freeHost(pinned.address)
    device.close()


@pytest.mark.parametrize("like", ["llama", "qwen35"])
def test_the_benchmarks_prepared_passes_compute_every_token(emulate, tiny, like):
    emulate()
    with load_runner(open_model(tiny(like=like)), EXACT) as runner:
        sequences = Sequences(runner, Workload(n_gen=3))
        sequences.generate(3)
        (sequence,) = sequences.cached
        found = runner.step([Chunk(sequence, [1])])
        assert len(sequence.tokens) == 4
        np.testing.assert_allclose(found, runner.logits(sequence.tokens, 1), atol=1e-3)


def embeds_on_gpu(machine, runner):
    calls = machine.listen()
    runner.logits([1])
    graphs = [machine.objects[arguments[0]] for name, arguments, _ in calls if name == "graphLaunch"]
    return any(name == "embed" for graph in graphs for name, *_ in graph)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_the_table_takes_only_room_that_is_left_over_and_is_never_held_twice(
    emulate, tiny, monkeypatch, tied
):
    file = open_model(tiny(optional=()) if tied else tiny())
    assert ("output.weight" not in file.tensors) == tied
    table = bytes_on_gpu(file.tensors["token_embd.weight"])
    totals = []
    total = MemoryEstimate.total
    monkeypatch.setattr(MemoryEstimate, "total", lambda *args: totals.append(total(*args)) or totals[-1])

    def load(memory, n_gpus=1, **placement):
        machine = emulate(archs=(90,) * n_gpus, memory=(memory,))
        with load_runner(file, LoadOptions(n_ctx=64, **placement)) as runner:
            assert all(stage.backend.name == "cuda" for stage in runner.stages)
            gc.collect()
            return machine.used(), embeds_on_gpu(machine, runner)

    used, on_gpu = load(8 << 30)
    assert on_gpu
    used_when_tight, on_gpu = load(max(totals) + table - 1)
    assert on_gpu == tied
    assert used - used_when_tight == pytest.approx(0 if tied else table, abs=table / 4)
    assert load(8 << 30, n_gpus=2, tensor_split=(1, 1))[1] != tied


def test_the_table_is_the_first_to_go_when_the_estimate_was_too_low(emulate, tiny, monkeypatch):
    file, load_options = open_model(tiny()), LoadOptions(n_ctx=64)
    machine = emulate()
    with load_runner(file, load_options):
        used = machine.used()
    monkeypatch.setattr(MemoryEstimate, "total", lambda estimate, layers: 0)
    machine = emulate(memory=(used - 1,))
    with load_runner(file, load_options) as runner:
        assert [stage.backend.name for stage in runner.stages] == ["cuda"]
        assert not embeds_on_gpu(machine, runner)
