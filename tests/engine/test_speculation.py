from dataclasses import replace

import numpy as np
import pytest

from refllm.api import LoadOptions, TextModel
from refllm.api.drafting import Drafting, drafting_from, load_drafters
from refllm.api.generation import Generation, GenerationOptions
from refllm.engine.drafters import ModelDrafter, NgramDrafter, as_text
from refllm.engine.engine import Engine
from refllm.engine.grammar import Grammar
from refllm.engine.runner import Runner
from refllm.engine.sampling import Sampling
from refllm.engine.speculation import Speculation, best_length
from refllm.engine.vocabulary import TokenBytes
from refllm.errors import InvalidInputError, UnsupportedError
from refllm.files import open_model
from refllm.llama_speculative import LlamaPromptLookupDecoding
from refllm.text import Tokenizer
from tests.engine.drafter_files import tiny_drafter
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
from tests.outside import ROOT
from tests.real_models import smollm2

PROMPTS = [text(70, n_vocab=250), [5, 6, 7] * 9, text(9, 1)]
SETTINGS = [
    GenerationOptions(sampling=Sampling(temperature=0), logprobs=1),
    GenerationOptions(sampling=Sampling(temperature=0.4, seed=1, repeat_penalty=1.2, xtc_probability=0.3)),
    GenerationOptions(sampling=Sampling(temperature=0.3, mirostat=2, seed=2), stop=["e"]),
    GenerationOptions(
        sampling=Sampling(seed=3), grammar=Grammar.from_text('root ::= ("ab" [0-1] "cd")+ "."{99}')
    ),
]


def generate_all(file, runner, drafters):
    tokenizer, engine = Tokenizer(file), Engine(runner, drafters)
    vocabulary = TokenBytes(
        tokenizer.n_vocab, tokenizer.piece, lambda data: tokenizer.encode(data, False), ends=[tokenizer.eos]
    )
    started = [
        Generation(tokenizer, vocabulary, prompt, replace(options, max_tokens=24)).start(engine)
        for options in SETTINGS
        for prompt in PROMPTS
    ]
    results = [(g.wait().text, g.tokens, g.logprobs, g.finish_reason) for g in started]
    assert_all_freed(engine.scheduler.cache)
    return results, [generation.timings for generation in started]


@pytest.mark.parametrize("like", ["llama", "qwen35"])
def test_every_drafter_is_lossless(tiny, loaded, tmp_path, like):
    """In batches, at any temperature, with penalties, stop strings and grammars."""
    file = open_model(tiny(like))
    expected, _ = generate_all(file, Runner(loaded(like), 128), [])
    assert {reason for *_, reason in expected} == {"stop", "length"}
    for options, accepts in (
        (drafting_from(LlamaPromptLookupDecoding()), True),
        (Drafting(model=tiny(like, "Q4_0" if like == "llama" else "Q8_0"), min_tokens=3), like != "llama"),
        (Drafting(model=tiny_drafter(tmp_path / "draft.gguf", "Q8_0"), min_tokens=4, ngram=True), False),
    ):
        runner = Runner(loaded(like), 128, n_batch=40, n_sequences=3)
        results, timings = generate_all(file, runner, load_drafters(options, file, runner))
        assert results == expected
        assert sum(t.n_drafted for t in timings) > sum(t.n_accepted for t in timings) >= accepts


@pytest.mark.parametrize("state_bytes", [0, 1 << 30])
def test_a_model_that_drafts_for_itself_is_always_right(state_bytes):
    drafter = ModelDrafter(mock_runner(n_batch=7, state_bytes=state_bytes), max_tokens=4)
    drafter.min_tokens = 4
    scheduler = mock_scheduler(n_batch=64, state_bytes=state_bytes, drafters=[drafter])
    jobs = [submit(scheduler, text(20, seed), 31) for seed in range(3)]
    drain(scheduler)
    assert [(job.timings.n_drafted, job.timings.n_accepted) for job in jobs] == [(24, 24)] * 3
    assert scheduler.n_steps == 7
    assert_all_freed(drafter.cache)


@pytest.mark.parametrize("state_bytes", [0, 1 << 30])
def test_a_wrong_draft_is_taken_back_without_computing_anything_again(state_bytes):
    class Second:
        def sample(self, logits, tokens):
            return int(np.argsort(logits)[-1 - (len(tokens) % 3 == 0)])

    drafter = ModelDrafter(mock_runner(state_bytes=state_bytes), max_tokens=4)
    drafter.min_tokens = 4
    scheduler = mock_scheduler(state_bytes=state_bytes, drafters=[drafter])
    timings = complete(scheduler, text(21), 31, Second()).timings
    assert (timings.n_accepted, scheduler.n_steps) == (20, 11)
    assert [batch.size for batch in drafter.runner.stages[-1].batches] == [22] + [1] * 37


def test_a_draft_model_stops_where_it_is_unsure():
    scheduler = mock_scheduler(drafters=[ModelDrafter(mock_runner(), min_probability=0.5)])
    assert complete(scheduler, text(9)).timings.n_drafted == 0


