"""Spreads a map over processes, for work that is mostly Python and so gains nothing from threads.

`multiprocessing` will not do: forking is unsafe beside Polars' threads, and its other ways of
starting a process run the caller's script again.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from laggard.errors import LaggardError
from laggard.kernels.threads import map_on_threads

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ONE_THREAD = dict.fromkeys(("LAGGARD_THREADS", "POLARS_MAX_THREADS", "OMP_NUM_THREADS"), "1")


def map_on_processes(
    function: Callable[[Any], Any], items: Iterable[Any], /, processes: int
) -> Iterator[Any]:
    """As `map`. The function, the items and the results must be picklable."""
    idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()

    def call(item: Any) -> Any:
        worker = idle.get()
        try:
            return _ask(worker, function, item)
        finally:
            idle.put(worker)

    results = map_on_threads(call, items, processes)
    # The workers end first, which frees any thread that waits for one.
    with closing(results), ExitStack() as workers:
        for _ in range(processes):
            idle.put(workers.enter_context(_worker()))
        for result in results:  # noqa: UP028 - `yield from` would close the results first
            yield result


@contextmanager
def _worker() -> Iterator[subprocess.Popen[bytes]]:
    command, pipe = [sys.executable, "-c", _START, *sys.path], subprocess.PIPE
    # In a group of its own, it is spared the Ctrl-C that this process handles.
    worker = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=os.environ | _ONE_THREAD, process_group=0
    )
    try:
        yield worker
    finally:
        worker.kill()
        # Leaving this block closes the pipes and waits for the end.
        with suppress(BrokenPipeError), worker:
            pass


def _ask(worker: subprocess.Popen[bytes], function: Callable[[Any], Any], item: Any) -> Any:
    assert worker.stdin and worker.stdout
    try:
        pickle.dump((function, item), worker.stdin, pickle.HIGHEST_PROTOCOL)
        worker.stdin.flush()
        result, error = pickle.load(worker.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        raise LaggardError(
            "a process that was reading files ended early, perhaps for lack of memory; "
            "LAGGARD_THREADS=1 reads them without such processes"
        ) from None
    if error is not None:
        raise error
    return result


def serve() -> None:
    """A worker's life. It ends when the process that started it does."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, item = pickle.load(sys.stdin.buffer)
        answer: tuple[Any, Exception | None]
        try:
            answer = function(item), None
        except Exception as error:
            answer = None, error
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
