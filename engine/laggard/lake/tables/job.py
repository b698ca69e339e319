"""The tables of one job."""

from dataclasses import replace

import pyarrow as pa

from laggard.lake.tables.declare import BOOL, FLOAT, INT32, INT64, TEXT, table

_RANK = ("rank", INT32, "global rank")
_STEP = ("step", INT64, "step number")
_STEP_COLUMNS = (
    _RANK,
    _STEP,
    ("start_ns", INT64, "start on the rank's own clock; null if not recorded"),
    ("step_ns", INT64, "length of the step"),
    ("work_ns", INT64, "the rank's own time: `step_ns` minus `comm_ns`"),
    ("wait_ns", INT64, "the part of `comm_ns` spent waiting for other ranks"),
    ("comm_ns", INT64, "exposed communication: waiting and transfer that no compute overlaps"),
    (
        "blocked_ns",
        INT64,
        "the part of `comm_ns` in which the rank could do nothing else; traces only",
    ),
    ("compute_ns", INT64, "time in which the device was busy"),
    ("dataload_ns", INT64, "time in which the device waited for input"),
    ("gc_ns", INT64, "time in which the device waited for garbage collection"),
    ("checkpoint_ns", INT64, "time in which the device waited for a checkpoint to be saved"),
    ("tokens", INT64, "tokens that the rank processed"),
    ("evaluation_ns", INT64, "time spent evaluating the model; step tables only"),
    ("drill_ns", INT64, "the part of compute_ns that `laggard run --drill` planted"),
)
_CALL_COLUMNS = (
    ("calls", INT32, "how many times it ran"),
    ("total_ns", INT64, "total time of all calls"),
    ("clear_calls", INT32, "calls that overlapped no communication"),
    ("clear_ns", INT64, "total time of the calls that overlapped no communication"),
)

_PLACE_COLUMNS = (
    _RANK,
    ("host", TEXT, "the machine that ran the rank; null unless the input or --hosts names it"),
    ("first_step", INT64, "first step that it ran; null for a job with no steps"),
    ("last_step", INT64, "last step that it ran, even if a later attempt ran that step again"),
    ("gpu", INT32, "GPU index on the host"),
    ("stage", INT32, "pipeline stage; null without a pipeline"),
    ("world_size", INT32, "ranks in the job at the time; null if the input does not say"),
    ("start_ns", INT64, "time at which its first step began; null if not recorded"),
    ("end_ns", INT64, "time at which its last step ended"),
)

