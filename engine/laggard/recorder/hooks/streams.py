"""Times the compute stream's waits for side streams that carried a collective.

FSDP, ZeRO and Megatron communicate on side streams. That costs a step nothing until the compute
stream joins one, through `Event.wait`, which `wait_event` and `wait_stream` call.
"""

import sys
from typing import Any

from ..clocks import CudaClock, Label
from ..patching import wrap
from ..session import BLOCKED, Session, Tracker
from .wrappers import observed, timed

_NOT_JOINED = "collectives ran on a side stream whose join was not seen"
_OTHER_STREAM = "the job computes on more than one stream"


class SideStreams(Tracker):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        assert isinstance(session.clock, CudaClock)
        self._clock = session.clock
        # By stream: the group whose collective it last carried, or waited for.
        self.carried: dict[int | None, Label] = {}
        self._used = self._joined = False

    def carries(self, label: Label) -> bool:
        """Notes a collective on the current stream, and says whether that is a side stream."""
        stream = self._side(None)
        if stream is not None and self.session.on_training_thread():
            self.carried[stream], self._used = label, True
        return stream is not None

    def on_record(self, event: Any, stream: Any) -> None:
        event.laggard_label = self.carried.get(self._side(stream))

    def on_join(self, event: Any, stream: Any) -> Label | None:
        """The label to time the join under, if the compute stream makes it."""
        label: Label | None = getattr(event, "laggard_label", None)
        if label and (side := self._side(stream)) is not None:
            self.carried[side] = label
            return None
        return self.joined(label)

    def joined(self, label: Label | None) -> Label | None:
        self._joined = self._joined or label is not None
        return label

    def check_compute_stream(self) -> None:
        if self._side(None) is not None:
            self.session.blind_now = _OTHER_STREAM

    def end_step(self) -> None:
        if self._used and not self._joined:
            self.session.blind_now = _NOT_JOINED
        self._used = self._joined = False

    def _side(self, stream: Any) -> int | None:
        """The id of a stream, by default the current one. None for the compute stream."""
        stream = self._clock.current_stream() if stream is None else stream
        return None if stream.stream_id == self._clock.stream.stream_id else stream.stream_id


def hook(streams: Any) -> None:
    wrap(streams.Event, "record", observed(after=_recorded))
    wrap(streams.Event, "wait", timed(_joining))
    # While the host blocks on a side stream, the compute stream runs dry.
    wrap(streams.Event, "synchronize", timed(_blocking_on_event))
    wrap(streams.Stream, "synchronize", timed(_blocking_on_stream))
    wrap(sys.modules["torch"].cuda, "synchronize", timed(_blocking_on_device))


def _recorded(session: Session, event: Any, stream: Any = None) -> None:
    if (side := session.trackers.get(SideStreams)) and side.carried:
        side.on_record(event, stream)


def _joining(session: Session, event: Any, stream: Any = None) -> Any:
    side = session.trackers.get(SideStreams)
    return side and side.on_join(event, stream)


def _blocking_on_event(session: Session, event: Any) -> Any:
    side = session.trackers.get(SideStreams)
    return side and side.joined(getattr(event, "laggard_label", None))


def _blocking_on_stream(session: Session, stream: Any) -> Any:
    side = session.trackers.get(SideStreams)
    return side and side.joined(side.carried.get(stream.stream_id))


def _blocking_on_device(session: Session, device: Any = None) -> Any:
    """The events enclose only the time after the compute stream's own work is done."""
    side = session.trackers.get(SideStreams)
    return side and side.joined(BLOCKED)
