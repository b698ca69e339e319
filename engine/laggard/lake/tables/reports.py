"""Tables of what other tools report about a job's processes."""

from laggard.lake.tables.declare import FLOAT, INT32, INT64, TEXT, table

_ORIGIN = (
    ("source", TEXT, "file that it came from"),
    ("saved_ns", INT64, "Unix time at which that file was last saved"),
    ("place", INT64, "position of the report in that file"),
)

TABLES = (
    table(
        "ras_reports",
        "operation count in an NCCL RAS report, for one rank or for several unnamed ones",
        *_ORIGIN,
        ("time_ns", INT64, "the report's own time, which has no zone, read as UTC"),
        ("world_size", INT32, "GPUs in the job"),
        ("comm", TEXT, "the communicator's hash; null in a row about the job or a process"),
        ("rank", INT32, "global rank; null if no communicator of the whole job gives it"),
        ("members", INT32, "how many ranks the row stands for"),
        ("address", TEXT, "IP address of the process's host; null for unnamed ranks"),
        ("pid", INT64, "process id"),
        ("gpu", INT32, "GPU index on the host"),
        (
            "state",
            TEXT,
            "running, unresponsive, dead, error or other; each report also has one row of "
            "its own, with the state reported",
        ),
        ("op", TEXT, "the operation, as NCCL spells it"),
        ("launched", INT64, "how many such operations the rank has launched, finished or not"),
    ),
    table(
        "stack_dumps",
        "frame of a process's main thread in a py-spy dump",
        *_ORIGIN,
        (
            "rank",
            INT32,
            "`named_rank` if every process has a different one; otherwise a number given "
            "to the process",
        ),
        ("named_rank", INT32, "the rank in the file's name or a launcher's label"),
        ("host", TEXT, "machine, from a launcher's label or --host"),
        ("pid", INT64, "process id"),
        ("depth", INT32, "0 for the innermost frame"),
        ("function", TEXT, "its function"),
        ("file", TEXT, "its source file, or library"),
        ("line", INT32, "its line"),
    ),
    table(
        "rank_extremes",
        "measurement in a log line of Megatron's straggler detector",
        *_ORIGIN,
        ("figure", TEXT, "forward_ms, batch_fetch_ms, or a GPU metric, named as in `telemetry`"),
        ("least", FLOAT, "its least value on any rank"),
        ("least_rank", INT32, "the first rank with that value"),
        ("most", FLOAT, "its greatest value on any rank"),
        ("most_rank", INT32, "the first rank with that value"),
        ("world_size", INT32, "ranks in the job, if the log says"),
        ("tensor_size", INT32, "ranks in a tensor-parallel group, if the log says"),
        ("pipeline_size", INT32, "pipeline stages, if the log says"),
    ),
)
