"""A job's manifest read as a run: its attempts, and the recordings that were made of them.

Each recording is stored as one or more parts, which have their own tables, info and notes. A
profile has a part for each attempt, and other kinds have one part. The job's public tables are
composed from the parts. A manifest that lists no parts holds one, in the public tables themselves.
"""

from collections.abc import Iterable
from functools import cached_property

import msgspec
import polars as pl

from laggard.lake import attempts
from laggard.lake.attempts import Period, with_schema
from laggard.lake.manifest import DataFile, Manifest, Part, ViewFile
from laggard.lake.snapshot import Snapshot, Storage
from laggard.lake.tables.job import OWN

# Where two kinds have the same table, the job shows that of the earlier kind.
KINDS = ("step_table", "trace", "op_log", "training_log", "inspector", "flight_recorder")
# Notes that belong to the job as a whole, and not to a recording.
CONCLUSIONS = ("diagnosis", "hosts")
# A part with this note has numbered its ranks itself, so the run's hosts do not apply to them.
OWN_RANK_NUMBERS = "own_rank_numbers"
TRAINING_LOG_FORMAT = "training log"


def kind_order(kind: str) -> int:
    return KINDS.index(kind) if kind in KINDS else len(KINDS)


class Run:
    def __init__(self, lake: Storage, scope: str, listing: Manifest) -> None:
        self.lake = lake
        self.scope = scope
        self.listing = listing

    @cached_property
    def parts(self) -> dict[str, Part]:
        """By key: in the order of `KINDS`, and then from the earliest to the latest."""
        listing = self.listing
        if listing.parts or listing.info is None:
            order = {key: (kind_order(p.kind), p.attempts) for key, p in listing.parts.items()}
            return {key: listing.parts[key] for key in sorted(order, key=order.__getitem__)}
        is_log = any(source.format == TRAINING_LOG_FORMAT for source in listing.sources)
        kind = "training_log" if is_log else listing.info.source
        notes = {name: note for name, note in listing.notes.items() if name not in CONCLUSIONS}
        return {"": Part(kind, listing.info, notes)}

    def attempts_of(self, key: str) -> tuple[int, ...]:
        if self.listing.parts:
            return self.parts[key].attempts
        return tuple(self.periods) if self._may_have_restarted() else (1,)

    def own_files(self, key: str, table: str) -> list[DataFile]:
        """One part's files of a table, wherever they are stored."""
        files = [f for f in self.listing.files if f.part == key and f.table in (table, OWN + table)]
        return [file if file.table == table else ViewFile.of(file, table) for file in files]

    def own(self, key: str) -> Snapshot:
        """One part's tables as they were ingested."""
        return self.over(
            file if not file.table.startswith(OWN) else ViewFile.of(file, file.table[len(OWN) :])
            for file in self.listing.files
            if file.part == key
        )

    def over(self, files: Iterable[DataFile]) -> Snapshot:
        listing = msgspec.structs.replace(self.listing, files=tuple(files), expired=())
        return Snapshot(self.lake, self.scope, listing)

    @cached_property
    def placements(self) -> pl.DataFrame:
        """The `attempts` table."""
        if self.listing.parts:
            return self.own("").read("attempts")
        return self.own_attempts("")

    @cached_property
    def periods(self) -> dict[int, Period]:
        return attempts.periods_of(self.placements)

    def own_attempts(self, key: str) -> pl.DataFrame:
        """The attempts that one part shows by itself."""
        stays, info = self.stays(key), self.parts[key].info
        if not info.steps or info.first_step is None or stays.is_empty():
            return with_schema(stays.with_columns(attempt=1), "attempts")
        return attempts.find_attempts(stays, self.own(key), info.steps)

    def stays(self, key: str) -> pl.DataFrame:
        """The part's `stays` table, or what can be told of it from the other tables."""
        own, part = self.own(key), self.parts[key]
        if own.files("stays"):
            return own.read("stays")
        info = part.info
        ranks = own.read("ranks", ["rank", "host", "gpu", "stage"]).with_columns(
            first_step=pl.lit(info.first_step, pl.Int64),
            last_step=pl.lit(info.last_step, pl.Int64),
            world_size=own.read("trace_windows", ["world_size"])["world_size"].max(),
        )
        if (moved := _moved_in_traces(own, ranks)) is not None:
            return with_schema(moved, "stays")
        stays = _stays_in_notes(with_schema(ranks, "stays"), part, own)
        if stays["rank"].is_duplicated().any():
            return _dated_by_their_steps(stays, own)
        return with_schema(stays.with_columns(start_ns=info.start_ns, end_ns=info.end_ns), "stays")

    def _may_have_restarted(self) -> bool:
        """For a manifest without parts. It spares most jobs the reading of any file."""
        notes, tables = self.listing.notes, {file.table for file in self.listing.files}
        changed = notes.get("host_since_step") or len(notes.get("world_sizes", ())) > 1
        windows = sum(file.rows for file in self.listing.files if file.table == "trace_windows")
        return bool(changed) or "redone_steps" in tables or windows > self.parts[""].info.ranks_seen


