"""Ingests an op log. It has no wall clock, so its steps are laid end to end from zero."""

import numpy as np
import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.ingestion.request import Request
from laggard.kernels.graph.coverage import paint, time_between
from laggard.lake import JobWriter
from laggard.lake.info import JobInfo
from laggard.lake.step_files import write_steps
from laggard.readers.base import ReadContext
from laggard.readers.tables.op_log import OpLog
from laggard.timeline import op_log
from laggard.units import listed

_TYPE = pl.col("optype")
_KINDS = {op_log.GC: "gc", op_log.OPTIMIZER: "optimizer"} | dict.fromkeys(
    op_log.OPS, "communication"
)
# Where operations overlap, the highest label gets the time.
_TRANSFER, _WAIT, _GC, _BUSY, _LABELS = 1, 2, 3, 4, 5


def ingest(request: Request, writer: JobWriter) -> None:
    item, *others = request.inputs
    if others or writer.previous:
        other = others[0].file.name if others else f"job {writer.id}"
        raise InputError(
            item.file.name,
            f"is one job's op log, and {other} is another job's; two jobs are mixed, so "
            "ingest them separately",
        )
    context = ReadContext(request.options)
    log: OpLog = next(item.reader.read(item.file, context))
    request.advance(item.source.size)
    workers = log.ops.select("rank", "stage", "replica").unique().sort("rank")
    layout, gpus, world_size = _layout(log, workers, item.file.name)
    limits.check_world_size(item.file.name, world_size)
    if unknown := sorted(set(log.ops["optype"].unique()) - set(op_log.KNOWN)):
        context.warn(item.file, f"operations of unknown type count as compute: {listed(unknown)}")

    ops = op_log.match_ops(log.ops, layout["pipeline"], layout["chunks"])
    ops = ops.sort("rank", "step", "start_ns", "seq")
    writer.append("logged_ops", ops.drop("stage", "replica", "comm", "wait_ns"))
    spans = ops.group_by("step").agg(step_ns=(pl.col("start_ns") + pl.col("duration_ns")).max())
    spans = spans.sort("step").with_columns(origin=pl.col("step_ns").cum_sum() - pl.col("step_ns"))
    ops = ops.join(spans, on="step", maintain_order="left").with_columns(
        pl.col("start_ns") + pl.col("origin"),
        kind=_TYPE.replace_strict(_KINDS, default="compute"),
    )
    events = ops.select(
        "rank", "step", "kind", "start_ns", "duration_ns", name=_TYPE, on_device=True
    )
    writer.append("events", events)
    steps, exposed = _steps(ops, int(spans["step_ns"].sum()))
    write_steps(writer, steps)
    _write_collectives(writer, ops.with_columns(exposed_ns=exposed))
    pipelined = pl.when(pl.lit(layout["pipeline"] > 1)).then("stage").alias("stage")
    writer.append("ranks", workers.with_columns(pipelined, clock_offset_ns=0, clock_drift_ppm=0.0))
    writer.notes["clock_origin_ns"] = 0
    writer.info = JobInfo(
        source="op_log",
        world_size=world_size,
        ranks_seen=workers.height,
        steps=spans.height,
        first_step=spans["step"][0],
        last_step=spans["step"][-1],
        gpus_per_rank=gpus,
        missing_ranks=_missing(workers["rank"].to_numpy(), world_size, gpus),
        measured=("comm_ns", "wait_ns", "compute_ns", "gc_ns"),
        layout=layout,
        warnings=tuple(context.warnings),
    )


