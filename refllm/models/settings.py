"""The metadata keys under a file's architecture, such as `llama.block_count`, with range checks."""

import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from refllm.errors import ModelFileError
from refllm.files import ModelFile

logger = logging.getLogger(__name__)

MAX_COUNT = 2**31 - 1
# Converters write these into files of any architecture. Unless one reads them, llama.cpp ignores them too.
IGNORED_KEYS = frozenset(
    {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"}
    | {"classifier.output_labels", "classifier.pooling_type", "classifier.activation", "embedding_length_out"}
    | {f"dense_{number}_feat_{side}" for number in (2, 3) for side in ("in", "out")}  # the shapes say it too
    | {
        f"rope.scaling.yarn_{key}"
        for key in ("attn_factor", "beta_fast", "beta_slow", "ext_factor", "truncate")
    }
)


class Settings:
    def __init__(self, file: ModelFile, section: str | None = None) -> None:
        self.file = file
        self.prefix = (section or file.get("general.architecture", str)) + "."

    def get(self, key: str, kind: type, *default: Any) -> Any:
        """The value, which must exist unless a default is given."""
        return self.file.get(self.prefix + key, kind, *default)

    def has(self, key: str) -> bool:
        return self.prefix + key in self.file.metadata

    def count(self, key: str, *default: int, at_least: int = 1, at_most: int = MAX_COUNT) -> int:
        return self._in_range(key, self.get(key, int, *default), at_least, at_most)

    def counts(
        self, key: str, *default: Sequence[int], at_least: int = 1, at_most: int = MAX_COUNT
    ) -> Sequence[int]:
        """A count for each layer, from a key that holds either one for all of them or an array."""
        n_layers = self.count("block_count") - self.get("nextn_predict_layers", int, 0)
        value = self.get(key, object, None)
        if value is None and default:
            return default[0]
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            return [self._in_range(key, n, at_least, at_most) for n in self._first(key, value, n_layers)]
        return [self.count(key, at_least=at_least, at_most=at_most)] * n_layers

    def number(self, key: str, *default: float) -> float:
        value = self.get(key, float, *default)
        if not 0 <= value < math.inf:
            raise ModelFileError(f"{self.prefix}{key} is {value}; it must be finite and not negative")
        return float(value)

    def flagged_layers(self, key: str, n_layers: int) -> frozenset[int] | None:
        """The layers for which the key is true, if it holds a flag for each."""
        flags = self.get(key, object, None)
        if isinstance(flags, bool):
            flags = np.full(n_layers, flags)
        if not isinstance(flags, np.ndarray):
            return None
        return frozenset(np.flatnonzero(self._first(key, flags, n_layers)).tolist())

    def warn_of_unread_keys(self, ignored: Collection[str] = ()) -> None:
        """A key that nothing read may change the maths, and the text would still be fluent."""
        known = self.file.keys_read | {self.prefix + key for key in IGNORED_KEYS.union(ignored)}
        if unread := [key for key in self.file.metadata if key.startswith(self.prefix) and key not in known]:
            logger.warning("%s has keys that refllm ignores: %s", self.file.path, ", ".join(unread))
            self.file.keys_read |= set(unread)  # once is enough, though each range of layers is loaded apart

    def _first(self, key: str, values: np.ndarray, n_layers: int) -> np.ndarray:
        if len(values) < n_layers:
            raise ModelFileError(f"{self.prefix}{key} has {len(values)} entries for {n_layers} layers")
        return values[:n_layers]

    def _in_range(self, key: str, value: int, at_least: int, at_most: int) -> int:
        if not at_least <= value <= at_most:
            raise ModelFileError(
                f"{self.prefix}{key} is {value}; it must be between {at_least} and {at_most}"
            )
        return int(value)
