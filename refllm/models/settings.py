"""The metadata keys under a file's architecture, such as `llama.block_count`, with range checks."""

import math
from typing import Any

from refllm.errors import ModelFileError
from refllm.files import ModelFile


class Settings:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.prefix = file.get("general.architecture", str) + "."

    def get(self, key: str, kind: type, *default: Any) -> Any:
        """The value, which must exist unless a default is given."""
        return self.file.get(self.prefix + key, kind, *default)

    def count(self, key: str, *default: int, at_most: int = 2**31 - 1) -> int:
        value = self.get(key, int, *default)
        if not 1 <= value <= at_most:
            raise ModelFileError(f"{self.prefix}{key} is {value}; it must be between 1 and {at_most}")
        return int(value)

    def number(self, key: str, *default: float) -> float:
        value = self.get(key, float, *default)
        if not 0 <= value < math.inf:
            raise ModelFileError(f"{self.prefix}{key} is {value}; it must be finite and not negative")
        return float(value)
