"""`laggard bundle`."""

from pathlib import Path
from typing import Annotated

import typer


def bundle(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The zip file to write.")],
) -> None:
    """Write the recorder as one file, to carry into a container or pod.

    A job records itself if the file is first on its PYTHONPATH and LAGGARD_OUT names a folder.

    Example:
      laggard bundle recorder.zip
    """
    from laggard.api.run import bundle

    bundle(file)
