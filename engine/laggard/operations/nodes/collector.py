"""Pauses Python's cycle collector while many long-lived objects are built.

It would walk all of them again and again, which doubles the time of a report on 20,000 hosts.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()
