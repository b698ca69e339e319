"""Decides between rows of the same rank and step: repeats, restarts, or two jobs mixed up."""

from dataclasses import dataclass, field

import polars as pl

from laggard.errors import InputError
from laggard.ingestion import one_run
from laggard.lake import StoredJob

KEY = ["step", "rank"]
# What the input gave. `work_ns` and `wait_ns` follow from these.
GIVEN = [
    *("start_ns", "step_ns", "comm_ns", "compute_ns"),
    *("dataload_ns", "gc_ns", "checkpoint_ns", "tokens", "evaluation_ns", "drill_ns"),
]
# `order` is a row's file number in its upper bits and its row number below, or this.
IN_THE_LAKE = -1
ROW_BITS = 40

_STEP, _RANK, _START, _FILE = pl.col("step"), pl.col("rank"), pl.col("start_ns"), pl.col("file")
_FOLLOWED = ((_STEP.shift(-1) == _STEP) & (_RANK.shift(-1) == _RANK)).fill_null(False)


@dataclass
class Repeats:
    """Sees the batches of one ingest in step order."""

    previous: StoredJob | None
    # The name and first step of each file being ingested.
    files: list[tuple[str, int]]
    first_step: int
    # The `rank` and `last_step` of those whose rows stop before the job's do.
    ended: pl.DataFrame
    # Rows in the lake that came from a last line with no line end.
    unfinished: list[list[int]]
    # Each log speaks for the whole job, so two of them may print the same step.
    from_logs: bool
    # The steps found to have been run again, as inclusive ranges.
    redone: list[list[int]] = field(default_factory=list)
    # Whether new rows were taken for copies of each other with no timestamp to prove it.
    assumed_copies: bool = False
    _last_seen: int | None = None

    @property
    def opening_step(self) -> int:
        """The latest step that can be a job's first. Frameworks count from 0 or from 1."""
        return max(self.first_step, int(self.from_logs))

    def resolve(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows for `steps`, sorted by step and rank, and those to add to `redone_steps`."""
        rows = _sorted(rows)
        batch_before, self._last_seen = self._last_seen, rows["step"][-1]
        if not rows.select(_FOLLOWED.any()).item():
            return rows, rows.clear()
        rows = self._in_order_of_attempt(self._without_repeats(rows))
        rows = rows.with_columns(replaced=_FOLLOWED)
        if rows["replaced"].any():
            self._check_one_job(rows)
            self._note_ranges(rows, batch_before)
            rows = rows.with_columns(pl.col("replaced") | self._left_behind(rows))
        return rows.filter(~pl.col("replaced")), rows.filter("replaced")

    def _without_repeats(self, rows: pl.DataFrame) -> pl.DataFrame:
        absent = [pl.lit(None, pl.Int64).alias(name) for name in GIVEN if name not in rows]
        rows = rows.with_columns(absent).sort(*KEY, "order")
        if self.unfinished:
            cut = pl.DataFrame(self.unfinished, rows.select(KEY).schema, orient="row")
            is_cut = pl.struct(KEY).is_in(cut.to_struct().implode())
            rows = rows.filter(~(is_cut & (pl.col("order") == IN_THE_LAKE) & _FOLLOWED))
        if self.previous is not None and self.previous.files("redone_steps"):
            span = (rows["step"][0], rows["step"][-1])
            known = self.previous.read("redone_steps", KEY + GIVEN, steps=span)
            rows = rows.join(
                known, on=KEY + GIVEN, how="anti", nulls_equal=True, maintain_order="left"
            )
        undated = rows.filter(pl.col("order") != IN_THE_LAKE, _START.is_null())
        self.assumed_copies |= undated.n_unique(KEY + GIVEN) < undated.height
        # Of identical rows the last stays, as a restart may repeat an earlier value by chance.
        rows = rows.unique(KEY + GIVEN, keep="last", maintain_order=True)
        if self.from_logs:
            echo = (_START - _START.shift(-1)).abs() < pl.col("step_ns").clip(lower_bound=5 * 10**9)
            rows = rows.filter(~(_FOLLOWED & echo.fill_null(False)))
        return rows

    def _in_order_of_attempt(self, rows: pl.DataFrame) -> pl.DataFrame:
        """By time if known. Otherwise a file that starts at a later step is the resumed one."""
        starts = {IN_THE_LAKE: -1} | {number: step for number, (_, step) in enumerate(self.files)}
        rows = rows.with_columns(file=pl.col("order") // 2**ROW_BITS)
        time = pl.when(_START.is_not_null().all().over(KEY)).then(_START)
        return rows.sort(*KEY, time, _FILE.replace_strict(starts, return_dtype=pl.Int64), "order")

    def _check_one_job(self, rows: pl.DataFrame) -> None:
        contested = rows.filter(pl.col("replaced") | pl.col("replaced").shift(fill_value=False))
        # A restart goes back to an earlier step only after the step in hand has ended.
        busy_until = (_START + pl.col("step_ns")).shift()
        clash = (_RANK.shift() == _RANK) & (_STEP.shift() >= _STEP) & (busy_until > _START)
        clashes = contested.sort("rank", "start_ns", "step").filter(clash)
        if clashes["rank"].is_duplicated().any():
            cause = f"rank {clashes['rank'][0]} runs two different steps at once"
            raise self._two_jobs(contested.filter(clashes["rank"][0] == _RANK), cause)
        opening = contested.filter(_STEP.le(self.opening_step), _FILE != IN_THE_LAKE)
        opening = opening.filter(_STEP.eq(_STEP.min()))
        earlier, later = opening.filter("replaced"), opening.filter(~pl.col("replaced"))
        if earlier.is_empty() or later.is_empty() or set(earlier["file"]) & set(later["file"]):
            return
        # A restart from the very beginning is believable if the times say so and it got as far.
        outlives = ~pl.col("replaced") & _FILE.is_in(earlier["file"].implode())
        if opening["start_ns"].has_nulls() or rows.select(outlives.any()).item():
            cause = f"both start at step {opening['step'][0]}, with different times"
            own = opening.filter(opening["rank"][0] == _RANK)
            raise self._two_jobs(own, cause, may_be_a_restart=True)

    def _two_jobs(
        self, rows: pl.DataFrame, cause: str, *, may_be_a_restart: bool = False
    ) -> InputError:
        numbers = rows["file"].unique().sort(descending=True)[:2]
        names = ["the lake" if n == IN_THE_LAKE else self.files[n][0] for n in numbers]
        return one_run.two_jobs(names, cause, may_be_a_restart=may_be_a_restart)

    def _note_ranges(self, rows: pl.DataFrame, step_before: int | None) -> None:
        steps = rows.group_by("step", maintain_order=True).agg(pl.col("replaced").any())
        runs = steps.group_by(run=pl.col("replaced").rle_id(), maintain_order=True).agg(
            pl.col("replaced").first(), first=_STEP.first(), last=_STEP.last()
        )
        spans = [list(span) for span in runs.filter("replaced").select("first", "last").rows()]
        if runs["replaced"][0] and self.redone and self.redone[-1][1] == step_before:
            spans[0][0] = self.redone.pop()[0]
        self.redone += spans

    def _left_behind(self, rows: pl.DataFrame) -> pl.Expr:
        """Rows of ranks that a smaller restarted job no longer has are the old attempt too."""
        replaced = pl.col("replaced")
        restarted = (replaced.sum() * 4 >= pl.len()).over("step")
        last_redone = pl.when(replaced).then(_STEP).max().over("rank").fill_null(-1)
        # A rank that ran on past the repeated steps is in the new attempt.
        reach = self.redone[-1][1]
        gone = self.ended.filter((pl.col("last_step") <= reach + 1) | (reach == rows["step"][-1]))
        return _RANK.is_in(gone["rank"].implode()) & restarted & (last_redone < _STEP)


def _sorted(rows: pl.DataFrame) -> pl.DataFrame:
    """`rows` are in step order already."""
    backwards = (_STEP.shift() == _STEP) & (_RANK.shift() > _RANK)
    if not rows.select(backwards.any()).item():
        return rows
    # One integer sorts several times faster than two.
    return rows.sort(_STEP.rle_id().cast(pl.Int64) * 2**32 + _RANK)
