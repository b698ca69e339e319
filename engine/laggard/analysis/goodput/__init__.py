"""Where a job's GPU-hours went."""

from laggard.analysis.goodput.accounts import Goodput, goodput

__all__ = ["Goodput", "goodput"]
