"""Pulling from a real Prometheus, and from a small server that misbehaves on purpose."""

import json
import re
import shutil
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from laggard.errors import InputError, UsageError
from laggard.ingestion.telemetry.pull import pull_prometheus
from laggard.lake import Lake
from laggard.readers.durations import parse_duration
from support.cli import laggard
from support.programs import running_prometheus
from support.telemetry import S, stored

# Whole blocks of two hours, so that promtool writes few of them.
END = (int(time.time()) // 7200 - 1) * 7200
TIMES = range(END - 3600, END, 5)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Holds an hour of two series, and refuses any query of over 100 samples."""
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("install Debian's prometheus package")
    folder = tmp_path_factory.mktemp("prometheus")
    series = (
        ('DCGM_FI_DEV_GPU_TEMP{gpu="3",Hostname="n1",instance="10.1.0.1:9400"}', 61),
        ('node_load1{instance="10.0.0.1:9100"}', 2),
        ('node_uname_info{instance="10.0.0.1:9100",nodename="n1"}', 1),
        ('cooling_celsius{instance="cdu:80"}', 30),
    )
    lines = [f"{name} {value} {t}\n" for name, value in series for t in TIMES]
    (folder / "history").write_text("".join(lines) + "# EOF\n")
    (folder / "config.yml").write_text("{}")
    fill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "history", "data"]
    subprocess.run(fill, cwd=folder, check=True, capture_output=True)
    with running_prometheus(folder, "--query.max-samples=100") as url:
        yield url


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    urllib.request.install_opener(None)


def pull(url, since="10m", until=None, **more):
    with Lake().write_cluster() as writer:
        return pull_prometheus(url, since, until, writer, first_retry_s=0.001, **more)


def times_of(metric):
    return [t // S for (t,) in stored("telemetry", "time_ns", f"metric = '{metric}'")]


def test_a_long_range_is_split_and_every_sample_arrives_once(prometheus):
    assert laggard("ingest", "--prometheus", prometheus, "--since", "6h").status == 0
    assert times_of("gpu_temperature_c") == times_of("load_average") == list(TIMES)
    assert stored("telemetry", "DISTINCT host, gpu, metric, value") == [
        ("n1", 3, "gpu_temperature_c", 61),
        ("n1", None, "load_average", 2),
    ]


def test_overlapping_pulls_and_other_metrics(prometheus):
    assert pull(prometheus, str(END - 100), str(END - 50)) == []
    assert (
        pull(f"{prometheus}/graph", str(END - 70), str(END - 20), match=["cooling_celsius"]) == []
    )
    assert times_of("load_average") == list(range(END - 100, END - 19, 5))
    assert times_of("cooling_celsius") == list(range(END - 70, END - 19, 5))


def test_an_empty_period_and_a_bad_selector_are_reported(prometheus):
    assert "has no DCGM" in pull(prometheus)[0]
    with pytest.raises(InputError, match=r"HTTP 400.*parse error"):
        pull(prometheus, match=["up{"])


@pytest.fixture
def scripted():
    """A server that gives the listed (status, body) replies in turn, and then the last for ever."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"]))
            status, body = replies.pop(0) if len(replies) > 1 else replies[0]
            if status:
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.replace("PATH", self.path[:60]).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"127.0.0.1:{server.server_port}"
        yield f"http://me:hunter%402@{address}/tenant-key?token=opensesame", replies, requests
        server.shutdown()


SECRETS = re.compile("hunter|tenant-key|opensesame")
GOOD = {"status": "success", "data": {"resultType": "matrix", "result": []}}


def test_passing_failures_are_retried_and_warnings_passed_on(scripted):
    url, replies, requests = scripted
    good = json.dumps(GOOD | {"warnings": ["partial answer to PATH"]})
    replies += [(503, "starting"), (None, "hang up"), (200, good[:20]), (200, good)]
    warnings = pull(url)
    assert "Prometheus said: partial answer" in warnings[0]
    assert not SECRETS.search(str(warnings))
    assert requests[0][0].startswith("/tenant-key/api/v1/query?token=opensesame&query=")
    assert requests[0][1] == "Basic bWU6aHVudGVyQDI="


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (500, '{"status": "error", "error": "no PATH for hunter@2"}', "tried 4 times"),
        (401, "", "access refused"),
        (200, "<html>Sign in</html>", "not that of the Prometheus API"),
        (422, '{"status": "error", "error": "too many samples"}', "even for one second"),
    ],
)
def test_a_failed_pull_names_its_cause_but_no_secret_and_stores_nothing(
    scripted, status, body, said
):
    url, replies, _ = scripted
    series = {"metric": {"__name__": "node_load1", "instance": "n1"}, "values": [[END, "1"]]}
    replies += [(200, json.dumps(GOOD | {"data": {"result": [series]}})), (status, body)]
    with pytest.raises(InputError, match=said) as failure:
        pull(url)
    assert not SECRETS.search(str(failure.value))
    assert stored("telemetry", "*") == []


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1", "ftp://me:hunter2@127.0.0.1", "http://me:hunter/2@127.0.0.1:1"]
)
def test_a_malformed_url_is_not_repeated(url):
    with pytest.raises(UsageError, match="needs a URL") as failure:
        pull(url)
    assert "hunter" not in str(failure.value)


@pytest.mark.parametrize(("since", "until"), [("2", None), ("1h", "2h"), ("yesterday", None)])
def test_a_senseless_period(scripted, since, until):
    with pytest.raises(UsageError, match="--since"):
        pull(scripted[0], since, until)


def test_durations():
    lengths = {"90s": 90, "1h30m": 5400, "0.5d": 43200, "2 w": 1209600, "1500ms": 1.5}
    assert {text: parse_duration(text) / S for text in lengths} == lengths
    for text in ("", "2", "-1h", "0s", "2M", "9999999w"):
        with pytest.raises(UsageError):
            parse_duration(text)
