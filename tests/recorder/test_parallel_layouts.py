"""Unchanged gloo jobs in each layout: only the slow rank shows work, and its peers show waiting."""

from statistics import median

import pytest

pytest.importorskip("torch")

import laggard
from benchmarks.unchanged_jobs.jobs import LAYOUTS, Job, run
from support.recordings import rows, seconds

SLOW, STEPS, EXTRA_S = 1, 12, 0.45
PLAIN = [name for name in LAYOUTS if name not in ("transformers", "lightning", "deepspeed")]
OFF = {"LAGGARD_DISABLE": "1"}


def slow(layout, **more):
    return Job(layout, "slow", SLOW, steps=STEPS, layer_s=0.002, factor=26, **more)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    plan = {layout: slow(layout) for layout in PLAIN}
    for layout in ("ddp", "pipeline_fsdp2", "compiled_dtensor"):
        plan[f"{layout}-off"] = Job(layout, steps=STEPS, layer_s=0, environment=OFF)
    plan["pipeline-fixed"] = Job("pipeline", steps=STEPS, layer_s=0.002)
    plan["partly"] = Job("fsdp2_dtensor", steps=STEPS, layer_s=0, unrecorded=(2,))
    return run(plan, tmp_path_factory.mktemp("layouts"))


def typical(folder, rank, part):
    return median(seconds(row, part) for row in rows(folder, rank)[1:])


@pytest.mark.parametrize("layout", PLAIN)
def test_every_step_is_recorded_and_the_delay_is_the_slow_rank_s_alone(recorded, layout):
    outcome = recorded[layout]
    assert outcome.exit_codes == [0] * LAYOUTS[layout]
    for rank in range(LAYOUTS[layout]):
        found = rows(outcome.folder, rank)
        assert [int(row["step"]) for row in found] == list(range(STEPS))
        assert [row["unmeasured"] for row in found] == ["warming up"] + [""] * (STEPS - 1)
        assert {row["host"] for row in found} == {f"node-{rank}"}
        if rank != SLOW:
            own, late = (typical(outcome.folder, r, "compute") for r in (rank, SLOW))
            assert late - own > EXTRA_S / 2
            assert typical(outcome.folder, rank, "wait") > EXTRA_S / 2


@pytest.mark.parametrize("layout", [name for name in PLAIN if name != "pipeline"])
def test_diagnose_names_the_slow_rank_and_its_host(recorded, layout):
    finding = laggard.diagnose(recorded[layout].folder).findings[0]
    assert (finding.cause, finding.ranks, finding.hosts) == ("slow_worker", [SLOW], ["node-1"])


def test_a_pipeline_s_stages_and_microbatches_are_found(recorded):
    for layout, stages in (("pipeline", "0123"), ("pipeline_fsdp2", "0101")):
        found = [rows(recorded[layout].folder, rank)[0] for rank in range(4)]
        assert [(row["stage"], row["microbatches"]) for row in found] == [(s, "4") for s in stages]
    assert laggard.diagnose(recorded["pipeline"].folder).findings[0].stage == 1


def test_whatif_foretells_the_gain_of_fixing_a_pipeline_s_slow_rank(recorded):
    before, after = (median(recorded[name].times[0]) for name in ("pipeline", "pipeline-fixed"))
    foretold = laggard.whatif(recorded["pipeline"].folder, fixes=[f"rank={SLOW}"]).fixed_gain
    # The two runs may share the machine with different loads.
    assert foretold == pytest.approx(1 - after / before, rel=0.3)


def test_waits_are_told_apart_by_process_group(recorded):
    laggard.ingest(recorded["fsdp2_dtensor"].folder, job="mesh")
    waits = laggard.sql(
        "SELECT rank, ranks, median(comm_ns) / 1e9 FROM group_waits JOIN process_groups "
        "USING (job, comm) WHERE job = 'mesh' GROUP BY ALL"
    ).rows()
    longest = {rank: members for rank, members, _ in sorted(waits, key=lambda row: row[2])}
    assert {tuple(members) for _, members, _ in waits} == {(0, 1), (2, 3), (0, 2), (1, 3)}
    # Rank 0 shares a tensor-parallel group with the slow rank.
    assert longest[0] == [0, 1]
    unaccounted = laggard.sql(
        "SELECT max(abs(steps.comm_ns - total)) FROM steps JOIN (SELECT rank, step, sum(comm_ns) "
        "AS total FROM group_waits GROUP BY ALL) USING (rank, step)"
    )
    assert unaccounted.item() < 10_000


@pytest.mark.parametrize("layout", ["ddp", "pipeline_fsdp2", "compiled_dtensor"])
def test_losses_equal_those_without_the_recorder_bit_for_bit(recorded, layout):
    off = recorded[f"{layout}-off"]
    assert len(set(off.losses[1])) == STEPS
    assert recorded[layout].losses == off.losses
    assert not off.folder.exists()


def test_a_rank_without_the_recorder_holds_nobody_up(recorded):
    partly = recorded["partly"]
    assert partly.losses == recorded["fsdp2_dtensor"].losses
    assert [len(rows(partly.folder, rank)) for rank in range(4)] == [STEPS, STEPS, 0, STEPS]
