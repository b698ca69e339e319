"""The hooks against a model of several CUDA streams. Nothing here has run on a GPU."""

import inspect
import sys

import pytest

pytest.importorskip("torch")

import torch

import laggard
from laggard.recorder import Recorder, clocks, hooks, sampling
from laggard.recorder.hooks import collectives, streams
from laggard.recorder.patching import wrap
from support.cuda_model import modelled_cuda
from support.recordings import add_a_twin, eventually, rows, seconds


@pytest.fixture
def cuda(monkeypatch):
    hooks.install()
    model = modelled_cuda()
    monkeypatch.setitem(sys.modules, "torch.cuda", model)
    monkeypatch.setattr(torch, "cuda", model)
    monkeypatch.setattr(clocks, "perf_counter_ns", lambda: 0)
    streams.hook(model)
    wrap(model.ProcessGroup, "allreduce", collectives._launching)
    wrap(model.Work, "wait", collectives._waiting)
    return model


def record(folder, cuda, step, steps=4):
    with Recorder(folder, rank=0) as recorder:
        for number in range(steps):
            step()
            recorder.step(number)
        cuda.host_ms = max(stream.busy_until_ms for stream in cuda.streams)
    return rows(folder, 0)


def times(found):
    return {(seconds(row, "compute"), seconds(row, "wait"), row["group_waits_us"]) for row in found}


def test_a_blocking_collective_on_the_compute_stream_is_a_wait(tmp_path, cuda):
    group = cuda.ProcessGroup("tp")

    def step():
        cuda.current.launch(100)
        group.allreduce(30)

    assert times(record(tmp_path, cuda, step)) == {(0.1, 0.03, "tp:30000")}
    assert cuda.blocked == 0


@pytest.mark.parametrize(("transfer_ms", "exposed_s"), [(40, 0.0), (130, 0.03)])
@pytest.mark.parametrize("route", ["work", "side stream", "two side streams", "work on a side"])
def test_only_what_compute_does_not_hide_is_a_wait(tmp_path, cuda, route, transfer_ms, exposed_s):
    group, compute, side, further = (
        cuda.ProcessGroup("dp"),
        cuda.current,
        cuda.Stream(),
        cuda.Stream(),
    )

    def step():
        side.wait_stream(compute)
        if route == "work":
            join = group.allreduce(transfer_ms, async_op=True).wait
        else:
            with cuda.stream(side):
                work = group.allreduce(transfer_ms, async_op=route == "work on a side")
                if work:
                    work.wait()
            further.wait_stream(side)
            event = (further if route == "two side streams" else side).record_event()
            join = event.wait
        compute.launch(100)
        join()

    assert times(record(tmp_path, cuda, step)) == {(0.1, exposed_s, f"dp:{exposed_s * 1e6:.0f}")}
    assert cuda.blocked == 0


def test_joining_a_stream_that_only_copies_is_no_wait(tmp_path, cuda):
    group, copies = cuda.ProcessGroup("dp"), cuda.Stream()

    def step():
        copies.wait_stream(cuda.current)
        copies.launch(50)
        cuda.current.wait_stream(copies)
        group.allreduce(10)

    assert times(record(tmp_path, cuda, step)) == {(0.05, 0.01, "dp:10000")}


def test_a_host_that_blocks_on_a_send_waits_once_its_compute_is_done(tmp_path, cuda):
    group = cuda.ProcessGroup("pp")

    def step():
        group.allreduce(130, async_op=True)
        cuda.current.launch(100)
        cuda.synchronize()

    assert {each[:2] for each in times(record(tmp_path, cuda, step))} == {(0.1, 0.03)}


def test_a_join_that_no_hook_sees_leaves_the_job_uncleared(tmp_path, cuda):
    group, side = cuda.ProcessGroup("dp"), cuda.Stream()

    def step():
        cuda.current.launch(100)
        group.allreduce(5)
        with cuda.stream(side):
            group.allreduce(200)
        cuda.current.busy_until_ms = max(cuda.current.busy_until_ms, side.busy_until_ms)

    found = record(tmp_path / "run", cuda, step, steps=20)
    assert {(row["wait_time_us"], row["compute_time_us"]) for row in found} == {("", "")}
    add_a_twin(tmp_path / "run")
    diagnosis = laggard.diagnose(tmp_path / "run")
    assert diagnosis.verdict == "inconclusive"
    assert any("whose join was not seen" in text for text in diagnosis.coverage.warnings)


def test_ranks_time_the_same_few_steps_once_one_has_many_waits(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr(sampling, "_NOTICE_S", 0)
    group, requests = cuda.ProcessGroup("tp"), tmp_path / ".laggard" / "requests"

    def train(rank, waits):
        with Recorder(tmp_path, rank=rank, flush_s=0.01) as recorder:
            for number in range(100):
                before = cuda.events
                for _ in range(waits):
                    cuda.current.launch(1)
                    group.allreduce(1)
                events.append(cuda.events - before)
                recorder.step(number)
                cuda.host_ms = cuda.current.busy_until_ms
                if number == 3:
                    eventually(lambda: list(requests.glob("time-every-*")))
                    eventually(lambda: recorder._session._sampling._strides)
        return [row for row in rows(tmp_path, rank) if int(row["step"]) > 10]

    events = []
    for rank, waits in ((0, 1000), (1, 2)):
        found = train(rank, waits)
        assert [int(row["step"]) for row in found if row["wait_time_us"]] == [31, 62, 93]
        assert {seconds(row, "step") for row in found} == {waits * 0.002}
    assert (events[31], events[32]) == (2000, 0)


def test_the_model_joins_streams_as_pytorch_does():
    real = pytest.importorskip("torch.cuda.streams")
    assert "event.wait(self)" in inspect.getsource(real.Stream.wait_event)
    assert "self.wait_event(stream.record_event())" in inspect.getsource(real.Stream.wait_stream)
    assert "event.record(self)" in inspect.getsource(real.Stream.record_event)
    assert hasattr(torch.Stream, "stream_id")
