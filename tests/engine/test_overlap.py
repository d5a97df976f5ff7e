"""The scheduler that launches a pass before it reports the last, on the mock model."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refllm.backends.gpu_program import DeviceRow
from refllm.errors import BackendError, NumericalError
from tests.engine.mock import (
    Greedy,
    Picture,
    Recorder,
    assert_all_freed,
    complete,
    continuation,
    drain,
    mock_scheduler,
    submit,
    text,
)

MODELS = [{}, {"window": 20}, {"state_bytes": 1 << 10}, {"state_bytes": 1 << 30}]


class Stopping(Recorder):
    def __init__(self, n):
        super().__init__()
        self.n = n

    def on_token(self, token, logits):
        super().on_token(token, logits)
        return len(self.tokens) == self.n


def n_passes(scheduler):
    return len(scheduler.runner.stages[-1].batches)


@given(seed=st.integers(0, 10**6))
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_any_traffic_gives_each_job_the_text_it_gets_alone(model, seed):
    """Prompts that overlap, with listeners that stop them, stop tokens, cancellations and preemption."""
    rng, recurrent = random.Random(seed), "state_bytes" in model
    scheduler = mock_scheduler(192, rng.choice([3, 40, 200]), rng.randint(1, 3), gpu=True, **model)
    jobs, known = [], [text(150)]
    for number in range(8):
        start = rng.choice(known)[: rng.choice([0, 60, 64, 126, 170, rng.randrange(170)])]
        prompt = start + text(rng.randrange(not start, 6), seed + number)
        listener, stop_tokens = Stopping(rng.randint(1, 20)), range(rng.choice([0, 5]))
        jobs.append(submit(scheduler, prompt, rng.randint(1, 12), listener=listener, stop_tokens=stop_tokens))
        known.append(prompt + continuation(prompt, 6, recurrent))
        for _ in range(rng.randrange(12)):
            scheduler.step()
        rng.choice(jobs).cancelled |= rng.random() < 0.2
        if scheduler.running and rng.random() < 0.2:
            scheduler.preempt(rng.choice(scheduler.running))
    drain(scheduler)
    for job in jobs:
        heard, request = job.listener, job.request
        assert job.error is None and heard.n_finishes == 1
        expected = continuation(request.prompt, min(request.max_tokens, heard.n), recurrent)
        stops = [n for n, token in enumerate(expected, 1) if token in request.stop_tokens]
        n = len(heard.tokens) if job.finish_reason == "cancelled" else min(stops, default=len(expected))
        assert heard.tokens == expected[:n]
    assert_all_freed(scheduler.cache)


def test_only_a_listeners_stop_costs_a_pass():
    prompt = text(10)
    fifth = continuation(prompt, 5)[-1]
    for ending, expected in (({}, 8), ({"stop_tokens": [fifth]}, 5), ({"listener": Stopping(5)}, 6)):
        scheduler = mock_scheduler(gpu=True)
        complete(scheduler, prompt, 8, **ending)
        assert n_passes(scheduler) == expected


def test_a_new_request_waits_for_one_pass_at_most():
    scheduler = mock_scheduler(gpu=True)
    first = submit(scheduler, text(10), 50)
    for _ in range(5):
        scheduler.step()
    second = submit(scheduler, text(10, 1))
    scheduler.step(), scheduler.step()
    assert len(second.listener.tokens) == 1 and len(first.listener.tokens) == 7


@pytest.mark.parametrize("options", [{"keep": 4}, {"images": {3: Picture(1)}}], ids=["shift", "image"])
def test_positions_follow_a_context_shift_and_an_image(options):
    texts = [complete(mock_scheduler(64, gpu=gpu), text(40), 60, **options).listener for gpu in (False, True)]
    assert texts[0].logits == texts[1].logits


@pytest.mark.parametrize(
    ("n_batch", "options"),
    [(1, {}), (32, {"images": {1: Picture(1)}})],
    ids=["small-batch", "before-an-image"],
)
def test_one_token_that_is_computed_again_is_not_taken_for_a_decode(n_batch, options):
    alone = complete(mock_scheduler(n_batch=n_batch), text(30), **options)
    scheduler = mock_scheduler(n_batch=n_batch, gpu=True)
    job = submit(scheduler, text(30), **options)
    while len(job.listener.tokens) < 3:
        scheduler.step()
    scheduler.preempt(job)
    scheduler.cache.clear()
    drain(scheduler)
    assert job.error is None and job.listener.logits == alone.listener.logits


def test_a_shift_that_cannot_move_keys_may_recompute_a_token_at_a_time():
    schedulers = (mock_scheduler(16, 1, rope=False, gpu=gpu) for gpu in (False, True))
    plain, overlapped = (complete(scheduler, text(10), 20, keep=2).listener for scheduler in schedulers)
    assert overlapped.logits == plain.logits


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_candidate_that_is_not_finite_is_an_error(value):
    job = submit(mock_scheduler(gpu=True), text(10))
    with pytest.raises(NumericalError):
        job.sample_early(DeviceRow(np.arange(3), np.float32([1, value, 2]), None))


def test_a_failing_sampler_harms_no_other_job():
    class Failing(Greedy):
        def sample(self, logits, tokens):
            return super().sample(logits, tokens) // (len(tokens) < 14)

    scheduler = mock_scheduler(gpu=True)
    before, failing, after = (submit(scheduler, text(10), 8, sampler) for sampler in (None, Failing(), None))
    drain(scheduler)
    assert isinstance(failing.error, ZeroDivisionError)
    assert before.listener.tokens == after.listener.tokens == continuation(text(10), 8)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_a_failed_pass_ends_its_jobs_and_leaves_nothing_in_the_cache(model):
    scheduler = mock_scheduler(gpu=True, **model)
    scheduler.runner.stages[-1].faults = {4: BackendError("the GPU failed")}
    with pytest.raises(BackendError):
        complete(scheduler, text(10))
    job = complete(scheduler, text(10))
    assert job.listener.tokens == continuation(text(10), 8, "state_bytes" in model)
    assert job.timings.n_cached == 0
