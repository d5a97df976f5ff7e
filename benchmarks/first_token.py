"""Seconds from the start of a process to its first token: `python benchmarks/first_token.py [FLAGS]`."""

import statistics
import subprocess
import sys
import time

COMMANDS = {"completion": ["completion", "--no-display-prompt"], "cli": ["cli", "--single-turn"]}


def first_token(arguments: list[str]) -> float:
    command = [sys.executable, "-m", "refllm", *arguments, "-p", "The capital of France is", "-n", "1"]
    started = time.perf_counter()
    with subprocess.Popen([*command, "--temp", "0", "--log-disable"], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1), "no token came"
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


if __name__ == "__main__":
    for name, arguments in COMMANDS.items():
        first, *later = (first_token([*arguments, *sys.argv[1:]]) for _ in range(4))
        print(f"{name}: {statistics.median(later):.2f} s (the first run, which may compile: {first:.2f} s)")
