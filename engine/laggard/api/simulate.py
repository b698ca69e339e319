"""The simulator's models. Each takes parameters and returns a `Result`."""

from laggard.simulate import asynchronous, barrier, hierarchical, ntp, pipeline

__all__ = ["asynchronous", "barrier", "hierarchical", "ntp", "pipeline"]
