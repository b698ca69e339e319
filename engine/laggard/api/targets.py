"""Turns what a user points at into a stored job."""

from collections.abc import Sequence
from os import PathLike

Location = str | PathLike[str]
# A job id, or files and folders of raw input.
Target = Location | Sequence[Location]
