"""Every allocated GPU-hour lands in exactly one place."""

import dataclasses
import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from laggard.analysis.diagnosis.results import Coverage, Diagnosis
from laggard.analysis.goodput import goodput
from laggard.errors import InputError, UsageError
from laggard.lake import Lake
from laggard.lake.info import JobInfo
from support.lakes import put, rows
from support.telemetry import T0, S, finding, load, save

# One GPU for one of these is a GPU-hour, so the expected figures are the numbers in the rows.
H = 3600 * S
COLUMNS = "step rank start_ns step_ns work_ns wait_ns compute_ns dataload_ns checkpoint_ns tokens"


def steps(*runs, dated=True):
    """Each run is (step, start, per-rank (step, work, wait, compute, load, save)), in hours."""
    table = [
        (step, rank, T0 * S + at * H if dated else None, *(hours * H for hours in parts), 100)
        for step, at, ranks in runs
        for rank, parts in enumerate(ranks)
    ]
    return rows(COLUMNS, *table)


def job_of(kept, world=2, source="step_table", lake=None, **tables):
    count = kept["step"].n_unique()
    info = JobInfo(source, world, kept["rank"].n_unique(), count, measured=("comm_ns",))
    ranks = rows("rank host gpu", (0, "n1", 0), (1, "n1", 1))
    return put(lake or Lake(), "run", info, steps=kept, ranks=ranks, **tables)


def divided(job, *findings, price=None):
    coverage = Coverage(ranks_seen=2, missing_ranks=[], warnings=[], world_size=2)
    verdict = {"verdict": "healthy", "slowdown": 1, "steps": 1, "coverage": coverage}
    result = goodput(job, Diagnosis(job="run", findings=list(findings), **verdict), price)
    assert sum(result.gpu_hours.values()) == result.allocated_gpu_hours
    assert min(result.gpu_hours.values()) >= 0
    return result


def spent(result):
    return {name: round(hours, 6) for name, hours in result.gpu_hours.items() if hours > 1e-9}


PLAIN = [(1, 1, 0, 1, 0, 0)] * 2


@pytest.mark.parametrize("dated", [True, False])
def test_the_parts_of_a_step(dated):
    result = divided(job_of(steps((0, 0, [(20, 17, 1, 10, 4, 2)] * 2), dated=dated)), price=2)
    assert spent(result) == {
        "productive": 20,
        "communication": 6,
        "bubbles": 2,
        "data_loading": 8,
        "checkpoint": 4,
    }
    assert (result.goodput, result.allocated_cost, result.cost["checkpoint"]) == (0.5, 80, 8)
    assert (result.useful_steps_per_hour, result.tokens_per_hour) == (0.05, 10)
    assert (result.reported_utilization, result.energy_kwh) == (None, None)


@pytest.mark.parametrize(
    ("cause", "late", "expected"),
    [
        ("slow_worker", (10, 9, 0, 9, 0, 0), {"slow_worker": 8}),
        ("data_loading", (10, 9, 0, 5, 4, 0), {"data_loading": 8}),
        ("host_stall", (10, 9, 0, 5, 0, 0), {"host_stall": 8}),
    ],
)
def test_a_straggler_costs_its_own_extra_time_and_its_peers_wait(cause, late, expected):
    job = job_of(steps((0, 0, [(10, 5, 4, 5, 0, 0), late])))
    result = divided(job, finding(cause, ranks=[1], lost_fraction=0.4))
    assert spent(result) == {"productive": 10, "communication": 2} | expected


def test_a_checkpoint_that_is_also_a_finding_counts_once():
    job = job_of(steps((0, 0, [(10, 9, 0, 5, 0, 4)] * 2)))
    result = divided(job, finding("checkpoint", ranks=[], lost_fraction=0.4))
    assert spent(result) == {"productive": 10, "communication": 2, "checkpoint": 8}


def test_missing_ranks_and_steps_between_profiles_are_unobserved():
    result = divided(job_of(steps((0, 0, PLAIN), (50, 9, PLAIN)), world=3))
    assert spent(result) == {"productive": 4, "unobserved": 26}
    assert result.observed_goodput == 1


def restarted():
    """Step 1 ran at hour 1 and was lost; it ran again at hour 5."""
    kept = steps((0, 0, PLAIN), (1, 5, PLAIN), (2, 6, PLAIN))
    return job_of(kept, redone_steps=steps((1, 1, PLAIN)))


def test_a_rollback_shows_without_a_scheduler():
    result = divided(restarted())
    assert spent(result) == {"productive": 6, "redone_steps": 2, "restarts": 6}
    assert (result.restarts, result.allocation, result.node_replacements) == (1, "recording", None)


def sacct(folder, *attempts, **options):
    lines = [
        f"{job}|train|{T0 + start * 3600}|{'Unknown' if end is None else T0 + end * 3600}|{hosts}"
        "|gres/gpu=2|RUNNING\n"
        for job, start, end, hosts in attempts
    ]
    header = "JobID|JobName|Start|End|NodeList|AllocTRES|State\n"
    load(save(folder, header + "".join(lines)), **options)


@pytest.mark.parametrize("tie", [None, "run"])
def test_time_in_the_queue_between_attempts_is_not_allocated(tmp_path, tie):
    job = restarted()
    sacct(tmp_path, (7, -2, 3, "n0"), (7, 4, 8, "n1.lan"), (8, -9, 9, "n5"), job=tie)
    result = divided(job)
    assert spent(result) == {
        "productive": 6,
        "startup": 4,
        "restarts": 4,
        "redone_steps": 2,
        "unobserved": 2,
    }
    assert (result.allocation, result.restarts, result.node_replacements) == ("slurm", 1, 1)


