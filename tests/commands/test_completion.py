"""`refllm completion` and `refllm cli`, with pipes for their input and output."""

import codecs
import json
import re

import numpy as np
import pytest

from refllm.files import write_gguf
from refllm.quant import quantize
from tests.commands.helpers import LETTERS, LONG_LINE, count, prompts, says
from tests.outside import run_peer, run_refllm
from tests.real_models import smollm2
from tests.tiny_models import tiny_model
from tests.tiny_vocab import CHATML

STORY = "Once upon a time there was a little system that read one token after another"


@pytest.mark.parametrize("n", [0, 1, 2])
def test_the_prompt_and_exactly_n_tokens_are_on_stdout(run, n):
    result = run("completion", "-p", "Hello:", "-n", n, *LETTERS)
    assert re.fullmatch(f"Hello:[a-z]{{{n}}}\n", result.out) and count(result.err, "sampling") == n
    for fact in ("weights: F32", "cache: ", "backend: cpu, 1 thread", "seed = ", "load time", "total time"):
        assert fact in result.err


def test_a_seed_repeats_and_the_log_names_a_random_one(run):
    def text(*seed):
        return run("completion", "-p", "a", "-n", 32, "--temp", 5, "--ignore-eos", *seed)

    assert text("-s", 0).out == text("-s", 0).out
    first, second = text(), text()
    assert first.out != second.out and text("-s", re.search(r"seed = (\d+)", first.err)[1]).out == first.out


def test_two_new_processes_with_no_seed_differ(path):
    line = ("completion", "-m", path, "--backend", "reference", "-n", 32, *LETTERS, "--temp", 1)
    first, second = (run_refllm(*line).stdout for _ in "12")
    assert len(first) == 33 and first != second


@pytest.mark.parametrize(
    "save",
    [str.encode, lambda t: codecs.BOM_UTF8 + t.encode(), lambda t: t.replace("\n", "\r\n").encode("utf-16")],
)
def test_a_prompt_file_is_the_same_from_any_editor(run, tmp_path, save):
    (tmp_path / "a prompt").write_bytes(save("é one\ntwo\n"))
    expected = run("completion", "-p", r"é one\ntwo", "-n", 5, *LETTERS).out
    assert run("completion", "-f", tmp_path / "a prompt", "-n", 5, *LETTERS).out == expected


def test_utf16_with_no_mark_is_named(run, tmp_path):
    (tmp_path / "p").write_bytes("Hello".encode("utf-16-le"))
    assert "UTF-16" in run("completion", "-f", tmp_path / "p", status=1).err


def test_what_is_shown(run):
    assert run("completion", "-p", r"a\n", "--no-escape", *says("\x1b[2J")).out == "a\\n\x1b[2J\n"
    assert (
        run("completion", "-p", "a", "--no-display-prompt", "-sp", *says("b"), "-l", "2-inf").out
        == "b<|endoftext|>\n"
    )
    assert run("completion", "-p", "a", "-r", "User:", *says("b User: c"), "--temp", 0).out == "ab User:\n"
    assert "sampling time" not in run("completion", "-n", 1, "--no-perf").err


def test_a_control_token_can_be_the_reverse_prompt(run):
    result = run("completion", "-p", "a", "-n", 9, "-r", "<|im_start|>", "-l", "1+1000")
    assert count(result.err, "sampling") == 1


def test_a_schema_constrains_the_text(run):
    schema = '{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}'
    assert list(map(type, json.loads(run("completion", "-j", schema).out))) == [bool, bool]


def test_a_long_prompt_shows_progress_and_too_long_a_one_is_refused(run):
    assert "reading the prompt: 64 of 100 tokens" in run("completion", "-p", "Z" * 100, "-b", 32, "-n", 1).err
    for source in (["-p", "Z" * 200], ["-if"]):
        result = run("completion", *source, "-c", 64, "--keep", 1, stdin=b"Z" * 200, status=1)
        assert re.search("200 tokens.*64", result.err)


def test_a_full_context_ends_the_text_unless_it_shifts(run):
    stopped, shifted = (
        run("completion", "-p", "ZZ", "-c", 32, "-n", 99, *LETTERS, *x) for x in ([], ["--keep", 2])
    )
    assert len(stopped.out) == 33 and "the context of 32 tokens is full" in stopped.err
    assert len(shifted.out) == 102 and shifted.out[:32] == stopped.out[:32] and "full" not in shifted.err


def test_speculation_is_reported_and_changes_nothing(run, path):
    line = ("completion", "-p", STORY, "-n", 30, "-s", 3, "--ignore-eos")
    drafted = run(*line, "-md", path, "--spec-default", "--draft-min", 2)
    assert drafted.out == run(*line).out and "draft acceptance = " in drafted.err


