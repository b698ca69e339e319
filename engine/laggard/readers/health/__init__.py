"""Readers of health."""

from laggard.readers.base import Reader

READERS: tuple[Reader, ...] = ()
