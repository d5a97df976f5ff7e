"""Plant every fault, and count what `refllm diff` makes of them. It prints the table in docs/diff.md.

python -m tests.diff.benchmark [tiny] [files] [smollm2]
"""

import sys
import tempfile
from collections import Counter, defaultdict
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np

from refllm.quant.display import Table
from refllm.tools.diff import check_file, diff, record
from refllm.tools.quantize import quantize_model
from refllm.tools.synthetic import write_tiny_model
from tests.diff import faults
from tests.diff.file_faults import FILE_FAULTS, write_faulty
from tests.diff.test_verdicts import TOKENS, only
from tests.real_models import smollm2

FORMATS = ("F16", "Q8_0", "Q4_K_M")
TRACES = {"full": lambda name: True, "layers": lambda name: name.endswith((".out", "logits"))}
COLUMNS = ("runs", "DIFFER", "warned", "AGREE", "AGREE, logits moved", "right place", "right cause")
NEED_A_LONG_PROMPT = (faults.LosesACachedToken, faults.WindowOneTooWide)
TINY_ONLY = (faults.LosesACachedToken, faults.UnpermutedQueriesAndKeys)

counts = defaultdict(Counter)
scratch = tempfile.TemporaryDirectory()


@cache
def model(like, kind):
    path = Path(scratch.name) / f"{like}-{kind}.gguf"
    if like == "smollm2" and kind != "Q4_K_M":
        return smollm2(kind)
    if kind == "F32":
        write_tiny_model(path, like)
    else:
        quantize_model(model(like, "F16" if like == "smollm2" else "F32"), path, kind, threads=1)
    return path


def reports(path, engine, options):
    trace = record(path, engine(1), threads=1, **options)
    return {name: diff(path, only(trace, wanted), threads=1) for name, wanted in TRACES.items()}


@cache
def sound_kl(group, like, kind):
    """What the sound engine's rounding does to the logits. Its reports count as false alarms if they fail."""
    found = reports(model(like, kind), faults.Engine, options_for(like, None))
    for report in found.values():
        count((group, "none", "both"), like, kind, report, {})
    return found["full"].kl.mean()


def options_for(like, engine):
    if like == "smollm2":
        return {"prompt": "The best way to learn a language is"}
    return {"tokens": TOKENS if engine in NEED_A_LONG_PROMPT else TOKENS[:12]}


def count(row, name, kind, report, marks):
    outcome = (
        "warned" if report.verdict.startswith(("INCONCLUSIVE", "AGREE,")) else report.verdict.split(":")[0]
    )
    marks = {"runs": True, outcome: True, **marks}
    marks["AGREE, logits moved"] = outcome == "AGREE" and marks.get("AGREE, logits moved")
    counts[row].update(key for key, mark in marks.items() if mark)
    print(
        *row,
        name,
        kind,
        [key for key, mark in marks.items() if mark],
        getattr(report, "causes", ""),
        flush=True,
    )


def engine_fault(group, like, fault, kind):
    rounding = sound_kl(group, like, kind)
    for name, report in reports(model(like, kind), fault.engine, options_for(like, fault.engine)).items():
        found = report.first_fault
        replayed = fault.op == "replay" and name != "full"  # the fault is in a tensor that this trace lacks
        if not replayed:
            marks = {
                "AGREE, logits moved": report.kl.mean() > 2 * rounding,
                "right place": found
                and fault.name in ((found.name, *found.covers) if name != "full" else (found.name,)),
                "right cause": fault.cause and any(fault.cause in cause for cause in report.causes),
            }
            count((group, "engine", name), fault.engine.__name__, kind, report, marks)


def file_fault(group, like, fault, kind):
    source = model(like, "F16" if like == "smollm2" else "F32")
    path = write_faulty(fault, model(like, kind), Path(scratch.name) / "faulty.gguf")
    report = check_file(path, source, threads=1)
    found = report.first_fault
    marks = {
        "AGREE, logits moved": True,
        "right place": found and found.part == fault.part and fault.name in found.name,
        "right cause": found and fault.cause and fault.cause in report.verdict,
    }
    count((group, "file", ""), fault.plant.__name__, kind, report, marks)


def main(parts):
    for kind in FORMATS:
        for fault in faults.FAULTS if "tiny" in parts else ():
            engine_fault("tiny", fault.like, fault, kind)
        for fault in FILE_FAULTS if "files" in parts else ():
            file_fault("tiny", fault.like, fault, kind)
    if "smollm2" in parts:  # each fault in one format, in turn
        real = [fault for fault in faults.FAULTS if fault.like == "llama" and fault.engine not in TINY_ONLY]
        for fault, kind in zip(real, cycle(FORMATS)):
            engine_fault("SmolLM2", "smollm2", fault, kind)
    rows = [(*row, *(found[column] for column in COLUMNS)) for row, found in counts.items()]
    print(Table("", ("model", "fault", "trace", *COLUMNS), rows))


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main(sys.argv[1:] or ("tiny", "files", "smollm2"))
