"""The columns of a step table, and how its cells become checked rows of steps.

A reader of the step-table family yields frames with `step`, `rank` and `step_ns`, any of the other
values of `DURATIONS` and `COUNTS`, and optionally `start_ns`, `host`, `job`, `gpus_per_rank` and
`unfinished` (true for a last line that may be half written).
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import polars as pl

from laggard import limits
from laggard.errors import InputError, UsageError
from laggard.readers.text.clock_durations import clock_durations
from laggard.readers.text.delimited import LINE
from laggard.readers.text.numbers import BLANK, Numbers, without_gpu_prefix
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import NANOSECONDS, Times

DURATIONS = {
    "step_time": "step_ns",
    "wait_time": "comm_ns",
    "compute_time": "compute_ns",
    "dataload_time": "dataload_ns",
    "gc_time": "gc_ns",
    "checkpoint_time": "checkpoint_ns",
    "evaluation_time": "evaluation_ns",
    "drill_time": "drill_ns",
}
# Each with its greatest value.
COUNTS = {
    "step": limits.MAX_STEP,
    "rank": limits.MAX_RANK,
    "gpu": limits.MAX_RANK,
    "stage": limits.MAX_RANK,
    "microbatches": limits.MAX_RANK,
    "world_size": limits.MAX_RANK + 1,
    "tokens": 2**53,
}
REQUIRED = ("step", "rank", "step_time")
_LABELS = ("host", "job", "unmeasured", "group_waits")
_OTHER_NAMES = {
    "group_waits_us": "group_waits",
    "global_step": "step",
    "iteration": "step",
    "global_rank": "rank",
    "hostname": "host",
    "host_name": "host",
    "time_stamp": "timestamp",
}
_UNITS = {
    spelling: unit
    for unit, spellings in {
        "s": "s sec secs seconds",
        "ms": "ms msec millis milliseconds",
        "us": "us usec micros microseconds",
        "ns": "ns nsec nanos nanoseconds",
    }.items()
    for spelling in spellings.split()
}
# Timers that are read one after the other can put a part slightly above the whole.
_TIMER_SLACK = 1.02


@dataclass(frozen=True)
class Field:
    meaning: str
    unit: str | None = None


def field_of(name: str) -> Field | None:
    name = _OTHER_NAMES.get(name, name)
    if name in (*DURATIONS, *COUNTS, *_LABELS, "timestamp"):
        return Field(name)
    stem, _, suffix = name.rpartition("_")
    if stem in (*DURATIONS, "timestamp") and suffix in _UNITS:
        return Field(stem, _UNITS[suffix])
    return None


def missing_columns(names: Iterable[str]) -> list[str]:
    meanings = {field.meaning for field in map(field_of, names) if field}
    if "compute_time" in meanings:
        meanings.add("step_time")
    return [name for name in REQUIRED if name not in meanings]


def is_step_header(names: Iterable[str]) -> bool:
    return not missing_columns(names)


def clean_type(name: str) -> type[pl.DataType] | None:
    """The type of the column in a tidy file, or None if it is not ours."""
    field = field_of(name)
    if field is None:
        return None
    if field.meaning in DURATIONS:
        return pl.Float64
    return pl.Int64 if field.meaning in COUNTS else pl.String


class StepRows:
    """Converts the frames of one file."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._numbers = Numbers(problems)
        self._times = Times(problems)
        self._unit = problems.context.options.time_unit or "s"
        if self._unit not in NANOSECONDS:
            raise UsageError(f"the time unit must be one of {', '.join(NANOSECONDS)}")

    def note_near_misses(self, names: Iterable[str]) -> None:
        for name in names:
            if field_of(name) is None and re.fullmatch(
                rf"({'|'.join(DURATIONS)})_\w{{1,12}}", name
            ):
                self._problems.note(
                    f"column {name} was ignored: its unit is unknown, since it ends in none "
                    "of s, ms, us, ns"
                )

    def convert(self, cells: pl.DataFrame) -> pl.DataFrame:
        columns: dict[str, pl.Series] = {}
        fields = {name: f for name in _without_doubles(cells.columns) if (f := field_of(name))}
        for name, field in sorted(fields.items(), key=lambda item: item[1].meaning == "timestamp"):
            target, values = self._values(cells, name, field, columns)
            columns[target] = columns[target].fill_null(values) if target in columns else values
        if "step_ns" not in columns and "compute_ns" in columns:
            self._problems.note(
                "it has no step_time, so a step lasts as long as the sum of its slowest rank's "
                "parts"
            )
            parts = pl.DataFrame({n: columns[n] for n in DURATIONS.values() if n in columns})
            sums = pl.DataFrame(
                {"own": parts.sum_horizontal(), "step": columns.get("step", cells[LINE])}
            )
            columns["step_ns"] = sums.select(pl.max("own").over("step")).to_series()
        for name in ("step", "rank", "step_ns"):
            columns.setdefault(name, pl.repeat(None, cells.height, dtype=pl.Int64, eager=True))
        rows = pl.DataFrame({LINE: cells[LINE], **columns})
        rows = self._keep(rows, "step", 0, "skipped: no usable step")
        rows = self._keep(rows, "rank", 0, "skipped: no usable rank")
        rows = self._keep(rows, "step_ns", 1, "skipped: no step_time above zero")
        return self._with_possible_waits(rows) if "comm_ns" in rows else rows

    def _values(
        self, cells: pl.DataFrame, name: str, field: Field, known: dict[str, pl.Series]
    ) -> tuple[str, pl.Series]:
        if cells[name].dtype.is_nested() or cells[name].dtype in (pl.Boolean, pl.Time):
            cause = f"column {name} holds values of type {cells[name].dtype}"
            raise InputError(self._problems.file.name, cause)
        if field.meaning in DURATIONS:
            return DURATIONS[field.meaning], self._duration(cells, name, field.unit or self._unit)
        if field.meaning in COUNTS:
            return field.meaning, self._count(cells, name, field.meaning)
        if field.meaning == "timestamp":
            return "start_ns", self._times.parse(cells, name, field.unit, lambda: _run_time(known))
        if field.meaning == "group_waits":
            return field.meaning, cells[name].cast(pl.String, strict=False)
        return field.meaning, _labels(cells[name])

    def _duration(self, cells: pl.DataFrame, name: str, unit: str) -> pl.Series:
        if isinstance(cells[name].dtype, pl.Duration):
            values = cells[name].dt.total_nanoseconds(fractional=True)
        else:
            units = {word: NANOSECONDS[each] / NANOSECONDS[unit] for word, each in _UNITS.items()}
            clocked = clock_durations(cells[name])
            plain = (
                cells
                if clocked is None
                else cells.with_columns(cells[name].set(clocked.is_not_null(), None))
            )
            values = self._numbers.floats(plain, name, units) * float(NANOSECONDS[unit])
            values = values if clocked is None else values.fill_null(clocked)
        what = f"with a {name} below zero or over 30 days; its unit was taken as {unit}"
        values = self._within(values, limits.MAX_DURATION_NS, what, cells, name)
        return values.round().cast(pl.Int64)

    def _count(self, cells: pl.DataFrame, name: str, meaning: str) -> pl.Series:
        if meaning == "gpu":
            cells = cells.with_columns(without_gpu_prefix(cells[name]))
        values, limit = self._numbers.integers(cells, name), COUNTS[meaning]
        if meaning in REQUIRED and _bounds(values)[1] > limit:
            over = (values > limit).arg_true()
            cause = f"is over the limit of {limit:,} for a {meaning}"
            raise self._problems.refuse(cells[LINE][over[0]], values[over[0]], cause)
        what = f"with a {name} outside 0 to {limit:,}"
        return self._within(values, limit, what, cells, name)

    def _within(
        self, values: pl.Series, limit: int, what: str, cells: pl.DataFrame, name: str
    ) -> pl.Series:
        low, high = _bounds(values)
        if low >= 0 and high <= limit:
            return values
        wrong = (values < 0) | (values > limit)
        self._problems.add(what, cells[LINE].filter(wrong), cells[name].filter(wrong))
        return values.set(wrong.fill_null(False), None)

    def _keep(self, rows: pl.DataFrame, name: str, least: int, what: str) -> pl.DataFrame:
        if not rows[name].has_nulls() and _bounds(rows[name])[0] >= least:
            return rows
        good = (rows[name] >= least).fill_null(False)
        self._problems.add(what, rows[LINE].filter(~good))
        return rows.filter(good)

    def _with_possible_waits(self, rows: pl.DataFrame) -> pl.DataFrame:
        comm, whole = rows["comm_ns"], rows["step_ns"]
        if not (comm > whole).any():
            return rows
        what = "whose wait_time was ignored, being longer than step_time; are the units right?"
        wrong = (comm > whole * _TIMER_SLACK).fill_null(False)
        self._problems.add(what, rows[LINE].filter(wrong))
        return rows.with_columns(comm_ns=pl.lit(comm.set(wrong, None)).clip(upper_bound=whole))


def _run_time(columns: dict[str, pl.Series]) -> float:
    """About how many nanoseconds lie between the first and the last of these rows."""
    if "step" not in columns or "step_ns" not in columns:
        return 0
    return (columns["step"].n_unique() - 1) * cast(float, columns["step_ns"].median() or 0)


def _bounds(values: pl.Series) -> tuple[float, float]:
    """Far cheaper than comparing every value, which counts when each rank has a small file."""
    return cast(float, values.min() or 0), cast(float, values.max() or 0)


def _without_doubles(names: list[str]) -> list[str]:
    """Drops `iteration` beside `step`, and puts a column that names its unit before its twin."""
    own = [name for name in names if _OTHER_NAMES.get(name) not in names]
    return sorted(own, key=lambda name: name in DURATIONS)


def _labels(cells: pl.Series) -> pl.Series:
    text = cells.cast(pl.String, strict=False)
    untidy = {}
    for label in filter(lambda label: label is not None, text.unique().to_list()):
        tidy = unicodedata.normalize("NFC", label).strip()
        if tidy != label or re.match(BLANK, tidy):
            untidy[label] = None if re.match(BLANK, tidy) else tidy
    return text.replace(untidy) if untidy else text
