"""Step ends, evaluations and blind spots, with real PyTorch in this one process."""

import contextlib
import signal
import threading
import time

import pytest

pytest.importorskip("torch")

import torch

import laggard
from laggard.recorder import Recorder, hooks, patching
from laggard.recorder.hooks import blind_spots, boundaries
from laggard.recorder.profiling import Request
from support.recordings import add_a_twin, eventually, rows, status


@pytest.fixture(scope="module", autouse=True)
def hooked():
    hooks.install()
    boundaries.install()


@contextlib.contextmanager
def attached(folder):
    """A recorder that finds the steps itself, as under `laggard run`."""
    with Recorder(folder, rank=0) as recorder:
        recorder._session.tracker(boundaries.Boundaries)
        yield


def trainable():
    model = torch.nn.Linear(2, 2)
    return model, torch.optim.Adam(model.parameters())


def backward(model):
    model(torch.ones(2)).sum().backward()


def steps(folder):
    return [int(row["step"]) for row in rows(folder)]


@pytest.mark.parametrize("loop", ["accumulation", "chained", "adversarial", "skipped", "by hand"])
def test_each_turn_of_the_loop_is_one_step(tmp_path, loop):
    with attached(tmp_path):
        if loop == "by hand":
            model = torch.nn.Linear(2, 2)
        else:
            (model, first), (other, second) = trainable(), trainable()
        for turn in range(6):
            backward(model)
            if loop == "by hand":
                continue
            if loop == "accumulation":
                backward(model)
            if loop != "skipped" or turn != 2:
                first.step()
            if loop == "adversarial":
                backward(other)
            if loop in ("chained", "adversarial"):
                second.step()
            first.zero_grad()
    assert steps(tmp_path) == list(range(6))


def test_the_empty_step_of_a_distributed_checkpoint_is_none(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    with attached(tmp_path):
        model, optimizer = trainable()
        get_optimizer_state_dict(model, optimizer)
        backward(model)
        optimizer.step()
    assert steps(tmp_path) == [0]


def test_eval_mode_is_an_evaluation_only_if_nothing_is_trained_in_it(tmp_path):
    with attached(tmp_path):
        model, optimizer = trainable()
        for turn in range(6):
            if turn in (2, 4):
                model.eval()
                time.sleep(0.01)
            if turn == 2:
                model.train()
            backward(model)
            optimizer.step()
    assert [row["step"] for row in rows(tmp_path) if row["evaluation_time_us"]] == ["2"]


def test_an_error_from_the_job_s_signal_handler_is_not_swallowed(tmp_path, monkeypatch):
    def preempt(*_):
        raise InterruptedError

    # The drill keeps the training thread inside the recorder until the signal comes.
    monkeypatch.setenv("LAGGARD_DRILL", "rank=0,delay=60s")
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    model, before = torch.nn.Linear(2, 2), signal.signal(signal.SIGUSR1, preempt)
    try:
        with attached(tmp_path), pytest.raises(InterruptedError):
            timer.start()
            backward(model)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def two_ranks(folder, during=lambda: None):
    with Recorder(folder, rank=0) as recorder:
        for step in range(12):
            with recorder.waiting():
                during()
            recorder.step(step)
    add_a_twin(folder)
    assert {row["wait_time_us"] + row["compute_time_us"] for row in rows(folder)} == {""}
    diagnosis = laggard.diagnose(folder)
    assert diagnosis.verdict != "healthy"
    return " ".join(diagnosis.coverage.warnings)


def test_an_unknown_version_of_pytorch_is_not_trusted_unless_told(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.1.0")
    assert "PyTorch 3.1 is unknown" in two_ranks(tmp_path / "run")
    monkeypatch.setenv("LAGGARD_TRUST_TORCH", "1")
    with Recorder(tmp_path) as recorder, recorder.waiting():
        recorder.step(0)
    assert rows(tmp_path)[0]["wait_time_us"]


def test_the_replay_of_a_cuda_graph_leaves_its_step_unmeasured(tmp_path):
    def replay():
        # Without CUDA the call fails, but only after the hook has seen it.
        with pytest.raises((AttributeError, TypeError, RuntimeError)):
            torch.cuda.CUDAGraph.replay(object())

    assert "CUDA graphs" in two_ranks(tmp_path, replay)


def test_symmetric_memory_leaves_every_step_unmeasured(tmp_path, monkeypatch):
    import torch.distributed._symmetric_memory as symmetric

    monkeypatch.setattr(blind_spots, "_fused_in_use", [])
    with pytest.raises(TypeError):
        symmetric.rendezvous()
    assert "symmetric-memory kernels" in two_ranks(tmp_path)


def test_every_hook_fits_this_version_of_pytorch():
    import torch.distributed.checkpoint
    import torch.distributed.pipelining  # noqa: F401

    assert patching.failures == {}


def test_a_capture_gives_way_to_the_job_s_own_profiler(tmp_path):
    with Recorder(tmp_path, flush_s=0.01) as recorder:
        requests = tmp_path / ".laggard" / "requests"
        requests.mkdir(parents=True)
        (requests / Request(time.time_ns(), 2, 50).name).touch()
        eventually(lambda: status(tmp_path).get("capture"))
        for step in range(3):
            recorder.step(step)
        assert torch.autograd._profiler_enabled()
        with torch.profiler.profile() as theirs:
            torch.ones(2).sin()
            recorder.step(3)
        assert "aten::sin" in {event.name for event in theirs.events()}
    assert "a profiler of its own" in status(tmp_path)["capture"]["reason"]
    assert steps(tmp_path) == [0, 1, 2, 3]
