"""Recasts a device's events and its host's as Kineto's, so that they are read in the same way."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from laggard import limits
from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.spans import NO_TIME, Kind, Op, RankTrace
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Events, Integers, Mask
from laggard.readers.traces.kineto import kineto_trace
from laggard.readers.traces.launches import pair_calls
from laggard.readers.traces.named_spans import number_steps
from laggard.readers.traces.process import Process
from laggard.readers.traces.xla import names
from laggard.readers.traces.xla.profile import Profile, XlaEvents

# What an event is, as far as its place in the profile tells.
_HOST, _STEP, _LAUNCH, _KERNEL, _OPERATION, _CONTAINER = range(6)
_SORTS = 6


class Recaster:
    def __init__(self, profile: Profile, on_host: Mask, warn: Callable[[str], None]) -> None:
        self._profile, self._warn = profile, warn
        events, texts = profile.events, profile.texts
        noise = np.array([names.is_bookkeeping(text) for text in texts])
        launches = on_host & (events.correlation != NO_TIME)
        self._launches = events.take(launches)
        self._host = events.take(
            on_host & ~launches & ~noise[events.name] & (events.instruction == 0)
        )
        self._calls = _calls_by_function(self._host, texts)

    def trace(self, work_rows: Integers, run_rows: Integers, kind: str) -> RankTrace:
        events, host = self._profile.events, self._host
        work = events.take(work_rows[np.argsort(events.start_ns[work_rows], kind="stable")])
        if kind == "GPU":
            launches = self._launches.take(np.isin(self._launches.correlation, work.correlation))
            sorts = np.full(len(work_rows), _KERNEL)
        else:
            work, launches = self._with_calls(_within_runs(work, events.take(run_rows)))
            sorts = np.where(_holds_others(work) & (kind == "TPU"), _CONTAINER, _OPERATION)
        is_step = (host.step >= 0) & (host.step <= limits.MAX_STEP)
        sorts = np.concatenate(
            [np.where(is_step, _STEP, _HOST), np.full(len(launches.line), _LAUNCH), sorts]
        )
        own = XlaEvents.concatenate([host, launches, work])
        process = Process.classify(self._as_kineto(own, sorts), names.classify_xla, self._warn)
        marks = process.kind == Kind.STEP
        process.step[marks] = np.where(sorts == _STEP, own.step, process.step)[marks]
        number_steps(process.kind, process.step, own.start_ns, own.duration_ns)
        return kineto_trace(process, {})

    def _with_calls(self, work: XlaEvents) -> tuple[XlaEvents, XlaEvents]:
        """Only GPU kernels name their launch. Elsewhere, a function's runs follow its calls."""
        runs, first, run = np.unique(work.run, return_index=True, return_inverse=True)
        call = np.full(len(runs), -1)
        for module in np.unique(work.module[first]).tolist():
            calls = self._calls.get(names.function_of(self._profile.texts[module]))
            if calls is not None:
                own = np.flatnonzero(work.module[first] == module)
                alike = np.zeros(len(calls), np.int8), np.zeros(len(own), np.int8)
                began = self._host.start_ns[calls], work.start_ns[first[own]]
                call[own] = np.append(calls, -1)[pair_calls(began[0], alike[0], began[1], alike[1])]
        used = np.unique(call[call >= 0])
        launches = replace(self._host.take(used), correlation=used)
        return replace(work, correlation=np.where(call >= 0, call, NO_TIME)[run]), launches

    def _as_kineto(self, events: XlaEvents, sorts: Integers) -> Events:
        """Events that differ only in their times share a signature, which is described once."""
        is_work = sorts >= _KERNEL
        # A CPU device's operations hop between threads, so their kind decides their lane.
        line = np.where(sorts > _KERNEL, 0, events.line)
        signature = (line * _SORTS + sorts).astype(np.int32)
        for column in (events.name, events.instruction * is_work, events.kernel_details * is_work):
            _, signature = distinct_pairs(signature, column.astype(np.int32))
        example = np.empty(signature.max() + 1, np.int64)
        example[signature] = np.arange(len(signature))
        codes = {"": 0}
        fields = np.full((len(example), len(Field)), ABSENT, np.int32, order="F")
        for row, at in enumerate(example.tolist()):
            for field, value in self._describe(events, int(sorts[at]), at).items():
                is_text = isinstance(value, str)
                fields[row, field] = ~codes.setdefault(str(value), len(codes)) if is_text else value
        times = events.start_ns, events.duration_ns, events.correlation
        return Events(signature, *times, fields, list(codes))

    def _describe(self, events: XlaEvents, sort: int, row: int) -> dict[Field, str | int]:
        texts, line = self._profile.texts, int(events.line[row])
        name = texts[events.name[row]]
        if sort < _KERNEL:
            category = {_STEP: names.STEP, _LAUNCH: "cuda_runtime"}.get(sort, "user_annotation")
            if sort == _HOST and name.startswith("$"):
                category, name = "python_function", names.frame_name(name)
            return {Field.CATEGORY: category, Field.NAME: name, Field.TID: line}
        found = names.collective(texts[events.instruction[row]]) or names.collective(name)
        op, half = found or (Op.UNKNOWN, None)
        if sort == _KERNEL:
            is_copy = name.lower().startswith(("memcpy", "memset", "__amd_rocclr_"))
            category = "gpu_memcpy" if is_copy else "kernel"
            stream = self._profile.lines[line].name.removeprefix("Stream #").partition("(")[0]
            lane = (
                int(stream) if stream.isascii() and stream.isdigit() and len(stream) < 9 else line
            )
        elif found and half != "start":
            category, lane = f"{names.OPERATION}:{op.name}", 1
        elif found or sort == _CONTAINER or names.is_control_flow(name):
            category, lane = names.CONTAINER, 2
        else:
            category, lane = names.OPERATION, 0
        return {
            Field.CATEGORY: category,
            Field.NAME: name,
            Field.PID: 0,
            Field.TID: lane,
            Field.GRID: names.launch_grid(texts[events.kernel_details[row]]),
            # RCCL gives every collective the same kernel.
            Field.COLLECTIVE: op.name if op else "",
        }


