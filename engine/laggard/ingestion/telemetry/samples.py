"""Writes each telemetry sample once, however often the inputs and the lake repeat it.

New samples, and the stored ones that they could repeat, are sorted together on disk. Repeats are
then neighbours, and each row group of the result holds few metrics and at most an hour or two.
Names are replaced by numbers meanwhile, which sort many times faster.
"""

from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from laggard import limits
from laggard.errors import InputError
from laggard.ingestion.telemetry.disk_sort import CrowdedError, DiskSort, Keys, Records
from laggard.ingestion.telemetry.gathering import Gathering
from laggard.lake import Writer
from laggard.lake.snapshot import frame_schema

_NAMED = ("metric", "host", "device")
_IDENTITY = ("metric", "host", "gpu", "device", "time_ns")
# Null is -1 in the columns that can have it.
_RECORD = np.dtype(
    [("key", "i8"), ("time_ns", "i8"), ("value", "f8")]
    + [(name, "i4") for name in (*_NAMED, "gpu")]
    + [("server_clock", "i1"), ("new", "?")],
    align=True,
)
_COLUMNS = (*_IDENTITY, "value", "server_clock")
_HOUR_NS = 3600 * 10**9
_KEY_BITS = 62
_SOURCE = "the telemetry"
# InfiniBand's narrow counters stop at their maximum instead of wrapping.
_SATURATED = (2**16 - 1, 2**32 - 1)


class _Range(NamedTuple):
    """The samples to write, and those of the ones left out that contradict another."""

    kept: pa.Table
    conflicts: pa.Table


class Samples:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._sort = DiskSort(writer.scratch / "samples", _RECORD, limits.MAX_HELD_ROWS)
        coded = dict.fromkeys(_NAMED, pl.Categorical())
        self._gathering = Gathering(dict(frame_schema("telemetry")) | coded, self._take)
        # The names in each column. Polars keeps their codes for as long as a series has them.
        self._names = {name: pl.Series(name, dtype=pl.Categorical) for name in _NAMED}
        self._times: list[int] = []
        self._last_gpu = -1
        self._saturated: set[str] = set()
        self._valueless = 0

    def add(self, rows: pl.DataFrame) -> None:
        self._gathering.add(rows)

    def finish(self) -> list[str]:
        """Writes the samples, and returns the warnings."""
        self._gathering.flush()
        warnings = [
            f"a counter of {metric} is stuck at its maximum, and will show no further increase"
            for metric in sorted(self._saturated)
        ]
        if self._valueless:
            warnings.append(f"{self._valueless:,} samples left out: blank, NaN or infinite")
        if not self._times:
            return warnings
        self._stage_stored()
        names = {name: _Alphabet(values) for name, values in self._names.items()}
        try:
            ranges = self._sort.map_sorted(partial(self._keys, names), partial(_resolved, names))
        except CrowdedError:
            cause = f"one sample is given over {limits.MAX_HELD_ROWS:,} times, which is the limit"
            raise InputError(_SOURCE, cause) from None
        conflicts, example = 0, ""
        with closing(ranges):
            for kept, clashing in ranges:
                self._writer.append("telemetry", kept)
                conflicts += len(clashing)
                if len(clashing) and not example:
                    example = (
                        f"{clashing['metric'][0].as_py()!r} on {clashing['host'][0].as_py()!r}"
                    )
        if conflicts:
            warnings.append(
                f"{conflicts:,} samples left out: another with the same time, host, GPU, device "
                f"and metric has a different value (first: {example})"
            )
        return warnings

    def _take(self, rows: pl.DataFrame) -> None:
        finite = rows.filter(pl.col("value").is_finite())
        self._valueless += rows.height - finite.height
        if finite.height:
            self._times += cast(list[int], [finite["time_ns"].min(), finite["time_ns"].max()])
            value = finite["value"]
            stuck = finite["metric"].filter((value == _SATURATED[0]) | (value == _SATURATED[1]))
            self._saturated.update(name for name in stuck.unique() if name.startswith("ib_"))
            self._stage(finite, new=True)

    def _stage(self, rows: pl.DataFrame, *, new: bool) -> None:
        for name, known in self._names.items():
            if rows[name].count():
                self._names[name] = pl.concat([known, rows[name].unique().drop_nulls()]).unique()
                limits.check_held(_SOURCE, len(self._names[name]), f"{name} names")
        records = np.zeros(rows.height, _RECORD)
        for name in _COLUMNS:
            column = rows[name].to_physical()
            if name not in ("time_ns", "value"):
                column = column.cast(pl.Int32).fill_null(-1)
            records[name] = column.to_numpy()
        records["new"] = new
        self._last_gpu = max(self._last_gpu, cast(int, rows["gpu"].max() or 0))
        self._sort.add(records)

    def _stage_stored(self) -> None:
        previous = self._writer.previous
        if previous is None:
            return
        repeatable = pl.col("metric").is_in(self._names["metric"].cast(pl.String).implode())
        span = min(self._times), max(self._times)
        for rows in previous.read_in_pieces("telemetry", _COLUMNS, times=span):
            coded = rows.filter(repeatable).cast(dict.fromkeys(_NAMED, pl.Categorical))
            self._stage(coded, new=False)

    def _keys(self, names: dict[str, "_Alphabet"], records: Records) -> Keys:
        """The hour and then the parts of the identity, as far as their bits fit."""
        first, last = min(self._times) // _HOUR_NS, max(self._times) // _HOUR_NS
        hour = records["time_ns"] // _HOUR_NS
        parts = [
            (hour - first, last - first),
            *((names[n].places(records[n]), len(names[n])) for n in ("metric", "host")),
            (records["gpu"] + 1, self._last_gpu + 1),
            (names["device"].places(records["device"]), len(names["device"])),
            (records["time_ns"] - hour * _HOUR_NS, _HOUR_NS),
        ]
        keys, free = np.zeros(len(records), np.int64), _KEY_BITS
        for values, greatest in parts:
            if bits := min(greatest.bit_length(), free):
                keys <<= bits
                keys |= values >> (greatest.bit_length() - bits)
                free -= bits
        return keys


