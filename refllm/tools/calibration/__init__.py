"""Quantizing with the help of text. llama.cpp has no counterpart.

`text` gets the text, `hessians` runs it through the model for error feedback, and `budget` chooses each
tensor's format by its `sensitivity`. `calibrator` puts them together for `refllm.tools.quantize`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from refllm.engine.sampling import check_number

MIN_TOKENS = 512
MAX_TOKENS = 2**20


@dataclass(frozen=True, kw_only=True)
class Calibration:
    text: str | None = None  # by default, it is sampled from the model
    n_tokens: int | None = None  # by default 1.5 for each input of the widest matrix, from 8,192 to 32,768
    progress: Callable[[str, int, int], None] = lambda step, done, total: None

    def __post_init__(self) -> None:
        if self.n_tokens is not None:
            check_number("the calibration tokens", self.n_tokens, whole=True, low=MIN_TOKENS, high=MAX_TOKENS)
