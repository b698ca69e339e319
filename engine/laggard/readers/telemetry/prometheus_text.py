"""The Prometheus text format, as the DCGM exporter, node_exporter and NCCL Inspector write it."""

import re
from collections.abc import Iterator
from functools import lru_cache

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import LAST_SECOND, SECOND_NS, Batch
from laggard.readers.telemetry.cells import distinct
from laggard.readers.telemetry.series import describe, node_names, to_batches
from laggard.readers.text.delimited import LINE
from laggard.readers.text.lines import head_text, row_blocks
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

_BATCH_ROWS = 2**19
_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*"
_LABEL = r'([a-zA-Z_][a-zA-Z0-9_]*)[ \t]*=[ \t]*"((?:[^"\\]|\\.)*)"'
_METRIC = re.compile(rf"{_NAME}[ \t]*")
_LABELS = re.compile(rf"(?:[ \t]*+{_LABEL}[ \t]*+,?)*+[ \t]*\}}")
_TIME_LABEL = r'^nccl_.*timestamp="([^"]*)"'
_SAMPLE = re.compile(rf"(?m)^[ \t]*{_NAME}\{{[a-zA-Z_]\w*=\".*\}}[ \t]+[-+\dNI]")
_TYPE = re.compile(rf"(?m)^# TYPE {_NAME} (?:gauge|counter|untyped|summary|histogram)\s*$")
_BARE_SAMPLE = re.compile(r"(?m)^(?:DCGM_FI|node)_\w+ [-+\d]\S*(?: \d+)?\s*$")
_IS_SAMPLE = pl.col("text").str.contains(r"^\s*[^#\s]")
_KEY_NUMBER_STAMP = r"^\s*([^\s{]+\s*\{.*\}|[^\s{]+\s)\s*(\S+)(?:\s+(\d[\d.e+]*))?\s*$"
# Unlike `extract_groups`, this does not compile the pattern again for each file.
_PARTS = pl.col("text").str.replace(_KEY_NUMBER_STAMP, "$1\n$2\n$3").str.splitn("\n", 3)
_FEWEST_DIGITS = pl.col("stamp").str.extract(r"^(\d+)").str.len_bytes().min()


def _recognises(file: InputFile) -> bool:
    top = head_text(file)[:8192]
    return any(pattern.search(top) for pattern in (_SAMPLE, _TYPE, _BARE_SAMPLE))


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    with Problems(file, context) as problems:
        scrape = _Scrape(problems)
        for block in row_blocks(file, context):
            lines = block.lines().filter(_IS_SAMPLE)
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
        self._described = pl.DataFrame()
        self._held: list[pl.DataFrame] = []

    def add(self, lines: pl.DataFrame) -> Iterator[Batch]:
        samples = self._parse(lines)
        if (first := len(self._described)) < len(self._labels):
            new = describe(self._labels[first:], node_names(self._labels))
            self._described = self._described.vstack(new) if first else new
        if samples.is_empty():
            return
        ready = samples["time_ns"].is_not_null()
        if self._described["host"].has_nulls():
            ready &= self._described["host"].is_not_null().gather(samples["series"])
        self._held.append(samples.filter(~ready) if ready.any() else samples)
        held, what = sum(map(len, self._held)), "samples without a time or a host"
        limits.check_held(self._problems.file.name, held, what, limits.MAX_HELD_SAMPLES)
        if ready.any():
            yield from to_batches(samples.filter(ready), self._described)

    def finish(self) -> Iterator[Batch]:
        if not self._held or (samples := pl.concat(self._held)).is_empty():
            return
        unlabelled = [one for one in self._labels if "instance" not in one]
        if len({one.get("nodename") for one in _named(unlabelled, "node_uname_info")}) > 1:
            cause = (
                "holds scrapes of several hosts that cannot be told apart; save each "
                "host's scrapes to a file of their own"
            )
            raise InputError(self._problems.file.name, cause)
        names = node_names(self._labels)
        described = describe(self._labels, names) if names else self._described
        for part in self._dated(samples).iter_slices(_BATCH_ROWS):
            yield from to_batches(part, described)

    def _parse(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Columns series, value and time_ns."""
        key, number, stamp = lines.select(_PARTS).to_series().struct.unnest()
        key = key.set(number.is_null(), None) if number.has_nulls() else key
        stamp = stamp.set(stamp == "", None)
        rows = pl.DataFrame({LINE: lines["line"], "key": key, "stamp": stamp})
        keys, place = distinct(key)
        texts = keys.to_list()
        series = pl.Series(list(map(self._number, texts)), dtype=pl.UInt32).gather(place)
        value = number.cast(pl.Float64, strict=False)
        stamped = bool(stamp.count())
        time_ns = self._times.parse(rows, "stamp") if stamped else stamp.cast(pl.Int64)
        samples = pl.DataFrame({"series": series, "value": value, "time_ns": time_ns})
        if series.has_nulls() or value.has_nulls() or time_ns.count() < stamp.count():
            sound = series.is_not_null() & value.is_not_null()
            sound &= stamp.is_null() | time_ns.is_not_null()
            self._problems.add("skipped: not a Prometheus sample", rows[LINE].filter(~sound))
            rows, samples = rows.filter(sound), samples.filter(sound)
        if rows.height:
            digits = 0 if rows["stamp"].has_nulls() else rows.select(_FEWEST_DIGITS).item()
            self.stamp_digits = min(
                digits, digits if self.stamp_digits is None else self.stamp_digits
            )
        # The Inspector's first layout gives the time as a label.
        if any(text.startswith("nccl_") for text in texts):
            rows = rows.with_columns(stamp=pl.col("key").str.extract(_TIME_LABEL))
            labelled = self._times.parse(rows, "stamp")
            samples = samples.with_columns(pl.col("time_ns").fill_null(labelled))
        return samples

    def _number(self, key: str) -> int | None:
        if key not in self._numbers:
            self._numbers[key] = None
            name, brace, rest = key.rstrip().partition("{")
            pairs = _label_pairs(rest) if brace else {}
            if pairs is not None and _METRIC.fullmatch(name):
                self._numbers[key] = len(self._labels)
                self._labels.append(pairs | {"__name__": name.rstrip()})
        return self._numbers[key]

    def _dated(self, samples: pl.DataFrame) -> pl.DataFrame:
        """Gives each of a file's appended scrapes its own time, where node_exporter tells it."""
        clocks = [i for i, one in enumerate(self._labels) if one["__name__"] == "node_time_seconds"]
        if not clocks and samples["series"].n_unique() == samples.height:
            return samples
        series, time_ns = pl.col("series"), pl.col("time_ns")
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


# The metrics of one GPU or device all have the same labels.
@lru_cache(maxsize=64)
def _label_pairs(text: str) -> dict[str, str] | None:
    """`text` is what follows the opening brace."""
    if not _LABELS.fullmatch(text):
        return None
    return {k: _unescape(v) if "\\" in v else v for k, v in re.findall(_LABEL, text)}


def _unescape(value: str) -> str:
    return re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], value)


READER = Reader("Prometheus text", Family.TELEMETRY, _recognises, _read)
