"""Reads one column of `steps` as float64, decoding the pages that `step_files` writes itself.

PyArrow takes about twice as long over them. Whatever is unusual, damage included, is left
to PyArrow, so its errors are the only ones a user sees.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import isal_zlib
from numpy.typing import NDArray

from laggard.kernels.primitives.arguments import frozen

# Fewer values do not repay loading the compiled decoder.
MIN_VALUES = 2**18
# Numbers that Parquet assigns: an encoding, the fields of a page header and of its details for a
# version 2 data page, and Thrift's types.
_DELTA_BINARY_PACKED = 5
_SIZE, _STORED_SIZE, _CHECKSUM, _DETAILS = 2, 3, 4, 8
_VALUES, _ENCODING, _NULL_MARKS_SIZE, _IS_COMPRESSED = 1, 4, 5, 7
_TRUE, _FALSE, _BINARY, _STRUCT = 1, 2, 8, 12
_INTEGERS = (4, 5, 6)


def read_floats(
    file: pq.ParquetFile, source: Any, groups: list[int], name: str
) -> NDArray[np.float64]:
    """The column in those row groups, NaN for null. `source` is the file's seekable bytes."""
    column = file.schema_arrow.get_field_index(name)
    chunks = [file.metadata.row_group(group).column(column) for group in groups]
    # Arrow's pool keeps freed memory, where NumPy's would come back as page faults.
    out = np.frombuffer(pa.allocate_buffer(8 * sum(chunk.num_values for chunk in chunks)))
    start = 0
    for group, chunk in zip(groups, chunks, strict=True):
        part, start = out[start : start + chunk.num_values], start + chunk.num_values
        nulls = chunk.statistics.null_count if chunk.is_stats_set else None
        if nulls == len(part):
            part.fill(np.nan)
        elif nulls != 0 or not _decode_chunk(source, chunk, part):
            _copy(file.read_row_group(group, [name], use_threads=False).column(0), part)
    return out


def read_integers(file: pq.ParquetFile, groups: list[int], name: str) -> NDArray[np.int64]:
    """A column without nulls."""
    column = file.read_row_groups(groups, [name], use_threads=False).column(0)
    out = np.empty(len(column), np.int64)
    _copy(column, out)
    return out


def _copy(column: pa.ChunkedArray, out: NDArray[Any]) -> None:
    # By way of the buffers, since `to_numpy` imports pandas wherever that is installed.
    start = 0
    for array in column.chunks:
        valid, data = array.buffers()
        rows, part = slice(array.offset, array.offset + len(array)), out[start : start + len(array)]
        part[:] = np.frombuffer(data, f"i{array.type.byte_width}", rows.stop)[rows]
        if array.null_count:
            bits = np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")
            part[bits[rows] == 0] = np.nan
        start += len(array)


def _decode_chunk(source: Any, chunk: Any, out: NDArray[np.float64]) -> bool:
    usual = (chunk.physical_type, chunk.compression) == ("INT64", "ZSTD")
    if len(out) < MIN_VALUES or not usual or "DELTA_BINARY_PACKED" not in chunk.encodings:
        return False
    source.seek(chunk.data_page_offset)
    read = getattr(source, "read_buffer", source.read)
    pages, done = memoryview(read(chunk.total_compressed_size)).cast("B"), 0
    try:
        while done < len(out):
            header, size = _struct(pages, 0)
            body, pages = (
                pages[size : size + header[_STORED_SIZE]],
                pages[size + header[_STORED_SIZE] :],
            )
            count = header[_DETAILS][_VALUES]
            if not _decode_page(header, body, out[done : done + count]):
                return False
            done += count
    except (LookupError, TypeError, ValueError, OSError, RecursionError):
        return False
    return True


def _decode_page(header: dict[int, Any], body: memoryview, out: NDArray[np.float64]) -> bool:
    from laggard.kernels.parsing.delta_packing import decode_deltas

    details = header[_DETAILS]
    # A page starts with its definition levels, which mark nulls. There are none, so skip them.
    data, size = body[details[_NULL_MARKS_SIZE] :], header[_SIZE] - details[_NULL_MARKS_SIZE]
    if details[_ENCODING] != _DELTA_BINARY_PACKED or not 0 < size < 9 * len(out) + 2**12:
        return False
    if isal_zlib.crc32(body) != header[_CHECKSUM] & 0xFFFF_FFFF:
        return False
    if details.get(_IS_COMPRESSED, True):
        data = memoryview(pa.decompress(data, size, "zstd"))
    return decode_deltas(frozen(np.frombuffer(data, np.uint8)), out)


def _struct(data: memoryview, at: int) -> tuple[dict[int, Any], int]:
    """The numbers and structures of a Thrift compact structure by field, and where it ends."""
    fields: dict[int, Any] = {}
    field = 0
    while data[at]:
        field, kind, at = field + (data[at] >> 4), data[at] & 15, at + 1
        if kind == _STRUCT:
            fields[field], at = _struct(data, at)
        elif kind in _INTEGERS:
            value, at = _varint(data, at)
            fields[field] = (value >> 1) ^ -(value & 1)
        elif kind == _BINARY:
            length, at = _varint(data, at)
            at += length
        elif kind in (_TRUE, _FALSE):
            fields[field] = kind == _TRUE
        else:
            raise ValueError("not a page header")
    return fields, at + 1


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("not a number")
