import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from refllm.engine.job import Request
from refllm.engine.scheduler import PREFILL_BUDGET
from refllm.engine.stage import CacheLost
from refllm.errors import Cancelled, ContextOverflowError, InvalidInputError, UnsupportedError
from tests.engine.mock import (
    Greedy,
    Oracle,
    Picture,
    Recorder,
    assert_all_freed,
    complete,
    continuation,
    drain,
    logits_of,
    mock_scheduler,
    submit,
    text,
)

SMALL, HUGE = 1 << 10, 1 << 30  # bytes of state: many snapshots, and one for each sequence


def batches(scheduler):
    return scheduler.runner.stages[-1].batches


@example(seed=118)  # a job ends, and frees its pages, while its batch is under way
@given(seed=st.integers(0, 10**6))
@pytest.mark.parametrize("state_bytes", [0, SMALL, HUGE])
def test_any_traffic_gives_each_job_the_text_it_gets_alone(state_bytes, seed):
    """Prompts that overlap, with cancellations, drafts, a pipeline and lost workers."""
    rng, recurrent = random.Random(seed), bool(state_bytes)
    depth, drafters = rng.choice([1, 1, 3]), [Oracle(0.3, recurrent)] * rng.randrange(2)
    sizes = 192, rng.choice([3, 40, 200]), rng.randint(1, 3)
    scheduler = mock_scheduler(*sizes, state_bytes=state_bytes, depth=depth, drafters=drafters)
    fault = CacheLost("a worker died") if depth > 1 else Cancelled()
    scheduler.runner.stages[-1].faults = {rng.randrange(1, 60): fault for _ in range(2)}
    jobs, known = [], [text(150)]
    for number in range(10):
        start = rng.choice(known)[: rng.choice([0, 63, 64, 65, 128, 170, rng.randrange(170)])]
        prompt = start + text(rng.randrange(not start, 12), seed + number)
        jobs.append(
            submit(scheduler, prompt, rng.randint(1, 9), rows_from=rng.choice([None, len(prompt) // 2]))
        )
        known.append(prompt + continuation(prompt, 4, recurrent))
        for _ in range(rng.randrange(8)):
            scheduler.step()
        rng.choice(jobs).cancelled |= rng.random() < 0.2
    drain(scheduler)
    for job in jobs:
        heard, request = job.listener, job.request
        if job.error:
            raise job.error
        assert heard.n_finishes == 1
        n = len(heard.tokens) if job.finish_reason == "cancelled" else request.max_tokens
        assert heard.tokens == continuation(request.prompt, n, recurrent)
        if request.rows_from is not None and heard.tokens:
            assert [index for index, _ in heard.rows] == list(range(request.rows_from, len(job.tokens) - 1))
    assert_all_freed(scheduler.cache)


def test_a_later_turn_computes_only_what_is_new():
    scheduler = mock_scheduler()
    first = complete(scheduler, text(100))
    second = complete(scheduler, first.tokens + text(20, 1))
    assert (second.timings.n_cached, second.timings.n_prompt) == (107, 21)
    assert complete(scheduler, text(100)).timings.n_cached == 99
    assert complete(scheduler, text(100), cache_prompt=False).timings.n_cached == 0


@pytest.mark.parametrize("state_bytes", [0, SMALL])
def test_requests_that_arrive_together_compute_their_common_start_once(state_bytes):
    scheduler = mock_scheduler(state_bytes=state_bytes)
    jobs = [submit(scheduler, text(130) + [number] * 30) for number in range(3)]
    drain(scheduler)
    assert [job.timings.n_cached for job in jobs] == [0, 130, 130]


def test_a_long_prompt_does_not_stall_a_stream():
    scheduler = mock_scheduler(1024, 512)
    stream = submit(scheduler, [1, 2], 20)
    scheduler.step()
    submit(scheduler, text(600))
    for _ in range(4):
        scheduler.step()
    assert len(stream.listener.tokens) == 5
    assert [batch.size for batch in batches(scheduler)[1:]] == [1 + PREFILL_BUDGET] * 4


@pytest.fixture
def timed(monkeypatch):
    """A scheduler on whose clock a step takes 50 ms, and 10 ms more for each token."""
    scheduler = mock_scheduler(1024, 512)
    scheduler.now = lambda: sum(0.05 + 0.01 * batch.size for batch in batches(scheduler))
    monkeypatch.setattr("refllm.engine.scheduler.time", SimpleNamespace(perf_counter=scheduler.now))
    return scheduler


@pytest.mark.parametrize(("groups", "share"), [([1], 1 / 2), ([1, 1, 1], 1 / 2), ([1, 2, 3], 1 / 4)])
def test_streams_get_as_much_time_as_each_request_that_prefills(timed, groups, share):
    stream = submit(timed, [1, 2], 1000)
    timed.step()
    prompts = [submit(timed, text(1000, seed), 1) for seed in range(len(groups))]
    for job, group in zip(prompts, groups, strict=True):
        job.group = group
    while all(job.in_prefill for job in prompts):
        timed.step()
    assert len(stream.listener.tokens) * 0.06 / timed.now() == pytest.approx(share, rel=0.1)
    stream.cancelled = True
    drain(timed)
    assert all(job.listener.tokens == continuation(job.request.prompt, 1) for job in prompts)


def test_short_prompts_that_keep_coming_share_one_ration(timed):
    stream = submit(timed, [1, 2], 1000)
    timed.step()
    for seed in range(20):
        job = submit(timed, text(60, seed), 1)
        job.group = seed
        while not job.finish_reason:
            timed.step()
    assert len(stream.listener.tokens) * 0.06 / timed.now() == pytest.approx(1 / 2, rel=0.1)


def test_prefill_is_not_rationed_within_one_callers_batch_or_when_nothing_decodes(timed):
    stream = submit(timed, [1, 2], 5)
    timed.step()
    submit(timed, text(512), 1)
    drain(timed)
    assert [batch.size for batch in batches(timed)[1:]] == [1 + PREFILL_BUDGET] * 4
    assert stream.finish_reason
    submit(timed, [3, 4], 2)
    timed.step()
    submit(timed, text(1000, 1), 1).group = 1
    drain(timed)
    assert [batch.size for batch in batches(timed)[6:]] == [1 + PREFILL_BUDGET, 512, 360]


def test_a_job_cancelled_in_its_prompt_leaves_what_it_computed():
    scheduler = mock_scheduler()
    job = submit(scheduler, text(100))
    scheduler.step()
    job.cancelled = True
    scheduler.step()
    assert (job.finish_reason, job.listener.tokens) == ("cancelled", [])
    assert complete(scheduler, text(100)).timings.n_cached == 32


@pytest.mark.parametrize("drafters", [[], [Oracle()]])
def test_limits_are_exact(drafters):
    scheduler = mock_scheduler(64, drafters=drafters)
    assert [len(complete(scheduler, [1], n).listener.tokens) for n in (0, 1, 2, 9)] == [0, 1, 2, 9]
    job = complete(scheduler, text(20), 500)
    assert (job.finish_reason, job.listener.tokens) == ("length", continuation(text(20), 44))
    job = complete(scheduler, text(20), 500, stop_tokens=job.listener.tokens[3:4])
    assert (job.finish_reason, len(job.listener.tokens)) == ("stop", 4)
    with pytest.raises(ContextOverflowError, match=r"200 tokens.* 64"):
        submit(scheduler, text(200))


@pytest.mark.parametrize("prompt", [[], [50], [-1], [1.5], "abc"])
def test_bad_prompts_are_refused_at_once(prompt):
    with pytest.raises(InvalidInputError):
        submit(mock_scheduler(), prompt)


def test_a_failing_listener_harms_no_other_job():
    class Broken(Recorder):
        def on_token(self, token, logits):
            raise KeyError("mine")

    scheduler = mock_scheduler()
    broken, healthy = submit(scheduler, [1], listener=Broken()), submit(scheduler, [2])
    drain(scheduler)
    assert isinstance(broken.error, KeyError)
    assert healthy.listener.tokens == continuation([2], 8)
    assert_all_freed(scheduler.cache)


def test_ctrl_c_in_a_pass_leaves_the_scheduler_usable():
    scheduler = mock_scheduler(state_bytes=SMALL)
    scheduler.runner.stages[-1].faults = {3: KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        complete(scheduler, text(100))
    assert complete(scheduler, text(100)).listener.tokens == continuation(text(100), 8, True)


@pytest.mark.parametrize("options", [{}, {"rope": False}, {"drafters": [Oracle(0.1)]}, {"depth": 2}])
def test_context_shift_drops_the_older_half_and_shares_none_of_it(options):
    scheduler = mock_scheduler(128, **options)
    complete(scheduler, text(100))
    expected, context = [], text(100)
    for _ in range(110):
        expected += continuation(context, 1)
        context.append(expected[-1])
        if len(context) > 128:
            del context[10 : 10 + 59]
    job = complete(scheduler, text(100), 110, keep=10)
    assert job.listener.tokens == expected and job.truncated
    exact = complete(scheduler, job.tokens)
    assert exact.timings.n_cached == (10 if options.get("rope", True) else len(job.tokens) - 1)
    assert complete(scheduler, text(100)).listener.tokens == continuation(text(100), 8)
    assert_all_freed(scheduler.cache)


def test_a_prompt_longer_than_the_context_is_cut_when_shifting():
    job = complete(mock_scheduler(64), text(100), keep=4)
    assert job.listener.tokens == continuation(text(100)[:4] + text(100)[64:], 8)


def test_cache_reuse_moves_what_follows_an_edit_and_is_never_taken_for_exact():
    scheduler, edited = mock_scheduler(), text(200)[:30] + text(200)[50:]
    complete(scheduler, text(200))
    job = complete(scheduler, edited, cache_reuse=16)
    assert (job.timings.n_cached, job.listener.tokens) == (179, continuation(edited, 8))
    assert complete(scheduler, edited).timings.n_cached == 30
    assert_all_freed(scheduler.cache)


def test_nothing_computed_under_a_hook_is_shared_or_kept():
    scheduler = mock_scheduler()
    complete(scheduler, text(70))
    scheduler.runner.hooks.append("a hook")
    hooked = submit(scheduler, text(150))
    scheduler.step()
    scheduler.runner.hooks.clear()
    beside = complete(scheduler, text(90))
    assert (hooked.timings.n_cached, beside.timings.n_cached) == (0, 70)
    assert complete(scheduler, text(150), keep=0).timings.n_cached == 90


@pytest.mark.parametrize(("dropped", "n_cached"), [(0, 107), (4, 92), (30, 36)])
def test_a_recurrent_model_resumes_near_the_end_of_the_last_prompt(dropped, n_cached):
    scheduler = mock_scheduler(n_sequences=1, state_bytes=150 << 20)
    first = complete(scheduler, text(100))
    prompt = (text(100)[:-dropped] if dropped else first.tokens) + [49] * 20
    second = complete(scheduler, prompt, cache_reuse=4)
    assert (second.timings.n_cached, second.listener.tokens) == (n_cached, continuation(prompt, 8, True))


def test_a_long_recurrent_chat_keeps_resuming_within_four_states():
    scheduler, prompt = mock_scheduler(1024, n_sequences=1, state_bytes=150 << 20), text(100)
    assert scheduler.runner.capacity.n_states == 4
    complete(scheduler, prompt)
    assert max(batch.state_out.max() for batch in batches(scheduler)) == 2  # a plain completion touches three
    for turn in range(6):
        n_before, prompt = len(prompt), prompt[:-4] + text(90, turn + 1)
        assert complete(scheduler, prompt).timings.n_cached == n_before - 8


def test_a_recurrent_model_learns_where_prompts_part():
    scheduler = mock_scheduler(state_bytes=SMALL)
    jobs = [complete(scheduler, text(70) + [number] * 100) for number in range(3)]
    assert [job.timings.n_cached for job in jobs] == [0, 0, 70]


def test_a_recurrent_model_refuses_to_shift():
    with pytest.raises(UnsupportedError, match="recurrent"):
        submit(mock_scheduler(state_bytes=SMALL), [1], keep=0)


def test_an_encoder_gets_each_text_whole_and_from_no_cache():
    scheduler = mock_scheduler(100, 16, causal=False)
    requests = [Request(text(n), rows_from=n - 1, hidden=True) for n in (80, 30, 40, 80)]
    jobs = [scheduler.submit(request, Recorder()) for request in requests]
    drain(scheduler)
    assert [job.finish_reason for job in jobs] == ["length"] * 4
    spans = [[(span.start, span.length) for span in batch.spans] for batch in batches(scheduler)]
    assert sorted(span for batch in spans for span in batch) == [(0, 30), (0, 40), (0, 80), (0, 80)]
    assert len(spans) == 3 and not any(batch.causal for batch in batches(scheduler))
    assert scheduler.runner.page_manager.n_free == scheduler.runner.page_manager.n_pages
    with pytest.raises(UnsupportedError, match="encoder"):
        scheduler.submit(Request([1], Greedy()), Recorder())


def test_asynchronous_stages_have_several_batches_under_way():
    scheduler = mock_scheduler(depth=3)
    complete(scheduler, text(200))
    assert scheduler.runner.stages[-1].most_under_way == 3
    scheduler = mock_scheduler(depth=2)
    for token in range(4):
        submit(scheduler, [token])
    drain(scheduler)
    assert [batch.size for batch in batches(scheduler)] == [4] + [2] * 14


def test_a_prompt_is_cut_small_enough_to_fill_a_pipeline():
    for depth, expected in ((1, [200]), (2, [64, 64, 64, 8])):
        scheduler = mock_scheduler(n_batch=256, depth=depth)
        complete(scheduler, text(200))
        assert [batch.size for batch in batches(scheduler)][: len(expected)] == expected


@pytest.mark.parametrize(("lost", "survives"), [((2, 3, 4), False), ((2, 3, 5, 6, 8, 9), True)])
def test_a_job_that_keeps_losing_the_cache_fails_unless_it_gets_on(lost, survives):
    scheduler = mock_scheduler(depth=2)
    scheduler.runner.stages[-1].faults = {number: CacheLost("a worker died") for number in lost}
    job = submit(scheduler, [1])
    drain(scheduler)
    assert job.listener.tokens == continuation([1], 8 if survives else 1)
    assert survives or "gave up after 3 attempts: a worker died" in str(job.error)


def test_an_error_in_a_pipeline_fails_its_own_batch_and_recomputes_the_rest():
    scheduler = mock_scheduler(depth=2)
    scheduler.runner.stages[-1].faults = {4: MemoryError()}
    failed, healthy = submit(scheduler, [1]), submit(scheduler, [2])
    drain(scheduler)
    assert isinstance(failed.error, MemoryError)
    assert healthy.listener.tokens == continuation([2], 8)


@pytest.mark.parametrize("n_batch", [3, 64])
def test_images_take_fewer_positions_than_tokens(n_batch):
    scheduler, images = (
        mock_scheduler(n_batch=n_batch, drafters=[Oracle()]),
        {2: Picture(1), 23: Picture(2, 3, 2)},
    )
    beside = submit(scheduler, text(9))
    job = complete(scheduler, [7, 8, *[0] * 20, 9, *[0] * 6, 10], 3, images=images)
    entries = [[7, 0, 0, 0], [8, 1, 1, 1]]
    entries += [[value, 2, 2 + i // 5, 2 + i % 5] for i, value in enumerate(text(20, 1))] + [[9, 7, 7, 7]]
    entries += [[value, 8, 8 + i // 2, 8 + i % 2] for i, value in enumerate(text(6, 2))] + [[10, 11, 11, 11]]
    for position, logits in enumerate(job.listener.logits, 12):
        assert logits == logits_of(entries, 0).tobytes()
        entries.append([np.frombuffer(logits, np.float32).argmax(), position, position, position])
    assert beside.listener.tokens == continuation(text(9), 8)


def test_the_cache_tells_two_images_apart_and_encodes_none_twice():
    scheduler, prompt, again = mock_scheduler(), [7, 8, *[0] * 20, 9, 9], Picture(1)
    first, other, same, none = (
        complete(scheduler, prompt, images={2: image} if image else {})
        for image in (Picture(1), Picture(2), again, None)
    )
    assert [job.timings.n_cached for job in (other, same, none)] == [2, 23, 2]
    assert same.listener.tokens == first.listener.tokens != other.listener.tokens
    assert again.n_encoded == 0


@pytest.mark.parametrize("starts", [[-1], [15], [0, 10]])
def test_images_must_lie_within_the_prompt(starts):
    with pytest.raises(InvalidInputError, match="image"):
        submit(mock_scheduler(), [0] * 30, images=dict.fromkeys(starts, Picture(1)))
