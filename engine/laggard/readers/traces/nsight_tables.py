"""The timeline tables of an Nsight Systems SQLite export.

An export also holds the job's environment, secrets included. Only the tables named here are read,
and of the shared table of strings, only those that name a span.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import polars as pl

from laggard.errors import InputError
from laggard.readers.files import InputFile
from laggard.readers.spans import WHOLE_GRAPH

_BATCH_ROWS = 2**16
_SCHEMA = {
    "start": pl.Int64,
    "end": pl.Int64,
    "process": pl.Int64,
    "lane": pl.Int64,
    "device": pl.Int64,
    "correlation": pl.Int64,
    "name_id": pl.Int64,
    "name": pl.String,
    "grid": pl.String,
    "bytes": pl.String,
}
# A global id packs the machine, the process and the thread, the last two in 24 bits each.
_DEVICE = "start, end, globalPid >> 24, streamId, deviceId, correlationId"
_HOST = "start, end, globalTid >> 24, globalTid & 16777215, NULL"
_COPY = (
    "'Memcpy' || CASE copyKind WHEN 1 THEN ' HtoD' WHEN 2 THEN ' DtoH' WHEN 8 THEN ' DtoD' "
    "WHEN 10 THEN ' PtoP' ELSE '' END"
)
_GRID = "'[' || gridX || ',' || gridY || ',' || gridZ || ']'"
# Each table, the category that Kineto would give its rows, and its _SCHEMA up to `bytes`.
_SPANS = (
    ("CUPTI_ACTIVITY_KIND_KERNEL", "kernel", f"{_DEVICE}, demangledName, NULL, {_GRID}"),
    # By default a graph's replay is one row here, and its kernels are in no table.
    (
        "CUPTI_ACTIVITY_KIND_GRAPH_TRACE",
        "kernel",
        f"{_DEVICE}, NULL, '{WHOLE_GRAPH}' || graphId, NULL",
    ),
    ("CUPTI_ACTIVITY_KIND_MEMCPY", "gpu_memcpy", f"{_DEVICE}, NULL, {_COPY}, NULL"),
    ("CUPTI_ACTIVITY_KIND_MEMSET", "gpu_memset", f"{_DEVICE}, NULL, 'Memset', NULL"),
    ("CUPTI_ACTIVITY_KIND_RUNTIME", "cuda_runtime", f"{_HOST}, correlationId, nameId, NULL, NULL"),
    ("NVTX_EVENTS", "user_annotation", f"{_HOST}, NULL, textId, text, NULL"),
)
# Push/pop and start/end ranges; marks and domain names have no length.
_RANGES = {"NVTX_EVENTS": "WHERE eventType IN (59, 60)"}
# What torch.autograd.profiler.emit_nvtx appends to an operator's name.
_OPERATOR_SUFFIX = r"(?s), (seq|op_id|sizes) = .*"
_SIZES = r", sizes = (\[[\[\]\d, ]*\])"


class Export:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        # Views and generated tables could run anything for any length of time.
        plain = "type = 'table' AND sql NOT LIKE 'CREATE VIRTUAL%'"
        self.tables = {
            n for (n,) in database.execute(f"SELECT name FROM sqlite_master WHERE {plain}")
        }

    def origin_ns(self) -> int:
        """The Unix time of the capture's zero, or 0."""
        value = self._value("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")
        return value if isinstance(value, int) and 0 < value < 2**61 else 0

    def host(self) -> str | None:
        value = self._value("TARGET_INFO_SYSTEM_ENV", "value", "WHERE name = 'Hostname'")
        return value if isinstance(value, str) and value else None

    def gpu_model(self) -> str | None:
        """The name that all of the machine's GPUs share.

        Kernels number only the devices that their process may see, so a mix cannot be told apart.
        """
        one_name = "CASE WHEN min(name) = max(name) THEN min(name) END"
        value = self._value("TARGET_INFO_GPU", one_name)
        return value if isinstance(value, str) and value else None

    def spans(self) -> pl.DataFrame:
        """The columns of _SCHEMA less `name_id`, with `category` and `dims`."""
        names: dict[int, str | None] = {}
        frames = [self._tidy([], "", names)]
        for table, category, columns in _SPANS:
            if table in self.tables:
                held = self._database.execute(f"SELECT * FROM {table} LIMIT 0").description
                sized = any(column[0] == "bytes" for column in held)
                size = "CAST(bytes AS TEXT)" if sized else "NULL"
                cursor = self._database.execute(
                    f"SELECT {columns}, {size} FROM {table} {_RANGES.get(table, '')}"
                )
                while rows := cursor.fetchmany(_BATCH_ROWS):
                    frames.append(self._tidy(rows, category, names))
        return pl.concat(frames)

    def _tidy(
        self, rows: list[tuple[object, ...]], category: str, names: dict[int, str | None]
    ) -> pl.DataFrame:
        frame = pl.DataFrame(rows, _SCHEMA, orient="row", strict=False)
        ids = frame["name_id"].drop_nulls().unique().to_list()
        for number in set(ids).difference(names):
            names[number] = str(self._value("StringIds", "value", f"WHERE id = {number:d}") or "")
        known = pl.Series([names[number] for number in ids], dtype=pl.String)
        shared = pl.col("name_id").replace_strict(ids, known, default=None, return_dtype=pl.String)
        name = pl.coalesce("name", shared, pl.lit(""))
        if category != "user_annotation":
            texts = {"name": name, "category": pl.lit(category), "dims": pl.lit(None, pl.String)}
        else:
            is_operator = name.str.contains(_OPERATOR_SUFFIX)
            texts = {
                "name": name.str.replace(_OPERATOR_SUFFIX, ""),
                "category": pl.when(is_operator).then(pl.lit("cpu_op")).otherwise(pl.lit(category)),
                "dims": name.str.extract(_SIZES).str.replace_all(" ", ""),
            }
        return frame.with_columns(**texts).drop("name_id")

    def _value(self, table: str, column: str, where: str = "") -> object:
        if table not in self.tables:
            return None
        row = self._database.execute(f"SELECT {column} FROM {table} {where} LIMIT 1").fetchone()
        return row and row[0]


@contextmanager
def open_export(file: InputFile) -> Iterator[Export]:
    with ExitStack() as stack:
        path = file.path
        if file.compression:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "export.sqlite"
            with file.open() as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        try:
            # `immutable` keeps SQLite from creating lock or journal files beside the input.
            uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
            database = stack.enter_context(closing(sqlite3.connect(uri, uri=True)))
            database.text_factory = lambda data: data.decode(errors="replace")
            database.execute("PRAGMA trusted_schema = OFF")
            yield Export(database)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise InputError(file.name, f"unreadable Nsight Systems export ({error})") from None
