"""Whole replies from a model that follows a script as far as the grammar lets it."""

import itertools
import json

import numpy as np
import pytest

from refllm.api import ChatOptions, GenerationOptions, Grammar, LoadOptions, Sampling, TextModel
from tests.text.replies import (
    ARGUMENTS,
    ASK,
    CALLS,
    REPLIES,
    SCHEMA,
    THINKING_SWITCH,
    TOKENIZER,
    TOOLS,
    VOCABULARY,
    small_template,
)
from tests.text.vocabularies import template_of
from tests.tiny_models import tiny_model
from tests.tiny_vocab import spm_metadata

FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
ANSWER = '{"city": "Then"}'
FINAL = "<|channel|>final<|message|>"
THOUGHTS = {
    "opened": ("xml", THINKING_SWITCH, "Then\n</think>\n\n", ""),
    "free": ("hermes", "{# <think> #}", "<think>\nThen\n</think>\n\n", ""),
    "control": ("mistral", "", "[THINK]Then[/THINK]", ""),
    "channels": ("harmony", "", "<|channel|>analysis<|message|>Then<|end|><|start|>assistant", FINAL),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tiny_model(
        tmp_path_factory.mktemp("replies") / "m.gguf", metadata=VOCABULARY, n_vocab=TOKENIZER.n_vocab
    )
    with TextModel(path, LoadOptions(n_ctx=2048, threads=1)) as model:
        yield model


def reply(model, template, *scripts, prefill=None, stop=(), grammar=None, **options):
    """The model writes the first script that fits what it has written, and that the grammar allows."""
    model.template = template
    messages = [*ASK, {"role": "assistant", **prefill}] if prefill else ASK
    prompt = model.chat_prompt(messages, ChatOptions(continue_final_message=bool(prefill), **options))

    def follow(tokens, logits):
        written = TOKENIZER.decode(tokens[len(prompt.tokens) :], special=True)
        logits = np.zeros_like(logits)
        for rank, script in enumerate(reversed(scripts), 1):
            if script.encode().startswith(written):
                rest = TOKENIZER.encode(script.encode()[len(written) :], parse_special=True)
                logits[rest[0] if rest else TOKENIZER.eos] = rank
        return logits

    settings = GenerationOptions(
        sampling=Sampling(temperature=0),
        max_tokens=400,
        logits_processors=[follow],
        stop=stop,
        grammar=grammar,
    )
    generation = model.generate(prompt, settings)
    pieces = list(generation)
    assert "".join(piece.text for piece in pieces) == generation.text
    generation.deltas = [delta for piece in pieces for delta in piece.deltas]
    return generation


def outcome(generation):
    message = generation.message
    calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content"), message["content"], calls, generation.finish_reason


@pytest.mark.parametrize("style", CALLS)
def test_under_auto_the_grammar_takes_hold_once_a_call_begins(model, style):
    template, good = small_template(style), REPLIES[style]
    generation = reply(model, template, good.replace("2", "two"), good + " Done", good, tools=TOOLS)
    assert outcome(generation) == (None, None, [ARGUMENTS], "tool_calls")
    assert len(generation.deltas) > 10
    text = (FINAL if style == "harmony" else "") + 'No call {"a": 1} <b>'
    assert outcome(reply(model, template, text, tools=TOOLS)) == (None, 'No call {"a": 1} <b>', [], "stop")


def test_a_tag_commits_the_model_to_a_known_tool_unless_it_is_quoted(model):
    template, good = small_template("hermes"), "Well.\n" + REPLIES["hermes"]
    generation = reply(model, template, good.replace("weather", "other"), good, tools=TOOLS)
    assert outcome(generation) == (None, "Well.", [ARGUMENTS], "tool_calls")
    assert (
        reply(model, template, "Use `<tool_call>` tags.", tools=TOOLS).message["content"]
        == "Use `<tool_call>` tags."
    )


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_needs_no_end_of_thinking_before_it(model, choice):
    good = "I need it.\n" + REPLIES["xml"]
    template = small_template("xml", THINKING_SWITCH)
    generation = reply(
        model, template, good.replace("2", "two"), good, tools=TOOLS, tool_choice=choice, reasoning=True
    )
    assert outcome(generation) == ("I need it.", None, [ARGUMENTS], "tool_calls")


def test_a_call_that_runs_out_of_tokens_says_so(model):
    generation = reply(
        model, small_template("hermes"), REPLIES["hermes"].replace("aulo", "u" * 500), tools=TOOLS
    )
    assert (
        generation.finish_reason == "length"
        and generation.message["tool_calls"][0]["function"]["arguments"][-1] == "u"
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", THOUGHTS)
def test_thinking_tools_formats_stops_and_prefill_work_in_every_combination(model, kind):
    style, ending, thought, header = THOUGHTS[kind]
    template = small_template(style, ending)
    for choice, formatted, stopped, prefilled in itertools.product(
        [None, "auto", "required"], *[[False, True]] * 3
    ):
        options = {"tools": TOOLS, "tool_choice": choice} if choice else {}
        options |= {"response_format": FORMAT if formatted else None, "stop": ["Then"] if stopped else ()}
        start = "" if prefilled else thought
        answer = ANSWER.removeprefix('{"ci') if prefilled else header + ANSWER
        call = ("<|end|><|start|>assistant" if prefilled and header else "") + REPLIES[style]
        wrong = ["Hello", start + "Hello"] if formatted or choice == "required" else []
        scripts = [*wrong[kind == "opened" and not prefilled :], start + answer, start + call]
        prefill = {"content": '{"ci'} if prefilled else None
        found = outcome(reply(model, template, *scripts, prefill=prefill, reasoning=True, **options))
        content = answer.removeprefix(header)
        expected = (None, [ARGUMENTS], "tool_calls") if choice == "required" else (content, [], "stop")
        if stopped and choice != "required":
            expected = (content.partition("Then")[0], [], "stop")
        assert found == (None if prefilled else "Then", *expected), (options, prefilled)


def test_a_json_schema_given_as_the_grammar_leaves_the_thinking_free(model):
    style, _, thought, header = THOUGHTS["channels"]
    generation = reply(
        model, small_template(style), thought + header + ANSWER, grammar=Grammar.from_json_schema(SCHEMA)
    )
    assert outcome(generation) == ("Then", ANSWER, [], "stop")


def test_the_raw_text_ends_where_the_content_is_stopped(model):
    template = small_template("hermes", THINKING_SWITCH)
    generation = reply(
        model, template, "The end</think>\nThe start. The end.", stop="The end", reasoning=True
    )
    assert (generation.text, generation.stopped_by) == ("The end</think>\nThe start. ", "The end")


@pytest.mark.parametrize("kind", THOUGHTS)
def test_a_budget_closes_any_kind_of_thinking(model, kind):
    style, ending, thought, header = THOUGHTS[kind]
    scripts = (
        thought.replace("Then", "xxxxxxxx"),
        thought.replace("Then", "xx").replace("x\n", "x") + header + "Yes",
    )
    generation = reply(
        model,
        small_template(style, ending),
        *scripts,
        reasoning=True,
        reasoning_budget=3 if kind == "free" else 2,
    )
    assert outcome(generation) == ("xx", "Yes", [], "stop")


@pytest.mark.parametrize(
    ("kind", "prefill", "ending", "rest", "expected"),
    [
        ("channels", {"content": "It is"}, f"(assistant){FINAL}It is", " so", (None, " so")),
        ("free", {"content": "It is"}, "(assistant)<think>\n\n</think>\n\nIt is", " so", (None, " so")),
        (
            "free",
            {"content": "It", "reasoning_content": "Hm"},
            "<think>\nHm\n</think>\n\nIt",
            " is",
            (None, " is"),
        ),
        ("free", {"reasoning_content": "Let"}, "(assistant)<think>\nLet", " me</think>So", (" me", "So")),
        ("opened", {"content": "<think>\nLet"}, "(assistant)<think>\nLet", " me</think>So", (" me", "So")),
    ],
)
def test_a_prefill_continues_the_part_of_the_reply_that_it_ends_in(
    model, kind, prefill, ending, rest, expected
):
    generation = reply(model, small_template(*THOUGHTS[kind][:2]), rest, prefill=prefill, reasoning=True)
    assert TOKENIZER.decode(generation.prompt, special=True).decode().endswith(ending)
    assert outcome(generation)[:2] == expected


@pytest.mark.parametrize("name", ["chatml", "vicuna", "mistral-v3"])
def test_a_prefill_is_tokenized_as_the_same_words_are_in_a_finished_turn(name):
    template, messages = (
        template_of(name, spm_metadata()),
        [*ASK, {"role": "assistant", "content": "the answer"}],
    )
    prefilled = template.apply(messages, continue_final_message=True).tokens
    assert prefilled == template.encode(messages, False)[: len(prefilled)]
