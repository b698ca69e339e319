"""A real scheduler and two worker processes, all on 127.0.0.1."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from laggard.api.fleet import fleet
from laggard.api.ingest import ingest
from laggard.errors import InputError, LaggardError, UsageError
from laggard.ingestion import dask_mapper as module
from laggard.ingestion.dask_mapper import dask_mapper
from laggard.ingestion.remote import fetch
from laggard.lake import Lake
from laggard.lake.tables import TABLES
from laggard.readers.files import InputFile
from support import served
from support.fleets import SmallFleet
from support.lakes import one_step, put
from support.s3 import free_ports, new_prefix, upload

distributed = pytest.importorskip("distributed")

TRACES = Path(__file__).parents[2] / "data" / "gloo-slow-rank"
_LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@dataclass
class Cluster:
    address: str
    scheduler: subprocess.Popen
    workers: list[subprocess.Popen]


@contextmanager
def running_cluster(folder, workers, settings):
    """The workers have their own working and temporary folders."""
    [port] = free_ports(1)
    address = f"tcp://127.0.0.1:{port}"
    environment = {**os.environ, **settings, "TMPDIR": str(folder)}
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *_LOCAL]
            log = stack.enter_context((folder / "log").open("a"))
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        scheduler = start("scheduler", "--port", str(port))
        started = [start("worker", address, "--no-nanny", "--nthreads=1") for _ in range(workers)]
        with distributed.Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
        yield Cluster(address, scheduler, started)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, running_s3):
    with running_cluster(tmp_path_factory.mktemp("dask"), 2, running_s3.settings) as cluster:
        yield cluster


def assert_same_tables(job, expected):
    assert expected.read("events").height > 0
    for name, table in TABLES.items():
        if table.partition == "job" and name != "jobs" and not table.internal:
            assert job.read(name).equals(expected.read(name)), name


def test_results_come_in_order_and_few_are_in_flight(cluster):
    drawn = []

    def items():
        for number in range(20):
            drawn.append(number)
            yield number

    with dask_mapper(cluster.address) as mapper:
        for number, square in enumerate(mapper(lambda n: n * n, items())):
            assert square == number * number
            assert len(drawn) - number <= 4
    assert len(drawn) == 20


def test_a_worker_can_open_the_lake(cluster, server):
    for lake in (Lake(), Lake(new_prefix())):
        put(lake, "a", steps=one_step(5))
        with dask_mapper(cluster.address) as mapper:
            [last] = mapper(lambda job, lake=lake: lake.job(job).read("steps")["step"].max(), "a")
        assert last == 5


def test_an_error_on_a_worker_is_the_same_error_here(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cut.gz").write_bytes(b"\x1f\x8b\x08")
    with dask_mapper(cluster.address) as mapper, pytest.raises(InputError) as caught:
        list(mapper(InputFile.read_bytes, [InputFile(Path("cut.gz"))]))
    assert str(caught.value) == "cut.gz: the gzip data is cut off"


def test_a_worker_fetches_what_it_cannot_see(cluster, server, tmp_path, monkeypatch):
    url = f"{new_prefix()}/rank-3.json"
    upload(url, b"content")
    [remote] = fetch(url, tmp_path)
    (tmp_path / "local").write_bytes(b"content")
    ship = module._Shipped.of
    elsewhere = lambda file: ship(file)._replace(path=tmp_path / "on-another-machine")  # noqa: E731
    monkeypatch.setattr(module._Shipped, "of", elsewhere)

    with dask_mapper(cluster.address) as mapper:
        [result] = mapper(lambda file: (file, file.path.name, file.read_bytes()), [remote])
        assert result == (remote, "rank-3.json", b"content")
        with pytest.raises(InputError, match="a Dask worker cannot see it"):
            list(mapper(InputFile.read_bytes, [InputFile(tmp_path / "local")]))


def test_s3_to_s3_on_dask_gives_the_tables_of_a_local_run(cluster, server):
    prefix, lake = new_prefix(), Lake(new_prefix())
    for path in filter(Path.is_file, TRACES.iterdir()):
        upload(f"{prefix}/run/{path.name}", path.read_bytes())

    ingest(TRACES, job="run")
    ingest(f"{prefix}/run", job="run", lake=lake, scheduler=cluster.address)

    assert_same_tables(lake.job("run"), Lake().job("run"))
    assert ingest(f"{prefix}/run/", job="run", lake=lake).new_files == 0


def test_losing_a_worker_midway_changes_nothing_and_losing_the_scheduler_is_explained(tmp_path):
    ingest(TRACES, job="local")
    with running_cluster(tmp_path, 2, {}) as cluster:
        # A stopped worker keeps the tasks that it is given, so it dies with work in hand.
        victim = cluster.workers[0]
        victim.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(ingest, TRACES, job="spread", scheduler=cluster.address)
            try:
                _await_work_on_both(cluster.address, run)
            finally:
                victim.kill()
            run.result()
        assert_same_tables(Lake().job("spread"), Lake().job("local"))

        with dask_mapper(cluster.address) as mapper, pytest.raises(LaggardError, match="lost the"):
            for _ in mapper(time.sleep, [0, 600, 600]):
                cluster.scheduler.kill()


def _await_work_on_both(address, run):
    with distributed.Client(address, set_as_default=False) as client:
        while not all(client.processing().values()):
            assert not run.done(), run.result()
            time.sleep(0.05)


def test_a_bad_address_is_explained(monkeypatch):
    monkeypatch.setattr(module, "CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(LaggardError, match="no Dask scheduler answers"), dask_mapper(address):
            pass
    for bad in ("tcp://me:hunter2@127.0.0.1:1", "", "carrier-pigeon://loft"):
        with pytest.raises(UsageError) as caught, dask_mapper(bad):
            pass
        assert "hunter2" not in str(caught.value)


def test_a_fleet_report_is_the_same_as_a_local_one(cluster, tmp_path):
    site = SmallFleet(tmp_path)
    site.run(slow={3: 0.3})
    site.damage(site.run())
    site.run("efgh", slow={0: 0.1}, part="dataload")
    ingest(TRACES, job="traced", lake=site.lake)
    copy = shutil.copytree(site.lake.location, tmp_path / "copy")
    period = {"since": "all", "until": "2100-01-01"}
    spread = fleet(**period, lake=site.lake, scheduler=cluster.address).to_dict()
    local = fleet(**period, lake=copy).to_dict()
    for report in (spread, local):
        assert [job["job"] for job in report.pop("broken_jobs")] == ["job-2"]
    assert spread == local
    assert (spread["jobs_analysed"], fleet(lake=site.lake).jobs_analysed) == (3, 0)


def test_a_server_follows_a_job_into_s3_through_the_cluster(cluster, server, tmp_path):
    (tmp_path / "jobs").mkdir()
    job, lake = served.running_job(tmp_path / "jobs" / "run", ranks=4).run(50), Lake(new_prefix())
    options = {"lake": lake, "scheduler": cluster.address, "state": tmp_path / "state"}
    with served.server(tmp_path / "jobs", **options) as client:
        client.wait_for("run", verdict="healthy", steps=50)
        job.run(40, slow=[2], factor=1.4)
        client.wait_for("run", culprit_ranks=[2], steps=90)
        assert "Rank 2 was the latest" in client.get("/jobs/run/steps/80").text
    assert lake.sql("SELECT count(*) FROM steps").item() == 4 * 90
