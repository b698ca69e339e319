"""A Megatron log with `--timing-log-option all`, as a step table with a row for every rank."""

import re
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.tables.training_log import logged_steps
from laggard.readers.text.delimited import LINE
from laggard.readers.text.lines import text_blocks
from laggard.readers.text.problems import Problems

_HEADER = "times across ranks (ms):"
_ITERATION = r"iteration +(\d{1,15})/ *\d+ *\|.*elapsed time per iteration"
_NAME = r"(?:^|[\s\]:])([\w-]+):$"
_VALUE = r"(?:^|[\s\]:])rank +(?<rank>\d{1,7}): (?<ms>\d{1,12}\.\d\d)$"
_PARTS = {
    "forward-compute": "forward",
    "backward-compute": "backward",
    "batch-generator": "batch",
    # The rest of the optimizer's time holds collectives.
    "optimizer-inner-step": "optimizer",
    "forward-backward": "passes",
    **dict.fromkeys(("all-grads-sync", "grads-all-reduce", "grads-reduce-scatter"), "sync"),
    **dict.fromkeys(("forward-recv", "backward-send-forward-recv"), "receives"),
}
_SLOW_GROUP = (
    "Megatron's timers count waits inside a tensor- or expert-parallel group as compute, so "
    "they can find a slow group but not the slow GPU in it; to find the GPU, profile those ranks"
)
_OTHER_ORDER = re.compile(rb"use_tp_pp_dp_mapping[ .:=]+True")
# A part cannot be longer than its step, unless the timers were not reset after the step before.
_TIMER_SLACK = 1.05
# Under this, `forward-backward` is the same everywhere because it holds each rank's wait.
_LEAST_SPREAD = 0.02
_STEPS_TO_RECOGNISE = 3


def has_rank_timers(file: InputFile) -> bool:
    """For a training log: whether its first steps have timers that tell ranks apart."""
    with suppress(InputError):
        scan = _Scan(file, ReadContext(), _STEPS_TO_RECOGNISE)
        return _with_compute(scan.timers()) is not None
    return False


