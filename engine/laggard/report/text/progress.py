"""A progress bar on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# Work that ends sooner shows no bar, and does not pay for importing one.
_PATIENCE_S = 0.3


@contextmanager
def progress_bar(label: str = "Reading") -> Iterator[Callable[[int, int], None] | None]:
    """Gives a function of (bytes done, bytes in all); None unless standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    began, lock = time.monotonic(), threading.Lock()
    move: Callable[[int, int], None] | None = None

    def report(done: int, total: int) -> None:
        nonlocal move
        with lock:
            if move is None and (done >= total or time.monotonic() - began < _PATIENCE_S):
                return
            move = move or _start(label, shown)
            move(done, total)

    with ExitStack() as shown:
        yield report


def _start(label: str, shown: ExitStack) -> Callable[[int, int], None]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = shown.enter_context(bar).add_task(label)
    return lambda done, total: bar.update(task, completed=done, total=total)
