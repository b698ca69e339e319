"""How the `steps` table is laid out: plain Parquet, arranged to be read as matrices.

Rows are sorted by step and rank, no step is split between row groups, and files cover disjoint
ranges of steps. A reader can then tell from a row group's statistics that it is a full matrix, and
skip its `rank` and `step` columns.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import polars as pl
import pyarrow.parquet as pq

from laggard.lake.snapshot import frame_schema
from laggard.lake.tables import TABLES
from laggard.lake.writer import Writer

# A column of one row group stays in the processor's cache from decoding to the kernel.
GROUP_ROWS = 2**19
# A file is the unit that a later piece of the run may have to rewrite.
FILE_ROWS = 2**21


def write_steps(writer: Writer, frame: pl.DataFrame) -> None:
    """Makes `frame`, in any order, the job's whole `steps` table."""
    writer.drop("steps")
    frame = frame.sort("step", "rank")
    for part in _whole_steps(frame, FILE_ROWS):
        writer.adopt("steps", encode_steps(part, writer.scratch))


def encode_steps(frame: pl.DataFrame, folder: Path) -> Path:
    """Writes rows sorted by step and rank as one new file. Missing columns are null."""
    path = folder / f"steps-{uuid.uuid4().hex}.parquet"
    encode_steps_to(path, frame)
    return path


def encode_steps_to(sink: Path | BinaryIO, frame: pl.DataFrame) -> None:
    # Timings are noise around a level. Packed deltas were as small as any encoding tried, and
    # decoded several times faster than zstd over plain values, which is Parquet's default.
    with pq.ParquetWriter(
        sink,
        TABLES["steps"].schema,
        compression="zstd",
        # Positive levels add Huffman coding, which gains little on packed noise and is slow.
        compression_level=-1,
        use_dictionary=False,
        column_encoding="DELTA_BINARY_PACKED",
        write_batch_size=2**14,
        data_page_version="2.0",
        max_rows_per_page=2**17,
        data_page_size=2**21,
        write_page_checksum=True,
    ) as file:
        for group in _whole_steps(frame, GROUP_ROWS):
            file.write_table(with_step_schema(group).to_arrow(), row_group_size=group.height)


def with_step_schema(frame: pl.DataFrame) -> pl.DataFrame:
    """The columns of `steps`, null where `frame` lacks them, and no others."""
    return frame.select(
        (pl.col(name) if name in frame else pl.lit(None)).cast(dtype).alias(name)
        for name, dtype in frame_schema("steps").items()
    )


def _whole_steps(frame: pl.DataFrame, rows: int) -> Iterator[pl.DataFrame]:
    """Slices of at most `rows` rows, or of one step if that is larger."""
    steps, start = frame["step"].to_numpy(), 0
    while start < len(steps):
        end = len(steps)
        if start + rows < end:
            end = int(steps.searchsorted(steps[start + rows]))
            if end == start:
                end = int(steps.searchsorted(steps[start], "right"))
        yield frame[start:end]
        start = end
