"""What the lake records about a job beside its tables."""

from dataclasses import dataclass, field

# Times before 2001 count from a boot or from the job's start.
WALL_CLOCK_FROM_NS = 10**18


@dataclass(frozen=True)
class Source:
    """One ingested file. The digest makes a repeated ingest change nothing."""

    name: str
    digest: str
    size: int
    format: str
    # For the cluster's tables: the first and last time that it gave each table, if known, and the
    # options that it was ingested with.
    spans: tuple[tuple[str, int, int], ...] | None = None
    flags: str = ""
    # For a job's files, what recognises a later state: the inode, size and times; a digest of the
    # first and last bytes with a checksum of all, if `digest` is not that of the whole; and a
    # digest of a table's rows.
    stamp: str = ""
    mark: str = ""
    rows: str = ""
    # Whether it was deleted from the folder of a job that ran on.
    gone: bool = False


@dataclass(frozen=True)
class JobInfo:
    """Facts fixed at ingest. The `jobs` table is derived from them."""

    # A reader family, such as trace, step_table or flight_recorder.
    source: str
    world_size: int
    ranks_seen: int
    steps: int
    first_step: int | None = None
    last_step: int | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    ingested_ns: int = 0
    # An op log records one rank for each tensor-parallel group.
    gpus_per_rank: int = 1
    missing_ranks: tuple[int, ...] = ()
    # The optional columns of `steps` that the input measured, such as "comm_ns" or "gc_ns".
    measured: tuple[str, ...] = ()
    # Degrees of parallelism: data, tensor, context, expert, pipeline, chunks, microbatches.
    layout: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @property
    def has_wall_clock(self) -> bool:
        return (self.end_ns or 0) >= WALL_CLOCK_FROM_NS
