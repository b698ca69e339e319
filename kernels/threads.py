"""Threads over kernels that release the GIL."""

import contextlib
import contextvars
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_local = threading.local()


def thread_count() -> int:
    """$LAGGARD_THREADS if it is a positive number, else the CPUs this process may use."""
    setting = os.environ.get("LAGGARD_THREADS", "").strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, _container_cpus(_CPU_QUOTA) or cpus)


@functools.cache
def _container_cpus(quota_file: Path) -> int | None:
    """A container may see every CPU of its host, yet be throttled beyond a few."""
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):
        return None
    return math.ceil(quota / period)


def run_parallel(function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """`[function(item) for item in items]` on several threads, the caller's among them.

    A call made from inside `function` stays on its thread, so nesting never multiplies threads.
    After a failure no further item starts, and the error of the earliest item is raised. No thread
    outlives the call, which makes it safe to fork afterwards.
    """
    work = list(items)
    threads = min(thread_count(), len(work))
    if threads <= 1 or getattr(_local, "busy", False):
        return [function(item) for item in work]

    results: dict[int, Value] = {}
    failures: dict[int, BaseException] = {}
    waiting = iter(range(len(work)))

    def drain() -> None:
        _local.busy = True
        try:
            while not failures and (index := next(waiting, None)) is not None:
                try:
                    results[index] = function(work[index])
                except BaseException as error:
                    failures[index] = error
        finally:
            _local.busy = False

    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=[drain], name="laggard")
        for _ in range(threads - 1)
    ]
    with contextlib.suppress(RuntimeError):  # At the system's limit, fewer threads do the work.
        for helper in helpers:
            helper.start()
    drain()
    for helper in filter(threading.Thread.is_alive, helpers):
        helper.join()
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(work))]


def map_on_threads(
    function: Callable[[Item], Value], items: Iterable[Item], /, most_threads: int | None = None
) -> Generator[Value, None, None]:
    """As `map`, errors included, with only a few results computed ahead so that memory stays flat.

    `items` is advanced on the caller's thread.
    """
    threads = min(thread_count(), most_threads or thread_count())
    if threads == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="laggard")
    ahead: deque[Future[Value]] = deque()

    def submitted() -> Iterator[Future[Value]]:
        try:
            for item in items:
                yield pool.submit(function, item)
        except Exception as error:
            # It is raised in its turn, after the results of the items before it.
            failed: Future[Value] = Future()
            failed.set_exception(error)
            yield failed

    try:
        for future in submitted():
            ahead.append(future)
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def split_evenly(count: int, smallest: int = 1) -> list[slice]:
    """Cut `range(count)` into a few slices per thread, none shorter than `smallest`."""
    threads = thread_count()
    parts = max(1, min(4 * threads if threads > 1 else 1, count // max(1, smallest)))
    return [slice(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]
