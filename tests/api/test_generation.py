"""What goes wrong in generation, in one engine or another."""

from dataclasses import replace

import numpy as np
import pytest

from refllm import LogitsProcessorList, StoppingCriteriaList
from refllm.errors import InvalidInputError, NumericalError
from refllm.quant import dequantize, quantize
from tests.api.helpers import GREEDY, NO_END, says, text_of
from tests.tiny_models import tiny_model
from tests.tiny_vocab import bpe_metadata, spm_metadata


def test_characters_that_span_tokens_are_streamed_whole(llm):
    chunks = list(llm("a", grammar=says("🦙歪"), stream=True))
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["🦙", "歪", ""]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "stop"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_inside_a_character_drops_it(llm, stream):
    assert text_of(llm("a", grammar=says("🦙歪"), max_tokens=5, stream=stream)) == "🦙"


@pytest.mark.parametrize("stream", [False, True])
def test_no_part_of_a_stop_string_is_sent(llm, stream):
    options = {"grammar": says(" I J K L X K L M N"), "max_tokens": 50, "stream": stream, "temperature": 0}
    assert text_of(llm("A B C D E F G H", stop=["K L M"], **options)) == " I J K L X "
    assert text_of(llm("A B C D E F G H", stop="N O", **options)) == " I J K L X K L M N"


def test_a_long_prompt_is_refused_and_a_long_reply_fills_the_context(load):
    llm = load(n_ctx=64)
    with pytest.raises(ValueError, match=r"200.*64"):
        llm([70] * 200)
    reply = llm([70] * 20, max_tokens=500, **GREEDY)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (44, "length")


@pytest.mark.parametrize(("limit", "expected"), [(1, 1), (2, 2), (0, 30), (np.int64(-1), 30), (None, 30)])
def test_a_limit_below_one_is_no_limit(load, limit, expected):
    assert load(n_ctx=32)([70, 71], max_tokens=limit, **GREEDY)["usage"]["completion_tokens"] == expected


def test_a_prompt_that_is_a_prefix_of_the_last_gets_a_fresh_answer(load, llm):
    fresh = text_of(load()("Tell a joke.", **GREEDY))
    assert text_of(llm("Tell a joke. Z Z Z Z", **GREEDY)) != fresh
    assert [text_of(llm("Tell a joke.", **GREEDY)) for _ in range(2)] == [fresh, fresh]


def test_logits_are_the_same_cold_cached_in_any_batch_and_beside_another_request(load, llm):
    prompt, other = list(range(40, 140)), list(range(200, 250))

    def logits_seen(model, prompts):
        rows = []
        model(
            prompts,
            logits_processor=lambda ids, row: rows.extend([row.copy()] * int(ids[0] == 40)) or row,
            **GREEDY,
        )
        return np.array(rows)

    cold = logits_seen(llm, prompt)
    assert cold.shape == (16, 384)
    for model, prompts in ((llm, prompt), (load(n_batch=1), prompt), (load(), [other, prompt])):
        assert np.array_equal(logits_seen(model, prompts), cold)


@pytest.mark.parametrize("like", ["gemma3", "qwen35"])
def test_windows_and_states_leave_nothing_behind_for_a_chat_with_the_same_start(load, tmp_path, like):
    path = tiny_model(tmp_path / "m.gguf", like=like)
    start = [{"role": "system", "content": "Answer the question about the weather."}]
    long, short = ([*start, {"role": "user", "content": text}] for text in ("mountains? " * 40, "Hello"))

    def answer(model, messages):
        return model.create_chat_completion(messages, max_tokens=12, **GREEDY)["choices"]

    llm = load(path, backend="reference")
    answer(llm, long)
    assert answer(llm, short) == answer(load(path, backend="reference"), short)


def test_zero_is_a_seed_and_no_seed_is_random(load):
    def texts(model, **arguments):
        return [
            text_of(model("a", max_tokens=32, temperature=5, logit_bias=NO_END, **arguments)) for _ in "12"
        ]

    assert len({*texts(load(), seed=0), *texts(load(), seed=0)}) == 1
    assert len({*texts(load()), *texts(load())}) == 4
    first, second = texts(load(seed=0))  # a model's seed starts a series
    assert first != second and texts(load(seed=0)) == [first, second]


def test_a_nan_weight_is_an_error_and_the_model_can_be_mended(llm):
    expected, name = text_of(llm("a", **GREEDY)), "blk.1.ffn_up.weight"
    good = dequantize(llm.tensor(name))
    bad = good.copy()
    bad[3, 5] = np.nan
    llm.replace_tensor(name, replace(quantize(good, "F32"), data=bad.view(np.uint8).ravel()))
    with pytest.raises(NumericalError, match="non-finite"):
        llm("a")
    llm.replace_tensor(name, good)
    assert text_of(llm("a", **GREEDY)) == expected


