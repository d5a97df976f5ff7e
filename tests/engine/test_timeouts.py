"""A signal handler may raise an ordinary exception anywhere, as timeouts do."""

import itertools
import sys
from contextlib import suppress
from inspect import CO_GENERATOR

import pytest

from refllm.api.task import Task
from refllm.engine.engine import Engine
from refllm.engine.job import Request
from refllm.engine.overlap import OverlappedScheduler
from refllm.engine.scheduler import Scheduler
from tests.engine.mock import Greedy, assert_all_freed, continuation, mock_runner, text


def answer(engine, prompt, n=2):
    return Task().submit(engine, Request(prompt, Greedy(), n)).wait().job.tokens[len(prompt) :]


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "options",
    [
        {"window": 20},
        {"state_bytes": 1024},
        pytest.param({"state_bytes": 1024, "gpu": True}, marks=pytest.mark.slow),
    ],
)
def test_an_exception_at_any_call_or_return_harms_no_later_request(error, options, monkeypatch):
    on_gpu = "gpu" in options
    scheduler = OverlappedScheduler if on_gpu else Scheduler
    monkeypatch.setattr("refllm.engine.engine._scheduler_class", lambda *_: scheduler)
    monkeypatch.setattr("refllm.engine.scheduler.logger.disabled", True)
    first, second = text(100), text(70) + text(20, 2)
    expected = [continuation(prompt, 2, "state_bytes" in options) for prompt in (first, second)]
    for at in itertools.count(1):
        engine, events = Engine(mock_runner(128, 64, 1, **options)), itertools.count(1)
        answer(engine, first)

        def interrupt(frame, event, _, at=at, events=events):
            is_ours = frame.f_globals["__name__"].startswith(("refllm.engine", "refllm.api"))
            is_generator = frame.f_code.co_flags & CO_GENERATOR
            if event in ("call", "c_return") and is_ours and not is_generator and next(events) == at:
                raise error

        with suppress(error):
            sys.setprofile(interrupt)
            answer(engine, second, 3 if on_gpu else 1)
        sys.setprofile(None)
        if next(events) <= at:
            break
        assert [answer(engine, first), answer(engine, second)] == expected, f"at event {at}"
        engine.run_until(lambda engine=engine: not engine.jobs)
        assert_all_freed(engine.scheduler.cache)
    assert at > 200
