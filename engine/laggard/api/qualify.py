"""Passes or fails nodes on the results of their tests."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from laggard.errors import UsageError
from laggard.operations.qualify.results import DEFAULT_TOLERANCE, Qualification
from laggard.operations.qualify.verdicts import qualify_nodes

Paths = str | PathLike[str] | Sequence[str | PathLike[str]]


def qualify(
    paths: Paths,
    *,
    baseline: Paths = (),
    tolerance: float = DEFAULT_TOLERANCE,
    host: str | None = None,
) -> Qualification:
    """Judges files and folders of `laggard sweep`, nccl-tests and `dcgmi diag -j` results.

    A node fails if a result is wrong, or slower by more than `tolerance` than like runs of its
    peers, or of `baseline` where that has one. `host` names the node of files that do not.
    """
    check_tolerance(tolerance)
    if not (files := _as_paths(paths)):
        raise UsageError("give at least one file or folder of results")
    return qualify_nodes(files, _as_paths(baseline), tolerance, host)


def check_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < 1:
        raise UsageError("the tolerance is a fraction between 0 and 1, such as 0.1")


def _as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
