"""Tables about the cluster, which outlive any one job."""

import pyarrow as pa

from laggard.lake.tables.declare import BOOL, FLOAT, INT32, INT64, TEXT, table

_HOST = ("host", TEXT, "the machine, spelled as in the input; null if nothing names it")
_JOB = ("job", TEXT, "the job it was ingested for; null without --job")
_PCI = ("pci", TEXT, "the GPU's PCI address, as in 0000:9b:00")

TABLES = (
    table(
        "telemetry",
        "sample",
        ("time_ns", INT64, "Unix time of the sample"),
        _HOST,
        ("gpu", INT32, "GPU index on the host; null for a metric of the whole host"),
        ("metric", TEXT, "Laggard's own name for the metric, which also determines its unit"),
        ("value", FLOAT, "the reading; for a metric ending in _total, the running count"),
        ("device", TEXT, "the NIC port, disk, core or other part measured; else null"),
        (
            "server_clock",
            BOOL,
            "true if the time is from Prometheus's clock, false if from the host's",
        ),
        partition="day",
    ),
    table(
        "cluster_events",
        "event that a kernel, NCCL, Kubernetes or a fault log reported",
        ("time_ns", INT64, "Unix time at which it first happened"),
        ("last_ns", INT64, "Unix time of its latest repeat; null for a single event"),
        ("time_assumed", BOOL, "the input gave no wall-clock time, so `time_ns` is a stand-in"),
        _HOST,
        ("gpu", INT32, "GPU index on the host, if the input gives it"),
        ("device", TEXT, "PCI address, NIC or Kubernetes object concerned"),
        ("source", TEXT, "kernel, nccl, kubernetes or fault_trace"),
        ("kind", TEXT, "xid, link_error, port_event, warning, fault_start, fault_end, or a reason"),
        ("code", INT32, "Xid number, completion status or exit code"),
        ("repeats", INT64, "times it happened"),
        ("message", TEXT, "what the source said"),
        _JOB,
        partition="day",
    ),
    table(
        "allocations",
        "attempt of a Slurm job, or per Kubernetes pod",
        ("time_ns", INT64, "Unix time at which it started, or was submitted if it never did"),
        ("submit_ns", INT64, "Unix time at which it entered the queue"),
        ("start_ns", INT64, "Unix time at which it got its machines; null if it never did"),
        ("end_ns", INT64, "Unix time at which it released its machines; null while it runs"),
        ("scheduler", TEXT, "slurm or kubernetes"),
        ("scheduler_job", TEXT, "Slurm job id, or namespace/workload"),
        ("name", TEXT, "Slurm job name, or pod name"),
        ("state", TEXT, "its current or final state, as the scheduler spells it"),
        ("exit_code", INT32, "exit status of the job or container"),
        ("exit_signal", INT32, "signal that ended it; 0 for none"),
        ("hosts", pa.list_(TEXT), "its machines"),
        ("gpus", INT32, "GPUs it held; null if the input does not say"),
        _JOB,
        partition="day",
    ),
    table(
        "placements",
        "NCCL process and GPU",
        ("time_ns", INT64, "Unix time of the log"),
        _HOST,
        ("pid", INT64, "process id"),
        ("rank", INT32, "rank in the largest communicator it joined"),
        ("world_size", INT32, "size of that communicator"),
        ("gpu", INT32, "GPU index on the host; the CUDA device number before NCCL 2.18.5"),
        _PCI,
        ("transport", TEXT, "the network NCCL chose: IB, Socket, AWS Libfabric, ..."),
        ("nics", pa.list_(TEXT), "the NICs its channels use"),
        ("gpu_direct", BOOL, "every network channel uses GPUDirect RDMA; null without any"),
        _JOB,
        partition="day",
    ),
    table(
        "gpus",
        "GPU seen in telemetry, per day",
        ("time_ns", INT64, "Unix time of a sample that described it"),
        _HOST,
        ("gpu", INT32, "GPU index on the host"),
        _PCI,
        ("uuid", TEXT, "the identity that survives a reboot or a move"),
        ("model", TEXT, "product name"),
        partition="day",
    ),
)
