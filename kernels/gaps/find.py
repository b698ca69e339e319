"""Bubbles: the gaps in a union of intervals."""

from laggard.kernels.devices import run_on
from laggard.kernels.gaps.cpu import find_gaps
from laggard.kernels.gaps.intervals import Bubbles, as_intervals
from laggard.kernels.primitives.arguments import Array, on_its_device

__all__ = ["Bubbles", "bubbles"]


@on_its_device
def bubbles(
    start: Array,
    end: Array,
    groups: Array | None = None,
    *,
    bounds: tuple[Array, Array] | None = None,
    device: str = "auto",
) -> Bubbles:
    """The stretches that no interval [start, end) covers. Intervals may overlap, in any order.

    `groups` gives each interval an integer, and each group has gaps of its own. `bounds` is
    (first, last), two numbers or two arrays indexed by group: gaps are cut to them, and idle time
    at either edge counts, as does all of a group with no intervals. Without bounds, gaps lie
    between a group's first and last interval. Empty intervals and those with a NaN are skipped;
    one that ends before it starts is an error. With more than one dimension, each row is a group.
    """
    intervals = as_intervals(start, end, groups, bounds)

    def cuda() -> Bubbles:
        from laggard.kernels.cuda import launch

        return launch.find_gaps(intervals)

    # One CPU pass over ordered intervals is quicker than the copy, so `auto` leaves them there.
    gaps = run_on(device, "bubbles", intervals.start, cpu=lambda: find_gaps(intervals), cuda=cuda)
    if intervals.labels is None:
        return gaps
    return gaps._replace(group=intervals.labels[gaps.group])
