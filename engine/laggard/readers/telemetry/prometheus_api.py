"""Replies of the Prometheus HTTP API, instant or range, whole or cut down to `data.result`."""

from collections.abc import Iterator, Sequence

import msgspec
import polars as pl

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import LAST_SECOND, Batch, message
from laggard.readers.telemetry.documents import json_mentions, read_documents, records
from laggard.readers.telemetry.series import describe, node_names, to_batches
from laggard.readers.text.lines import head_text
from laggard.readers.text.problems import Problems

_BATCH_BYTES = 8 * 2**20
# Samples lie deeper than this, and are parsed a batch at a time.
_SERIES_DEPTH = 3


class _Series(msgspec.Struct):
    metric: dict[str, str]
    # Left as text, so that samples are parsed in bulk.
    values: msgspec.Raw = msgspec.Raw()
    value: msgspec.Raw = msgspec.Raw()


class _Data(msgspec.Struct, rename="camel"):
    result_type: str = "matrix"
    result: list[msgspec.Raw] | None = None


class Reply(msgspec.Struct, rename="camel"):
    status: str
    data: _Data | None = None
    error_type: str = ""
    error: str = ""
    warnings: list[str] | None = None
    infos: list[str] | None = None

    @property
    def series(self) -> list[msgspec.Raw]:
        return (self.data and self.data.result) or []

    @property
    def remarks(self) -> list[str]:
        said = (self.warnings or []) + (self.infos or [])
        return [f"Prometheus said: {message(remark)}" for remark in said]


def series_batches(
    raws: Sequence[msgspec.Raw], problems: Problems, names: dict[str, str]
) -> Iterator[Batch]:
    """The samples of the series. `names` gathers the host names that they reveal."""
    series = list(records(raws, _Series, problems))
    named = [one for one in series if one.metric.get("__name__")]
    if len(named) < len(series):
        problems.note(
            f"{len(series) - len(named):,} series skipped for want of a metric name, which "
            "functions such as rate() remove; query the plain metric"
        )
    names.update(node_names([one.metric for one in named]))
    start = size = 0
    for end, one in enumerate(named, 1):
        size += len(one.values) + len(one.value)
        if size >= _BATCH_BYTES or end == len(named):
            group = named[start:end]
            described = describe([one.metric for one in group], names)
            samples, gpus = to_batches(_samples(group, problems), described)
            yield Batch(samples.table, samples.rows.with_columns(server_clock=True))
            yield gpus
            start, size = end, 0


def _samples(series: Sequence[_Series], problems: Problems) -> pl.DataFrame:
    text = pl.Series("text", [bytes(one.values or one.value) for one in series]).cast(pl.String)
    pairs = (
        text.str.replace_all(r'[\s"]', "")
        .str.extract_all(r"[^\[\],][^\[\]]*")
        .to_frame()
        .with_row_index("series")
        .explode("text")
        .drop_nulls()
        .with_columns(pl.col("text").str.splitn(",", 2).struct.rename_fields(["time", "value"]))
        .unnest("text")
        .with_columns(pl.col("time", "value").cast(pl.Float64, strict=False))
    )
    sound = pl.col("time").is_between(0, LAST_SECOND) & pl.col("value").is_not_null()
    if (wrong := pairs.filter(~sound.fill_null(False))).height:
        name = series[wrong["series"][0]].metric["__name__"]
        problems.note(f"{wrong.height:,} malformed samples skipped, the first in {name!r}")
    time_ns = (pl.col("time") * 1e6).round().cast(pl.Int64) * 1000
    return pairs.filter(sound).select("series", "value", time_ns=time_ns)


def _recognises(file: InputFile) -> bool:
    return (
        json_mentions(file, r'"resultType"\s*:\s*"(?:matrix|vector)"', r'"result"\s*:')
        or json_mentions(file, r'"status"\s*:\s*"error"', r'"errorType"')
        or json_mentions(file, r'"metric"\s*:\s*\{', r'"values?"\s*:\s*\[')
    )


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    names: dict[str, str] = {}
    shape: type[Reply | list[msgspec.Raw]] = Reply | list[msgspec.Raw]  # type: ignore[assignment]
    with Problems(file, context, "result") as problems:
        depth = 1 if head_text(file).lstrip().startswith("[") else _SERIES_DEPTH
        for reply in read_documents(file, shape, "a Prometheus reply", depth):
            if isinstance(reply, list):
                reply = Reply("success", _Data(result=reply))
            if reply.status != "success":
                said = message(f"{reply.error_type or reply.status}: {reply.error}")
                raise InputError(file.name, f"holds an error from Prometheus and no data ({said})")
            for remark in reply.remarks:
                problems.note(remark)
            yield from series_batches(reply.series, problems, names)


READER = Reader("Prometheus API reply", Family.TELEMETRY, _recognises, _read)
