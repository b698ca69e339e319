"""A private DuckDB database with a view over each table's files. It never uses the network."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from laggard.errors import UsageError
from laggard.lake import layout, views
from laggard.lake.manifest import DataFile, Manifest, cut_to, local_content
from laggard.lake.sqltext import Params, literal
from laggard.lake.stores.base import Store
from laggard.lake.tables import TABLES
from laggard.lake.verify import ALTERED, fault_of

_BATCH_ROWS = 2**17
# What a query may spend on checking files; each file counts as at least the second figure.
_CHECKED_BYTES, _BYTES_TO_OPEN = 32 * 2**20, 2**17


def connect() -> duckdb.DuckDBPyConnection:
    """An empty database that installs nothing, and spills to the temporary folder."""
    private = _temporary_name()
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "custom_extension_repository": str(private / "no-extensions"),
            "python_enable_replacements": False,
            "temp_directory": str(private),
        }
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    limit = os.environ.get("LAGGARD_SQL_MEMORY") or _half_of_default_memory(connection)
    try:
        connection.execute(f"SET memory_limit = {literal(limit)}")
    except duckdb.Error:
        raise UsageError(f"LAGGARD_SQL_MEMORY is {limit!r}; give a size such as 4GB") from None
    return connection


def _half_of_default_memory(connection: duckdb.DuckDBPyConnection) -> str:
    # The default is 80% of the machine or its cgroup, which leaves no room for the result.
    [(default,)] = connection.execute("SELECT current_setting('memory_limit')").fetchall()
    amount, unit = default.split()
    return f"{float(amount) / 2} {unit}"


def _temporary_name() -> Path:
    return Path(tempfile.gettempdir()) / f"laggard-{uuid.uuid4().hex}"


class Database:
    """The views of some tables as of some manifests."""

    def __init__(self, store: Store, manifests: Mapping[str, Manifest], tables: list[str]) -> None:
        self.store = store
        self.manifests = manifests
        self._files = [f for m in manifests.values() for f in m.files if f.table in tables]
        # Where each of the lake's files is now. One that is nowhere has None.
        self.keys: dict[DataFile, str | None] = {
            file: file.key for file in self._files if local_content(file) is None
        }
        self._tables = tables
        self._altered: set[DataFile] = set()
        self._stand_ins = _temporary_name()
        self._connection: Any = None

    def execute(self, query: str, params: Params) -> pa.RecordBatchReader:
        self._altered = self._find_altered(f"{query} {params}")
        self._connection = connect()
        self.store.attach(self._connection)
        for table in self._tables:
            self._create_view(table)
        result = self._connection.sql(query, params=params)
        if result is None:
            return pa.RecordBatchReader.from_batches(pa.schema([]), [])
        return result.to_arrow_reader(_BATCH_ROWS)

    def interrupt(self) -> None:
        if self._connection is not None:
            self._connection.interrupt()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()
        shutil.rmtree(self._stand_ins, ignore_errors=True)

    def relocate(self) -> bool:
        """Follows the files that commits have retired or deleted. False if none has moved."""

        def locate(file: DataFile) -> str | None:
            return next(filter(self.store.exists, (file.key, layout.retired_key(file.key))), None)

        before = self.keys
        self.keys = dict(zip(before, self.store.map(locate, before), strict=True))
        return self.keys != before

    def _find_altered(self, request: str) -> set[DataFile]:
        """DuckDB ignores page checksums, and would decode a flipped bit into a wrong number."""
        if not self.store.is_local:
            return set()
        altered, left = set(), _CHECKED_BYTES
        for file in sorted(
            self.keys, key=lambda f: f"'{layout.job_of(f.partition)}'" not in request
        ):
            if (cost := max(file.size, _BYTES_TO_OPEN)) <= left:
                left -= cost
                # One that cannot be read is no matter unless the query needs it.
                with suppress(OSError):
                    if fault_of(self.store, file) == ALTERED:
                        altered.add(file)
        return altered

    def _create_view(self, table: str) -> None:
        if table == "jobs":
            infos = {layout.job_of(s) or "": m.info for s, m in self.manifests.items() if m.info}
            self._connection.execute(f"CREATE VIEW jobs AS {views.over_infos(infos)}")
            return
        files = [file for file in self._files if file.table == table]
        paths: dict[tuple[int, int] | None, list[str]] = {}
        for file in files:
            paths.setdefault(cut_to(file), []).append(self._path(file))
        uniform = all(file.columns == len(TABLES[table].columns) for file in files)
        try:
            self._connection.execute(views.create(TABLES[table], paths, uniform=uniform))
        except duckdb.Error:
            # DuckDB opens the first file to learn the columns. If that one is damaged, it must
            # not stop a query about another job.
            for group in paths.values():
                first = next((i for i, path in enumerate(group) if self._opens(path)), 0)
                group.insert(0, group.pop(first))
            self._connection.execute(views.create(TABLES[table], paths, uniform=uniform))

    def _opens(self, path: str) -> bool:
        try:
            self._connection.execute(f"DESCRIBE FROM read_parquet({literal(path)})")
        except duckdb.Error:
            return False
        return True

    def _path(self, file: DataFile) -> str:
        if isinstance(content := local_content(file), str):
            content = Path(content).read_bytes()
        if (key := self.keys.get(file)) and file not in self._altered:
            return self.store.sql_path(key)
        # A missing file fails every query of the view; an empty one, only those that read it.
        stand_in = self._stand_ins / file.key
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.write_bytes(content or b"")
        return str(stand_in)
