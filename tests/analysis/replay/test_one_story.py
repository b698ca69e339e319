"""`diagnose`, `whatif` and `advise` give one figure for one fault."""

import numpy as np
import polars as pl
import pytest

import laggard
from laggard import Layout, Recording
from support.barrier_tables import barrier_table
from support.cli import laggard as run
from support.lockstep import noisy_work


@pytest.mark.parametrize("kind", ["kineto", "parquet"])
@pytest.mark.parametrize("cause", ["slow_worker", "data_loading"])
def test_one_fault_has_one_price(tmp_path, cause, kind):
    fault, recording = f"{cause}:ranks=5,first_step=6", Recording(kind=kind)
    job = laggard.synth(tmp_path / "job", steps=16, faults=[fault], recording=recording).path
    [finding] = laggard.diagnose(job).findings
    cost = pytest.approx(finding.lost_fraction)

    advice = laggard.advise(job)
    assert advice.lost_fraction == advice.options[0].gain == cost
    assert advice.options[0].action == finding.action
    for fix in ("rank=5", f"cause={cause}"):
        result = laggard.whatif(job, fixes=[fix])
        assert (result.lost_fraction, result.fixed_gain, result.warnings) == (cost, cost, [])
        assert result.fixed_gain_range == pytest.approx(finding.lost_fraction_range)


def test_a_hidden_fault_leads_with_its_cost_and_says_what_hides_it(tmp_path):
    work, loading = np.full((50, 8), 100.0), np.zeros((50, 8))
    work[:, 1], loading[:, 5] = 150, 30
    table = barrier_table(tmp_path / "t.parquet", compute=work, dataload=loading)

    advice, fixed = laggard.advise(table), laggard.whatif(table, fixes=["rank=5"])

    loader = advice.options[1]
    assert (loader.hidden, loader.gain, fixed.fixed_gain) == (True, 0, 0)
    assert loader.lost_fraction == pytest.approx(30 / 160)
    assert "hides it" in fixed.warnings[0]
    said = " ".join(run("advise", table).stdout.split())
    assert said.startswith("The job loses 31.2% of its time.")
    assert "costs 18.8% of the time, but another finding hides it" in said
    assert run("whatif", table).stdout.startswith("Lost      31.2% of the time")
    assert laggard.whatif(table, fixes=["rank=5", "rank=1"]).fixed_gain == pytest.approx(50 / 160)


def test_a_host_that_was_replaced_is_fixed_in_its_own_attempt(tmp_path):
    work = noisy_work(80, 4)
    work[:40, 2] *= 1.5
    hosts = np.tile(np.array(["a", "b", "spare", "d"]), (80, 1))
    hosts[:40, 2] = "bad"
    table = barrier_table(tmp_path / "t.parquet", compute=work, extra={"host": hosts})
    [finding] = laggard.diagnose(table).findings

    assert finding.hosts == ["bad"]
    assert laggard.whatif(table, fixes=["host=bad"]).fixed_gain == pytest.approx(
        finding.lost_fraction
    )
    assert laggard.whatif(table, fixes=["host=spare"]).fixed_gain == pytest.approx(0, abs=0.002)
    assert laggard.advise(table).options[0].gain == pytest.approx(finding.lost_fraction)


def profiled_run(folder, faults, **settings):
    """A step table of 30 steps, and a profile of its first 6."""
    table = Recording(kind="parquet")
    truth = laggard.synth(folder / "steps", steps=30, faults=faults, recording=table, **settings)
    laggard.synth(folder / "traces", steps=6, faults=faults, **settings)
    for path in folder.glob("*.truth.json"):
        path.unlink()
    return truth


def test_a_profile_prices_the_table_beside_it(tmp_path):
    layout = Layout(pipeline=4, microbatches=4)
    truth = profiled_run(tmp_path / "run", ["slow_worker:ranks=0,size=0.8"], layout=layout)

    [finding] = laggard.diagnose(tmp_path / "run").findings

    low, high = finding.lost_fraction_range
    assert finding.lost_fraction == pytest.approx(truth.faults[0].lost_fraction, rel=0.07)
    assert high - low < 0.4 * finding.lost_fraction


def test_a_finding_that_only_the_profile_shows_is_advised_on_and_fixed(tmp_path):
    profiled_run(tmp_path / "run", ["slow_worker:ranks=3"])
    table = tmp_path / "run" / "steps" / "steps.parquet"
    pl.read_parquet(table).select("step", "rank", "step_time_us", "timestamp").write_parquet(table)
    [finding] = laggard.diagnose(tmp_path / "run").findings

    best = laggard.advise(tmp_path / "run").options[0]

    assert (best.mitigation, best.ranks) == ("replace_node", [3])
    assert best.gain == pytest.approx(finding.lost_fraction)
    fixed = laggard.whatif(tmp_path / "run", fixes=["rank=3"])
    assert fixed.fixed_gain == pytest.approx(finding.lost_fraction)
