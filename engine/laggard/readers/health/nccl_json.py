"""The JSON that nccl-tests writes with -J. Its copy of the environment is never read."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.health.documents import printed_documents
from laggard.readers.health.nccl_runs import TYPE_BYTES, NcclRun, Row
from laggard.readers.health.results import SpeedRun

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


class _Device(msgspec.Struct):
    rank: int
    hostname: str
    device_info: str = ""


class _Config(msgspec.Struct):
    devices: list[_Device]


class _Half(msgspec.Struct):
    alg_bw: _Amount
    bus_bw: _Amount
    nwrong: _Amount | None = None


class _Result(msgspec.Struct):
    size: _Count
    count: _Count
    type: str
    redop: str = "none"
    root: str = "-1"
    out_of_place: _Half | None = None
    in_place: _Half | None = None


class _Document(msgspec.Struct):
    config: _Config
    results: list[_Result]
    args: list[str] = []


def recognises(head: str) -> bool:
    return all(f'"{key}"' in head for key in ("version", "start_time", "args", "env"))


def read(file: InputFile, context: ReadContext) -> Iterator[SpeedRun]:
    for document in printed_documents(file, context, _Document, "the JSON of nccl-tests"):
        run = NcclRun(
            program=document.args[0].rpartition("/")[2] if document.args else "",
            devices={d.rank: (d.hostname, d.device_info.strip()) for d in document.config.devices},
            rows=[_row(file, result) for result in document.results],
            ended=True,
        )
        yield from run.speed_runs(file.path.name)


def _row(file: InputFile, result: _Result) -> Row:
    halves = [half for half in (result.out_of_place, result.in_place) if half]
    if not halves or result.type not in TYPE_BYTES:
        raise InputError(file.name, f"the result for size {result.size} has no known type or speed")
    return Row(
        size=result.size,
        count=result.count,
        type=result.type,
        redop=None if result.redop == "none" else result.redop,
        root=None if result.root.strip() == "-1" else 0,
        algbw=halves[0].alg_bw,
        busbw=halves[0].bus_bw,
        wrong=sum(half.nwrong or 0 for half in halves),
    )