def _calls_by_function(host: XlaEvents, texts: list[str]) -> dict[str, Integers]:
    """The rows of each compiled function's calls, in order. JAX nests a call inside its twin."""
    found = {}
    for code in np.flatnonzero(np.bincount(host.name, minlength=1)).tolist():
        if function := names.called_function(texts[code]):
            rows = np.flatnonzero(host.name == code)
            rows = rows[np.argsort(host.start_ns[rows], kind="stable")]
            start = host.start_ns[rows]
            busy_until = np.maximum.accumulate(start + host.duration_ns[rows])
            found[function] = rows[start >= np.append(NO_TIME, busy_until[:-1])]
    return found


def _within_runs(work: XlaEvents, runs: XlaEvents) -> XlaEvents:
    """A TPU's operations name neither module nor run, but lie inside an event that does."""
    if not len(runs.line):
        return work
    runs = runs.take(np.argsort(runs.start_ns))
    run = np.searchsorted(runs.start_ns, work.start_ns, side="right") - 1
    return replace(work, run=run, module=np.append(runs.name, 0)[run])


def _holds_others(work: XlaEvents) -> Mask:
    """Loops and calls, whose time is that of the operations inside them."""
    order = np.lexsort((-work.duration_ns, work.start_ns, work.line))
    line, start = work.line[order], work.start_ns[order]
    end = start + work.duration_ns[order]
    holds = np.zeros(len(order), np.bool_)
    holds[order[:-1]] = (line[1:] == line[:-1]) & (start[1:] < end[:-1]) & (end[1:] <= end[:-1])
    return holds
