"""A progress bar for long transfers, shown only on a terminal."""

import logging
from typing import Any


def progress_bar(label: str, total: int | None) -> Any:
    """Counts bytes. It is drawn if stderr is a terminal and refllm's log is at INFO, as in the CLI."""
    from tqdm import tqdm

    hidden = None if logging.getLogger(__name__).isEnabledFor(logging.INFO) else True
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, disable=hidden)
