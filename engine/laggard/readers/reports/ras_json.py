"""The reports of `ncclras -f json`, from NCCL 2.28.7 on. A file may hold several."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.json_size import check_value_count
from laggard.readers.reports.report import MOST_ROWS, Report
from laggard.readers.text.launchers import without_labels_or_times
from laggard.readers.text.lines import head_text
from laggard.readers.traces.groups import printable
from laggard.units import counted

_Small = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
_Name = Annotated[str, msgspec.Meta(max_length=300)]
_OPENING = re.compile(r'\{\s*"nccl_version"')
# ncclSuccess and ncclInProgress.
_NO_ERROR = (0, 7)


class _Status(msgspec.Struct):
    init_state: int = 0
    async_error: int = 0
    finalize_called: bool = False
    destroy_flag: bool = False
    abort_flag: bool = False
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(msgspec.Struct):
    rank: _Small
    host: _Name = ""
    pid: _Small = -1
    cuda_dev: _Small = -1
    nvml_dev: _Small = -1
    status: _Status = msgspec.field(default_factory=_Status)
    collective_counts: dict[_Name, Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]] = {}


class _Communicator(msgspec.Struct):
    hash: _Name
    size: _Small
    secondary_hash: _Name = ""
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Report(msgspec.Struct):
    communicators: list[_Communicator]
    timestamp: _Name = ""


def _recognises(file: InputFile) -> bool:
    text = head_text(file)
    return (
        '"communicators' in text
        and _OPENING.search(without_labels_or_times(text[:4096])) is not None
    )


def _read(file: InputFile, context: ReadContext) -> Iterator[Report]:
    content = file.read_json_text()
    check_value_count(file.name, content)
    text, decoder = bytes(content).decode(errors="replace"), json.JSONDecoder()
    if not _OPENING.search(text):
        text = without_labels_or_times(text)
    starts = [match.start() for match in _OPENING.finditer(text)]
    rows: list[dict[str, Any]] = []
    damaged = []
    for number, (start, stop) in enumerate(zip(starts, [*starts[1:], len(text)], strict=True)):
        try:
            report = msgspec.convert(decoder.raw_decode(text[start:stop])[0], _Report)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            damaged.append(" ".join(str(error).split())[:200])
            continue
        rows += (row | {"place": number} for row in _rows(report))
        if len(rows) > MOST_ROWS:
            raise InputError(file.name, f"has over {MOST_ROWS:,} counts; keep its last two reports")
    if len(damaged) == len(starts):
        raise InputError(file.name, f"damaged RAS report ({''.join(damaged[:1])})")
    if damaged:
        context.warn(file, f"skipped {counted(len(damaged), 'damaged report')} ({damaged[0]})")
    yield Report("ras_reports", rows)


def _rows(report: _Report) -> Iterator[dict[str, Any]]:
    ranks = _global_ranks(report)
    shared = {"time_ns": _time_ns(report.timestamp), "world_size": len(ranks) or None}
    yield shared | {"state": "reported"}
    for comm in report.communicators:
        name = printable(f"{comm.hash}:{comm.secondary_hash}".rstrip(":"))
        for member in (*comm.ranks, *comm.missing_ranks):
            row: dict[str, Any] = shared | {
                "comm": name,
                "rank": ranks.get(_device(member)),
                "members": 1,
                "address": printable(member.host),
                "pid": member.pid,
                "gpu": _device(member)[2],
                "state": _state(member),
            }
            counts = member.collective_counts.items()
            yield from [row | {"op": printable(op), "launched": n} for op, n in counts] or [row]


def _device(member: _Rank) -> tuple[str, int, int]:
    return member.host, member.pid, member.nvml_dev if member.nvml_dev >= 0 else member.cuda_dev


def _global_ranks(report: _Report) -> dict[tuple[str, int, int], int]:
    """RAS counts ranks within each communicator. One that holds every GPU gives the job's."""
    members = [(*comm.ranks, *comm.missing_ranks) for comm in report.communicators]
    everyone = {_device(member) for own in members for member in own}
    orders = Counter(
        tuple(_device(member) for member in sorted(own, key=lambda member: member.rank))
        for own in members
        if sorted(member.rank for member in own) == list(range(len(everyone)))
    )
    if not orders or len(everyone) > limits.MAX_RANK:
        return {}
    return {device: rank for rank, device in enumerate(orders.most_common(1)[0][0])}


def _state(member: _Rank) -> str:
    status = member.status
    if status.considered_dead or status.unresponsive:
        return "dead" if status.considered_dead else "unresponsive"
    if status.async_error not in _NO_ERROR or status.init_state not in _NO_ERROR:
        return "error"
    ending = status.finalize_called or status.destroy_flag or status.abort_flag
    return "running" if member.collective_counts and not (ending or status.init_state) else "other"


def _time_ns(text: str) -> int | None:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text).replace(tzinfo=UTC)
        return int(moment.timestamp()) * 10**9 if 2000 < moment.year < 2200 else None
    return None


READER = Reader("NCCL RAS report (JSON)", Family.REPORT, _recognises, _read)
