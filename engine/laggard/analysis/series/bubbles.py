"""Bubbles: the stretches of a step in which a device runs no compute."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from laggard.analysis.series.bubble_gaps import EVENTS_PER_BATCH, LABELS, PHASES, gap_batches
from laggard.analysis.unmeasured import credible
from laggard.analysis.views import in_detail
from laggard.errors import InputError, UsageError
from laggard.lake import StoredJob

KEYS = ("stage", "rank", "step", "phase", "label")
GAP_SCHEMA = pl.Schema(
    {
        "rank": pl.Int32,
        "step": pl.Int64,
        "stage": pl.Int32,
        "phase": pl.String,
        "label": pl.String,
        "start_ns": pl.Int64,
        "duration_ns": pl.Int64,
    }
)
# Every column that `idle_time` may give; which ones it does depends on the keys.
SHARE_SCHEMA = pl.Schema(
    {name: GAP_SCHEMA[name] for name in KEYS}
    | {"idle_fraction": pl.Float64(), "unavoidable_fraction": pl.Float64()}
    | {"main_label": pl.String(), "idle_s": pl.Float64(), "span_s": pl.Float64()}
    | {"unmeasured_fraction": pl.Float64()}
)

_SPANNED = ("step_ns", "unmeasured_ns")
_ALL_STEPS = (-(2**63), 2**63 - 1)
# What each label is in a step table, which cannot tell sends from collectives.
_COLUMNS = {
    "collective": "comm_ns",
    "checkpoint": "checkpoint_ns",
    "gc": "gc_ns",
    "data_loading": "dataload_ns",
}


def idle_time(
    job: StoredJob,
    by: Sequence[str] = (),
    *,
    steps: tuple[int, int] | None = None,
    device: str = "auto",
    events_per_batch: int = EVENTS_PER_BATCH,
) -> pl.DataFrame:
    """A row per value of the keys `by`: stage in a pipeline and otherwise rank, by default.

    Phases and labels divide the idle time but not the span, so their shares add up to the whole.
    """
    job = in_detail(job, steps)
    keys = list(dict.fromkeys(by)) or ["stage" if _stages(job) > 1 else "rank"]
    if unknown := [key for key in keys if key not in KEYS]:
        raise UsageError(f"cannot group by {unknown[0]!r}; choose among {', '.join(KEYS)}")
    owners = [key for key in keys if key not in ("phase", "label")]
    groups = [*owners, "phase"] if "phase" in keys else owners
    if job.files("events"):
        batches = gap_batches(
            job, steps or _ALL_STEPS, device=device, events_per_batch=events_per_batch
        )
        spans, idle = _totals(((b.windows, b.gaps) for b in batches), owners, groups)
    else:
        sums = _from_columns(job, owners, steps or _ALL_STEPS, "phase" in keys)
        spans, idle = _totals([(sums, sums)], owners, groups)
    table = spans.join(idle, on=["all", *owners], how="left", nulls_equal=True)
    table = table.with_columns(pl.col(LABELS).fill_null(0))
    return _shares(table, keys, unavoidable_fraction(job))


def gaps(
    job: StoredJob,
    *,
    steps: tuple[int, int] | None = None,
    shortest_ns: int = 0,
    device: str = "auto",
) -> Iterator[pl.DataFrame]:
    """The gaps themselves, by rank and time, each labelled with what covers most of it."""
    job = in_detail(job, steps)
    if not job.files("events"):
        raise InputError(job.id, _no_spans(job, "single gaps"))
    return (
        batch.gaps.filter(pl.col("idle_ns") >= shortest_ns)
        .with_columns(label=_main_label(), duration_ns="idle_ns")
        .select(GAP_SCHEMA.names())
        .cast(GAP_SCHEMA)
        for batch in gap_batches(job, steps or _ALL_STEPS, device=device)
    )


def unavoidable_fraction(job: StoredJob) -> float | None:
    """The idle share that the pipeline's schedule has even when every stage is equally fast."""
    stages, microbatches = _stages(job), job.info.layout.get("microbatches")
    if stages < 2 or not microbatches:
        return None
    return (stages - 1) / (microbatches * job.info.layout.get("chunks", 1) + stages - 1)


def _stages(job: StoredJob) -> int:
    seen = job.read("ranks", ["stage"])["stage"].drop_nulls().n_unique()
    return max(job.info.layout.get("pipeline", 1), seen)


