"""The recorder that a training loop calls."""

import atexit
import itertools
import logging
import operator
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

from . import hooks, identity, settings
from .clocks import Label
from .session import BLOCKED, FETCHING, PAUSING, ROTATE_BYTES, SAVING, Session

T = TypeVar("T")

_DEVICE_DRAIN_S = 2.0
_log = logging.getLogger("laggard")


class Recorder:
    """Writes this rank's step table to `folder`. Create it after wrapping the model.

        with Recorder("steps/run-17", model) as recorder:
            for step, batch in enumerate(recorder.loader(loader)):
                train(batch)
                recorder.step(step)

    A step runs from one call of `step` to the next. Waits in `torch.distributed` are measured by
    themselves; wrap other communication in `waiting()`. The rank, world size, host, GPU and stage
    are found unless given. Nothing here raises into training or waits for the device: trouble is
    logged, and at worst recording stops.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Any = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        host: str | None = None,
        gpu: int | None = None,
        stage: int | None = None,
        flush_s: float = 2.0,
        rotate_bytes: int = ROTATE_BYTES,
    ) -> None:
        self._session: Session | None = None
        if settings.is_set(settings.DISABLE):
            return
        try:
            found_rank, found_size = identity.rank_and_world_size()
            who = identity.Identity(
                operator.index(found_rank if rank is None else rank),
                world_size or found_size,
                host or identity.host_name(),
                gpu,
                stage,
            )
            session = Session(_folders(Path(folder)), who, max(0.01, flush_s), rotate_bytes)
            hooks.report_to(session, identity.cuda_device(model))
            self._session = session
            atexit.register(self._close_at_exit)
        except Exception as error:
            _log.warning("the step recorder has stopped: %r", error)

    def step(self, number: int, *, tokens: Any = None) -> None:
        """Ends step `number`: the job's global count, which resumes with a checkpoint.

        `tokens` may be a number or a tensor, also one on the GPU.
        """
        if (session := self._session) is None:
            return
        try:
            session.end_step(operator.index(number), tokens)
        except Exception as error:
            session.give_up(error)

    @overload
    def loader(self, batches: Iterator[T]) -> Iterator[T]: ...

    @overload
    def loader(self, batches: Iterable[T]) -> Iterable[T]: ...

    def loader(self, batches: Iterable[T]) -> Iterable[T]:
        """`batches`, with the time to fetch each one counted as loading."""
        return (_TimedIterator if hasattr(batches, "__next__") else _TimedLoader)(batches, self)

    def loading(self) -> AbstractContextManager[None]:
        """Counts a block as loading data."""
        return _Block(self._session, FETCHING)

    def waiting(self) -> AbstractContextManager[None]:
        """Counts a block as blocked on communication."""
        if self._session:
            self._session.waits_seen = True
        return _Block(self._session, BLOCKED)

    def checkpoint(self) -> AbstractContextManager[None]:
        """Counts a block as saving a checkpoint."""
        return _Block(self._session, SAVING)

    def paused(self) -> AbstractContextManager[None]:
        """Leaves a block, such as an evaluation, out of the step."""
        return _Block(self._session, PAUSING)

    def close(self) -> None:
        """Writes what is left and marks the rank as ended. Also runs when Python exits."""
        self._close(sys.exc_info()[1])

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_at_exit(self) -> None:
        # Python keeps an uncaught exception here.
        self._close(getattr(sys, "last_value", None))

    def _close(self, error: BaseException | None) -> None:
        session, self._session = self._session, None
        if session is not None:
            atexit.unregister(self._close_at_exit)
            if error is not None and not (isinstance(error, SystemExit) and not error.code):
                session.note_error(error)
            session.close(_DEVICE_DRAIN_S)


def _folders(own: Path) -> list[Path]:
    """Under `laggard run`, this recorder takes over, and writes to that command's folder too."""
    attach = sys.modules.get(f"{settings.CARRIED_PACKAGE}.attach")
    folders = [*(attach.hand_over() if attach else []), own.absolute()]
    return list({os.path.normpath(folder): folder for folder in folders}.values())


class _Block:
    """Does nothing on a prefetching or saving thread, which does not hold up the step."""

    __slots__ = ("_before", "_label", "_session")

    def __init__(self, session: Session | None, label: Label) -> None:
        self._session, self._label = session, label

    def __enter__(self) -> None:
        session = self._session
        # Of nested blocks, the outermost takes the time.
        free = session is not None and not session.clock.label.depth
        self._before = session.enter(self._label) if session and free else None

    def __exit__(self, *_: object) -> None:
        if self._session and self._before:
            self._session.switch(self._before)


class _TimedLoader(Generic[T]):
    """Can be iterated again each epoch, and has the length and attributes of what it wraps."""

    def __init__(self, batches: Iterable[T], recorder: Recorder) -> None:
        self._batches, self._recorder = batches, recorder

    def __iter__(self) -> Iterator[T]:
        loading = self._recorder.loading()
        with loading:
            batches = iter(self._batches)

        def fetch() -> T:
            with loading:
                return next(batches)

        # Unlike a generator, this keeps no reference to the last batch.
        return itertools.starmap(fetch, itertools.repeat(()))

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


class _TimedIterator(_TimedLoader[T]):
    """For loops that call `next`, as those that accumulate microbatches do."""

    def __iter__(self) -> "_TimedIterator[T]":
        return self

    def __next__(self) -> T:
        with self._recorder.loading():
            return next(self._batches)  # type: ignore[call-overload,no-any-return]
