"""Follows one job's folder, and alerts once for each change of state."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import polars as pl

from laggard.operations.recording.capture import Capture
from laggard.operations.watch.alerts import TROUBLE, Alert, Condition, Poll, State
from laggard.operations.watch.captures import (
    CaptureBudget,
    CaptureLog,
    Explain,
    ask_within,
    collect,
    explained,
)
from laggard.operations.watch.files import Seen, as_path, scan
from laggard.operations.watch.slowdown import Trend, follow
from laggard.operations.watch.stall import Stall, judge_stall
from laggard.operations.watch.steps import Progress, StepJoiner
from laggard.operations.watch.tail import Cursor, Tail
from laggard.operations.watch.traces import Diagnose, NewTraces
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
from laggard.readers.rank_status import status_files
from laggard.recorder.settings import DUMPS_FOLDER
from laggard.units import listed, ranks_named

Source = Literal["steps", "traces"]

_LEAST_HANG_S = 60.0
_OUTBOX_ALERTS = 100
_HEALTHY = Condition("healthy", "")


class Memory(msgspec.Struct):
    """All that a watcher knows. Saved after each poll, it lets another carry on."""

    version: Literal[1] = 1
    files: dict[bytes, Seen] = {}
    cursors: dict[bytes, Cursor] = {}
    progress: Progress = msgspec.field(default_factory=Progress)
    trend: Trend = msgspec.field(default_factory=Trend)
    announced: dict[Source, Condition] = {}
    # The Unix times of the latest row and of the latest poll.
    progress_s: float = 0.0
    polled_s: float = 0.0
    # Until a block of steps has been judged, the longest step stands for the usual one.
    early_step_ns: int = 0
    outbox: list[str] = []
    captures: CaptureLog = msgspec.field(default_factory=CaptureLog)


@dataclass(frozen=True)
class Settings:
    folder: Path
    job: str
    slowdown: float
    hang_after_s: float | None
    options: ReadOptions
    hosts: Mapping[int, str]
    url: str | None = None
    # None to take no profiles.
    capture: CaptureBudget | None = None


class Watcher:
    def __init__(
        self,
        settings: Settings,
        memory: Memory,
        diagnose: Diagnose,
        webhook: Webhook | None,
        explain: Explain | None = None,
    ) -> None:
        """Without `explain`, the profiles of a capture are judged as any new traces are."""
        self.memory, self._explain = memory, explain
        self._settings, self._webhook = settings, webhook
        self._traces = NewTraces(diagnose)

    def poll(self, now_s: float) -> Poll:
        """Reads what is new. Alerts for the webhook wait in the outbox for `deliver`."""
        memory = self.memory
        taken = collect(memory.captures, self._settings.folder)
        memory.files = scan(self._settings.folder, memory.files)
        alerts = list(self._explained(taken, now_s)) if taken else []
        alerts += self._announce("steps", list(self._step_conditions(now_s)), now_s)
        # The recorder's dumps come and go with a stall, which its statuses have already told of.
        if any(seen.new_trace for seen in memory.files.values()) and next(
            status_files(self._settings.folder), None
        ):
            self._pass_over(self._settings.folder / DUMPS_FOLDER)
        alerts += self._announce(
            "traces", list(self._traces.conditions(memory.files, now_s)), now_s
        )
        memory.polled_s = now_s
        return Poll(alerts, {source: known.state for source, known in memory.announced.items()})

    def deliver(self) -> bool:
        """Sends the outbox in order until one alert fails, and says whether any has left it."""
        outbox, before = self.memory.outbox, len(self.memory.outbox)
        while self._webhook and outbox and self._webhook.post(outbox[0]):
            outbox.pop(0)
        return len(outbox) < before

    def _step_conditions(self, now_s: float) -> Iterator[Condition]:
        memory, settings = self.memory, self._settings
        tail = Tail(memory.files, memory.cursors, settings.options)
        joiner, grew = StepJoiner(memory.progress), False
        while tail.has_more:
            rows = tail.read(memory.progress.last_step)
            if rows.height:
                grew = True
                memory.early_step_ns = int(rows["step_ns"].to_numpy().max())
            yield from self._judged(joiner.add(rows))
        if grew:
            # The file server's clock may be off, but the rows came after the last poll.
            memory.progress_s = min(max(tail.modified_ns / 1e9, memory.polled_s), now_s)
        yield from self._judged(joiner.settle(now_s - memory.progress_s))
        stall = Stall(memory.progress.last_step, memory.progress_s, now_s, self._hang_limit_s())
        # Reading every rank's status is costly, so skip it for a large job that is clearly running.
        running = grew and now_s - memory.progress_s < 10 and len(memory.progress.last_step) > 64
        if not running and (stalled := judge_stall(settings.folder, stall)):
            yield stalled
        elif grew:
            step = max(memory.progress.last_step.values(), default=None)
            now = memory.trend.condition
            yield (
                Condition("healthy", "steps are arriving", step) if now.state == "healthy" else now
            )

    def _judged(self, blocks: Iterable[pl.DataFrame]) -> Iterator[Condition]:
        trend, judged_hosts = self.memory.trend, self.memory.progress.judged_hosts
        for rows in blocks:
            hosts = dict(rows.select("rank", "host").drop_nulls().unique().rows())
            if moved := {r for r, host in hosts.items() if judged_hosts.get(r, host) != host}:
                yield from self._after_a_move(moved, rows.select(pl.min("step")).item())
            judged_hosts |= hosts
            for condition in follow(trend, rows, self._settings.slowdown):
                trend.condition = self._on_hosts(condition)
                yield trend.condition

    def _on_hosts(self, condition: Condition) -> Condition:
        """Names the hosts that ran the judged steps, which may have been replaced since."""
        now, then = self.memory.progress.hosts, self.memory.progress.judged_hosts
        told = {r: host for r, host in self._settings.hosts.items() if now.get(r) == then.get(r)}
        known = then | told
        return replace(condition, hosts=sorted({known[r] for r in condition.ranks if r in known}))

    def _after_a_move(self, moved: set[int], step: int) -> Iterator[Condition]:
        """A rank's new host is judged by its own steps alone."""
        trend = self.memory.trend
        trend.window, trend.episodes = [], []
        if gone := sorted(moved.intersection(trend.stragglers)):
            trend.stragglers = [rank for rank in trend.stragglers if rank not in moved]
            message = f"{ranks_named(gone)} moved to another host, which is being watched"
            trend.condition = (
                self._on_hosts(replace(trend.condition, ranks=trend.stragglers))
                if trend.stragglers
                else Condition("healthy", message, step)
            )
            yield trend.condition

    def _hang_limit_s(self) -> float:
        trend = self.memory.trend
        usual_ns = trend.usual_gap_ns or self.memory.early_step_ns
        learnt_s = max(5 * usual_ns, 2 * trend.longest_gap_ns) / 1e9
        return self._settings.hang_after_s or max(_LEAST_HANG_S, learnt_s)

    def _announce(
        self, source: Source, conditions: list[Condition], now_s: float
    ) -> Iterator[Alert]:
        memory, settings = self.memory, self._settings
        for condition in conditions:
            before = memory.announced.get(source, _HEALTHY)
            memory.announced[source] = condition
            if condition.state == before.state and set(condition.ranks) <= set(before.ranks):
                continue
            # When catching up on old rows, only trouble that is still going on can be profiled.
            standing = source == "steps" and conditions[-1].state == condition.state
            plan = ""
            if settings.capture and standing and condition.state in ("straggling", "slow"):
                plan = ask_within(settings.capture, memory.captures, settings.folder, now_s)
            yield self._alert(source, condition, before.state, now_s, plan)

    def _explained(self, taken: Capture, now_s: float) -> Iterator[Alert]:
        """This follows up an alert, and changes no state."""
        if self._explain:
            self._pass_over(Path(taken.folder))
            trouble = self.memory.announced.get("steps", _HEALTHY)
            found, report = explained(taken, self._explain, trouble)
            yield self._alert("traces", found, trouble.state, now_s, report)

    def _pass_over(self, folder: Path) -> None:
        for path, seen in self.memory.files.items():
            seen.new_trace = seen.new_trace and as_path(path).parent != folder

    def _alert(
        self, source: Source, condition: Condition, previous: State, now_s: float, ending: str
    ) -> Alert:
        memory = self.memory
        known = {**memory.progress.hosts, **self._settings.hosts}
        hosts = condition.hosts or sorted({known[r] for r in condition.ranks if r in known})
        where = f" (host{'s' * (len(hosts) > 1)} {listed(hosts)})" if hosts else ""
        alert = Alert(
            time_ns=int(now_s * 1e9),
            job=self._settings.job,
            source=source,
            previous=previous,
            state=condition.state,
            step=condition.step,
            ranks=condition.ranks,
            hosts=hosts,
            slowdown=condition.slowdown,
            lost_fraction=condition.lost_fraction,
            message=condition.message + where + ending,
            url=self._settings.url,
        )
        # A job that starts or ends well is no reason to page anyone.
        if self._webhook and (alert.state in TROUBLE or previous in TROUBLE):
            memory.outbox = [*memory.outbox, alert.text][-_OUTBOX_ALERTS:]
        return alert
