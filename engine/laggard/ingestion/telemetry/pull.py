"""Pulls telemetry from a live Prometheus server.

It asks for range vectors, which hold each sample once, at the time it was scraped. A range query
would put samples on a grid and repeat stale ones.
"""

import time
from collections.abc import Iterator, Sequence

import polars as pl

from laggard.errors import InputError, UsageError
from laggard.ingestion.telemetry.files import ClusterStore
from laggard.ingestion.telemetry.server import Server, TooMuchError
from laggard.lake import Writer
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.durations import is_duration, parse_duration
from laggard.readers.telemetry.batch import Batch
from laggard.readers.telemetry.moments import parse_moment
from laggard.readers.telemetry.prometheus_api import Reply, series_batches
from laggard.readers.telemetry.vocabulary import METRICS
from laggard.readers.text.problems import Problems

_FIRST_WINDOW_MS = 10 * 60_000
_LONGEST_WINDOW_MS = 24 * 3_600_000
_SHORTEST_WINDOW_MS = 1000
_SMALL_REPLY_BYTES = 16 * 2**20
# Pulled only to name the hosts that are scraped by address.
_HOST_NAMES = "node_uname_info"


def pull_prometheus(
    url: str,
    since: str,
    until: str | None,
    writer: Writer,
    *,
    options: ReadOptions | None = None,
    match: Sequence[str] = (),
    first_retry_s: float = 1.0,
) -> list[str]:
    """Stores every metric of the vocabulary, and of the selectors in `match`. Returns warnings.

    `since` and `until` are each a time, or a duration before now.
    """
    context = ReadContext(options or ReadOptions())
    first_ms, last_ms = _period(since, until, context)
    server = Server(url, first_retry_s)
    store, names, samples = ClusterStore(writer), dict[str, str](), 0
    with Problems(server.file, context, "result") as problems:
        for selector in (*_selectors(), *match):
            for reply in _replies(server, selector, first_ms, last_ms):
                for remark in reply.remarks:
                    problems.note(server.scrubbed(remark))
                for batch in series_batches(reply.series, problems, names):
                    if batch.table == "telemetry":
                        batch = Batch(
                            batch.table, batch.rows.filter(pl.col("metric") != _HOST_NAMES)
                        )
                        samples += batch.rows.height
                    store.add(batch)
        if not samples:
            problems.note("has no DCGM, node_exporter or NCCL Inspector samples in that period")
    return context.warnings + store.finish()


def _period(since: str, until: str | None, context: ReadContext) -> tuple[int, int]:
    now = time.time_ns()

    def moment(text: str, flag: str) -> int:
        if is_duration(text):
            return max(now - parse_duration(text), 0)
        time_ns, notes = parse_moment(text, flag, context.options)
        context.warnings += notes
        return time_ns

    if since.strip().isdigit() and int(since) < 10**8:
        raise UsageError(f"--since: {since!r} has no unit; write it like 2h or 7d")
    first, last = moment(since, "--since"), min(moment(until, "--until"), now) if until else now
    if first >= last:
        raise UsageError("--since must be earlier than --until, and in the past")
    return first // 10**6, last // 10**6


def _selectors() -> list[str]:
    spellings = [name for metric in METRICS.values() for name in metric.spellings]
    node = [name for name in spellings if name.startswith("node_") and ":" not in name]
    modes = [name.partition(":")[2] for name in spellings if ":" in name]
    return [
        f'{{__name__=~"{"|".join([_HOST_NAMES, *node])}"}}',
        f'node_cpu_seconds_total{{mode=~"{"|".join(modes)}"}}',
        '{__name__=~"DCGM_FI_.+|nccl_.+"}',
    ]


def _replies(server: Server, selector: str, first_ms: int, last_ms: int) -> Iterator[Reply]:
    """Windows grow while replies are small, and shrink when the server cannot manage one."""
    # Prometheus 3 leaves out the start of a window.
    start, window, longest = first_ms - 1, _FIRST_WINDOW_MS, _LONGEST_WINDOW_MS
    while start < last_ms:
        window = min(window, last_ms - start)
        try:
            reply, size = server.query(f"{selector}[{window}ms]", start + window)
        except TooMuchError as error:
            if window <= _SHORTEST_WINDOW_MS:
                raise InputError(error.source, f"{error.cause}, even for one second") from None
            window = longest = window // 2
            continue
        yield reply
        start += window
        if size < _SMALL_REPLY_BYTES:
            window = min(2 * window, longest)
