"""Names the operators and the Python functions that hold a rank's extra time."""

from laggard.analysis.operators.extra import extra_frames, extra_host_operators

__all__ = ["extra_frames", "extra_host_operators"]
