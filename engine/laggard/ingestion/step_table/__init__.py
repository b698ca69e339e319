"""The way of step tables and training logs into the lake."""

from laggard.ingestion.step_table.steps import ingest

__all__ = ["ingest"]
