"""`laggard run`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.messages import tell

# What a shell exits with.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The training command, unchanged.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="DIR",
            help="A folder for this job alone. Every node must be able to write to it.",
        ),
    ],
    drill: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC",
            help="Slow one rank on purpose, to test your alerts, as in "
            "rank=2,delay=50ms,from=100,steps=50.",
        ),
    ] = None,
    hang_after: Annotated[
        str | None,
        typer.Option(
            metavar="SECONDS",
            help="Write each rank's Python stacks after this long without a step. "
            "Default: learnt from the job's steps.",
        ),
    ] = None,
) -> None:
    """Run a PyTorch training command unchanged, and record every rank.

    It exits with the command's status. The training environment does not need Laggard installed.

    Example:
      laggard run --out /shared/runs/run-17 -- torchrun --nproc-per-node 8 train.py
      laggard run --out drill-1 --drill rank=2,delay=50ms,from=100,steps=50 -- srun train.sh
    """
    from laggard.api.run import become, job_environment
    from laggard.readers.durations import parse_duration

    # A bare number is seconds.
    unit = "s" if hang_after and hang_after[-1].isdigit() else ""
    hang_after_s = parse_duration(hang_after + unit) / 1e9 if hang_after else None
    environment = job_environment(out, drill=drill, hang_after_s=hang_after_s)
    try:
        become(command, environment)
    except OSError as error:
        tell(f"error: {command[0]}: {error.strerror}")
        missing = isinstance(error, FileNotFoundError)
        raise typer.Exit(_NOT_FOUND if missing else _NOT_EXECUTABLE) from None
