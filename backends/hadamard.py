"""A randomized Hadamard rotation: random signs, then the Walsh-Hadamard transform of each block of values.

It is orthogonal, and spreads an outlier over its block. So a matrix that is stored rotated quantizes better,
and gives the same product if its input is rotated too. Counterpart: llama.cpp's `build_hadamard_input`.
"""

from dataclasses import dataclass

import numpy as np

from refllm.errors import InvalidInputError

MAX_BLOCK_SIZE = 8192


@dataclass(frozen=True, eq=False)
class Hadamard:
    block_size: int
    signs: np.ndarray  # float32 [width], each 1 or -1
    order: np.ndarray  # int32 [width]: a permutation of the input, which comes first

    def __post_init__(self) -> None:
        size, width = self.block_size, len(self.signs)
        if not 0 < size <= MAX_BLOCK_SIZE or size & (size - 1) or width % size:
            raise InvalidInputError(
                f"the block size is {size}; it must be a power of two, up to {MAX_BLOCK_SIZE}, "
                f"that divides {width}"
            )
        if not np.array_equal(np.sort(self.order), np.arange(width)):
            raise InvalidInputError(f"the order is not a permutation of {width} values")

    def rotate(self, x: np.ndarray) -> np.ndarray:
        if x.shape[-1] != len(self.signs):
            raise InvalidInputError(f"a rotation of {len(self.signs)} values cannot take {x.shape[-1]}")
        return walsh_hadamard(x[..., self.order] * self.signs, self.block_size)

    def rotate_back(self, y: np.ndarray) -> np.ndarray:
        return (walsh_hadamard(y, self.block_size) * self.signs)[..., np.argsort(self.order)]


def walsh_hadamard(x: np.ndarray, block_size: int) -> np.ndarray:
    """Each block times the normalized Sylvester matrix, which is its own inverse, in log2(size) steps."""
    y = x * np.float32(block_size**-0.5)
    for step in range(block_size.bit_length() - 1):
        first, second = y.reshape(-1, 2, 1 << step).swapaxes(0, 1)
        y = np.stack([first + second, first - second], axis=1)
    return y.reshape(x.shape)
