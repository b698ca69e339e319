"""What NCCL's RAS reports show of a hang: processes that are gone, and counts that stand still."""

from collections import Counter, defaultdict
from typing import NamedTuple

import polars as pl

from laggard.analysis.diagnosis.results import Finding
from laggard.lake import StoredJob
from laggard.lake.sqltext import literal
from laggard.units import duration

_REPORT = ["source", "saved_ns", "place"]
_COUNT = ["comm", "op", "address", "pid", "gpu", "members", "launched"]
_EVIDENCE_LINES = 6
_AGAIN = "run ncclras -f json again in a minute, and ingest both reports"


class _Process(NamedTuple):
    rank: int | None
    address: str | None
    pid: int | None
    gpu: int | None

    def __str__(self) -> str:
        where = f"process {self.pid} on {self.address}, GPU {self.gpu}"
        if self.rank is None:
            return where
        return f"rank {self.rank}" + (f" ({where})" if self.address else "")


def hang_in_ras(job: StoredJob, rows: pl.DataFrame) -> tuple[Finding | None, list[str]]:
    """`rows` are those of `ras_reports`. Returns the hang, if there is one, and warnings."""
    *earlier, latest = _in_order(rows)
    errors = [f"NCCL reports an error on {each}" for each in _processes(latest, "error")]
    dead, silent = _processes(latest, "dead"), _processes(latest, "unresponsive")
    if gone := list(dict.fromkeys(dead + silent)):
        said = [f"{each} {'is dead' if each in dead else 'did not answer'}" for each in gone]
        action = "Find out what became of {}: look in dmesg and the job's log there"
        return _finding(job, gone, said + errors, action, certain=bool(dead)), []
    behind, evidence = _behind(latest)
    if not earlier:
        seen = f" ({evidence[0]})" if evidence else ""
        doubt = f"One RAS report cannot show a hang, as counts also differ in a moving job{seen}"
        return None, [f"{doubt}; {_AGAIN}.", *errors[:1]]
    now, before = (_counts(report) for report in (latest, earlier[-1]))
    if now.is_empty():
        return None, [f"The latest RAS report gives no counts and no fault; {_AGAIN}."]
    if not now.equals(before):
        return None, ["The counts in the last two RAS reports differ, so the job was moving."]
    first, last = earlier[-1]["time_ns"][0], latest["time_ns"][0]
    apart = f", {duration(last - first)} apart" if first and last else ""
    evidence = evidence or ["every rank has launched as many operations as its peers"]
    evidence = [f"no count changed between two RAS reports{apart}", *evidence, *errors]
    action = "Take a stack trace of {} (py-spy dump) and look for Xid errors in dmesg there"
    return _finding(job, behind, evidence, action, certain=False), []


def _in_order(rows: pl.DataFrame) -> list[pl.DataFrame]:
    """The reports, of which copies count once. Text reports give no time of their own."""
    dated = not rows["time_ns"].has_nulls()
    natural = pl.col("source").str.len_chars(), "source", "place"
    rows = rows.sort("time_ns" if dated else "saved_ns", *natural, maintain_order=True)
    reports = rows.partition_by(_REPORT, maintain_order=True)
    if dated:
        return list({report["time_ns"][0]: report for report in reports}.values())
    # The counts of a text report cannot be set beside those of JSON.
    return [
        each
        for each in reports
        if each["time_ns"].has_nulls() == reports[-1]["time_ns"].has_nulls()
    ]


def _processes(report: pl.DataFrame, state: str) -> list[_Process]:
    rows = report.filter(state=state).select(_Process._fields).unique(maintain_order=True)
    return [_Process(*row) for row in rows.iter_rows() if row[0] is not None or row[1]]


def _counts(report: pl.DataFrame) -> pl.DataFrame:
    return report.filter(pl.col("launched") > 0).select(_COUNT).sort(_COUNT)


def _behind(report: pl.DataFrame) -> tuple[list[_Process], list[str]]:
    """The processes that peers wait for and that wait for nobody, and what shows it."""
    launched = pl.col("launched")
    rows = report.filter(launched.is_not_null(), state="running")
    rows = rows.with_columns(most=launched.max().over("comm", "op"))
    rows = rows.filter((launched < pl.col("most")).any().over("comm", "op"))
    late: dict[_Process, dict[str, str]] = defaultdict(dict)
    ahead: dict[_Process, set[str]] = defaultdict(set)
    unnamed = []
    for (comm,), own in rows.group_by("comm", maintain_order=True):
        is_late = launched < pl.col("most")
        # If ranks called different operations, each is behind in one. The fewest are at fault.
        op = (
            own.filter(is_late).group_by("op").agg(pl.sum("members")).sort("members", "op")["op"][0]
        )
        for row in own.filter(op=op).iter_rows(named=True):
            process = _Process(*(row[name] for name in _Process._fields))
            said = (
                f"launched {row['launched']:,} {op} operations of communicator {comm[:18]}, "
                f"and peers {row['most']:,}"
            )
            if row["launched"] == row["most"]:
                ahead[process].add(comm)
            elif process.rank is None and process.address is None:
                unnamed.append(f"{row['members']:,} ranks that only JSON reports name have {said}")
            else:
                late[process][comm] = said
    suspects = Counter({process: len(late[process]) for process in late if process not in ahead})
    # A text report hides who waits elsewhere. Such a rank is behind in fewer communicators.
    least = max(suspects.values(), default=0) if _Process(None, None, None, None) in ahead else 0
    culprits = [process for process, count in suspects.items() if count >= least]
    named = [f"{each} has {next(iter(late[each].values()))}" for each in culprits or late]
    return ([] if unnamed else culprits), unnamed + named


def _finding(
    job: StoredJob, culprits: list[_Process], evidence: list[str], action: str, *, certain: bool
) -> Finding:
    ranks = sorted({each.rank for each in culprits if each.rank is not None})
    # RAS knows hosts by address. Other recordings may know their names.
    known = dict(job.read("ranks", ["rank", "host"], ranks=ranks).rows()) if ranks else {}
    if (more := len(evidence) - _EVIDENCE_LINES) > 0:
        evidence = [*evidence[:_EVIDENCE_LINES], f"and {more:,} more like these"]
    who = f"{culprits[0]}{' and the others' * (len(culprits) > 1)}" if culprits else None
    return Finding(
        cause="hang",
        ranks=ranks,
        hosts=sorted({host for each in culprits if (host := known.get(each.rank) or each.address)}),
        pattern="persistent",
        first_step=None,
        last_step=None,
        lost_fraction=None,
        lost_gpu_hours=None,
        evidence=evidence,
        sql=(
            "SELECT source, place, comm, op, rank, address, pid, state, launched FROM ras_reports "
            f"WHERE job = {literal(job.id)} ORDER BY ALL"
        ),
        action=(
            f"{action.format(who)}, then restart from the last checkpoint."
            if who
            else "RAS names no rank. Collect flight recorder dumps, or a py-spy dump of every rank."
        ),
        confidence="confirmed" if certain else "likely",
    )
