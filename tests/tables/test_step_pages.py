import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from laggard.kernels.parsing.delta_packing import decode_deltas
from laggard.lake.step_files import encode_steps
from laggard.lake.step_pages import read_floats


@pytest.fixture(autouse=True)
def decode_even_few_values(monkeypatch):
    monkeypatch.setattr("laggard.lake.step_pages.MIN_VALUES", 1)


def encoded(folder, values):
    return encode_steps(pl.DataFrame({"work_ns": values}).with_row_index("step"), folder)


def read(path):
    with pa.OSFile(str(path)) as source:
        file = pq.ParquetFile(path, page_checksum_verification=True)
        return read_floats(file, source, list(range(file.num_row_groups)), "work_ns")


@pytest.mark.parametrize("count", [1, 2, 65, 257, 1000, 2**17 + 3])
def test_every_width_decodes_without_pyarrow(tmp_path, monkeypatch, count):
    monkeypatch.setattr("laggard.lake.step_pages._copy", None)
    rng = np.random.default_rng(count)
    for bits in range(64) if count == 1000 else (0, 25, 63):
        values = rng.integers(-(2**bits), 2**bits - 1, count)
        np.testing.assert_array_equal(read(encoded(tmp_path, values)), values.astype(float))


def test_nulls_and_other_encodings_are_left_to_pyarrow(tmp_path):
    np.testing.assert_array_equal(read(encoded(tmp_path, [1, None, 3])), [1, np.nan, 3])
    pq.write_table(pa.table({"work_ns": [4, 5]}), tmp_path / "plain", compression="zstd")
    assert read(tmp_path / "plain").tolist() == [4, 5]


def test_a_flipped_bit_is_never_a_wrong_value(tmp_path):
    values = np.random.default_rng(0).integers(0, 10**9, 40)
    path = encoded(tmp_path, values)
    chunk = pq.read_metadata(path).row_group(0).column(4)
    content, refused = path.read_bytes(), 0
    for offset in range(chunk.total_compressed_size):
        damaged = bytearray(content)
        damaged[chunk.data_page_offset + offset] ^= 1 << offset % 8
        path.write_bytes(damaged)
        try:
            assert read(path).tolist() == values.tolist()
        except (OSError, pa.ArrowException):
            refused += 1
    assert refused > 150


def test_malformed_bytes_are_refused():
    # Blocks of 128 in 4 miniblocks; 3 values from 7, rising by 1 plus two-bit excesses of 2 and 1.
    page = np.array([0x80, 1, 4, 3, 14, 2, 2, 0, 0, 0, 0b0110], np.uint8)
    page.flags.writeable, out = False, np.empty(3)
    assert decode_deltas(page, out) and out.tolist() == [7, 10, 12]
    assert not any(decode_deltas(page[:stop], out) for stop in range(len(page)))
    assert not decode_deltas(page, np.empty(4))
