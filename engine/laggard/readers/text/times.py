"""Dates and times in their common spellings, as Unix nanoseconds."""

import re
import zoneinfo
from collections.abc import Callable
from typing import cast

import polars as pl

from laggard.errors import UsageError
from laggard.readers.text.delimited import LINE
from laggard.readers.text.numbers import BLANK
from laggard.readers.text.problems import Problems

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# The year 5138 in seconds, and 1973 in milliseconds.
_SECONDS_BELOW = 10**11
_EARLIEST_NS = 10**17
# A spreadsheet counts days from the end of 1899. These are the years 2009 to 2064, and 1970.
_FIRST_SERIAL, _LAST_SERIAL, _EPOCH_SERIAL = 40_000, 60_000, 25_569
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NUMBERS = {name: str(number) for number, name in enumerate(_MONTHS, 1)}
_CLOCK = (
    r"(?:(?:t|[ _,]+|:)(?<hour>\d\d?)[:.]?(?<minute>\d\d)"
    r"(?:[:.]?(?<second>\d\d)(?:[.,](?<fraction>\d+))?)? *(?<half>am|pm)?)?"
    r" *(?<utc>z|utc|gmt)? *"
    r"(?:(?<sign>[-+])(?<zone_hour>\d\d?):?(?<zone_minute>\d\d)?(?: [a-z]+)?)?"
)
_MOMENT = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    rf"(?<a>\d{{1,4}}|[a-z]{{3,9}})(?<mark>[-/. ]) *(?<b>\d\d?|[a-z]{{3,9}})"
    rf"[-/., ]+(?<c>\d{{1,4}}){_CLOCK}$"
)
# Spellings that are first turned into one of the above: 20260511 02:59, and that of date(1).
_RESPELL = (
    (r"^(\d{4})(\d\d)(\d\d)([t _])", "${1}-${2}-${3}${4}"),
    (r"^(?:[a-z]{3} +)?([a-z]{3}) +(\d\d?) +(\d\d:\S+(?: \S+){0,2}) +(\d{4})$", "$1 $2 $4 $3"),
)
_USUAL = re.compile(r"\d{4}([-/])\d\d\1\d\d([T ])\d\d:\d\d:\d\d(?:\.\d+)?(Z|[-+][\d:]+)?")
_OFFSET = re.compile(r"(?i)(?:utc|gmt)?([-+])([01]?\d):?([0-5]\d)?")


