"""Where a job's GPU-hours went."""

from laggard.analysis import goodput as analysis
from laggard.analysis.goodput import Goodput
from laggard.api.diagnose import diagnose
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake


def goodput(
    target: Target, *, price: float | None = None, lake: Lake | Location | None = None
) -> Goodput:
    """Divides the allocated GPU-hours into productive work and each kind of loss.

    `price` is that of one GPU-hour, in any currency.
    """
    job = resolve(target, lake=lake)
    return analysis.goodput(job, diagnose(job), price)
