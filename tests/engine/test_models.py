"""The engine on tiny real models: dense, with a sliding window, and recurrent."""

import threading

import numpy as np
import pytest

from refllm.backends import open_backend
from refllm.engine.engine import Engine
from refllm.engine.job import Request
from refllm.engine.placement import load_stages
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.engine.snapshot import load_snapshot, save_snapshot
from refllm.errors import BackendError, InvalidInputError, NumericalError
from refllm.files import open_model
from refllm.models import load_model
from refllm.models.projector import ImageEmbedding, Projector
from refllm.quant import dequantize, quantize
from refllm.tools.synthetic import write_random_projector
from tests.engine.mock import Greedy, Recorder, assert_all_freed, complete, drain, submit, text
from tests.logits import Stepper

KINDS = ["llama", "gemma3", "qwen35"]
PROMPT = text(140, n_vocab=250)
FINGERPRINT = bytes(32)


def heard(job):
    assert job.error is None
    return job.listener.logits


def array(job):
    return np.array([np.frombuffer(row, np.float32) for row in heard(job)])


@pytest.mark.parametrize("like", KINDS)
def test_cached_chunked_and_batched_logits_are_the_same_bits(loaded, like):
    model, branch = loaded(like), PROMPT[:134] + text(20, 1)
    whole = Scheduler(Runner(model, 192))
    expected = [
        heard(complete(whole, prompt, 5, cache_prompt=False)) for prompt in (PROMPT, branch, PROMPT[:9])
    ]

    chunked = Scheduler(Runner(model, 192, n_batch=13, n_sequences=3))
    for _ in range(2):
        jobs = [submit(chunked, prompt, 5) for prompt in (PROMPT, branch, PROMPT[:9])]
        drain(chunked)
        assert [heard(job) for job in jobs] == expected
    assert jobs[0].timings.n_cached >= 132
    assert_all_freed(chunked.cache)


@pytest.mark.parametrize("like", ["llama", "gemma3", "gpt2"])
def test_a_shifted_first_layer_is_that_of_a_fresh_run(loaded, like):
    """Only in later layers do keys and values depend on the tokens that were dropped."""
    model = loaded(like, "reference", "F32", n_layers=1)
    scheduler = Scheduler(Runner(model, 64, type_k="f32", type_v="f32"))
    job = complete(scheduler, PROMPT[:60], 9, keep=4)
    assert job.tokens[:30] == PROMPT[:4] + PROMPT[34:60]
    fresh = Runner(model, 64, type_k="f32", type_v="f32").logits(job.tokens[:-1], 3)
    np.testing.assert_allclose(array(job)[-3:], fresh, atol=1e-3)


def test_reused_runs_of_a_first_layer_are_those_of_a_fresh_run(loaded):
    scheduler = Scheduler(Runner(loaded("llama", "cpu", "F32", n_layers=1), 192, type_k="f32", type_v="f32"))
    complete(scheduler, PROMPT, 1)
    edited = PROMPT[:20] + PROMPT[45:]
    job = complete(scheduler, edited, 1, cache_reuse=8)
    assert job.timings.n_cached == len(edited) - 1
    np.testing.assert_allclose(
        array(job), array(complete(scheduler, edited, 1, cache_prompt=False)), atol=1e-3
    )


