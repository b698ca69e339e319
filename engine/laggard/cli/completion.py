"""Names that the shell can offer. A lake that cannot be read offers nothing."""

from importlib import resources

import typer

from laggard.errors import LaggardError


def job_names(ctx: typer.Context, incomplete: str) -> list[str]:
    """Jobs in the lake. Where none fits, the shell falls back on file names."""
    if "/" in incomplete or incomplete.startswith((".", "~")):
        return []
    from laggard.lake import Lake

    try:
        names = Lake(ctx.params.get("lake")).job_ids()
    except (LaggardError, OSError):
        return []
    return [name for name in names if name.startswith(incomplete)]


def query_names(incomplete: str) -> list[str]:
    files = (file.name for file in (resources.files("laggard") / "queries").iterdir())
    names = (name.removesuffix(".sql") for name in files if name.endswith(".sql"))
    return sorted(name for name in names if name.startswith(incomplete))
