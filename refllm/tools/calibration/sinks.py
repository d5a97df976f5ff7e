"""Attention sinks: the few tokens, usually a text's first, whose activations are many times the others'.

In a plain sum over tokens they hide everything else. But every later token attends to them, and the last
layers must cancel their massive activations almost exactly, so they cannot be left out either.
"""

import numpy as np

_MASSIVE = 25  # times the median token's sum of squares


def find_sinks(activations: np.ndarray) -> np.ndarray:
    """[T, ...] -> bool [T]"""
    squares = np.square(activations).reshape(len(activations), -1).sum(axis=1)
    return squares > _MASSIVE * np.median(squares)
