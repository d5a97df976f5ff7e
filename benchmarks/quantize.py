"""Time `refllm quantize` and llama-quantize on the same F16 file, in turns, as whole processes.

    python benchmarks/quantize.py --peer ~/.cache/refllm-peer/build/bin/llama-quantize

Without --model, it first writes random weights of the Llama-3.2-1B shape (2.5 GB) to a temporary folder.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from refllm.machine import usable_cores
from refllm.quant import quantize
from refllm.tools.synthetic import named_shape, write_random_model


def measure(command: list[str]) -> tuple[float, float]:
    """Wall seconds and peak memory in MB."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", required=True, help="a native build of llama-quantize")
    parser.add_argument("--model", type=Path, help="an F16 file")
    parser.add_argument("--type", default="Q4_K_M")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    programs = {"refllm": [sys.executable, "-m", "refllm", "quantize"], "llama.cpp": [args.peer]}
    times: dict[str, list[float]] = {name: [] for name in programs}
    quantize([1.0] * 256, "Q4_K")  # compiles the search, which happens once on a machine
    with tempfile.TemporaryDirectory() as folder:
        source = args.model or Path(folder) / "f16.gguf"
        output = Path(folder) / "out.gguf"
        if not args.model:
            write_random_model(source, named_shape("llama-3.2-1b"), "F16")
        for _ in range(args.rounds):
            for name, program in programs.items():
                seconds, memory = measure([*program, str(source), str(output), args.type, str(args.threads)])
                print(f"{name:<10}{seconds:7.1f} s{memory:7.0f} MB of memory", flush=True)
                times[name].append(seconds)
                output.unlink()
    ratio = statistics.median(times["llama.cpp"]) / statistics.median(times["refllm"])
    print(f"{args.type}, {args.threads} threads: refllm runs at {ratio:.2f}x llama-quantize")


if __name__ == "__main__":
    main()
