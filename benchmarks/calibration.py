"""KL divergence of calibrated files against llama-quantize's, with an imatrix of the same calibration text.

    python benchmarks/calibration.py f16.gguf FOLDER --types Q4_0 Q3_K_M --texts prose.txt benchmarks/chat.txt

Run it in the checkout, after .ci/peer. `chosen:TYPE` is `--target-size` at the size of llama-quantize's TYPE.
llama.cpp runs every file, and every token is scored. What is already in FOLDER is not made again, so a run
can be resumed, or extended with more types or chunks. chat.txt was written by a language model.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(1, str(Path(__file__).parent.parent))

from quantize import measure

from refllm.files import open_model
from refllm.text import Tokenizer
from refllm.tools.calibration.text import calibration_text
from refllm.tools.corpus import text_chunks
from refllm.tools.divergence import kl_divergence
from refllm.tools.quantize import quantize_model
from tests.logits import peer_logits
from tests.outside import peer_path

LABELS = {
    "peer": "llama-quantize --imatrix",
    "calibrated": "refllm quantize --calibrate",
    "chosen": "refllm quantize --target-size",
}


def run(*command: object) -> None:
    seconds, memory = measure(list(map(str, command)))
    print(*command, f"took {seconds:.0f} s and {memory:.0f} MB", flush=True)


def write_imatrix(model: Path, imatrix: Path, threads: int) -> None:
    """Of the text that `--calibrate` samples, which is seeded and comes from a Q4_0 copy."""
    with tempfile.TemporaryDirectory(dir=imatrix.parent) as folder:
        copy, text = Path(folder) / "copy.gguf", Path(folder) / "text.txt"
        quantize_model(model, copy, "Q4_0", threads=threads)
        tokenizer = Tokenizer(open_model(model))
        sequences = calibration_text(copy, threads=threads)
        texts = [b"".join(tokenizer.piece(token, special=True) for token in tokens) for tokens in sequences]
        text.write_text(b"\n".join(texts).decode(errors="ignore"), "utf-8")
        flags = ("-t", threads, "-c", 512, "--parse-special", "--no-ppl")
        run(peer_path("build/bin/llama-imatrix"), "-m", model, "-f", text, "-o", imatrix, *flags)


def make_files(model: Path, folder: Path, case: str, threads: int) -> tuple[Path, Path]:
    """llama-quantize's file and ours."""
    is_chosen, _, recipe = case.rpartition(":")
    imatrix = folder / "imatrix.gguf"
    theirs = folder / f"peer-{recipe}.gguf"
    ours = folder / f"{'chosen' if is_chosen else 'calibrated'}-{recipe}.gguf"
    if not imatrix.exists():
        write_imatrix(model, imatrix, threads)
    if not theirs.exists():
        partial = folder / "partial.gguf"
        run(peer_path("build/bin/llama-quantize"), "--imatrix", imatrix, model, partial, recipe, threads)
        partial.replace(theirs)
    if not ours.exists():
        command = (sys.executable, "-m", "refllm", "quantize")
        if is_chosen:
            run(*command, "--target-size", theirs.stat().st_size, model, ours, threads)
        else:
            run(*command, "--calibrate", model, ours, recipe, threads)
    return theirs, ours


def chunk_kl(model: Path, file: Path, chunk: str, tokens: list[int]) -> list[float]:
    """The mean over all its tokens, and over its second half, which is what llama-perplexity scores."""
    saved = file.with_suffix(".json")
    found = json.loads(saved.read_text()) if saved.exists() else {}
    if chunk not in found:
        truth = file.with_name(f"{chunk}.npy")
        if not truth.exists():
            np.save(truth, peer_logits(model, tokens))
        by_token = kl_divergence(np.load(truth), peer_logits(file, tokens))
        found[chunk] = [by_token.mean(), by_token[len(tokens) // 2 :].mean()]
        saved.write_text(json.dumps(found))
    return found[chunk]


def plot(kl: dict[Path, np.ndarray], path: Path) -> None:
    from matplotlib import pyplot
    from matplotlib.ticker import LogLocator

    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for maker, label in LABELS.items():
        files = [file for file in kl if file.stem.startswith(maker)]
        points = sorted((file.stat().st_size / 1e6, kl[file][..., 0].mean(), file.stem) for file in files)
        if points:
            sizes, means, _ = zip(*points, strict=True)
            axes.semilogy(sizes, means, marker="o", label=label)
        for size, mean, name in points if maker == "peer" else ():
            axes.annotate(name.removeprefix("peer-"), (size, mean), (4, 4), textcoords="offset points")
    axes.margins(0.16)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")
    axes.set(xlabel="File size, MB", ylabel="Mean KL divergence from F16")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="an F16 file")
    parser.add_argument("folder", type=Path, help="for this model's files, logits and results")
    parser.add_argument("--types", nargs="+", default=["Q4_0"])
    parser.add_argument("--texts", nargs="+", type=Path, required=True, help="that the calibration never saw")
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, from each text")
    parser.add_argument("--threads", type=int, default=2, help="for quantizing")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    args = parser.parse_args()

    model = open_model(args.model)
    texts = {}
    for text in args.texts:
        texts[text.stem] = text_chunks(model, text.read_text("utf-8"), 512, args.chunks, parse_special=True)
        if len(texts[text.stem]) < args.chunks:
            sys.exit(f"{text} has only {len(texts[text.stem])} chunks")
    args.folder.mkdir(exist_ok=True)
    pairs = [make_files(args.model, args.folder, case, args.threads) for case in args.types]
    kl = {file: np.empty((len(texts), args.chunks, 2)) for pair in pairs for file in pair}
    for index in range(args.chunks):
        for file in kl:
            for row, (name, chunks) in enumerate(texts.items()):
                kl[file][row, index] = chunk_kl(args.model, file, f"{name}-{index}", chunks[index])

    print("| File | MB |", " | ".join(texts), "| All | Second halves |")
    for theirs, ours in pairs:
        peer, found = (
            [*kl[file][..., 0].mean(axis=1), *kl[file].mean(axis=(0, 1))] for file in (theirs, ours)
        )
        cells = [f"{a:.4f} / {b:.4f} = {a / b:.2f}" for a, b in zip(found, peer, strict=True)]
        print(f"| {ours.stem} | {ours.stat().st_size / 1e6:.1f} |", " | ".join(cells), "|")
    if args.plot:
        plot(kl, args.plot)


if __name__ == "__main__":
    main()
