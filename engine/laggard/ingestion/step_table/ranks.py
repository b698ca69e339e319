"""What step tables say about each rank: where it ran, its stage, and when it was there."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from laggard.ingestion.request import Placement
from laggard.lake import StoredJob
from laggard.readers.text.problems import shown
from laggard.units import listed, ranks_named

_FACTS = {"host": pl.String, "gpu": pl.Int32, "stage": pl.Int32, "world_size": pl.Int32}
_KEYS = ["rank", *_FACTS, "unfinished"]
_SCHEMA = pl.Schema(
    {"rank": pl.Int32, **_FACTS, "unfinished": pl.Boolean, "first": pl.Int64, "last": pl.Int64}
)
_FIRST, _LAST = pl.col("first"), pl.col("last")
_MAX_FRAMES = 64


@dataclass(frozen=True)
class Ranks:
    # `rank`, `host`, `gpu`, `stage`, `since` (if it moved host), and `first` and `last` step.
    table: pl.DataFrame
    # Each world size that was declared, with the first step at which it held.
    world_sizes: dict[int, int]
    changed_stage: list[int]

    def notes(self) -> dict[str, Any]:
        """What a later ingest needs and the `ranks` table does not hold."""
        moved = self.table.drop_nulls("since")
        run = pl.struct("first", "last", pl.col("rank") - pl.int_range(pl.len())).rle_id()
        spans = self.table.group_by(run.alias("run"), maintain_order=True).agg(
            pl.col("rank").first(), pl.len(), _FIRST.first(), _LAST.first()
        )
        return {
            "host_since_step": dict(zip(map(str, moved["rank"]), moved["since"], strict=True)),
            "rank_spans": [list(row) for row in spans.drop("run").rows()],
            "world_sizes": [list(pair) for pair in self.world_sizes.items()],
        }

    def warnings(self, stride: float) -> list[str]:
        """`stride` is the usual distance between step numbers."""
        told = []
        if len(self.world_sizes) > 1:
            sizes = [f"{size} from step {step}" for size, step in self.world_sizes.items()]
            told.append(f"The world size changes: {listed(sizes)}.")
        # Ranks flush their files at slightly different moments.
        late = self.table.filter(_FIRST.min() + 2 * stride < _FIRST)
        early = self.table.filter(_LAST.max() - 2 * stride > _LAST)
        for ranks, what in (
            (late, f"start late, from step {late['first'].min()!s}"),
            (early, f"stop early, by step {early['last'].max()!s}"),
        ):
            if ranks.height:
                told.append(
                    f"The rows of {_named(ranks)} {what}: "
                    "data is missing, or the world size changed."
                )
        if (moved := self.table.drop_nulls("since")).height:
            rank, host, since = moved.select("rank", "host", "since").row(0)
            told.append(
                f"The host of {_named(moved)} changed, and only the latest is kept: "
                f"rank {rank} has run on {shown(host)} since step {since}."
            )
        if self.changed_stage:
            told.append(
                f"The stage of {ranks_named(self.changed_stage)} changed. The latest is used for "
                "every step, so analyse the steps before the change as a job of their own."
            )
        return told


class Roster:
    """Gathers those facts frame by frame, on top of what the lake holds."""

    def __init__(self, previous: StoredJob | None) -> None:
        self._parts = [pl.DataFrame(schema=_SCHEMA), *([_stored(previous)] if previous else [])]
        self._world_sizes = dict(previous.notes.get("world_sizes", [])) if previous else {}

    def add(self, rows: pl.DataFrame) -> None:
        keys = [name for name in _KEYS if name in rows]
        seen = rows.lazy().group_by(keys).agg(first=pl.min("step"), last=pl.max("step"))
        self._parts.append(seen.cast({name: _SCHEMA[name] for name in keys}).collect())
        if len(self._parts) > _MAX_FRAMES:
            self._parts = [self._merged()]

    def ranks(self, hosts: Mapping[int, Placement]) -> Ranks:
        seen = self._merged()
        spans = seen.group_by("rank").agg(_FIRST.min(), _LAST.max()).sort("rank")
        # A half-written line may have a name cut short, so it counts only if there is no other.
        whole = pl.col("unfinished").is_null()
        seen = seen.filter(whole | ~whole.any().over("rank"))
        stages = _stints(seen, "stage")
        table = spans
        for facts in (_latest_host(seen), _latest(_stints(seen, "gpu")), _latest(stages)):
            table = table.join(facts, on="rank", how="left", maintain_order="left")
        told = pl.DataFrame(
            [(rank, place.host, place.gpu) for rank, place in hosts.items()],
            {name: _SCHEMA[name] for name in ("rank", "host", "gpu")},
            orient="row",
        )
        sizes = seen.drop_nulls("world_size").group_by("world_size").agg(_FIRST.min()).rows()
        earliest_last = sorted([*self._world_sizes.items(), *sizes], key=lambda pair: -pair[1])
        return Ranks(
            table.update(told, on="rank"),
            dict(sorted(dict(earliest_last).items(), key=lambda pair: pair[::-1])),
            sorted(set(stages.filter(pl.col("rank").is_duplicated())["rank"])),
        )

    def _merged(self) -> pl.DataFrame:
        return pl.concat(self._parts, how="diagonal").group_by(_KEYS).agg(_FIRST.min(), _LAST.max())


def _stints(seen: pl.DataFrame, fact: str) -> pl.DataFrame:
    """The steps over which each rank had each value of `fact`, the latest last."""
    stints = seen.drop_nulls(fact).group_by("rank", fact).agg(_FIRST.min(), _LAST.max())
    return stints.sort("rank", "last", "first", fact)


def _latest(stints: pl.DataFrame) -> pl.DataFrame:
    return stints.unique("rank", keep="last").drop("first", "last")


def _latest_host(seen: pl.DataFrame) -> pl.DataFrame:
    left, came = _LAST.shift().max(), _FIRST.last()
    # A rank that went away and came back has been here only since it left the other host.
    came_back = _FIRST.shift().max() > came
    since = pl.when(pl.len() > 1).then(pl.when(came_back).then(left + 1).otherwise(came))
    return _stints(seen, "host").group_by("rank").agg(pl.last("host"), since=since)


def _stored(job: StoredJob) -> pl.DataFrame:
    """The lake's ranks, with a stand-in for the earlier host of a rank that moved."""
    columns = {"rank": pl.Int32, "count": pl.Int32, "first": pl.Int64, "last": pl.Int64}
    spans = pl.DataFrame(job.notes.get("rank_spans", []), columns, orient="row")
    members = pl.int_ranges("rank", pl.col("rank") + pl.col("count"), dtype=pl.Int32)
    spans = spans.select("first", "last", rank=members).explode("rank")
    ranks = job.read("ranks", ["rank", "host", "gpu", "stage"]).join(spans, on="rank", how="left")
    ranks = ranks.with_columns(
        _FIRST.fill_null(job.info.first_step or 0), _LAST.fill_null(job.info.last_step or 0)
    )
    moves = {int(rank): step for rank, step in job.notes.get("host_since_step", {}).items()}
    since = pl.col("rank").replace_strict(moves, default=None, return_dtype=pl.Int64)
    before = ranks.filter(since.is_not_null()).with_columns(host=pl.lit(""), last=since - 1)
    return pl.concat([before, ranks.with_columns(first=since.fill_null(_FIRST))])


def _named(ranks: pl.DataFrame) -> str:
    return ranks_named(ranks["rank"].to_list())