@pytest.mark.parametrize(("like", "type_v"), [("llama", "q4_0"), ("gemma3", "f16"), ("qwen35", "f16")])
def test_a_saved_state_gives_the_same_bits(loaded, like, type_v):
    first, second = (Scheduler(Runner(loaded(like), 192, type_v=type_v)) for _ in range(2))
    job = complete(first, PROMPT, 3)
    data = save_snapshot(first.cache, job.tokens, FINGERPRINT)
    complete(second, text(70, 5), 1)
    assert load_snapshot(second.cache, data, FINGERPRINT, "it") == job.tokens[:-1]
    for prompt, n_cached in ((job.tokens, 142), (PROMPT, 132)):
        restored = complete(second, prompt, 3)
        assert restored.timings.n_cached >= n_cached
        assert heard(restored) == heard(complete(first, prompt, 3, cache_prompt=False))
    assert load_snapshot(second.cache, save_snapshot(first.cache, [], FINGERPRINT), FINGERPRINT, "it") == []

    damaged = data[:100] + bytes([data[100] ^ 1]) + data[101:]
    for bad, message in ((damaged, "checksum"), (data[:-9], "checksum"), (b"GGUF" * 99, "not a refllm")):
        with pytest.raises(InvalidInputError, match=message):
            load_snapshot(second.cache, bad, FINGERPRINT, "it")
    with pytest.raises(InvalidInputError, match="another model"):
        load_snapshot(second.cache, data, bytes([1] * 32), "it")
    assert_all_freed(second.cache)


def test_an_encoder_gives_the_same_states_in_any_batch(loaded):
    scheduler = Scheduler(Runner(loaded("bert"), 100, n_batch=8, n_sequences=2))

    def states(*prompts):
        jobs = [scheduler.submit(Request(prompt, rows_from=0, hidden=True), Recorder()) for prompt in prompts]
        drain(scheduler)
        return [job.listener.rows for job in jobs]

    long, short = states(PROMPT[:70], PROMPT[:20])
    assert [long, short] == states(PROMPT[:70]) + states(PROMPT[:20])
    assert len(long) == 70 and long[0] != short[0]  # the first token sees the later ones


def test_a_job_that_meets_nan_fails_alone_and_spoils_no_page(tiny):
    with open_backend("cpu", 1) as backend:
        runner = Runner(load_model(open_model(tiny("llama", "F32")), backend), 64, n_sequences=2)
        table = quantize(dequantize(runner.tensors["token_embd.weight"]), "F32")
        table.data.view(np.float32)[255 * 256] = np.nan
        runner.replace_tensor("token_embd.weight", table)
        scheduler = Scheduler(runner)
        expected = heard(complete(scheduler, PROMPT[:5], 3))
        scheduler.cache.clear()
        bad, beside = submit(scheduler, [255] * 60), submit(scheduler, PROMPT[:5], 3)
        drain(scheduler)
        assert isinstance(bad.error, NumericalError)
        after = [submit(scheduler, PROMPT[:5], 3, cache_prompt=False) for _ in range(2)]
        drain(scheduler)
        assert [heard(job) for job in (beside, *after)] == [expected] * 3


def split(path, *backends, cuts):
    edges = [0, *cuts]
    plan = [(open_backend(name, 1), range(edges[i], edges[i + 1])) for i, name in enumerate(backends)]
    stages = load_stages(open_model(path), plan)
    return Runner(stages[0].model, 192, n_batch=50, n_sequences=2, stages=stages)


@pytest.mark.parametrize("like", KINDS)
def test_layers_split_over_three_backends_give_the_same_bits(tiny, loaded, like):
    whole = Scheduler(Runner(loaded(like), 192, n_batch=50, n_sequences=2))
    n_layers = whole.runner.model.config.n_layers
    cuts = sorted({1, n_layers - 1, n_layers})
    with split(tiny(like), *["cpu"] * len(cuts), cuts=cuts) as runner:
        first, last = runner.stages[0].tensors, runner.stages[-1].tensors
        assert "output_norm.weight" in last.keys() - first.keys()
        assert "blk.0.attn_norm.weight" in first.keys() - last.keys()
        parts, keep = Scheduler(runner), None if runner.state_bytes else 3
        for prompt, n in ((PROMPT, 3), (PROMPT[:135] + text(50), 12)):
            assert heard(complete(parts, prompt, n, keep=keep)) == heard(
                complete(whole, prompt, n, keep=keep)
            )
        assert len({save_snapshot(s.cache, PROMPT, FINGERPRINT) for s in (parts, whole)}) == 1