def test_a_recurrent_model_refuses_to_shift(run, tmp_path):
    model = tiny_model(tmp_path / "m.gguf", like="qwen35")
    for command in ("completion", "cli"):
        assert "recurrent" in run(command, "--backend", "reference", "--keep", 1, model=model, status=1).err


def test_an_adapter_changes_the_text_as_far_as_its_scale_says(run, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"output.weight.lora_a": (32, 256), "output.weight.lora_b": (384, 32)}
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    write_gguf(
        tmp_path / "l", metadata, {n: quantize(random.normal(size=s) / 5, "F32") for n, s in shapes.items()}
    )
    variants = ([], ["--lora-scaled", f"{tmp_path / 'l'}:0"], ["--lora", tmp_path / "l"])
    plain, zero, adapted = (run("completion", "-p", "a", "-n", 12, *LETTERS, *x).out for x in variants)
    assert plain == zero != adapted


def test_a_prompt_cache_saves_the_work_and_changes_nothing(run, tmp_path):
    line = ("completion", "-p", STORY, "-n", 8, *LETTERS)
    plain, first, second = run(*line), *(run(*line, "--prompt-cache", tmp_path / "c") for _ in "12")
    assert plain.out == first.out == second.out
    assert count(second.err, "prompt eval") == 1 < count(first.err, "prompt eval")
    saved = (tmp_path / "c").read_bytes()
    run("completion", "-p", "Other", "-n", 1, "--prompt-cache", tmp_path / "c", "--prompt-cache-ro")
    assert (tmp_path / "c").read_bytes() == saved


def test_a_prompt_cache_of_everything_goes_on_where_it_stopped(run, tmp_path):
    cache = ("--prompt-cache", tmp_path / "c", "--prompt-cache-all")
    run("completion", "-p", STORY, "-n", 5, *LETTERS, *cache)
    assert (
        run("completion", "-n", 5, *LETTERS, *cache).out
        == run("completion", "-p", STORY, "-n", 10, *LETTERS).out
    )


@pytest.mark.parametrize("fault", ["another model", "rope", "cut", "flipped", "text"])
def test_a_foreign_or_damaged_prompt_cache_is_refused_and_kept(run, path, tmp_path, fault):
    line, cache = ("completion", "-p", STORY, "-n", 1, "--prompt-cache", tmp_path / "c"), tmp_path / "c"
    run(*line)
    data = cache.read_bytes()
    flipped = data[:999] + bytes([data[999] ^ 1]) + data[1000:]
    cache.write_bytes(
        data := {"cut": data[:-99], "flipped": flipped, "text": b"notes " * 99}.get(fault, data)
    )
    model = tiny_model(tmp_path / "m.gguf", seed=1) if fault == "another model" else path
    result = run(*line, *["--rope-freq-base", 500] * (fault == "rope"), model=model, status=1)
    cause = {"cut": "damaged", "flipped": "damaged", "text": "not a refllm"}.get(fault, "another model")
    assert cause in result.err and result.out == "" and cache.read_bytes() == data


def test_turns_are_framed_and_end_of_text_brings_the_reverse_prompt(run):
    line = (
        "-i",
        "-p",
        "Log\nUser:",
        "-r",
        "User:",
        "--in-prefix",
        " ",
        "--in-suffix",
        "Bot:",
        "--verbose-prompt",
    )
    result = run("completion", *line, *says(" Hi"), "-l", "2-inf", stdin=b"one\r\ntwo \\\nlines\n")
    assert result.out == "Log\nUser: one\nBot: Hi\nUser: two \nlines\nBot: Hi\nUser: \n"
    assert prompts(result.err)[0].startswith("Log\nUser: one")


def test_n_counts_for_each_reply(run):
    result = run("completion", "-i", "-p", "Z", "-n", 3, *LETTERS, stdin=b"1\n\n")
    assert re.fullmatch(r"Z[a-z]{3}1\n[a-z]{6}\n", result.out)


@pytest.mark.slow
def test_the_long_interactive_line_goes_on_past_its_context(run, tmp_path):
    (tmp_path / "chat.prompt").write_text(STORY + "\n### User Message:\n")
    result = run(
        "completion", *LONG_LINE, "-f", tmp_path / "chat.prompt", "--ignore-eos", stdin=b"Go on\nMore\n"
    )
    assert count(result.err, "sampling") == 2 * 2048 and "full" not in result.err
    assert count(result.err, "prompt eval") < 100  # nothing is computed twice


