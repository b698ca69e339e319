"""Works out a job's attempts from where its ranks ran and from the steps that ran twice.

A new attempt begins when the step numbers go back, or when a rank turns up in another process, on
another host or GPU, in another stage or in a job of another size.
"""

from dataclasses import dataclass

import polars as pl

from laggard.lake.snapshot import Snapshot, frame_schema

PLACE = ["host", "gpu", "stage", "world_size"]
FACTS = [*PLACE, "process"]
# A stay is a stretch of steps that one rank ran in one place. In `stays`, this stands for an
# unnamed host that is known to differ from the later one.
UNKNOWN_HOST = ""
# A restart takes every rank back, so a few ranks are enough to see it.
_SAMPLED_RANKS = 32
_FASTEST_RESTART_NS = 10**9
# Redone steps that are closer than this are read in one go.
_NEAR_STEPS = 1000
_FIRST, _LAST = pl.col("first_step"), pl.col("last_step")
_START, _END = pl.col("start_ns"), pl.col("end_ns")
_STEP, _RANK = pl.col("step"), pl.col("rank")
# One row for each sign of a restart. `reached` and `stopped_ns` are the end of the attempt before.
_SIGNS = pl.Schema(
    {"rank": pl.Int32}
    | dict.fromkeys(("step", "start_ns", "reached", "stopped_ns"), pl.Int64)
    | {"went_back": pl.Boolean}
)


@dataclass(frozen=True)
class Period:
    """The steps of an attempt, and its times if they are known."""

    first_step: int
    last_step: int
    start_ns: int | None
    end_ns: int | None


def periods_of(attempts: pl.DataFrame) -> dict[int, Period]:
    """The periods in rows of the `attempts` table. Steps are None for a job that has none."""
    whole = attempts.group_by("attempt").agg(_FIRST.min(), _LAST.max(), _START.min(), _END.max())
    return {number: Period(*rest) for number, *rest in whole.sort("attempt").rows()}


def with_schema(rows: pl.DataFrame, table: str) -> pl.DataFrame:
    """The columns of `table`, null where `rows` lacks them, and no others."""
    schema = frame_schema(table)
    absent = [pl.lit(None).alias(name) for name in schema if name not in rows]
    return rows.with_columns(absent).select(list(schema)).cast(schema)[: rows.height]


