"""Finds the scheduler's allocations that a job ran in."""

import polars as pl

from laggard.analysis.correlate.hosts import host_key
from laggard.lake import StoredJob

_ID = ["scheduler", "scheduler_job"]


def job_allocations(job: StoredJob, span: tuple[int, int] | None) -> tuple[pl.DataFrame, list[str]]:
    """Every attempt of the job, by start, and warnings. `span` is the time that it recorded.

    A scheduler job is this one if it has its id or name, was ingested for it, or held all its
    hosts at the time. It must also overlap the recording, where there is a clock to tell by.
    """
    rows = job.lake.cluster().read("allocations").drop_nulls("start_ns").sort("start_ns")
    tied = (pl.col("job") == job.id).fill_null(False)
    short_id = pl.col("scheduler_job").str.replace(r"^.*/", "")
    named = ((short_id == job.id) | (pl.col("name") == job.id)).fill_null(False)
    hosts = sorted({host_key(h) for h in job.read("ranks", ["host"])["host"].drop_nulls().unique()})
    during = rows
    if span:
        ends_after = (pl.col("end_ns") > span[0]).fill_null(True)
        during = rows.filter(pl.col("start_ns") < span[1], ends_after)
    candidates = _scored(during, hosts, named, tied, by_hosts=span is not None)
    if candidates.is_empty():
        apart = (
            "The allocations ingested for this job do not match its time and hosts, and were not "
            "used; sacct prints local times, so check --timezone"
        )
        return rows.clear(), [apart] if rows.filter(tied | named).height else []
    best = candidates.filter(pl.col("score") == pl.col("score").max())
    chosen = rows.join(best, on=_ID, how="semi")
    # A chain of resubmissions has new ids and the old name.
    chain = rows.filter(tied, pl.col("name").is_in(chosen["name"].drop_nulls().implode()))
    if _concurrent(chosen):
        ids = ", ".join(best["scheduler_job"].sort().head(3))
        return rows.clear(), [f"Several scheduler jobs could be this one ({ids}); none was used"]
    both = rows.join(pl.concat([chosen, chain]), on=_ID, how="semi", maintain_order="left")
    return (chosen if _concurrent(both) else both).sort("start_ns"), []


def _scored(
    rows: pl.DataFrame, hosts: list[str], named: pl.Expr, tied: pl.Expr, *, by_hosts: bool
) -> pl.DataFrame:
    """The scheduler jobs that could be this one, each with the strength of the evidence."""
    held = rows.select(*_ID, "hosts", "gpus", named=named, tied=tied).explode("hosts")
    keys = {host: host_key(host) for host in held["hosts"].drop_nulls().unique()}
    key = pl.col("hosts").replace_strict(keys, default=None, return_dtype=pl.String)
    jobs = held.group_by(_ID).agg(
        pl.col("named", "tied").any(),
        # A monitoring agent runs on every host too, but holds no GPU.
        may_train=pl.col("gpus").ne_missing(0).any(),
        shared=key.filter(key.is_in(pl.Series(hosts, dtype=pl.String).implode())).n_unique(),
    )
    holds_all = (pl.col("shared") == len(hosts)) & pl.col("may_train") & (bool(hosts) and by_hosts)
    score = 8 * pl.col("named") + 4 * holds_all + 2 * pl.col("tied") + (pl.col("shared") > 0)
    return jobs.with_columns(score=score).filter(pl.col("score") > 1)


def _concurrent(rows: pl.DataFrame) -> bool:
    """Whether two different scheduler jobs among these ran at once."""
    end = pl.col("end_ns").fill_null(2**63 - 1).max()
    jobs = rows.group_by(_ID).agg(pl.col("start_ns").min(), end).sort("start_ns")
    return bool((jobs["start_ns"] < jobs["end_ns"].cum_max().shift()).any())


def attempts(allocations: pl.DataFrame) -> tuple[int, int]:
    """How often the scheduler started the job again, and how many hosts joined it on the way."""
    first_end = pl.col("end_ns").fill_null(2**63 - 1).min()
    # Pods that start before any has ended belong to the first attempt.
    later = pl.col("start_ns") >= first_end
    ends = allocations["end_ns"].drop_nulls().sort()
    starts = allocations.filter(later)["start_ns"]
    restarts = ends.search_sorted(starts, side="right").n_unique()

    def hosts(rows: pl.DataFrame) -> set[str]:
        return set(rows["hosts"].explode().drop_nulls())

    return restarts, len(hosts(allocations) - hosts(allocations.filter(~later)))
