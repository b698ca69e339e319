"""Readers of tables."""

from laggard.readers.base import Reader

READERS: tuple[Reader, ...] = ()
