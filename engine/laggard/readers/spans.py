"""One rank's timeline, as every trace reader delivers it."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

# How the name begins of a kernel that stands for one replay of a CUDA graph.
WHOLE_GRAPH = "CUDA graph "
NO_TIME = np.iinfo(np.int64).min


class Kind(IntEnum):
    """What a span is. The lower-case name is the `kind` column of `events`."""

    OTHER = 0
    # A host span that marks one training step.
    STEP = 1
    # A device kernel; in a trace without device activity, an outermost tensor operator.
    COMPUTE = 2
    # A copy or fill on the device.
    MEMORY = 3
    # The one span per collective, send or receive that lasts as long as the operation does.
    COMMUNICATION = 4
    DATALOAD = 5
    GC = 6
    CHECKPOINT = 7
    # The host span around the optimizer's step.
    OPTIMIZER = 8
    LAUNCH = 9
    OPERATOR = 10
    ANNOTATION = 11
    PYTHON = 12


class Op(IntEnum):
    """A communication operation. The lower-case name is the `op` column of `collectives`."""

    UNKNOWN = 0
    ALL_REDUCE = 1
    ALL_GATHER = 2
    REDUCE_SCATTER = 3
    ALL_TO_ALL = 4
    BARRIER = 5
    BROADCAST = 6
    REDUCE = 7
    GATHER = 8
    SCATTER = 9
    SEND = 10
    RECV = 11
    # Sends and receives in one kernel, when nothing says whether it is an all-to-all.
    SEND_RECV = 12


@dataclass(frozen=True)
class ProcessGroup:
    """A communicator. `ranks` are global, and empty if the trace does not give them all."""

    name: str
    description: str = ""
    ranks: tuple[int, ...] = ()
    size: int | None = None


@dataclass(frozen=True)
class Spans:
    """Columns of equal length: every span of the file, once, in any order."""

    kind: NDArray[np.int8]
    # Index into `RankTrace.strings`.
    name: NDArray[np.int32]
    # On the rank's own clock; since the epoch where the file allows.
    start_ns: NDArray[np.int64]
    duration_ns: NDArray[np.int64]
    on_device: NDArray[np.bool_]
    # The stream on a device, the thread on the host.
    lane: NDArray[np.int64]
    # When the host asked for device work or for a communication; else NO_TIME.
    launch_ns: NDArray[np.int64]
    # What sizes the work: input shapes, else the launch grid; a copy's bytes. In strings, or -1.
    shape: NDArray[np.int32]
    # The number of a STEP span, or the step that the file itself gives a span; else -1.
    step: NDArray[np.int64]


def is_work(spans: Spans) -> NDArray[np.bool_]:
    return np.asarray((spans.kind == Kind.COMPUTE) | (spans.kind == Kind.MEMORY))


@dataclass(frozen=True)
class Communications:
    """Columns with one row per COMMUNICATION span. -1 stands for unknown."""

    # Row in `Spans`.
    span: NDArray[np.int64]
    op: NDArray[np.int8]
    # Index into `RankTrace.groups`.
    group: NDArray[np.int32]
    # The larger of the input and the output, as bus bandwidth counts it.
    bytes: NDArray[np.int64]
    # The communicator's own counter.
    seq: NDArray[np.int64]
    # The other end of a send or receive, as a global rank.
    peer: NDArray[np.int32]


@dataclass(frozen=True)
class RankTrace:
    """One profiling window of one process."""

    spans: Spans
    communications: Communications
    strings: list[str]
    # From the content; None if it does not say.
    rank: int | None = None
    # What the file's name, or the order of processes in it, suggests.
    rank_hint: int | None = None
    # Tells one device from the job's others, in a format that has no ranks.
    identity: str | None = None
    world_size: int | None = None
    host: str | None = None
    gpu: int | None = None
    gpu_model: str | None = None
    backend: str | None = None
    groups: tuple[ProcessGroup, ...] = ()
    # The file ends early, so its last step may be incomplete.
    truncated: bool = False
    # False when times count from an arbitrary zero.
    wall_clock: bool = True
    # Rows in `Spans` of launches whose kernel was not recorded, or has no usable time.
    lost_launches: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
