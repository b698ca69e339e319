"""Readers of traces."""

from laggard.readers.base import Reader

READERS: tuple[Reader, ...] = ()
