import csv
import json
import os
import sys

import pytest

from refllm.api import LoadOptions
from refllm.cli.main import main
from refllm.tools.bench.ik_peer import open_peer
from refllm.tools.bench.workload import Workload
from tests.outside import peer_path
from tests.tiny_models import tiny_model

FAKE_PEER = """#!{python}
import sys
if "39" in sys.argv:
    sys.exit("error: out of luck")
print("CPU_REPACK model buffer", file=sys.stderr)
print('{{"avg_ts": %d}}' % (250 if "--repack" in sys.argv else 100))
"""
FAKE_IK = """#!{python}
import pathlib, sys
if "--help" in sys.argv:
    sys.exit(print("  -rtr, --run-time-repack <0|1>"))
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "-d" in flags or flags["-o"] != "json":
    sys.exit("error: invalid parameter")
with pathlib.Path(sys.argv[0]).with_name("log").open("a") as log:
    print(flags["-rtr"] + flags["-fa"], flags.get("-gp"), file=log)
speed = {{"11": 380, "10": 100, "01": 400, "00": 200}}[flags["-rtr"] + flags["-fa"]]
print('[\\n==== a remark\\n  {{\\n "avg_ts": 1\\n  }},\\n  {{\\n "avg_ts": %d\\n  }}\\n]' % speed)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("bench") / "tiny.gguf", "Q8_0")


@pytest.fixture
def bench(model, capsys):
    def run(flags, *more, command="bench", status=0):
        try:
            found = main([command, "-m", str(model), "-r", "2", *flags.split(), *map(str, more)])
        except SystemExit as exit:
            found = exit.code
        out, err = capsys.readouterr()
        assert (found or 0) == status, err
        return err if status and not out else out

    return run


def fake_program(folder, source):
    folder.mkdir()
    (folder / "llama-bench").write_text(source.format(python=sys.executable), encoding="utf-8")
    (folder / "llama-bench").chmod(0o755)
    if os.name == "nt":  # which runs no script by its first line
        (folder / "llama-bench.cmd").write_text(f'@"{sys.executable}" "%~dp0llama-bench" %*', "oem")
    return folder


@pytest.fixture
def fake_peer(tmp_path):
    return fake_program(tmp_path / "peer", FAKE_PEER)


@pytest.fixture
def fake_ik(tmp_path):
    return fake_program(tmp_path / "ik", FAKE_IK)


def test_every_combination_of_the_lists_is_measured(bench):
    records = json.loads(bench("-p 8,16 -n 0 -d 0,70 -t 1,2 -o json"))
    assert [(r["n_threads"], r["n_depth"], r["n_prompt"], r["n_gen"]) for r in records] == [
        (threads, depth, n_prompt, 0) for threads in (1, 2) for depth in (0, 70) for n_prompt in (8, 16)
    ]
    assert all(r["avg_ts"] == pytest.approx(sum(r["samples_ts"]) / 2) for r in records)
    assert all(r["peak_memory_mb"] > 50 for r in records)


@pytest.mark.slow
def test_decoding_reports_bytes_and_a_profile(bench):
    (record,) = json.loads(bench("-p 0 -n 200 --profile -o json"))
    embeddings, cache = 384 * 256 * 34 / 32, 100 * 512  # only looked up; 100 tokens of 512 bytes on average
    expected = record["model_size"] - embeddings + cache
    assert record["gb_per_s"] * 1e9 / record["avg_ts"] == pytest.approx(expected, rel=1e-3)
    assert record["bandwidth_share"] == pytest.approx(record["gb_per_s"] / record["read_bandwidth_gb_per_s"])
    assert sum(op["share"] for op in record["profile"]) == pytest.approx(1)
    assert any(op["op"].startswith("matmul") and op["gb_per_s"] for op in record["profile"])


def test_tables_have_a_row_for_each_test(bench):
    assert [row["test"] for row in csv.DictReader(bench("-p 1-4*2 -n 0 -o csv").splitlines())] == [
        f"pp{n}" for n in (1, 2, 4)
    ]
    heading, _, row = bench("-p 8 -n 0 -d 3").splitlines()
    assert "t/s" in heading and "pp8 @ d3" in row


def test_batched_bench_prints_one_document(bench):
    records = json.loads(bench("-npp 8 -ntg 4 -npl 1,3,9 -c 40 -t 1,2 -o json", command="batched-bench"))
    assert [(r["n_threads"], r["pl"], r["n_kv"]) for r in records] == [
        (threads, pl, 12 * pl) for threads in (1, 2) for pl in (1, 3)
    ]
    assert all(r["speed_tg"] * r["t_tg"] == pytest.approx(4 * r["pl"]) for r in records)


def test_the_ratio_is_to_the_peers_better_way_and_a_failure_keeps_earlier_rows(bench, fake_peer):
    (record,) = json.loads(bench("-p 8,39 -n 0 -o json --peer", fake_peer, status=1))
    assert record["peer_avg_ts"] == 250
    assert record["ratio"] == pytest.approx(record["avg_ts"] / 250)


def test_both_peers_take_turns_and_ik_gets_its_best_settings(bench, fake_peer, fake_ik):
    flags = "-p 8 -n 0 -d 0,5 -o json"
    shallow, deep = json.loads(bench(flags, "--peer", fake_ik, "--peer", fake_peer))
    assert (shallow["peer_samples_ts"], shallow["ik_samples_ts"]) == ([250, 250], [400, 400])
    assert shallow["ik_ratio"] == pytest.approx(shallow["avg_ts"] / 400)
    assert "ratio" in deep and "ik_ratio" not in deep  # it cannot time a prompt at a depth
    assert (fake_ik / "log").read_text().split()[::2] == ["11", "10", "01", "00", "11", "01"]


def test_ik_decodes_at_a_depth_after_a_prompt_that_is_not_timed(model, fake_ik):
    options = LoadOptions(type_k="q8_0", type_v="q8_0")
    assert open_peer(fake_ik, "llama-bench").bench(model, options, Workload(0, 4, 70), True) == 400
    assert (fake_ik / "log").read_text().splitlines() == ["11 70,4", "01 70,4"]


def test_what_ik_lacks_is_named(bench, fake_ik, tmp_path, capsys):
    ternary = tiny_model(tmp_path / "ternary.gguf", "TQ1_0")
    assert main(["bench", "-m", str(ternary), "--peer", str(fake_ik)]) == 1
    assert "ik_llama.cpp has no TQ1_0" in capsys.readouterr().err
    assert "once for ik_llama.cpp" in bench("--peer", fake_ik, "--peer", fake_ik, status=1)


def test_a_peer_without_our_vector_instructions_gets_a_warning(fake_peer, monkeypatch, caplog):
    from refllm.tools.bench.peer import Peer

    monkeypatch.setattr(Peer, "_features", lambda self: {"AVX2"})
    Peer(fake_peer, "llama-bench").warn_if_handicapped(("avx2", "avx512f"))
    assert "built without AVX512," in caplog.text


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-p 0 -n 0", 1, "nothing to measure"),
        ("-p 8,x", 2, "expected numbers"),
        ("-t 0", 2, "above 0"),
        ("--type q4_0", 1, "--type goes with --shape"),
        ("--shape gpt-9", 1, "gpt-9"),
        ("--peer nowhere", 1, "--peer must be llama-bench"),
    ],
)
def test_bad_flags_are_named(bench, flags, status, message):
    assert message in bench(flags, status=status)


@pytest.mark.peer
def test_both_commands_take_turns_with_llama_cpp(bench):
    peer = peer_path("build/bin")
    assert all(r["ratio"] > 0 for r in json.loads(bench("-p 8 -n 4 -d 5 -o json --peer", peer)))
    (record,) = json.loads(bench("-npp 8 -ntg 4 -npl 2 -o json --peer", peer, command="batched-bench"))
    assert record["ratio_tg"] == pytest.approx(record["speed_tg"] / record["peer_speed_tg"])
