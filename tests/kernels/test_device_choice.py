import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest

from laggard.errors import UsageError
from laggard.kernels import bubbles, devices, rolling_quantiles, skew, speeds
from laggard.kernels.chunk import Chunk
from support.cli import laggard

DATA = np.zeros((1000, 1000), np.float32)
KERNELS = ("rolling_quantiles", "skew", *devices.GPU_SCANS)


def invented(cpu_seconds):
    """The speeds of a machine whose CPU needs that long for DATA, and whose GPU needs 5 ms."""
    cpu, gpu = (dict.fromkeys(KERNELS, 1e9 * time / DATA.size) for time in (cpu_seconds, 0.001))
    return speeds.Speeds("Model 9", 1, 10, 0, 1e9, 1e9, cpu, gpu)


@pytest.fixture
def gpu(monkeypatch):
    """Pretend to one thread and a GPU that passes its check."""
    notes = {}
    monkeypatch.setenv("LAGGARD_THREADS", "1")
    monkeypatch.setattr(devices, "missing_gpu", lambda: None)
    monkeypatch.setattr(devices, "gpu_fault", lambda kernel, dtype: None)
    monkeypatch.setattr(devices, "gpu_name", lambda: "Model 9")
    monkeypatch.setattr(devices._AutoState, "missed_saving_s", 0.0)
    monkeypatch.setattr(devices._AutoState, "gave_up", False)
    monkeypatch.setattr(speeds, "measured", speeds.measured.__wrapped__)
    speeds.measured.cache_clear = lambda: None
    monkeypatch.setattr(speeds.cache, "read_note", lambda _, name: notes.get(name))
    monkeypatch.setattr(speeds.cache, "write_note", lambda _, *note: notes.update([note]))
    monkeypatch.setattr(devices, "_is_present", devices._is_present.__wrapped__)
    timing = SimpleNamespace(measure_speeds=lambda: invented(20))
    monkeypatch.setitem(sys.modules, "laggard.kernels.cuda.timing", timing)


@pytest.fixture
def no_gpu(gpu, monkeypatch):
    monkeypatch.setattr(devices, "missing_gpu", lambda: "no CUDA device was found")


def chosen(device, cpu_seconds, cuda=lambda: "cuda"):
    if cpu_seconds is not None:
        speeds.remember(invented(cpu_seconds))
    return devices.run_on(device, "skew", DATA, cpu=lambda: "cpu", cuda=cuda, passes=["skew"])


def test_auto_starts_the_gpu_once_it_would_have_paid(gpu):
    assert [chosen("auto", 4) for _ in range(4)] == ["cpu", "cpu", "cuda", "cuda"]
    assert chosen("auto", 1e-4) == "cpu"


def test_auto_keeps_to_the_cpu_until_doctor_has_timed_this_gpu(gpu, monkeypatch):
    assert chosen("auto", None) == "cpu"
    assert "20000.000 ns a value on the CPU" in laggard("doctor").stdout
    assert chosen("auto", None) == "cuda"
    monkeypatch.setattr(devices, "gpu_name", lambda: "Model 10")
    assert chosen("auto", None) == "cpu"


def test_several_kernels_can_pay_for_a_copy_that_one_cannot(gpu):
    machine = invented(0.004)
    assert machine.saving_s(KERNELS[:1], DATA.shape, DATA.nbytes, 0) == pytest.approx(-0.001)
    assert machine.saving_s(KERNELS[:3], DATA.shape, DATA.nbytes, 0) == pytest.approx(0.005)
    assert machine.saving_s(KERNELS, (10**6, 8), 0, 0) == 0


def test_speeds_outlast_the_process_unless_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    speeds.remember(invented(1))
    assert speeds.measured.__wrapped__() == invented(1)
    (note,) = tmp_path.rglob("*.note")
    note.write_bytes(note.read_bytes()[:-1])
    assert speeds.measured.__wrapped__() is None


def test_a_chunk_goes_on_on_the_cpu_when_the_gpu_fails(gpu, monkeypatch, caplog):
    speeds.remember(invented(100))
    monkeypatch.setattr(devices, "gpu_fault", lambda kernel, dtype: "wrong answers")
    chunk = Chunk(np.tile(np.arange(301.0), (1000, 1)), KERNELS)
    assert (chunk.skew()[0][0], len(chunk.cells_above(np.full(1000, 299.0))[0])) == (150, 1000)
    assert len(caplog.messages) == 1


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
        lambda: Chunk(DATA, [], "cuda").skew(),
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
