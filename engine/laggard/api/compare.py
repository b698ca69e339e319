"""Did the change help, beyond noise?"""

from laggard.analysis import compare as analysis
from laggard.analysis.compare import Comparison
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake


def compare(before: Target, after: Target, *, lake: Lake | Location | None = None) -> Comparison:
    """Compare the mean step of two jobs, with a 95% interval, and show where the time moved."""
    return analysis.compare(resolve(before, lake=lake), resolve(after, lake=lake))
