from pathlib import Path

import pytest

import laggard
from support.barrier_tables import summary

EXAMPLE = Path(__file__).parents[3] / "data" / "gloo-slow-rank"


def test_the_example_names_its_slow_rank():
    diagnosis = laggard.diagnose(EXAMPLE)
    [finding] = diagnosis.findings
    assert (finding.cause, finding.ranks, finding.hosts) == ("slow_worker", [2], ["node-2"])
    assert finding.lost_fraction == pytest.approx(0.3, abs=0.03)
    assert diagnosis.replay_error < 0.02


def test_in_the_amd_job_rank_3_is_late_and_its_gpu_is_not_blamed(samples):
    diagnosis = laggard.diagnose(samples / "traces" / "kineto-amd-ddp-4rank-merged")

    assert summary(diagnosis) == [("host_stall", [3])]
    assert diagnosis.coverage.clock_uncertainty_ns < 25_000
    assert diagnosis.replay_error < 0.02
    exposed = laggard.sql(
        "SELECT sum(duration_ns), sum(exposed_ns) FROM collectives WHERE rank = 0"
    )
    assert [round(float(ns) / 1e6) for ns in exposed.row(0)] == [64, 41]
    assert laggard.sql(diagnosis.findings[0].sql).row(0)[:3] == (3, 15, 15)


def test_its_collectives_alone_show_the_rank_but_no_cause(samples):
    extract = samples / "traces" / "kineto-amd-ddp-4rank-merged" / "merged_nccl_only.json.gz"
    assert summary(laggard.diagnose(extract)) == [("unknown", [3])]


def test_one_step_of_dlrm_is_matched_but_inconclusive(samples):
    diagnosis = laggard.diagnose(samples / "traces" / "kineto-param-dlrm-8rank")

    assert (diagnosis.verdict, diagnosis.findings) == ("inconclusive", [])
    last = laggard.sql(
        "SELECT arg_min(rank, wait_ns), count(*) FROM collectives GROUP BY comm, seq ORDER BY "
        "max(start_ns)"
    )
    assert last.rows() == [(rank, 8) for rank in (7, 7, 7, 7, 7, 5, 5, 4)]


def test_thinned_traces_match_only_kernels_that_overlap(samples):
    diagnosis = laggard.diagnose(samples / "traces" / "kineto-hta-sampled-2rank")

    assert (diagnosis.verdict, diagnosis.findings) == ("inconclusive", [])
    assert diagnosis.coverage.missing_ranks == list(range(2, 128))
    overlaps = laggard.sql(
        "SELECT max(start_ns) < min(start_ns + duration_ns) FROM collectives WHERE seq NOT NULL "
        "GROUP BY comm, seq"
    )
    assert overlaps.to_series().to_list() == [True] * 5


def test_every_single_rank_file_is_stored_whole_and_inconclusive(samples):
    from support.chrome_events import read_path

    files = sorted((samples / "traces").glob("kineto-*singles/*.gz"))
    assert len(files) == 14
    for path in files:
        diagnosis = laggard.diagnose(path)
        [trace], _ = read_path(path)
        assert diagnosis.verdict == "inconclusive"
        assert laggard.Lake().job(diagnosis.job).read("events").height == len(trace.spans.kind)