def test_a_resubmission_that_loses_no_step_is_still_a_restart(tmp_path):
    job = job_of(steps((0, 0, PLAIN), (1, 4, PLAIN)))
    sacct(tmp_path, (7, 0, 2, "n1"), (9, 3, None, "n1"), job="run")
    assert spent(divided(job)) == {"productive": 4, "restarts": 4}


def test_pods_of_one_workload_add_up_and_an_agent_on_the_same_host_does_not(tmp_path):
    def pod(name, owner, gpus, start):
        evicted = [{"lastTransitionTime": "2026-05-28T22:26:40Z"}]
        container = {"resources": {"limits": {"nvidia.com/gpu": gpus}}}
        return {
            "kind": "Pod",
            "metadata": {"name": name, "ownerReferences": [{"name": owner}]},
            "spec": {"nodeName": "n1", "containers": [container]},
            "status": {"phase": "Failed", "startTime": start, "conditions": evicted},
        }

    pods = [pod(name, "train", 1, "2026-05-28T19:26:40Z") for name in ("w-0", "w-1")]
    pods.append(pod("agent-x", "agent", 0, "2026-05-01T00:00:00Z"))
    load(save(tmp_path, json.dumps({"apiVersion": "v1", "items": pods})))
    result = divided(job_of(steps((0, 0, PLAIN))))
    assert spent(result) == {"productive": 2, "startup": 2, "unobserved": 2}
    assert (result.allocation, result.restarts) == ("kubernetes", 0)


def test_the_hours_before_a_mid_run_profile_are_not_start_up(tmp_path):
    job = job_of(steps((5000, 0, PLAIN)), source="trace")
    sacct(tmp_path, (7, -10, 2, "n1"))
    assert spent(divided(job)) == {"productive": 2, "unobserved": 22}


@pytest.mark.parametrize(
    ("attempts", "said"),
    [
        ([(7, 20, 30, "n1")], "--timezone"),
        ([(7, -1, 9, "n1"), (8, -2, 9, "n1")], "Several scheduler jobs"),
        ([(7, 5, 7, "n1")], "outside every known allocation"),
    ],
)
def test_allocations_that_do_not_fit_are_reported(tmp_path, attempts, said):
    job = restarted()
    sacct(tmp_path, *attempts, job="run")
    result = divided(job)
    assert said in result.warnings[0]
    assert result.gpu_hours["productive"] == approx(6)


def test_energy_and_utilisation_are_of_the_job_s_own_gpus_and_time():
    job = job_of(steps((0, 0, PLAIN)))
    minutes = range(-10, 71)
    readings = [
        *((m, 0, "power_w", 500) for m in minutes),
        *((m, 1, "energy_j_total", 300 * 60 * (m + 10)) for m in minutes),
        *((m, 1, "power_w", 299) for m in minutes),
        *((m, 2, "power_w", 700) for m in minutes),
        *((m, 0, "gpu_utilization_percent", 90 if 0 <= m < 60 else 0) for m in minutes),
    ]
    table = rows("minute gpu metric value", *readings).with_columns(
        time_ns=(T0 + 60 * pl.col("minute")) * S, host=pl.lit("n1.lan")
    )
    with Lake().write_cluster() as writer:
        writer.append("telemetry", table.drop("minute"))
    result = divided(job)
    assert (result.energy_kwh, result.energy_coverage) == (approx(0.8), approx(1))
    assert result.reported_utilization == approx(0.9)


CAUSES = ["slow_worker", "network", "gc_pause", "checkpoint", "stage_imbalance", "jitter"]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 9), *[st.integers(0, 9)] * 5), min_size=2, max_size=2),
    st.dictionaries(st.sampled_from(CAUSES), st.floats(0, 0.9)),
)
def test_parts_that_overlap_and_findings_that_overclaim_still_add_up(
    tmp_path_factory, parts, costs
):
    job = job_of(steps((0, 0, parts)), lake=Lake(tmp_path_factory.mktemp("lake")))
    result = divided(job, *(finding(c, ranks=[], lost_fraction=f) for c, f in costs.items()))
    assert result.allocated_gpu_hours == approx(2 * max(part[0] for part in parts))


def test_no_steps_and_no_sensible_price():
    job = restarted()
    for price in (-1, float("nan"), float("inf")):
        with pytest.raises(UsageError, match="price"):
            divided(job, price=price)
    with pytest.raises(InputError, match="no steps"):
        divided(put(Lake(), "hung", dataclasses.replace(job.info, steps=0)))


def test_steps_lost_in_a_rollback_are_not_productive_before_they_are_run_again():
    kept = steps((0, 0, PLAIN), (1, 5, PLAIN), (2, 2, PLAIN))
    result = divided(job_of(kept, redone_steps=steps((1, 1, PLAIN))))
    assert spent(result) == {"productive": 4, "redone_steps": 4, "restarts": 4}
    assert result.useful_steps_per_hour == approx(2 / 6)


def test_energy_follows_the_job_from_a_replaced_host_to_its_successor(tmp_path):
    job = restarted()
    sacct(tmp_path, (7, 0, 3, "n0"), (7, 4, 8, "n1.lan"))
    lines = [
        f"{T0 + second},{host},{gpu},power_w,{watts}\n"
        for second in range(0, 9 * 3600, 300)
        for host, watts in (("n0", 500), ("n1", 100))
        for gpu in range(3)
    ]
    load(save(tmp_path, "time,host,gpu,metric,value\n" + "".join(lines), "power"))
    result = divided(job)
    assert (result.energy_kwh, result.energy_coverage) == (approx(2 * (3 * 0.5 + 4 * 0.1)), 1)
