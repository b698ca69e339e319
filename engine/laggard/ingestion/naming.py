"""Names the job of raw input for which the user gave no id."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from laggard.ingestion import remote
from laggard.ingestion.discovery import Discovery, Found
from laggard.lake import Lake, layout, manifest
from laggard.lake.commit import as_lake_error
from laggard.lake.info import Source
from laggard.lake.manifest import DamagedError
from laggard.readers.base import Family, ReadOptions
from laggard.readers.registry import READERS

_LONGEST = 60
# A running job adds to these. It may write its other files anew, as it does with dumps.
_NEVER_REPLACED = (Family.TRACE, Family.OP_LOG, Family.STEP_TABLE, Family.INSPECTOR)


def named_job(
    lake: Lake, locations: Sequence[str], discovery: Discovery, options: ReadOptions
) -> tuple[str, Found]:
    """The name of the folder or file, unless a job of other input has taken it.

    The same input gets the same name again, and so does a folder whose files have grown.
    """
    name = _plain_name(locations)
    # Other options read the same bytes as another job.
    if options != ReadOptions():
        name += f"-{_short_digest([repr(options)])}"
    if found := _continued(discovery, sources_of(lake, name), locations):
        return name, found
    namesakes = [name]
    for other in _with_a_suffix(lake, name):
        if discovery.has_a_path_of(held := sources_of(lake, other)):
            namesakes.append(other)
            if found := _continued(discovery, held, locations):
                return other, found
    for other in namesakes:
        if found := _rewritten(discovery, lake, other, options):
            return other, found
    found = discovery.beside(())
    return f"{name}-{_short_digest(sorted({item.source.digest for item in found.job}))}", found


def sources_of(lake: Lake, job: str) -> tuple[Source, ...]:
    try:
        return lake.job(job).sources if lake.has_job(job) else ()
    except DamagedError:
        return ()


def _continued(
    discovery: Discovery, held: Sequence[Source], locations: Sequence[str]
) -> Found | None:
    """The input, if it is a later state of the files that a job was made from."""
    found = discovery.beside(held)
    accounted = {source.digest for item in found.job for source in (item.source, *item.extends)}
    others = [source for source in held if source.digest not in accounted]
    if held and len(others) == len(held):
        return None
    kept_for_good = {reader.name for reader in READERS if reader.family in _NEVER_REPLACED}
    lacking = [source for source in others if source.format in kept_for_good and not source.gone]
    if not lacking:
        return found
    # Old files are cleared away while a job runs on. Leaving files out, alone, asks about the rest.
    known = {source.digest for source in held}
    new = (item for item in found.job if not item.extends and item.source.digest not in known)
    new_names = {Path(item.file.name).name for item in new}
    replaced = any(Path(source.name).name in new_names for source in lacking)
    in_folders = all(remote.is_remote(each) or Path(each).is_dir() for each in locations)
    runs_on = not accounted <= known
    return replace(found, gone=lacking) if runs_on and in_folders and not replaced else None


def _rewritten(discovery: Discovery, lake: Lake, job: str, options: ReadOptions) -> Found | None:
    """The input, if its tables carry the job on though they were sorted, cut back or compressed."""
    from laggard.ingestion.step_table.same_run import carries_on

    held = sources_of(lake, job)
    found, known = discovery.beside(held), {source.digest for source in held}
    accounted = {source.digest for item in found.job for source in (item.source, *item.extends)}
    gone = [source for source in held if source.digest not in accounted]
    new = [item for item in found.job if not item.extends and item.source.digest not in known]
    # Other kinds of file cannot be compared by their rows, so they must not have been replaced.
    others = {Path(item.file.name).name for item in new if item.kind != "step_table"}
    if not held or any(Path(source.name).name in others for source in gone):
        return None
    tables = [item for item in new if item.kind == "step_table"]
    with suppress(DamagedError):
        if tables and carries_on(lake.job(job), tables, options):
            return replace(found, gone=gone)
    return None


def _with_a_suffix(lake: Lake, name: str) -> list[str]:
    with as_lake_error(lake.store):
        jobs = filter(None, map(layout.job_of, manifest.scopes(lake.store)))
    return [job for job in jobs if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{8}}", job)]


def _plain_name(locations: Sequence[str]) -> str:
    first = locations[0]
    path = Path(first) if remote.is_remote(first) else Path(first).resolve()
    if len(locations) > 1 and not path.is_dir():
        path = path.parent
    name = path.name if path.is_dir() else re.sub(r"(\.[A-Za-z]+)+$", "", path.name)
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")[:_LONGEST] or "job"


def _short_digest(parts: list[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:8]
