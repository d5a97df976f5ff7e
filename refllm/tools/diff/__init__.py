"""Find the first tensor where another engine disagrees with the float reference.

Errors pile up from layer to layer, so two sound engines end far apart, and a small fault hides in the gap.
Each op is therefore judged alone: `judge` recomputes it from the other engine's own inputs, which a `Trace`
holds. llama.cpp has no counterpart; its `llama-eval-callback` prints tensors and leaves the rest to you.
"""

from refllm.tools.diff.comparison import diff, record
from refllm.tools.diff.report import Check, Report
from refllm.tools.diff.tolerances import TOLERANCES
from refllm.tools.diff.trace import Trace

__all__ = ["TOLERANCES", "Check", "Report", "Trace", "diff", "record"]
