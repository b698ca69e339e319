"""Jobs on which naive tools name the wrong rank, from generated files to the verdict."""

from pathlib import Path

import pytest

from laggard.api.diagnose import diagnose
from laggard.api.synth import Layout, Noise, Recording, synth
from laggard.errors import InputError
from laggard.lake import Lake

SLOW = "slow_worker:ranks=5,size=0.3"


@pytest.fixture
def run(tmp_path):
    def generate_and_diagnose(*faults, recording=None, **job):
        conditions = Recording(gpus_per_host=2, **(recording or {}))
        truth = synth(tmp_path / "job", faults=faults, recording=conditions, **job)
        return truth, diagnose(truth.path)

    return generate_and_diagnose


def named(diagnosis):
    return sorted(rank for finding in diagnosis.findings for rank in finding.ranks)


def warned(diagnosis):
    return " ".join(diagnosis.coverage.warnings)


def assert_only_rank_5_is_slow(truth, diagnosis):
    assert diagnosis.verdict == "straggling"
    (finding,) = diagnosis.findings
    assert (finding.cause, finding.ranks) == ("slow_worker", [5])
    assert finding.lost_fraction == pytest.approx(truth.faults[0].lost_fraction, rel=0.1)


CONDITIONS = {
    "nothing else": {},
    "clocks 50 ms apart": {"clock_offset_ms": 50},
    "clocks hours apart": {"clock_offset_ms": 3 * 3_600_000},
    "drifting clocks": {"clock_offset_ms": 5, "clock_drift_ppm": 500},
    "a victim lacks a collective": {"lost_collective_ranks": [2], "sequence_numbers": False},
    "the culprit lacks a collective": {"lost_collective_ranks": [5], "sequence_numbers": False},
    "a late start": {"late_start_ranks": [1], "sequence_numbers": False},
    "no step markers": {"step_markers": False},
    "no group metadata": {"group_metadata": False},
    "old kernel names": {"old_kernel_names": True, "group_metadata": False},
    "shuffled names and stray files": {"shuffled_names": True, "stray_files": True},
    "a merged and compressed file": {"merged": True, "compression": "zstd"},
    "a victim's file is missing": {"missing_ranks": [0]},
    "a step table": {"kind": "csv"},
}


@pytest.mark.parametrize("condition", CONDITIONS)
def test_one_late_rank_is_named(run, condition):
    assert_only_rank_5_is_slow(*run(SLOW, recording=CONDITIONS[condition]))


@pytest.mark.parametrize(
    ("ranks", "steps", "kind"), [(4, 20, "kineto"), (128, 6, "kineto"), (1024, 100, "parquet")]
)
def test_nobody_is_named_in_a_healthy_job(run, ranks, steps, kind):
    _, diagnosis = run(ranks=ranks, steps=steps, layout=Layout(layers=2), recording={"kind": kind})
    assert (diagnosis.verdict, diagnosis.findings) == ("healthy", [])


def test_clocks_are_recovered(run):
    truth, diagnosis = run(SLOW, recording={"clock_offset_ms": 50, "clock_drift_ppm": 300})
    clocks = Lake().job(diagnosis.job).read("ranks").sort("rank")
    offsets, drifts = (clocks[name].to_numpy() for name in ("clock_offset_ns", "clock_drift_ppm"))
    assert offsets - offsets[0] == pytest.approx(truth.clock_offset_ns, abs=100_000)
    assert drifts - drifts[0] == pytest.approx(truth.clock_drift_ppm, abs=5)


@pytest.mark.parametrize("rank", [2, 5])
def test_a_truncated_file_is_used_with_a_warning(run, rank):
    _, diagnosis = run(SLOW, recording={"truncated_ranks": [rank]})
    assert (named(diagnosis), diagnosis.coverage.ranks_seen) == ([5], 8)
    assert f"rank-{rank}" in warned(diagnosis)


@pytest.mark.parametrize("layout", [Layout(), Layout(tensor=2)], ids=["ddp", "tensor"])
def test_nobody_else_is_blamed_when_the_culprits_file_is_missing(run, layout):
    _, diagnosis = run(SLOW, layout=layout, recording={"missing_ranks": [5]})
    assert diagnosis.coverage.missing_ranks == [5]
    assert diagnosis.verdict != "healthy"
    assert set(named(diagnosis)) <= {5}


@pytest.mark.parametrize(
    "layout", [Layout(tensor=4), Layout(tensor=2, pipeline=2)], ids=["tensor", "and pipeline"]
)
def test_a_rank_that_delays_its_tensor_group_is_named_alone(run, layout):
    assert_only_rank_5_is_slow(*run(SLOW, ranks=16, steps=12, layout=layout))


def test_two_culprits(run):
    assert named(run("slow_worker:ranks=1+5")[1]) == [1, 5]


def test_a_rank_that_turns_slow_midway(run):
    truth, diagnosis = run(f"{SLOW},first_step=112", first_step=100, steps=24)
    assert_only_rank_5_is_slow(truth, diagnosis)
    assert (diagnosis.findings[0].first_step, diagnosis.findings[0].last_step) == (112, 123)


def test_victims_with_slow_kernels_are_not_blamed(run):
    _, diagnosis = run("data_loading:ranks=5", noise=Noise(overlap_slowdown=0.3))
    assert [(each.cause, each.ranks) for each in diagnosis.findings] == [("data_loading", [5])]


@pytest.mark.parametrize("ranks", [8, 4])
def test_two_jobs_in_one_folder_are_not_merged(tmp_path, ranks):
    synth(tmp_path / "mixed", steps=5)
    later = Recording(start_ns=Recording.start_ns + 86_400 * 10**9)
    other = synth(tmp_path / "other", ranks=ranks, steps=5, recording=later, seed=1)
    for path in Path(other.path).iterdir():
        path.rename(tmp_path / "mixed" / f"other-{path.name}")
    with pytest.raises(InputError, match="jobs"):
        diagnose(tmp_path / "mixed")
