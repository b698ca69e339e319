"""Shared by formats in which spans have names and little else."""

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.graph import span_nesting
from laggard.readers.spans import Communications, Kind
from laggard.readers.traces.events import Integers


def number_steps(
    kind: NDArray[np.int8], step: Integers, start: Integers, duration: Integers
) -> None:
    """Keep the outermost spans named like steps, and count them if they carry no numbers."""
    named = kind == Kind.STEP
    numbered = named & (step >= 0)
    role = (numbered if numbered.any() else named).astype(np.int8) * np.int8(span_nesting.CANDIDATE)
    steps = span_nesting.outermost(role, np.zeros(len(kind), np.int32), start, duration)
    kind[named] = Kind.ANNOTATION
    kind[steps] = Kind.STEP
    if not numbered.any():
        step[steps] = np.arange(len(steps))


def bare_communications(rows: Integers, op: NDArray[np.int8]) -> Communications:
    """Communications of which only the operation is known."""
    return Communications(
        span=rows,
        op=op,
        group=np.full(len(rows), -1, np.int32),
        bytes=np.full(len(rows), -1, np.int64),
        seq=np.full(len(rows), -1, np.int64),
        peer=np.full(len(rows), -1, np.int32),
    )
