"""The mapper of a local run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from laggard.kernels.threads import thread_count


def map_on_threads(function: Callable[[Any], Any], items: Iterable[Any], /) -> Iterator[Any]:
    """Results in order, with only a few computed ahead, so that memory stays flat."""
    threads = thread_count()
    pool = ThreadPoolExecutor(threads, thread_name_prefix="laggard")
    ahead: deque[Future[Any]] = deque()
    try:
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
