"""Codebooks: the lookup tables that some formats' codes index. Counterpart: the tables of ggml-common.h."""

from functools import cache

import numpy as np

from refllm.errors import UnsupportedError

__all__ = ["FP4_VALUES", "IQ4_NL_VALUES", "grid"]

# Close together near zero, where most weights are.
IQ4_NL_VALUES = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
IQ4_NL_MIDPOINTS = (IQ4_NL_VALUES[:-1].astype(np.float32) + IQ4_NL_VALUES[1:]) / 2

# The 4-bit floats (sign, 2 exponent bits, 1 fraction bit), doubled to make them integers.
FP4_VALUES = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)

_GRID_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def grid(name: str) -> np.ndarray:
    """The runs of weights that an IQ1, IQ2 or IQ3 format chooses from: int8 [entries, 4 or 8].

    They were picked by how often they occur in real models. No formula gives them, so they come from
    the gguf package.
    """
    if name.upper() not in _GRID_FORMATS:
        raise UnsupportedError(f"{name} has no grid; these do: {', '.join(_GRID_FORMATS)}")
    from gguf import quants

    owner = getattr(quants, name.upper())
    owner.init_grid()
    return np.asarray(owner.grid).reshape(owner.grid_shape).astype(np.int8)