@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
def test_activations_beyond_half_precision_stay_finite(load, tmp_path, type_name):
    llm = load(tiny_model(tmp_path / "m.gguf", type_name))
    llm.replace_tensor("blk.0.ffn_norm.weight", np.full(256, 1e5, np.float32))
    llm.eval([70, 71, 72])
    assert np.isfinite(llm.scores[2]).all() and llm.scores[2].std() > 0.1


def test_echo_scores_the_prompt_too(load):
    llm = load(logits_all=True)
    choice = llm("Hello é world", echo=True, logprobs=2, max_tokens=1, grammar=says("x"))["choices"][0]
    tokens, table = [*llm.tokenize("Hello é world"), 3 + ord("x")], choice["logprobs"]
    expected = llm.logits_to_logprobs(llm.scores[: len(tokens) - 1])[np.arange(len(tokens) - 1), tokens[1:]]
    assert choice["text"] == "Hello é worldx"
    assert table["token_logprobs"][0] is None and table["token_logprobs"][1:] == pytest.approx(expected)
    for token, offset in zip(table["tokens"], table["text_offset"], strict=True):
        assert choice["text"].startswith(token, offset)


def test_echo_leaves_out_an_added_bos(load, tmp_path):
    llm = load(tiny_model(tmp_path / "m.gguf", metadata=spm_metadata()))
    reply = llm("the capital", echo=True, logprobs=0, max_tokens=1, **GREEDY)
    table = reply["choices"][0]["logprobs"]
    assert len(table["tokens"]) == reply["usage"]["total_tokens"] - 1
    assert table["token_logprobs"][0] is None and None not in table["token_logprobs"][1:]


def test_processors_and_criteria_see_the_tokens_so_far(llm):
    def count_up(ids, scores):
        scores[ids[-1] + 1] = 1e6
        return scores

    criteria = StoppingCriteriaList([lambda ids, logits: len(ids) == 5 and logits.shape == (384,)])
    reply = llm("a", logits_processor=LogitsProcessorList([count_up]), stopping_criteria=criteria)
    assert (text_of(reply), reply["choices"][0]["finish_reason"]) == ("bcde", "stop")


def test_an_error_in_a_callback_reaches_the_caller_and_harms_nothing(llm):
    expected = text_of(llm("a", **GREEDY))
    with pytest.raises(ZeroDivisionError):
        llm("a", logits_processor=lambda ids, scores: 1 / 0)
    with pytest.raises(InvalidInputError, match="384 numbers"):
        llm("a", logits_processor=lambda ids, scores: scores[:5])
    assert text_of(llm("a", **GREEDY)) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_suffix_follows_the_text_of_a_model_that_cannot_fill_in(llm, stream):
    assert text_of(llm("a", suffix="!", grammar=says("bc"), stream=stream)) == "bc!"


def test_a_suffix_is_filled_in_before(load, tmp_path):
    markers = {f"tokenizer.ggml.fim_{role}_token_id": 10 + i for i, role in enumerate(["pre", "suf", "mid"])}
    path = tiny_model(tmp_path / "m.gguf", metadata=bpe_metadata() | markers)
    for spm_infill, expected in ((False, [10, 100, 11, 101, 12]), (True, [11, 101, 10, 100, 12])):
        llm = load(path, spm_infill=spm_infill)
        assert text_of(llm("a", suffix="b", max_tokens=1, grammar=says("x"))) == "x"
        assert list(llm.eval_tokens) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_list_of_prompts_shares_its_forward_passes(load, llm, stream):
    prompts = ["Hello", "The capital of", [70, 71]]
    reply, texts = llm(prompts, stream=stream, **GREEDY), ["", "", ""]
    for choice in [chunk["choices"][0] for chunk in reply] if stream else reply["choices"]:
        texts[choice["index"]] += choice["text"]
    assert llm._model.engine.scheduler.n_steps <= 17
    assert texts == [text_of(load()(prompt, **GREEDY)) for prompt in prompts]


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompt": None},
        {"prompt": [384]},
        {"prompt": [1.5]},
        {"prompt": []},
        {"max_tokens": "3"},
        {"temperature": float("nan")},
        {"stop": [1]},
        {"stop": 1},
        {"logit_bias": {999: 1}},
        {"grammar": 'root ::= "a"'},
        {"logprobs": -1},
        {"seed": 0.5},
        {"logits_processor": 3},
        {"stopping_criteria": ["Q:"]},
    ],
    ids=str,
)
def test_bad_arguments_are_value_errors(llm, arguments):
    with pytest.raises(InvalidInputError):
        llm(**{"prompt": "a"} | arguments)
