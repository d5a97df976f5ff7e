"""What several notebooks need and none is about: the models, some text, a stopwatch and a folder."""

import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from refllm.backends import Backend, open_backend
from refllm.convert import resolve_model, resolve_projector
from refllm.engine.runner import Runner
from refllm.files import ModelFile
from refllm.models import load_model

# Without ipywidgets a download's progress bar is plain text, which is no cause for a warning.
warnings.filterwarnings("ignore", "IProgress not found")

_FOLDER = TemporaryDirectory(
    ignore_cleanup_errors=True
)  # here, so that running a cell again cannot remove it

SAMPLE = (
    "Bread needs only flour, water, salt and time. The baker mixes them in the evening and leaves the bowl "
    "by the window, where the yeast feeds on the flour and fills the dough with gas. By morning it has "
    "doubled in size. She folds it twice, shapes it into a ball, and lets it rest while the oven heats up. "
    "In the first ten minutes of baking the loaf rises once more, and then the crust begins to turn brown."
    "\n\n"
    "A river changes as it runs from the mountains to the sea. Near its source it is narrow and fast, and it "
    "cuts a deep valley into the rock. Further down it slows, winds across the plain, and drops the sand "
    "that it has carried for hundreds of miles. Many of the oldest cities in the world were built on this "
    "rich soil, because farmers there could grow more food than they needed for themselves."
)


def smollm2(type_name: str = "Q8_0") -> Path:
    """The model's file, as F16 or Q8_0. Both are made from the same download."""
    return resolve_model(repo=f"HuggingFaceTB/SmolLM2-135M-Instruct:{type_name}")


def smolvlm() -> tuple[Path, Path]:
    """The files of a model that sees: its text model and its projector."""
    repo = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
    return resolve_model(repo=repo), resolve_projector(repo=repo)


def scratch(name: str) -> Path:
    """A place for a file, which lasts until the notebook's kernel ends."""
    return Path(_FOLDER.name) / name


def logits_of(file: ModelFile, tokens: Sequence[int], backend: Backend | None = None) -> np.ndarray:
    """The logits after each token, by default from the plain NumPy backend. -> [T, V]"""
    with Runner(load_model(file, backend or open_backend("reference", 1)), n_ctx=len(tokens)) as runner:
        return runner.logits(tokens)


def seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """The fastest of several runs, which leaves out compiling and most disturbances."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)
