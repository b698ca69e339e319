import gzip
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from laggard.api import lake as upkeep
from laggard.errors import InputError, LakeError, UsageError
from laggard.ingestion.remote import fetch, is_remote
from laggard.lake import Lake, commit
from laggard.lake.stores import lease
from laggard.lake.stores.bucket import Bucket
from support.cli import laggard
from support.lakes import INFO, add_one, one_step, put, replace_all
from support.s3 import CUT_HERE, SECRET, new_prefix, upload


@pytest.fixture
def lake(server):
    return Lake(new_prefix())


def keys(lake, folder):
    return [entry.key for entry in lake.store.entries(folder)]


def test_a_lake_on_s3_behaves_as_a_local_one(lake):
    assert lake.job_ids() == []
    for job in ("../a'b *", "123"):
        for step in range(2):
            put(lake, job, steps=one_step(step), events=one_step(step).drop("work_ns"))
    before = pickle.loads(pickle.dumps(lake)).job("123")

    assert upkeep.compact_lake(lake=lake).changes["files"].sum() == 8
    totals = "SELECT job, sum(work_ns) FROM steps GROUP BY job ORDER BY job"
    assert lake.sql(totals).rows() == [("../a'b *", 40), ("123", 40)]
    assert before.sql(totals).rows() == [("123", 40)]
    assert before.read("steps").equals(lake.job("123").read("steps"))

    upkeep.expire_lake("1d", lake=lake)
    upkeep.remove_job("123", lake=lake)
    assert lake.job_ids() == ["../a'b *"]
    assert (len(keys(lake, "steps")), keys(lake, "events"), keys(lake, "_locks")) == (1, [], [])
    assert laggard("lake", "verify", "--lake", lake.location).status == 0
    assert put(lake, "123", steps=one_step(7)).read("steps")["step"].to_list() == [7, 7]


def test_a_damaged_object_is_named(lake):
    url = lake.store.url(put(lake, "a", steps=one_step(0)).files("steps")[0].key)
    put(lake, "b", steps=one_step(0))
    upload(url, b"not parquet at all")
    for read in (lambda: lake.job("a").read("steps"), lambda: lake.sql("FROM steps")):
        with pytest.raises(LakeError, match=f"{url}: damaged"):
            read()
    assert lake.sql("FROM steps WHERE job = 'b'").height == 2


def test_a_reply_that_breaks_off_is_asked_for_again(lake, server, tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.lake.stores.bucket._FIRST_PAUSE_S", 0)
    content = b"before " + CUT_HERE + b" after"
    upload(url := lake.store.url("object"), content)
    for read in (
        lambda: lake.store.get("object").content,
        lambda: lake.store.open("object").read(),
        lambda: fetch(url, tmp_path)[0].path.read_bytes(),
    ):
        server.replies_to_cut = 2
        assert read() == content
        assert server.replies_to_cut == 0
    server.replies_to_cut = 100
    with pytest.raises(OSError, match="broke off 5 times"):
        lake.store.get("object")


def test_a_lake_on_s3_is_repaired(lake):
    upload(lake.store.url(put(lake, "a", steps=one_step(0)).files("steps")[0].key), b"damaged")
    with lake.write_cluster() as writer:
        writer.append("telemetry", one_step(0).select(time_ns="work_ns"))
    upload(lake.store.url("_manifests/cluster.json"), b"{")
    assert upkeep.repair_lake(lake=lake).problems["job"].to_list() == [None, "a"]
    assert (lake.job_ids(), lake.sql("FROM telemetry").height) == ([], 2)
    assert upkeep.verify_lake(lake=lake).problems.is_empty()
    assert upkeep.repair_lake(lake=lake).problems.is_empty()


def test_eight_writers_take_turns(lake):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: add_one(Lake(lake.location), "run"), range(8)))
    assert lake.job("run").read("steps", ranks=[0])["step"].to_list() == list(range(8))


