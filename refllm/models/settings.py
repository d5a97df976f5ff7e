"""The metadata keys under a file's architecture, such as `llama.block_count`, with range checks."""

import math
from typing import Any

import numpy as np

from refllm.errors import ModelFileError
from refllm.files import ModelFile


class Settings:
    def __init__(self, file: ModelFile, section: str | None = None) -> None:
        self.file = file
        self.prefix = (section or file.get("general.architecture", str)) + "."

    def get(self, key: str, kind: type, *default: Any) -> Any:
        """The value, which must exist unless a default is given."""
        return self.file.get(self.prefix + key, kind, *default)

    def count(self, key: str, *default: int, at_least: int = 1, at_most: int = 2**31 - 1) -> int:
        value = self.get(key, int, *default)
        if not at_least <= value <= at_most:
            raise ModelFileError(
                f"{self.prefix}{key} is {value}; it must be between {at_least} and {at_most}"
            )
        return int(value)

    def number(self, key: str, *default: float) -> float:
        value = self.get(key, float, *default)
        if not 0 <= value < math.inf:
            raise ModelFileError(f"{self.prefix}{key} is {value}; it must be finite and not negative")
        return float(value)

    def flagged_layers(self, key: str, n_layers: int) -> frozenset[int] | None:
        """The layers for which the key is true, if it holds a flag for each."""
        flags = self.file.metadata.get(self.prefix + key)
        if isinstance(flags, bool):
            flags = np.full(n_layers, flags)
        if not isinstance(flags, np.ndarray):
            return None
        if len(flags) < n_layers:
            raise ModelFileError(f"{self.prefix}{key} has {len(flags)} entries for {n_layers} layers")
        return frozenset(np.flatnonzero(flags[:n_layers]).tolist())
