"""Readers of telemetry."""

from laggard.readers.base import Reader

READERS: tuple[Reader, ...] = ()
