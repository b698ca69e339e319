"""Keeps each generated job's truth and lake, so that only the diagnosis has to be run again."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from benchmarks.accuracy.draws import Case
from laggard.api.ingest import ingest
from laggard.api.synth import Truth, synth
from laggard.lake import Lake, StoredJob


@contextmanager
def prepared(
    case: Case, cache: Path, *, rebuild: bool = False, keep_files: bool = False
) -> Iterator[tuple[Truth, StoredJob]]:
    """Generates and ingests the job unless `cache` has it. Other processes wait for their turn.

    A changed case gets a new folder. A changed generator or reader needs `rebuild`.
    """
    folder = cache / f"{case.name}-{hashlib.sha256(repr(case).encode()).hexdigest()[:8]}"
    files, finished = folder / "files", folder / "truth.json"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{folder.name}.lock"):
        if rebuild or not finished.exists() or (keep_files and not files.exists()):
            finished.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            synth(files, recording=case.recording, **vars(case.sized()))
            ingest(files, job=case.name, lake=folder / "lake")
            if not keep_files:
                shutil.rmtree(files)
            (folder / "files.truth.json").rename(finished)
        truth = msgspec.json.decode(finished.read_bytes(), type=Truth)
        yield truth, Lake(folder / "lake").job(case.name)