class Times:
    """Parses the times of one file. Frames carry `LINE`; a cell that is no time becomes null."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._date_order = problems.context.options.date_order
        self._timezone = problems.context.options.timezone
        self._has_serials: bool | None = None

    def parse(
        self,
        frame: pl.DataFrame,
        name: str,
        unit: str | None = None,
        covered_ns: Callable[[], float] = float,
    ) -> pl.Series:
        """Numbers are Unix time in `unit`, or else in the unit that their size implies.

        `covered_ns` gives the time that the rows should cover, if the caller knows.
        """
        values = self._parse(frame, name, unit)
        if unit is None and self._are_serials(values, covered_ns):
            values = self._from_serials(frame[name], values)
        if isinstance(earliest := values.min(), int) and earliest < _EARLIEST_NS:
            self._problems.note(
                f"its {name} values lie before 1973, so they match no other clock; "
                "seconds since a start are not Unix time"
            )
        return values

    def _are_serials(self, values: pl.Series, covered_ns: Callable[[], float]) -> bool:
        """Whether numbers that were read as seconds are a spreadsheet's days."""
        low, high = values.min(), values.max()
        if self._has_serials is None and isinstance(low, int) and isinstance(high, int):
            self._has_serials = low >= _FIRST_SERIAL * 10**9 and high < _LAST_SERIAL * 10**9
            # Seconds since a machine started can be of this size too, but they keep pace.
            if self._has_serials and (covered := covered_ns()):
                self._has_serials = high - low < covered / 100
        return bool(self._has_serials)

    def _from_serials(self, cells: pl.Series, as_seconds: pl.Series) -> pl.Series:
        self._problems.note(f"its {cells.name} values were read as a spreadsheet's day numbers")
        days = cells.cast(pl.Float64) if cells.dtype.is_numeric() else as_seconds / 1e9
        is_serial = as_seconds.is_between(_FIRST_SERIAL * 10**9, _LAST_SERIAL * 10**9)
        millis = ((days.set(~is_serial.fill_null(False), None) - _EPOCH_SERIAL) * 86_400e3).round()
        return self._in_zone(millis.cast(pl.Int64) * 10**6).zip_with(is_serial, as_seconds)

    def _parse(self, frame: pl.DataFrame, name: str, unit: str | None) -> pl.Series:
        cells = frame[name]
        if isinstance(cells.dtype, pl.Datetime | pl.Date):
            if getattr(cells.dtype, "time_zone", None):
                return cells.dt.epoch("ns")
            return self._in_zone(cells.dt.epoch("ns"))
        if cells.dtype.is_numeric():
            return _unix(cells, unit)
        cells = cells.cast(pl.String)
        values = self._usual(cells, unit)
        if values.null_count() > cells.null_count():
            rest = values.is_null() & cells.is_not_null()
            rows = pl.DataFrame({LINE: frame[LINE], "cell": cells}).filter(rest)
            distinct = rows.unique("cell", keep="first", maintain_order=True)
            digits = distinct["cell"].str.replace_all(r"[ \u202f']", "").str.replace(",", ".")
            parsed = self._spelled_out(distinct).fill_null(_unix_text(digits, unit))
            values = values.fill_null(cells.replace_strict(distinct["cell"], parsed, default=None))
            wrong = values.is_null() & ~cells.str.contains(BLANK)
            what = f"with a {name} that is not a time we know; write it like 2026-01-31T12:00:00Z"
            self._problems.add(what, frame[LINE].filter(wrong), cells.filter(wrong))
        return values.alias(name)

    def _usual(self, cells: pl.Series, unit: str | None) -> pl.Series:
        """The quick way through cells that are spelled like the first, if that is a usual way."""
        like = _USUAL.fullmatch(str(cells.drop_nulls().first()))
        if like is None:
            return _unix_text(cells, unit)
        mark, gap, zone = like.groups()
        layout = f"%Y{mark}%m{mark}%d{gap}%H:%M:%S%.f{'%#z' if zone else ''}"
        cell = pl.col(cells.name)
        # Polars wraps around outside the years that nanoseconds reach.
        recent = pl.when(cell.str.starts_with("20")).then(cell)
        times = recent.str.to_datetime(layout, time_unit="ns", strict=False).dt.epoch("ns")
        values = cells.to_frame().select(times).to_series()
        return values if zone else self._in_zone(values)

    def _spelled_out(self, rows: pl.DataFrame) -> pl.Series:
        text = rows["cell"].str.normalize("NFKC").str.to_lowercase()
        for pattern, replacement in _RESPELL:
            text = text.str.replace(pattern, replacement)
        parts = text.str.extract_groups(_MOMENT).struct.unnest().hstack(rows)
        hour = _number("hour")
        hour = pl.when(pl.col("half").is_null()).then(hour).otherwise(hour % 12)
        hour += (pl.col("half") == "pm").fill_null(False) * 12
        seconds = hour * 3600 + _number("minute") * 60 + _number("second")
        fraction = pl.col("fraction").str.pad_end(9, "0").str.head(9).cast(pl.Int64, strict=False)
        valid = (hour < 24) & (_number("minute") < 60) & (_number("second") <= 60)
        offset = (_number("zone_hour") * 60 + _number("zone_minute")) * 60 * 10**9
        wall, zone = parts.select(
            wall=pl.when(valid).then(self._day(parts) + seconds * 10**9 + fraction.fill_null(0)),
            zone=pl.when(pl.col("sign") == "-")
            .then(-offset)
            .when(pl.col("sign").is_not_null() | pl.col("utc").is_not_null())
            .then(offset),
        )
        return (wall - zone).fill_null(self._in_zone(wall.set(zone.is_not_null(), None)))

    def _day(self, parts: pl.DataFrame) -> pl.Expr:
        """Midnight of each date."""
        a, b, c = pl.col("a"), pl.col("b"), pl.col("c")
        year_first = a.str.contains(r"^\d{4}$")
        named_first, named_second = a.str.contains("^[a-z]"), b.str.contains("^[a-z]")
        self._settle_order(parts.filter(~year_first & ~named_first & ~named_second))
        month_first = named_first | (~year_first & ~named_second & (self._date_order == "mdy"))
        year = pl.when(year_first).then(a).when(c.str.len_bytes() == 2).then("20" + c).otherwise(c)
        month = pl.when(month_first).then(a).otherwise(b).str.head(3).replace(_MONTH_NUMBERS)
        day = pl.when(year_first).then(c).when(month_first).then(b).otherwise(a)
        date = pl.concat_str(year, month, day, separator="-").str.to_date("%Y-%m-%d", strict=False)
        # Nanoseconds in 64 bits end in 2262.
        return pl.when(date.dt.year().is_between(1900, 2250)).then(date.cast(pl.Int64)) * (
            86_400 * 10**9
        )

    def _settle_order(self, dates: pl.DataFrame) -> None:
        if self._date_order is not None or dates.is_empty():
            return
        a, b = _number("a"), _number("b")
        day_first, month_first = dates.select(
            day=((a > 12) | (pl.col("mark") == ".")).any(), month=(b > 12).any()
        ).row(0)
        if day_first != month_first:
            self._date_order = "dmy" if day_first else "mdy"
        elif (either := dates.filter(a != b)).height:
            cause = "could be day first or month first; say which with --date-order dmy or mdy"
            raise self._problems.refuse(either[LINE][0], either["cell"][0], cause)

    def _in_zone(self, wall: pl.Series) -> pl.Series:
        """Wall-clock readings, as nanoseconds since midnight of 1970 on the same clock, to UTC."""
        if wall.null_count() == len(wall):
            return wall
        if self._timezone is None:
            self._problems.note("its times name no zone and were read as UTC; see --timezone")
            return wall
        if offset := _OFFSET.fullmatch(self._timezone):
            minutes = int(offset[2]) * 60 + int(offset[3] or 0)
            return wall - int(offset[1] + "1") * minutes * 60 * 10**9
        local, zone = wall.cast(pl.Datetime("ns")).dt, _known_zone(self._timezone)
        early = local.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
        late = local.replace_time_zone(zone, ambiguous="latest", non_existent="null")
        if (early != late).any():
            self._problems.note(
                f"some times fall in the hour that {zone} repeats when its clocks go back, "
                "and were read as the first of the two"
            )
        return early.dt.epoch("ns")


