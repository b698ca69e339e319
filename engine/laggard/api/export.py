"""A job's data for other tools."""

import gzip
import logging
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, cast

import polars as pl
import pyarrow as pa

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.analysis.overview.job import culprits, profiled_step, telling_steps
from laggard.analysis.overview.summary import overview
from laggard.analysis.series import bubbles, skew
from laggard.analysis.step.merged_timeline import merged_spans
from laggard.analysis.step.timeline import ranks_to_show
from laggard.analysis.views import at_step, in_detail
from laggard.api.diagnose import diagnose
from laggard.api.targets import Location, Target, resolve
from laggard.errors import InputError, UsageError
from laggard.lake import Lake, StoredJob
from laggard.lake.snapshot import frame_schema
from laggard.lake.tables import TABLES
from laggard.operations.watch.alerts import Alert
from laggard.report.exports.files import atomic_output
from laggard.report.exports.markdown import diagnosis_markdown
from laggard.report.exports.perfetto import write_trace
from laggard.report.exports.schema import json_schema, rows_schema
from laggard.units import ranges

_RESULTS = {
    "advise": "laggard.simulate.advice.ranking:Advice",
    "compare": "laggard.analysis.compare:Comparison",
    "diagnose": "laggard.analysis.diagnosis.results:Diagnosis",
    "doctor": "laggard.api.doctor:Installation",
    "fleet": "laggard.operations.fleet.results:Fleet",
    "goodput": "laggard.analysis.goodput:Goodput",
    "ingest": "laggard.ingestion.results:Ingested",
    "nodes-failures": "laggard.operations.nodes.failure_rate:Failures",
    "qualify": "laggard.operations.qualify.results:Qualification",
    "step": "laggard.analysis.step.story:StepStory",
    "tails": "laggard.analysis.series.tails:Tails",
    "whatif": "laggard.analysis.replay.whatif:WhatIf",
    "simulate-async": "laggard.simulate.models.asynchronous:AsyncResult",
    "simulate-barrier": "laggard.simulate.models.barrier:BarrierResult",
    "simulate-hierarchical": "laggard.simulate.models.hierarchical:HierarchicalResult",
    "simulate-ntp": "laggard.simulate.models.ntp:NtpResult",
    "simulate-pipeline": "laggard.simulate.models.pipeline:PipelineResult",
}
_ALL_RANKS_UP_TO = 64


def export_table(
    target: Target,
    table: str = "steps",
    *,
    steps: tuple[int, int] | None = None,
    ranks: Sequence[int] | None = None,
    lake: Lake | Location | None = None,
) -> pa.RecordBatchReader:
    """Streams a job's rows of a lake table. `steps` is an inclusive range."""
    names = _job_tables()
    if table not in names:
        raise UsageError(f"a job has no table {table!r}; choose among {', '.join(names)}")
    for column, chosen in (("step", steps), ("rank", ranks)):
        if chosen is not None and column not in TABLES[table].schema.names:
            raise UsageError(
                f"the table {table} has no {column} column, so its rows cannot be chosen by "
                f"{column}"
            )
    job = resolve(target, lake=lake)
    if table in job.expired:
        raise InputError(job.id, f"its {table} have expired from the lake")
    if table == "findings" and not job.files(table):
        diagnose(job)
        job = Lake(job.lake.location).job(job.id)
    query = f"FROM {table} WHERE job = ?"
    params: list[Any] = [job.id]
    if steps is not None:
        query, params = f"{query} AND step BETWEEN ? AND ?", [*params, *steps]
    if ranks is not None:
        query, params = f"{query} AND rank IN ?", [*params, list(ranks)]
    return job.stream(query, params)


