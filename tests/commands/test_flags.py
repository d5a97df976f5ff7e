import math
import re
import shlex

import numpy as np
import pytest

from refllm.api import LoadOptions, TextModel
from refllm.cli import completion
from refllm.cli.foreign_flags import FOREIGN
from refllm.cli.generation_flags import chat_options, generation_options
from refllm.cli.load_flags import load_options
from refllm.cli.parser import Parser
from tests.commands.helpers import LONG_LINE, says
from tests.outside import ROOT, run_python
from tests.tiny_models import tiny_model
from tests.tiny_vocab import bpe_metadata


def parser():
    parser = Parser("refllm completion", allow_abbrev=False)
    completion.add_arguments(parser)
    return parser


def parse(line):
    return parser().parse_args(shlex.split(line))


@pytest.mark.parametrize(
    "line",
    [
        "cli -n 256 --color -t 2",
        'cli -n 256 --color -no-cnv -p "Building a website"',
        'cli -p "Once" -n 128 -ngl 99 --temp 0.7 --top-p 0.95 --top-k 20 -no-cnv',
        r'completion -p "Steps:\nStep 1:" -n 600 -e -c 2700 --color --temp 0.1 --log-disable -ngl 52',
        "cli --jinja -fa --mlock --no-mmap -ub 256 -tb 4 --no-display-prompt --flash-attn on",
    ],
)
def test_lines_from_model_cards_run(run, line):
    result = run(*shlex.split(line), *says(" Done"), stdin=b"Hello\n")
    assert " Done" in result.out
    assert result.err.count("running on the CPU") == ("-ngl 99" in line)
    if "--log-disable" in line:
        assert (result.out, result.err) == ("\x1b[33mSteps:\nStep 1:\x1b[0m Done\n", "")
    if "--jinja" in line:
        assert "no effect in refllm: --jinja, -fa, --mlock, --no-mmap, -tb, --flash-attn\n" in result.err


def test_underscores_are_hyphens():
    args = parser().parse_args(LONG_LINE)
    options, loading = generation_options(args), load_options(args)
    sampling = options.sampling
    assert (sampling.top_p, sampling.repeat_last_n, sampling.repeat_penalty) == (0.75, 256, 1.01)
    assert (options.max_tokens, options.keep, loading.n_ctx, loading.n_batch) == (2048, -1, 2048, 512)


def test_a_flag_with_no_effect_has_none_for_the_draft():
    args = parse("--spec-draft-prio-batch 1 --cpu-moe-draft -p x --poll_draft 50")
    assert (args.no_effect, args.prompt) == (
        ["--spec-draft-prio-batch", "--cpu-moe-draft", "--poll-draft"],
        "x",
    )


def test_a_value_is_never_taken_for_a_flag():
    args = parse("-p '--top_k=3' -r -x -r '' --in-prefix=-_- -n -1 -l 5-inf -l 7+1 -l 7+0.5")
    assert (args.prompt, args.reverse_prompt, args.in_prefix) == ("--top_k=3", ["-x", ""], "-_-")
    assert generation_options(args).sampling.logit_bias == {5: -math.inf, 7: 1.5}


@pytest.mark.parametrize(
    ("line", "expected"),
    [("", None), ("--color", True), ("--color -i", True), ("-co off", False), ("--color auto", None)],
)
def test_color_is_bare_or_has_a_value(line, expected):
    assert parse(line).color is expected


@pytest.mark.parametrize(
    ("line", "keep"),
    [
        ("", None),
        ("--keep 5", 5),
        ("--context-shift", 0),
        ("--keep 5 --no-context-shift", None),
        ("--keep 5 -n -2", None),
    ],
)
def test_keep_turns_context_shift_on(line, keep):
    assert generation_options(parse(line)).keep == keep


def test_loading_and_chat_flags_become_options():
    args = parse(
        "--rope-scale 4 --rope-scaling yarn -ctk Q8_0 -b 64 --lora a,b "
        "--lora-scaled C:/c:0.5 --lora-scaled d 2 "
        """-rea off --reasoning-effort low --chat-template-kwargs '{"x": 1}'"""
    )
    options = load_options(args)
    assert (options.rope_freq_scale, options.rope_scaling, options.type_k, options.n_batch) == (
        0.25,
        "yarn",
        "q8_0",
        64,
    )
    assert options.lora == [("a", 1), ("b", 1), ("C:/c", 0.5), ("d", 2)]
    assert chat_options(args).variables == {"enable_thinking": False, "reasoning_effort": "low", "x": 1}


