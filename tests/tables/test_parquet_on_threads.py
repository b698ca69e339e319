"""Several threads decode one Parquet file, and none may disturb another's reading."""

import gzip

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from laggard.readers import parquet
from laggard.readers.files import InputFile

GROUPS, ROWS = 2000, 64


@pytest.mark.parametrize("name", ["table.parquet", "table.parquet.gz"])
def test_many_row_groups_are_read_exactly(tmp_path, monkeypatch, name):
    monkeypatch.setenv("LAGGARD_THREADS", "8")
    monkeypatch.setattr(parquet, "_BATCH_ROWS", ROWS)
    table = pl.DataFrame(np.random.default_rng(0).random((GROUPS * ROWS, 4)))
    path = tmp_path / name
    table.write_parquet(path, row_group_size=ROWS, compression="uncompressed")
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
    file = InputFile(path)

    with parquet.open_parquet(file) as source:
        batches = list(parquet.parquet_batches(file, source, table.columns))

    assert pl.DataFrame(pa.Table.from_batches(batches)).equals(table)
