"""What must hold after an interruption. All but `fingerprint` run in a fork."""

import hashlib
import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from benchmarks.soaking.inputs import PIECE_STEPS, RANKS
from laggard import cli
from laggard.api.lake import verify_lake
from laggard.errors import LakeError
from laggard.lake import Lake, Snapshot, layout
from laggard.lake.manifest import DamagedError
from laggard.lake.tables import TABLES

# For each job, and for the cluster: each table's number of files and the digest of its rows.
State = dict[str, dict[str, tuple[int, str]]]
# These tell when a command ran, so they differ between two runs of it.
_CLOCK_COLUMNS = ("ingested_ns",)
_DAMAGED = (0, "damaged")


def run(command: list[str]) -> tuple[int, str]:
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())), redirect_stderr(io.StringIO()) as said:
        return cli.main(command), said.getvalue()


def run_all(commands: list[list[str]]) -> None:
    for command in commands:
        status, said = run(command)
        assert status == 0, said


def state(folder: Path) -> State:
    lake = Lake(folder)
    found = {job.id: _tables(job, "job") for job in lake.stored_jobs()}
    return found | {"": _tables(lake.cluster(), "day")}


def recovery(folder: Path, command: list[str], old: State, new: State) -> str:
    found = state(folder)
    _assert_whole(found, old, new)
    if not any(_DAMAGED in tables.values() for tables in found.values()):
        assert_tidy(folder)
    run_all([command])
    assert state(folder) == new, "the next run did not finish the work"
    assert_tidy(folder)
    return "new" if found == new else "old" if found == old else "some jobs new"


def restoration(folder: Path, ingests: list[list[str]], sound: State) -> None:
    run_all(ingests)
    assert state(folder) == sound, "ingesting again did not restore the rows"
    assert_tidy(folder)


def old_or_new(folder: Path, old: State, new: State, *, deletes: bool) -> None:
    """A reader whose files are deleted is told to start again."""
    try:
        _assert_whole(state(folder), old, new)
    except LakeError as error:
        if not (deletes and "run the command again" in str(error)):
            raise
        old_or_new(folder, old, new, deletes=deletes)


def whole_pieces(folder: Path) -> int:
    """How many pieces of a step table the lake holds, as SQL sees it."""
    query = f"SELECT count(*) AS rows FROM steps GROUP BY step // {PIECE_STEPS}"
    rows = Lake(folder).sql(query)["rows"]
    assert (rows == PIECE_STEPS * RANKS).all(), "a piece is torn or doubled"
    return len(rows)


def read_until(done: Path, read: Callable[[], object]) -> int:
    reads = 0
    while not (reads and done.exists()):
        read()
        reads += 1
        time.sleep(0.01)
    return reads


def fingerprint(folder: Path) -> dict[Path, tuple[int, bytes]]:
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest())
        for path in folder.rglob("*")
        if path.is_file()
    }


def _tables(snapshot: Snapshot, partition: str) -> dict[str, tuple[int, str]]:
    digests = {}
    for name, table in TABLES.items():
        if table.partition == partition and (files := snapshot.files(name)):
            try:
                rows = snapshot.read(name).drop(_CLOCK_COLUMNS, strict=False)
            except DamagedError:
                digests[name] = _DAMAGED
                continue
            digests[name] = (len(files), hashlib.sha256(rows.write_ndjson().encode()).hexdigest())
    return digests


def _assert_whole(found: State, old: State, new: State) -> None:
    for job in found.keys() | old.keys():
        # A repair moves a damaged job's files before it commits, and the next one finishes that.
        if all(_DAMAGED in each.get(job, {}).values() for each in (found, old)):
            continue
        assert found.get(job) in (old.get(job), new.get(job)), f"job {job!r} is torn"


def assert_tidy(folder: Path) -> None:
    lake = Lake(folder)
    listed = {folder / file.key for each in lake.manifests().values() for file in each.files}
    assert set(folder.rglob("*.parquet")) == listed, "stock readers would see other files"
    if lake.exists():
        assert verify_lake(lake=lake).problems.is_empty(), "the lake does not verify"
        litter = [*(folder / layout.STAGING).glob("*/*"), *(folder / layout.PENDING).glob("*/*")]
        assert not litter, f"left behind: {litter}"