class _Alphabet:
    """Numbers the names of one column in alphabetical order. No name comes last."""

    def __init__(self, names: pl.Series) -> None:
        names = names.gather(names.cast(pl.String).arg_sort())
        codes = names.to_physical().to_numpy()
        self._listed = np.array(names.to_list(), object)
        self._place = np.full(int(codes.max(initial=0)) + 2, len(names), np.int32)
        self._place[codes] = np.arange(len(names))

    def __len__(self) -> int:
        return len(self._listed)

    def places(self, codes: NDArray[Any]) -> NDArray[np.int32]:
        return self._place.take(codes)

    def texts(self, codes: NDArray[Any]) -> pa.Array:
        # Parquet stores the whole dictionary in each row group, so it has only the names in use.
        places = self.places(codes)
        used = np.zeros(len(self) + 1, np.bool_)
        used[places] = True
        indexes = (np.cumsum(used, dtype=np.int32) - 1).take(places)
        texts = pa.array(self._listed[used[:-1]], pa.string())
        return pa.DictionaryArray.from_arrays(_array(indexes, codes < 0), texts, safe=False)


def _resolved(names: dict[str, _Alphabet], records: Records) -> _Range:
    """Of the samples with one identity, a stored one stands, or else the one of least value."""
    same_key = records["key"][1:] == records["key"][:-1]
    keep, conflict = records["new"].copy(), np.zeros(len(records), np.bool_)
    if same_key.any():
        tied = np.flatnonzero(np.append(same_key, False) | np.append(False, same_key))
        rows = records.take(tied)
        order = ("key", *_IDENTITY, "new", "value")
        records[tied] = rows = rows.take(np.lexsort([rows[name] for name in reversed(order)]))
        repeat = np.append(False, np.all([rows[n][1:] == rows[n][:-1] for n in _IDENTITY], axis=0))
        differs = np.append(False, rows["value"][1:] != rows["value"][:-1])
        keep[tied], conflict[tied] = rows["new"] & ~repeat, rows["new"] & repeat & differs
    kept = records if keep.all() else records.compress(keep)
    return _Range(_table(names, kept), _table(names, records.compress(conflict)))


def _table(names: dict[str, _Alphabet], records: Records) -> pa.Table:
    columns = {name: np.ascontiguousarray(records[name]) for name in _COLUMNS}
    gpu, clock = columns["gpu"], columns["server_clock"]
    coded = {"gpu": _array(gpu, gpu < 0), "server_clock": _array(clock > 0, clock < 0)}
    return pa.table(columns | coded | {name: names[name].texts(columns[name]) for name in _NAMED})


def _array(values: NDArray[Any], null: NDArray[np.bool_]) -> pa.Array:
    if null.all():
        return pa.nulls(len(values), pa.from_numpy_dtype(values.dtype))
    return pa.array(values, mask=null if null.any() else None)
