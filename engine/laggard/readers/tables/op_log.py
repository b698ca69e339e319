"""The op log of Megatron-style jobs (OSDI 2025): a Parquet table, and its layout in YAML."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.parquet import check_fits_in_memory

_REQUIRED = ("step", "dp_rank", "stage", "rank", "optype", "seq_id", "start_ts", "duration")
_READ = (*_REQUIRED, "mc")
_LAYOUT_KEYS = ("dp_size", "pp_size", "tp_size", "dsp_size", "vpp_size", "world_size")
_YAML_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class OpLog:
    # rank, replica, stage, step, optype, seq, chunk, and start_ns and duration_ns in the step.
    ops: pl.DataFrame
    # The YAML file's sizes; empty without one.
    layout: dict[str, int]


def is_layout_file(file: InputFile) -> bool:
    return file.path.suffix in _YAML_SUFFIXES and b"pp_size" in file.head


def _recognises(file: InputFile) -> bool:
    if not file.head.startswith(b"PAR1"):
        return False
    try:
        return {"optype", "start_ts"} <= set(pl.read_parquet_schema(_content(file)))
    except (pl.exceptions.PolarsError, InputError, OSError):
        return False


def _content(file: InputFile) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(file.read_bytes()) if file.compression else file.path.open("rb")


def _read(file: InputFile, context: ReadContext) -> Iterator[OpLog]:
    try:
        with _content(file) as content:
            metadata = pq.read_metadata(content)
            columns = [name for name in metadata.schema.to_arrow_schema().names if name in _READ]
            check_fits_in_memory(file, metadata, columns)
            content.seek(0)
            table = pl.read_parquet(content, columns=columns)
        ops = _typed(file, table)
    except (pl.exceptions.PolarsError, pa.ArrowException, OSError) as error:
        raise InputError(
            file.name, f"not a readable op log ({str(error).splitlines()[0]})"
        ) from None
    workers = ops.select("rank", "replica", "stage").unique()
    if workers["rank"].n_unique() < workers.height:
        raise InputError(file.name, "one rank has two places in the layout; are two jobs mixed?")
    if ops.select("rank", "step", "optype", "seq").is_duplicated().any():
        raise InputError(file.name, "an operation appears twice; are two jobs or runs mixed?")
    yield OpLog(ops, _layout(file, context))


def _typed(file: InputFile, table: pl.DataFrame) -> pl.DataFrame:
    if absent := [name for name in _REQUIRED if name not in table.columns]:
        raise InputError(file.name, f"the op log lacks the column {', '.join(absent)}")
    if not table.height:
        raise InputError(file.name, "the op log has no rows")
    seconds = limits.MAX_DURATION_NS / 1e9
    bounds = {"step": limits.MAX_STEP, "start_ts": seconds, "duration": seconds}
    for name in _REQUIRED:
        column = pl.col(name)
        highest = bounds.get(name, limits.MAX_RANK)
        valid = column.is_not_null() if name == "optype" else column.is_between(0, highest)
        bad = table.select((~valid.fill_null(False)).arg_true()).to_series()
        if len(bad):
            value = table[name][bad[0]]
            raise InputError(file.name, f"row {bad[0] + 1} has the impossible {name} {value}")
    return table.select(
        pl.col("rank", "stage").cast(pl.Int32),
        pl.col("step").cast(pl.Int64),
        pl.col("optype").cast(pl.String),
        replica=pl.col("dp_rank").cast(pl.Int32),
        seq=pl.col("seq_id").cast(pl.Int32),
        chunk=(pl.col("mc") if "mc" in table.columns else pl.lit(-1)).cast(pl.Int32).fill_null(-1),
        start_ns=_nanoseconds("start_ts"),
        duration_ns=_nanoseconds("duration"),
    )


def _nanoseconds(seconds: str) -> pl.Expr:
    return (pl.col(seconds).cast(pl.Float64) * 1e9).round().cast(pl.Int64)


def _layout(file: InputFile, context: ReadContext) -> dict[str, int]:
    import yaml

    path = _layout_path(file.path)
    if path is None:
        context.warn(file, "no layout file beside it; GPUs per worker are taken from rank numbers")
        return {}
    try:
        told = yaml.safe_load(InputFile(path).read_bytes(limits.MAX_LAYOUT_BYTES))
    except (yaml.YAMLError, RecursionError):
        raise InputError(path, "the layout is not valid YAML") from None
    sizes = {key: told[key] for key in _LAYOUT_KEYS if isinstance(told, dict) and key in told}
    for key, size in sizes.items():
        if type(size) is not int or not 0 < size <= limits.MAX_RANK + 1:
            raise InputError(path, f"{key} must be a positive whole number")
    return sizes


def _layout_path(log: Path) -> Path | None:
    """meta-X.yaml belongs to trace-X.parquet; failing that, the only layout in the folder."""
    found = [p for p in sorted(log.parent.iterdir()) if p.is_file() and p.suffix in _YAML_SUFFIXES]
    name = log.name.split(".")[0].removeprefix("trace")
    named = [path for path in found if path.stem.removeprefix("meta") == name]
    others = [path for path in found if is_layout_file(InputFile(path))]
    return named[0] if named else others[0] if len(others) == 1 else None


READER = Reader("op log", Family.OP_LOG, _recognises, _read)