def _read(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    with Problems(file, context) as problems:
        records, settings = logged_steps(problems)
        scan = _Scan(file, ReadContext())
        timers = _with_compute(_whole_blocks(scan.timers(), problems))
        if timers is None:
            raise InputError(file.name, "none of its blocks of timers is whole")
        problems.note(_SLOW_GROUP)
        rows = _beside_steps(timers, records, problems)
        size = max(settings.get("world_size", 0), int(timers["rank"].to_numpy().max()) + 1)
        stages = settings.get("pipeline_size") or _stages_by_receives(timers, size)
        if stages and stages > 1 and size % stages == 0:
            inner = settings.get("tensor_size", 1) * settings.get("context_size", 1)
            stride = max(inner, 1) if scan.stages_before_replicas else size // stages
            rows = rows.with_columns(stage=pl.col("rank") // stride % stages)
        yield rows.with_columns(world_size=min(size, limits.MAX_RANK + 1))


class _Scan:
    """Keeps a few sums for each block and rank, since the blocks of a large job are long."""

    def __init__(self, file: InputFile, context: ReadContext, steps: int | None = None) -> None:
        self.stages_before_replicas = False
        self._parts: list[pl.DataFrame] = []
        self._carried = {"step": None, LINE: None, "name": None}
        seen = 0
        for block in text_blocks(file, context):
            seen += block.data.count(b"elapsed time per iteration")
            self.stages_before_replicas |= bool(_OTHER_ORDER.search(block.data))
            if seen:
                self._add(block.lines())
            if steps and seen > steps:
                break

    def _add(self, lines: pl.DataFrame) -> None:
        text = pl.col("text")
        is_header = text.str.contains(_HEADER, literal=True)
        step = text.str.extract(_ITERATION).cast(pl.Int64)
        marks = {
            "step": step,
            LINE: pl.when(is_header).then("line").when(step.is_not_null()).then(-1),
            "name": pl.when(is_header).then(pl.lit("")).otherwise(text.str.extract(_NAME)),
        }
        rows = lines.select(
            text.str.extract_groups(_VALUE).struct.unnest(),
            **{
                name: mark.forward_fill().fill_null(pl.lit(self._carried[name]))
                for name, mark in marks.items()
            },
        )
        self._carried = rows.select(*marks).row(-1, named=True)
        part = pl.col("name").replace_strict(_PARTS, default=None, return_dtype=pl.String)
        rows = rows.with_columns(part=part).drop_nulls().filter(pl.col(LINE) > 0)
        ns = pl.col("ms").cast(pl.Float64) * 1e6
        times = {name: ns.filter(pl.col("part") == name).max() for name in set(_PARTS.values())}
        self._parts.append(rows.group_by(LINE, "step", pl.col("rank").cast(pl.Int64)).agg(**times))

    def timers(self) -> pl.DataFrame:
        """By the line that opens a block, its step, and rank."""
        if not self._parts:
            return pl.DataFrame()
        rows = pl.concat(self._parts, how="diagonal_relaxed").group_by(LINE, "step", "rank").max()
        return rows.drop(name for name in set(_PARTS.values()) if not rows[name].count())


def _whole_blocks(timers: pl.DataFrame, problems: Problems) -> pl.DataFrame:
    """A rank whose line was lost would seem to have done less than its peers."""
    parts = [name for name in set(_PARTS.values()) if name in timers]
    if not parts:
        return timers
    counts = timers.group_by(LINE).agg(pl.col(parts).count()).sort(LINE)
    whole = pl.all_horizontal(pl.col(name) >= pl.col(name).mode().max() for name in parts)
    what = "opening timers that were skipped: they are cut short or mixed with other output"
    problems.add(what, counts.filter(~whole)[LINE])
    return timers.join(counts.filter(whole), on=LINE, how="semi")


def _with_compute(timers: pl.DataFrame) -> pl.DataFrame | None:
    """Adds `compute_ns`, if the timers can tell a rank's own time from its waiting."""
    if timers.is_empty():
        return None

    def part(name: str) -> pl.Expr:
        # Megatron leaves out a rank whose time is zero.
        return pl.col(name).fill_null(0) if name in timers else pl.lit(0.0)

    def spread(time: pl.Expr) -> float:
        return (
            timers.group_by(LINE)
            .agg(spread=time.max() - time.min())
            .select(pl.median("spread"))
            .item()
            or 0
        )

    if "forward" in timers:
        # The forward pass fetches its own batch.
        own = (part("forward") - part("batch")).clip(0) + part("backward") + part("optimizer")
        loading = {"dataload_ns": part("batch")} if "batch" in timers else {}
        return timers.with_columns(compute_ns=own, **loading)
    if "passes" not in timers:
        return None
    own = part("passes")
    # Recent versions wait for the gradients inside that timer.
    if "sync" in timers and spread(own) < spread(part("sync")) / 2:
        own = (own - part("sync")).clip(0)
    if spread(own) < _LEAST_SPREAD * timers.select(part("passes").median()).item():
        return None
    return timers.with_columns(compute_ns=own + part("optimizer"))


def _beside_steps(timers: pl.DataFrame, records: pl.DataFrame, problems: Problems) -> pl.DataFrame:
    """Joins each block to the iteration line above it."""
    # Megatron logs an attempt's first step early, and still divides its timers by the interval.
    early = pl.col("count").is_null() & (pl.col("step") % pl.col("count").shift(-1) != 0)
    records = records.with_columns(record=pl.col(LINE).cast(pl.Int64), early=early.fill_null(False))
    records = records.select("record", "early", "step_ns", "start_ns", logged="step")
    rows = timers.sort(LINE, "rank").join_asof(records, left_on=LINE, right_on="record")
    rows = rows.filter(pl.col("step") == pl.col("logged"), ~pl.col("early"))
    rows = rows.filter(pl.col(LINE) == pl.col(LINE).min().over("record"))
    times = [name for name in ("compute_ns", "dataload_ns") if name in rows]
    fits = (pl.sum_horizontal(times) <= pl.col("step_ns") * _TIMER_SLACK).all().over(LINE)
    what = "opening timers that were skipped: they add up to more than their step"
    problems.add(what, rows.filter(~fits)[LINE].unique().sort())
    return rows.filter(fits).select(
        "step", "rank", "step_ns", "start_ns", pl.col(times).round().cast(pl.Int64)
    )


def _stages_by_receives(timers: pl.DataFrame, size: int) -> int | None:
    """Where the settings are not in the log: the first stage, alone, receives no activations."""
    if "receives" not in timers:
        return None
    first = int(timers.drop_nulls("receives")["rank"].to_numpy().min())
    return size // first if first and size % first == 0 else None


READER = Reader("Megatron timers", Family.STEP_TABLE, has_rank_timers, _read, standby=1)
