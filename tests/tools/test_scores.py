"""Saved base logits, and multiple-choice tasks."""

import re
import struct

import numpy as np
import pytest

from refllm.api import LoadOptions
from refllm.cli.main import main
from refllm.files import open_model
from refllm.files.task_sets import Task, read_hellaswag, read_multiple_choice, read_winogrande
from refllm.text import Tokenizer
from refllm.tools.divergence import log_softmax
from refllm.tools.multiple_choice import measure_accuracy
from refllm.tools.perplexity import measure_divergence, measure_perplexity
from refllm.tools.quantize import quantize_model
from tests.logits import PROSE, our_logits
from tests.outside import run_peer
from tests.tiny_models import tiny_model
from tests.tiny_vocab import spm_metadata

TEXT = PROSE.read_text("utf-8")
WORDS = re.findall("[a-z]+", TEXT)
FLOAT = LoadOptions(backend="reference", threads=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scores")
    quantize_model(tiny_model(folder / "m.gguf", metadata=spm_metadata()), folder / "q.gguf", "Q4_0")
    phrases = [" ".join(WORDS[at : at + 3]) for at in range(0, 600, 3)]
    rows = [(phrases[at], f"{at % 4}", *phrases[at + 1 : at + 5]) for at in range(0, 200, 5)]
    (folder / "hellaswag").write_text("".join(f"{line}\n" for row in rows for line in row))
    lines = [
        f'{n},"{a}, _ {b}.",x{c.split()[0]},{d.split()[0]},{n % 2 + 1}\n'
        for n, (a, _, b, c, d, _) in enumerate(rows)
    ]
    (folder / "winogrande").write_text("".join(lines) + "\n")  # or llama.cpp loses the last

    def string(text):
        return struct.pack("<I", len(text)) + text.encode()

    tasks = []
    for question, right, *answers in rows:
        labels = struct.pack("<4i", *(index == int(right) for index in range(4)))
        tasks.append(
            string(question) + struct.pack("<I", 4) + b"".join(map(string, answers)) + labels + bytes(4)
        )
    offsets = 4 + 4 * len(tasks) + np.cumsum([0, *map(len, tasks[:-1])])
    (folder / "multiple-choice").write_bytes(struct.pack("<41I", 40, *offsets) + b"".join(tasks))
    return folder


def command(*arguments):
    return main(["perplexity", "--backend", "reference", "-t", "1", *map(str, arguments)])


def test_saved_logits_give_the_kl_that_running_both_files_does(folder, capsys):
    saved = folder / "base.kld"
    assert (
        command("-m", folder / "m.gguf", "-f", PROSE, "-c", 33, "--chunks", 3, "--kl-divergence-base", saved)
        == 0
    )
    both = measure_perplexity(folder / "q.gguf", TEXT, against=folder / "m.gguf", n_ctx=33, chunks=3)
    found = measure_divergence(folder / "q.gguf", saved, options=FLOAT)
    assert found.kl == pytest.approx(both.kl, abs=0.01)
    assert found.surprise == pytest.approx(both.surprise, abs=0.01)
    assert np.mean(np.equal(found.same_top, both.same_top)) > 0.95
    assert command("-m", folder / "q.gguf", "--kl-divergence-base", saved, "--kl-divergence") == 0
    assert f"Mean KL         = {np.mean(found.kl):.4g}" in capsys.readouterr().out

    saved.write_bytes(saved.read_bytes()[:-1])
    assert command("-m", folder / "q.gguf", "--kl-divergence-base", saved, "--kl-divergence") == 1
    assert "too short for its 3 chunks" in capsys.readouterr().err


def test_a_choice_scores_its_mean_log_probability_from_where_the_texts_part(folder):
    tokenizer = Tokenizer(open_model(folder / "m.gguf"))

    def mean(text, after, drop=0):
        tokens, start = tokenizer.encode(text), len(tokenizer.encode(after))
        log_p = log_softmax(our_logits(folder / "m.gguf", tokens, "reference"))
        return np.mean([log_p[i - 1, tokens[i]] for i in range(start, len(tokens) - drop)])

    tasks = [Task("it was:", ["1 or so", "2"], [1]), Task("we saw ", ["1", "22"], [0], ", and so on.")]
    result = measure_accuracy(folder / "m.gguf", tasks, options=FLOAT)
    expected = [
        [mean("it was:1 or so", "it was:"), mean("it was:2", "it was:")],
        [mean(f"we saw {choice}, and so on.", f"we saw {choice}", drop=1) for choice in ("1", "22")],
    ]
    assert np.array(result.scores) == pytest.approx(np.array(expected), abs=0.01)
    assert result.right == [np.argmax(expected[0]) == 1, np.argmax(expected[1]) == 0]


def test_task_files_are_read_as_people_save_them(folder, tmp_path):
    plain = read_winogrande(folder / "winogrande")
    saved = tmp_path / "excel.csv"
    text = "\ufeffindex,sentence,a,b,answer\n" + (folder / "winogrande").read_text() + "\n"
    saved.write_text(text, "utf-8", newline="\r\n")
    assert read_winogrande(saved) == plain
    assert plain[1] == Task(
        " ".join(WORDS[15:18]) + ", ", ["x" + WORDS[21], WORDS[24]], [1], f" {' '.join(WORDS[18:21])}."
    )
    in_order = read_multiple_choice(folder / "multiple-choice")
    assert sorted(read_hellaswag(folder / "hellaswag")) == sorted(in_order)
    # std::mt19937(1) begins 1791095845, 4282876139, 3093770124, which are 0.417, 0.997 and 0.720 of 2^32.
    assert read_hellaswag(folder / "hellaswag", 3) == [in_order[i] for i in (16, 39, 28)]
    assert read_multiple_choice(folder / "multiple-choice", 3) == [in_order[i] for i in (16, 38, 27)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hellaswag -f winogrande", "six for each task"),
        ("--winogrande -f hellaswag", "line 2 of"),
        ("--multiple-choice -bf hellaswag", "not a file of multiple-choice tasks"),
        ("--hellaswag -f hellaswag -c 8", "task 1 has texts of"),
        ("--hellaswag --winogrande -f hellaswag", "one set of tasks"),
        ("--hellaswag-tasks 3 -f hellaswag", "needs --hellaswag"),
        ("--hellaswag", "name the file"),
        ("--kl-divergence", "needs --kl-divergence-base"),
        ("--kl-divergence --kl-divergence-base hellaswag", "does not hold a base model's logits"),
        ("-f hellaswag --kl-divergence-base hellaswag", "also an input"),
        ("-f hellaswag --kl-divergence-base m.gguf", "also an input"),
        ("", "name a text file"),
    ],
)
def test_bad_requests_name_their_cause(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    assert command("-m", "m.gguf", *arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["hellaswag", "winogrande", "multiple-choice"])
def test_every_task_is_scored_as_llama_perplexity_scores_it(folder, capsys, kind):
    flags = ["-m", folder / "m.gguf", f"--{kind}", f"--{kind}-tasks", 30, "-c", 512]
    flags += ["-bf" if kind == "multiple-choice" else "-f", folder / kind]
    theirs = run_peer("llama-perplexity", *flags, "-t", 1, text=True).stdout
    assert command(*flags) == 0
    running = [re.findall(r"^\d+\t([\d.]+)", text, re.M) for text in (capsys.readouterr().err, theirs)]
    assert len(running[0]) == 30
    # It exits without flushing its log, so its last lines may be missing.
    assert np.float64(running[0][:25]) == pytest.approx(np.float64(running[1][:25]), abs=1e-3)


@pytest.mark.peer
def test_each_program_reads_the_others_saved_logits(folder):
    ours, theirs = folder / "ours.kld", folder / "theirs.kld"
    text = ["-m", folder / "m.gguf", "-f", PROSE, "-c", 64, "--chunks", 8]
    assert command(*text, "--kl-divergence-base", ours) == 0
    run_peer("llama-perplexity", *text, "-t", 1, "--kl-divergence-base", theirs)
    assert ours.stat().st_size == theirs.stat().st_size
    found = [
        np.mean(measure_divergence(folder / "q.gguf", path, options=FLOAT).kl) for path in (ours, theirs)
    ]
    flags = ["-m", folder / "q.gguf", "-c", 64, "-t", 1, "--kl-divergence", "--kl-divergence-base", ours]
    printed = run_peer("llama-perplexity", *flags, encoding="utf-8").stdout
    assert found[0] == pytest.approx(found[1], rel=0.01)
    after_four_chunks = re.search(r"^ +4 .*", printed, re.M)[0].split()[7]
    expected = np.mean(measure_divergence(folder / "q.gguf", ours, chunks=4, options=FLOAT).kl)
    assert float(after_four_chunks) == pytest.approx(expected, rel=0.05)
