"""The scalars of a TensorBoard event file. Field numbers are those of TensorFlow's event.proto."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import polars as pl

from laggard import limits
from laggard.kernels.parsing import checked_records
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile, TruncatedError
from laggard.readers.protobuf import (
    ABSENT,
    PADDING,
    Integers,
    Messages,
    double,
    nested,
    number,
    single,
)
from laggard.units import counted

_BLOCK_BYTES = 4 * 2**20
_FLOAT, _DOUBLE = 1, 2


def read_scalars(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    """Frames of `wall_s`, `step`, `tag` and `value`, in the order written."""
    pending, damaged, table = bytearray(), 0, checked_records.crc_table()
    for block in _blocks(file):
        pending += block
        data = np.frombuffer(pending + bytes(PADDING), np.uint8)
        spans = np.empty(len(pending) // checked_records.FRAME_BYTES, np.int64)
        count, skipped, end = checked_records.find_records(
            data, len(pending), limits.MAX_RECORD_BYTES, table, spans
        )
        damaged += skipped
        del pending[:end]
        messages = Messages(data, file.name, "TensorBoard event", most=len(data) // 8)
        yield _scalars(messages, spans[:count])
    if damaged:
        context.warn(file, f"skipped {counted(damaged, 'byte')} of damaged or oversized records")
    if pending:
        context.warn(file, f"it ends in a half-written record of {counted(len(pending), 'byte')}")


def _blocks(file: InputFile) -> Iterator[bytes]:
    # A cut shows in the records too.
    with suppress(TruncatedError):
        yield from file.blocks(_BLOCK_BYTES)


def _scalars(messages: Messages, events: Integers) -> pl.DataFrame:
    wall, step, summary = messages.fields(events, double(1), number(2), nested(5))
    values, event = messages.repeated(summary, nested(1))
    tag, tensor = messages.fields(values, nested(1), nested(8))
    simple = messages.fields(values, single(2), default=ABSENT)[0]
    # Bits that are no number become NaN, and are dropped.
    with np.errstate(invalid="ignore"):
        value = simple.astype(np.uint32).view(np.float32).astype(np.float64)
        value[simple == ABSENT] = _lone_numbers(messages, tensor[simple == ABSENT])
    codes = messages.codes(tag)
    columns = {
        "wall_s": wall.view(np.float64)[event],
        "step": step[event],
        "tag": pl.Series(messages.texts(), dtype=pl.String).gather(codes),
        "value": value,
    }
    return pl.DataFrame(columns).filter(pl.col("value").is_not_nan())


def _lone_numbers(messages: Messages, tensors: Integers) -> np.ndarray:
    """TensorFlow 2 writes a scalar as a tensor, in raw bytes or in a list of one. Else NaN."""
    kind, *contents = messages.fields(tensors, number(1), nested(4), nested(5), nested(6))
    place = np.max(contents, axis=0)
    start, length = place >> 32, (place & 0xFFFFFFFF) - (place >> 32)
    numbers = np.full(len(tensors), np.nan)
    for code, dtype in ((_FLOAT, np.dtype("<f4")), (_DOUBLE, np.dtype("<f8"))):
        rows = np.flatnonzero((kind == code) & (length == dtype.itemsize))
        numbers[rows] = messages.data[start[rows, None] + np.arange(dtype.itemsize)].view(dtype)[
            :, 0
        ]
    return numbers
