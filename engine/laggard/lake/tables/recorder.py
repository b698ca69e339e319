"""Tables of what the recorder writes besides step times."""

import pyarrow as pa

from laggard.lake.tables.declare import BOOL, INT32, INT64, TEXT, table

_RANK = ("rank", INT32, "global rank")
_STARTED = ("started_ns", INT64, "Unix time at which the process began to record")

TABLES = (
    table(
        "group_waits",
        "rank, step and process group that the rank waited for",
        _RANK,
        ("step", INT64, "step number"),
        ("start_ns", INT64, "start of the step, which tells apart the runs of a redone step"),
        ("comm", TEXT, "the group, as in `process_groups`"),
        ("comm_ns", INT64, "exposed waiting and transfer in that group"),
    ),
    table(
        "process_groups",
        "process group that a recorded rank used",
        ("comm", TEXT, "PyTorch's name for it"),
        ("description", TEXT, "PyTorch's description, such as mesh_tp"),
        ("ranks", pa.list_(INT32), "its members"),
    ),
    table(
        "rank_states",
        "process of a rank, with the last status that it wrote",
        _RANK,
        _STARTED,
        ("state", TEXT, "running, finished, failed, crashed, terminated, or stopped (recording)"),
        ("step", INT64, "the last step that it finished"),
        ("waits", INT64, "how many waits it has entered since that step"),
        ("phase", TEXT, "compute, loading, waiting, checkpoint, evaluation or paused"),
        ("comm", TEXT, "the process group that it waits for"),
        (
            "on_device",
            BOOL,
            "it computes on a GPU, so its CPU thread may be ahead of the GPU's work",
        ),
        ("host", TEXT, "the machine"),
        ("stage", INT32, "pipeline stage"),
        ("world_size", INT32, "ranks in its job"),
        ("stepped_ns", INT64, "Unix time at which its last step ended"),
        ("heard_ns", INT64, "Unix time at which it last wrote its status"),
        ("heartbeat_ns", INT64, "the longest time between two status writes while it is alive"),
        ("usual_step_ns", INT64, "the median length of its latest steps"),
        ("ended_ns", INT64, "Unix time at which it ended"),
        ("error", TEXT, "the exception or fatal signal that ended it"),
    ),
    table(
        "stacks",
        "stack frame of a thread, in a rank that hung or died",
        _RANK,
        _STARTED,
        (
            "source",
            TEXT,
            "why the stack was written: stall, watchdog (GIL held), signal, crash or error",
        ),
        ("thread", TEXT, "the thread's name or id"),
        ("is_training", BOOL, "the thread runs the training loop"),
        ("depth", INT32, "0 for the innermost frame"),
        ("function", TEXT, "the function's name"),
        ("file", TEXT, "its source file"),
        ("line", INT32, "the line that was running"),
    ),
)
