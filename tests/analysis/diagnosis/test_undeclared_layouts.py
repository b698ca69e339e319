"""What a step table shows of a layout, an input or a loader that none of its columns describes."""

import numpy as np
import pytest

import laggard
from laggard.analysis.replay import windows
from laggard.api.synth import Layout, Recording, synth
from support.barrier_tables import diagnose_table, summary
from support.lockstep import noisy_work

RANK = np.arange(32)
HOSTS = {"host": np.array([f"node{rank // 8}" for rank in RANK])}
# Milliseconds of waiting beside 100 of work.
TRANSFERS, BUBBLE = 25, 50


def diagnose_slower(folder, slow, wait, *, by=1.3, steps=slice(None), extra=HOSTS):
    work = noisy_work(120, len(RANK))
    work[steps, slow] *= by
    diagnosis = diagnose_table(folder, compute=work, transfer_ms=wait, extra=extra)
    [finding] = diagnosis.findings
    assert finding.ranks == RANK[slow].tolist()
    return finding


@pytest.mark.parametrize(
    ("slow", "wait"),
    [
        pytest.param(RANK >= 16, TRANSFERS, id="a block of two hosts"),
        pytest.param(RANK % 4 == 1, TRANSFERS, id="a stride"),
        pytest.param(RANK // 2 % 4 == 3, TRANSFERS, id="a stride of pairs"),
        pytest.param(RANK >= 24, BUBBLE, id="the last host, in a bubble"),
        pytest.param((RANK < 8) | (RANK >= 24), BUBBLE, id="both ends, in a bubble"),
        pytest.param(RANK >= 8, BUBBLE, id="all but a light first stage"),
    ],
)
@pytest.mark.parametrize("by", [1.3, 2.5])
@pytest.mark.parametrize("extra", [HOSTS, None], ids=["hosts", "no hosts"])
def test_ranks_along_the_lines_of_a_layout_are_not_called_slow(tmp_path, slow, wait, by, extra):
    finding = diagnose_slower(tmp_path, slow, wait, by=by, extra=extra)
    assert (finding.cause, finding.confidence) == ("unknown", "likely")
    assert "stage column" in finding.action
    assert "slow machines" in " ".join(finding.evidence)


@pytest.mark.parametrize(
    ("slow", "wait"),
    [
        pytest.param(RANK >= 24, TRANSFERS, id="the last host"),
        pytest.param(RANK // 8 == 1, BUBBLE, id="a host in the middle"),
        pytest.param(RANK >= 8, TRANSFERS, id="most ranks"),
        pytest.param(RANK % 16 == 3, TRANSFERS, id="two ranks a stride apart"),
        pytest.param(np.isin(RANK, [2, 11, 12, 29]), BUBBLE, id="scattered ranks"),
        pytest.param(RANK == 31, BUBBLE, id="the last rank"),
    ],
)
@pytest.mark.parametrize("extra", [HOSTS, None], ids=["hosts", "no hosts"])
def test_slow_machines_are_still_called_slow(tmp_path, slow, wait, extra):
    assert diagnose_slower(tmp_path, slow, wait, extra=extra).cause == "slow_worker"


@pytest.mark.parametrize("steps", [slice(15, None), slice(75)])
@pytest.mark.parametrize("window_steps", [40, 120])
def test_a_block_that_starts_or_stops_being_slow_is_no_stage(
    tmp_path, monkeypatch, steps, window_steps
):
    monkeypatch.setattr(windows, "_MOST_STEPS", window_steps)
    assert diagnose_slower(tmp_path, RANK >= 16, BUBBLE, steps=steps).cause == "slow_worker"


def test_waiting_for_a_later_rank_is_no_bubble(tmp_path):
    work = noisy_work(120, len(RANK)) * np.where(RANK >= 24, 1.3, 1)
    loading = np.where(RANK == 3, 80.0, 0.0) * np.ones_like(work)
    diagnosis = diagnose_table(tmp_path, compute=work, dataload=loading, extra=HOSTS)
    assert summary(diagnosis) == [("data_loading", [3]), ("slow_worker", RANK[24:].tolist())]


@pytest.mark.parametrize(("stages", "size"), [(2, 0.3), (2, 1.0), (4, 0.6)])
def test_the_range_of_an_undeclared_stage_holds_what_even_stages_save(tmp_path, stages, size):
    truth = synth(
        tmp_path / "job",
        ranks=16,
        steps=40,
        layout=Layout(pipeline=stages, microbatches=2 * stages),
        faults=[f"loss_layer:size={size}"],
        recording=Recording(kind="parquet", columns=["host", "compute_time", "wait_time"]),
    )
    [finding] = laggard.diagnose(tmp_path / "job").findings
    low, high = finding.lost_fraction_range
    assert finding.cause == "unknown"
    assert low < truth.faults[0].lost_fraction < high


@pytest.mark.parametrize("group", [2, 8])
def test_compute_that_neighbours_share_follows_their_input(tmp_path, group):
    even = noisy_work(200, 32, noise=0.003, spread=0.005)
    sizes = np.random.default_rng(1).normal(1, 0.045, (200, 32 // group))
    work = even * np.repeat(sizes / sizes.mean(axis=1, keepdims=True), group, axis=1)

    [finding] = diagnose_table(tmp_path, compute=work).findings

    assert (finding.cause, finding.confidence) == ("sequence_imbalance", "likely")
    saved = 1 - (even.max(axis=1) + 10).sum() / (work.max(axis=1) + 10).sum()
    # The replay also evens out each GPU's own noise, which adds a little to so small a cost.
    assert finding.lost_fraction == pytest.approx(saved, abs=0.005)


def test_noise_that_is_each_ranks_own_costs_what_it_adds_to_the_median(tmp_path):
    work = np.random.default_rng(1).normal(100, 12, (300, 4))
    [finding] = diagnose_table(tmp_path, compute=work).findings
    assert finding.cause == "jitter"
    assert finding.lost_fraction == pytest.approx(1 - 110 / (work.max(axis=1) + 10).mean(), rel=0.1)


def test_even_input_leaves_the_gpus_as_different_as_they_were(tmp_path):
    speed = np.linspace(0.985, 1.015, 16)
    sizes = np.random.default_rng(1).normal(1, 0.04, (400, 16))
    sizes /= sizes.mean(axis=1, keepdims=True)
    work, tokens = 100 * speed * sizes, {"tokens": (4096 * sizes).astype(int)}
    [finding] = diagnose_table(tmp_path, compute=work, extra=tokens).findings
    saved = 1 - (100 * speed.max() + 10) / (work.max(axis=1) + 10).mean()
    assert finding.lost_fraction == pytest.approx(saved, rel=0.1)


def diagnose_loading(folder, *, moves_its_step, moves_the_next=0.0, spread=1.0):
    """All ranks load for 7% of a step. Compute takes up what the steps do not show."""
    change = np.random.default_rng(1).normal(0, spread, (200, 1)) * np.ones(8)
    made_up = (moves_its_step - 1) * change + moves_the_next * np.roll(change, 1, axis=0)
    return diagnose_table(folder, compute=noisy_work(200, 8) + made_up, dataload=8 + change)


def test_slight_loading_that_moves_the_step_one_for_one_is_a_finding(tmp_path):
    diagnosis = diagnose_loading(tmp_path, moves_its_step=1)
    assert summary(diagnosis) == [("data_loading", [])]
    assert diagnosis.lost_fraction == pytest.approx(8 / 119, rel=0.1)


@pytest.mark.parametrize(
    "how",
    [
        pytest.param({"moves_its_step": 0}, id="behind queued work"),
        pytest.param({"moves_its_step": 1, "moves_the_next": -1}, id="made up in the next step"),
        pytest.param({"moves_its_step": 3}, id="larger batches also compute for longer"),
        pytest.param({"moves_its_step": 1, "spread": 0}, id="too steady to tell"),
    ],
)
def test_slight_loading_that_may_overlap_is_only_a_suspect(tmp_path, how):
    diagnosis = diagnose_loading(tmp_path, **how)
    assert diagnosis.verdict == "healthy"
    assert [suspect.cause for suspect in diagnosis.suspects] == ["data_loading"]
