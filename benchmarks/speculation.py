"""What n-gram speculation gains on code and loses on prose, and what checking a draft costs.

    python benchmarks/speculation.py                  # SmolLM2-135M-Instruct at Q8_0
    python benchmarks/speculation.py --verify MODEL   # passes of 1 to 16 tokens, each with all its logits

Runs with and without drafts take turns, and their texts must be equal.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from refllm.api import GenerationOptions, LoadOptions, Sampling, TextModel
from refllm.api.drafting import Drafting
from refllm.api.loading import load_runner, open_file
from refllm.convert import resolve_model
from refllm.engine.pages import CachedSequence
from refllm.engine.runner import Chunk

SOURCE = Path(__file__).with_name("inventory.py.txt").read_text(encoding="utf-8")
REWRITE = "Rewrite this file, keeping all of its code, and rename the class Inventory to Warehouse."
# A prompt, the sampling, and the most tokens. Asked in a chat, so small a model rewrites loosely, and how
# loosely depends on the processor's rounding. Given the first line again as raw text, it copies the rest.
TASKS = {
    "copying": (
        f"{SOURCE}```\n\nThe same file again, unchanged:\n\n```python\n{SOURCE.splitlines()[0]}",
        Sampling(temperature=0),
        441,  # the rest of the file
    ),
    "rewriting": (
        [{"role": "user", "content": f"```python\n{SOURCE}```\n\n{REWRITE}"}],
        Sampling(temperature=0),
        700,
    ),
    "prose": (
        [{"role": "user", "content": "Write a long story about a lighthouse keeper."}],
        Sampling(seed=1, ignore_eos=True),
        400,
    ),
}


def compare(path: Path, threads: int | None, rounds: int) -> None:
    lines = [line for line in SOURCE.splitlines() if line]
    with TextModel(path, LoadOptions(threads=threads, drafting=Drafting(ngram=True))) as model:
        for name, (request, sampling, limit) in TASKS.items():
            prompt = request if isinstance(request, str) else model.chat_prompt(request)
            ratios = []
            for _ in range(rounds):
                plain, drafted = (
                    model.generate(
                        prompt, GenerationOptions(sampling=sampling, max_tokens=limit, max_draft=max_draft)
                    ).wait()
                    for max_draft in (0, None)
                )
                if plain.text != drafted.text:
                    sys.exit("the texts differ")
                before = plain.timings
                after = drafted.timings
                ratios.append(before.generation_s / after.generation_s)
                n = after.n_generated - 1  # the first comes from the prompt's pass
                print(
                    f"{name}: {n} tokens, {n / before.generation_s:.0f} -> {n / after.generation_s:.0f} /s; "
                    f"{after.n_accepted} of {after.n_drafted} guesses accepted"
                )
            copied = f"{sum(line in plain.text for line in lines)} of the file's {len(lines)} lines of code"
            print(f"{name}: {statistics.median(ratios):.2f}x, with {copied}", flush=True)


def time_passes(path: Path, threads: int | None, rounds: int) -> None:
    options = LoadOptions(threads=threads, n_ctx=256)
    sequence = CachedSequence()
    depth = 128
    seconds: dict[int, list[float]] = {n_tokens: [] for n_tokens in (1, 2, 4, 8, 16)}
    with load_runner(open_file(path, options), options) as runner:
        runner.step([Chunk(sequence, range(depth))])
        for _ in range(10 * rounds):
            for n_tokens, times in seconds.items():
                started = time.perf_counter()
                runner.step([Chunk(sequence, range(n_tokens), n_tokens)])
                times.append(time.perf_counter() - started)
                runner.page_manager.truncate(sequence, depth)
    for n_tokens, times in seconds.items():
        median = statistics.median(times)
        single = statistics.median(seconds[1])
        print(f"{n_tokens:3} tokens: {median * 1000:6.1f} ms, {median / single:.2f} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--verify", type=Path, metavar="MODEL")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.verify:
        time_passes(args.verify, args.threads, args.rounds)
    else:
        compare(resolve_model(args.model), args.threads, args.rounds)


if __name__ == "__main__":
    main()
