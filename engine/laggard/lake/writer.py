"""One change to a job, or to the cluster tables."""

import copy
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard.kernels.threads import run_parallel
from laggard.lake import encoding, layout
from laggard.lake.info import JobInfo, Source
from laggard.lake.manifest import DataFile, Manifest, encode
from laggard.lake.snapshot import Snapshot, declared
from laggard.lake.staging import Staging

# These hold conclusions and not input, so rewriting them does not change the job's revision.
_DERIVED_TABLES = frozenset({"findings"})


class Writer:
    """Collects a change. Nothing shows until the `with` block that gave it ends cleanly."""

    def __init__(self, scope: str, base: Manifest, folder: Path, previous: Snapshot | None) -> None:
        self.previous = previous
        self.scratch = folder / "scratch"
        self.scratch.mkdir(parents=True)
        self.sources: list[Source] = list(base.sources)
        self.notes: dict[str, Any] = copy.deepcopy(base.notes)
        self._scope = scope
        self.base = base
        self._folder = folder
        self._staging = Staging(folder)
        self._adopted: list[tuple[str, str, Path]] = []
        self._dropped: set[DataFile] = set()
        self._files, self._parts = list(base.files), base.parts
        self._staged: dict[str, Path] = {}

    def append(self, table: str, rows: encoding.Rows) -> None:
        """Adds rows, cast to the declared schema. Columns left out are null."""
        declaration = declared(table, self._scope)
        if len(rows):
            for partition, part in self._split(encoding.conform(declaration, rows)):
                self._staging.add(declaration, partition, part)

    def adopt(self, table: str, path: Path) -> None:
        """Takes a finished Parquet file away from the caller.

        It is stored byte for byte if it has the declared schema, and encoded again otherwise.
        """
        declaration = declared(table, self._scope)
        with pq.ParquetFile(path) as file:
            fits = declaration.partition == "job" and file.schema_arrow == declaration.schema
            keep = fits and file.metadata.num_rows > 0
            if not keep:
                for batch in file.iter_batches(encoding.ROW_GROUP_ROWS):
                    self.append(table, batch)
        if keep:
            taken = self._folder / f"{uuid.uuid4().hex}.part"
            shutil.move(path, taken)
            self._adopted.append((table, self._scope, taken))
        else:
            Path(path).unlink()

    def drop(self, table: str, files: Iterable[DataFile] | None = None) -> None:
        """Drops some or all of the table's previous files. What this writer added stays."""
        declared(table, self._scope)
        chosen = self.base.files if files is None else files
        self._dropped.update(file for file in chosen if file.table == table)

    def finish(self) -> tuple[Manifest, dict[str, Path]] | None:
        """For the lake: the new manifest and the files to publish, or None if nothing changed."""
        info = self._final_info()
        files, staged = self.final_files()
        changed = {file.table for file in set(files) ^ set(self.base.files)}
        new = msgspec.structs.replace(
            self.base,
            info=info,
            files=tuple(files),
            sources=tuple(self.sources),
            notes=self.notes,
            parts=self._parts,
        )
        if not changed and encode(new) == encode(self.base):
            return None
        same_facts = (info, new.sources) == (self.base.info, self.base.sources)
        if changed - _DERIVED_TABLES or not same_facts or not new.revision:
            new = msgspec.structs.replace(new, revision=uuid.uuid4().hex)
        return new, staged

    def close(self) -> None:
        self._staging.close()

    def _final_info(self) -> JobInfo | None:
        return None

    def final_files(self) -> tuple[list[DataFile], dict[str, Path]]:
        """Every file after the change, and the local paths of the new ones by key."""
        twins = {(f.table, f.partition, f.digest): f for f in self._dropped}
        added, staged = [], dict(self._staged)
        new = [*self._adopted, *self._staging.finish()]
        described = run_parallel(
            lambda each: encoding.describe(each[2], declared(each[0], self._scope), each[1]), new
        )
        for (table, partition, path), file in zip(new, described, strict=True):
            if twin := twins.pop((table, partition, file.digest), None):
                self._dropped.remove(twin)
            else:
                added.append(file)
                staged[file.key] = path
        return [file for file in self._files if file not in self._dropped] + added, staged

    def _split(self, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        if self._scope != layout.CLUSTER:
            yield self._scope, rows
            return
        times = pl.Series(rows["time_ns"])
        if times.has_nulls():
            raise ValueError("every row of a cluster table needs a time_ns")
        days = times // layout.DAY_NS
        distinct = days.head(1) if days.min() == days.max() else days.unique().sort()
        for day in distinct:
            part = rows if len(distinct) == 1 else rows.filter((days == day).to_arrow())
            yield layout.day_partition(day), part