def _layout(log: OpLog, workers: pl.DataFrame, file: str) -> tuple[dict[str, int], int, int]:
    """The degrees of parallelism, the GPUs of one worker, and those of the job."""
    told, ops = log.layout, log.ops
    stages, replicas = (workers.select(pl.max(name)).item() + 1 for name in ("stage", "replica"))
    if stages > told.get("pp_size", stages) or replicas > told.get("dp_size", replicas):
        raise InputError(file, "has more stages or replicas than its layout file gives")
    stages, replicas = told.get("pp_size", stages), told.get("dp_size", replicas)
    spacing = max(int(np.gcd.reduce(workers["rank"].to_numpy())), 1)
    context = told.get("dsp_size", 1)
    tensor = told.get("tp_size", max(spacing // context, 1))
    forwards = ops.filter(_TYPE == op_log.FORWARD)
    chunks = max(forwards.select(pl.max("chunk")).item() or 0, 0) + 1
    per_step = forwards.group_by("rank", "step").len().select(pl.max("len")).item() or 0
    layout = {"data": replicas, "pipeline": stages, "tensor": tensor, "context": context}
    layout |= {"chunks": chunks, "microbatches": max(per_step // chunks, 1)}
    gpus = tensor * context
    return layout, gpus, told.get("world_size", stages * replicas * gpus)


def _missing(ranks: np.ndarray, world_size: int, gpus: int) -> tuple[int, ...]:
    """The other GPUs of a worker are not missing: its first rank stands for them."""
    if len(ranks) * gpus >= world_size:
        return ()
    return tuple((np.setdiff1d(np.arange(world_size // gpus), ranks // gpus) * gpus).tolist())


def _steps(ops: pl.DataFrame, length_ns: int) -> tuple[pl.DataFrame, np.ndarray]:
    """The `steps` table and each operation's exposed time, from one sweep over all workers."""
    lane = (pl.col("rank").rank("dense").cast(pl.Int64) - 1) * (length_ns + 1)
    ops = ops.with_columns(at=pl.col("start_ns") + lane, step_at=pl.col("origin") + lane)
    start, kind = ops["at"].to_numpy(), ops["kind"]
    end, wait = start + ops["duration_ns"].to_numpy(), ops["wait_ns"].fill_null(0).to_numpy()
    label = kind.replace_strict({"communication": _TRANSFER, "gc": _GC}, default=_BUSY).to_numpy()
    labels = np.append(label, np.full(len(start), _WAIT)).astype(np.int8)
    edges, owner = paint(np.append(start, start), np.append(end, start + wait), labels, _LABELS)
    cells = ops.select("rank", "step", "step_at", "step_ns", start_ns="origin").unique()
    begin = cells["step_at"].to_numpy(writable=True)
    spent = time_between(edges, owner, _LABELS, begin, begin + cells["step_ns"].to_numpy())
    comm = spent[:, _TRANSFER] + spent[:, _WAIT]
    steps = cells.drop("step_at").with_columns(
        work_ns=pl.col("step_ns") - comm,
        comm_ns=comm,
        wait_ns=spent[:, _WAIT],
        compute_ns=spent[:, _BUSY],
        gc_ns=spent[:, _GC],
    )
    exposed = time_between(edges, owner, _LABELS, start.copy(), end)[:, [_TRANSFER, _WAIT]]
    return steps, exposed.sum(axis=1)


def _write_collectives(writer: JobWriter, ops: pl.DataFrame) -> None:
    ops = ops.filter(pl.col("comm").is_not_null())
    matched = pl.when(pl.col("match") >= 0)
    partner = pl.col("rank").sum().over("match") - pl.col("rank")
    writer.append(
        "collectives",
        ops.select(
            *("rank", "step", "comm", "wait_ns", "start_ns", "duration_ns", "exposed_ns"),
            seq=matched.then("match").rank("dense").over("comm").cast(pl.Int64) - 1,
            op=_TYPE.replace_strict(op_log.OPS, default=None),
            transfer_ns=pl.col("duration_ns") - pl.col("wait_ns"),
            peer=pl.when((pl.col("match") >= 0) & _TYPE.is_in(op_log.MESSAGES)).then(partner),
        ),
    )
    groups = ops.group_by("comm").agg(ranks=pl.col("rank").unique().sort()).sort("comm")
    named = pl.col("comm").str.extract(r"^(data|pipeline)-").fill_null("other")
    writer.append(
        "communicators", groups.with_columns(dimension=named, size=pl.col("ranks").list.len())
    )
