"""Find the first tensor where another engine disagrees with the float reference.

Errors pile up from layer to layer, so two sound engines end far apart, and a small fault hides in the gap.
Each op is therefore judged alone: `judge` recomputes it from the other engine's own inputs, which a `Trace`
holds. llama.cpp has no counterpart; its `llama-eval-callback` prints tensors and leaves the rest to you.

`rounding` says what is allowed where a trace has gaps, and `causes` tries the usual `mistakes` on a fault.
`file_check` compares a file with its source instead, and `huggingface` with the original in transformers.
"""

from refllm.tools.diff.comparison import diff, record
from refllm.tools.diff.encoder import EncoderReport, diff_encoder
from refllm.tools.diff.file_check import check_file
from refllm.tools.diff.file_report import FileCheck, FileReport
from refllm.tools.diff.report import Check, Report
from refllm.tools.diff.tolerances import TOLERANCES
from refllm.tools.diff.trace import Trace
from refllm.tools.diff.tracer import Tracer

__all__ = [
    "TOLERANCES",
    "Check",
    "EncoderReport",
    "FileCheck",
    "FileReport",
    "Report",
    "Trace",
    "Tracer",
    "check_file",
    "diff",
    "diff_encoder",
    "record",
]
