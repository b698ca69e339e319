"""Follows one job's folder, and alerts once for each change of state."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import polars as pl

from laggard.operations.watch.alerts import TROUBLE, Alert, Condition, Poll
from laggard.operations.watch.files import Seen, scan
from laggard.operations.watch.slowdown import Trend, follow
from laggard.operations.watch.stall import Stall, judge_stall
from laggard.operations.watch.steps import Progress, StepJoiner
from laggard.operations.watch.tail import Cursor, Tail
from laggard.operations.watch.traces import Diagnose, NewTraces
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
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


@dataclass(frozen=True)
class Settings:
    folder: Path
    job: str
    slowdown: float
    hang_after_s: float | None
    options: ReadOptions
    hosts: Mapping[int, str]
    url: str | None = None


class Watcher:
    def __init__(
        self, settings: Settings, memory: Memory, diagnose: Diagnose, webhook: Webhook | None
    ) -> None:
        self.memory = memory
        self._settings, self._webhook = settings, webhook
        self._traces = NewTraces(diagnose)

    def poll(self, now_s: float) -> Poll:
        """Reads what is new. Alerts for the webhook wait in the outbox for `deliver`."""
        memory = self.memory
        memory.files = scan(self._settings.folder, memory.files)
        alerts = list(self._announce("steps", self._step_conditions(now_s), now_s))
        alerts += self._announce("traces", self._traces.conditions(memory.files, now_s), now_s)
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
        # A large job that is plainly running is spared a read of every rank's status.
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
        trend.window = []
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
        self, source: Source, conditions: Iterable[Condition], now_s: float
    ) -> Iterator[Alert]:
        memory = self.memory
        for condition in conditions:
            before = memory.announced.get(source, _HEALTHY)
            memory.announced[source] = condition
            if condition.state == before.state and set(condition.ranks) <= set(before.ranks):
                continue
            known = {**memory.progress.hosts, **self._settings.hosts}
            hosts = condition.hosts or sorted({known[r] for r in condition.ranks if r in known})
            where = f" (host{'s' * (len(hosts) > 1)} {listed(hosts)})" if hosts else ""
            alert = Alert(
                time_ns=int(now_s * 1e9),
                job=self._settings.job,
                source=source,
                previous=before.state,
                state=condition.state,
                step=condition.step,
                ranks=condition.ranks,
                hosts=hosts,
                slowdown=condition.slowdown,
                message=condition.message + where,
                url=self._settings.url,
            )
            # A job that starts or ends well is no reason to page anyone.
            if self._webhook and (alert.state in TROUBLE or before.state in TROUBLE):
                memory.outbox = [*memory.outbox, alert.text][-_OUTBOX_ALERTS:]
            yield alert