def chat(run, lines, *flags, **options):
    result = run("cli", "--verbose-prompt", *flags, stdin=lines.encode(), **options)
    seen = [
        re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text, re.DOTALL) for text in prompts(result.err)
    ]
    return result, seen


def test_a_chat_remembers_regenerates_forgets_and_leaves(run):
    lines = "\ufeffone\n\ntwo\\\nlines/\n/regen\n/clear\nthree\n/bye\nnever\n"
    result, seen = chat(run, lines, "-sys", "Be brief", *says("Hi"))
    first = [("system", "Be brief"), ("user", "one")]
    second = [*first, ("assistant", "Hi"), ("user", "two\nlines")]
    assert seen == [first, second, second, [first[0], ("user", "three")]]
    assert result.out == "Hi\n" * 4


def test_regen_gives_another_reply_even_with_a_seed(run):
    first, second = run("cli", "-s", 1, "-n", 20, *LETTERS, "--temp", 9, stdin=b"a\n/regen\n").out.split()
    assert first != second


def test_multiline_input_turns_the_backslash_round(run):
    assert chat(run, "a\nb\\\nc\n/\n", "-mli", *says("Hi"))[1][-1][::2] == [("user", "a\nb"), ("user", "c\n")]


def test_a_single_turn_takes_its_prompt_or_all_of_the_input(run):
    assert chat(run, "unread\n", "-st", "-p", "a", *says("Hi"))[1] == [[("user", "a")]]
    assert chat(run, "a\nb\n", "-st", *says("Hi"))[1] == [[("user", "a\nb")]]
    assert "nothing to answer" in run("cli", "-st", status=1).err


@pytest.mark.parametrize("shift", ["--context-shift", "--no-context-shift"])
def test_a_refused_turn_is_left_out_and_the_chat_goes_on(run, shift):
    result, seen = chat(run, "Z" * 200 + "\n/nope\nshort\n", "-c", 64, shift, *says("Hi"), status=1)
    assert "a larger -c" in result.err and "no command /nope" in result.err
    assert (result.out, seen[-1]) == ("Hi\n", [("user", "short")])


def test_a_chat_that_shifts_outlives_its_context(run):
    result = run("cli", "-c", 96, "--keep", -1, "-sys", "Be brief", "-n", 20, *LETTERS, stdin=b"Go on\n" * 9)
    assert [len(line) for line in result.out.split()] == [20] * 9


def test_thinking_is_marked_limited_or_left_raw(run, tmp_path):
    def reply(*flags):
        return run("cli", "-st", "-p", "a", "--chat-template-file", tmp_path / "t.jinja", *flags).out

    (tmp_path / "t.jinja").write_text(CHATML + "{# may <think> #}")
    assert reply(*says("<think>hm</think>Hi")) == "[Start thinking]\nhm\n[End thinking]\n\nHi\n"
    assert reply(*says("<think>hm</think>Hi"), "--reasoning-format", "none") == "<think>hm</think>Hi\n"
    (tmp_path / "t.jinja").write_text(CHATML + "<think>")
    assert re.fullmatch(r".*\n\w{3}\n.*\n\n\w{5}\n", reply("--reasoning-budget", 3, "-n", 9, *LETTERS))
    assert re.fullmatch(r"\w{8}\n", reply("--reasoning", "off", "-n", 9, *LETTERS))


@pytest.mark.real
def test_the_default_model_knows_the_capital_of_france():
    raw = run_refllm("completion", "-p", "The capital of France is", "-n", 12, "--temp", 0, "-t", 1)
    assert raw.stdout.startswith("The capital of France is Paris") and "no model named" in raw.stderr
    chat = run_refllm("cli", "-p", "What is the capital of France?", "-st", "--temp", 0, "-t", 1, "-n", 30)
    assert "Paris" in chat.stdout and chat.returncode == 0


@pytest.mark.peer
@pytest.mark.parametrize(
    "flags",
    [
        ["-p", r"Steps:\nStep 1:", "--repeat-penalty", "1.3"],
        ["-p", "la la la la la la", "--dry-multiplier", "1"],
        ["-p", "A B C D", "-r", "H"],
        ["-p", "The capital of France is", "--rope-freq-scale", "0.5", "-l", "7042-inf"],
    ],
)
def test_the_text_is_llama_completions(run, flags):
    line = [*flags, "-n", 16, "--temp", 0, "-no-cnv", "-c", 256]
    theirs = run_peer("llama-completion", "-m", smollm2("F16"), "-t", 1, *line).stdout.decode()
    assert run("completion", *line, model=smollm2("F16")).out.rstrip() == theirs.rstrip()
