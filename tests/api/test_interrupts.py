"""Ctrl+C, or a notebook's stop button, leaves a model as good as new."""

import os
import sys
from inspect import CO_GENERATOR

import numpy as np
import pytest

from refllm import LlamaPromptLookupDecoding
from refllm.api import GenerationOptions
from refllm.errors import BackendError
from refllm.quant import dequantize
from tests.engine.mock import assert_all_freed
from tests.outside import ROOT
from tests.tiny_models import tiny_model

PROMPT = list(range(10, 80))  # more than a page
OTHER = PROMPT[:30] + PROMPT[:29:-1]  # it shares part of a page, and needs all the others
STATEFUL = ("refllm.engine.", "refllm.api.", "contextlib")
EVERYWHERE = ("refllm.", "contextlib")


def interrupted(action, at, modules=EVERYWHERE):
    """Count the calls in these modules, and interrupt one as it starts: Python looks for signals there."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        is_generator = frame.f_code.co_flags & CO_GENERATOR  # one that is being discarded would swallow it
        if event == "call" and not is_generator and frame.f_globals.get("__name__", "").startswith(modules):
            calls += 1
            if calls == at:
                raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        action()
    except KeyboardInterrupt:
        pass
    else:
        assert not 0 < at <= calls, "the interrupt was swallowed"
    finally:
        sys.setprofile(None)
    return calls


def complete(llm, prompt=PROMPT, n=2, **options):
    choices = llm(prompt, max_tokens=n, temperature=0, logprobs=1, **options)["choices"]
    return [(choice["text"], choice["logprobs"]["token_logprobs"]) for choice in choices]


def operation(llm, name):
    """The action, and what has to come before it each time."""
    engine = llm._model.engine
    state, weight = llm.save_state(), dequantize(llm.tensor("blk.0.ffn_down.weight"))

    def hooked():
        with llm.hook("blk.0.out", lambda tensor: 2 * tensor.values):
            llm.eval([1])

    streams = []  # kept, since a generator that is being discarded swallows an interrupt

    def preempt():
        streams.append(llm(OTHER, max_tokens=9, temperature=0, stream=True))
        next(streams[-1])
        complete(llm, PROMPT[:3], 1)

    return {
        "complete": lambda: complete(llm, OTHER),
        "resize": lambda: complete(llm, [[1], [2]], 1),
        "reset": llm.reset,
        "load_state": lambda: llm.load_state(state),
        "save_state": llm.save_state,
        "replace_tensor": lambda: llm.replace_tensor("blk.0.ffn_down.weight", weight),
        "hook": hooked,
        "preempt": preempt,
    }[name], lambda: engine.runner.n_sequences > 1 and engine.resize(1)


def check_interrupts(llm, name, modules, n_places=None):
    other, expected = complete(llm, OTHER), complete(llm)
    action, prepare = operation(llm, name)
    engine = llm._model.engine
    n_calls = interrupted(action, 0, modules)
    for at in np.unique(np.linspace(1, n_calls, n_places or n_calls, dtype=int)):
        prepare()
        complete(llm)
        interrupted(action, at, modules)
        assert (complete(llm), complete(llm, OTHER)) == (expected, other), f"after an interrupt at call {at}"
        engine.cancel_all()  # a job whose caller never got hold of it
        engine.run_until(lambda: not engine.jobs)
        assert_all_freed(engine.scheduler.cache)
        assert not engine.scheduler.unfinished


OPERATIONS = ["complete", "resize", "reset", "load_state", "save_state", "replace_tensor", "hook", "preempt"]


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_interrupt_changes_no_later_answer_and_leaks_no_page(load, tmp_path, name):
    llm = load(tiny_model(tmp_path / "tiny.gguf", n_layers=1), n_ctx=128)
    check_interrupts(llm, name, EVERYWHERE, n_places=15)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_same_at_every_call_in_the_engine_and_the_api(load, tmp_path, name):
    llm = load(tiny_model(tmp_path / "tiny.gguf", n_layers=1), n_ctx=128)
    check_interrupts(llm, name, STATEFUL)


@pytest.mark.slow
@pytest.mark.parametrize("like", ["gemma3", "qwen35"])
@pytest.mark.parametrize("name", ["complete", "resize", "load_state", "preempt"])
def test_the_same_with_sliding_windows_recurrent_state_and_drafts(load, tmp_path, like, name):
    model = tiny_model(tmp_path / "tiny.gguf", like=like)
    llm = load(model, n_ctx=128, draft_model=LlamaPromptLookupDecoding(1, 3))
    check_interrupts(llm, name, STATEFUL, n_places=30)


def test_an_interrupt_in_the_forward_pass_keeps_what_was_cached(llm):
    complete(llm)
    interrupted(lambda: complete(llm, [*PROMPT, 1, 2, 3, 4]), 1, ("refllm.backends.cpu.pool",))
    assert llm._model.generate([*PROMPT, 5], GenerationOptions(max_tokens=1)).wait().timings.n_cached == len(
        PROMPT
    )


def test_a_stream_that_is_left_unread_holds_up_no_later_call_and_can_be_read_on(llm):
    def texts(stream):
        return [chunk["choices"][0]["text"] for chunk in stream]

    options = {"max_tokens": 300, "seed": 1, "stream": True, "logit_bias": {llm.token_eos(): -100}}
    whole, expected = texts(llm(PROMPT, **options)), complete(llm, OTHER)
    stream = llm(PROMPT, **options)
    start = texts([next(stream), next(stream)])
    scheduler = llm._model.engine.scheduler
    n_steps = scheduler.n_steps
    assert complete(llm, OTHER) == expected
    assert scheduler.n_steps - n_steps == 2 and len(whole) > 50
    assert start + texts(stream) == whole


def test_replacing_a_weight_cancels_a_preempted_stream_too(llm):
    stream = llm(PROMPT, max_tokens=300, stream=True, logit_bias={llm.token_eos(): -100})
    next(stream)
    complete(llm, OTHER)
    llm.replace_tensor("output_norm.weight", -dequantize(llm.tensor("output_norm.weight")))
    assert list(stream)[-1]["choices"][0]["finish_reason"] == "cancelled"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to truncate a mapped file")
def test_a_truncated_file_is_reported_by_health_checks_and_when_saving_a_state(load, tmp_path):
    llm = load(tiny_model(tmp_path / "tiny.gguf"))
    llm.eval(PROMPT)
    assert llm._model.engine.runner.problem is None
    os.truncate(tmp_path / "tiny.gguf", 100)
    assert "changed after it was loaded" in llm._model.engine.runner.problem
    with pytest.raises(BackendError, match="changed after it was loaded"):
        llm.save_state()


@pytest.mark.slow
def test_the_stop_button_of_a_real_kernel(path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    def run(code, on_text=lambda: None):
        def on_output(message):
            if message["msg_type"] == "stream":
                on_text()

        reply = client.execute_interactive(code, output_hook=on_output, timeout=600, stop_on_error=False)
        return reply["content"].get("ename")

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    kernel, client = start_new_kernel()
    try:
        assert not run(f"import refllm; llm = refllm.Llama({str(path)!r}, n_threads=2, verbose=False)")
        assert not run(
            "write = lambda: llm('Once', max_tokens=200, temperature=0)['choices']; first = write()"
        )
        for _ in range(3):
            endless = "print('started', flush=True)\nfor _ in range(100_000): write()"
            assert run(endless, kernel.interrupt_kernel) == "KeyboardInterrupt"
            assert not run("assert write() == first")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
