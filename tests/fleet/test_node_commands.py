"""What operators get from `laggard nodes`, and what they tell it."""

import io
import json
import subprocess

import polars as pl
import pytest

from laggard.api.ingest import ingest
from laggard.api.nodes import node_failures, nodes, record_node_action
from support.fleets import DAY


@pytest.mark.parametrize("format", ["json", "jsonl", "csv", "parquet", "arrow"])
def test_a_row_for_each_host_in_every_format(site, format):
    site.run(slow={3: 0.3})
    read = getattr(pl, "read_" + {"jsonl": "ndjson", "arrow": "ipc"}.get(format, format))
    rows = read(io.BytesIO(site.cli("nodes", "--format", format).bytes))
    assert rows.select("host", "state").rows()[:2] == [("b", "replace_now"), ("a", "healthy")]


def test_fail_on_counts_from_a_state_up(site):
    site.run(slow={3: 0.1})
    states = ("watch", "replace_at_checkpoint", "replace_now")
    assert [site.cli("nodes", "--fail-on", state).status for state in states] == [3, 3, 0]


@pytest.mark.parametrize(
    ("next_checkpoint", "last_checkpoint", "gain"),
    [("1h", None, 720 - 600), ("30m", "0s", 360 - 600), ("1h", "5m", 720 - 600 - 240)],
)
def test_whether_restarting_now_pays(site, next_checkpoint, last_checkpoint, gain):
    site.run(slow={3: 0.25})
    times = {"next_checkpoint": next_checkpoint, "last_checkpoint": last_checkpoint}
    rows = nodes(restart_cost="10m", **times, lake=site.lake)
    assert rows["restart_pays"].to_list() == [gain > 0, None, None, None]
    assert rows["restart_gain_s"][0] == pytest.approx(gain, abs=10)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--restart-cost", "10m"), 2, "give both"),
        (("--format", "json", "history"), 2, "give options after"),
        (("repair", "gpu-11"), 1, "did you mean 'gpu-1'"),
        (("history", "nowhere"), 1, "no host"),
        (("repair", "gpu-1", "--at", "2100-01-01"), 2, "future"),
        (("repair", "gpu-1", "--note", "caf\udce9"), 2, "UTF-8"),
        (("quarantine", " ", "--new"), 2, "name of a host"),
    ],
)
def test_mistakes_are_explained_and_record_nothing(site, arguments, status, message):
    site.run(["gpu-1", "gpu-2"])
    run = site.cli("nodes", *arguments)
    assert (run.status, message in run.stderr) == (status, True), run.stderr
    assert site.lake.sql("FROM node_actions").is_empty()


def test_records_show_in_the_history(site):
    site.run(slow={3: 0.3})
    assert site.cli("nodes", "quarantine", "b", "--note", "ticket 7").status == 0
    assert site.cli("nodes", "exclude").stdout == "b\n"
    assert site.cli("nodes", "release", "b").status == 0
    assert site.cli("nodes", "exclude").stdout == "\n"
    text = site.cli("nodes", "history", "b").stdout
    for line in ("b: healthy -> replace_now", "ticket 7", "b: quarantined -> healthy"):
        assert line in text


@pytest.mark.parametrize("manager", ["slurm", "kubernetes"])
def test_odd_names_reach_the_program_as_one_node_or_not_at_all(site, tmp_path, manager):
    site.run(slow={3: 0.3})
    quotable = ["$(echo)", "--all", "it's;echo", "n*"]
    several = ["ALL", "a,c", "n[1-9]", "x\ny", "pod/x", "x State=DOWN"]
    record_node_action("quarantine", quotable + several, new=True, lake=site.lake)
    run = site.cli("nodes", "commands", "--for", manager)
    assert run.stderr.count("is left out") == len(several)
    mocks = "".join(
        f"{name}() {{ printf '%s|' \"$@\"; echo; }}\n" for name in ("scontrol", "kubectl")
    )
    shell = subprocess.run(
        ["sh"], input=mocks + run.stdout, capture_output=True, text=True, cwd=tmp_path
    )
    expected = {
        "slurm": [
            "update|NodeName=b|State=DRAIN|Reason=laggard:replace_now|",
            *(f"update|NodeName={h}|State=DRAIN|Reason=laggard:quarantined|" for h in quotable),
        ],
        "kubernetes": ["drain|--ignore-daemonsets|--|b|", *(f"cordon|--|{h}|" for h in quotable)],
    }
    assert shell.stdout.splitlines() == expected[manager]
    assert site.cli("nodes", "exclude").stdout == "b\n"


def test_time_between_failures_counts_overlapping_downtime_once(site):
    faults = [("x", 0, 2), ("x", 1, 3), ("y", 9, 10)]
    events = [
        {"node_id": host, "event_time": day, "event_type": kind}
        for host, *days in faults
        for day, kind in zip(days, ("fault_start", "fault_end"), strict=True)
    ]
    site.add_log(json.dumps(events), "faults.json")
    found = node_failures(fleet_size=4, lake=site.lake)
    assert found.fleet_mtbf_s == pytest.approx(10 / 3 * DAY)
    assert found.host_mtbf_s == pytest.approx((40 - 4) / 3 * DAY)
    assert found.mean_repair_s == pytest.approx(5 / 3 * DAY)
    assert found.by_host.with_columns(pl.col(pl.Float64).round()).rows() == [
        ("x", 2, 3 * DAY, 3.5 * DAY),
        ("y", 1, DAY, 9 * DAY),
    ]
    assert "give --fleet-size" in site.cli("nodes", "failures").stdout
    assert site.cli("nodes", "failures", "--fleet-size", 1).status == 2


def test_flags_and_fatal_xids_are_failures_and_an_application_s_xid_is_not(site):
    site.run(slow={3: 0.3}, ago=DAY)
    assert node_failures(lake=site.lake).failures == 1
    times = [int((site.now - ago) * 1e9) for ago in (60, 50, 40)]
    events = pl.DataFrame({"time_ns": times, "host": ["c", "c", "d"], "code": [79, 79, 13]})
    with site.lake.write_cluster() as writer:
        writer.append("cluster_events", events.with_columns(kind=pl.lit("xid")))
    assert node_failures(lake=site.lake).by_host["host"].to_list() == ["b", "c"]
    assert site.unhealthy() == {"b": "replace_now", "c": "watch"}


def test_the_infinitehbd_trace(site, samples):
    trace = samples / "telemetry" / "fault-trace-infinitehbd" / "fault_trace.json"
    ingest(trace, lake=site.lake)
    found = site.cli("nodes", "failures", "--fleet-size", 400, "--format", "json").json()
    days = [event["event_time"] for event in json.loads(trace.read_text())]
    assert (found["failures"], found["hosts_that_failed"]) == (584, 231)
    assert found["fleet_mtbf_s"] == pytest.approx((max(days) - min(days)) * DAY / 584)
