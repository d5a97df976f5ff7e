"""How an image's tokens attend to each other in the text model."""

from enum import Enum, auto

import numpy as np

from refllm.backends import Batch


class Mask(Enum):
    CAUSAL = auto()
    BIDIRECTIONAL = auto()  # Gemma 3
    BIDIRECTIONAL_IN_WINDOWS = auto()  # Gemma 4, whose layers of full attention stay causal


class WindowsSeeAhead(Batch):
    """A batch that is not `causal`, except in layers without a sliding window."""

    def key_ranges(self, window: int = 0) -> np.ndarray:
        ranges = super().key_ranges(window)
        if not window:
            ranges[:, 1] = self.indices + 1
        return ranges


IMAGE_BATCHES: dict[Mask, type[Batch]] = {
    Mask.BIDIRECTIONAL: Batch,
    Mask.BIDIRECTIONAL_IN_WINDOWS: WindowsSeeAhead,
}
