"""The way of telemetry into the lake, from files or from a live server."""

from laggard.ingestion.telemetry.files import ingest

__all__ = ["ingest"]
