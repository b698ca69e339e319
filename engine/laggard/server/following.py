"""What the work on every job folder has in common."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from polars.exceptions import PanicException

from laggard.errors import LaggardError
from laggard.operations.watch.alerts import DEFAULT_SLOWDOWN, Alert
from laggard.operations.watch.captures import CaptureBudget
from laggard.operations.watch.webhook import Webhook
from laggard.readers.base import ReadOptions
from laggard.report.pages.links import SiteLinks
from laggard.server.catalog import Catalog

# Even a bug that one job's files set off must not stop the work on the others.
FAILURES = (Exception, PanicException)


class StoppingError(Exception):
    """Ends an ingest early, which leaves the lake as it was."""


@dataclass(frozen=True, kw_only=True)
class Following:
    catalog: Catalog
    options: ReadOptions = field(default_factory=ReadOptions)
    scheduler: str | None = None
    # Where watchers keep their places; None to watch nothing.
    state: Path | None = None
    slowdown: float = DEFAULT_SLOWDOWN
    hang_after_s: float | None = None
    webhook: Webhook | None = None
    # For each job; None to take no profiles.
    capture: CaptureBudget | None = None
    # With the server's whole address, for the links of alerts.
    links: SiteLinks | None = None
    on_alert: Callable[[Alert], None] = lambda alert: None
    stopping: threading.Event = field(default_factory=threading.Event)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        name = error.filename and os.fsdecode(error.filename)
        text = f"{name}: {error.strerror}" if name else error.strerror
    else:
        text = str(error) if isinstance(error, LaggardError) else f"{type(error).__name__}: {error}"
    return text.encode(errors="backslashreplace").decode()
