"""KL divergence of calibrated files against llama-quantize's, with an imatrix of the same calibration text.

    python benchmarks/calibration.py f16.gguf --types Q4_0 Q3_K_M --texts prose.txt code.txt chat.txt

llama-perplexity runs every file. `chosen:TYPE` is `--target-size` at the size of llama-quantize's TYPE.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from quantize import measure

from refllm.files import open_model
from refllm.text import Tokenizer
from refllm.tools.calibration.text import calibration_text
from refllm.tools.quantize import quantize_model


class Peer:
    def __init__(self, folder: Path, threads: int, chunks: int) -> None:
        self.folder = folder
        self.threads = threads
        self.chunks = chunks

    def run(self, program: str, *arguments: object) -> str:
        command = [self.folder / f"llama-{program}", *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, errors="replace").stdout

    def perplexity(self, model: Path, logits: Path, *arguments: object) -> str:
        common = ("-t", self.threads, "-c", 512, "-b", 512, "--chunks", self.chunks)
        return self.run("perplexity", "-m", model, "--kl-divergence-base", logits, *common, *arguments)

    def mean_kl(self, model: Path, logits: Path) -> float:
        """From the row for the last chunk; the summary after it is sometimes lost at exit."""
        printed = self.perplexity(model, logits, "--kl-divergence")
        return float(re.findall(r"^ *\d+ .*±.*", printed, re.M)[-1].split()[7])


def write_calibration_text(model: Path, path: Path, threads: int) -> None:
    """What `--calibrate` samples: it is seeded, and comes from a Q8_0 copy."""
    copy = path.with_suffix(".gguf")
    quantize_model(model, copy, "Q8_0", pure=True)
    tokenizer = Tokenizer(open_model(model))
    sequences = calibration_text(copy, threads=threads)
    texts = [b"".join(tokenizer.piece(token, special=True) for token in tokens) for tokens in sequences]
    path.write_text(b"\n".join(texts).decode(errors="ignore"), "utf-8")


def plot(rows: list[dict], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for maker in dict.fromkeys(row["maker"] for row in rows):
        points = sorted((row["mb"], sum(row["kl"]) / len(row["kl"])) for row in rows if row["maker"] == maker)
        axes.semilogy(*zip(*points, strict=True), marker="o", label=maker)
    axes.set(xlabel="File size, MB", ylabel="Mean KL divergence from F16")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="an F16 file")
    parser.add_argument("--types", nargs="+", default=["Q4_0"])
    parser.add_argument("--texts", nargs="+", type=Path, required=True, help="that the calibration never saw")
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens, of which 255 are scored")
    parser.add_argument("--peer", type=Path, default=Path.home() / ".cache/refllm-peer/build/bin")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    args = parser.parse_args()

    peer = Peer(args.peer, args.threads, args.chunks)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text, imatrix, theirs, ours = (folder / f for f in ("text.txt", "imatrix.gguf", "a.gguf", "b.gguf"))
        write_calibration_text(args.model, text, args.threads)
        flags = ("-t", args.threads, "-c", 512, "--parse-special", "--no-ppl")
        peer.run("imatrix", "-m", args.model, "-f", text, "-o", imatrix, *flags)
        bases = [folder / f"{index}.kld" for index in range(len(args.texts))]
        for held_out, base in zip(args.texts, bases, strict=True):
            peer.perplexity(args.model, base, "-f", held_out)

        def add(maker: str, case: str, path: Path, **more: float) -> None:
            kl = [peer.mean_kl(path, base) for base in bases]
            rows.append({"maker": maker, "type": case, "mb": path.stat().st_size / 1e6, "kl": kl, **more})
            print(json.dumps(rows[-1]), flush=True)

        for case in args.types:
            is_chosen, _, recipe = case.rpartition(":")
            peer.run("quantize", "--imatrix", imatrix, args.model, theirs, recipe, args.threads)
            if recipe not in [row["type"] for row in rows]:
                add("llama-quantize --imatrix", recipe, theirs)
            files = [str(args.model), str(ours)]
            if is_chosen:
                flags = ("--target-size", str(theirs.stat().st_size), *files)
            else:
                flags = ("--calibrate", *files, recipe)
            seconds, memory = measure([sys.executable, "-m", "refllm", "quantize", *flags, str(args.threads)])
            add(f"refllm quantize {flags[0]}", case, ours, seconds=round(seconds), memory_mb=round(memory))
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
