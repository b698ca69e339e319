"""Lengths of time that are written like a clock, as Python, pandas and spreadsheets write them."""

import polars as pl

_SECONDS = r"(?<seconds>\d{1,9}(?:[.,]\d+)?)"
_SPELLINGS = (
    # 0:00:01.002800, "1 day, 0:00:01" and "0 days 00:00:01.002800".
    rf"^(?:(?<days>\d{{1,5}}) days?,? +)?(?<hours>\d{{1,5}}):(?<minutes>\d\d?):{_SECONDS}$",
    # Without its fraction, 01:30 could be hours and minutes.
    r"^(?<minutes>\d{1,5}):(?<seconds>\d\d[.,]\d+)$",
    # ISO 8601, as pandas and pydantic put it in JSON.
    rf"^P(?:(?<days>\d{{1,5}})D)?T(?:(?<hours>\d{{1,5}})H)?(?:(?<minutes>\d{{1,5}})M)?(?:{_SECONDS}S)?$",
)
_NANOSECONDS = {"days": 86_400e9, "hours": 3600e9, "minutes": 60e9, "seconds": 1e9}


def clock_durations(cells: pl.Series) -> pl.Series | None:
    """Nanoseconds, null where a cell is not written so; None if none is."""
    if cells.dtype != pl.String or not cells.str.contains(r"\d:\d|^P[\dT]").any():
        return None
    found = []
    for spelling in _SPELLINGS:
        parts = cells.str.extract_groups(spelling).struct.unnest()
        amounts = [
            pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False) * _NANOSECONDS[name]
            for name in parts.columns
        ]
        matched = pl.any_horizontal(pl.all().is_not_null())
        found.append(parts.select(pl.when(matched).then(pl.sum_horizontal(amounts))).to_series())
    return pl.select(pl.coalesce(found)).to_series()
