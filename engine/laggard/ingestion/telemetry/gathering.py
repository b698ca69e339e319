"""Gathers the small frames of many files, since Polars charges for each call."""

from collections.abc import Callable, Mapping
from itertools import groupby

import polars as pl

_ENOUGH_ROWS, _ENOUGH_FRAMES = 2**16, 512


class Gathering:
    """Hands rows on in their order, with the columns and types of `schema`."""

    def __init__(
        self, schema: Mapping[str, pl.DataType], take: Callable[[pl.DataFrame], None]
    ) -> None:
        self._schema, self._take = schema, take
        self._frames: list[pl.DataFrame] = []
        self._rows = 0

    def add(self, rows: pl.DataFrame) -> None:
        self._frames.append(rows)
        self._rows += rows.height
        if self._rows >= _ENOUGH_ROWS or len(self._frames) >= _ENOUGH_FRAMES:
            self.flush()

    def flush(self) -> None:
        frames, self._frames, self._rows = self._frames, [], 0
        alike = groupby(frames, key=lambda rows: (rows.columns, rows.dtypes))
        if parts := [self._conformed(pl.concat(same)) for _, same in alike]:
            self._take(pl.concat(parts, rechunk=True))

    def _conformed(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.select(
            (pl.col(name) if name in rows else pl.lit(None)).cast(kind).alias(name)
            for name, kind in self._schema.items()
        )
