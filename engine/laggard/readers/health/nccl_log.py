"""What nccl-tests prints, in its old and new layouts, behind any launcher's prefix."""

import re
from collections.abc import Iterator

import polars as pl

from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.health.nccl_runs import TYPE_BYTES, NcclRun, Row
from laggard.readers.health.results import SpeedRun
from laggard.readers.text.lines import read_lines

_WHOLE = "[0-9]{1,19}"
_NUMBER = r"[0-9]{1,19}(?:\.[0-9]{1,19})?(?:e[-+][0-9]{1,2})?"
_ROW = re.compile(rf"(?:^|[\s:>\]])({_WHOLE})\s+({_WHOLE})\s+({'|'.join(TYPE_BYTES)})(?:\s|$)")
_HEADER = re.compile(r"#\s+size\s+count\s+type\s")
_START = re.compile(rf"#\s*nThread\s.{{0,200}}?maxBytes\s+({_WHOLE})")
_PROGRAM = re.compile(r"# Collective test (starting|concluded): (\S+)")
_DEVICE = re.compile(
    rf"#\s+Rank\s+({_WHOLE})\s.{{0,60}}?\son\s+(\S+)\s+device\s[^\]]{{0,40}}\](.*)"
)
_FOOTER = re.compile(rf"# Out of bounds values\s*:\s*({_WHOLE})")
_CRASH = re.compile(r"Test (?:NCCL|CUDA) failure.*|Test timeout.*")
_TIMESTAMP = re.compile(r"\s[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9:]{8}$")
_MATTERS = rf"#|Test |[0-9]\s+(?:{'|'.join(TYPE_BYTES)})\b"
_LONGEST_LINE = 2000
# What a log that was cut below its header is taken to have.
_CURRENT_COLUMNS = ("redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)


def recognises(head: str) -> bool:
    lines = (line[:_LONGEST_LINE] for line in head.splitlines())
    return any(
        _START.search(line) or _HEADER.search(line) or _row(line, _CURRENT_COLUMNS)
        for line in lines
    )


def read(file: InputFile, context: ReadContext) -> Iterator[SpeedRun]:
    log = _Log()
    for lines in read_lines(file, context):
        text = pl.col("text").str.slice(0, _LONGEST_LINE)
        for number, line in lines.with_columns(text).filter(text.str.contains(_MATTERS)).rows():
            log.take(number, line)
    if log.damaged:
        count, first = len(log.damaged), log.damaged[0]
        context.warn(file, f"skipped {count} cut or garbled result rows, first at line {first}")
    for run in log.runs:
        if run.rows or run.devices or run.error:
            yield from run.speed_runs(file.path.name)


class _Log:
    """The runs in one file, which may hold several one after another."""

    def __init__(self) -> None:
        self.runs = [NcclRun()]
        self.damaged: list[int] = []
        self._columns: tuple[str, ...] = _CURRENT_COLUMNS

    def take(self, number: int, line: str) -> None:
        run = self.runs[-1]
        if match := _PROGRAM.search(line):
            (self._fresh_run() if match[1] == "starting" else run).program = match[2]
        elif match := _START.search(line):
            self._fresh_run().max_bytes = int(match[1])
        elif match := _DEVICE.search(line):
            run = self._fresh_run() if run.rows else run
            run.devices[int(match[1])] = (match[2], " ".join(match[3].split()))
        elif match := _HEADER.search(line):
            if run.ended:
                self._fresh_run()
            self._columns = tuple(n for n in line[match.end() :].split() if n != "timestamp")
        elif match := _FOOTER.search(line):
            run.ended = True
            if int(match[1]):
                run.error = "wrong values"
        elif match := _CRASH.search(line):
            run.error = run.error or " ".join(match[0].split())
        elif row := _row(line, self._columns):
            (self._fresh_run() if run.ended else run).rows.append(row)
        elif _ROW.search(line):
            self.damaged.append(number)

    def _fresh_run(self) -> NcclRun:
        run = self.runs[-1]
        if run.rows or run.devices or run.ended or run.error:
            self.runs.append(NcclRun())
        return self.runs[-1]


def _row(line: str, columns: tuple[str, ...]) -> Row | None:
    start = _ROW.search(line)
    if start is None:
        return None
    cells = _TIMESTAMP.sub("", line[start.end() :].rstrip()).split()
    # Old all-to-all has the heading over empty cells.
    blank_redop = "redop" in columns and bool(cells) and not cells[0].isalpha()
    names = [name for name in columns if not (blank_redop and name == "redop")]
    if len(cells) != len(names):
        return None
    values: dict[str, list[str]] = {}
    for name, cell in zip(names, cells, strict=True):
        if name != "redop" and not re.fullmatch(f"-1|N/A|{_NUMBER}", cell):
            return None
        values.setdefault(name, []).append(cell)
    algbw, busbw = (values.get(name, [""])[0] for name in ("algbw", "busbw"))
    if not (re.fullmatch(_NUMBER, algbw) and re.fullmatch(_NUMBER, busbw)):
        return None
    redop, root = values.get("redop", ["none"])[0], values.get("root", ["-1"])[0]
    checks = values.get("#wrong", [])
    return Row(
        size=int(start[1]),
        count=int(start[2]),
        type=start[3],
        redop=None if redop == "none" else redop,
        root=int(root) if root.isdigit() else None,
        algbw=float(algbw),
        busbw=float(busbw),
        wrong=sum(float(cell) for cell in checks if cell not in ("N/A", "-1")),
        like_alltoall=blank_redop or [cell == "N/A" for cell in checks] == [False, True],
    )
