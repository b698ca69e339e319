"""The recorder that a training loop calls."""

import atexit
import gc
import itertools
import logging
import operator
import os
import socket
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from threading import get_ident
from typing import Any, Generic, Self, TypeVar, overload

from laggard.recorder import clocks, identity
from laggard.recorder.clocks import CHECKPOINT, COMPUTE, LOADING, PAUSED, PHASES, WAITING
from laggard.recorder.ddp import DdpWaits, find_ddp
from laggard.recorder.files import Identity, RankFiles
from laggard.recorder.writer import Writer

T = TypeVar("T")

# While the disk refuses them, this many of the latest steps are kept: about 30 MB.
_BACKLOG_STEPS = 50_000
_DEVICE_DRAIN_S = 2.0
_log = logging.getLogger("laggard")


class Recorder:
    """Writes this rank's step table to `folder`. Create it after wrapping the model.

        with Recorder("steps/run-17", model) as recorder:
            for step, batch in enumerate(recorder.loader(loader)):
                train(batch)
                recorder.step(step)

    A step runs from one call of `step` to the next. With a DistributedDataParallel `model`,
    waiting is measured by itself; otherwise wrap communication in `waiting()`. The rank, world
    size, host and GPU are found unless given. Nothing here raises into training or waits for
    the device: trouble is logged, and at worst recording stops.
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
        rotate_bytes: int = 64 * 2**20,
    ) -> None:
        self._clock: clocks.HostClock | clocks.CudaClock | None = None
        self._writer: Writer | None = None
        self._ddp: DdpWaits | None = None
        self._collector = clocks.CollectorTimer()
        self._pid, self._thread = os.getpid(), get_ident()
        self._last_step: int | None = None
        self._waits = 0
        self._waits_known = False
        try:
            found_rank, found_size = identity.rank_and_world_size()
            device = identity.cuda_device(model)
            who = Identity(
                operator.index(found_rank if rank is None else rank),
                world_size or found_size,
                host or socket.gethostname(),
                identity.physical_gpu(device) if gpu is None else gpu,
                stage,
            )
            files = RankFiles(Path(folder).absolute(), who, rotate_bytes)
            self._start(files, model, device, max(0.01, flush_s))
        except Exception as error:
            self._give_up(error)

    def step(self, number: int, *, tokens: Any = None) -> None:
        """Ends step `number`: the job's global count, which resumes with a checkpoint.

        `tokens` may be a number or a tensor, also one on the GPU.
        """
        clock = self._clock
        if clock is None:
            return
        try:
            number = operator.index(number)
            waits_known = self._ddp.end_step() if self._ddp else self._waits_known
            clock.end_step(number, tokens, waits_known)
            self._last_step, self._waits, self._thread = number, 0, get_ident()
        except Exception as error:
            self._give_up(error)

    @overload
    def loader(self, batches: Iterator[T]) -> Iterator[T]: ...

    @overload
    def loader(self, batches: Iterable[T]) -> Iterable[T]: ...

    def loader(self, batches: Iterable[T]) -> Iterable[T]:
        """`batches`, with the time to fetch each one counted as loading."""
        return (_TimedIterator if hasattr(batches, "__next__") else _TimedLoader)(batches, self)

    def loading(self) -> AbstractContextManager[None]:
        """Counts a block as loading data."""
        return _Phase(self, LOADING)

    def waiting(self) -> AbstractContextManager[None]:
        """Counts a block as blocked on communication."""
        self._waits_known = True
        return _Phase(self, WAITING)

    def checkpoint(self) -> AbstractContextManager[None]:
        """Counts a block as saving a checkpoint."""
        return _Phase(self, CHECKPOINT)

    def paused(self) -> AbstractContextManager[None]:
        """Leaves a block, such as an evaluation, out of the step."""
        return _Phase(self, PAUSED)

    def close(self) -> None:
        """Writes what is left and marks the rank as ended. Also runs when Python exits."""
        error = sys.exception()
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._stop("finished" if clean else "failed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, files: RankFiles, model: Any, device: int | None, flush_s: float) -> None:
        if (ddp := find_ddp(model)) is not None:
            self._ddp = DdpWaits(ddp, self._enter, self._leave)
        elif model is not None:
            _log.warning("the model is not DDP: only blocks in recorder.waiting() count as waiting")
        done: deque[clocks.Step] = deque(maxlen=_BACKLOG_STEPS)
        if device is None:
            self._clock = clocks.HostClock(done, self._collector)
        else:
            self._clock = clocks.CudaClock(done, self._collector, sys.modules["torch.cuda"], device)
        gc.callbacks.append(self._collector)
        self._writer = Writer(files, done, self._position, flush_s)
        atexit.register(self._close_at_exit)

    def _enter(self, phase: int) -> bool:
        """Starts a phase, unless one is under way: the outermost block takes the time."""
        clock = self._clock
        if clock is None or clock.phase != COMPUTE:
            return False
        self._waits += phase == WAITING
        self._switch(phase)
        return True

    def _leave(self) -> None:
        self._switch(COMPUTE)

    def _switch(self, phase: int) -> None:
        try:
            if self._clock is not None:
                self._clock.switch(phase)
        except Exception as error:
            self._give_up(error)

    def _position(self) -> dict[str, Any]:
        """How far the rank has come, from which `laggard watch` tells who holds up a hung job."""
        clock = self._clock
        return {
            "step": self._last_step,
            "waits": self._waits,
            "phase": PHASES[clock.phase if clock else COMPUTE],
            "cuda": isinstance(clock, clocks.CudaClock),
        }

    def _close_at_exit(self) -> None:
        # Python keeps an uncaught exception here.
        self._stop("failed" if hasattr(sys, "last_value") else "finished")

    def _give_up(self, error: Exception) -> None:
        _log.warning("the step recorder has stopped: %r", error)
        self._stop("stopped")

    def _stop(self, state: str) -> None:
        # A forked loader worker has a copy of the recorder, but the files are its parent's.
        if os.getpid() != self._pid:
            return
        clock, writer, ddp = self._clock, self._writer, self._ddp
        self._clock = self._writer = self._ddp = None
        try:
            atexit.unregister(self._close_at_exit)
            if self._collector in gc.callbacks:
                gc.callbacks.remove(self._collector)
            if ddp:
                ddp.remove()
            if clock and state != "stopped":
                clock.drain(_DEVICE_DRAIN_S)
        except Exception as error:
            _log.warning("the step recorder lost its last steps: %r", error)
        if writer:
            writer.close(state)


class _Phase:
    __slots__ = ("_entered", "_phase", "_recorder")

    def __init__(self, recorder: Recorder, phase: int) -> None:
        self._recorder, self._phase = recorder, phase

    def __enter__(self) -> None:
        # A prefetching or saving thread does not hold up the step.
        recorder = self._recorder
        self._entered = get_ident() == recorder._thread and recorder._enter(self._phase)

    def __exit__(self, *_: object) -> None:
        if self._entered:
            self._recorder._leave()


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
        return map(operator.call, itertools.repeat(fetch))

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


class _TimedIterator(_TimedLoader[T]):
    """For loops that call `next`, as those that accumulate microbatches do."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        with self._recorder.loading():
            return next(self._batches)  # type: ignore[call-overload,no-any-return]
