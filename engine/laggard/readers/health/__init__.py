"""Results of node tests. `laggard qualify` reads them directly; they do not go to the lake."""

from laggard.readers.base import Reader

READERS: tuple[Reader, ...] = ()
