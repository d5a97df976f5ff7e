"""Ctrl+C, or a notebook's stop button, leaves a model as good as new."""

import sys
from inspect import CO_GENERATOR

import numpy as np
import pytest

from tests.outside import ROOT
from tests.tiny_models import tiny_model

PROMPT = list(range(10, 80))  # more than a page


def interrupted(action, at):
    """Count the calls of our functions, and interrupt one as it starts: Python looks for signals there."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        is_generator = frame.f_code.co_flags & CO_GENERATOR  # one that is being discarded would swallow it
        if event == "call" and not is_generator and frame.f_globals.get("__name__", "").startswith("refllm."):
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


def complete(llm, prompt=PROMPT):
    choice = llm(prompt, max_tokens=3, temperature=0, logprobs=1)["choices"][0]
    return choice["text"], choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("like", "n_places"),
    [("llama", 60), *(pytest.param(like, 300, marks=pytest.mark.slow) for like in ("llama", "qwen35"))],
)
def test_an_interrupt_anywhere_in_a_completion_changes_no_later_one(load, tmp_path, like, n_places):
    llm = load(tiny_model(tmp_path / "tiny.gguf", like=like), n_ctx=128)
    other = PROMPT[:30] + PROMPT[:29:-1]  # it shares part of a page, and needs all the others
    expected = complete(llm), complete(llm, other)
    n_calls = interrupted(lambda: complete(llm), at=0)
    for at in np.unique(np.linspace(1, n_calls, n_places, dtype=int)):
        interrupted(lambda: complete(llm), at)
        assert (complete(llm), complete(llm, other)) == expected, f"after an interrupt at call {at}"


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
