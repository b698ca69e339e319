"""Finds stragglers in distributed training."""

__version__ = "0.1.0"
