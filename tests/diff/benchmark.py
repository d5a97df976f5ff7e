"""Plant every fault, and count what `refllm diff` makes of them. It prints the table in docs/diff.md.

python -m tests.diff.benchmark [tiny] [tiny-files] [smollm2] [smollm2-files] [1] [2] [3]

A round plants each fault in one format, in turn, so the three rounds plant each in all.
"""

import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from refllm.backends import open_backend
from refllm.files import open_model
from refllm.quant.display import Table
from refllm.tools.diff import check_file, diff, record
from refllm.tools.diff.running import new_runner, run_whole
from refllm.tools.divergence import kl_divergence
from refllm.tools.quantize import quantize_model
from refllm.tools.synthetic import write_tiny_model
from tests.diff import faults
from tests.diff.file_faults import FILE_FAULTS, with_fault
from tests.diff.test_verdicts import TOKENS, only
from tests.real_models import smollm2, smollm2_from_peer

FORMATS = ("F16", "Q8_0", "Q4_K_M")
ROUNDS = ("1", "2", "3")
PARTS = ("tiny", "tiny-files", "smollm2", "smollm2-files")
TRACES = {"full": lambda name: True, "layers": lambda name: name.endswith((".out", "logits"))}
COLUMNS = ("runs", "DIFFER", "warned", "AGREE", "AGREE, logits moved", "right place", "right cause")
SMOLLM2 = "SmolLM2"
PROMPT = [504, 1450, 970, 288, 835, 253, 1789, 314]  # "The best way to learn a language is"

counts = defaultdict(Counter)
scratch = tempfile.TemporaryDirectory()


@cache
def model(like, kind):
    if like == SMOLLM2:
        return open_model(smollm2_from_peer(kind) if kind == "Q4_K_M" else smollm2(kind))
    path = Path(scratch.name) / f"{like}-{kind}.gguf"
    if kind == "F32":
        write_tiny_model(path, like)
    else:
        quantize_model(model(like, "F32").path, path, kind, threads=1)
    return open_model(path)


def first_layers(file, n_vocab=None):
    """Every fault is in the first two layers, and a layer's checks depend on nothing after it."""
    tensors = {
        name: tensor
        for name, tensor in file.tensors.items()
        if name.startswith(("blk.0.", "blk.1.")) or not name.startswith("blk.")
    }
    metadata = file.metadata | {"llama.block_count": 2}
    if n_vocab:
        tensors["token_embd.weight"] = tensors["token_embd.weight"].take_rows(slice(n_vocab))
        metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
        metadata["llama.vocab_size"] = n_vocab
    return replace(file, metadata=metadata, tensors=tensors, directory={})


def count(row, name, kind, report, marks):
    is_warned = report.verdict.startswith(("INCONCLUSIVE", "AGREE,"))
    outcome = "warned" if is_warned else report.verdict.split(":")[0]
    marks = {"runs": True, outcome: True, **marks}
    marks["AGREE, logits moved"] = outcome == "AGREE" and marks.get("AGREE, logits moved")
    earned = [key for key, mark in marks.items() if mark]
    counts[row].update(earned)
    print(*row, name, kind, earned, getattr(report, "causes", ""), sep=" | ", flush=True)


def group_of(like):
    return like if like == SMOLLM2 else "tiny"


def prompt_for(like, fault=None):
    if fault and fault.needs_long_prompt:
        return TOKENS
    return PROMPT if like == SMOLLM2 else TOKENS[:12]


def to_plant_in(like, kind):
    return first_layers(model(like, kind), n_vocab=2048) if like == SMOLLM2 else model(like, kind)


def mean_kl(like, kind, engine, tokens):
    """Of the whole model, from the reference."""
    trace = record(model(like, kind), engine(1), tokens=tokens)
    with open_backend("reference", 1) as backend:
        right = run_whole(
            new_runner(model(like, kind), backend, len(trace.tokens), "f32"), trace.tokens, None
        )
    return kl_divergence(right, trace.tensors["logits"]).mean()


@cache
def sound_kl(like, kind):
    return mean_kl(like, kind, faults.Engine, prompt_for(like))


@cache
def sound_engine(like, kind):
    """Its reports count as false alarms if they fail."""
    file = to_plant_in(like, kind)
    trace = record(file, faults.Engine(1), tokens=prompt_for(like))
    for wanted in TRACES.values():
        report = diff(file, only(trace, wanted), threads=1)
        count((group_of(like), "nothing", "both"), like, kind, report, {})


def engine_fault(like, fault, kind):
    sound_engine(like, kind)
    file = to_plant_in(like, kind)
    tokens = prompt_for(like, fault)
    trace = record(file, fault.engine(1), tokens=tokens)
    for name, wanted in TRACES.items():
        if fault.op == "replay" and name != "full":  # the fault is in a tensor that this trace lacks
            continue
        report = diff(file, only(trace, wanted), threads=1)
        moved = report.agrees and mean_kl(like, kind, fault.engine, tokens) > 2 * sound_kl(like, kind)
        if moved and like == SMOLLM2:  # later layers may yet show it
            whole_trace = record(model(like, kind), fault.engine(1), tokens=tokens)
            report = diff(model(like, kind), only(whole_trace, wanted), threads=1)
        found = report.first_fault
        marks = {
            "AGREE, logits moved": moved,
            "right place": found and fault.name in (found.name, *(found.covers if name != "full" else ())),
            "right cause": fault.cause and any(fault.cause in cause for cause in report.causes),
        }
        count((group_of(like), "engine", name), fault.engine.__name__, kind, report, marks)


def file_fault(like, fault, kind):
    file = model(like, kind)
    source = model(like, "F16" if like == SMOLLM2 else "F32")
    if like == SMOLLM2:
        file = first_layers(file)
        source = first_layers(source)
    report = check_file(with_fault(fault, file), source, threads=1)
    found = report.first_fault
    marks = {
        "AGREE, logits moved": True,
        "right place": found and found.part == fault.part and fault.name in found.name,
        "right cause": found and fault.cause and fault.cause in report.verdict,
    }
    count((group_of(like), "file", ""), fault.plant.__name__, kind, report, marks)


def run(part, round_number):
    """Faults for llama go into SmolLM2. The tiny models get those that need another architecture."""
    is_real = part.startswith("smollm2")
    planted, plant = (FILE_FAULTS, file_fault) if part.endswith("files") else (faults.FAULTS, engine_fault)
    chosen = [fault for fault in planted if (fault.like == "llama") == is_real]
    for turn, fault in enumerate(chosen, round_number):
        plant(SMOLLM2 if is_real else fault.like, fault, FORMATS[turn % len(FORMATS)])


def main(words):
    if unknown := set(words) - {*PARTS, *ROUNDS}:
        sys.exit(f"{unknown.pop()} is not one of {', '.join(PARTS + ROUNDS)}")
    for round_number in [word for word in words if word in ROUNDS] or ROUNDS:
        for part in [word for word in words if word in PARTS] or PARTS:
            run(part, int(round_number))
    rows = [(*row, *(found[column] for column in COLUMNS)) for row, found in counts.items()]
    print(Table("", ("model", "fault", "trace", *COLUMNS), rows))


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main(sys.argv[1:])
