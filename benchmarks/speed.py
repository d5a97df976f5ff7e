"""The table and the plot of docs/performance.md: python benchmarks/speed.py [PATTERN] [--peer FOLDER]...

Each row that PATTERN matches is measured by `refllm bench`, in rounds that alternate with the peers'. A
FOLDER holds the build/ of llama.cpp, as `.ci/peer --avx2` leaves it, or that of ik_llama.cpp. Figures are
medians, and a ratio is the median of the rounds' own. Results are kept in a file, so rows can be measured
at different times. With --sweep, each row runs on 1, 2, 4 and so on threads, up to all the cores.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

from refllm.cli.bench_flags import counts
from refllm.errors import RefllmError
from refllm.machine import cache_dir, usable_cores
from refllm.tools.bench.ik_peer import MISSING_FORMATS, IkPeer, open_peer
from refllm.tools.bench.peer import Peer
from refllm.tools.bench.report import markdown

MIN_ROUNDS = 3
SMOLLM2 = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
REAL_TYPES = "Q8_0 Q4_K_M Q4_0 IQ4_XS"
LLAMA = "--shape llama-3.2-1b --type"
HALF = "--shape llama-3.2-1b-half --type"
GRANITE_H = "--shape granite-4.0-h-micro-10l --type Q4_K_M"
COMMON_TYPES = "Q8_0 Q4_K_M Q4_0 IQ4_XS IQ2_XS Q1_0"
OTHER_TYPES = """F32 F16 BF16 F8_E4M3 Q6_K Q5_K_M Q5_1 Q5_0 Q4_1 Q3_K Q2_K Q2_0 IQ4_NL IQ3_S IQ3_XXS IQ2_S
    IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 MXFP4 NVFP4"""
ROWS = {
    "SmolLM2-135M Q8_0": "bench -p 512 -n 128",
    **{f"SmolLM2-1.7B {name}": f"bench -m {SMOLLM2}:{name} -p 512 -n 32" for name in REAL_TYPES.split()},
    **{f"1B {name}": f"bench {LLAMA} {name} -p 512 -n 32" for name in COMMON_TYPES.split()},
    "Bonsai-27B Q1_0, prompt 32": "bench --shape bonsai-27b --type Q1_0 -p 32 -n 8",
    "AFM-4.5B Q4_0": "bench --shape afm-4.5b --type Q4_0 -p 512 -n 16",
    "Qwen2.5-Coder-1.5B Q8_0, prompt 3,000": "bench --shape qwen2.5-coder-1.5b --type Q8_0 -p 3000 -n 32",
    "SmolLM2 at depth 4,096": "bench -p 512 -n 128 -d 4096",
    "SmolLM2 at depth 4,096, q4_0 cache": "bench -p 512 -n 128 -d 4096 -ctk q4_0 -ctv q4_0",
    # ik_llama.cpp cannot time a prompt at a depth, so these time the prompt that leads there.
    "SmolLM2, prompt 4,096 and decode after it": "bench -p 4096 -n 0; bench -p 0 -n 128 -d 4096",
    **{
        f"Half {name}, prompt 4,096 and decode after it": f"bench {HALF} {name} -p 4096 -n 0;"
        f"bench {HALF} {name} -p 0 -n 64 -d 4096"
        for name in COMMON_TYPES.split()
    },
    "GLM-4.7-Flash, 4 layers, Q4_K_M": "bench --shape glm-4.7-flash-4l --type Q4_K_M -p 512 -n 32",
    "Qwen3.5-35B-A3B, 4 layers, Q4_K_M": "bench --shape qwen3.5-35b-a3b-4l --type Q4_K_M -p 512 -n 32",
    "LFM2-1.2B Q4_K_M": "bench --shape lfm2-1.2b --type Q4_K_M -p 512 -n 32",
    "Gemma 4 E2B Q4_K_M": "bench --shape gemma-4-e2b --type Q4_K_M -p 512 -n 32",
    "Granite-4.0-H-Micro Q4_K_M, 10 layers": f"bench {GRANITE_H} -p 512 -n 64",
    "Granite-4.0-H-Micro Q4_K_M, 10 layers, depth 4,096": f"bench {GRANITE_H} -p 512 -n 64 -d 4096",
    "1B Q4_0, 8 sequences": f"batched-bench {LLAMA} Q4_0 -npp 16 -ntg 32 -npl 8",
    **{f"1B {name}, AVX2": f"bench {LLAMA} {name} -p 512 -n 32" for name in ("Q8_0", "Q4_K_M", "Q1_0")},
    **{f"1B {name}, prompt 128": f"bench {LLAMA} {name} -p 128 -n 16" for name in OTHER_TYPES.split()},
}
SWEPT_BY_DEFAULT = "SmolLM2-135M|1B Q4_K_M$"
PARTS = ("prompt", "decode")
PEERS = {"peer": "llama.cpp", "ik": "ik_llama.cpp"}  # by the prefix of their fields
COLUMNS = {
    "Case": "{name}",
    "Threads": "{threads}",
    "Prompt t/s": "{prompt}",
    "Over 1 thread ": "{prompt_speedup}",
    "Over llama.cpp ": "{prompt_over_peer}",
    "Over ik ": "{prompt_over_ik}",
    "Decode t/s": "{decode}",
    "Over 1 thread": "{decode_speedup}",
    "Over llama.cpp": "{decode_over_peer}",
    "Over ik": "{decode_over_ik}",
    "Of bandwidth": "{share:.0%}",
}


def refllm(*words: object, env: dict[str, str] | None = None) -> str:
    command = [sys.executable, "-m", "refllm", *map(str, words)]
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def real_model(address: str) -> Path:
    """REPO:TYPE, converted from the checkpoint once."""
    repo, _, type_name = address.partition(":")
    path = cache_dir("bench") / f"{repo.partition('/')[2]}-{type_name}.gguf"
    if not path.exists():
        refllm("convert", repo, "--outtype", type_name, "--outfile", path)
    return path


def suits_ik(name: str) -> bool:
    """A q4_0 cache is among what its usual build lacks, and it has no build that is held to AVX2."""
    lacking = {*MISSING_FORMATS, "batched-bench", "q4_0"}
    return lacking.isdisjoint(ROWS[name].split()) and not name.endswith("AVX2")


def measure(name: str, peers: list[Peer], threads: int, rounds: int) -> dict:
    """Each round's tokens per second, under keys such as "decode" and "decode_ik", and a "share"."""
    env = dict(os.environ)
    if not suits_ik(name):
        peers = [peer for peer in peers if not isinstance(peer, IkPeer)]
    if name.endswith("AVX2"):
        env["REFLLM_CPU_TIER"] = "avx2"
        for peer in peers:
            env["LD_LIBRARY_PATH"] = str(peer.program.parents[2] / "build-avx2" / "bin")
    flags = ["-ngl", 0, "-t", threads, "-r", rounds, "-o", "json"]
    flags += [word for peer in peers for word in ("--peer", peer.program.parent)]
    row = {}
    for command in ROWS[name].split(";"):
        words = [real_model(word) if word.startswith(SMOLLM2) else word for word in command.split()]
        for record in json.loads(refllm(*words, *flags, env=env)):
            part = "prompt" if record.get("n_prompt") else "decode"
            samples = "samples_ts_tg" if "pl" in record else "samples_ts"
            row[part] = record[samples]
            row |= {
                f"{part}_{key}": record[f"{key}_{samples}"] for key in PEERS if f"{key}_{samples}" in record
            }
            if record.get("read_bandwidth_gb_per_s"):
                gb_per_token = record["gb_per_s"] / record["avg_ts"]
                row["share"] = gb_per_token * median(row[part]) / record["read_bandwidth_gb_per_s"]
    return row


