"""The accuracy benchmark covers what it claims to, and fails wrong answers."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.accuracy import cases, summary
from benchmarks.accuracy.plot import detection_svg
from benchmarks.accuracy.scoring import Mark, invented_causes, mark_faults, wrongly_named
from benchmarks.accuracy.trials import Trial
from laggard.analysis.diagnosis.results import Coverage, Diagnosis, Finding
from laggard.api.synth import Layout, Recording, synth
from laggard.simulate.synthetic.spec import CAUSES


def planted(folder, *faults):
    layout = Layout(pipeline=2, expert=2)
    return synth(folder / "job", layout=layout, faults=faults, recording=Recording(kind="csv"))


def finding(cause, cost, ranks=(), stage=None):
    unread = dict.fromkeys(
        ["first_step", "last_step", "lost_gpu_hours", "evidence", "sql", "action"]
    )
    return Finding(
        cause=cause, ranks=ranks, stage=stage, lost_fraction=cost, pattern="persistent", **unread
    )


def diagnosis(*findings):
    coverage = Coverage(ranks_seen=8, missing_ranks=[], warnings=[], world_size=8)
    return Diagnosis(
        job="job", verdict="straggling", slowdown=1, steps=20, coverage=coverage, findings=findings
    )


def marks(truth, *findings):
    (mark,) = mark_faults(truth, diagnosis(*findings))
    return mark.culprit, mark.named_cause, mark.priced


@pytest.mark.parametrize(
    ("cause", "ranks", "factor", "expected"),
    [
        ("slow_worker", [1, 6], 1.09, (True, True, True)),
        ("slow_worker", [1, 6], 0.89, (True, True, False)),
        ("unknown", [1, 6], 1, (True, False, True)),
        ("slow_worker", [1], 1, (False, True, True)),
        ("slow_worker", [1, 2, 6], 1, (False, True, True)),
        ("slow_worker", [2], 1, (False, False, False)),
    ],
)
def test_culprit_cause_and_cost_are_marked_apart(tmp_path, cause, ranks, factor, expected):
    truth = planted(tmp_path, "slow_worker:ranks=1+6")
    cost = truth.faults[0].lost_fraction * factor
    assert marks(truth, finding(cause, cost, ranks)) == expected


def test_a_fault_without_a_culprit_must_still_be_found_and_placed(tmp_path):
    truth = planted(tmp_path, "stage_imbalance:stage=0,size=1")
    right = finding("stage_imbalance", truth.faults[0].lost_fraction, stage=0)
    assert marks(truth, right) == (True, True, True)
    assert marks(truth) == (False, False, False)
    assert not marks(truth, replace(right, stage=1))[0]
    assert not marks(truth, right, finding("slow_worker", 0.1, [0]))[0]
    assert not mark_faults(truth, None)[0].culprit
    assert invented_causes(truth, diagnosis(right, finding("network", 0.1))) == ["network"]


def test_one_faults_finding_earns_nothing_for_another(tmp_path):
    truth = planted(tmp_path, "host_stall:ranks=1", "gc_pause")
    found = diagnosis(finding("host_stall", 0.1, [1]))
    assert [mark.culprit for mark in mark_faults(truth, found)] == [True, False]


@pytest.mark.parametrize(
    ("action", "right"), [("ranks 1 and 5", True), ("ranks 1 and 50", False), ("the fabric", False)]
)
def test_a_slow_link_must_be_named(tmp_path, action, right):
    truth = planted(tmp_path, "network:dimension=pipeline,ranks=1+5,size=9")
    found = replace(finding("network", 0.1), evidence=[], action=f"Check {action}.")
    assert marks(truth, found)[:2] == (right, True)


def test_a_busy_experts_gpu_must_not_be_blamed(tmp_path):
    truth = planted(tmp_path, "busy_expert:ranks=1")
    assert wrongly_named(truth, diagnosis(finding("unknown", 0.1, [1, 3]))) == []
    assert wrongly_named(truth, diagnosis(finding("slow_worker", 0.1, [1, 3]))) == [1, 3]


def test_a_thousand_seeds_cover_every_cause_layout_size_and_input():
    assert cases.TUNING_SEEDS.stop <= cases.HELD_OUT_SEEDS.start
    jobs = [cases.make_case(seed) for seed in cases.TUNING_SEEDS[:1000]]
    for traced in (True, False):
        some = [case for case in jobs if (case.recording.kind == "kineto") == traced]
        assert {case.layout for case in some} == set(cases.LAYOUTS)
        assert {8, 4096} <= {case.job.ranks for case in some}
        causes = {fault.cause for case in some for fault in case.job.faults}
        assert causes | {"busy_expert"} == set(CAUSES)
    assert sum(case.scenario == "healthy" for case in jobs) > 180


def test_rates_and_the_plot_count_the_right_faults():
    faulty = replace(cases.make_case(0), scenario="network")
    healthy = replace(faulty, scenario="healthy")
    trials = [
        Trial(faulty, [Mark("network", cost, right, right, False)], [], [], "", "", False, 0)
        for cost, right in [(0.02, False), (0.06, False), (0.2, True), (0.21, True), (0.3, True)]
    ]
    trials += [Trial(healthy, [], named, [], "", "", False, 0) for named in ([], [3])]
    assert "| all | 75.0% (3/4) | 75.0% (3/4) | 0.0% (0/4) | 50.0% (1/2) |" in summary.tables(
        trials
    )
    assert [bool(trial.errors) for trial in trials] == [False, *[True] * 4, False, True]
    line = ElementTree.fromstring(detection_svg(trials)).find("{*}polyline").get("points")
    heights = [point.split(",")[1] for point in line.split()]
    assert heights == ["330.0", "330.0", "64.0", "64.0"]
