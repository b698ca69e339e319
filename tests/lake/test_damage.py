"""Damage stays local and is named with its remedy, and ingesting again restores the rows."""

import shlex
import shutil
import time
from pathlib import Path

import polars as pl
import pytest

from laggard.api.ingest import ingest
from laggard.api.lake import expire_lake, repair_lake, verify_lake
from laggard.api.nodes import record_node_action
from laggard.lake import Lake, cluster
from support.cli import laggard
from support.fleets import DAY, SmallFleet
from support.lakes import contents, one_step, path_of, put

EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[30] ^= 1
    path.write_bytes(content)


HARMS = {"missing": Path.unlink, "emptied": lambda path: path.write_text(""), "bit": flip_a_bit}
every_harm = pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)


def scrape(path, began):
    lines = (
        f'DCGM_FI_DEV_GPU_TEMP{{gpu="0",Hostname="a"}} 60 {int(began) + second}000\n'
        for second in range(0, 200, 10)
    )
    path.write_text("".join(lines))
    return path


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """A slow job with telemetry and a log beside it, and telemetry from a month before."""
    monkeypatch.setattr(cluster, "_warned", {})
    fleet = SmallFleet(tmp_path)
    fleet.run(slow={0: 0.3}, job="slow", ago=DAY)
    fleet.near = scrape(tmp_path / "near.prom", fleet.now - DAY)
    fleet.far = scrape(tmp_path / "far away.prom", fleet.now - 30 * DAY)
    ingest(fleet.far, lake=fleet.lake, job="other")
    ingest(fleet.near, lake=fleet.lake)
    moment = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(fleet.now - 20 * DAY))
    fleet.add_log(f"{moment} b kernel: NVRM: Xid (PCI:0000:3b:00): 13, pid=1, Exception\n")
    return fleet


def cluster_path(fleet, table, index=0):
    return Path(fleet.lake.store.url(fleet.lake.cluster().files(table)[index].key))


def cluster_rows(fleet):
    tables = ("telemetry", "cluster_events")
    return [fleet.lake.sql(f"FROM {table} ORDER BY ALL").rows() for table in tables]


def assert_sound(lake):
    assert verify_lake(lake=lake).problems.rows() == []
    assert repair_lake(lake=lake).problems.rows() == []


def follow_advice(lake):
    run = laggard("lake", "repair", "--lake", lake.location)
    assert run.status == 0, run.stderr
    commands = [line for line in run.stdout.splitlines() if line.startswith("  laggard ingest")]
    for command in commands:
        assert laggard(*shlex.split(command)[1:], "--lake", lake.location).status == 0
    return commands


def test_a_lost_file_of_another_day_is_not_even_noticed(fleet):
    cluster_path(fleet, "telemetry").unlink()
    run = fleet.cli("diagnose", "slow", "--format=json")
    assert run.json()["findings"][0]["hosts"] == ["a"]
    assert "damaged" not in run.stderr


@every_harm
@pytest.mark.parametrize("table", ["telemetry", "cluster_events"])
def test_jobs_are_judged_without_a_damaged_cluster_file(fleet, table, harm):
    harm(path := cluster_path(fleet, table, -1))
    run = fleet.cli("fleet", "--format=json")
    assert (run.json()["broken_jobs"], run.json()["period"]["jobs"]) == ([], 1)
    assert str(path) in run.stderr and "laggard lake repair" in run.stderr
    assert fleet.cli("sql", f"FROM {table}").status == 1


@every_harm
def test_ingesting_telemetry_again_restores_it(fleet, harm):
    before = cluster_rows(fleet)
    harm(cluster_path(fleet, "telemetry", -1))
    assert ingest(fleet.far, lake=fleet.lake, job="other").new_files == 0
    assert ingest(fleet.near, lake=fleet.lake).new_files == 1
    assert cluster_rows(fleet) == before
    assert_sound(fleet.lake)


def test_new_telemetry_gets_past_a_damaged_file_that_it_overlaps(fleet, caplog):
    cluster_path(fleet, "telemetry").unlink()
    ingest(shutil.copy(fleet.far, fleet.folder / "copy.prom"), lake=fleet.lake)
    assert "ingest these again too: " + str(fleet.far) in caplog.text
    assert len(cluster_rows(fleet)[0]) == 40
    assert_sound(fleet.lake)


def test_expired_telemetry_can_be_ingested_again(fleet):
    before = cluster_rows(fleet)
    expire_lake("25d", tables=["telemetry"], lake=fleet.lake)
    assert ingest(fleet.near, lake=fleet.lake).new_files == 0
    assert ingest(fleet.far, lake=fleet.lake, job="other").new_files == 1
    assert cluster_rows(fleet) == before


def test_repair_names_only_the_sources_of_the_lost_rows(fleet):
    before = cluster_rows(fleet)
    flip_a_bit(path := cluster_path(fleet, "telemetry"))
    damaged, untouched = path.read_bytes(), contents(fleet.lake.location)
    assert "Would repair 1 problem" in fleet.cli("lake", "repair", "--dry-run").stdout
    assert contents(fleet.lake.location) == untouched

    assert follow_advice(fleet.lake) == [f"  laggard ingest '{fleet.far}' --job=other"]

    assert cluster_rows(fleet) == before
    [kept] = Path(fleet.lake.location, "_set_aside").rglob("*.parquet.old")
    assert kept.read_bytes() == damaged
    assert_sound(fleet.lake)


