"""The table and the plot of docs/performance.md: python benchmarks/speed.py PEER_FOLDER [PATTERN]

PEER_FOLDER is what `.ci/peer --avx2` filled. Each row that PATTERN matches is measured by `refllm bench`.
Results are kept in a file, so rows can be measured at different times.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from refllm.tools.bench.report import markdown

LLAMA = "--shape llama-3.2-1b --type"
GRANITE_H = "--shape granite-4.0-h-micro-10l --type Q4_K_M"
COMMON_TYPES = "Q8_0 Q6_K Q5_K_M Q4_K_M Q4_0 Q2_0 Q1_0"
OTHER_TYPES = """F32 F16 BF16 F8_E4M3 Q5_1 Q5_0 Q4_1 Q3_K Q2_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS
    IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 MXFP4 NVFP4"""
ROWS = {
    "SmolLM2-135M Q8_0": "bench -p 512 -n 128",
    **{f"1B {name}": f"bench {LLAMA} {name} -p 512 -n 128" for name in COMMON_TYPES.split()},
    "Bonsai-27B Q1_0, prompt 128": "bench --shape bonsai-27b --type Q1_0 -p 128 -n 8",
    "AFM-4.5B Q4_0": "bench --shape afm-4.5b --type Q4_0 -p 512 -n 16",
    "Qwen2.5-Coder-1.5B Q8_0, prompt 3,000": "bench --shape qwen2.5-coder-1.5b --type Q8_0 -p 3000 -n 32",
    "SmolLM2 at depth 4,096": "bench -p 512 -n 128 -d 4096",
    "SmolLM2 at depth 4,096, q4_0 cache": "bench -p 512 -n 128 -d 4096 -ctk q4_0 -ctv q4_0",
    "GLM-4.7-Flash, 4 layers, Q4_K_M": "bench --shape glm-4.7-flash-4l --type Q4_K_M -p 512 -n 32",
    "Qwen3.5-35B-A3B, 4 layers, Q4_K_M": "bench --shape qwen3.5-35b-a3b-4l --type Q4_K_M -p 512 -n 32",
    "LFM2-1.2B Q4_K_M": "bench --shape lfm2-1.2b --type Q4_K_M -p 512 -n 32",
    "Gemma 4 E2B Q4_K_M": "bench --shape gemma-4-e2b --type Q4_K_M -p 512 -n 32",
    "Granite-4.0-H-Micro Q4_K_M, 10 layers": f"bench {GRANITE_H} -p 512 -n 64",
    "Granite-4.0-H-Micro Q4_K_M, 10 layers, depth 4,096": f"bench {GRANITE_H} -p 512 -n 64 -d 4096",
    "1B Q4_0, 8 sequences": f"batched-bench {LLAMA} Q4_0 -npp 16 -ntg 32 -npl 8",
    **{f"1B {name}, AVX2": f"bench {LLAMA} {name} -p 512 -n 32" for name in ("Q8_0", "Q4_K_M", "Q1_0")},
    **{f"1B {name}": f"bench {LLAMA} {name} -p 512 -n 16" for name in OTHER_TYPES.split()},
}
COLUMNS = {
    "Case": "{name}",
    "Prompt t/s": "{prompt:.1f}",
    "llama.cpp ": "{peer_prompt:.1f}",
    "Ratio ": "{prompt_ratio:.2f}",
    "Decode t/s": "{decode:.1f}",
    "llama.cpp": "{peer_decode:.1f}",
    "Ratio": "{decode_ratio:.2f}",
    "Of bandwidth": "{share:.0%}",
    "Rounds": "{rounds}",
}


def measure(name: str, peer: Path, repetitions: int) -> dict:
    env = dict(os.environ)
    if name.endswith("AVX2"):
        env |= {"REFLLM_CPU_TIER": "avx2", "LD_LIBRARY_PATH": str(peer / "build-avx2" / "bin")}
    flags = [*ROWS[name].split(), "-ngl", "0", "-r", str(repetitions), "-o", "json"]
    command = [sys.executable, "-m", "refllm", *flags, "--peer", str(peer / "build" / "bin")]
    records = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    if len(records) == 1:
        (r,) = records
        return {"decode": r["speed_tg"], "peer_decode": r["peer_speed_tg"], "decode_ratio": r["ratio_tg"]}
    row = {"share": records[1]["bandwidth_share"]}
    row["overhead_mb"] = max(r["peak_memory_mb"] - r["model_size"] / 1e6 for r in records)
    for part, r in zip(("prompt", "decode"), records, strict=True):
        row |= {part: r["avg_ts"], f"peer_{part}": r["peer_avg_ts"], f"{part}_ratio": r["ratio"]}
    return row


def plot(rows: list[dict], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1, 2, figsize=(9, 0.8 + 0.21 * len(rows)), sharey=True, layout="constrained"
    )
    for panel, part in zip(panels, ("prompt", "decode"), strict=True):
        ratios = [row.get(f"{part}_ratio", 0) for row in rows]
        bars = panel.barh([row["name"] for row in rows], ratios, color="#3b78b5")
        panel.bar_label(bars, [f"{ratio:.1f}" if ratio else "" for ratio in ratios], padding=2, fontsize=8)
        panel.axvline(1, color="#333", linewidth=1)
        panel.set(title=f"{part.capitalize()} speed, where llama.cpp is 1", ylim=(len(rows) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("speed.json"))
    parser.add_argument("--plot", type=Path, help="a picture to write; it needs matplotlib")
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for name in ROWS:
        if re.search(args.pattern, name):
            results[name] = {**measure(name, args.peer, args.repetitions), "rounds": args.repetitions}
            args.results.write_text(json.dumps(results))
    rows = [{"name": name, **results[name]} for name in ROWS if name in results]
    print(markdown(rows, COLUMNS))
    if args.plot:
        plot(rows, args.plot)
