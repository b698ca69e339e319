"""Merges runs of small files into larger ones, keeping every row and the order of rows."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
import polars as pl
import pyarrow as pa

from laggard.lake import encoding, step_files
from laggard.lake.commit import transaction
from laggard.lake.file_errors import damaged
from laggard.lake.lake import Lake
from laggard.lake.manifest import DataFile
from laggard.lake.snapshot import Snapshot
from laggard.lake.staging import Staging
from laggard.lake.tables import TABLES
from laggard.lake.tables.job import OWN
from laggard.lake.verify import fault_of

_STEPS = ("steps", OWN + "steps")


def plan(snapshot: Snapshot, files: tuple[DataFile, ...]) -> list[list[DataFile]]:
    """Runs of neighbouring files, each of which will become one."""
    # Rewriting would lose the tables and columns of a later version of Laggard.
    known = {file.table for file in files} & TABLES.keys()
    known -= {
        f.table for f in files if f.table in known and f.columns > len(TABLES[f.table].columns)
    }
    partitions = defaultdict(list)
    for table in sorted(known):
        for file in snapshot.files(table):
            partitions[table, file.partition, file.part].append(file)
    return [run for files in partitions.values() for run in _runs(files) if len(run) > 1]


def compact(lake: Lake, scope: str) -> list[list[DataFile]]:
    """Carries out the plan for one scope. The rows are the same, so the revision is too."""
    with transaction(lake.store, scope) as change:
        snapshot = Snapshot(lake, scope, change.base)
        runs = plan(snapshot, change.base.files)
        successors: dict[DataFile, list[DataFile]] = {file: [] for run in runs for file in run}
        staged = {}
        change.folder.mkdir(parents=True, exist_ok=True)
        for run in runs:
            for path in _merge(snapshot, run, change.folder):
                merged = encoding.describe(path, TABLES[run[0].table], run[0].partition)
                merged = msgspec.structs.replace(merged, part=run[0].part)
                successors[run[0]].append(merged)
                staged[merged.key] = path
        files = [new for old in change.base.files for new in successors.get(old, [old])]
        if runs:
            change.commit(msgspec.structs.replace(change.base, files=tuple(files)), staged)
        return runs


def _runs(files: list[DataFile]) -> Iterator[list[DataFile]]:
    run: list[DataFile] = []
    size = rows = 0
    for file in files:
        too_long = file.table in _STEPS and rows + file.rows > step_files.FILE_ROWS
        # Half the size at which a file is cut, so a run stays one file however it compresses.
        if too_long or size + file.size > encoding.FILE_BYTES // 2:
            yield run
            run, size, rows = [], 0, 0
        run.append(file)
        size, rows = size + file.size, rows + file.rows
    yield run


def _merge(snapshot: Snapshot, run: list[DataFile], folder: Path) -> list[Path]:
    table = TABLES[run[0].table]
    if table.name in _STEPS:
        steps = pl.concat(map(pl.DataFrame, _row_groups(snapshot, run)), how="diagonal")
        return [step_files.encode_steps(steps.sort("step", "rank", maintain_order=True), folder)]
    staging = Staging(folder)
    try:
        for rows in _row_groups(snapshot, run):
            staging.add(table, run[0].partition, encoding.conform(table, rows))
        return [path for _, _, path in staging.finish()]
    finally:
        staging.close()


def _row_groups(snapshot: Snapshot, run: list[DataFile]) -> Iterator[pa.Table]:
    for file in run:
        # Damage that still decodes must not be sealed into a new file with a good digest.
        if fault := fault_of(snapshot.lake.store, file):
            raise damaged(snapshot.lake.store, file, fault)
        with snapshot.open(file) as parquet, snapshot.reading(file):
            for group in range(parquet.num_row_groups):
                yield parquet.read_row_group(group)
