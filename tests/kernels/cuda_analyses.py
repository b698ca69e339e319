"""Whole analyses on the simulator. test_cuda.py runs this file in a process of its own."""

import sys

import numpy as np
import polars as pl
import pytest

import laggard
from laggard.kernels import devices
from support import simulated_cupy

simulated_cupy.install()

from laggard.kernels.cuda import launch  # noqa: E402

sys.setswitchinterval(1e-5)  # The simulator polls its threads at every barrier.
launch.THREADS, launch.BLOCKS, launch.SHARED_SPAN = 2, 1, 32
devices.missing_gpu = devices.gpu_fault = lambda *arguments: None

STEPS, RANKS = 24, 4


@pytest.fixture
def table(tmp_path):
    work = np.random.default_rng(0).normal(100, 1, (STEPS, RANKS)) + np.array([0, 0, 30, 0])
    whole = np.repeat(work.max(axis=1), RANKS) + 5
    step, rank = np.indices(work.shape).reshape(2, -1)
    times = {"step_time_ms": whole, "wait_time_ms": whole - work.ravel()}
    pl.DataFrame({"step": step, "rank": rank, **times}).write_csv(tmp_path / "steps.csv")
    simulated_cupy.copied_up.clear()
    return tmp_path / "steps.csv"


def copies():
    return simulated_cupy.copied_up.count(STEPS * RANKS)


def test_tails(table):
    gpu, cpu = (laggard.tails(table, window=5, device=device) for device in ("cuda", "cpu"))
    assert gpu.ranks.equals(cpu.ranks) and copies() == 1


def test_skew(table):
    gpu, cpu = (laggard.skew(table, device=device) for device in ("cuda", "cpu"))
    assert gpu.equals(cpu) and copies() == 1


def test_diagnose(table, tmp_path):
    gpu, cpu = (laggard.diagnose(table, lake=tmp_path / on, device=on) for on in ("cuda", "cpu"))
    assert gpu.findings == cpu.findings and gpu.findings[0].ranks == [2]
    assert copies() > 0
