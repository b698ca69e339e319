"""A model of CUDA's in-order streams, which run behind the host. Times are milliseconds.

It shows the recorder's logic, and nothing about a GPU.
"""

import contextlib
from types import SimpleNamespace


def modelled_cuda():
    """`torch.cuda` and `torch.cuda.streams` in one, with classes of their own to be hooked."""
    cuda = SimpleNamespace(host_ms=0.0, streams=[], blocked=0, events=0)

    class Stream:
        def __init__(self):
            self.stream_id, self.busy_until_ms = len(cuda.streams), 0.0
            cuda.streams.append(self)

        def launch(self, milliseconds):
            self.busy_until_ms = max(self.busy_until_ms, cuda.host_ms) + milliseconds

        def wait_event(self, event):
            event.wait(self)

        def wait_stream(self, stream):
            self.wait_event(stream.record_event())

        def record_event(self, event=None):
            event = event or Event()
            event.record(self)
            return event

        def synchronize(self):
            block(self.busy_until_ms)

    class Event:
        def __init__(self, enable_timing=False):
            self.timed = enable_timing

        def record(self, stream=None):
            cuda.events += self.timed
            self.at_ms = max((stream or cuda.current).busy_until_ms, cuda.host_ms)

        def wait(self, stream=None):
            stream = stream or cuda.current
            stream.busy_until_ms = max(stream.busy_until_ms, self.at_ms)

        def query(self):
            return self.at_ms <= cuda.host_ms

        def synchronize(self):
            block(self.at_ms)

        def elapsed_time(self, end_event):
            assert self.timed and end_event.timed and self.query() and end_event.query()
            return end_event.at_ms - self.at_ms

    def block(until_ms):
        cuda.blocked += 1
        cuda.host_ms = max(cuda.host_ms, until_ms)

    @contextlib.contextmanager
    def on(stream):
        before, cuda.current = cuda.current, stream
        yield
        cuda.current = before

    class Work:
        def __init__(self, done_ms):
            self.done_ms = done_ms

        def wait(self):
            cuda.current.busy_until_ms = max(cuda.current.busy_until_ms, self.done_ms)

    class ProcessGroup:
        """As NCCL's: a blocking collective runs on the current stream, and returns no Work."""

        def __init__(self, name):
            self.group_name, self.own = name, Stream()

        def allreduce(self, milliseconds, async_op=False):
            if not async_op:
                return cuda.current.launch(milliseconds)
            self.own.busy_until_ms = max(self.own.busy_until_ms, cuda.current.busy_until_ms)
            self.own.launch(milliseconds)
            return Work(self.own.busy_until_ms)

    vars(cuda).update(
        Stream=Stream,
        Event=Event,
        Work=Work,
        ProcessGroup=ProcessGroup,
        current=Stream(),
        stream=on,
        current_stream=lambda device=None: cuda.current,
        synchronize=lambda device=None: block(max(each.busy_until_ms for each in cuda.streams)),
        is_current_stream_capturing=lambda: False,
        is_initialized=lambda: True,
        current_device=lambda: 0,
    )
    return cuda
