import polars as pl
import pytest

from laggard.analysis.aligned import on_one_clock
from laggard.analysis.step.timeline import SEGMENTS_PER_RANK, step_timelines
from laggard.api.synth import Recording, synth
from laggard.api.targets import resolve
from laggard.lake import Lake
from laggard.lake.info import JobInfo
from laggard.lake.step_files import write_steps

EPOCH = 1_768_435_200 * 10**9


def store(folder, notes=None, **tables):
    with Lake(folder).write("run") as writer:
        for name, columns in tables.items():
            rows = pl.DataFrame(columns)
            write_steps(writer, rows) if name == "steps" else writer.append(name, rows)
        writer.notes.update(notes or {})
        writer.info = JobInfo("trace", 2, 2, 1)
    return Lake(folder).job("run")


def test_clocks_are_aligned_to_the_nanosecond(tmp_path):
    ranks = {"rank": [0, 1], "clock_offset_ns": [None, 500], "clock_drift_ppm": [None, 10.0]}
    job = store(tmp_path, {"clock_origin_ns": EPOCH}, ranks=ranks)
    rows = pl.DataFrame({"rank": [1, 0, 7], "start_ns": EPOCH + 10**9 + 501})
    assert list(on_one_clock(job, rows)["start_ns"] - EPOCH - 10**9) == [1 - 10_000, 501, 501]


def test_a_dense_step_is_coarsened_but_keeps_its_long_wait_and_its_share_of_compute(tmp_path):
    kernels = {"start_ns": range(0, 600_000, 100), "duration_ns": 30, "kind": "compute"}
    wait = {"start_ns": [600_000], "duration_ns": 400_000, "wait_ns": 300_000}
    job = store(
        tmp_path,
        ranks={"rank": [0]},
        steps={"rank": [0], "step": 0, "start_ns": 0, "step_ns": 10**6, "work_ns": 600_000},
        events={"rank": 0, "step": 0, **kernels},
        collectives={"rank": 0, "step": 0, **wait},
    )
    [timeline] = step_timelines(job, [0])
    assert len(timeline.segments) <= SEGMENTS_PER_RANK
    rows = timeline.segments.select("activity", "duration_ns").rows()
    assert rows[-2:] == [("wait", 300_000), ("transfer", 100_000)]
    compute = sum(length for activity, length in rows if activity == "compute")
    assert compute == pytest.approx(0.3 * 600_000, rel=0.1)


@pytest.mark.parametrize("kind", ["kineto", "csv"])
def test_segments_tile_the_step_and_add_up_to_its_waits(tmp_path, kind):
    clocks = Recording(kind=kind, clock_offset_ms=5_000)
    synth(tmp_path / "job", ranks=24, steps=5, faults=["slow_worker:ranks=13"], recording=clocks)
    job = resolve(tmp_path / "job")
    [timeline] = step_timelines(job, [3], featured=[7])
    length = pl.col("duration_ns")
    totals = timeline.segments.group_by("rank").agg(
        pl.min("start_ns"), tiled=length.sum(), waited=length.filter(activity="wait").sum()
    )
    both = totals.join(job.read("steps", steps=(3, 3)), on="rank")
    assert len(both) == 16
    assert {7, 13} <= set(both["rank"])
    assert both["start_ns"].max() < 10**7
    assert list(both["tiled"]) == list(both["step_ns"])
    assert list(both["waited"]) == pytest.approx(list(both["wait_ns"]), abs=10**6)


def test_without_a_wait_column_the_early_rank_waits_for_the_late_one(tmp_path):
    (tmp_path / "t.csv").write_text("step,rank,step_time,compute_time\n0,0,10,5\n0,1,10,9\n")
    [timeline] = step_timelines(resolve(tmp_path / "t.csv"), [0])
    assert timeline.segments.select("rank", "activity", pl.col("duration_ns") // 10**9).rows() == [
        *[(0, "compute", 5), (0, "wait", 4), (0, "transfer", 1)],
        *[(1, "compute", 9), (1, "transfer", 1)],
    ]
