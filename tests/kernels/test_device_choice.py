import subprocess
import sys

import numpy as np
import pytest

from laggard.errors import UsageError
from laggard.kernels import bubbles, devices, rolling_quantiles, skew
from support.cli import laggard

DATA = np.zeros(10**6, np.float32)


@pytest.fixture
def gpu(monkeypatch):
    """Pretend to one thread and a GPU that passes its check."""
    monkeypatch.setenv("LAGGARD_THREADS", "1")
    monkeypatch.setattr(devices, "missing_gpu", lambda: None)
    monkeypatch.setattr(devices, "gpu_fault", lambda kernel, dtype: None)
    monkeypatch.setattr(devices, "gpu_name", lambda: "Model 9")
    monkeypatch.setattr(devices._AutoState, "missed_saving_s", 0.0)
    monkeypatch.setattr(devices._AutoState, "gave_up", False)


@pytest.fixture
def no_gpu(gpu, monkeypatch):
    monkeypatch.setattr(devices, "missing_gpu", lambda: "no CUDA device was found")


def chosen(device, cpu_seconds, cuda=lambda: "cuda"):
    cost = cpu_seconds * 1e9 / DATA.size
    return devices.run_on(device, "skew", DATA, cpu=lambda: "cpu", cuda=cuda, cpu_ns_per_value=cost)


def test_auto_starts_the_gpu_once_it_would_have_paid(gpu):
    assert [chosen("auto", 4) for _ in range(4)] == ["cpu", "cpu", "cuda", "cuda"]
    assert chosen("auto", 1e-4) == "cpu"


def test_a_named_device_is_obeyed(gpu):
    assert (chosen("cpu", 100), chosen("cuda", 0)) == ("cpu", "cuda")
    with pytest.raises(UsageError, match="auto, cpu or cuda"):
        skew([1.0], device="gpu")


def test_a_gpu_that_fails_its_check_is_never_used(gpu, monkeypatch, caplog):
    monkeypatch.setattr(devices, "gpu_fault", lambda kernel, dtype: "wrong answers")
    assert [chosen("auto", 100), chosen("auto", 100)] == ["cpu", "cpu"]
    assert caplog.messages == ["the GPU failed, so kernels run on the CPU: wrong answers"]
    with pytest.raises(UsageError, match="wrong answers"):
        chosen("cuda", 100)


def test_auto_falls_back_when_the_gpu_fails_midway(gpu, caplog):
    def exhausted():
        raise MemoryError("out of device memory")

    assert chosen("auto", 100, exhausted) == "cpu"
    assert "out of device memory" in caplog.text


def test_without_a_gpu_auto_is_silent_and_cuda_is_an_error(no_gpu, caplog):
    assert chosen("auto", 100) == "cpu"
    assert not caplog.messages
    for call in (
        lambda: skew([], device="cuda"),
        lambda: rolling_quantiles([1.0], 2, device="cuda"),
        lambda: bubbles([1], [2], device="cuda"),
    ):
        with pytest.raises(UsageError, match="no CUDA device was found"):
            call()


def test_a_cpu_kernel_loads_neither_cuda_nor_the_other_kernels():
    code = "import sys; from laggard.kernels import skew; skew([1.0]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "laggard.kernels.spread.skew_of_rows" in loaded
    assert not {"cupy", "numba.cuda", "laggard.kernels.gaps.find", "polars"} & set(loaded)


def test_doctor_on_this_machine():
    report = laggard("doctor", "--format", "json").json()
    assert report["ok"] and report["libraries"]["numpy"] == np.__version__
    assert [check["kernel"] for check in report["checks"][:3]] == list(devices.GPU_KERNELS)
    assert (report["gpu"] is None) != (report["why_no_gpu"] is None)


def test_doctor_without_a_gpu(no_gpu):
    run = laggard("doctor")
    assert run.status == 0
    assert "3 of 3 kernel checks passed" in run.stdout and "no CUDA device" in run.stdout
    run = laggard("doctor", "--device", "cuda")
    assert run.status == 2 and "no CUDA device" in run.stderr


def test_doctor_names_a_failing_gpu_kernel(gpu, monkeypatch):
    faults = {("skew", "int64"): "wrong answers"}
    monkeypatch.setattr(devices, "gpu_fault", lambda *which: faults.get(which))
    run = laggard("doctor")
    assert run.status == 1
    assert "FAILED skew (int64) on cuda: wrong answers" in run.stdout and "Model 9" in run.stdout
    assert laggard("doctor", "--device", "cpu").status == 0
