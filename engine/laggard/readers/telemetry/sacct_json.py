"""Slurm's `sacct --json`, from 21.08 on."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import LAST_SECOND, SECOND_NS, Batch, from_records, message
from laggard.readers.telemetry.documents import json_mentions, read_documents, records
from laggard.readers.telemetry.hostlist import HostLists, expand_hosts
from laggard.readers.telemetry.slurm_components import join_components
from laggard.readers.text.problems import Problems

_Whole = Annotated[int, msgspec.Meta(ge=-(2**31), le=LAST_SECOND)]


class _Boxed(msgspec.Struct):
    """How Slurm writes a number from 23.02 on."""

    set: bool = True
    number: _Whole = 0


_Number = _Whole | _Boxed | None


class _Time(msgspec.Struct):
    submission: _Number = None
    start: _Number = None
    end: _Number = None


class _State(msgspec.Struct):
    current: str | list[str] = ""


class _Resource(msgspec.Struct):
    type: str
    name: str | None = None
    count: int = 0


class _Resources(msgspec.Struct):
    allocated: list[_Resource] | None = None


class _Signal(msgspec.Struct):
    id: _Number = None
    signal_id: _Number = None


class _Exit(msgspec.Struct):
    return_code: _Number = None
    signal: _Signal = msgspec.field(default_factory=_Signal)


class _Array(msgspec.Struct):
    job_id: _Number = None
    task_id: _Number = None


class _Component(msgspec.Struct):
    """Its place in a heterogeneous job."""

    job_id: _Number = None
    job_offset: _Number = None


class _Job(msgspec.Struct):
    job_id: _Whole
    time: _Time
    name: str | None = None
    nodes: str | None = None
    state: _State = msgspec.field(default_factory=_State)
    tres: _Resources = msgspec.field(default_factory=_Resources)
    exit_code: _Exit = msgspec.field(default_factory=_Exit)
    array: _Array = msgspec.field(default_factory=_Array)
    het: _Component = msgspec.field(default_factory=_Component)

    def __post_init__(self) -> None:
        expand_hosts(self.nodes or "")
        if not (_moment(self.time.start) or _moment(self.time.submission)):
            raise ValueError("it has neither a start nor a submission time")


class _Reply(msgspec.Struct):
    jobs: list[msgspec.Raw]
    errors: list[Any] = []
    warnings: list[Any] = []


def _recognises(file: InputFile) -> bool:
    return json_mentions(file, r'"jobs"\s*:\s*\[', r'"[Ss]lurm"\s*:|"derived_exit_code"|"tres"')


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    host_lists = HostLists(file.name)
    with Problems(file, context, "job") as problems:
        for reply in read_documents(file, _Reply, "the output of sacct --json"):
            for remark in reply.errors + reply.warnings:
                problems.note(f"sacct said: {message(str(remark))}")
            jobs = records(reply.jobs, _Job, problems)
            rows = from_records("allocations", [_allocation(job, host_lists) for job in jobs]).rows
            yield Batch("allocations", join_components(rows))


def _job_id(job: _Job) -> str:
    """As the table form spells it, so that the two agree."""
    array, task = _plain(job.array.job_id), _plain(job.array.task_id)
    if leader := _small(_plain(job.het.job_id)):
        return f"{leader}+{_small(_plain(job.het.job_offset)) or 0}"
    return f"{array}_{task}" if array and task is not None else str(job.job_id)


def _allocation(job: _Job, host_lists: HostLists) -> dict[str, Any]:
    start, submit = _moment(job.time.start), _moment(job.time.submission)
    states = job.state.current
    signal = job.exit_code.signal
    return {
        "time_ns": start or submit,
        "submit_ns": submit,
        "start_ns": start,
        "end_ns": _moment(job.time.end),
        "scheduler": "slurm",
        "scheduler_job": _job_id(job),
        "name": job.name,
        "state": states if isinstance(states, str) else next(iter(states), None),
        "exit_code": _small(_plain(job.exit_code.return_code)),
        "exit_signal": _small(_plain(signal.id) or _plain(signal.signal_id) or 0),
        "hosts": host_lists.expand(job.nodes or ""),
        "gpus": _small(_gpus(job.tres.allocated or [])),
    }


def _gpus(allocated: list[_Resource]) -> int | None:
    counts = {one.name or "": one.count for one in allocated if one.type == "gres"}
    by_model = sum(count for name, count in counts.items() if name.startswith("gpu:"))
    return counts.get("gpu", by_model) if allocated else None


def _plain(number: _Number) -> int | None:
    if isinstance(number, _Boxed):
        return number.number if number.set else None
    return number


def _small(number: int | None) -> int | None:
    """Slurm writes "no value" as a number just under 2**32."""
    return number if number is not None and 0 <= number < 2**31 else None


def _moment(number: _Number) -> int | None:
    seconds = _plain(number) or 0
    return seconds * SECOND_NS if 0 < seconds < 2**32 - 2 else None


READER = Reader("Slurm sacct JSON", Family.TELEMETRY, _recognises, _read)
