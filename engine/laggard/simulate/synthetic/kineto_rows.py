"""Fills the event templates with one run's times, as each rank's profiler would have seen them."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.simulation import fill_templates as filling
from laggard.kernels.simulation import synthetic_job as vm
from laggard.simulate.synthetic import groups as rows
from laggard.simulate.synthetic import kineto_events as events
from laggard.simulate.synthetic.hosts import Hosts
from laggard.simulate.synthetic.program import Instruction
from laggard.simulate.synthetic.run import TOKENS_PER_MICROBATCH, Simulation
from laggard.simulate.synthetic.spec import Recording
from laggard.simulate.synthetic.templates import Formatter

# Kineto counts from the wall time rounded down to a multiple of this.
_BASE_PERIOD_NS = 7_889_238 * 10**9
FIRST_PID = 40_000
_LISTED_RANKS = 30
_BATCH_ROWS = 20_000
_DOCUMENTS = 32
# The share of a rank's device records that is lost or zeroed.
_DAMAGED = 1 / 3
_STYLES = (
    dict.fromkeys(events.TIME_FIELDS, filling.THOUSANDTHS)
    | dict.fromkeys(events.NUMBER_FIELDS, filling.INTEGER)
    | dict.fromkeys(events.TEXT_FIELDS, filling.TEXT)
)
_DEVICE_TIMES = [list(_STYLES).index(name) for name in ("start", "duration")]
_ON_DEVICE = (vm.COPY, vm.COMPUTE, vm.EXPERT, vm.OPTIMIZE, vm.POST, vm.SEND, vm.RECV)

Ints = NDArray[np.int64]


def base_time_ns(recording: Recording) -> int:
    return recording.start_ns // _BASE_PERIOD_NS * _BASE_PERIOD_NS


class EventText:
    """The events of every rank. Arrays here are [step, instruction, rank] or broadcast to it."""

    def __init__(self, simulation: Simulation, recording: Recording, hosts: Hosts) -> None:
        self.job, self.groups, self.program = simulation.job, simulation.groups, simulation.program
        self.recording, self.hosts = recording, hosts
        held_up = recording.slow_profiler_ranks
        run = list(simulation.run(simulation.faults, keep_times=True, held_up=held_up))
        self.times = np.concatenate([part.times for part in run])
        # When rank 0 began and ended each step.
        end = [each.action for each in self.program].index(vm.END)
        began, ended = self.times[:, vm.STARTED, end, 0], self.times[:, vm.ENDED, end, 0]
        self.jump_at = (0.7 * began + 0.3 * ended)[self.job.steps // 2]
        self.window = 0.45 * began[0] + 0.55 * ended[0], 0.35 * began[-1] + 0.65 * ended[-1]
        self.tokens = np.concatenate(
            [part.stretch.tokens * part.stretch.width[:, None] for part in run]
        )
        self.expert_work = np.concatenate([part.stretch.conditions.expert_work for part in run])
        self.document_length = np.concatenate([part.stretch.document_length for part in run])
        self.evaluation = np.concatenate(
            [part.stretch.conditions.operator_time[:, vm.EVALUATION] for part in run]
        )
        members = [group.ranks for group in self.groups.communicators]
        self.group_size = np.array([len(ranks) for ranks in members])
        self.group_start = np.array([ranks[0] for ranks in members])
        self.group_stride = np.array([_stride(ranks) for ranks in members])
        self.template, templates = self._templates()
        descriptions = [
            group.description if recording.group_descriptions else "undefined"
            for group in self.groups.communicators
        ]
        self.formatter = Formatter(templates, _STYLES, [*map(_listed, members), *descriptions])

    def by_rank(self) -> Iterator[tuple[int, bytes]]:
        width = self.job.stage_width
        stages = np.array([instruction.stage for instruction in self.program])
        for stage in range(self.job.layout.pipeline):
            visible = np.flatnonzero((stages == stage) & (self.template >= 0))
            batch = max(1, _BATCH_ROWS // (self.job.steps * len(visible)))
            for first in range(stage * width, (stage + 1) * width, batch):
                ranks = slice(first, min(first + batch, (stage + 1) * width))
                yield from self._format(visible, ranks)

    def _templates(self) -> tuple[Ints, list[str]]:
        """Each instruction's template, or -1, and the distinct templates.

        Each template is followed by its twin without the device's events.
        """
        numbers: dict[Instruction, int] = {}
        templates: list[str] = []
        chosen = []
        for instruction in self.program:
            look = instruction._replace(stage=0, microbatch=0, refers=0, peer_stage=0)
            if look not in numbers:
                size = self.group_size[self.groups.channel[self._group_row(look), 0]]
                text = events.template_of(look, int(size), self.recording)
                numbers[look] = len(templates) if text else -1
                twin = events.template_of(look, int(size), self.recording, host_only=True)
                templates += [text, twin]
            chosen.append(numbers[look])
        return np.array(chosen), templates

    def _group_row(self, instruction: Instruction) -> int:
        if instruction.dimension != rows.LINK:
            return instruction.dimension
        back = instruction.backward and self.groups.has(rows.PIPELINE_BACK)
        return rows.PIPELINE_BACK if back else rows.PIPELINE

    def _format(self, visible: Ints, ranks: slice) -> Iterator[tuple[int, bytes]]:
        program = [self.program[index] for index in visible]
        numbers = np.arange(ranks.start, ranks.stop)
        first = ranks.start % self.job.stage_width
        true_ns = self.times[..., first : first + len(numbers)][:, :, visible]
        fields = self._times(true_ns, ranks) | self._identities(len(program), numbers)
        fields |= self._shapes(program, ranks) | self._communicators(program, numbers)
        values = np.empty((len(_STYLES), *fields["start"].shape), np.int64)
        for column, name in enumerate(_STYLES):
            values[column] = fields[name]
        actions = np.array([instruction.action for instruction in program])
        on_device = np.tile(np.isin(actions, _ON_DEVICE), self.job.steps)
        progress = np.linspace(0, 1, len(on_device))
        for member, rank in enumerate(numbers.tolist()):
            kept = self._kept(rank, actions, fields["duration"][:, :, member])
            if self.recording.cut_window:
                kept &= true_ns[:, vm.LAUNCHED, :, member] >= self.window[0]
                kept &= true_ns[:, vm.ENDED, :, member] <= self.window[1]
            chosen = np.where(kept, self.template[visible], -1).ravel()
            own = np.ascontiguousarray(values[..., member].reshape(len(_STYLES), -1).T)
            if rank in self.recording.lost_kernel_ranks:
                chosen[kept.ravel() & on_device & (progress < _DAMAGED)] += 1
            if rank in self.recording.zeroed_kernel_ranks:
                zeroed = np.flatnonzero(on_device & (progress > 1 - _DAMAGED))
                own[zeroed[:, None], _DEVICE_TIMES] = 0
            yield rank, self.formatter.format(chosen, own)

    def _times(self, true_ns: NDArray[np.float64], ranks: slice) -> dict[str, Ints]:
        since_base = self.recording.start_ns - base_time_ns(self.recording)
        # A merged file has no header to hold a base.
        origin = self.recording.start_ns if self.recording.merged else since_base
        clock = self.hosts.read_clock(true_ns, ranks) + origin
        duration = clock[:, vm.ENDED] - clock[:, vm.STARTED]
        clock += (true_ns > self.jump_at) * self.hosts.jump_ns[ranks]
        return {
            "start": clock[:, vm.STARTED],
            "duration": duration,
            **{f"host{d}": clock[:, vm.LAUNCHED] + d * events.NESTING_NS for d in range(4)},
        }

    def _identities(self, instructions: int, ranks: Ints) -> dict[str, Ints]:
        steps = self.job.steps
        serial = np.arange(steps * instructions).reshape(steps, instructions, 1)
        if self.recording.merged:
            serial = serial + ranks * steps * len(self.program)
        gpu, pid = self.hosts.gpu[ranks], FIRST_PID + 2 * ranks
        return {
            "rank": ranks,
            "pid": pid,
            "autograd": pid + 1,
            "device": gpu,
            "device_pid": pid + 10**8 if self.recording.merged else gpu,
            "step": self.job.first_step + np.arange(steps).reshape(-1, 1, 1),
            "correlation": 7 * serial + 100,
            **{f"id{depth}": 4 * serial + depth + 1 for depth in range(4)},
        }

    def _shapes(self, program: list[Instruction], ranks: slice) -> dict[str, Ints]:
        share = self.tokens[:, :, ranks][:, [instruction.microbatch for instruction in program]]
        experts = [instruction.action == vm.EXPERT for instruction in program]
        share[:, experts] *= self.expert_work[:, None, ranks]
        evaluated = [instruction.operator == vm.EVALUATION for instruction in program]
        share[:, evaluated] *= self.evaluation[:, None, ranks]
        tokens = np.maximum(1, np.rint(share * TOKENS_PER_MICROBATCH)).astype(np.int64)
        columns = np.array([events.widths(instruction)[1:] for instruction in program])
        return {
            "tokens": tokens,
            "blocks": -(-tokens // 128) * (columns // 128),
            "documents": np.ceil(_DOCUMENTS / self.document_length[:, None, ranks]).astype(
                np.int64
            ),
        }

    def _communicators(self, program: list[Instruction], ranks: Ints) -> dict[str, Ints]:
        group = self.groups.channel[:, ranks][[self._group_row(each) for each in program]]
        # Sends and receives count on their own rank, so the two ends' numbers differ.
        counters = [
            (int(number), each.action == vm.POST, each.dimension == rows.LINK)
            for number, each in zip(group[:, 0], program, strict=True)
        ]
        seen: Counter[tuple[int, bool, bool]] = Counter()
        order = []
        for counter in counters:
            seen[counter] += 1
            order.append([seen[counter]])
        per_step = np.array([[seen[counter]] for counter in counters])
        steps = self.job.first_step % 10**9 + np.arange(self.job.steps).reshape(-1, 1, 1)
        peer_stage = np.array([[each.peer_stage] for each in program])
        return {
            "seq": steps * per_step + np.array(order),
            "position": self.groups.stage[ranks],
            "peer_position": peer_stage,
            "peer": peer_stage * self.job.stage_width + ranks % self.job.stage_width,
            "group": group,
            "group_size": self.group_size[group],
            "group_start": self.group_start[group],
            "group_stride": self.group_stride[group],
            "group_ranks": group,
            "group_description": group + len(self.group_size),
        }

    def _kept(self, rank: int, actions: Ints, durations: Ints) -> NDArray[np.bool_]:
        recording = self.recording
        kept = durations > 0
        if recording.lost_events:
            chance = np.random.default_rng([self.job.seed, 4, rank]).random(kept.shape)
            kept &= (chance >= recording.lost_events) | ~np.isin(actions, _ON_DEVICE)
        if rank in recording.late_start_ranks:
            kept[0] = False
        if rank in recording.lost_collective_ranks:
            posts = np.flatnonzero(actions == vm.POST)
            kept[len(kept) // 2, posts[len(posts) // 2 :][:1]] = False
        return kept


def _stride(ranks: list[int]) -> int:
    """0 if the ranks are not evenly spaced."""
    gaps = np.unique(np.diff(ranks))
    return int(gaps[0]) if len(gaps) == 1 else 0


def _listed(ranks: list[int]) -> str:
    if len(ranks) <= _LISTED_RANKS:
        return str(ranks)
    return f"{str(ranks[: _LISTED_RANKS - 1])[:-1]}, ..., {ranks[-1]}]"
