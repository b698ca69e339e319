"""Logs of NCCL_DEBUG=INFO or WARN: where each rank runs, over which NIC, and what went wrong."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import Batch, from_records, messages
from laggard.readers.text.delimited import LINE
from laggard.readers.text.lines import head_text, holds_further_down, read_lines
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

_PROCESS = r"(?<host>[A-Za-z0-9][\w.-]*):(?<pid>[0-9]{1,10}):[0-9]+ \[(?<cuda>[0-9]{1,4})\]"
_LEVEL = "NCCL (?:INFO|WARN|ATTN) "
# Where in NCCL's source a line comes from. Its form changes between releases.
_SOURCE = r"(?:\S+ ){0,4}?"
_LINE = rf"{_PROCESS} {_SOURCE}(?<level>{_LEVEL})(?<said>.*)$"
_TIME = r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?).* " + _LEVEL
_OF_USE = r"NCCL (?:WARN|ATTN)|- Init (?:START|COMPLETE)|Using |via NET/"
_INIT = re.compile(
    r"rank (\d{1,8}) nranks (\d{1,8}) cudaDev \d+(?: nvmlDev (\d{1,4}))?"
    r" busId ([0-9a-f]{1,9})\b.*- Init (?:START|COMPLETE)"
)
_NIC_LIST = re.compile(r"NET/(IB|Socket) ?: Using (.*)")
_CHANNEL = re.compile(r"via NET/([^/]+)/(\d{1,4})(?:\(\d+\))?(/GDRDMA)?")


@dataclass
class _Gpu:
    """What one process said about one of its GPUs."""

    time_ns: int | None = None
    rank: int | None = None
    world_size: int = 0
    index: int | None = None
    pci: str | None = None
    # The network, the place in the process's list of NICs, and whether GPUDirect is on.
    channels: set[tuple[str, int, bool]] = field(default_factory=set)


@dataclass
class _Process:
    network: str | None = None
    nics: dict[tuple[str, int], str] = field(default_factory=dict)
    gpus: dict[int, _Gpu] = field(default_factory=dict)

    def hear(self, cuda: int, said: str, time_ns: int | None) -> None:
        if said.startswith("Using network "):
            self.network = said.removeprefix("Using network ").strip()
        elif listed := _NIC_LIST.match(said):
            for place, name in re.findall(r"\[(\d{1,4})\]([^\s/<]+)", listed[2]):
                # InfiniBand names end in a port, and socket names in an address.
                self.nics[listed[1], int(place)] = name if listed[1] == "IB" else name.split(":")[0]
        elif used := _CHANNEL.search(said):
            self.gpus.setdefault(cuda, _Gpu()).channels.add((used[1], int(used[2]), bool(used[3])))
        elif init := _INIT.search(said):
            gpu = self.gpus.setdefault(cuda, _Gpu())
            # Ranks count within a communicator, and the largest is most likely the whole job.
            if int(init[2]) > gpu.world_size:
                gpu.time_ns, gpu.rank, gpu.world_size = time_ns, int(init[1]), int(init[2])
                gpu.index = int(init[3]) if init[3] else None
                bus = int(init[4], 16)
                gpu.pci = f"{bus >> 20:04x}:{bus >> 12 & 0xFF:02x}:{bus >> 4 & 0xFF:02x}"

    def placements(self) -> Iterator[dict[str, Any]]:
        for cuda in self.gpus or [None]:
            gpu = _Gpu() if cuda is None else self.gpus[cuda]
            networks = {network for network, _, _ in gpu.channels}
            nics = {self.nics.get((net, i), f"{net}/{i}") for net, i, _ in gpu.channels}
            yield {
                "time_ns": gpu.time_ns,
                "rank": gpu.rank,
                "world_size": gpu.world_size or None,
                "gpu": cuda if gpu.index is None else gpu.index,
                "pci": gpu.pci,
                "transport": "Socket" if "Socket" in networks else self.network,
                "nics": sorted(nics),
                "gpu_direct": all(on for _, _, on in gpu.channels) if gpu.channels else None,
            }


def _recognises(file: InputFile) -> bool:
    if re.search(rf":\d+:\d+ \[\d+\] {_SOURCE}{_LEVEL}", head_text(file)):
        return True
    return any(holds_further_down(file, marker) for marker in (b"] NCCL INFO ", b" NCCL WARN "))


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    processes: dict[tuple[str, int], _Process] = {}
    warnings = []
    with Problems(file, context) as problems:
        times = Times(problems)
        for lines in read_lines(file, context):
            rows = _parsed(lines, times, problems)
            is_info = pl.col("level") == "NCCL INFO "
            warnings.append(_counted(rows.filter(~is_info)))
            # A rank opens hundreds of channels over the same few NICs.
            said = pl.col("said").str.replace(r"^.* (via NET/)", "$1")
            distinct = rows.filter(is_info).select("host", "pid", "cuda", said, "time_ns")
            distinct = distinct.unique(pl.exclude("time_ns"), keep="first", maintain_order=True)
            for host, pid, cuda, text, time_ns in distinct.iter_rows():
                processes.setdefault((host, pid), _Process()).hear(cuda, text, time_ns)
    placements = [
        {"host": host, "pid": pid, **placement}
        for (host, pid), process in processes.items()
        for placement in process.placements()
        if process.network or process.gpus
    ]
    yield from_records("placements", placements)
    yield Batch("cluster_events", _events(pl.concat(warnings)))


def _parsed(lines: pl.DataFrame, times: Times, problems: Problems) -> pl.DataFrame:
    text = pl.col("text")
    rows = lines.filter(text.str.contains(_LEVEL), text.str.contains(_OF_USE))
    rows = rows.with_columns(
        text.str.extract_groups(_LINE).struct.unnest(), time=text.str.extract(_TIME)
    ).rename({"line": LINE})
    # Processes that share a file write into each other's lines.
    sound = pl.col("host").is_not_null() & (text.str.count_matches(_LEVEL) == 1)
    problems.add("skipped: garbled", rows.filter(~sound)[LINE])
    rows = rows.filter(sound)
    numbers = pl.col("pid", "cuda").cast(pl.Int64)
    return rows.with_columns(numbers, time_ns=times.parse(rows, "time"))


def _counted(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by("time_ns", "host", "pid", "said", maintain_order=True).len("repeats")


def _events(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.group_by(pl.exclude("repeats"), maintain_order=True).sum()
    said = pl.col("said")
    completion = said.str.contains("Got completion from peer|Got completion with error")
    status = said.str.extract(r"with (?:error |status=(?:\w+\()?)([0-9]{1,4})\b").cast(pl.Int32)
    return rows.select(
        "time_ns",
        "host",
        "repeats",
        device=said.str.extract(r"\b((?:mlx\d|irdma|bnxt_re|efa)\w+)"),
        source=pl.lit("nccl"),
        kind=pl.when(completion)
        .then(pl.lit("link_error"))
        .when(said.str.contains(r"NET/IB.*async"))
        .then(pl.lit("port_event"))
        .otherwise(pl.lit("warning")),
        code=pl.when(completion).then(status),
        message=pl.format("pid {}: {}", "pid", pl.lit(messages(rows["said"]))),
    )


READER = Reader("NCCL debug log", Family.TELEMETRY, _recognises, _read)
