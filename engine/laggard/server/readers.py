"""Lets background work pause for requests, since Python runs one thread at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Readers:
    def __init__(self) -> None:
        self._waiting, self._changed = 0, threading.Condition()

    @contextmanager
    def being_served(self) -> Iterator[None]:
        with self._changed:
            self._waiting += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiting -= 1
                self._changed.notify_all()

    def let_go_first(self, at_most_s: float) -> None:
        """The limit keeps a stream of requests from stopping the work."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, at_most_s)