_TABLES = (
    table(
        "jobs",
        "job",
        (
            "world_size",
            INT32,
            "ranks in the job, including any without data; for an op log, its GPUs",
        ),
        ("source", TEXT, "the kind of input it came from"),
        ("ranks_seen", INT32, "ranks with data"),
        ("steps", INT64, "distinct steps recorded"),
        ("first_step", INT64, "lowest step number"),
        ("last_step", INT64, "highest step number"),
        ("start_ns", INT64, "Unix time at which the recording starts; null without a wall clock"),
        ("end_ns", INT64, "Unix time at which it ends"),
        ("ingested_ns", INT64, "Unix time at which data was last added"),
    ),
    table(
        "ranks",
        "rank",
        _RANK,
        ("host", TEXT, "the machine; null unless the input or --hosts names it"),
        ("gpu", INT32, "GPU index on the host"),
        ("stage", INT32, "pipeline stage; null without a pipeline"),
        ("replica", INT32, "data-parallel replica"),
        (
            "clock_offset_ns",
            INT64,
            "how far its clock is ahead of the job's reference clock at the start",
        ),
        ("clock_drift_ppm", FLOAT, "how fast that offset grows, in parts per million"),
        (
            "clock_uncertainty_ns",
            INT64,
            "typical error of the clock alignment; null if the clock was not aligned",
        ),
        ("gpu_model", TEXT, "such as NVIDIA H100 80GB HBM3; null unless a trace names it"),
    ),
    table(
        "attempts",
        "attempt and rank",
        ("attempt", INT32, "the attempt's number, from 1; each restart begins a new attempt"),
        *_PLACE_COLUMNS,
    ),
    table(
        "stays",
        "rank and placement (host, GPU, stage) seen in a step table",
        *_PLACE_COLUMNS,
        ("process", TEXT, "the recorder's file, which is new at each start"),
        internal=True,
    ),
    table(
        "told_hosts",
        "rank whose host was given with --hosts",
        *_PLACE_COLUMNS[:2],
        ("gpu", INT32, "GPU index on the host"),
        ("step", INT64, "first step of the job's latest attempt when --hosts was given"),
        ("start_ns", INT64, "time at which that attempt began"),
        internal=True,
    ),
    table(
        "events",
        "span",
        _RANK,
        ("step", INT64, "the step that launched it; null outside every step"),
        ("kind", TEXT, "step, compute, memory, communication, dataload, gc, checkpoint, ..."),
        ("name", TEXT, "name in the trace"),
        ("start_ns", INT64, "start on the rank's own clock"),
        ("duration_ns", INT64, "length of the span"),
        ("on_device", BOOL, "ran on the GPU, not the host"),
        ("lane", INT64, "stream on the device, thread on the host"),
    ),
    table("steps", "rank and step", *_STEP_COLUMNS),
    table("redone_steps", "rank and step that a restart ran again", *_STEP_COLUMNS),
    table(
        "collectives",
        "member of a collective, send or receive",
        _RANK,
        _STEP,
        ("comm", TEXT, "communicator, as in `communicators`"),
        (
            "seq",
            INT64,
            "sequence number, the same for all members of one operation on `comm`; null if "
            "the operation could not be matched across ranks",
        ),
        ("op", TEXT, "all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, send, ..."),
        ("bytes", INT64, "the size of its input or its output, whichever is larger"),
        (
            "wait_ns",
            INT64,
            "time spent waiting for other members; null if the input does not show it",
        ),
        ("transfer_ns", INT64, "time spent moving data: `duration_ns` minus `wait_ns`"),
        ("start_ns", INT64, "start on the rank's own clock"),
        ("duration_ns", INT64, "length on this rank"),
        ("exposed_ns", INT64, "the part of `duration_ns` that none of the rank's compute overlaps"),
        ("peer", INT32, "the other rank of a send or receive"),
    ),
    table(
        "communicators",
        "communicator",
        ("comm", TEXT, "name, unique in the job"),
        ("dimension", TEXT, "data, tensor, context, expert, pipeline or other"),
        ("size", INT32, "number of members, including any without data"),
        ("ranks", pa.list_(INT32), "the known members"),
    ),
    table(
        "kernels",
        "rank, step, kernel name and shape",
        _RANK,
        _STEP,
        ("name", TEXT, "kernel, or operator in a CPU-only trace"),
        ("shape", TEXT, "input shapes or launch grid; null if not recorded"),
        *_CALL_COLUMNS,
    ),
    table(
        "copies",
        "rank, step, kind of copy and size",
        _RANK,
        _STEP,
        ("name", TEXT, "the kind of copy or fill on the device, such as Memcpy HtoD"),
        ("shape", TEXT, "the bytes of one call; null if not recorded"),
        *_CALL_COLUMNS,
    ),
    table(
        "findings",
        "finding of the latest diagnosis",
        ("cause", TEXT, "what is wrong"),
        ("detail", TEXT, "a more specific cause, from telemetry or logs"),
        (
            "ranks",
            pa.list_(INT32),
            "the ranks that cause the delay, never those that wait for them",
        ),
        ("hosts", pa.list_(TEXT), "the culprits' machines"),
        ("stage", INT32, "the pipeline stage at fault"),
        ("pattern", TEXT, "persistent, transient, rotating or periodic"),
        ("first_step", INT64, "first step affected"),
        ("last_step", INT64, "last step affected"),
        ("lost_fraction", FLOAT, "share of the recorded time that a fix would save"),
        ("lost_gpu_hours", FLOAT, "the same, in GPU-hours of the recorded steps"),
        ("evidence", pa.list_(TEXT), "what was measured"),
        ("sql", TEXT, "a query that reproduces the evidence"),
        ("action", TEXT, "what to do"),
        ("confidence", TEXT, "confirmed, or likely if the input fits another explanation too"),
        (
            "lost_fraction_range",
            pa.list_(FLOAT),
            "a low and a high bound that hold the true `lost_fraction` nine times in ten",
        ),
        ("drill", BOOL, "planted on purpose by `laggard run --drill`"),
    ),
)

# A job can have several recordings, each with rows for these tables. A recording's rows that do not
# appear unchanged in the job's merged table are kept in a table with this prefix.
OWN = "own_"
SHARED = ("ranks", "steps", "redone_steps", "attempts", "events", "collectives", "communicators")
TABLES = _TABLES + tuple(
    replace(each, name=OWN + each.name, row=f"{each.row}, in one recording", internal=True)
    for each in _TABLES
    if each.name in SHARED
)
