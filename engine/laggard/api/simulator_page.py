"""The barrier model as a page with sliders."""

import inspect
import os
from pathlib import Path
from typing import Any

from laggard.report.exports.files import write_whole
from laggard.report.pages.simulator_page import simulator_page
from laggard.simulate.models.barrier import barrier


def write_simulator_page(out: str | os.PathLike[str], **settings: Any) -> Path:
    """The sliders start at `settings`, which are arguments of `laggard.simulate.barrier`."""
    arguments = inspect.signature(barrier).bind(**settings)
    arguments.apply_defaults()
    # The model itself says whether the settings make sense.
    barrier(**arguments.arguments | {"steps": 2})
    return write_whole(out, simulator_page(arguments.arguments))
