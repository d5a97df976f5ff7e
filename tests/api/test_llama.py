"""`Llama` as an object: its life, its threads, its tokens and its state."""

import gc
import io
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace

import numpy as np
import psutil
import pytest

import refllm
from refllm import Llama
from refllm.errors import BackendError, Cancelled, InvalidInputError, UnsupportedError
from refllm.quant import dequantize
from tests.api.helpers import GREEDY, HELLO, text_of
from tests.outside import SMOLLM2, run_python
from tests.tiny_models import tiny_model

TOKENS = list(range(60, 100))


def test_the_usual_first_script_runs(load):
    reply = load(n_gpu_layers=100, n_ctx=2048)("Q: ... A: ", max_tokens=128, stop=["Q:", "\n"], echo=True)
    assert list(reply) == ["id", "object", "created", "model", "choices", "usage"]
    assert text_of(reply).startswith("Q: ... A: ") and "\n" not in text_of(reply)


def test_it_is_silent_unless_verbose(path):
    code = f"""import sys, refllm
assert not {{"numpy", "numba", "huggingface_hub"}} & set(sys.modules)
refllm.Llama({str(path)!r}, backend="reference", n_gpu_layers=-1)("a")"""
    result = run_python("-c", code)
    assert (result.returncode, result.stdout) == (0, "")
    assert "backend: reference" in result.stderr and result.stderr.count("running on the CPU") == 1
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output), Llama(path, verbose=False) as llm:
        llm.create_chat_completion(HELLO, max_tokens=2)
    assert output.getvalue() == ""


def test_unknown_arguments_warn_and_unimplemented_ones_are_refused(load):
    with pytest.warns(UserWarning, match="n_contxt"):
        load(n_contxt=5)
    load(use_mlock=True, flash_attn=True, yarn_ext_factor=-1.0, chat_handler=None)
    with pytest.raises(UnsupportedError, match="yarn_beta_fast"):
        load(yarn_beta_fast=8)


def test_every_public_name_exists():
    assert all(getattr(refllm, name) is not None for name in refllm.__all__)


def test_threads_each_get_their_own_answer(llm):
    prompts = [f"Question {i}" for i in range(6)]
    calls = [lambda p=p: text_of(llm(p, **GREEDY)) for p in prompts]
    calls += [lambda p=p: list(itertools.islice(llm.generate(llm.tokenize(p), temp=0), 8)) for p in prompts]
    calls += [lambda: llm(prompts, **GREEDY)["choices"]]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda call: call(), calls))
    assert together == [call() for call in calls]


def test_a_stream_that_is_left_does_not_hold_up_the_next_call(load):
    llm, seen = load(n_ctx=4096), []
    for _ in llm(
        "a", stream=True, max_tokens=None, logits_processor=lambda ids, row: seen.append(1) or row, **GREEDY
    ):
        break
    llm("b", max_tokens=2)
    assert len(seen) < 20