def export_trace(
    target: Target,
    out: Location,
    *,
    steps: tuple[int, int] | None = None,
    ranks: Sequence[int] | None = None,
    lake: Lake | Location | None = None,
) -> Path:
    """Writes the ranks' spans on one clock for Perfetto, gzipped if `out` ends in .gz.

    By default: one step that shows the costliest finding, and all ranks, or of a large job the
    culprits and some peers.
    """
    job = resolve(target, lake=lake)
    diagnosis = diagnose(job)
    steps = steps or _telling_step(job, diagnosis)
    job = at_step(job, steps[0]) if steps[0] == steps[1] else in_detail(job, steps)
    shown = _traced_ranks(job, steps, ranks, culprits(diagnosis))
    spans = merged_spans(job, steps, shown["rank"].to_list())
    with atomic_output(out) as stream:
        if Path(out).suffix == ".gz":
            with gzip.GzipFile("", "wb", 3, stream, mtime=0) as packed:
                write_trace(cast(BinaryIO, packed), spans, shown, culprits(diagnosis))
        else:
            write_trace(stream, spans, shown, culprits(diagnosis))
    return Path(out)


def export_markdown(target: Target, *, lake: Lake | Location | None = None) -> str:
    """The diagnosis, to paste into a ticket."""
    return diagnosis_markdown(diagnose(resolve(target, lake=lake)))


def export_schema(command: str = "diagnose") -> dict[str, Any]:
    """JSON Schema of what a command prints with `--format json`."""
    rows = _row_schemas()
    if command in rows:
        return rows[command]
    if command not in _RESULTS:
        names = ", ".join(sorted([*_RESULTS, *rows]))
        raise UsageError(f"no schema for {command!r}; choose among {names}")
    return json_schema(pkgutil.resolve_name(_RESULTS[command]))


def _row_schemas() -> dict[str, dict[str, Any]]:
    tables = {
        f"table-{name}": rows_schema(pl.Schema({"job": pl.String} | frame_schema(name)))
        for name in _job_tables()
    }
    return tables | {
        "bubbles": rows_schema(bubbles.SHARE_SCHEMA, required=["idle_fraction"]),
        "bubbles-gap": rows_schema(bubbles.GAP_SCHEMA),
        "jobs": rows_schema(
            pl.Schema({"job": pl.String} | frame_schema("jobs") | {"verdict": pl.String})
        ),
        "skew": rows_schema(skew.SCHEMA),
        "watch": json_schema(list[Alert]),
    }


def _job_tables() -> list[str]:
    return [name for name, t in TABLES.items() if t.partition == "job" and not t.internal]


def _telling_step(job: StoredJob, diagnosis: Diagnosis) -> tuple[int, int]:
    if (seen := overview(job)) is None:
        raise InputError(job.id, "it has no timed steps to trace")
    step = (profiled_step(job, diagnosis) or telling_steps(seen, diagnosis))[0]
    logging.getLogger("laggard").info("tracing step %d; --steps chooses others", step)
    return step, step


def _traced_ranks(
    job: StoredJob, steps: tuple[int, int], wanted: Sequence[int] | None, blamed: list[int]
) -> pl.DataFrame:
    log = logging.getLogger("laggard")
    ranks, rows = job.read("ranks"), job.read("steps", steps=steps, ranks=wanted)
    if rows.is_empty():
        raise UsageError(f"job {job.id} has no such steps{' of those ranks' if wanted else ''}")
    rows = rows.unique("rank", keep="first").sort("rank")
    if absent := set(wanted or ()) - set(rows["rank"]):
        log.warning("these steps have no data for ranks %s", ranges(absent))
    if wanted is None and len(rows) > _ALL_RANKS_UP_TO:
        rows = ranks_to_show(rows, ranks, blamed)
        log.info("tracing ranks %s; --ranks chooses others", ranges(rows["rank"], len(rows)))
    shown = ranks.join(rows, on="rank", how="semi").sort("rank")
    has_clocks = not job.files("logged_ops") and not rows["start_ns"].has_nulls()
    if has_clocks and shown["clock_uncertainty_ns"].has_nulls() and len(shown) > 1:
        log.warning("some ranks' clocks could not be aligned; they keep their own times")
    return shown
