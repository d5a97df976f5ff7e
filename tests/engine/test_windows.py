"""Sliding-window layers give their old pages back, and nothing else shows it."""

import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refllm.backends import backend_class
from refllm.backends.reference import ReferenceBackend
from refllm.engine.runner import Runner
from refllm.engine.scheduler import Scheduler
from refllm.engine.snapshot import load_snapshot, save_snapshot
from refllm.files import open_model
from refllm.models import load_model
from tests.engine.mock import (
    Oracle,
    assert_all_freed,
    complete,
    continuation,
    drain,
    mock_runner,
    mock_scheduler,
    submit,
    text,
)

FINGERPRINT = bytes(32)


@given(seed=st.integers(0, 10**6))
def test_any_traffic_finds_its_window_whole(seed):
    """The mock stage checks each window against the full cache."""
    rng = random.Random(seed)
    recurrent = rng.random() < 0.3
    scheduler = mock_scheduler(
        2048,
        rng.choice([70, 300]),
        rng.randint(1, 3),
        window=rng.choice([1, 20, 64, 65, 130]),
        depth=rng.choice([1, 1, 3]),
        state_bytes=1024 * recurrent,
        drafters=[Oracle(0.3, recurrent, 3)] * rng.randrange(2),
    )
    jobs, known = [], [text(1500)]
    for number in range(6):
        base = rng.choice(known)
        start = base[: rng.choice([len(base), len(base) - 30, 640, rng.randrange(len(base))])][:1700]
        known.append(start + text(rng.choice([1, 300]), seed + number))
        jobs.append(submit(scheduler, known[-1], 3))
        for _ in range(rng.randrange(30)):
            scheduler.step()
        if scheduler.running and rng.random() < 0.3:
            scheduler.preempt(scheduler.running[0])
    drain(scheduler)
    for job in jobs:
        assert job.error is None
        assert job.listener.tokens == continuation(job.request.prompt, 3, recurrent)
    assert_all_freed(scheduler.cache)


def test_memory_stops_growing_with_the_context():
    def n_pages(n_ctx, **options):
        return mock_runner(n_ctx, 512, 1, window=128, **options).capacity.n_window_pages

    assert [n_pages(n_ctx) for n_ctx in (512, 4096, 131072)] == [8, 20, 20]
    assert n_pages(4096, swa_full=True) == 64


def test_a_chat_resumes_at_the_end_of_its_last_prompt_after_a_long_reply():
    scheduler = mock_scheduler(4096, 64, 1, window=100)
    first = complete(scheduler, text(1000), 1000)
    assert complete(scheduler, [*first.tokens, 1], 1).timings.n_cached == 1999
    scheduler.cache.clear()
    complete(scheduler, text(1000), 1000)
    assert complete(scheduler, [*text(1000)[:-4], *[49] * 9]).timings.n_cached == 996


def test_a_shared_system_prompt_becomes_a_checkpoint():
    scheduler = mock_scheduler(4096, 64, 1, window=100)
    jobs = [complete(scheduler, text(500) + [number] * 1500) for number in range(3)]
    assert [job.timings.n_cached for job in jobs] == [0, 0, 500]


@pytest.mark.parametrize("swa_full", [False, True])
def test_context_shift_recomputes_unless_every_token_is_kept(swa_full):
    scheduler = mock_scheduler(1024, 64, 1, window=20, swa_full=swa_full)
    job = complete(scheduler, text(1020), 8, keep=10)
    assert job.listener.tokens[5:] == continuation(job.tokens[:-3], 3)
    n_computed = sum(batch.size for batch in scheduler.runner.stages[0].batches)
    assert n_computed == (1027 if swa_full else 1027 + 517)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("like", ["gemma3", "gpt-oss"])
def test_logits_are_those_of_a_full_cache(loaded, like, backend):
    model, prompt = loaded(like, backend), text(900, n_vocab=250)
    small, full = (Runner(model, 1024, 64, swa_full=swa_full) for swa_full in (False, True))
    assert small.page_manager.windows.allocator.size == 10 and small.cache_bytes < full.cache_bytes
    assert (small.logits(prompt) == full.logits(prompt)).all()


@pytest.mark.parametrize(("saved_full", "loaded_full"), [(False, False), (False, True), (True, False)])
def test_a_saved_state_goes_on_whichever_cache_it_is_loaded_into(loaded, saved_full, loaded_full):
    prompt = text(900, n_vocab=250)
    saver, loader = (
        Scheduler(Runner(loaded("gemma3"), 1024, 64, swa_full=full)) for full in (saved_full, loaded_full)
    )
    expected = complete(saver, prompt, 3).listener.logits
    data = save_snapshot(saver.cache, prompt, FINGERPRINT)
    assert load_snapshot(loader.cache, data, FINGERPRINT, "it") == prompt
    job = complete(loader, prompt, 3)
    assert (job.timings.n_cached, job.listener.logits) == (899, expected)
    early = [complete(scheduler, prompt[:100], 2).listener.logits for scheduler in (saver, loader)]
    assert early[0] == early[1]
    assert_all_freed(loader.cache)


def test_a_state_of_version_1_holds_more_than_fits_and_still_opens(loaded):
    prompt = text(900, n_vocab=250)
    saver, loader = (Scheduler(Runner(loaded("gemma3"), 1024, 64, swa_full=full)) for full in (True, False))
    expected = complete(saver, prompt, 3).listener.logits
    data = save_snapshot(saver.cache, prompt, FINGERPRINT)
    old = data[:8] + (1).to_bytes(4, "little") + data[12:56] + data[60:-4]
    load_snapshot(loader.cache, old + zlib.crc32(old).to_bytes(4, "little"), FINGERPRINT, "it")
    job = complete(loader, prompt, 3)
    assert (job.timings.n_cached, job.listener.logits) == (899, expected)


def test_a_backend_with_its_own_attention_gets_one_page_table_unless_it_asks(tiny):
    class Own(ReferenceBackend):
        def store(self, cache, k, v, batch):
            cache.write(batch.slots, k, v)

    prompt = text(900, n_vocab=250)
    own, ours = (
        Runner(load_model(open_model(tiny("gemma3")), kind(1)), 1024, 64) for kind in (Own, ReferenceBackend)
    )
    assert (own.capacity.window, ours.capacity.window) == (0, 48)
    assert (own.logits(prompt) == ours.logits(prompt)).all()


def test_the_fast_backends_give_pages_back():
    assert backend_class("cpu").window_pages and backend_class("cuda").window_pages


def test_a_system_prompt_stays_a_checkpoint_through_the_later_turns_of_its_chats():
    scheduler, n_cached = mock_scheduler(8192, 512, 1, window=512), []
    for chat in range(4):
        job = complete(scheduler, text(1500) + [chat] * 100, 1)
        n_cached.append(job.timings.n_cached)
        for turn in range(2):
            job = complete(scheduler, job.tokens + text(1200, turn + 1), 1)
    assert n_cached[2:] == [1500, 1500]


def test_a_state_loads_beside_a_running_job(loaded):
    scheduler, prompt = Scheduler(Runner(loaded("gemma3"), 4096, 64)), text(800, n_vocab=250)
    expected = complete(scheduler, prompt, 3).listener.logits
    data = save_snapshot(scheduler.cache, prompt, FINGERPRINT)
    scheduler.cache.clear()
    running = submit(scheduler, [1, 2, 3], 5)
    scheduler.step()
    load_snapshot(scheduler.cache, data, FINGERPRINT, "it")
    job = complete(scheduler, prompt, 3)
    assert (running.error, job.timings.n_cached, job.listener.logits) == (None, 799, expected)
