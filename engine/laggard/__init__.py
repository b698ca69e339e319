"""Finds stragglers in distributed training."""