def find_attempts(stays: pl.DataFrame, job: Snapshot, step_count: int) -> pl.DataFrame:
    """Rows of `attempts`, from rows of `stays` and from the job's steps and redone steps."""
    stays = joined_up(stays)
    if not stays["rank"].is_duplicated().any() and not job.files("redone_steps"):
        return with_schema(stays.with_columns(attempt=1), "attempts")
    whole = Period(*stays.select(_FIRST.min(), _LAST.max(), _START.min(), _END.max()).row(0))
    stride = (whole.last_step - whole.first_step) / max(step_count - 1, 1)
    ranks = stays["rank"].unique().sort()
    sample = ranks.gather_every(-(-len(ranks) // _SAMPLED_RANKS))
    rollbacks, latest_step = _rollbacks(job, sample, whole, stride)
    restarts = _restarts(pl.concat([rollbacks, _moves(stays, rollbacks)]), stride, len(sample))
    periods = _periods(whole, restarts, latest_step)
    placed = [_placed(stays, periods, index) for index in range(len(periods))]
    rows = [part.with_columns(attempt=n) for n, part in enumerate(filter(len, placed), 1)]
    return with_schema(pl.concat(rows), "attempts").with_columns(
        pl.col("host").replace(UNKNOWN_HOST, None)
    )


def runs_of_attempt(
    job: Snapshot, steps: tuple[int, int], rivals: pl.DataFrame, attempt: int
) -> pl.DataFrame:
    """One attempt's rows of steps that several ran. `rivals` has their `attempts` rows."""
    rows = pl.concat(job.read(table, steps=steps) for table in ("redone_steps", "steps"))
    key, columns, number = ["step", "rank"], rows.columns, pl.col("attempt")
    ran = rows.select(key).unique().join(rivals, on="rank").filter(_STEP.is_between(_FIRST, _LAST))
    ran = ran.group_by(key).agg(
        runs=pl.len(), later=(number > attempt).sum(), mine=(number == attempt).any()
    )
    rows = rows.join(ran.filter("mine"), on=key, maintain_order="left")
    rows = rows.sort(*key, "start_ns", maintain_order=True)
    # Counted from the end, because the row that is kept in `steps` is the latest.
    mine = (pl.len() - 1 - pl.int_range(pl.len())).over(key) == pl.col("later")
    periods = periods_of(rivals)
    starts = [period.start_ns for period in periods.values()][1:]
    if None not in starts and not rows["start_ns"].has_nulls():
        # Where an attempt lacks the row, the clock tells which attempts have it.
        middle = _START + pl.col("step_ns") // 2
        begun = pl.sum_horizontal(pl.lit(0), *(middle >= start for start in starts))
        complete = pl.len().over(key) == pl.col("runs")
        mine = pl.when(complete).then(mine).otherwise(begun == list(periods).index(attempt))
    return rows.filter(mine).unique(key, keep="last", maintain_order=True).select(columns)


def joined_up(stays: pl.DataFrame) -> pl.DataFrame:
    """Each rank's stays in order, merging those with the same place and process."""
    dated = not stays["start_ns"].has_nulls()
    order = ["rank", *(["start_ns"] if dated else []), "first_step"]
    stays = stays.sort(*order, -_LAST, "process", nulls_last=True, maintain_order=True)
    if not stays["rank"].is_duplicated().any():
        return stays
    # A missing value is not a change of place, and a file that follows at once is not a new
    # process.
    stays = stays.with_columns(pl.col(PLACE).forward_fill().backward_fill().over("rank"))
    place = pl.struct("rank", *PLACE)
    follows_on = (_START - _END.cum_max().shift() < _FASTEST_RESTART_NS).over(place)
    process = pl.when(~follows_on.fill_null(False)).then("process").forward_fill().over(place)
    stays = stays.with_columns(process)
    # Pieces may overlap, as shuffled rows do. One that follows them all elsewhere is a new visit.
    begins, ends = (_START, _END) if dated else (_FIRST, _LAST + 1)
    reach, facts = ends.cum_max(), pl.struct(FACTS)
    latest = pl.when(ends == reach).then(facts).forward_fill().shift()
    elsewhere = (begins >= reach.shift()) & facts.ne_missing(latest)
    stays = stays.with_columns(visit=elsewhere.fill_null(False).cum_sum().over("rank"))
    start = pl.when(_START.null_count() == 0).then(_START.min())
    visits = stays.group_by("rank", "visit", *FACTS, maintain_order=True)
    return with_schema(visits.agg(_FIRST.min(), _LAST.max(), start, _END.max()), "stays")


def _moves(stays: pl.DataFrame, rollbacks: pl.DataFrame) -> pl.DataFrame:
    # A stay that lies inside an earlier one means that the rank went away and came back.
    inside = (
        (_END.cum_max() > _END) if not stays["start_ns"].has_nulls() else _LAST.cum_max() > _LAST
    )
    stays = stays.with_columns(inside=inside.over("rank"))
    inside = pl.col("inside")
    follows = ~(inside | inside.shift())
    arrivals = stays.select(
        "rank",
        _FIRST.alias("step"),
        "start_ns",
        reached=pl.when(follows).then(_LAST.shift()),
        stopped_ns=pl.when(follows).then(_END.shift()),
    ).filter(_RANK.shift() == _RANK)
    # It did not come back if it went straight on to a third place.
    inside &= ~(inside.shift(-1) & (_FIRST.shift(-1) <= _LAST + 1)).fill_null(False)
    returns = stays.filter(inside).select(
        "rank", step=_LAST + 1, start_ns=_END, reached=_LAST, stopped_ns=_END
    )
    # A return that goes back to an earlier step shows as a rollback.
    returns = returns.filter(~pl.col("reached").is_in(rollbacks["reached"].implode()))
    return pl.concat([arrivals, returns]).with_columns(went_back=False).cast(_SIGNS)


def _rollbacks(
    job: Snapshot, ranks: pl.Series, whole: Period, stride: float
) -> tuple[pl.DataFrame, int]:
    """The signs of steps that ran again, and the step that ran last."""
    columns = ["rank", "step", "start_ns", "step_ns"]
    redone = job.read("redone_steps", columns, ranks=ranks)
    if redone.is_empty():
        return pl.DataFrame(schema=_SIGNS), whole.last_step
    # Only the redone steps, those that follow them, and the last step can show a restart.
    steps, after = redone["step"].append(pl.Series([whole.last_step])), int(2 * stride) + 1
    near = (_STEP.diff() > _NEAR_STEPS + after).fill_null(False).cum_sum()
    stretches = steps.unique().sort().to_frame().group_by(near=near)
    spans = stretches.agg(first=_STEP.min(), last=_STEP.max() + after).drop("near").rows()
    kept = pl.concat(job.read("steps", columns, steps=span, ranks=ranks) for span in spans)
    rows = pl.concat([redone, kept])
    if rows["start_ns"].has_nulls():
        return _undated_rollbacks(redone, kept), whole.last_step
    rows = rows.sort("rank", "start_ns", "step")
    signs = rows.with_columns(
        reached=_STEP.shift(), stopped_ns=(_START + pl.col("step_ns")).shift()
    )
    signs = signs.filter(_RANK.shift() == _RANK, pl.col("reached") >= _STEP)
    latest = rows.group_by("rank").agg(_STEP.last(), _START.last())
    if signs.height:
        latest = latest.filter(signs.select(_START.max()).item() <= _START)
    signs = signs.with_columns(went_back=True).select(list(_SIGNS)).cast(_SIGNS)
    return signs, latest.select(_STEP.max()).item()


def _undated_rollbacks(redone: pl.DataFrame, kept: pl.DataFrame) -> pl.DataFrame:
    """Finds restarts without timestamps, from how many times each step was run.

    An attempt starts where that count rises, and ends where it falls.
    """
    runs = pl.concat([redone, kept]).group_by("rank", "step").len().sort("rank", "step")
    count = pl.col("len").cast(pl.Int64)
    # A row that repeats the earlier run by chance is stored once. Other ranks and steps show it.
    usual = runs.group_by("step").agg(usual=count.quantile(0.75, "higher").cast(pl.Int64))
    around = pl.min_horizontal(pl.col("usual").shift(n, fill_value=1) for n in (1, -1))
    usual = usual.sort("step").with_columns(pl.max_horizontal("usual", around))
    runs = runs.join(usual, on="step", maintain_order="left")
    runs = runs.with_columns(pl.max_horizontal(count, "usual"))

    def changes(neighbour: int) -> pl.DataFrame:
        more = (count - count.shift(neighbour, fill_value=1).over("rank")).clip(0)
        found = runs.with_columns(more=more).filter(pl.col("more") > 0)
        return found.select(pl.col("rank", "step").repeat_by("more").explode())

    signs = changes(1).with_columns(reached=changes(-1)["step"], went_back=True)
    return signs.with_columns(start_ns=None, stopped_ns=None).select(list(_SIGNS)).cast(_SIGNS)


def _restarts(signs: pl.DataFrame, stride: float, sampled: int) -> pl.DataFrame:
    """One row for each restart, from the signs that the ranks give of it."""
    went_back = pl.col("went_back")
    # Ranks write their first row at the same step, or one or two later.
    signs = signs.sort("step").with_columns(near=(_STEP.diff() > 2 * stride).cum_sum())
    signs = signs.with_columns(pl.col("near").fill_null(0)).sort("start_ns", ~went_back, "step")
    # A move without a time is the same restart as a rollback at that step.
    signs = signs.filter(went_back | _START.is_not_null() | ~went_back.any().over("near"))
    signs = signs.filter(_START.is_null() | pl.struct("rank", "start_ns").is_first_distinct())
    signs = signs.with_columns(turn=pl.int_range(pl.len()).over("near", "rank"))
    # The stay before a move may have got further in an earlier attempt than in its last one.
    reached = pl.col("reached").clip(None, pl.when(went_back).then("reached").otherwise(_STEP - 1))
    restarts = signs.group_by("near", "turn").agg(
        _STEP.min(),
        _START.min(),
        reached.filter(went_back | ~went_back.any()).max(),
        pl.col("stopped_ns").filter(went_back | ~went_back.any()).max(),
        believable=~went_back.all() | (went_back.sum() * 4 >= sampled),
    )
    order = ["step", "turn"] if restarts["start_ns"].has_nulls() else ["start_ns", "step"]
    return restarts.filter("believable").sort(order)


def _periods(whole: Period, restarts: pl.DataFrame, latest_step: int) -> list[Period]:
    periods, first, start = [], whole.first_step, whole.start_ns
    for row in restarts.iter_rows(named=True):
        last = row["step"] - 1 if row["reached"] is None else row["reached"]
        end = min(filter(None, (row["stopped_ns"], row["start_ns"])), default=None)
        periods.append(Period(first, max(last, first), start, end))
        first, start = row["step"], row["start_ns"]
    return [*periods, Period(first, max(latest_step, first), start, whole.end_ns)]


def _placed(stays: pl.DataFrame, periods: list[Period], index: int) -> pl.DataFrame:
    """For each rank of one attempt, the stay that fits the attempt best."""
    period = periods[index]
    stays = stays.filter(period.last_step >= _FIRST, period.first_step <= _LAST)
    first, last = _FIRST.clip(period.first_step), _LAST.clip(None, period.last_step)
    start, end = _START.clip(period.start_ns), _END.clip(None, period.end_ns)
    before = max((each.last_step for each in periods[:index]), default=-(2**62))
    after = min((each.first_step for each in periods[index + 1 :]), default=2**62)
    if period.start_ns is not None and period.end_ns is not None and stays["start_ns"].count():
        share = ((end - start) / max(period.end_ns - period.start_ns, 1)).fill_null(0)
        elsewhere = (share <= 0) & ((before >= _LAST) | (after <= _FIRST))
    else:
        share = (last - first + 1) / (period.last_step - period.first_step + 1)
        elsewhere = (before >= _LAST) & (before < period.last_step)
        elsewhere |= (after <= _FIRST) & (after > period.first_step)
    best = stays.filter(~elsewhere).sort("rank", -share.round(1), _LAST - _FIRST)
    best = best.unique("rank", keep="first", maintain_order=True)
    if index and period.start_ns is None:
        start = end = pl.lit(None, pl.Int64)
    return best.with_columns(first_step=first, last_step=last, start_ns=start, end_ns=end)
