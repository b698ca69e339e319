"""One run of nccl-tests, however it was written down, and what it says about speed."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from laggard.readers.health.results import UNNAMED_TEST, SpeedRun

TYPE_BYTES = {
    **dict.fromkeys(("int8", "uint8", "char", "f8e4m3", "f8e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "int", "float"), 4),
    **dict.fromkeys(("int64", "uint64", "double"), 8),
}
# Longer names first, since they contain the shorter ones.
_COLLECTIVES = (
    *("reduce_scatter", "all_reduce", "all_gather", "alltoallv", "alltoall"),
    *("broadcast", "sendrecv", "hypercube", "reduce", "gather", "scatter"),
)


@dataclass(frozen=True)
class Row:
    size: int
    count: int
    type: str
    redop: str | None
    root: int | None
    algbw: float
    busbw: float
    wrong: float
    # Only all-to-all has a column for the reduction and no in-place check.
    like_alltoall: bool = False


@dataclass
class NcclRun:
    program: str = ""
    max_bytes: int | None = None
    # By rank: the host and the GPU's model.
    devices: dict[int, tuple[str, str]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    error: str | None = None
    ended: bool = False

    def speed_runs(self, file_name: str) -> Iterator[SpeedRun]:
        """One for each data type and reduction. Rates are out of place where there are both."""
        tables: dict[tuple[str, str | None], list[Row]] = {}
        for row in self.rows:
            tables.setdefault((row.type, row.redop), []).append(row)
        for (type, redop), rows in (tables or {("", None): []}).items():
            # A single GPU has no bus, and reports its bandwidth as 0.
            on_bus = any(row.busbw for row in rows)
            rates: dict[int, list[float]] = {}
            for row in rows:
                if row.size:
                    rates.setdefault(row.size, []).append(row.busbw if on_bus else row.algbw)
            wrong = sum(row.wrong for row in rows)
            test = self._collective(file_name, rows)
            yield SpeedRun(
                test=test,
                hosts=tuple(sorted({host for host, _ in self.devices.values()})),
                ranks=len(self.devices) or _ranks_implied(test, rows),
                device=" and ".join(sorted({model for _, model in self.devices.values()})) or None,
                setup=" ".join(filter(None, ("nccl-tests", type, redop))),
                unit="GB/s",
                rates=rates,
                error=f"{wrong:.0f} wrong values" if wrong else self.error,
                wrong=bool(wrong),
                complete=bool(rates) and (self.ended or max(rates) * 2 > (self.max_bytes or 0)),
            )

    def _collective(self, file_name: str, rows: list[Row]) -> str:
        """Older versions do not print the name, but each collective's rows have a shape."""
        if named := _named_in(self.program):
            return named
        if not rows:
            return _named_in(file_name) or UNNAMED_TEST
        row = max(rows, key=lambda row: row.size)
        in_parts = row.size > row.count * TYPE_BYTES[row.type]
        if row.root is not None:
            if in_parts:
                return _named_in(file_name) or "gather or scatter"
            return "reduce" if row.redop else "broadcast"
        if in_parts:
            if row.redop:
                return "reduce_scatter"
            return "alltoall" if row.like_alltoall else _named_in(file_name) or "all_gather"
        if row.busbw == row.algbw and len(self.devices) > 2:
            return "sendrecv"
        return "sendrecv" if _named_in(file_name) == "sendrecv" else "all_reduce"


def _ranks_implied(test: str, rows: list[Row]) -> int | None:
    """Bus bandwidth is (n - 1) / n of the algorithm's, or twice that; it is printed rounded."""
    row = max(rows, key=lambda row: row.algbw, default=None)
    if row is None or not row.algbw:
        return None
    rest = 1 - row.busbw / row.algbw / (2 if test == "all_reduce" else 1)
    if rest <= 0:
        return None
    return round(1 / rest) if 1 / rest < 40 else 1 << round(-math.log2(rest))


def _named_in(text: str) -> str | None:
    letters = re.sub("[^a-z]", "", text.lower())
    return next((name for name in _COLLECTIVES if name.replace("_", "") in letters), None)