def test_variables_stand_in_for_flags_that_are_left_out(monkeypatch):
    for name, value in {
        "MODEL": "m.gguf",
        "CTX_SIZE": "99",
        "TOP_K": "7",
        "CONTEXT_SHIFT": "on",
        "PERF": "0",
    }.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    args = parse("--top_k 3")
    assert (args.model, args.ctx_size, args.top_k, args.context_shift, args.perf) == (
        "m.gguf",
        99,
        3,
        True,
        False,
    )
    assert parse("-hf owner/repo").model is None


@pytest.mark.parametrize("setting", ["NO_PERF=1", "SHOW_TIMINGS=off", "FLASH_ATTN=1"])
def test_a_variable_takes_effect_or_is_named(run, monkeypatch, setting):
    name, value = f"LLAMA_ARG_{setting}".split("=")
    monkeypatch.setenv(name, value)
    log = run("completion", "-n", 1).err
    assert ("total time" in log) == (f"does not read {name}" in log) == ("FLASH" in name)


@pytest.mark.parametrize(("name", "value"), [("CTX_SIZE", "big"), ("CONTEXT_SHIFT", "maybe"), ("RPC", "x")])
def test_a_bad_variable_is_named(run, monkeypatch, name, value):
    monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert f"LLAMA_ARG_{name}" in run("completion", status=2).err


def test_the_file_suggests_sampling_and_flags_win(tmp_path):
    suggestions = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.min_p": np.float32(7),
    }
    model = TextModel(
        tiny_model(tmp_path / "m.gguf", metadata=bpe_metadata() | suggestions), LoadOptions(vocab_only=True)
    )
    sampling = generation_options(parse("--top-k 3"), model).sampling
    assert (sampling.temperature, sampling.top_k, sampling.min_p) == (0.6, 3, 0.05)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("--control-vector missing.gguf", 1, "missing.gguf"),
        ("--rpc host:1", 2, "--rpc is not supported: use --ray"),
        ("--tmep 1", 2, "--tmep is not supported; did you mean --temp?"),
        ("-fxyz", 2, "-fxyz is not supported"),
        ("--rpc-draft x", 2, "--rpc-draft is not supported; "),
        ("-tb", 2, "-tb: expected one argument"),
        ("-n many", 2, "-n"),
        ("-l 5", 2, "TOKEN+BIAS"),
        ("-ngl some", 2, "-ngl"),
        ("-p a -f b", 2, "not allowed with"),
        ("-n -3", 1, "-n must be"),
        ("--temp nan", 1, "temperature"),
        ("-c -5", 1, "n_ctx"),
        ("-b 0", 1, "n_batch"),
        ("-ctk q3", 1, "q3"),
        ("--samplers top_q", 1, "top_q"),
        ("--grammar nonsense", 1, "grammar, line 1"),
        ("-j {", 1, "JSON schema"),
        ("-f missing.txt", 1, "missing.txt"),
        ("--lora missing.gguf", 1, "missing.gguf"),
        ("--lora-scaled x", 1, "FILE:SCALE"),
        ("-cnv --chat-template nope", 1, "'nope'"),
        ("--prompt-cache-all", 1, "--prompt-cache FILE"),
        ("--backend nope", 1, "'nope'"),
    ],
)
def test_a_bad_flag_gets_one_line(run, line, status, cause):
    result = run("completion", "--log-disable", *shlex.split(line), status=status)
    assert cause in result.err and result.err.count("\n") == 1 and result.out == ""


def test_flags_that_do_not_apply_are_named(run):
    assert "--system-prompt" in run("completion", "-n", 1, "-sys", "Be brief", "-lv", 2).err
    assert "--interactive" in run("completion", "-n", 1, "--in-suffix", "A:", "-lv", 2).err


def test_the_log_can_go_to_a_file_too(run, tmp_path):
    assert run("completion", "-n", 1, "--log-file", tmp_path / "log").err == (tmp_path / "log").read_text()


def test_help_imports_nothing_heavy():
    code = """import contextlib, sys
from refllm.cli.main import main
for command in ("cli", "completion", "embedding", "shims"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"numpy", "numba", "huggingface_hub"} & set(sys.modules)"""
    result = run_python("-c", code)
    assert result.returncode == 0 and "--reverse-prompt" in result.stdout, result.stderr


def test_the_manual_lists_every_flag():
    listed = set(
        re.findall(r"(?<![\w-])--?[a-zA-Z][\w.-]*", (ROOT / "docs/cli.md").read_text(encoding="utf-8"))
    )
    missing = [a.option_strings for a in parser()._actions if not listed & set(a.option_strings)]
    assert missing + [name for name in FOREIGN if name.startswith("--") and name not in listed] == []
