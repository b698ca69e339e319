"""What is known about one window of an attempt's steps, whatever kind of file it came from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.checks import Checked
from laggard.analysis.diagnosis.excess import statistics
from laggard.analysis.diagnosis.excess.shapes import Excess, Sample
from laggard.analysis.diagnosis.operators import Comparison, OperatorTimes, read_operator_times
from laggard.analysis.replay.model import Model, Transfers
from laggard.analysis.replay.profile import Part, Profile, column_medians, median, row_medians
from laggard.lake import StoredJob
from laggard.timeline.columns import Floats, Integers, Mask, number_groups, split_rows

_SAMPLED_RANKS = 16


@dataclass(frozen=True)
class Evidence:
    job: StoredJob
    model: Model
    checked: Checked
    min_loss: float
    # The steps at its start that the window before has already accounted for.
    repeated: int = 0

    @property
    def profile(self) -> Profile:
        return self.model.profile

    @property
    def work_part(self) -> Part:
        """The part that holds a rank's compute."""
        return Part.COMPUTE if Part.COMPUTE in self.profile.parts else Part.UNEXPLAINED

    @property
    def stands_for(self) -> float:
        """The window's steps, untimed ones too, for each step that was timed."""
        untimed = self.checked.untimed_ns
        return 1.0 if untimed is None else len(untimed) / len(self.profile.steps)

    @cached_property
    def step_ns(self) -> float:
        """A usual step."""
        return median(self.model.recorded_times())

    @cached_property
    def least_ns(self) -> float:
        """Extra time a step below this is not worth a replay."""
        shortest = max(float(np.quantile(self.model.recorded_times(), 0.25)), 1.0)
        return max(thresholds.WORTH_PRICING * self.min_loss, thresholds.NEGLIGIBLE) * shortest

    @cached_property
    def fewest_steps(self) -> int:
        """The shortest slow stretch that counts as lasting."""
        return statistics.fewest_steps(self.job.info.steps)

    @property
    def every_step(self) -> Mask:
        return np.ones(len(self.profile.steps), np.bool_)

    @property
    def every_rank(self) -> Integers:
        return np.arange(len(self.profile.workers.rank))

    @cached_property
    def warm(self) -> Mask:
        """All steps but the first, which pays for start-up and for starting the profiler."""
        return np.asarray(self.profile.steps != self.job.info.first_step)

    @cached_property
    def waits(self) -> Floats:
        """[step, rank]: how long peers and the network held each rank up."""
        return self.profile.step_ns - self.profile.own

    @cached_property
    def least_wait(self) -> Floats:
        """For each step, the wait of the rank that waited least."""
        return np.asarray(np.fmin.reduce(self.waits, axis=1))

    @cached_property
    def unrest(self) -> float:
        """How much a typical rank's own time changes from one step to the next."""
        own = self.profile.own
        return statistics.series_noise(row_medians(own[:, :: -(-own.shape[1] // _SAMPLED_RANKS)]))

    @cached_property
    def transfers(self) -> Transfers:
        return self.model.transfers()

    @cached_property
    def ideal_times(self) -> Floats:
        return self.model.ideal_times()

    @cached_property
    def gpu_models(self) -> list[str | None]:
        return self.job.read("ranks", ["rank", "gpu_model"]).sort("rank")["gpu_model"].to_list()

    @cached_property
    def gpu_kind(self) -> Integers:
        """Equal for ranks on one model of GPU."""
        if None in self.gpu_models:
            return np.zeros(len(self.gpu_models), np.int64)
        return np.unique(np.array(self.gpu_models), return_inverse=True)[1]

    @cached_property
    def peer_group(self) -> Integers:
        """Equal for ranks that should take equally long: one stage, on one model of GPU."""
        return number_groups(self.profile.workers.stage, self.gpu_kind)[0]

    @cached_property
    def peer_groups(self) -> list[Integers]:
        return split_rows(self.peer_group, int(self.peer_group.max()) + 1)

    @cached_property
    def kernels(self) -> OperatorTimes | None:
        return read_operator_times(self.job, "kernels", self.profile)

    @cached_property
    def copies(self) -> OperatorTimes | None:
        return read_operator_times(self.job, "copies", self.profile)

    @cached_property
    def steps_are_inferred(self) -> bool:
        return bool((self.job.read("trace_windows", ["step_source"]) != "markers").to_numpy().any())

    @cached_property
    def loader_is_marked(self) -> bool:
        """If not, loading is only a gap at a step's start, which something else may have made."""
        marks = self.job.read("trace_windows", ["loader_spans"])["loader_spans"]
        return bool(marks.any()) if len(marks) else not self.checked.loading_is_guessed

    @property
    def shows_idle_device(self) -> bool:
        """Whether a pause counts only while the device had nothing to do."""
        return bool(self.job.files("trace_windows"))

    def level(self, matrix: Floats, sample: Sample) -> float:
        """The median rank's median."""
        return median(self.levels(matrix, sample))

    def levels(self, matrix: Floats, sample: Sample) -> Floats:
        rows = np.flatnonzero(sample.rows)
        rows = rows[:: max(1, len(rows) * len(sample.columns) // 2**16) | 1]
        if not len(rows) or not len(sample.columns):
            return np.full(len(sample.columns), np.nan)
        return column_medians(matrix[np.ix_(rows, sample.columns)])

    def may_be_slowed_by_waiting(self, excess: Excess) -> bool:
        """Kernels run slower beside a collective that waits for a far later rank."""
        peers = np.isin(self.peer_group, self.peer_group[excess.slow.columns])
        own = self.levels(self.profile.own, Sample(np.flatnonzero(peers), excess.slow.rows))
        waited = np.fmax.reduce(own) - self.level(self.profile.own, excess.slow)
        return bool(excess.extra_ns < thresholds.OVERLAP_SLOWDOWN * waited)

    def is_a_symptom(self, excess: Excess) -> bool:
        """Waiting beside a collective slows the kernels of all who wait, not those of a few."""
        if excess.part is not Part.COMPUTE or not self.may_be_slowed_by_waiting(excess):
            return False
        if self.kernels:
            return not self.on_slow_devices(excess).any()
        return 2 * len(excess.slow.columns) > len(excess.sound.columns)

    def compare_kernels(self, excess: Excess) -> Comparison | None:
        """None without operators, or if the ranks have too few in common."""
        if self.kernels is None:
            return None
        waiting = self.may_be_slowed_by_waiting(excess)
        found = self.kernels.compare(excess.slow, excess.sound, clear_only=waiting)
        return found if found.compared.any() else None

    def on_slow_devices(self, excess: Excess) -> Mask:
        """For each of its ranks, whether slower kernels on equal work explain the extra time."""
        found = self.compare_kernels(excess)
        if found is None:
            return np.zeros(len(excess.slow.columns), np.bool_)
        slower, part = found.overall_ratio - 1, thresholds.EXPLAINS
        # A device that may be sound is blamed only if it explains nearly all.
        needed = np.where(slower >= thresholds.CLEAR_GAP, part, 1 - part) * excess.extra_ns
        return found.broadly_slower & (slower * excess.usual_ns > needed)

    def slower_copies(self, excess: Excess) -> Comparison | None:
        """How its ranks' copies compare, if slower ones explain the extra time."""
        if self.copies is None:
            return None
        found = self.copies.compare(excess.slow, excess.sound)
        extra = self.levels(self.copies.everything, excess.slow) * (1 - 1 / found.overall_ratio)
        return found if median(extra) > thresholds.EXPLAINS * excess.extra_ns else None

    def more_tokens(self, excess: Excess) -> Floats:
        """For each of its ranks, its share of extra tokens if they explain the time; else 0."""
        tokens = self.profile.tokens
        if tokens is None:
            return np.zeros(len(excess.slow.columns))
        more = self.levels(tokens, excess.slow) / max(self.level(tokens, excess.sound), 1) - 1
        return np.where(more * excess.usual_ns > thresholds.EXPLAINS * excess.extra_ns, more, 0)

    def has_replicas(self, columns: Integers) -> bool:
        """Whether a stage's ranks are more than one tensor-parallel group."""
        info = self.job.info
        return len(columns) > max(info.layout.get("tensor", 1) // info.gpus_per_rank, 1)

    def may_be_one_machine(self, columns: Integers) -> bool:
        return len(self.hosts(columns)) == 1 or not self.has_replicas(columns)

    def ranks(self, columns: Integers) -> tuple[int, ...]:
        return tuple(self.profile.workers.rank[columns].tolist())

    def hosts(self, columns: Integers) -> tuple[str, ...]:
        named = (self.profile.workers.host[column] for column in columns.tolist())
        return tuple(dict.fromkeys(host for host in named if host is not None))

    def stage_of(self, columns: Integers) -> int | None:
        """None without a pipeline, or if they are in several stages."""
        workers = self.profile.workers
        stages = np.unique(workers.stage[columns])
        return int(stages[0]) if len(stages) == 1 and len(workers.stages) > 1 else None

    def span(self, rows: Mask) -> tuple[int, int]:
        steps = self.profile.steps[rows]
        return int(steps[0]), int(steps[-1])
