"""The way of profiler traces into the lake."""

from laggard.ingestion.trace.files import ingest

__all__ = ["ingest"]
