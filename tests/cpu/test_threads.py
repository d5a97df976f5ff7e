import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from refllm.backends import open_backend
from refllm.errors import BackendError
from refllm.files import open_model
from refllm.models import load_model
from tests.logits import Stepper, our_logits
from tests.outside import run_python

TOKENS = np.arange(600) % 200

PRELUDE = """
import os, signal, sys, threading, time
from refllm import Llama
llm = Llama(sys.argv[1], n_ctx=4096, n_threads=2, verbose=False)
def answer():
    llm.reset()
    return llm("a", max_tokens=8, temperature=0)["choices"][0]["text"]
expected = answer()
"""


def run_with_model(model, code, **options):
    result = run_python("-c", PRELUDE + code, model, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_64_threads_give_the_bits_of_one(model):
    assert np.array_equal(our_logits(model, TOKENS, threads=64), our_logits(model, TOKENS, threads=1))


def test_two_models_run_in_two_threads(model):
    alone = our_logits(model, TOKENS[:99], n_batch=3)
    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(lambda _: our_logits(model, TOKENS[:99], n_batch=3, threads=2), range(2)):
            assert np.array_equal(logits, alone)


@pytest.mark.skipif(not psutil.LINUX, reason="needs each thread's CPU time by its native id")
def test_idle_threads_sleep_and_closed_ones_are_gone(model):
    before = set(threading.enumerate())
    with open_backend("cpu", 4) as backend:
        stepper = Stepper(load_model(open_model(model), backend), 64)
        stepper.feed(TOKENS[:8])
        workers = set(threading.enumerate()) - before
        assert len(workers) == 3

        def cpu_times():
            return [time.clock_gettime_ns(time.pthread_getcpuclockid(worker.ident)) for worker in workers]

        def stands_still():
            earlier = cpu_times()
            time.sleep(0.3)
            return cpu_times() == earlier

        assert any(stands_still() for _ in range(200))
    assert not any(worker.is_alive() for worker in workers)
    with pytest.raises(BackendError, match="closed"):
        stepper.feed(TOKENS[:8])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_generates(model):
    code = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(answer).get(300) == expected == answer())
"""
    assert run_with_model(model, code, env={"NUMBA_THREADING_LAYER": "workqueue"}) == "True\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_another_thread_generates_does_too(model):
    code = """
import multiprocessing
inside, forked = threading.Event(), threading.Event()
def hold(*_):  # called within the recorded pass, with its locks held
    pool.on_finish = None
    inside.set()
    forked.wait()
pool = llm._model.engine.runner.backend.pool
pool.on_finish = hold
thread = threading.Thread(target=llm.eval, args=[[5, 6]])
thread.start()
inside.wait()
with multiprocessing.get_context("fork").Pool(1) as children:
    forked.set()
    thread.join()
    print(children.apply_async(answer).get(300) == expected == answer())
"""
    assert run_with_model(model, code, env={"NUMBA_THREADING_LAYER": "workqueue"}) == "True\n"


def test_ctrl_c_cuts_a_prompt_short_and_leaves_the_model_usable(model):
    code = """
pool = llm._model.engine.runner.backend.pool
def interrupt():
    while pool.progress()[0] is None:
        time.sleep(0.001)
    signal.raise_signal(signal.SIGINT)
threading.Thread(target=interrupt).start()
try:
    for _ in range(100):
        llm.reset()
        llm.eval([5, 6] * 2000)
except KeyboardInterrupt:
    print(llm.n_tokens < 4000, answer() == expected)
"""
    assert run_with_model(model, code) == "True True\n"


def test_python_exits_while_another_thread_is_in_a_step(model):
    code = """
def work():
    while True:
        llm.reset()
        llm.eval([5, 6] * 2000)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.5)
print("leaving")
"""
    assert run_with_model(model, code, timeout=300) == "leaving\n"
