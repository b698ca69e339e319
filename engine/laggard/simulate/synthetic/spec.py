"""What to generate: the job, its faults, its noise and how it was recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from laggard.errors import UsageError
from laggard.limits import MAX_RANK, MAX_STEP
from laggard.result import Result
from laggard.simulate.checks import at_least, one_of, require, within

KINDS = ("kineto", "csv", "tsv", "jsonl", "parquet")
DIMENSIONS = ("data", "tensor", "context", "expert", "pipeline")
# Each fault that can be planted, and the cause that a right diagnosis gives for it.
FINDING_CAUSES = {
    "slow_worker": "slow_worker",
    "throttling": "slow_worker",
    "degrading": "slow_worker",
    "slow_memory": "slow_worker",
    "slow_copies": "slow_worker",
    "mixed_hardware": "mixed_hardware",
    "data_loading": "data_loading",
    "gc_pause": "gc_pause",
    "host_stall": "host_stall",
    "checkpoint": "checkpoint",
    "outlier_input": "outlier_input",
    "sequence_imbalance": "sequence_imbalance",
    "packed_sequences": "sequence_imbalance",
    "stage_imbalance": "stage_imbalance",
    "loss_layer": "stage_imbalance",
    "network": "network",
    "busy_expert": "extra_work",
    "long_documents": "extra_work",
    "taking_turns": "extra_work",
    "evaluation": "extra_work",
}
CAUSES = tuple(FINDING_CAUSES)
NEED_RANKS = (
    *("slow_worker", "throttling", "degrading", "slow_memory", "slow_copies", "mixed_hardware"),
    *("host_stall", "busy_expert", "long_documents", "evaluation"),
)
OPTIONAL_COLUMNS = (
    *("timestamp", "host", "gpu", "stage", "tokens"),
    *("compute_time", "dataload_time", "gc_time", "checkpoint_time", "wait_time"),
)
GPUS_PER_HOST = 8
_MAX_LAYER_PASSES = 200_000


@dataclass(frozen=True, kw_only=True)
class Layout(Result):
    """Degrees of parallelism; data parallelism takes the ranks that are left.

    Ranks count through tensor, context, data and pipeline positions, the first fastest. Expert
    groups divide the data-parallel ones.
    """

    tensor: int = 1
    context: int = 1
    expert: int = 1
    pipeline: int = 1
    # Model chunks on each stage; above 1, the schedule is interleaved.
    chunks: int = 1
    # By default, two for each stage of a pipeline, else one.
    microbatches: int = 0
    # Layers in each chunk. By default, one in a pipeline, else four.
    layers: int = 0
    fsdp: bool = False
    # Six kernels a layer in place of two, and a batch whose copy takes 1% of the compute.
    detailed: bool = False

    def __post_init__(self) -> None:
        piped = self.pipeline > 1
        at_least(1, tensor=self.tensor, context=self.context, expert=self.expert)
        at_least(1, pipeline=self.pipeline, chunks=self.chunks)
        at_least(0, microbatches=self.microbatches, layers=self.layers)
        microbatches = self.microbatches or (2 * self.pipeline if piped else 1)
        object.__setattr__(self, "microbatches", microbatches)
        object.__setattr__(self, "layers", self.layers or (1 if piped else 4))
        require(
            self.chunks == 1 or (piped and microbatches % self.pipeline == 0),
            "interleaving needs a pipeline, and microbatches that are a multiple of its stages",
        )
        require(
            self.pipeline * self.chunks * microbatches * self.layers <= _MAX_LAYER_PASSES,
            f"pipeline x chunks x microbatches x layers must be at most {_MAX_LAYER_PASSES:,}",
        )


@dataclass(frozen=True)
class Fault(Result):
    """Something to plant. docs/synth.md says what `size`, `ranks` and `every` do for each cause."""

    cause: str
    ranks: Sequence[int] = ()
    size: float = 0.3
    first_step: int | None = None
    last_step: int | None = None
    every: int | None = None
    stage: int | None = None
    dimension: str | None = None
    # False hides the direct sign: GC spans, or the tokens and shapes of uneven input.
    marked: bool = True

    def __post_init__(self) -> None:
        one_of(CAUSES, cause=self.cause)
        within(0, 10_000, size=self.size)
        if self.every is not None:
            within(1, MAX_STEP, every=self.every)
        if self.dimension is not None:
            one_of(DIMENSIONS, dimension=self.dimension)
        for name, causes in _APPLIES_TO.items():
            given = getattr(self, name) != getattr(Fault, name)
            require(not given or self.cause in causes, f"{name} does not apply to {self.cause}")
        if self.cause in NEED_RANKS:
            require(bool(self.ranks), f"{self.cause} needs ranks, as in {self.cause}:ranks=3")
        if FINDING_CAUSES[self.cause] in ("sequence_imbalance", "stage_imbalance"):
            require(not self.ranks, f"ranks does not apply to {self.cause}")

    @staticmethod
    def parse(text: str) -> "Fault":
        """From text such as `slow_worker:ranks=3+5,size=0.2,first_step=10`."""
        cause, _, settings = text.partition(":")
        values = {}
        for setting in filter(None, settings.split(",")):
            name, _, value = (part.strip() for part in setting.partition("="))
            name = "ranks" if name == "rank" else name.replace("-", "_")
            one_of(_PARSERS, **{"a fault's setting": name})
            try:
                values[name] = _PARSERS[name](value)
            except (ValueError, KeyError):
                raise UsageError(f"cannot read {setting!r} in the fault {text!r}") from None
        return Fault(cause.strip(), **values)


_APPLIES_TO = {
    "stage": ("stage_imbalance",),
    "dimension": ("network",),
    "marked": (
        *("gc_pause", "sequence_imbalance", "outlier_input"),
        *("packed_sequences", "long_documents", "taking_turns"),
    ),
}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "ranks": lambda text: tuple(int(rank) for rank in text.split("+")),
    "size": float,
    "first_step": int,
    "last_step": int,
    "every": int,
    "stage": int,
    "dimension": str,
    "marked": lambda text: {"true": True, "false": False}[text.lower()],
}


@dataclass(frozen=True, kw_only=True)
class Noise(Result):
    """How a healthy job varies. All are fractions."""

    # The scale of each operation's heavy-tailed noise; twice that for transfers.
    jitter: float = 0.01
    # From the fastest healthy GPU to the slowest.
    gpu_spread: float = 0.015
    # The amplitude of each GPU's slow wander.
    drift: float = 0.003
    # How much longer the first step takes.
    slow_first_step: float = 0.0
    # How much longer kernels take while a collective runs. At 0.3, victims look like slow GPUs.
    overlap_slowdown: float = 0.05

    def __post_init__(self) -> None:
        within(0, 0.5, jitter=self.jitter, gpu_spread=self.gpu_spread, drift=self.drift)
        within(0, 100, slow_first_step=self.slow_first_step, overlap_slowdown=self.overlap_slowdown)


@dataclass(frozen=True, kw_only=True)
class Recording(Result):
    """What is written of the job, and what goes wrong with the writing."""

    kind: str = "kineto"
    compression: str | None = None
    # 2026-01-15 00:00 UTC.
    start_ns: int = 1_768_435_200 * 10**9
    gpus_per_host: int = GPUS_PER_HOST
    # Hosts' clocks lie evenly, in random order, over these ranges. The first host's is true.
    clock_offset_ms: float = 0.0
    clock_drift_ppm: float = 0.0
    # The last host's clock is set forward by this much, halfway through.
    clock_jump_ms: float = 0.0
    missing_ranks: Sequence[int] = ()
    # These ranks start recording one step after the others.
    late_start_ranks: Sequence[int] = ()
    # The share of kernels and collectives, or of a table's rows, that is lost.
    lost_events: float = 0.0
    stray_files: bool = False

    # Kineto traces only.
    truncated_ranks: Sequence[int] = ()
    lost_collective_ranks: Sequence[int] = ()
    # The first third of these ranks' device records is lost, though the launches are kept.
    lost_kernel_ranks: Sequence[int] = ()
    # The last third of these ranks' device records has no start or duration.
    zeroed_kernel_ranks: Sequence[int] = ()
    # These ranks' profilers take seconds to start, while the others record their wait.
    slow_profiler_ranks: Sequence[int] = ()
    # Recording starts and stops by the clock, inside the first and the last step.
    cut_window: bool = False
    step_markers: bool = True
    group_metadata: bool = True
    group_descriptions: bool = True
    sequence_numbers: bool = True
    shapes: bool = True
    host_names: bool = True
    old_kernel_names: bool = False
    shuffled_names: bool = False
    merged: bool = False

    # Step tables only.
    columns: Sequence[str] = OPTIONAL_COLUMNS
    pieces: int = 1
    # The wait is timed as compute, as when a timer surrounds `backward()`.
    compute_holds_wait: bool = False
    # The timer starts once the batch has arrived, so only timestamps show the loading.
    loading_between_steps: bool = False
    # The job restarts at this step. Spares take the place of the hosts of `replaced_ranks`;
    # with none given, every host gets the ranks of the next.
    restart_step: int | None = None
    replaced_ranks: Sequence[int] = ()

    def __post_init__(self) -> None:
        one_of(KINDS, kind=self.kind)
        if self.compression is not None:
            one_of(("gzip", "zstd"), compression=self.compression)
        for column in self.columns:
            one_of(OPTIONAL_COLUMNS, column=column)
        at_least(1, gpus_per_host=self.gpus_per_host, pieces=self.pieces)
        within(0, 30 * 86_400_000, clock_offset_ms=self.clock_offset_ms)
        within(0, 10_000, clock_drift_ppm=self.clock_drift_ppm)
        within(-3_600_000, 3_600_000, clock_jump_ms=self.clock_jump_ms)
        restarts = self.restart_step is not None
        require(restarts or not self.replaced_ranks, "replaced_ranks needs restart_step")
        within(0, 1, lost_events=self.lost_events)
        within(0, 2**62, start_ns=self.start_ns)
        require(not (self.merged and self.truncated_ranks), "a merged file has no rank to truncate")
        for name in _TABLES_ONLY if self.kind == "kineto" else _KINETO_ONLY:
            value, default = getattr(self, name), getattr(Recording, name)
            same = tuple(value) == default if isinstance(default, tuple) else value == default
            require(same, f"{name} does not apply to {self.kind} output")


RANK_LISTS = (
    *("missing_ranks", "late_start_ranks", "truncated_ranks", "lost_collective_ranks"),
    *("lost_kernel_ranks", "zeroed_kernel_ranks", "slow_profiler_ranks", "replaced_ranks"),
)
_TABLES_ONLY = (
    *("columns", "pieces", "compute_holds_wait", "loading_between_steps"),
    *("restart_step", "replaced_ranks"),
)
_KINETO_ONLY = (
    *("truncated_ranks", "lost_collective_ranks", "step_markers", "group_metadata"),
    *("group_descriptions", "sequence_numbers", "shapes", "host_names", "old_kernel_names"),
    *("shuffled_names", "merged", "lost_kernel_ranks", "zeroed_kernel_ranks"),
    *("slow_profiler_ranks", "cut_window"),
)


@dataclass(frozen=True, kw_only=True)
class Job(Result):
    """A job to generate."""

    ranks: int
    steps: int
    layout: Layout = field(default_factory=Layout)
    faults: Sequence[Fault] = ()
    noise: Noise = field(default_factory=Noise)
    # Forward and backward time of one rank in one step.
    compute_ms: float = 200.0
    first_step: int = 0
    # The host waits only for the previous step's kernels, so it runs up to a step ahead.
    run_ahead: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        within(1, MAX_RANK + 1, ranks=self.ranks)
        within(1, 10**9, steps=self.steps)
        within(0, MAX_STEP - self.steps, first_step=self.first_step)
        within(0, 2**62, seed=self.seed)
        within(1, 600_000, compute_ms=self.compute_ms)
        layout = self.layout
        model = layout.tensor * layout.context * layout.pipeline * layout.expert
        require(
            self.ranks % model == 0,
            f"ranks ({self.ranks}) must be a multiple of tensor x context x expert x pipeline "
            f"({model})",
        )
        for fault in self.faults:
            self._check(fault)

    @property
    def stage_width(self) -> int:
        return self.ranks // self.layout.pipeline

    @property
    def replicas(self) -> int:
        return self.stage_width // (self.layout.tensor * self.layout.context)

    def has(self, cause: str) -> bool:
        return any(fault.cause == cause for fault in self.faults)

    def span_of(self, fault: Fault) -> tuple[int, int]:
        """The first and last step in which the fault may strike."""
        last = self.first_step + self.steps - 1
        return (
            self.first_step if fault.first_step is None else fault.first_step,
            last if fault.last_step is None else min(fault.last_step, last),
        )

    def _check(self, fault: Fault) -> None:
        for rank in fault.ranks:
            within(0, self.ranks - 1, **{f"a rank of {fault.cause}": rank})
        first, last = self.span_of(fault)
        require(self.first_step <= first <= last, f"{fault.cause} lies outside the job's steps")
        if FINDING_CAUSES[fault.cause] == "stage_imbalance":
            require(self.layout.pipeline > 1, f"{fault.cause} needs a pipeline")
            within(0, self.layout.pipeline - 1, stage=fault.stage or 0)
        if fault.cause == "busy_expert":
            require(self.layout.expert > 1, "busy_expert needs expert parallelism")
