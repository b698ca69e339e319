"""`laggard bundle`."""

from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.messages import tell_written


def bundle(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The zip file to write.")],
) -> None:
    """Pack the recorder into one zip file, to copy into a container or pod.

    To record a job, put the file first on its PYTHONPATH and set LAGGARD_OUT to an output folder.

    Example:
      laggard bundle recorder.zip
    """
    from laggard.api.run import bundle

    bundle(file)
    tell_written(file)
