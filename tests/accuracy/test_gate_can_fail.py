"""The gate and its check, run on a diagnosis that is spoiled on purpose."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest

from benchmarks.accuracy import gate, hard, mutations
from benchmarks.accuracy.borderline import BORDERLINE_JOBS
from benchmarks.accuracy.cases import HELD_OUT_SEEDS, SETS, case_named
from benchmarks.accuracy.real_jobs import REAL_JOBS
from laggard.analysis.diagnosis import causes as real_causes
from laggard.analysis.diagnosis import diagnose as entry
from laggard.analysis.diagnosis import thresholds as real_thresholds

EXAMPLE = "gloo-slow-rank"
BUILT_TO_NOTICE = [
    ("hiccups-before-a-fault", "FALSE_ALARM_WITH_OTHER_EVIDENCE doubled"),
    ("long-slow-start", "LOOSE_END doubled"),
    ("slow-ranks-behind-a-loader", "OVERLAP_SLOWDOWN doubled"),
    ("stalls-without-a-pattern", "UNEXPLAINED_SLOWDOWN doubled"),
    ("one-loader-stalls-far-more", "FAR_MORE_SPIKES doubled"),
    ("seven-detector-reports", "FEWEST_OCCASIONS doubled"),
    ("throttled-in-a-pipeline", "EXTREMES_SPREAD doubled"),
    ("throttled-in-a-pipeline", "LOW_CLOCK doubled"),
    ("slow-group-of-unknown-size", "LARGEST_TENSOR_GROUP doubled"),
    ("slow-gpu-with-few-equal-shapes", "ENOUGH_COMPARED doubled"),
    ("uneven-input-to-one-encoder", "OTHER_SHAPES doubled"),
    ("brief-waits-outside-graphs", "LEAST_WAITING doubled"),
    ("op-log-with-gaps", "POOR_REPLAY doubled"),
    ("missed-all-reduce", "hang removed"),
]


@pytest.fixture
def settings(monkeypatch):
    """Thresholds and causes that filter the real diagnosis, which puts the example at 30%."""
    thresholds, causes = ModuleType("thresholds"), ModuleType("causes")
    vars(thresholds).update(NEAR=0.2, FAR=0.01, UNREAD=1)
    causes.CAUSES = tuple(map(ModuleType, ("slow_worker", "network")))
    real = entry.diagnose

    def filtered(job):
        found, least = real(job), max(thresholds.NEAR, thresholds.FAR)
        known = [cause.__name__ for cause in causes.CAUSES]
        kept = [f for f in found.findings if f.lost_fraction > least and f.cause in known]
        return replace(found, findings=kept)

    monkeypatch.setattr(entry, "diagnose", filtered)
    return thresholds, causes


@pytest.fixture
def private_pins(tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "PINS", tmp_path / "gate.txt")
    for command in (gate, mutations):
        monkeypatch.setattr(command, "prepare_worker", lambda: None)


def test_changes_that_move_no_answer_are_listed(settings, private_pins, tmp_path):
    thresholds, causes = settings
    gate.write_pins({})
    job = gate.load_job(EXAMPLE, tmp_path)
    missed = mutations.unnoticed(mutations.mutations(thresholds, causes), [job])
    assert [each.label for each in missed] == ["FAR doubled", "UNREAD doubled", "network removed"]
    assert (thresholds.NEAR, len(causes.CAUSES)) == (0.2, 2)


def test_only_the_last_digit_of_a_cost_may_differ():
    pinned = "straggling; slow_worker ranks 2 29.9%"
    assert gate.agree(pinned.replace("29.9", "30.0"), pinned)
    for old, new in (("29.9", "30.1"), ("ranks 2", "ranks 3"), ("%", "% [cost]")):
        assert not gate.agree(pinned.replace(old, new), pinned)


def test_a_search_pins_a_job_that_notices(settings, private_pins, monkeypatch):
    for module in settings:
        monkeypatch.setitem(sys.modules, f"laggard.analysis.diagnosis.{module.__name__}", module)
    monkeypatch.setattr(mutations, "_candidates", lambda: ["hard-10", EXAMPLE])
    gate.write_pins({})
    searches = ([], ["--search", "2"], [])
    assert [mutations.main(["--only", "NEAR", *search]) for search in searches] == [1, 0, 0]
    assert list(gate.read_pins()) == [EXAMPLE]


def test_changes_that_cancel_out_are_tried_alone(private_pins, monkeypatch):
    def load_job(name, cache):
        return SimpleNamespace(name=name, answer=lambda: str(thresholds.UP / thresholds.DOWN))

    thresholds = ModuleType("thresholds")
    vars(thresholds).update(UP=1, DOWN=1, UNREAD=1)
    monkeypatch.setitem(sys.modules, real_thresholds.__name__, thresholds)
    monkeypatch.setattr(gate, "load_job", load_job)
    gate.write_pins({"ratio": "1.0"})
    assert mutations.main(["--only", "UP", "DOWN"]) == 0
    assert mutations.main(["--only", "UP", "DOWN", "UNREAD"]) == 1


def test_a_misspelt_name_does_not_pass_as_noticed(private_pins, capsys):
    with pytest.raises(SystemExit):
        mutations.main(["--only", "LOOSE_END", "LOSE_END"])
    assert "is named LOSE_END\n" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "label"), BUILT_TO_NOTICE)
def test_a_borderline_job_notices_the_change_it_was_built_for(name, label, tmp_path):
    every = mutations.mutations(real_thresholds, real_causes)
    [change] = [each for each in every if each.label == label]
    job = gate.load_job(name, tmp_path)
    assert mutations.noticed_by(job, job.answer(), [change]) == [change]


def test_a_new_answer_fails_until_it_is_pinned(settings, private_pins, tmp_path):
    gate.write_pins({})
    cache = ["--cache", str(tmp_path)]
    assert [gate.main([*cache, *more]) for more in (["--add", EXAMPLE], [])] == [0, 0]
    settings[0].NEAR = 0.9
    assert [gate.main([*cache, *more]) for more in ([], ["--update"], [])] == [1, 0, 0]
    assert "cause, cost, culprit" in gate.read_pins()[EXAMPLE]


def test_the_gate_holds_every_real_job_and_hard_scenario_and_no_held_out_seed():
    names = gate.read_pins().keys()
    generated = [case_named(name) for name in names if name.startswith(tuple(SETS))]
    assert names >= REAL_JOBS.keys() | BORDERLINE_JOBS.keys()
    assert {case.scenario for case in generated} >= hard.SCENARIOS.keys()
    assert not any(case.job.seed in HELD_OUT_SEEDS for case in generated)
