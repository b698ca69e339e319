"""The CUDA clock against a model of a stream, which shows its logic and nothing about a GPU."""

import inspect
import sys

import pytest

from laggard.recorder import Recorder, clocks, recorder
from support.recordings import rows, seconds, status


class Device:
    """`torch.cuda` for one in-order stream that runs behind the host. Times are milliseconds."""

    def __init__(self):
        self.host_ms = self.busy_until_ms = 0.0
        self.capturing = self.broken = False
        self.events = 0

    def launch(self, milliseconds):
        self.busy_until_ms = max(self.busy_until_ms, self.host_ms) + milliseconds

    def Event(self, enable_timing=False):
        assert enable_timing
        self.events += 1
        return Event(self)

    def current_stream(self, device=None):
        return self

    def is_current_stream_capturing(self):
        return self.capturing

    def is_initialized(self):
        return True

    def current_device(self):
        return 3


class Event:
    """Has no `synchronize`, and refuses what CUDA refuses."""

    def __init__(self, device):
        self.device = device

    def record(self, stream=None):
        assert not self.device.capturing
        self.at_ms = max(stream.busy_until_ms, stream.host_ms)

    def query(self):
        if self.device.broken or self.device.capturing:
            raise RuntimeError("CUDA error")
        return self.at_ms <= self.device.host_ms

    def elapsed_time(self, end_event):
        assert self.query()
        assert end_event.query()
        return end_event.at_ms - self.at_ms


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setitem(sys.modules, "torch.cuda", device)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    # Real garbage collections take no time on the modelled device.
    monkeypatch.setattr(clocks, "perf_counter_ns", lambda: 0)
    monkeypatch.setattr(recorder, "_DEVICE_DRAIN_S", 0.02)
    return device


def run(folder, device, steps, loading_ms):
    with Recorder(folder) as recording:
        for step in range(steps):
            with recording.loading():
                device.host_ms += loading_ms
            device.launch(100)
            with recording.waiting():
                device.launch(30)
            recording.step(step)
            # A real host runs only so far ahead.
            device.host_ms = max(device.host_ms, device.busy_until_ms - 130)
        device.host_ms = device.busy_until_ms
    return rows(folder)


@pytest.mark.parametrize(("loading_ms", "exposed_s"), [(50, 0.0), (200, 0.07)])
def test_times_are_the_device_s_and_hidden_loading_is_free(tmp_path, device, loading_ms, exposed_s):
    found = run(tmp_path, device, 200, loading_ms)
    assert [int(row["step"]) for row in found] == list(range(200))
    times = {tuple(seconds(r, part) for part in ("dataload", "compute", "wait")) for r in found[1:]}
    assert times == {(exposed_s, 0.1, 0.03)}
    assert found[0]["gpu"] == "3"
    assert device.events < 20


def test_tokens_on_the_device_are_read_only_once_the_copy_has_landed(tmp_path, device):
    class Tokens:
        is_cpu = False

        def detach(self):
            return self

        def to(self, where, non_blocking):
            assert (where, non_blocking) == ("cpu", True)
            return self

        def __int__(self):
            return 512 if device.host_ms >= 100 else -1

    with Recorder(tmp_path) as recording:
        device.launch(100)
        recording.step(0, tokens=Tokens())
        device.host_ms = 100
    assert rows(tmp_path)[0]["tokens"] == "512"


def test_no_event_is_touched_during_graph_capture(tmp_path, device, caplog):
    with Recorder(tmp_path) as recording:
        device.capturing = True
        with recording.waiting():
            recording.step(0)
        device.capturing = False
        recording.step(1)
    assert [row["step"] for row in rows(tmp_path)] == ["1"]
    assert not caplog.records


def test_closing_does_not_wait_for_a_hung_device(tmp_path, device):
    with Recorder(tmp_path) as recording:
        recording.step(0)
        device.launch(float("inf"))
        recording.step(1)
    assert [row["step"] for row in rows(tmp_path)] == ["0"]


def test_a_cuda_error_stops_the_recorder_and_not_the_job(tmp_path, device):
    with Recorder(tmp_path) as recording:
        recording.step(0)
        device.broken = True
        recording.step(1)
    assert (len(rows(tmp_path)), status(tmp_path)["state"]) == (1, "stopped")


def test_the_model_of_a_stream_has_pytorch_s_signatures():
    cuda = pytest.importorskip("torch").cuda
    real = {**vars(cuda), **vars(cuda.Event)}
    for model in (Device, Event):
        for name, method in vars(model).items():
            if not name.startswith("_") and name != "launch":
                ours = set(inspect.signature(method).parameters) - {"self"}
                assert ours <= set(inspect.signature(real[name]).parameters), name


@pytest.mark.gpu
def test_on_a_real_gpu_queued_kernels_count_as_compute(tmp_path):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    x = torch.randn(4096, 4096, device="cuda")
    with Recorder(tmp_path) as recording:
        for step in range(5):
            for _ in range(20):
                x @ x
            recording.step(step, tokens=torch.full((), 7, device="cuda"))
        torch.cuda.synchronize()
    assert [row["tokens"] for row in rows(tmp_path)] == ["7"] * 5
    assert seconds(rows(tmp_path)[-1], "step") > 0.002