def summarize(row: dict, on_one_thread: dict) -> dict[str, float]:
    """A share above 100% would only say that the bandwidth was measured badly, so there is none."""
    summary = {"share": row["share"]} if 0 < row.get("share", 0) <= 1 else {}
    for part in filter(row.get, PARTS):
        summary[part] = median(row[part])
        if part in on_one_thread:
            summary[f"{part}_speedup"] = summary[part] / median(on_one_thread[part])
        for key in PEERS:
            if theirs := row.get(f"{part}_{key}"):
                summary[f"{part}_over_{key}"] = median(a / b for a, b in zip(row[part], theirs, strict=True))
    return summary


def two_digits(value: float) -> str:
    """1234 is 1,200, and 2 is 2.0."""
    rounded = f"{value:.1e}"
    return f"{float(rounded):,.{max(0, 1 - int(rounded.partition('e')[2]))}f}"


def table(rows: list[dict]) -> str:
    def cells(row: dict) -> dict:
        return {key: two_digits(value) if key.startswith(PARTS) else value for key, value in row.items()}

    return markdown([cells(row) for row in rows], COLUMNS)


def plot(rows: list[dict], path: Path) -> None:
    import matplotlib.pyplot as plt

    size = 9, 1.1 + 0.3 * len(rows)
    figure, panels = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    names = [f"{row['name']}, -t {row['threads']}" if "threads" in row else row["name"] for row in rows]
    for panel, part in zip(panels, PARTS, strict=True):
        for key, shift, color in zip(PEERS, (-0.21, 0.21), ("#3b78b5", "#e08a2e"), strict=True):
            ratios = [row.get(f"{part}_over_{key}", 0) for row in rows]
            if not any(ratios):
                continue
            places = [number + shift for number in range(len(rows))]
            bars = panel.barh(places, ratios, 0.42, color=color, label=f"over {PEERS[key]}")
            panel.bar_label(bars, [two_digits(x) if x else "" for x in ratios], padding=2, fontsize=7)
        panel.axvline(1, color="#333", linewidth=1)
        panel.set_yticks(range(len(rows)), names)
        panel.set(title=f"{part.capitalize()} speed, where the peer is 1", ylim=(len(rows) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="default: every row, or for --sweep two small models")
    parser.add_argument("--peer", type=Path, action="append", default=[], metavar="FOLDER")
    parser.add_argument("-r", "--rounds", type=int, default=MIN_ROUNDS)
    threads = parser.add_mutually_exclusive_group()
    threads.add_argument("-t", "--threads", type=counts, default=[usable_cores()], metavar="N,...")
    threads.add_argument("--sweep", action="store_true")
    parser.add_argument("--results", type=Path, default=Path("speed.json"))
    parser.add_argument("--plot", type=Path, help="a picture to write; it needs matplotlib")
    args = parser.parse_args()
    if args.rounds < MIN_ROUNDS:
        parser.error(f"a median needs at least {MIN_ROUNDS} rounds")
    if args.sweep:
        args.threads = sorted({*counts(f"1-{usable_cores()}*2"), usable_cores()})
        args.pattern = args.pattern or SWEPT_BY_DEFAULT
    try:
        args.peer = [open_peer(folder / "build" / "bin", "llama-bench") for folder in args.peer]
    except RefllmError as error:
        parser.error(str(error))
    return args


def main() -> None:
    args = parse_arguments()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    failed = []
    for name in filter(re.compile(args.pattern or "").search, ROWS):
        for threads in args.threads:
            try:
                results[f"{name} -t {threads}"] = measure(name, args.peer, threads, args.rounds)
            except subprocess.CalledProcessError:  # it has said why, and the other rows may take hours
                failed.append(name)
            args.results.write_text(json.dumps(results))
    rows = []
    several = len(args.threads) > 1
    for name in ROWS:
        on_one_thread = results.get(f"{name} -t 1", {}) if several else {}
        for threads in args.threads:
            if row := results.get(f"{name} -t {threads}"):
                label = {"name": name, "threads": threads} if several else {"name": name}
                rows.append(label | summarize(row, on_one_thread))
    print(table(rows))
    if args.plot:
        plot(rows, args.plot)
    if failed:
        sys.exit(f"could not measure: {'; '.join(dict.fromkeys(failed))}")


if __name__ == "__main__":
    main()
