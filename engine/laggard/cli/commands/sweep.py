"""`laggard sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.commands.qualify import FailOn, Tolerance, show
from laggard.cli.options import Device, FormatOption
from laggard.operations.qualify.results import DEFAULT_TOLERANCE


def sweep(
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="Where rank 0 writes the measurements.")
    ] = Path("sweep.json"),
    compute: Annotated[
        str, typer.Option(metavar="DURATION", help="How long each GPU multiplies matrices.")
    ] = "10m",
    collective: Annotated[
        str, typer.Option(metavar="DURATION", help="How long each all-reduce test lasts.")
    ] = "2m",
    device: Annotated[
        Device, typer.Option(help="What to test: cuda (over NCCL) or cpu (over gloo).")
    ] = Device.AUTO,
    matrix_size: Annotated[
        int | None,
        typer.Option(
            min=16,
            max=2**16,
            metavar="N",
            help="Multiply N x N matrices. Default: 8192, or 512 on a CPU.",
        ),
    ] = None,
    message_mib: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=2**16,
            metavar="N",
            help="The size of each all-reduce in MiB. Default: 1024, or 4 on a CPU.",
        ),
    ] = None,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    host: Annotated[
        str | None, typer.Option(metavar="NAME", help="This node's name. Default: its host name.")
    ] = None,
    rendezvous: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Where the processes meet: tcp://HOST:PORT or file://PATH. Default: what "
            "the launcher set.",
        ),
    ] = None,
    fail_on: FailOn = None,
    format: FormatOption = None,
) -> None:
    """Test nodes with sustained compute and all-reduces, inside each node and in pairs.

    Start one process for each GPU. Rank 0 writes the measurements and prints the verdict that
    laggard qualify gives them. Needs PyTorch.

    Example:
      srun --nodes 16 --ntasks-per-node 8 --gpus-per-node 8 laggard sweep --out sweep.json
      torchrun --standalone --nproc-per-node 8 -m laggard sweep --compute 5m
    """
    from laggard.api.sweep import sweep
    from laggard.readers.durations import parse_duration

    result = sweep(
        out,
        compute_s=parse_duration(compute) / 1e9,
        collective_s=parse_duration(collective) / 1e9,
        device=device,
        matrix_size=matrix_size,
        message_bytes=message_mib and message_mib * 2**20,
        tolerance=tolerance,
        host=host,
        rendezvous=rendezvous,
    )
    if result:
        show(result, fail_on, format, None)