def _totals(
    parts: Iterable[tuple[pl.DataFrame, pl.DataFrame]], owners: list[str], groups: list[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Sums step time and labelled idle time, holding only the running totals."""
    totals: tuple[pl.DataFrame, pl.DataFrame] | None = None
    for windows, idle in parts:
        spans = _sum([windows.with_columns(all=0)], owners, _SPANNED)
        labelled = _sum([idle.with_columns(all=0)], groups, LABELS)
        if totals:
            spans = _sum([totals[0], spans], owners, _SPANNED)
            labelled = _sum([totals[1], labelled], groups, LABELS)
        totals = spans, labelled
    if totals is None or totals[0].is_empty():
        raise UsageError("the job has no such steps")
    return totals


def _sum(frames: list[pl.DataFrame], keys: list[str], values: Sequence[str]) -> pl.DataFrame:
    # A month of 16,384 ranks is more nanoseconds than 64 bits hold.
    return pl.concat(frames).group_by("all", *keys).agg(pl.col(values).cast(pl.Float64).sum())


def _from_columns(
    job: StoredJob, owners: list[str], steps: tuple[int, int], by_phase: bool
) -> pl.DataFrame:
    """Without spans, idle time is the step less its compute, or else the parts known to be idle."""
    measured = job.info.measured
    if by_phase:
        raise InputError(job.id, _no_spans(job, "phases"))
    if not job.files("steps") or not {"compute_ns", *_COLUMNS.values()} & set(measured):
        raise InputError(
            job.id,
            "finding idle time needs traces, or a step table with a compute_time or "
            "wait_time column",
        )
    believed = credible(job, None if steps == _ALL_STEPS else steps)
    compute = "compute_ns" if believed.compute else "NULL"
    comm = "comm_ns" if believed.waiting else "NULL"
    columns = _COLUMNS | {"collective": comm}
    parts = dict.fromkeys(LABELS, "0") | {k: f"coalesce({c}, 0)" for k, c in columns.items()}
    rest = f"step_ns - coalesce(evaluation_ns, 0) - {' - '.join(parts.values())}"
    parts["nothing"] = f"greatest(coalesce({rest} - {compute}, 0), 0)"
    parts["unmeasured_ns"] = f"if(coalesce({compute}, {comm}) IS NULL, greatest({rest}, 0), 0)"
    sums = [f'sum({part})::DOUBLE AS "{name}"' for name, part in parts.items()]
    query = f"""
        SELECT {", ".join([*owners, *sums])}, sum(step_ns)::DOUBLE AS step_ns
        FROM steps LEFT JOIN (SELECT rank, stage FROM ranks) USING (rank)
        WHERE step_ns IS NOT NULL AND step BETWEEN ? AND ? GROUP BY ALL HAVING count(*) > 0
    """
    return job.sql(query, list(steps))


def _no_spans(job: StoredJob, wanted: str) -> str:
    reason = "its events have expired" if "events" in job.expired else "it has only step totals"
    return f"{wanted} need a trace or an op log, and {reason}"


def _main_label() -> pl.Expr:
    position = pl.concat_list(LABELS).list.arg_max()
    name = position.replace_strict(dict(enumerate(LABELS)), return_dtype=pl.String)
    return pl.when(pl.sum_horizontal(LABELS) > 0).then(name)


def _shares(table: pl.DataFrame, keys: list[str], unavoidable: float | None) -> pl.DataFrame:
    if "label" in keys:
        index = [name for name in table.columns if name not in LABELS]
        table = table.unpivot(list(LABELS), index=index, variable_name="label", value_name="idle")
        table = table.filter(pl.col("idle") > 0).cast({"label": pl.Enum(LABELS)})
        extra = []
    else:
        table = table.with_columns(idle=pl.sum_horizontal(LABELS))
        extra = [_main_label().alias("main_label")]
    if "phase" in keys:
        table = table.filter(pl.col("idle") > 0).cast({"phase": pl.Enum(PHASES)})
    shares = [(pl.col("idle") / pl.col("step_ns")).alias("idle_fraction")]
    if not {"label", "phase"} & set(keys):
        shares.append(pl.lit(unavoidable, pl.Float64).alias("unavoidable_fraction"))
    seconds = {"idle_s": pl.col("idle") / 1e9, "span_s": pl.col("step_ns") / 1e9}
    if table["unmeasured_ns"].sum():
        seconds["unmeasured_fraction"] = pl.col("unmeasured_ns") / pl.col("step_ns")
    table = table.sort(keys, nulls_last=True).select(*keys, *shares, *extra, **seconds)
    return table.with_columns(pl.col(pl.Enum).cast(pl.String))