def _known_zone(name: str) -> str:
    try:
        zone = "UTC" if name.upper() in ("UTC", "Z") else zoneinfo.ZoneInfo(name).key
        pl.Series([0]).cast(pl.Datetime("ns")).dt.replace_time_zone(zone)
    except (KeyError, ValueError, OSError, pl.exceptions.PolarsError):
        raise UsageError(
            f"unknown time zone {name!r}; give one like Europe/Paris, UTC or +05:30"
        ) from None
    return zone


def _number(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.Int64, strict=False).fill_null(0)


def _unix_text(cells: pl.Series, unit: str | None) -> pl.Series:
    whole = cells.head(1).cast(pl.Int64, strict=False)
    if whole.count() and (whole := cells.cast(pl.Int64, strict=False)).count() == cells.count():
        return _unix(whole, unit)
    # A float would round away the last digits of the fraction.
    billionths = cells.cast(pl.Decimal(38, 9), strict=False).to_physical()
    return _from_billionths(billionths, unit)


def _unix(numbers: pl.Series, unit: str | None) -> pl.Series:
    number = pl.col(numbers.name)
    if numbers.dtype.is_integer():
        if factor := _common_factor(numbers, unit):
            return numbers.cast(pl.Int64) * factor
        billionths = number.cast(pl.Int128, strict=False).clip(-1, 2**63) * 10**9
    else:
        # Unix seconds in a float are good to a microsecond.
        number = number.cast(pl.Float64).clip(-1, 2.0**63)
        micros = ((number - number.floor()) * 1e6).round().cast(pl.Int128, strict=False)
        billionths = number.floor().cast(pl.Int128, strict=False) * 10**9 + micros * 1000
    return _from_billionths(numbers.to_frame().select(billionths).to_series(), unit)


def _common_factor(whole: pl.Series, unit: str | None) -> int | None:
    """The nanoseconds in one unit, if all the numbers are times in the same unit."""
    ends = cast(tuple[int, int], (whole.min() or 0, whole.max() or 0))
    sizes = {sum(end >= _SECONDS_BELOW * step for step in (1, 10**3, 10**6)) for end in ends}
    factor = NANOSECONDS[unit] if unit else 1000 ** (3 - min(sizes))
    alike = unit or len(sizes) == 1
    return factor if alike and ends[0] >= 0 and ends[1] * factor < 2**63 else None


def _from_billionths(billionths: pl.Series, unit: str | None) -> pl.Series:
    """`billionths` of `unit` as nanoseconds. Without a unit, each number's size tells it."""
    value, largest = pl.col(billionths.name), billionths.max()
    if unit or not isinstance(largest, int) or largest < _SECONDS_BELOW * 10**9:
        divisor = 10**9 // NANOSECONDS[unit or "s"]
        times = value if divisor == 1 else value // divisor
    else:
        size = value.cast(pl.Float64) / (_SECONDS_BELOW * 1e9)
        times = value // 1000 ** sum((size >= step).cast(pl.Int64) for step in (1, 1e3, 1e6))
    times = times.cast(pl.Int64, strict=False)
    return billionths.to_frame().select(pl.when(times >= 0).then(times)).to_series()
