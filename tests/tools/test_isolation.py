import os
import time
from functools import partial

import pytest

from refllm.tools.doctor import Finding
from refllm.tools.isolation import Check, Limits, run_isolated


def act(how):
    yield Finding("", str(os.getpid()))
    if how == "raise":
        raise RuntimeError("an illegal address")
    if how == "die":
        os._exit(7)
    if how == "hang":
        time.sleep(600)


class HangsAreShort(Limits):
    """Only the fifth check has a short limit, so that a slow start fails no other."""

    short_deadline = None

    def has_passed(self, deadline):
        return self.short_deadline is not None and time.monotonic() > self.short_deadline


@pytest.mark.slow
def test_a_fault_a_crash_or_a_hang_costs_one_check_and_the_next_gets_a_new_process():
    ways = ["pass", "raise", "die", "pass", "hang", "pass"]
    limits, results = HangsAreShort(600, 600), []
    for findings in run_isolated([Check(how, partial(act, how)) for how in ways], limits):
        results.append(findings)
        limits.short_deadline = time.monotonic() + 1 if len(results) == 4 else None
    pids = [findings[0].text for findings in results]
    assert pids[0] == pids[1] and pids[3] == pids[4] and len({*pids, str(os.getpid())}) == 5
    failures = [(one.topic, one.text) for findings in results for one in findings if not one.healthy]
    assert failures[:2] == [
        ("raise", "raised RuntimeError: an illegal address"),
        ("die", "the process died: exit status 7"),
    ]
    assert [(topic, text[:13]) for topic, text in failures[2:]] == [("hang", "stopped after")]
