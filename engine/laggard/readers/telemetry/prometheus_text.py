"""The Prometheus text format, as the DCGM exporter, node_exporter and NCCL Inspector write it."""

import re
from collections.abc import Iterator

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import LAST_SECOND, SECOND_NS, Batch
from laggard.readers.telemetry.series import describe, node_names, to_batches
from laggard.readers.text.delimited import LINE
from laggard.readers.text.lines import head_text, row_blocks
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

_BATCH_ROWS = 2**19
_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*"
_LABEL = r'([a-zA-Z_][a-zA-Z0-9_]*)[ \t]*=[ \t]*"((?:[^"\\]|\\.)*)"'
_SERIES = re.compile(rf"({_NAME})(?:[ \t]*\{{((?:[ \t]*+{_LABEL}[ \t]*+,?)*+)[ \t]*\}})?")
_SAMPLE = re.compile(rf"(?m)^[ \t]*{_NAME}\{{[a-zA-Z_]\w*=\".*\}}[ \t]+[-+\dNI]")
_TYPE = re.compile(rf"(?m)^# TYPE {_NAME} (?:gauge|counter|untyped|summary|histogram)\s*$")
_BARE_SAMPLE = re.compile(r"(?m)^(?:DCGM_FI|node)_\w+ [-+\d]\S*(?: \d+)?\s*$")


def _recognises(file: InputFile) -> bool:
    top = head_text(file)[:8192]
    return any(pattern.search(top) for pattern in (_SAMPLE, _TYPE, _BARE_SAMPLE))


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    with Problems(file, context) as problems:
        scrape = _Scrape(problems)
        for block in row_blocks(file, context):
            lines = block.lines().filter(pl.col("text").str.contains(r"^\s*[^#\s]"))
            if block.unfinished and scrape.stamp_digits:
                # A line that lost the end of its timestamp would still parse.
                whole = pl.col("text").str.contains(rf"\s\S+\s\d{{{scrape.stamp_digits},}}\S*$")
                problems.add("skipped: half written", *lines.filter(~whole))
                lines = lines.filter(whole)
            yield from scrape.add(lines)
        yield from scrape.finish()


class _Scrape:
    """Passes on samples that have a time and a host, and holds the rest until the file ends.

    node_exporter gives its host name and the time among its last lines.
    """

    def __init__(self, problems: Problems) -> None:
        # The fewest whole digits in a timestamp so far; 0 once a sample has none.
        self.stamp_digits: int | None = None
        self._problems = problems
        self._times = Times(problems)
        self._numbers: dict[str, int | None] = {}
        self._labels: list[dict[str, str]] = []
        self._described = describe([], {})
        self._held: list[pl.DataFrame] = []

    def add(self, lines: pl.DataFrame) -> Iterator[Batch]:
        samples = self._parse(lines)
        new = describe(self._labels[self._described.height :], node_names(self._labels))
        new = new.with_columns(pl.col("series") + self._described.height)
        self._described = pl.concat([self._described, new])
        hosted = self._described["host"].is_not_null().gather(samples["series"])
        ready = samples["time_ns"].is_not_null() & hosted
        self._held.append(samples.filter(~ready))
        held, what = sum(map(len, self._held)), "samples without a time or a host"
        limits.check_held(self._problems.file.name, held, what, limits.MAX_HELD_SAMPLES)
        yield from to_batches(samples.filter(ready), self._described)

    def finish(self) -> Iterator[Batch]:
        if not self._held or (samples := pl.concat(self._held)).is_empty():
            return
        unlabelled = [one for one in self._labels if "instance" not in one]
        if len({one.get("nodename") for one in _named(unlabelled, "node_uname_info")}) > 1:
            cause = "holds scrapes of several hosts that cannot be told apart; keep one to a file"
            raise InputError(self._problems.file.name, cause)
        described = describe(self._labels, node_names(self._labels))
        for part in self._dated(samples).iter_slices(_BATCH_ROWS):
            yield from to_batches(part, described)

    def _parse(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Columns series, value and time_ns."""
        parts = pl.col("text").str.extract_groups(
            r"^\s*(?<key>[^\s{]+\s*\{.*\}|[^\s{]+\s)\s*(?<number>\S+)(?:\s+(?<stamp>\d[\d.e+]*))?\s*$"
        )
        rows = lines.with_columns(parts.struct.unnest()).rename({"line": LINE})
        numbers = {key: self._number(key) for key in rows["key"].drop_nulls().unique()}
        rows = rows.with_columns(
            series=pl.col("key").replace_strict(numbers, default=None, return_dtype=pl.UInt32),
            value=pl.col("number").cast(pl.Float64, strict=False),
            time_ns=self._times.parse(rows, "stamp"),
        )
        sound = pl.col("series").is_not_null() & pl.col("value").is_not_null()
        sound &= pl.col("stamp").is_null() | pl.col("time_ns").is_not_null()
        wrong = rows.filter(~sound)
        self._problems.add("skipped: not a Prometheus sample", wrong[LINE])
        rows = rows.filter(sound)
        digits = pl.col("stamp").str.extract(r"^(\d+)").str.len_bytes().fill_null(0).min()
        self.stamp_digits = rows.select(pl.min_horizontal(digits, pl.lit(self.stamp_digits))).item()
        # The Inspector's first layout gives the time as a label.
        rows = rows.with_columns(stamp=pl.col("key").str.extract(r'^nccl_.*timestamp="([^"]*)"'))
        labelled = self._times.parse(rows, "stamp")
        return rows.select("series", "value", pl.col("time_ns").fill_null(labelled))

    def _number(self, key: str) -> int | None:
        if key not in self._numbers:
            self._numbers[key] = None
            if match := _SERIES.fullmatch(key.rstrip()):
                pairs = re.findall(_LABEL, match[2] or "")
                self._numbers[key] = len(self._labels)
                self._labels.append({k: _unescape(v) for k, v in pairs} | {"__name__": match[1]})
        return self._numbers[key]

    def _dated(self, samples: pl.DataFrame) -> pl.DataFrame:
        """Gives each of a file's appended scrapes its own time, where node_exporter tells it."""
        series, time_ns = pl.col("series"), pl.col("time_ns")
        clocks = [i for i, one in enumerate(self._labels) if one["__name__"] == "node_time_seconds"]
        is_clock = series.is_in(clocks) & pl.col("value").is_between(0, LAST_SECOND)
        clock = (pl.when(is_clock).then("value") * SECOND_NS).cast(pl.Int64)
        scrape = (series == series.first()).cum_sum()
        samples = samples.with_columns(time_ns.fill_null(clock.max().over(scrape)))
        latest = samples.filter(time_ns.is_not_null() | series.is_last_distinct())
        if latest.height < samples.height:
            self._problems.note(
                "holds several scrapes and no times, so only the last was read; save each scrape "
                "to a file with the Unix time in its name"
            )
        return latest


def _named(series: list[dict[str, str]], name: str) -> list[dict[str, str]]:
    return [labels for labels in series if labels["__name__"] == name]


def _unescape(value: str) -> str:
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], value)


READER = Reader("Prometheus text", Family.TELEMETRY, _recognises, _read)
