"""The accuracy benchmark covers what it claims to, and fails wrong answers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks.accuracy import cache, cases, hard, summary
from benchmarks.accuracy.plot import detection_svg
from benchmarks.accuracy.scoring import Mark, invented_causes, mark_faults, wrongly_blamed
from benchmarks.accuracy.trials import Trial, run_trial
from laggard.analysis.diagnosis.results import Coverage, Diagnosis, Finding
from laggard.api.synth import Layout, Recording, synth
from laggard.simulate.synthetic.spec import CAUSES


def planted(folder, *faults):
    layout = Layout(pipeline=2, expert=2)
    return synth(folder / "job", layout=layout, faults=faults, recording=Recording(kind="csv"))


def finding(cause, cost, ranks=(), stage=None):
    unread = dict.fromkeys(["first_step", "last_step", "lost_gpu_hours", "sql"])
    unread |= {"evidence": [], "action": ""}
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


def test_a_slow_link_may_be_named_by_its_ranks_alone(tmp_path):
    truth = planted(tmp_path, "network:dimension=pipeline,ranks=1+5,size=9")
    found = [replace(finding("network", 0.1), involved_ranks=ends) for ends in ([1, 5], [1, 2, 5])]
    assert [marks(truth, each)[0] for each in found] == [True, False]


@pytest.mark.parametrize(
    ("fault", "ranks"),
    [("busy_expert:ranks=1", [1, 3]), ("mixed_hardware:ranks=2", [2]), ("host_stall:ranks=2", [2])],
)
def test_a_sound_machine_may_be_named_but_not_called_slow(tmp_path, fault, ranks):
    truth = planted(tmp_path, fault)
    right, wrong = (finding(c, 0.1, ranks) for c in (truth.faults[0].finding_cause, "slow_worker"))
    assert marks(truth, right)[:2] == (True, True)
    assert wrongly_blamed(truth, diagnosis(right, wrong)) == [wrong]


def test_a_spare_must_not_inherit_blame(tmp_path):
    recording = Recording(kind="csv", restart_step=10, replaced_ranks=[1])
    truth = synth(tmp_path / "job", faults=["throttling:ranks=1,last_step=9"], recording=recording)
    old, spare, nameless = (
        replace(finding("slow_worker", 0.1, [1]), hosts=hosts)
        for hosts in (["gpu-0000"], ["spare-0000"], [])
    )
    assert [marks(truth, each)[0] for each in (old, spare, nameless)] == [True, False, False]
    assert wrongly_blamed(truth, diagnosis(old, spare, nameless)) == [spare]


@pytest.mark.parametrize(
    ("factors", "inside", "width"), [((0.9, 1.2), True, 0.3), ((1.01, 1.5), False, 0.49)]
)
def test_a_range_must_hold_the_true_cost(tmp_path, factors, inside, width):
    truth = planted(tmp_path, "slow_worker:ranks=1")
    cost = truth.faults[0].lost_fraction
    bare = finding("slow_worker", cost, [1])
    ranged = replace(bare, lost_fraction_range=[cost * factor for factor in factors])
    [mark], [without] = (mark_faults(truth, diagnosis(each)) for each in (ranged, bare))
    assert (mark.in_range, mark.range_width) == (inside, pytest.approx(width))
    assert (without.in_range, without.range_width) == (False, None)


def test_the_sets_cover_every_cause_layout_size_and_input():
    assert cases.TUNING_SEEDS.stop <= cases.HELD_OUT_SEEDS.start
    ordinary, tricky = ([make(seed) for seed in range(1000)] for make in cases.SETS.values())
    for traced in (True, False):
        some = [case for case in ordinary if (case.recording.kind == "kineto") == traced]
        assert {case.layout for case in some} == set(cases.LAYOUTS)
        assert {8, 4096} <= {case.job.ranks for case in some}
    assert sum(case.scenario == "healthy" for case in ordinary) > 180
    assert {case.scenario for case in tricky} == set(hard.SCENARIOS)
    assert {fault.cause for case in ordinary + tricky for fault in case.job.faults} == set(CAUSES)


def test_rates_and_the_plot_count_the_right_faults():
    case = cases.case_named("ordinary-0")
    trials = [
        Trial(case, "straggling", [Mark("network", cost, right, right, False, right, cost)])
        for cost, right in [(0.02, False), (0.06, False), (0.2, True), (0.21, True), (0.3, True)]
    ]
    trials += [
        Trial(case, "healthy", healthy=True),
        Trial(case, "straggling", wrong_blames=["likely"], healthy=True),
        Trial(case, "healthy", sick=True),
        Trial(case, "inconclusive", wrong_blames=["confirmed"], sick=True),
    ]
    counts = [(rate.hits, rate.total) for rate in summary.rates(trials).values()]
    assert counts == [
        (3, 4),
        (3, 4),
        (0, 4),
        (3, 4),
        (2, 9),
        (1, 9),
        (1, 2),
        (1, 2),
        (1, 9),
        (0, 9),
    ]
    assert summary.median_range_width(trials) == pytest.approx(0.205)
    assert "| all | 75.0% (3/4) | 75.0% (3/4) | 0.0% (0/4) |" in summary.tables(trials)
    assert [n for n, trial in enumerate(trials) if not trial.errors] == [0, 5]
    line = ElementTree.fromstring(detection_svg(trials)).find("{*}polyline").get("points")
    heights = [point.split(",")[1] for point in line.split()]
    assert heights == ["330.0", "330.0", "64.0", "64.0"]


def test_a_cached_job_is_generated_once_and_again_on_request(tmp_path, monkeypatch):
    generated = []
    monkeypatch.setattr(cache, "synth", lambda *a, **k: generated.append(synth(*a, **k)))
    case = cases.case_named("hard-12")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run_trial, [case] * 2, [tmp_path] * 2)
    assert len(generated) == 1
    rebuilt = run_trial(case, tmp_path, rebuild=True)
    assert len(generated) == 2
    assert not first.failed
    assert first.marks == second.marks == rebuilt.marks != []