def test_another_thread_can_cancel_a_reply(llm):
    def cancel_at_five(ids, row):
        if len(ids) == 5:
            (thread := threading.Thread(target=llm.cancel)).start()
            thread.join()
        return row

    reply = llm("a", max_tokens=400, logits_processor=cancel_at_five, **GREEDY)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("cancelled", 5)
    assert llm("a", **GREEDY)["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("call", ["create_completion", "eval"])
def test_another_thread_can_cancel_a_prompt(load, call):
    llm = load(n_ctx=4096, n_batch=1)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(getattr(llm, call), [70] * 4000)
        while not llm._model.engine.scheduler.n_steps:
            assert not running.done()
        llm.cancel()
    if call == "eval":
        assert isinstance(running.exception(), Cancelled) and llm.n_tokens == 0
    else:
        assert running.result()["choices"][0]["finish_reason"] == "cancelled"
    assert llm._model.engine.scheduler.n_steps < 4000
    assert text_of(llm([70] * 9, **GREEDY)) == text_of(load()([70] * 9, **GREEDY))


def test_closing_frees_memory_and_threads(path):
    def cycle():
        with Llama(path, verbose=False, n_threads=2) as llm:
            llm("Hello", max_tokens=2)
        gc.collect()
        return llm, psutil.Process().memory_info().rss, threading.active_count()

    closed, memory, threads = zip(*(cycle() for _ in range(10)), strict=True)
    assert memory[-1] - memory[3] < 2 * path.stat().st_size and threads[-1] <= threads[0]
    for use in (lambda llm: llm("a"), lambda llm: llm.eval([5]), lambda llm: llm.tokenize(b"a")):
        with pytest.raises(BackendError, match="closed"):
            use(closed[0])
    closed[0].close()


def test_eval_adds_to_the_sequence_and_tokens_can_be_taken_back(load, llm):
    whole, parts = load(logits_all=True), load(logits_all=True, n_batch=7)
    whole.eval(TOKENS)
    parts.eval([*TOKENS[:10], 5, 6])
    parts.n_tokens -= 2
    parts.eval(TOKENS[10:])
    assert whole.scores.shape == (512, 384) and whole.scores[:40].all()
    assert np.array_equal(whole.scores, parts.scores) and parts.input_ids[:40].tolist() == TOKENS
    llm.eval(TOKENS)
    llm.n_tokens = 30
    assert (
        np.array_equal(llm.scores[29], whole.scores[29]) and llm.sample(temp=0) == whole.scores[29].argmax()
    )
    with pytest.raises(ValueError, match="512"):
        llm.eval([5] * 500)
    assert llm.n_tokens == 30
    llm.reset()
    assert llm.n_tokens == 0


def test_scores_are_complete_after_a_cached_prompt(load):
    llm, fresh = load(logits_all=True), load(logits_all=True)
    llm(TOKENS[:30], **GREEDY)
    llm(TOKENS, **GREEDY)
    fresh.eval(llm.eval_tokens)
    assert llm.n_tokens == 55 and np.array_equal(llm.scores[:55], fresh.scores[:55])


def test_generate_yields_tokens_and_takes_more(load, llm):
    tokens = llm.generate(TOKENS, temp=0)
    first, second = next(tokens), tokens.send([7, 8])
    assert list(llm.eval_tokens) == [*TOKENS, first, 7, 8]
    assert second == next(load().generate([*TOKENS, first, 7, 8], temp=0))
    assert len(list(load(n_ctx=48).generate(TOKENS))) == 9


@pytest.mark.parametrize("logits_all", [False, True])
def test_a_state_carries_on_in_another_object(load, logits_all):
    first, second = load(), load(logits_all=logits_all)
    first.eval(TOKENS)
    second.load_state(pickle.loads(pickle.dumps(first.save_state())))
    assert second.sample(temp=0) == first.sample(temp=0)
    for llm in (first, second):
        llm.eval([9])
    assert second.n_tokens == 41 and np.array_equal(first.scores[40], second.scores[40])


def test_a_foreign_or_damaged_state_is_refused_and_changes_nothing(load, llm, tmp_path):
    other = load(tiny_model(tmp_path / "other.gguf", seed=1))
    other.eval(TOKENS)
    llm.eval(TOKENS[:5])
    with pytest.raises(InvalidInputError, match="another model"):
        llm.load_state(other.save_state())
    with pytest.raises(InvalidInputError, match="damaged"):
        llm.load_state(replace(state := llm.save_state(), llama_state=state.llama_state[:-9]))
    assert list(llm.eval_tokens) == TOKENS[:5]


def test_a_recurrent_state_carries_on_too(load, tmp_path):
    path = tiny_model(tmp_path / "m.gguf", like="qwen35")
    first, second = (load(path, backend="reference") for _ in "12")
    first.eval(TOKENS)
    second.load_state(first.save_state())
    for llm in (first, second):
        llm.eval([9])
    assert np.array_equal(first.scores[40], second.scores[40]) and first.scores[40].any()


def test_a_draft_model_changes_neither_the_text_nor_the_scores(load, path):
    def run(**arguments):
        llm = load(logits_all=True, **arguments)
        text = text_of(llm(TOKENS * 2, max_tokens=40, **GREEDY))
        steps.append(llm._model.engine.scheduler.n_steps)
        return text, list(llm.eval_tokens), llm.scores[:119].tobytes()

    steps = []
    plain = run()
    assert plain == run(draft_model=lambda ids: np.array(plain[1][len(ids) :], int))
    assert steps[1] < steps[0]
    assert plain == run(draft_model=refllm.LlamaPromptLookupDecoding()) == run(draft_model=path)


@pytest.mark.parametrize("logits_all", [False, True])
def test_no_logits_are_carried_into_or_out_of_a_hook(load, logits_all):
    llm = load(logits_all=logits_all)

    def results():
        token = next(llm.generate(TOKENS, temp=0))
        llm(TOKENS, max_tokens=1)
        return token, llm.scores[:40].tobytes()

    before = results()
    with llm.hook("blk.1.out", lambda x: -x.values):
        during = results()
    assert during[0] != before[0] and during[1] != before[1] and results() == before


@pytest.mark.parametrize(("cache", "n_cached"), [(None, 0), (refllm.LlamaRAMCache(), 59)])
def test_a_cache_keeps_more_than_one_context(load, cache, n_cached):
    llm = load(n_ctx=64)
    llm.set_cache(cache)
    for token in (70, 71):
        llm([token] * 60, max_tokens=1)
    assert llm._model.generate([70] * 60).wait().timings.n_cached == n_cached


def test_a_pickled_model_loads_again(llm):
    with pickle.loads(pickle.dumps(llm)) as copy:
        assert text_of(copy("a", **GREEDY)) == text_of(llm("a", **GREEDY))


@pytest.mark.parametrize(
    "arguments",
    [
        {"rope_freq_base": 50.0},
        {"rope_freq_scale": 0.25},
        {
            "rope_scaling_type": refllm.LLAMA_ROPE_SCALING_TYPE_YARN,
            "rope_freq_scale": 0.25,
            "yarn_orig_ctx": 64,
        },
        {"kv_overrides": {"llama.attention.layer_norm_rms_epsilon": 0.1}},
        {"type_k": refllm.GGML_TYPE_Q8_0},
        {"type_v": "q4_0"},
    ],
    ids=str,
)
def test_loading_arguments_reach_the_model(load, arguments):
    plain, changed = load(backend="reference"), load(backend="reference", **arguments)
    for llm in (plain, changed):
        llm.eval(TOKENS)
    assert np.abs(plain.scores[39] - changed.scores[39]).max() > 1e-3


def test_vocab_only_tokenizes_and_says_why_it_cannot_generate(load):
    llm = load(vocab_only=True)
    assert llm.detokenize(llm.tokenize(b"\xe6\xad the")) == b"\xe6\xad the"
    with pytest.raises(InvalidInputError, match="only the vocabulary"):
        llm("a")


def test_embeddings_are_pooled_hidden_states(load):
    states = np.array(load(embedding=True).embed("Hello world"))
    assert states.ndim == 2 and states.shape[1] == 256
    for pooling, expected in ((1, states.mean(0)), (2, states[0]), (3, states[-1])):
        llm = load(embedding=True, pooling_type=pooling)
        reply = llm.create_embedding(["a", "Hello world"])
        assert reply["data"][1]["embedding"] == pytest.approx(expected, abs=1e-5)
        assert reply["usage"]["total_tokens"] == 1 + len(states)
    assert np.linalg.norm(llm.embed("a", normalize=True)) == pytest.approx(1)
    assert llm.embed([]) == llm.create_embedding([])["data"] == []


def test_a_notebook_shows_a_table_and_names_stay_text(load, tmp_path):
    llm = load(tiny_model(tmp_path / "a&b.gguf"))
    html = llm._repr_html_()
    assert html.startswith("<table>") and "a&amp;b.gguf" in html and "2 layers" in html
    assert tmp_path.name not in html + repr(llm)  # notebooks get shared
    llm.close()
    assert llm._repr_html_() is None and "closed" in repr(llm)


def test_from_pretrained_takes_a_pattern_and_a_folder(hub, path, tmp_path):
    hub.repos["me/m"] = {"m-F32.gguf": path.read_bytes(), "m-Q4_0.gguf": b"other"}
    with pytest.raises(InvalidInputError, match=r"2 files .* m-Q4_0.gguf"):
        Llama.from_pretrained("me/m", "*.gguf")
    with Llama.from_pretrained(
        "me/m", "*F32.gguf", local_dir=tmp_path / "here", n_ctx=64, verbose=False
    ) as llm:
        assert (llm.model_path, llm.n_ctx()) == (str(tmp_path / "here" / "m-F32.gguf"), 64)
    hub.requests.clear()
    Llama.from_pretrained("me/m", "*F32.gguf", vocab_only=True, verbose=False)
    assert hub.requests == []


@pytest.mark.real
def test_from_pretrained_answers():
    with Llama.from_pretrained(SMOLLM2 + ":Q8_0", verbose=False, n_threads=1) as llm:
        assert text_of(llm("The capital of France is", temperature=0, max_tokens=1)) == " Paris"


def test_a_hook_is_told_which_prompt_each_row_belongs_to(llm):
    prompts, rows, last_rows = [[5, 6, 7, 8], [9], [10, 11]], {}, []

    def note(tensor):
        for sequence, position, row in zip(tensor.sequences, tensor.positions, tensor.values, strict=True):
            rows[sequence, position] = row

    with llm.hook("token_embd", note), llm.hook("logits", lambda t: last_rows.extend(t.sequences)):
        llm(prompts, max_tokens=1)
    table = dequantize(llm.tensor("token_embd.weight"))
    assert last_rows == [1, 2, 0]  # the shortest prompt goes first
    assert {key: row.tolist() for key, row in rows.items()} == {
        (i, j): table[token].tolist() for i, prompt in enumerate(prompts) for j, token in enumerate(prompt)
    }