def test_a_request_can_limit_its_drafts():
    scheduler = mock_scheduler(drafters=[Oracle()])
    assert [complete(scheduler, [1], 7, max_draft=n).timings.n_drafted for n in (0, 1, None)] == [0, 3, 5]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 2, 3], [4, 5, 6]),
        ([9, 8, 1, 2, 3, 0, 1, 2, 4, 9, 8, 1, 2], [3, 0, 1]),  # the longer match, not the later
        ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1, 2]),
        ([7, 70_000, 7, 70_000], [7, 70_000, 7]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_ngram_lookup(tokens, draft):
    assert NgramDrafter(shortest=2).look_up(as_text(tokens), tokens, 3) == draft


def test_ngram_lookup_follows_a_shifted_context():
    class Cycle:
        n = 0

        def sample(self, logits, tokens):
            self.n += 1
            return self.n % 7

    drafter = NgramDrafter(max_tokens=4)
    drafter.min_tokens = 4
    timings = complete(mock_scheduler(40, drafters=[drafter]), [40, 41], 200, Cycle(), keep=2).timings
    assert timings.n_accepted == timings.n_drafted > 140


def test_the_best_length_weighs_acceptance_against_cost():
    def length(chance, token_cost, draft_cost=0):
        return best_length(chance, 48, 1, token_cost, draft_cost)

    assert [length(chance, 0.1) for chance in (0.05, 0.5, 0.8, 0.999)] == [0, 2, 6, 48]
    assert [length(0.8, cost) for cost in (0.01, 0.5, 0.9)] == [14, 2, 0]
    assert [length(0.8, 0.1, cost) for cost in (1.0, 4.0)] == [8, 0]


def test_costs_are_learned_despite_stalls():
    speculation = Speculation(mock_runner(), [])
    for step in range(300):
        n_tokens = (1, 1, 5, 9)[step % 4]
        speculation.time_step(n_tokens, 30 if step % 50 == 0 else 0.004 * (1 + 0.3 * (n_tokens - 1)))
    assert (speculation.unit_s, speculation.token_cost) == pytest.approx((0.004, 0.3), rel=0.1)


def test_drafts_shrink_to_nothing_while_they_fail_and_grow_back(monkeypatch):
    monkeypatch.setattr(Speculation, "time_step", lambda *_: None)  # a test must not depend on the clock
    drafter = Oracle(wrong=1, length=12)
    drafter.min_tokens, drafter.cost_per_token = 0, False
    scheduler = mock_scheduler(drafters=[drafter])
    job, batches = submit(scheduler, [1], 250), scheduler.runner.stages[-1].batches
    for _ in range(60):
        scheduler.step()
    assert sum(batch.size - 1 for batch in batches[30:]) <= 3
    drafter.wrong = 0
    drain(scheduler)
    assert batches[-3].size == 13 and job.listener.tokens == continuation([1], 250)


def test_drafting_resumes_after_a_busy_machine_made_it_look_too_costly(monkeypatch):
    monkeypatch.setattr(Speculation, "time_step", lambda *_: None)
    drafter = Oracle()
    drafter.min_tokens = 0
    scheduler = mock_scheduler(drafters=[drafter])
    scheduler.speculation.token_cost = 1.0  # at which even a certain guess gains nothing
    accepted = [complete(scheduler, [1], 200).timings.n_accepted for _ in range(3)]
    assert accepted[0] == 0 < accepted[-1]


def test_a_function_may_draft_nonsense_but_not_nonsense_types():
    def run(draft):
        drafters = load_drafters(drafting_from(lambda tokens: draft), None, None)
        return complete(mock_scheduler(drafters=drafters), [1]).listener.tokens

    assert run([]) == run([3, -1]) == run(np.array([10**9])) == continuation([1], 8)
    with pytest.raises(InvalidInputError, match="token ids"):
        run([0.5])
    assert LlamaPromptLookupDecoding(2, 2)(np.intc([1, 2, 3, 4, 2])).tolist() == [3, 4]


def test_a_draft_model_must_share_the_vocabulary(tiny, loaded):
    file, runner = open_model(tiny()), Runner(loaded("llama", "reference"), 64)
    with pytest.raises(UnsupportedError, match="encoder"):
        load_drafters(Drafting(model=tiny("bert")), file, runner)
    file.metadata["tokenizer.ggml.tokens"] = file.metadata["tokenizer.ggml.tokens"][::-1]
    with pytest.raises(InvalidInputError, match="vocabularies differ"):
        load_drafters(Drafting(model=tiny()), file, runner)


@pytest.mark.real
def test_smollm2_copies_code_in_few_steps():
    source = (ROOT / "benchmarks" / "inventory.py.txt").read_text(encoding="utf-8")
    with TextModel(smollm2(), LoadOptions(drafting=Drafting(ngram=True))) as model:
        model.engine.drafters[0].min_tokens = 8  # or else the counts would depend on the clock
        prompt, options = source + "\n" + source[:400], GenerationOptions(sampling=Sampling(temperature=0))
        plain, drafted = (
            model.generate(prompt, replace(options, max_tokens=100, max_draft=n)).wait() for n in (0, None)
        )
    assert drafted.tokens == plain.tokens
    assert drafted.timings.n_accepted > drafted.timings.n_generated / 2
