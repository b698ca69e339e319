"""Puts a job's recordings together as one run: its attempts, their hosts and its public tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec
import polars as pl

from laggard.ingestion import one_run
from laggard.ingestion.request import Placement
from laggard.ingestion.told_hosts import told_with, with_told_hosts
from laggard.lake.attempts import Period, periods_of, with_schema
from laggard.lake.draft import Draft
from laggard.lake.info import JobInfo
from laggard.lake.run import OWN_RANK_NUMBERS, Run
from laggard.lake.selection import Selection
from laggard.lake.step_files import with_step_schema, write_steps

# A recording made this long after a table's last row, on other hosts, is of a later attempt.
_RESTART_NS = 60 * 10**9
_FILLED_IN = ["host", "gpu", "stage", "world_size"]


@dataclass
class _Attempt:
    period: Period
    # The key and rows of each part that covers it. The first has the best word on hosts.
    rows: dict[str, pl.DataFrame] = field(default_factory=dict)


def compose(draft: Draft, hosts: Mapping[int, Placement], names: Mapping[str, str]) -> JobInfo:
    """Writes the tables of the job as a whole. `names` has a file of each kind, for messages."""
    run = draft.run()
    attempts = _attempts(run, names)
    for key, part in run.parts.items():
        numbers = tuple(n for n, attempt in enumerate(attempts, 1) if key in attempt.rows)
        draft.parts[key] = msgspec.structs.replace(part, attempts=numbers)
    recorded = pl.concat(
        _placed(run, attempt).with_columns(attempt=pl.lit(number, pl.Int32))
        for number, attempt in enumerate(attempts, 1)
    )
    told = told_with(run.own("").read("told_hosts"), hosts, attempts[-1].period)
    placements = with_told_hosts(recorded, told)

    run = draft.run()
    run.placements = placements
    whole, writer = Selection(run), draft.writer("", "")
    for table in ("steps", "redone_steps"):
        writer.drop(table)
    for table, rows in (("attempts", placements), ("told_hosts", told), ("ranks", whole.ranks)):
        writer.drop(table)
        writer.append(table, rows)
    if len(whole.history) > 1:
        write_steps(writer, whole.laid_end_to_end("steps"))
        writer.append("redone_steps", with_step_schema(whole.laid_end_to_end("redone_steps")))
    info = whole.info
    draft.finish()
    return replace(info, warnings=(*info.warnings, *_profile_warnings(whole)))


def _attempts(run: Run, names: Mapping[str, str]) -> list[_Attempt]:
    """A table or a log lays down the attempts. Other recordings join one, or add their own."""
    attempts: list[_Attempt] = []
    # A log knows of restarts that a profile cannot see, though the profile knows the hosts.
    keys = sorted(run.parts, key=lambda k: run.parts[k].kind not in ("step_table", "training_log"))
    for key in keys:
        own = run.own_attempts(key)
        periods, kind = periods_of(own), run.parts[key].kind
        # Statuses and reports lie beside the table, and say how its last attempt stands.
        if kind in ("rank_status", "report") and attempts:
            attempts[-1].rows[key] = own.clear()
            continue
        taken = [a for a in attempts if any(run.parts[other].kind == kind for other in a.rows)]
        free = [attempt for attempt in attempts if not any(attempt is each for each in taken)]
        for number, period in periods.items():
            rows = own.filter(attempt=number)
            joined = _joined(run, key, rows, period, free, names) if free else []
            for attempt in joined:
                attempt.rows.setdefault(key, rows)
            if not joined:
                attempts.append(_Attempt(period, {key: rows}))
    if all(attempt.period.start_ns is not None for attempt in attempts):
        attempts.sort(key=lambda attempt: attempt.period.start_ns or 0)
    return attempts


def _joined(
    run: Run,
    key: str,
    rows: pl.DataFrame,
    period: Period,
    attempts: list[_Attempt],
    names: Mapping[str, str],
) -> list[_Attempt]:
    """The attempts of which this is a recording; none if it shows an attempt of its own."""
    kind = run.parts[key].kind
    if kind == "training_log":
        shared = [attempt for attempt in attempts if _share_steps(attempt.period, period)]
        attempts = shared or attempts
    gaps = [one_run.gap_ns(attempt.period, period) for attempt in attempts]
    if None in gaps:
        shared = [attempt for attempt in attempts if _share_steps(attempt.period, period)]
        best, gap = (shared or attempts)[-1], None
    else:
        # A dump is written when its attempt has stopped, so it never belongs to one that follows.
        begun = [(a.period.start_ns or 0) <= (period.end_ns or 0) for a in attempts]
        index = min(
            range(len(attempts)),
            key=lambda i: (period.first_step is None and not begun[i], gaps[i]),
        )
        best, gap = attempts[index], gaps[index]
    other_key, other_rows = next(iter(best.rows.items()))
    files = [names.get(each, each) for each in (kind, run.parts[other_key].kind)]
    one_run.check_near_in_time(gap, files)
    if "training_log" in (kind, run.parts[other_key].kind):
        at_once = [a for a, g in zip(attempts, gaps, strict=True) if g is None or g < 0]
        return (at_once or [best]) if kind == "training_log" else [best]
    apart = gap is not None and gap > 0
    if (sizes := one_run.sizes_differ(rows, other_rows)) and not apart:
        raise one_run.two_jobs(files, f"one has {sizes[0]} ranks and the other {sizes[1]}")
    moved = gap is not None and gap > _RESTART_NS and _on_other_hosts(rows, other_rows)
    return [] if sizes or moved else [best]


def _share_steps(one: Period, other: Period) -> bool:
    if one.first_step is None or other.first_step is None:
        return False
    return one.first_step <= other.last_step and other.first_step <= one.last_step


def _on_other_hosts(one: pl.DataFrame, other: pl.DataFrame) -> bool:
    """A host may be written with its domain in one recording and without it in the other."""
    short = pl.col("host").str.split(".").list.first()
    both = one.select("rank", short).join(other.select("rank", short), on="rank")
    return bool(both.select((pl.col("host") != pl.col("host_right")).any()).item())


def _placed(run: Run, attempt: _Attempt) -> pl.DataFrame:
    """One row for each rank, with each fact from the first recording that has it."""
    keys = [key for key in run.parts if key in attempt.rows]
    numbered = [key for key in keys if not run.parts[key].notes.get(OWN_RANK_NUMBERS)]
    keys = [key for key in numbered if run.parts[key].kind != "training_log"] or numbered or keys
    first_key, period = next(iter(attempt.rows)), attempt.period
    span = {name: pl.lit(value, pl.Int64) for name, value in vars(period).items()}
    frames = [
        attempt.rows[key] if key == first_key else attempt.rows[key].with_columns(**span)
        for key in keys
    ]
    if len(frames) == 1:
        return frames[0]
    by_rank = pl.concat(frames).group_by("rank", maintain_order=True)
    rows = by_rank.agg(pl.col(_FILLED_IN).drop_nulls().first(), pl.exclude(_FILLED_IN).first())
    return with_schema(rows.sort("rank"), "attempts")


def _profile_warnings(whole: Selection) -> list[str]:
    if len(whole.history) < 2:
        return []
    return [
        f"The profiles are taken as {len(whole.history)} attempts of one job, because their hosts "
        "or sizes differ or their step numbers go back. If they are separate jobs, give each its "
        "own --job."
    ]
