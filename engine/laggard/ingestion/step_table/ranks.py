"""What step tables say about each rank: where it ran, its stage, and when it was there."""

import re
from pathlib import Path

import polars as pl

from laggard.lake.attempts import FACTS, joined_up, with_schema
from laggard.units import listed, ranks_named

_FIRST, _LAST = pl.col("first_step"), pl.col("last_step")
_STEPS = pl.min("step").alias("first_step"), pl.max("step").alias("last_step")
_TIMES = pl.min("start_ns"), (pl.col("start_ns") + pl.col("step_ns")).max().alias("end_ns")
_RECORDER_FILE = re.compile(r"rank-[0-9]+-([0-9]{8}T[0-9]{6}-[0-9]+)\.csv")
_MAX_FRAMES = 64


def process_of(path: Path) -> str | None:
    """The recorder starts a new file in each process, and puts the time in its name."""
    named = _RECORDER_FILE.match(path.name)
    return named[1] if named else None


class Roster:
    """Gathers rows of the `stays` table frame by frame, on top of those that the lake holds."""

    def __init__(self, stored: pl.DataFrame) -> None:
        self._whole = [stored]
        self._unfinished = [stored.clear()]
        # For messages: the file in which each rank was first seen.
        self.files: dict[int, str] = {}

    def add(self, rows: pl.DataFrame, file: str, process: str | None) -> None:
        keys = [name for name in ("rank", *FACTS) if name in rows]
        span = [*_STEPS, *(_TIMES if "start_ns" in rows else ())]
        stays = rows.lazy().group_by(keys).agg(span).collect()
        if process:
            stays = stays.hstack([pl.Series("process", [process] * stays.height)])
        for rank in stays["rank"].to_list():
            self.files.setdefault(rank, file)
        (self._unfinished if "unfinished" in rows else self._whole).append(stays)
        if len(self._whole) > _MAX_FRAMES:
            self._whole = [joined_up(_stacked(self._whole))]

    def stays(self) -> pl.DataFrame:
        whole, cut = _stacked(self._whole), _stacked(self._unfinished)
        # A half-written line may have a name cut short, so that counts only if there is no other.
        alone = ~pl.col("rank").is_in(whole["rank"].implode())
        return joined_up(pl.concat([whole, cut.with_columns(pl.when(alone).then(pl.col(FACTS)))]))


def _stacked(stays: list[pl.DataFrame]) -> pl.DataFrame:
    return with_schema(pl.concat(stays, how="diagonal_relaxed"), "stays")


def rank_spans(stays: pl.DataFrame) -> pl.DataFrame:
    """For each rank: its `first_step` and `last_step`, and its latest host, GPU and stage."""
    latest = pl.col("host", "gpu", "stage").sort_by("end_ns", "last_step", "first_step").last()
    return stays.group_by("rank").agg(_FIRST.min(), _LAST.max(), latest).sort("rank")


def rank_warnings(stays: pl.DataFrame, stride: float) -> list[str]:
    """`stride` is the usual distance between step numbers."""
    told, spans = [], rank_spans(stays)
    sizes = stays.drop_nulls("world_size").group_by("world_size").agg(_FIRST.min())
    if sizes.height > 1:
        rows = sizes.sort("first_step", "world_size").rows()
        return [f"The world size changes: {listed([f'{n} from step {step}' for n, step in rows])}."]
    # Ranks flush their files at slightly different moments.
    late = spans.filter(_FIRST.min() + 2 * stride < _FIRST)
    early = spans.filter(_LAST.max() - 2 * stride > _LAST)
    for ranks, what in (
        (late, f"start late, from step {late['first_step'].min()!s}"),
        (early, f"stop early, by step {early['last_step'].max()!s}"),
    ):
        if ranks.height:
            told.append(
                f"The rows of {ranks_named(ranks['rank'].to_list())} {what}: "
                "data is missing, or the world size changed."
            )
    return told
