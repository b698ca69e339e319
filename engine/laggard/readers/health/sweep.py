"""The file that `laggard sweep` writes."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.health.documents import printed_documents
from laggard.readers.health.results import SpeedRun

VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Rate = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


class SweepRun(msgspec.Struct, frozen=True, kw_only=True):
    test: str
    hosts: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    ranks: _Count
    gpu: _Count | None = None
    rank: _Count | None = None
    device: str
    setup: str
    unit: str
    size: _Count
    seconds: _Rate
    # One for each equal part of `seconds`.
    rates: Annotated[list[_Rate], msgspec.Meta(min_length=1)]
    correct: bool

    def as_speed_run(self) -> SpeedRun:
        return SpeedRun(
            test=self.test,
            hosts=self.hosts,
            ranks=self.ranks,
            gpu=self.gpu,
            rank=self.rank,
            device=self.device,
            setup=self.setup,
            unit=self.unit,
            rates={self.size: self.rates},
            seconds=self.seconds,
            error=None if self.correct else "wrong results",
            wrong=not self.correct,
        )


class SweepFile(msgspec.Struct, kw_only=True):
    laggard_sweep: int = VERSION
    # The hosts of each test that had started and not ended when the file was written.
    unfinished: list[tuple[str, ...]]
    runs: list[SweepRun]


def recognises(head: str) -> bool:
    return '"laggard_sweep"' in head


def read(file: InputFile, context: ReadContext) -> Iterator[SpeedRun]:
    for sweep in printed_documents(file, context, SweepFile, "the result of laggard sweep"):
        if sweep.laggard_sweep > VERSION:
            raise InputError(file.name, "was written by a newer Laggard; upgrade to read it")
        yield from (run.as_speed_run() for run in sweep.runs)
        for hosts in sweep.unfinished:
            yield SpeedRun(
                test="sweep",
                hosts=hosts,
                ranks=None,
                device=None,
                setup="",
                unit="",
                rates={},
                complete=False,
            )