def test_layers_split_over_different_backends_agree(tiny, loaded):
    expected = Runner(loaded("llama", "reference", "F32"), 192).logits(PROMPT)
    with split(tiny("llama", "F32"), "cpu", "reference", cuts=[1, 2]) as runner:
        np.testing.assert_allclose(runner.logits(PROMPT), expected, atol=0.02)
        assert runner.describe().endswith("layers 1 to 1 on reference, 1 thread")
        runner.replace_tensor("output_norm.weight", quantize(np.zeros(256), "F32"))
        assert not runner.logits([1, 2]).any()


@pytest.mark.parametrize("cuts", [[1], [0, 2], [1, 3]])
def test_a_plan_must_cover_the_layers(tiny, cuts):
    with pytest.raises(InvalidInputError, match="from 0 to 2"):
        split(tiny(), *["reference"] * len(cuts), cuts=cuts)


def test_threads_share_an_engine_and_one_can_cancel_another(tiny):
    engine = Engine(Runner(load_model(open_model(tiny()), open_backend("cpu", 1)), 4096, 16, n_sequences=2))

    def run(prompt, n, listener):
        job = listener.job = engine.submit(Request(prompt, Greedy(), n), listener)
        engine.run_until(lambda: job.finish_reason)
        return job

    class Interrupted(Recorder):
        def on_progress(self, n_done, n_prompt):
            if n_done == 32:
                canceller = threading.Thread(target=engine.cancel, args=[engine.jobs[0]])
                canceller.start()
                canceller.join()

    cancelled = run(PROMPT * 20, 1, Interrupted())
    assert (cancelled.finish_reason, cancelled.timings.n_prompt) == ("cancelled", 32)
    expected, listeners = (
        [heard(run(PROMPT[:n], 20, Recorder())) for n in (30, 40, 50)],
        [Recorder() for _ in range(3)],
    )
    threads = [threading.Thread(target=run, args=[PROMPT[: 30 + 10 * i], 20, listeners[i]]) for i in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert [listener.logits for listener in listeners] == expected

    engine.start()
    unfinished = engine.submit(Request(PROMPT, Greedy(), keep=0), Recorder())
    engine.close()
    assert unfinished.finish_reason == "cancelled"
    with pytest.raises(BackendError, match="closed"):
        run(PROMPT, 1, Recorder())


def test_passes_that_are_cut_short_change_no_bit_of_recurrent_state(loaded):
    scheduler = Scheduler(Runner(loaded("qwen35"), 1024, n_batch=200))
    expected, stop = heard(complete(scheduler, PROMPT * 5, 20)), threading.Event()
    scheduler.cache.clear()

    def keep_cancelling():
        for _ in range(30):
            stop.wait(0.002)
            scheduler.runner.cancel()

    canceller = threading.Thread(target=keep_cancelling)
    canceller.start()
    try:
        assert heard(complete(scheduler, PROMPT * 5, 20)) == expected
    finally:
        stop.set()
        canceller.join()


def test_a_prompt_with_an_image_gives_the_logits_of_running_its_parts_by_hand(loaded, tmp_path):
    model = loaded("qwen35")
    write_random_projector(tmp_path / "mmproj.gguf")
    projector = Projector(open_model(tmp_path / "mmproj.gguf"), model.weights.backend, model.config)
    pixels = np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8)
    image = ImageEmbedding(projector, pixels)

    by_hand = Stepper(model, 64)
    by_hand.step({0: PROMPT[:4]})
    by_hand.step({0: image.embeddings}, image.positions(4))
    expected = by_hand.step({0: PROMPT[4:16]}, np.arange(9, 21))[0][-1]

    scheduler = Scheduler(Runner(model, 64, n_batch=6, n_sequences=2))
    submit(scheduler, PROMPT[:30])
    for n_cached in (0, 23):
        job = complete(scheduler, PROMPT[:4] + [0] * 15 + PROMPT[4:16], 1, images={4: image})
        assert (job.timings.n_cached, heard(job)) == (n_cached, [expected.tobytes()])
