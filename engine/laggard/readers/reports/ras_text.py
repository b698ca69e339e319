"""The reports of `ncclras`, which name only the ranks that are in a small minority."""

import re
from collections.abc import Iterator
from typing import Any

from laggard import limits
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.reports.report import Report, numbered_lines
from laggard.readers.text.launchers import without_labels_or_times
from laggard.readers.text.lines import COLOUR_CODES, head_text
from laggard.units import counted

_REPORT = re.compile(r"Job summary\s*\n.{0,40}={5}|Communicators\.\.\. \([\d.]+s\)")
_TOTALS = re.compile(r"(?:\d+ +){2,4}(\d{1,7})")
_GROUP = re.compile(r"(\d{1,7}) +\d+ +\d+ +[\d-]+ +(\d{1,7}) +\d+ +[A-Z,]+ +[A-Z,]+")
_COMMUNICATOR = re.compile(r"#(\d{1,7})-\d+ \(([0-9a-f]{1,16})\) ([A-Z]+)")
_OPERATION = re.compile(r"Communicator ranks have different (\w{1,40}) operation counts")
_COUNT = re.compile(
    r"(?:(?P<members>\d{1,7}) ranks have|Rank (?P<rank>\d{1,7}) has) "
    r"(?:launched up to operation (?P<launched>\d{1,18})|not launched any operations)(?P<rest>.*)"
)
_RANK = re.compile(r"Rank (\d{1,7}) (?:reported .{1,200}? )?--(.*)")
_PLACE = re.compile(
    r"GPU (?P<gpu>\d{1,4})(?: \(NVML (?P<nvml>\d{1,4})\))? managed by process (?P<pid>\d{1,9}) "
    r"on node (?P<address>\S{1,300})"
)
_PROCESS = re.compile(
    r"Process (?P<pid>\d{1,9}) on node (?P<address>\S{1,300}) managing GPUs? (?P<gpu>\d{1,4})"
)
_MISSING = re.compile(r"The missing ranks?: ([\d,]+)")
_LOOKS_USEFUL = re.compile(r"launched|managed by|managing GPU|^#\d")
_STATES = {"INCOMPLETE": "unresponsive", "DEAD": "dead"}


def _recognises(file: InputFile) -> bool:
    return _REPORT.search(head_text(file)) is not None


def _read(file: InputFile, context: ReadContext) -> Iterator[Report]:
    reports, damaged = [_Report()], []
    for number, line in numbered_lines(file, context):
        text = without_labels_or_times(re.sub(COLOUR_CODES, "", line)).strip()
        if text == "Job summary" or text.startswith("Communicators..."):
            reports += [_Report()] if reports[-1].has_communicators else []
        if not reports[-1].hear(text) and _LOOKS_USEFUL.search(text):
            damaged.append(number)
    if damaged:
        context.warn(
            file, f"{counted(len(damaged), 'line')} skipped: garbled (first at line {damaged[0]})"
        )
    rows = [
        row | {"place": place, "world_size": report.world_size}
        for place, report in enumerate(reports)
        if report.has_communicators
        for row in report.finished_rows()
    ]
    yield Report("ras_reports", rows)


class _Report:
    """Takes the lines of one report in order."""

    def __init__(self) -> None:
        self.world_size: int | None = None
        self.has_communicators = False
        self._rows: list[dict[str, Any]] = [{"state": "reported"}]
        self._sizes: dict[str, int] = {}
        self._block: dict[str, Any] = {"state": "other"}
        self._block_is_whole_job = False
        # The row that counts the ranks which have not been named so far.
        self._unnamed: dict[str, Any] | None = None
        self._missing: set[int] = set()

    def hear(self, text: str) -> bool:
        """Whether the line was understood."""
        if text.startswith("Communicators..."):
            self.has_communicators = True
        elif not self.has_communicators and (totals := _TOTALS.fullmatch(text)):
            self.world_size = min(int(totals[1]), limits.MAX_RANK) or None
        elif group := _GROUP.fullmatch(text):
            self._sizes[group[1]] = int(group[2])
        elif comm := _COMMUNICATOR.match(text):
            state = {"MISMATCH": "running", "ERROR": "error"}.get(comm[3], "other")
            self._block, self._unnamed = {"comm": f"0x{comm[2]}", "state": state}, None
            self._block_is_whole_job = self._sizes.get(comm[1], -1) == self.world_size
        elif text.isupper() and text.isalpha():
            self._block, self._unnamed = {"state": _STATES.get(text, "other")}, None
        elif text.startswith("Communicator ranks have"):
            operation = _OPERATION.match(text)
            self._block["op"], self._unnamed = operation and operation[1], None
        else:
            return self._hear_of_ranks(text)
        return True

    def _hear_of_ranks(self, text: str) -> bool:
        if (count := _COUNT.fullmatch(text)) and self._block.get("op"):
            row = self._block | {"launched": int(count["launched"] or 0)}
            self._unnamed = None
            if count["rank"]:
                self._add(row, count["rank"], count["rest"])
            else:
                self._unnamed = row | {"members": int(count["members"])}
                self._rows.append(self._unnamed)
        elif rank := _RANK.match(text):
            if self._unnamed:
                self._unnamed["members"] -= 1
            self._add(self._unnamed or self._block, rank[1], rank[2])
        elif process := _PROCESS.match(text):
            if self._block.get("state") in _STATES.values():
                self._rows.append(self._block | _located(process) | {"members": 1})
        elif missing := _MISSING.match(text):
            if self._block_is_whole_job:
                self._missing.update(map(int, re.findall(r"\d{1,7}", missing[1])))
        else:
            return "have status" in text or "has status" in text
        return True

    def _add(self, row: dict[str, Any], rank: str, rest: str) -> None:
        place = _PLACE.search(rest)
        known = self._block_is_whole_job and int(rank) < (self.world_size or 0)
        own = {"members": 1, "rank": int(rank) if known else None}
        self._rows.append(row | own | (_located(place) if place else {}))

    def finished_rows(self) -> list[dict[str, Any]]:
        """A process that has a rank in the whole job's communicator has it in every row."""
        rows = [row for row in self._rows if row.get("members", 1) > 0]
        keys = [(row.get("address"), row.get("pid"), row.get("gpu")) for row in rows]
        ranks = {
            key: row["rank"]
            for key, row in zip(keys, rows, strict=True)
            if key[0] and row.get("rank") is not None
        }
        # Early versions list missing processes and missing ranks apart.
        gone = {k for k, row in zip(keys, rows, strict=True) if row["state"] in _STATES.values()}
        if len(gone) == len(self._missing) == 1 and max(self._missing) < (self.world_size or 0):
            ranks[gone.pop()] = max(self._missing)
        return [
            row | {"rank": ranks.get(k, row.get("rank"))} for k, row in zip(keys, rows, strict=True)
        ]


def _located(match: re.Match[str]) -> dict[str, Any]:
    gpu = match.groupdict().get("nvml") or match["gpu"]
    return {"address": match["address"], "pid": int(match["pid"]), "gpu": int(gpu)}


READER = Reader("NCCL RAS report", Family.REPORT, _recognises, _read)