@pytest.mark.parametrize("harm", ["missing", "emptied"])
@pytest.mark.parametrize("remedy", ["repair", "ingest"])
def test_a_cluster_manifest_is_rebuilt_with_the_operators_records(fleet, harm, remedy):
    record_node_action("quarantine", "c", lake=fleet.lake)
    before = cluster_rows(fleet)
    HARMS[harm](Path(fleet.lake.location, "_manifests/cluster.json"))
    if harm == "emptied":
        run = fleet.cli("fleet", "--format=json")
        assert (run.json()["broken_jobs"], run.json()["node_states"]["quarantined"]) == ([], 1)
        assert "cluster.json: damaged manifest" in run.stderr
    if remedy == "repair":
        assert follow_advice(fleet.lake) == []
    else:
        ingest(fleet.near, lake=fleet.lake)
    assert cluster_rows(fleet) == before
    assert fleet.unhealthy()["c"] == "quarantined"
    assert_sound(fleet.lake)


@pytest.fixture
def traced():
    ingest(EXAMPLE, job="a")
    put(Lake(), "b", steps=one_step(0))
    return Lake()


def job_rows(lake):
    return [lake.sql(f"FROM {table} ORDER BY ALL").rows() for table in ("steps", "events", "ranks")]


@pytest.mark.parametrize("table", ["steps", "events", "jobs"])
def test_following_the_advice_of_repair_restores_a_job(traced, table):
    before = job_rows(traced)
    flip_a_bit(path_of(traced.job("a"), table))
    preview = repair_lake(dry_run=True)
    assert preview.ingest_again.is_empty() == (table == "jobs")

    assert repair_lake().problems.equals(preview.problems)

    assert traced.job_ids() == (["b"] if table == "steps" else ["a", "b"])
    assert_sound(traced)
    if files := preview.ingest_again["file"].to_list():
        ingest(files, job="a")
    assert job_rows(traced) == before
    assert pl.read_parquet(path_of(traced.job("a"), "jobs"))["ranks_seen"].item() == 4


@every_harm
def test_ingesting_a_job_again_restores_it(traced, harm):
    before = job_rows(traced)
    harm(path_of(traced.job("a"), "steps"))
    assert ingest(EXAMPLE, job="a").new_files == 4
    assert job_rows(traced) == before
    assert_sound(traced)


@pytest.mark.parametrize("harm", ["missing", "emptied"])
def test_ingesting_a_job_again_restores_its_manifest(traced, harm):
    before = job_rows(traced)
    HARMS[harm](Path(traced.location, "_manifests/job=a.json"))
    assert ingest(EXAMPLE, job="a").new_files == 4
    assert job_rows(traced) == before
    assert_sound(traced)


def test_expired_events_come_back_only_from_all_of_a_job_s_files(traced, caplog):
    before = job_rows(traced)
    expire_lake("1ms")
    assert ingest(traced.job("a").sources[0].name, job="a").new_files == 0
    assert "Job a still lacks its events" in caplog.text
    assert traced.job("a").info.ranks_seen == 4

    assert ingest(EXAMPLE, job="a").new_files == 4
    assert (job_rows(traced), traced.job("a").expired) == (before, ())
    assert ingest(EXAMPLE, job="a").new_files == 0


def test_a_damaged_job_is_restored_piece_by_piece(tmp_path, caplog):
    lake, pieces = Lake(), [tmp_path / f"{step}.csv" for step in range(2)]
    for step, piece in enumerate(pieces):
        piece.write_text(f"step,rank,step_time\n{step},0,1\n{step},1,1\n")
        ingest(piece, job="a")
    path_of(lake.job("a"), "steps").unlink()

    assert ingest(pieces[0], job="a").new_files == 1
    assert f"ingest these again too: {pieces[1]}" in caplog.text
    assert ingest(pieces[1], job="a").steps == 2
    assert_sound(lake)


def test_a_job_that_is_restored_keeps_the_hosts_it_was_given(tmp_path):
    (table := tmp_path / "steps.csv").write_text("step,rank,step_time\n0,0,1\n0,1,1\n")
    (hosts := tmp_path / "hosts.csv").write_text("rank,host\n0,left\n1,right\n")
    ingest(table, job="a", hosts=hosts)
    path_of(Lake().job("a"), "steps").unlink()
    assert ingest(table, job="a").new_files == 1
    assert Lake().job("a").read("ranks")["host"].to_list() == ["left", "right"]
    assert_sound(Lake())


def test_repair_mends_the_lake_s_own_records():
    lake = Lake()
    steps = path_of(put(lake, "a", steps=one_step(0)), "steps")
    put(lake, "b", steps=one_step(0))
    root = Path(lake.location)
    shutil.copy(steps, steps.with_name("a copy.parquet"))
    (root / "_pending/job=a").mkdir(parents=True)
    for name in ("_pending/job=a/x.json", "_format.json", "_manifests/job=b.json"):
        (root / name).write_text("")
    assert "laggard lake repair" in laggard("jobs").stderr

    assert sorted(repair_lake().problems["problem"]) == [
        "damaged commit record",
        "damaged manifest",
        "damaged or missing",
        "in no manifest",
    ]

    assert lake.job_ids() == ["a"]
    assert pl.read_parquet(root / "steps").height == 2
    assert_sound(lake)
