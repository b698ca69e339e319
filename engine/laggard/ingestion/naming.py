"""Names the job of raw input for which the user gave no id."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from laggard.ingestion import remote
from laggard.ingestion.request import Input
from laggard.lake import Lake
from laggard.readers.base import ReadOptions

_LONGEST = 60


def job_name(
    lake: Lake, locations: Sequence[str], inputs: list[Input], options: ReadOptions
) -> str:
    """The name of the folder or file, unless a job of other input has taken it.

    The same input gets the same name again. A folder that has gained files keeps its job.
    """
    digests = {item.source.digest for item in inputs}
    name = _plain_name(locations)
    # Other options read the same bytes as another job.
    if options != ReadOptions():
        name += f"-{_short_digest([repr(options)])}"
    if lake.has_job(name) and not {source.digest for source in lake.job(name).sources} <= digests:
        return f"{name}-{_short_digest(sorted(digests))}"
    return name


def _plain_name(locations: Sequence[str]) -> str:
    first = locations[0]
    path = Path(first) if remote.is_remote(first) else Path(first).resolve()
    if len(locations) > 1 and not path.is_dir():
        path = path.parent
    name = path.name if path.is_dir() else re.sub(r"(\.[A-Za-z]+)+$", "", path.name)
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip(".-")[:_LONGEST] or "job"


def _short_digest(parts: list[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:8]
