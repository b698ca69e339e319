"""The outcome of an ingest."""

from dataclasses import dataclass

from laggard.result import Result


@dataclass(frozen=True, kw_only=True)
class Ingested(Result):
    """What an ingest did. Files that the lake already held are not new."""

    job: str | None
    files: int
    new_files: int
    ranks_seen: int | None = None
    steps: int | None = None
    warnings: list[str]
