"""NVIDIA's Xid lines in a kernel log: dmesg, journalctl or syslog."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import polars as pl

from laggard import limits
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import SECOND_NS, Batch, messages
from laggard.readers.text.delimited import LINE
from laggard.readers.text.lines import head_text, holds_further_down, read_lines
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

_XID = (
    r"^(?<prefix>.*?)NVRM: Xid \((?:PCI:)?(?<device>[0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
    r"[.\d]*\): *(?<code>[0-9]{1,4})\b,? *(?<said>.*)$"
)
_UPTIME = r"\[ *([0-9]{1,9}\.[0-9]{3,9})\]"
_DATED = (
    r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?"
    r"|[A-Z][a-z]{2} [A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d \d{4}|^\d{10}\.\d+)"
)
_WITHOUT_YEAR = r"([A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d(?:\.\d+)?) "
# As syslog names the host, and as pdsh and clush do.
_HOSTS = (r"[:.]\d\d\S* (?:[A-Z]{3,4} )?([\w.-]+) kernel:", r"^([\w.-]+): +[\[\d]")
_SIGNS = re.compile(r"(?m)NVRM: |\] Linux version \d|^.{15,35} [\w.-]+ kernel: ")
# A ring buffer that has wrapped, or a busy syslog, may have none of the signs near its top.
_STAMPED = re.compile(
    r"(?:(?:\[ *\d+\.\d{6}\]|\[\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\]"
    r"|(?:\w{3} [ \d]\d [\d:]{8}|\d{4}-\d\d-\d\dT\S+) [\w.-]+ [\w./-]+\[\d+\]:) .*\n){20}"
)


def _recognises(file: InputFile) -> bool:
    head = head_text(file)
    return bool(
        _SIGNS.search(head) or _STAMPED.match(head) or holds_further_down(file, b"NVRM: Xid")
    )


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    text = pl.col("text")
    found, last_uptime = [], 0.0
    for lines in read_lines(file, context):
        found.append(lines.filter(text.str.contains("NVRM: Xid", literal=True)))
        limits.check_held(file.name, sum(map(len, found)), "Xid lines")
        uptime = lines.select(text.str.extract(_UPTIME).cast(pl.Float64).max()).item()
        last_uptime = max(last_uptime, uptime or 0.0)
    with Problems(file, context) as problems:
        rows = pl.concat(found).with_columns(text.str.extract_groups(_XID).struct.unnest())
        wrong = rows.filter(pl.col("code").is_null())
        problems.add("skipped: a malformed Xid", wrong["line"], wrong["text"])
        rows = rows.drop_nulls("code").rename({"line": LINE})
        if rows.height:
            yield Batch("cluster_events", _events(rows, last_uptime, problems))


def _events(rows: pl.DataFrame, last_uptime: float, problems: Problems) -> pl.DataFrame:
    prefix = pl.col("prefix")
    time_ns = _times(rows, problems)
    uptime = prefix.str.extract(_UPTIME)
    # Without a date, the uptime is all that tells one Xid from its repeats.
    stamp = pl.when(time_ns.is_null()).then("[" + uptime + "] ").fill_null("")
    return rows.select(
        time_ns=time_ns,
        age_ns=((last_uptime - uptime.cast(pl.Float64)).clip(0) * SECOND_NS).cast(pl.Int64),
        host=pl.coalesce(prefix.str.extract(pattern) for pattern in _HOSTS).replace("kernel", None),
        device=pl.col("device").str.to_lowercase(),
        source=pl.lit("kernel"),
        kind=pl.lit("xid"),
        code=pl.col("code").cast(pl.Int32),
        repeats=pl.lit(1),
        message=messages(rows.select(stamp + pl.col("said")).to_series()),
    )


def _times(rows: pl.DataFrame, problems: Problems) -> pl.Series:
    times = Times(problems)

    def parse(cells: pl.Series) -> pl.Series:
        return times.parse(rows.with_columns(time=cells), "time")

    dated = parse(rows["prefix"].str.extract(_DATED))
    short = rows["prefix"].str.extract(_WITHOUT_YEAR).set(dated.is_not_null(), None)
    if short.null_count() == len(short):
        return dated
    saved = datetime.fromtimestamp(problems.file.path.stat().st_mtime, UTC) + timedelta(days=1)
    problems.note(
        "its times name no year, so they were assumed to be in the twelve months before "
        "the file was saved"
    )
    this_year = parse(short + f" {saved.year}")
    late = (this_year > saved.timestamp() * SECOND_NS).fill_null(False)
    last_year = parse(short.set(~late, None) + f" {saved.year - 1}")
    return dated.fill_null(last_year).fill_null(this_year)


READER = Reader("kernel log with Xid lines", Family.TELEMETRY, _recognises, _read)
