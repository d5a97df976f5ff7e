"""Stored results of the two oracles: a folder for each, with a file for each model.

Separate files let two branches add or regenerate architectures without a conflict.
"""

from pathlib import Path

import numpy as np


def load_results(oracle, model):
    with np.load(_path(oracle, model)) as arrays:
        return dict(arrays)


def save_results(oracle, model, arrays):
    np.savez_compressed(_path(oracle, model), **arrays)


def _path(oracle, model):
    return Path(__file__).with_name(f"{oracle}_results") / f"{model}.npz"
