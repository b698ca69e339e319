"""Skew: how far the largest sample of each row lies above its median."""

import warnings
from typing import NamedTuple

import numpy as np

from laggard.kernels.arguments import Array, as_rows


class Skew(NamedTuple):
    """Arrays shaped like the input without its last axis."""

    skew: Array
    median: Array
    max: Array
    argmax: Array


def skew(x: Array, *, device: str = "auto") -> Skew:
    """Max minus median along the last axis. A row with no samples gives NaN and argmax -1."""
    rows, shape = as_rows(x, "x")
    with warnings.catch_warnings(action="ignore"):
        median, top = np.nanmedian(rows, axis=1), np.nanmax(rows, axis=1)
    argmax = np.where(top == top, (rows == top[:, None]).argmax(axis=1), -1)
    return Skew(*(part.reshape(shape[:-1]) for part in (top - median, median, top, argmax)))
