"""The CSV of `nvidia-smi --query-gpu=... --format=csv`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry import vocabulary
from laggard.readers.telemetry.batch import Batch, gpus, pci_address
from laggard.readers.telemetry.cells import gpu_indexes, readings, time_cells
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import Header, column_name, find_header
from laggard.readers.text.launchers import is_labelled, without_labels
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
_USED = {*_FIELDS, *_REASON_BITS, *_IDENTITY, "timestamp", "date", "index"}
# What scripts that wrap nvidia-smi call its fields.
_OTHER_NAMES = {
    **dict.fromkeys(("time", "datetime", "date_time"), "timestamp"),
    **dict.fromkeys(("gpu", "gpu_index", "gpu_id"), "index"),
    **dict.fromkeys(("temperature", "temperature_c", "gpu_temperature"), "temperature_gpu"),
    "node": "hostname",
    "power": "power_draw",
    "gpu_utilization": "utilization_gpu",
}
_WITHOUT_HEADER = re.compile(r"\s*\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}, ")
_MIXED_HOSTS = (
    "is nvidia-smi output behind the labels of srun or pdsh, so it may mix hosts; add a hostname "
    "column, or save each host's output in a file of its own and ingest that with --host"
)


def _field(name: str) -> str:
    """The column's name less its unit."""
    return re.sub(r"_(?:w|mhz|mib|us)$", "", name)


def _is_header(names: Sequence[str]) -> bool:
    """A table that also has DCGM's names or ours is a plain table of metrics."""
    known = [name for name in names if _field(name) in _FIELDS or name in _REASON_BITS]
    others = set(names).difference(known)
    # A row of a long table has a metric's name too, beside a time and a number.
    is_data = any(name[:1].isdigit() for name in others)
    return bool(known) and not is_data and not any(map(vocabulary.translate, others))


def _fields_by_column(names: Sequence[str]) -> dict[str, str]:
    """The field that each column in use holds. One with nvidia-smi's own name goes first."""
    columns: dict[str, str] = {}
    for name in sorted(names, key=lambda name: _field(name) in _OTHER_NAMES):
        columns.setdefault(_OTHER_NAMES.get(_field(name), _field(name)), name)
    return {name: field for field, name in columns.items() if field in _USED}


def _recognises(file: InputFile) -> bool:
    head = head_text(file)
    return bool(_WITHOUT_HEADER.match(head) or find_header(without_labels(head), _is_header))


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    header = _header(file, context)
    with Problems(file, context) as problems:
        if unused := [name for name in header.names if name not in _fields_by_column(header.names)]:
            some = ", ".join(unused[:3]) + (", ..." if len(unused) > 3 else "")
            problems.note(
                f"left out {len(unused)} of its columns that Laggard does not use: {some}"
            )
        numbers, times = Numbers(problems), Times(problems)
        table = DelimitedRows(
            header, problems, lambda n: pl.String if _fields_by_column([n]) else None
        )
        undated: set[tuple[object, ...]] = set()
        for rows in table:
            fields = _fields_by_column(rows.columns)
            rows = rows.select(LINE, *fields).rename(fields)
            numbers.settle(rows)
            rows = _dated(_identified(rows, problems), times, problems, undated)
            keys = rows.select("time_ns", "host", "gpu", "device")
            samples = [
                keys.with_columns(metric=pl.lit(metric), value=values).drop_nulls("value")
                for metric, values in _metrics(rows, numbers).items()
            ]
            yield Batch("telemetry", pl.concat(samples))
            yield gpus(rows)


def _header(file: InputFile, context: ReadContext) -> Header:
    head = head_text(file)
    if header := find_header(without_labels(head), _is_header):
        labelled = is_labelled(head, header.line)
        fields = _fields_by_column(header.names).values()
        if labelled and "host" not in map(_IDENTITY.get, fields):
            raise InputError(file.name, _MIXED_HOSTS)
        return replace(header, labelled=labelled)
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
    problems.note(
        "has no index column, so its samples cannot be tied to a GPU; add index to the query"
    )
    return rows.with_columns(pci, gpu=pl.lit(None, pl.Int32), device=pl.coalesce(pci, "uuid"))


def _dated(
    rows: pl.DataFrame, times: Times, problems: Problems, undated: set[tuple[object, ...]]
) -> pl.DataFrame:
    """`undated` collects the GPUs read without a time, as a loop may print its header again."""
    if name := next((name for name in ("timestamp", "date") if name in rows), None):
        rows = time_cells(rows, name)
        problems.add("skipped: no timestamp", rows.filter(pl.col(name).is_null())[LINE])
        rows = rows.with_columns(time_ns=times.parse(rows, name)).drop_nulls("time_ns")
        # Readings of one moment that name no GPU are of different ones, so all are kept.
        place = pl.int_range(pl.len()).over("time_ns", "host", "gpu", "device")
        nameless = pl.col("gpu").is_null() & pl.col("device").is_null() & (place > 0)
        label = pl.format("reading {}", place + 1)
        return rows.with_columns(device=pl.when(nameless).then(label).otherwise("device"))
    before = len(undated)
    undated.update(rows.select("host", "gpu", "device").unique().iter_rows())
    if len(undated) < before + rows.height:
        missing = "timestamp" if "index" in rows else "timestamp,index"
        cause = f"holds several readings of a GPU and no times; add {missing} to the query"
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
