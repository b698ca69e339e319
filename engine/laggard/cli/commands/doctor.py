from typing import Annotated

import typer

from laggard.cli.messages import FAILED
from laggard.cli.options import Device, DeviceOption, FormatOption, OutOption
from laggard.cli.output import emit


def doctor(
    compile: Annotated[
        bool,
        typer.Option(
            "--compile",
            help="Compile every kernel first, so that later commands start faster. Useful "
            "when building a container image.",
        ),
    ] = False,
    device: DeviceOption = Device.AUTO,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Check the installation and the GPU.

    Runs each of Laggard's kernels on a small sample, and exits with status 1 if any answer is
    wrong. Having no GPU is an error only with --device cuda. A GPU is also timed, so that
    --device auto uses it only for work that it does faster than the CPU.

    Example:
      laggard doctor --format json
      laggard doctor --compile
    """
    from laggard.api.doctor import doctor
    from laggard.report.text.doctor import doctor_text

    installation = doctor(device=device.value, compile=compile)
    emit(installation, format, out, text=lambda result: doctor_text(result.to_dict()))
    if not installation.ok:
        raise typer.Exit(FAILED)
