"""Tables of what NCCL records about itself: flight recorder dumps and Inspector logs."""

from laggard.lake.tables.declare import BOOL, INT32, INT64, TEXT, table

_RANK = ("rank", INT32, "global rank")
_COMM = ("comm", TEXT, "communicator, as in `communicators`")
_OP = ("op", TEXT, "operation, as in `collectives`")
_BYTES = ("bytes", INT64, "the size of its input or its output, whichever is larger")

TABLES = (
    table(
        "flight_records",
        "entry of a flight recorder dump",
        _RANK,
        ("record", INT64, "position of the entry in the rank's dump, from 0"),
        _COMM,
        (
            "seq",
            INT64,
            "sequence number on the communicator; sends and receives are counted separately",
        ),
        ("is_p2p", BOOL, "a send or receive, or a batch of them"),
        ("name", TEXT, "name in the dump"),
        _OP,
        ("peer", INT32, "the other rank of a send or receive"),
        _BYTES,
        ("created_ns", INT64, "Unix time at which it was queued, on the rank's own clock"),
        ("timeout_ms", INT64, "the operation's timeout"),
        ("pending", BOOL, "had not completed when the dump was written"),
        ("state", TEXT, "scheduled, started, completed, or retired once the watchdog has seen it"),
        ("dumped_ns", INT64, "Unix time of the dump, as it says or else as its file's date"),
    ),
    table(
        "flight_status",
        "rank and process group of a flight recorder dump",
        _RANK,
        ("local_id", INT64, "the rank's own number for the group; it differs between ranks"),
        ("comm", TEXT, "communicator; null if no entry of the dump ties it to `local_id`"),
        ("enqueued", INT64, "sequence number of the last operation queued"),
        ("completed", INT64, "sequence number of the last operation completed"),
    ),
    table(
        "inspector_records",
        "operation in an NCCL Inspector log",
        _RANK,
        ("host", TEXT, "machine"),
        ("pid", INT64, "process"),
        _COMM,
        ("comm_name", TEXT, "the name that the program gave the communicator"),
        ("comm_rank", INT32, "rank within the communicator"),
        ("comm_size", INT32, "members of the communicator"),
        _OP,
        (
            "sn",
            INT64,
            "NCCL's sequence number, counted separately for each communicator and kind of "
            "operation",
        ),
        ("comm_peer", INT32, "the other end of a send or receive, within the communicator"),
        _BYTES,
        ("timing", TEXT, "what measured the duration: kernel_gpu, kernel_cpu or collective_cpu"),
        ("duration_ns", INT64, "length on this rank, waiting included"),
        (
            "start_ns",
            INT64,
            "Unix time at which its kernel started; null unless the log is verbose",
        ),
        ("written_ns", INT64, "Unix time at which the line was written"),
    ),
)
