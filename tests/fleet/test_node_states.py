"""Which hosts are blamed, how severely, and which never are."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from laggard.api.diagnose import diagnose
from laggard.api.fleet import fleet
from laggard.api.ingest import ingest
from laggard.api.nodes import node_history, nodes, record_node_action
from laggard.operations.fleet.survey import survey
from support.fleets import DAY, HOUR


@pytest.mark.parametrize(
    ("extra", "state"),
    [
        (0.05, "watch"),
        (0.10, "replace_at_checkpoint"),
        (0.17, "replace_at_checkpoint"),
        (0.20, "replace_now"),
        (2.0, "replace_now"),
    ],
)
def test_tiers_follow_how_much_the_host_slows_a_step(site, extra, state):
    site.run(slow={3: extra})
    assert site.unhealthy() == {"b": state}
    assert nodes(lake=site.lake)["slowdown_fraction"][0] == pytest.approx(extra, rel=0.03)


def without_parts(rows):
    return rows.drop("compute_time", "dataload_time")


def own_times(rows):
    own = pl.col("compute_time") + 0.15
    return rows.select("step", "rank", "host", "timestamp", step_time=own)


@pytest.mark.parametrize("change", [without_parts, own_times])
def test_tables_without_a_breakdown_are_judged_by_step_time(site, change):
    site.run(slow={3: 0.17}, change=change)
    site.run("efgh", slow={5: 0.3}, change=change)
    site.run("ijkl", slow={0: 0.3}, change=change)
    assert site.unhealthy() == {"g": "replace_now", "b": "replace_at_checkpoint", "i": "watch"}
    slowdowns = nodes(lake=site.lake)["slowdown_fraction"][:2].to_list()
    assert slowdowns == pytest.approx([0.3, 0.17], rel=0.03)


def test_a_fault_that_began_late_counts_in_full(site):
    site.run(slow={3: 0.3}, steps=2000, rows=slice(1950, None))
    assert site.unhealthy() == {"b": "replace_now"}


def test_a_fault_that_grows_is_judged_by_what_it_has_become(site):
    site.run(slow={3: np.linspace(0, 0.3, 300)}, steps=300)
    assert site.unhealthy() == {"b": "replace_now"}


def test_culprits_of_one_finding_get_their_own_tiers(site):
    site.run("abcdefgh", slow={0: 0.11, 6: 0.4, 7: 0.1})
    assert site.unhealthy() == {"a": "replace_at_checkpoint", "d": "replace_now"}


@pytest.mark.parametrize("rows", [slice(50, 51), slice(99, 100), slice(5, 99, 20)])
def test_spikes_blame_no_machine(site, rows):
    site.run(slow={3: 10}, rows=rows)
    assert site.unhealthy() == {}


def test_a_brief_burst_that_the_diagnosis_names_blames_no_machine(site):
    job = site.run(slow={3: 1}, rows=slice(40, 55))
    assert diagnose(job, lake=site.lake).findings[0].hosts == ["b"]
    assert site.unhealthy() == {}


def test_a_spell_that_passed_is_watched_until_it_comes_back(site):
    site.run(slow={3: 0.3}, steps=400, rows=slice(100, 150))
    assert site.unhealthy() == {"b": "watch"}
    site.run("bacd", slow={1: 0.3}, steps=400, rows=slice(200, 250))
    assert site.unhealthy() == {"b": "replace_at_checkpoint"}


@pytest.mark.parametrize("keep", [lambda rows: rows, without_parts])
def test_more_tokens_are_the_workload(site, keep):
    tokens = pl.when(pl.col("rank") == 3).then(1350).otherwise(1000)
    job = site.run(slow={3: 0.3}, change=lambda rows: keep(rows).with_columns(tokens=tokens))
    assert diagnose(job, lake=site.lake).findings[0].ranks == [3]
    assert site.unhealthy() == {}


def test_a_heavy_stage_is_the_workload(site):
    staged = lambda rows: rows.with_columns(stage=pl.col("rank") // 2)  # noqa: E731
    site.run(slow={6: 0.3, 7: 0.3}, change=staged)
    assert site.unhealthy() == {}


def test_a_rank_that_is_slow_on_any_host_is_the_workload(site):
    site.run("abcd", slow={0: 0.3})
    site.run("bcde", slow={0: 0.3})
    assert site.unhealthy() == {"a": "watch", "b": "watch"}
    site.run("cdef", slow={0: 0.3})
    assert site.unhealthy() == {}


def test_hosts_that_are_slow_at_any_rank_stay_blamed_though_they_share_ranks(site):
    for hosts in ("xabc", "yabc", "zabc"):
        site.run(hosts, slow={0: 0.3})
        site.run(hosts[::-1], slow={6: 0.3})
    assert site.unhealthy() == dict.fromkeys("xyz", "replace_now")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (slice(None), {}),
        (slice(100), {"b": "replace_now"}),
        (slice(100, None), {"spare": "replace_now"}),
    ],
)
def test_the_host_that_ran_the_slow_steps_is_blamed_unless_both_did(site, rows, expected):
    moved = pl.when((pl.col("step") >= 100) & (pl.col("host") == "b")).then(pl.lit("spare"))
    site.run(
        slow={3: 0.3},
        steps=200,
        rows=rows,
        change=lambda rows: rows.with_columns(host=moved.otherwise("host")),
    )
    assert site.unhealthy() == expected


@pytest.mark.parametrize(("later", "state"), [("abcd", "watch"), ("acbd", "replace_now")])
def test_slowness_that_follows_a_host_to_another_rank_is_held_against_it(site, later, state):
    """A stall of the host's own code may be the job's doing, until it moves with the machine."""

    def stalled(rows, first=0):
        usual = pl.col("compute_time").median()
        return rows.with_columns(pl.col("step") + first, compute_time=usual)

    job = site.run(slow={3: 0.3}, change=stalled)
    rank = 2 * later.index("b") + 1
    site.run(later, slow={rank: 0.3}, job=job, change=lambda rows: stalled(rows, 100))
    assert site.unhealthy() == {"b": state}


@pytest.mark.parametrize(("after", "expected"), [(0, {"b": "replace_now"}), (0.3, {})])
def test_a_host_swapped_out_of_a_running_job_stays_flagged_if_that_helped(site, after, expected):
    job = site.run(slow={3: 0.3})
    assert site.unhealthy() == {"b": "replace_now"}
    for first in (100, 200):
        later = lambda rows, first=first: rows.with_columns(pl.col("step") + first)  # noqa: E731
        site.run("aecd", slow={3: after}, job=job, change=later)
        assert site.unhealthy() == expected


def test_slow_loading_is_the_workload_until_it_follows_the_host_to_another_rank(site):
    for _ in range(2):
        site.run("abcd", slow={0: 0.3}, part="dataload")
    assert site.unhealthy() == {}
    assert fleet(lake=site.lake).repeat_offenders.is_empty()
    advice = nodes(restart_cost="1m", next_checkpoint="1d", lake=site.lake)
    assert advice["restart_pays"].count() == 0
    site.run("bcad", slow={4: 0.3}, part="dataload")
    assert site.unhealthy() == {"a": "replace_now"}


def test_slow_loading_at_two_ranks_of_a_host_may_be_chance(site):
    for rank in (0, 1):
        site.run(slow={rank: 0.3}, part="dataload")
    assert site.unhealthy() == {"a": "watch"}


def test_later_clean_jobs_clear_a_watch_and_inconclusive_ones_do_not(site):
    site.run(slow={3: 0.05})
    for _ in range(2):
        site.run(change=lambda rows: rows.select("step", "rank", "host", "timestamp", "step_time"))
    site.run()
    assert site.unhealthy() == {"b": "watch"}
    site.run()
    assert site.unhealthy() == {}
    history = node_history("b", lake=site.lake)
    assert history.select("state", "job").rows() == [("watch", "job-1"), ("healthy", "job-5")]
    assert "10 consecutive windows" in history["evidence"][0][0]


def test_the_order_of_ingest_does_not_matter(site):
    site.run(ago=HOUR)
    site.run(ago=2 * HOUR)
    assert site.unhealthy() == {}
    site.run(slow={3: 0.05}, ago=3 * HOUR)
    assert node_history(lake=site.lake)["state"].to_list() == ["watch", "healthy"]


def test_a_flag_from_one_job_gives_way_to_three_clean_ones(site):
    site.run(slow={3: 0.3})
    site.run()
    site.run()
    assert site.unhealthy() == {"b": "replace_now"}
    site.run()
    assert site.unhealthy() == {"b": "watch"}


@pytest.mark.parametrize(("apart", "state"), [(DAY, "retired"), (4 * DAY, "replace_now")])
def test_three_flags_in_a_week_retire(site, apart, state):
    for left in (3, 2, 1):
        site.run(slow={3: 0.3}, ago=left * apart)
        if left > 1:
            rows = record_node_action("repair", "b", at=f"{left * apart - HOUR}s", lake=site.lake)
            assert rows["state"].to_list() == ["healthy"]
    assert site.unhealthy() == {"b": state}
    record_node_action("release", "b", at="2h", lake=site.lake)
    assert site.unhealthy() == {}


def test_one_fault_seen_in_three_jobs_is_one_flag(site):
    for _ in range(3):
        site.run(slow={3: 0.3})
    assert site.unhealthy() == {"b": "replace_now"}


def test_a_host_still_slow_after_a_repair_in_mid_job_is_flagged_again(site):
    site.run(slow={3: 0.3}, steps=1000, ago=2000)
    record_node_action("repair", "b", at="1500s", lake=site.lake)
    states = node_history(lake=site.lake)["state"].to_list()
    assert states == ["replace_now", "healthy", "replace_now"]


def test_quarantine_holds_whatever_jobs_show(site):
    site.run(ago=DAY)
    record_node_action("quarantine", ["a", "b"], at="5h", note="fan", lake=site.lake)
    site.run(slow={3: 0.3}, ago=2 * HOUR)
    assert site.unhealthy() == {"a": "quarantined", "b": "quarantined"}


def test_short_and_full_names_are_one_host(site):
    site.run(["a", "b.site.example", "c", "d"], slow={3: 0.3})
    site.run("abcd", slow={3: 0.3})
    assert site.unhealthy() == {"b": "replace_now"}
    record_node_action("repair", "B.site.example", lake=site.lake)
    assert site.unhealthy() == {}


def test_real_traces_name_the_slowed_host(site):
    ingest(Path(__file__).parents[2] / "data" / "gloo-slow-rank", lake=site.lake)
    assert site.unhealthy() == {"node-2": "replace_now"}


def test_of_the_published_op_logs_only_the_slowed_worker_blames_a_machine(site, samples):
    for name in ("AR", "SE", "ST"):
        hosts = site.folder / "hosts.csv"
        hosts.write_text("rank,host\n" + "".join(f"{r},{name}-{r // 8}\n" for r in range(128)))
        ingest(samples / "osdi25-whatif" / name, hosts=hosts, lake=site.lake)
    assert site.unhealthy() == {"AR-0": "replace_now"}
    assert nodes(lake=site.lake)["slowdown_fraction"][0] == pytest.approx(1.0, abs=0.1)


def test_a_periodic_pause_and_ranks_that_take_turns_blame_no_machine(site):
    pauses, turns = np.zeros((2, 400, 8))
    pauses[np.arange(400) % 100 < 35, 3] = 0.5
    turns[np.arange(400), np.arange(400) // 50] = 0.3
    for extra in (pauses, turns):
        assert diagnose(site.run_matrix("abcd", extra), lake=site.lake).verdict == "straggling"
    assert site.unhealthy() == {}


def test_time_between_steps_is_measured_too(site):
    def outside_the_step(rows):
        pause = (pl.col("rank") == 3) * 0.3
        return rows.with_columns(
            pl.col("timestamp") + pause, pl.col("step_time", "dataload_time") - pause
        ).drop("dataload_time")

    site.run(slow={3: 0.3}, part="dataload", change=outside_the_step)
    (period,) = survey(site.lake).diagnosed[0].periods
    assert (period.host, period.slowdown) == ("b", pytest.approx(0.3, rel=0.05))


def compute_holds_the_wait(rows):
    return rows.with_columns(compute_time=pl.col("step_time") - pl.col("dataload_time")).drop(
        "wait_time"
    )


@pytest.mark.parametrize(
    ("later", "cleared"),
    [
        ({"slow": {6: 0.3}}, True),
        ({"change": compute_holds_the_wait}, False),
        ({"slow": {6: 0.3}, "part": "dataload", "change": compute_holds_the_wait}, False),
        ({"slow": dict.fromkeys(range(8), 0.5), "part": "dataload"}, False),
        ({"slow": {3: 5}, "rows": slice(5, 99, 10)}, False),
    ],
    ids=["another host", "unmeasured", "another, unmeasured", "job-wide", "its extra work"],
)
def test_a_job_clears_a_host_only_if_it_was_measured_and_others_were_at_fault(site, later, cleared):
    site.run(slow={3: 0.05})
    for _ in range(2):
        site.run(**later)
    assert ("b" not in site.unhealthy()) == cleared
