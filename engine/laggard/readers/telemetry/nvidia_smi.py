"""The CSV of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry import vocabulary
from laggard.readers.telemetry.batch import Batch, gpus, pci_address
from laggard.readers.telemetry.cells import gpu_indexes, readings
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import Header, column_name, find_header
from laggard.readers.text.lines import head_text
from laggard.readers.text.numbers import BLANK, Numbers
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

# Where a query holds several fields for one metric, the first in this order is used.
_FIELDS = {
    column_name(spelling): (metric.name, factor)
    for metric in vocabulary.METRICS.values()
    for spelling, factor in metric.spellings.items()
    if "." in spelling
}
_REASON_BITS = {
    f"clocks_{kind}_reasons_{reason}": bit
    for kind in ("event", "throttle")
    for reason, bit in (
        ("sw_power_cap", vocabulary.POWER_CAP),
        ("hw_slowdown", vocabulary.HARDWARE_SLOWDOWN),
        ("sw_thermal_slowdown", vocabulary.SOFTWARE_THERMAL),
        ("hw_thermal_slowdown", vocabulary.HARDWARE_THERMAL),
        ("hw_power_brake_slowdown", vocabulary.POWER_BRAKE),
    )
}
_IDENTITY = {
    "hostname": "host",
    "host": "host",
    "pci_bus_id": "pci",
    "gpu_bus_id": "pci",
    "uuid": "uuid",
    "gpu_uuid": "uuid",
    "name": "model",
    "gpu_name": "model",
}
_USED = {*_FIELDS, *_REASON_BITS, *_IDENTITY, "timestamp", "index"}
_WITHOUT_HEADER = re.compile(r"\s*\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}, ")


def _field(name: str) -> str:
    """The column's name less its unit."""
    return re.sub(r"_(?:w|mhz|mib|us)$", "", name)


def _is_header(names: Sequence[str]) -> bool:
    return any(_field(name) in _FIELDS or name in _REASON_BITS for name in names)


def _recognises(file: InputFile) -> bool:
    head = head_text(file)
    return bool(_WITHOUT_HEADER.match(head) or find_header(head, _is_header))


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    header = _header(file, context)
    with Problems(file, context) as problems:
        if unused := [name for name in header.names if _field(name) not in _USED]:
            some = ", ".join(unused[:3]) + (", ..." if len(unused) > 3 else "")
            problems.note(
                f"left out {len(unused)} of its columns that Laggard does not use: {some}"
            )
        numbers, times = Numbers(problems), Times(problems)
        table = DelimitedRows(header, problems, lambda n: pl.String if _field(n) in _USED else None)
        for rows in table:
            rows = rows.rename(lambda name: name if name == LINE else _field(name))
            numbers.settle(rows)
            rows = _dated(_identified(rows, problems), times, problems)
            keys = rows.select("time_ns", "host", "gpu", "device")
            samples = [
                keys.with_columns(metric=pl.lit(metric), value=values).drop_nulls("value")
                for metric, values in _metrics(rows, numbers).items()
            ]
            yield Batch("telemetry", pl.concat(samples))
            yield gpus(rows)


def _header(file: InputFile, context: ReadContext) -> Header:
    if header := find_header(head_text(file), _is_header):
        return header
    names = tuple(column_name(name) for name in context.options.columns)
    if not _is_header(names):
        cause = "is nvidia-smi output without a header; give its --query-gpu list as --columns"
        raise InputError(file.name, cause)
    return Header(",", names, 0)


def _identified(rows: pl.DataFrame, problems: Problems) -> pl.DataFrame:
    """Adds host, gpu, device, pci, uuid and model."""
    identity = dict.fromkeys(_IDENTITY.values(), pl.lit(None, pl.String))
    for name in _IDENTITY.keys() & set(rows.columns):
        identity[_IDENTITY[name]] = pl.when(~pl.col(name).str.contains(BLANK)).then(name)
    rows = rows.with_columns(**identity)
    addresses = {text: pci_address(text) for text in rows["pci"].drop_nulls().unique()}
    pci = pl.col("pci").replace_strict(addresses, default=None, return_dtype=pl.String)
    if "index" in rows:
        rows = gpu_indexes(rows, "index", problems)
        return rows.with_columns(pci, device=pl.lit(None, pl.String))
    problems.note("has no index column, so its samples are tied to no GPU; add index to the query")
    return rows.with_columns(pci, gpu=pl.lit(None, pl.Int32), device=pl.coalesce(pci, "uuid"))


def _dated(rows: pl.DataFrame, times: Times, problems: Problems) -> pl.DataFrame:
    if "timestamp" in rows:
        problems.add("skipped: no timestamp", rows.filter(pl.col("timestamp").is_null())[LINE])
        return rows.with_columns(time_ns=times.parse(rows, "timestamp")).drop_nulls("time_ns")
    if "index" in rows and rows.select("host", "gpu").is_duplicated().any():
        cause = "holds several readings of a GPU and no times; add timestamp to the query"
        raise InputError(problems.file.name, cause)
    return rows.with_columns(time_ns=pl.lit(None, pl.Int64))


def _metrics(rows: pl.DataFrame, numbers: Numbers) -> dict[str, pl.Series]:
    metrics: dict[str, pl.Series] = {}

    def offer(metric: str, values: pl.Series) -> None:
        metrics[metric] = metrics[metric].fill_null(values) if metric in metrics else values

    for name, (metric, factor) in _FIELDS.items():
        if name in rows:
            offer(metric, readings(rows, name, numbers) * factor)
    if bits := [readings(rows, n, numbers) * bit for n, bit in _REASON_BITS.items() if n in rows]:
        flags = pl.DataFrame(bits)
        known = pl.any_horizontal(pl.all().is_not_null())
        mask = pl.when(known).then(pl.sum_horizontal(pl.all()))
        offer("clock_reasons_mask", flags.select(mask).to_series())
    return metrics


READER = Reader("nvidia-smi CSV", Family.TELEMETRY, _recognises, _read)