def _dated_by_their_steps(stays: pl.DataFrame, own: Snapshot) -> pl.DataFrame:
    """Dates stays by their steps. Where a step ran twice, each stay gets its own run of it."""
    first, last, start = pl.col("first_step"), pl.col("last_step"), pl.col("start_ns")
    runs = pl.concat(
        own.read(table, ["rank", "step", "start_ns", "step_ns"], steps=(step, step))
        for step in {*stays["first_step"], *stays["last_step"]}
        for table in ("steps", "redone_steps")
    )
    end = start + pl.col("step_ns")
    starts = runs.group_by("rank", first_step="step").agg(began=start.min(), resumed=start.max())
    ends = runs.group_by("rank", last_step="step").agg(stopped=end.min(), ended=end.max())
    stays = stays.join(starts, on=["rank", "first_step"], how="left")
    stays = stays.join(ends, on=["rank", "last_step"], how="left").with_columns(
        start_ns=pl.when(first == first.min().over("rank")).then("began").otherwise("resumed"),
        end_ns=pl.when(last == last.max().over("rank")).then("ended").otherwise("stopped"),
    )
    return with_schema(stays, "stays")


def _moved_in_traces(own: Snapshot, ranks: pl.DataFrame) -> pl.DataFrame | None:
    """The first format kept windows from several hosts together, under one of those hosts."""
    windows = own.read("trace_windows").drop_nulls(["host", "first_step"])
    if windows.n_unique(["rank", "host"]) == windows["rank"].n_unique():
        return None
    return windows.drop("world_size").join(ranks.select("rank", "stage", "world_size"), on="rank")


def _stays_in_notes(stays: pl.DataFrame, part: Part, own: Snapshot) -> pl.DataFrame:
    """The first format noted when each rank of a table ran and moved, but not its earlier host."""
    first, last, rank = pl.col("first_step"), pl.col("last_step"), pl.col("rank")
    if spans := part.notes.get("rank_spans"):
        columns = ["rank", "count", "first_step", "last_step"]
        rows = pl.DataFrame(spans, columns, orient="row")
        rows = rows.select(first, last, pl.int_ranges(rank, rank + pl.col("count"), dtype=pl.Int32))
        stays = stays.update(rows.explode("rank"), on="rank")
    sizes = sorted(part.notes.get("world_sizes", []), key=lambda pair: pair[1])
    if sizes:
        stays = stays.with_columns(world_size=pl.lit(sizes[0][0], pl.Int32))
    for size, since in sizes[1:]:
        changes = (last >= since) & (rank < size)
        after = stays.filter(changes).with_columns(
            first.clip(since), world_size=pl.lit(size, pl.Int32)
        )
        before = stays.with_columns(last_step=pl.when(changes).then(since - 1).otherwise(last))
        stays = pl.concat([before.filter(first <= last), after])
    moves = {int(rank): step for rank, step in part.notes.get("host_since_step", {}).items()}
    if not moves:
        return stays
    moved = rank.replace_strict(moves, default=None, return_dtype=pl.Int64)
    # If the rank was slow before it moved, `laggard nodes` noted its host.
    slow_on = {
        slow_rank: period["host"]
        for period in part.notes.get("machines", {}).get("spells", [])
        for slow_rank in period["ranks"]
        if (period["last_step"] or 0) < moves.get(slow_rank, 0) or period.get("former_finding")
    }
    host = rank.replace_strict(slow_on, default=attempts.UNKNOWN_HOST, return_dtype=pl.String)
    # The earlier host also ran the steps that were done again on the later one.
    step, gap = pl.col("step"), pl.col("step").diff()
    redone = own.read("redone_steps", ["rank", "step"], ranks=moves).filter(step >= moved)
    unbroken = (gap > gap.min()).fill_null(step > moved).cum_sum() == 0
    redone = redone.unique().sort("step").filter(unbroken.over("rank"))
    reached = dict(redone.group_by("rank").agg(step.max()).rows())
    left = rank.replace_strict(reached, default=moved - 1, return_dtype=pl.Int64)
    before = stays.filter(first < moved).with_columns(pl.min_horizontal(last, left), host=host)
    after = stays.with_columns(pl.max_horizontal(first, moved))
    return pl.concat([before, after.filter(first <= last)])
