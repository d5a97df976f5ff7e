"""The time and peak memory of checking a model file against its source, as `refllm diff` does it.

python benchmarks/file_check.py MODEL SOURCE [more flags of refllm diff]
"""

import resource
import subprocess
import sys
import time


def main(model: str, source: str, *flags: str) -> int:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "refllm", "diff", "-m", model, "--against", source, *flags])
    seconds = time.perf_counter() - started
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{seconds:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU seconds, peak RSS {peak / 1e9:.1f} GB")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