def test_a_slow_writer_keeps_its_lease(lake, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_S", 3)
    with lake.write("run"):
        first = lake.store.get("_locks/job=run.lock")
        deadline = time.monotonic() + 60
        while lake.store.get("_locks/job=run.lock") == first:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        monkeypatch.setattr(lease, "LEASE_S", 60)
        with pytest.raises(LakeError, match="held"), lake.store.lock("job=run", wait=False):
            pass


def test_a_writer_that_lost_its_lease_cannot_undo_the_next(lake, monkeypatch):
    replace_all(lake, "run", 1)
    with pytest.raises(LakeError, match="another writer"), lake.write("run") as stalled:
        stalled.append("steps", one_step(9))
        monkeypatch.setattr(lease, "LEASE_S", -1)
        replace_all(lake, "run", 2)
    assert lake.job("run").read("steps")["step"].to_list() == [2, 2]
    assert len(keys(lake, "steps")) == 1


def test_a_writer_that_was_rolled_back_cannot_commit(lake, monkeypatch):
    publish = lake.store.publish

    def stall_after_publishing(files):
        publish(files)
        monkeypatch.setattr(lease, "LEASE_S", -1)
        commit.prepare(Lake(lake.location).store)

    monkeypatch.setattr(lake.store, "publish", stall_after_publishing)
    with pytest.raises(LakeError, match="another writer"):
        put(lake, "run", steps=one_step(0))
    assert (lake.job_ids(), keys(lake, "steps")) == ([], [])


@pytest.mark.parametrize(
    ("method", "folder", "survivor"),
    [("PUT", "_pending", 1), ("PUT", "steps", 1), ("PUT", "_manifests", 1), ("DELETE", "steps", 2)],
)
def test_an_outage_midway_leaves_the_old_state_or_the_new(
    server, lake, monkeypatch, method, folder, survivor
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    replace_all(lake, "run", 1)
    request = f"{method} /{lake.location.removeprefix('s3://')}/{folder}/".encode()
    server.cut_at = lambda data: data.startswith(request)

    if survivor == 1:
        with pytest.raises(LakeError, match=r"cannot reach the S3 server 127\.0\.0\.1"):
            replace_all(lake, "run", 2)
    else:
        replace_all(lake, "run", 2)
    assert server.down
    assert laggard("sql", "FROM steps", "--lake", lake.location).status == 1

    server.restore()
    monkeypatch.setattr(lease, "LEASE_S", -1)
    both = "SELECT step FROM steps UNION ALL SELECT step FROM events"
    assert lake.sql(both)["step"].to_list() == [survivor] * 4
    assert [len(keys(lake, name)) for name in ("steps", "events", "_pending")] == [1, 1, 0]
    replace_all(lake, "run", 2)
    assert lake.sql(both)["step"].to_list() == [2] * 4


def test_an_outage_during_a_read_is_not_called_damage(server, lake, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    job = put(lake, "run", steps=one_step(0))
    for read in (lambda: job.read("steps"), lambda: job.sql("FROM steps")):
        server.restore()
        server.cut_at = lambda data: b"Range: bytes" in data
        with pytest.raises(LakeError, match="cannot reach"):
            read()


def test_a_commit_whose_reply_was_lost_counts_once(lake, monkeypatch):
    call = Bucket.call

    def sent_twice(self, operation, **arguments):
        if operation == "put_object" and "/_manifests/" in arguments["Key"]:
            call(self, operation, **arguments)
        return call(self, operation, **arguments)

    monkeypatch.setattr(Bucket, "call", sent_twice)
    assert put(lake, "run", steps=one_step(0)).read("steps").height == 2


def test_a_server_that_ignores_conditions_is_refused(lake, monkeypatch):
    call = Bucket.call
    monkeypatch.setattr(
        Bucket,
        "call",
        lambda self, operation, IfNoneMatch=None, **rest: call(self, operation, **rest),
    )
    with pytest.raises(LakeError, match="ignores conditional writes"), lake.write("run") as writer:
        writer.info = INFO


def test_refusals_are_explained_without_secrets(server, lake, monkeypatch):
    assert "no bucket absent" in laggard("jobs", "--lake", "s3://absent/lake").stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    run = laggard("jobs", "--lake", lake.location)
    assert run.status == 1
    assert "SignatureDoesNotMatch" in run.stderr
    assert "hunter2" not in run.stderr


@pytest.mark.parametrize(
    "url",
    [
        f"s3://dummy:{SECRET}@laggard/x",
        f"s3://dummy:a/{SECRET}@laggard/x",
        f"s3://laggard/x?X-Amz-Signature={SECRET}",
        f"https://lake.invalid/x?token={SECRET}",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_shown(lake, tmp_path, url):
    assert is_remote(url)
    for use in (lambda: Lake(url), lambda: fetch(url, tmp_path)):
        with pytest.raises(UsageError) as caught:
            use()
        assert SECRET not in str(caught.value)


def test_input_is_fetched_by_object_or_by_prefix(lake, tmp_path):
    root = lake.location
    objects = {"run/a b.json.gz": gzip.compress(b"a"), "run/x/a.json": b"b", "run-2/c": b"c"}
    objects["run/" + "n" * 230] = b"d"
    objects["run/.hidden/e"] = b"e"
    put(Lake(f"{root}/run/lake"), "beside")
    for key, content in objects.items():
        upload(f"{root}/{key}", content)

    found = {file.name: file.read_bytes() for file in fetch(f"{root}/run", tmp_path)}
    [single] = fetch(f"{root}/run/x/a.json", tmp_path)

    assert found == {
        f"{root}/run/a b.json.gz": b"a",
        f"{root}/run/x/a.json": b"b",
        f"{root}/run/{'n' * 230}": b"d",
    }
    assert single.path.parts[-2:] == ("x", "a.json")
    with pytest.raises(InputError, match="no such object"):
        fetch(f"{root}/ru", tmp_path)
