"""How a sentence-transformers checkpoint turns the hidden states of a text into one embedding."""

import re

from refllm.convert.checkpoint import Checkpoint
from refllm.errors import UnsupportedError
from refllm.models.config import POOLINGS

_OLD_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}


def convert_pooling(checkpoint: Checkpoint) -> dict[str, int]:
    """The `pooling_type` key, if the checkpoint names a pooling."""
    folder = "1_Pooling"
    for step in checkpoint.settings("modules.json", list_key="modules").sections("modules"):
        if (kind := step.get("type", str).rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            raise UnsupportedError(f"{step.source}: refllm cannot convert a {kind} module")
        if kind == "Pooling" and re.fullmatch(r"\w+", step.get("path", str, "")):
            folder = step.get("path", str)
    settings = checkpoint.settings(f"{folder}/config.json")
    if not settings.values:
        return {}
    flagged = [
        key.removeprefix("pooling_mode_") for key, on in settings.values.items() if "mode_" in key and on
    ]
    mode = settings.get("pooling_mode", str, " and ".join(flagged))
    if (name := _OLD_FLAGS.get(mode, mode)) not in POOLINGS:
        raise UnsupportedError(f"{settings.source}: refllm cannot convert the pooling {mode!r:.60}")
    return {"pooling_type": POOLINGS.index(name)}
