"""Who is answered, and what no request can do."""

import base64
import hashlib
import re
import shlex
from pathlib import Path

import pytest
import yaml

from laggard.errors import UsageError
from laggard.report.pages.links import name_in, path_segment
from laggard.server.access import Access
from support.cli import laggard
from support.served import running_job, server, server_process, until

DEPLOY = Path(__file__).parents[2] / "deploy"
ROUTES = ("/", "/hosts", "/api/jobs", "/metrics", "/healthz", "/jobs/run", "/static/x", "/nothing")


def test_another_address_needs_a_token():
    for token in ("", " "):
        with pytest.raises(UsageError, match="LAGGARD_TOKEN"):
            Access.of("0.0.0.0", token, [])
    for address in ("", "::", "10.1.2.3", "127.0.0.1.example"):
        with pytest.raises(UsageError):
            Access.of(address, None, [])
    exposed = Access.of("0.0.0.0", "secret", ["laggard.example:443"])
    names = ("10.1.2.3:8517", "[fd00::1]:80", "Laggard.Example.", "other.example", "")
    assert [exposed.knows_host(name) for name in names] == [True, True, True, False, False]


def test_with_a_token_every_request_must_carry_it(root, monkeypatch):
    monkeypatch.setenv("LAGGARD_TOKEN", "sécret:1")
    basic = base64.b64encode("anyone:sécret:1".encode()).decode()
    wrong = ("", "Bearer", "Bearer sécret", "Basic !", "Basic é", f"Digest {basic}")
    with server(root) as client:
        for path in ROUTES:
            assert {client.get(path, Authorization=given).status for given in wrong} == {401}
        assert client.get("/").headers["WWW-Authenticate"].startswith("Basic")
        for given in (f"Basic {basic}", "Bearer sécret:1".encode()):
            assert client.get("/api/jobs", Authorization=given).json() == []


def test_a_name_that_is_not_its_own_is_refused(root):
    with server(root, url="https://ops.example/laggard/", allow_hosts=["inner"]) as client:
        for name in ("other.example", "localhost.other.example", "localhost@other", "10.0.0.1"):
            assert {client.get(path, Host=name).status for path in ROUTES} == {400}
        for name in ("localhost:9", "[::1]:9", "ops.example", "inner:80"):
            assert client.get("/", Host=name).status == 200
        # A proxy may or may not take its own path off.
        assert 'href="/laggard/hosts"' in client.get("/laggard").text
        assert client.get("/laggard/api/jobs").json() == []


def test_no_request_changes_the_lake_or_reaches_a_file(root, tmp_path):
    def contents():
        files = (p for p in (tmp_path / "lake").rglob("*") if p.is_file() and "/_w" not in str(p))
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    running_job(root / "run").run(40, slow=[1], factor=1.5)
    (tmp_path / "private.txt").write_text("not for readers")
    with server(root, lake=tmp_path / "lake") as client:
        client.wait_for("run", verdict="straggling")
        until(lambda: client.get("/hosts/node-0").status == 200)
        before = contents()
        for method in ("POST", "PUT", "DELETE", "PATCH"):
            assert {client.get(path, method).status for path in ROUTES} == {405}
        names = ("../private.txt", "..%2F..%2Fprivate.txt", f"{tmp_path}/private.txt", "%00", "%ff")
        for route in ("", "/static", "/jobs", "/api/jobs", "/hosts", "/jobs/run/steps"):
            for name in (*names, "run'%20OR%20'1'='1", "x" * 3000):
                answer = client.get(f"{route}/{name}")
                assert (answer.status, "not for readers" in answer.text) == (404, False)
        statuses = {
            "/?sort=1;DROP": 400,
            "/?q=%27%3Cb%3E&page=99&sort=-loss": 200,
            "/jobs/run?part=charts&steps=1;2": 400,
            f"/jobs/run?part=charts&steps=5-{'9' * 18}&ranks={'9' * 18}": 200,
            "/jobs/run?part=costs": 200,
            "/jobs/run?part=../x": 404,
            "/jobs/run/steps/40": 404,
            f"/jobs/run/steps/{'9' * 18}": 404,
            f"/jobs/run/steps/3?part=story&rank={'9' * 18}": 200,
            "/jobs/run/steps/3?rank=77": 200,
            "/jobs/run/steps?number=3": 303,
            "/jobs/run/ranks/8": 404,
            "/jobs/run/ranks/8?part=history": 200,
            f"/jobs/run/ranks/{'9' * 18}": 404,
            "/hosts/node-0?part=telemetry": 200,
        }
        assert {path: client.get(path).status for path in statuses} == statuses
        assert contents() == before


@pytest.mark.parametrize("name", [".", "..", "~..", "~", "a/b", "%2F", "é ?#"])
def test_every_name_has_a_path_segment_that_a_browser_leaves_alone(name):
    segment = path_segment(name)
    assert name_in(segment) == name
    assert re.fullmatch(r"[\w%~.-]+", segment) and segment.strip(".")


def test_a_port_that_is_taken_is_a_plain_error(root, tmp_path):
    with server(root) as client:
        run = laggard("serve", root, "--port", client.port, "--state", tmp_path / "other")
    assert (run.status, "cannot listen on 127.0.0.1" in run.stderr) == (1, True)


def deployed_commands():
    unit = (DEPLOY / "systemd" / "laggard.service").read_text()
    yield shlex.split(re.search(r"^ExecStart=\S+ laggard serve (.*)", unit, re.M)[1])
    deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes" / "server.yaml").read_text())
    yield deployment["spec"]["template"]["spec"]["containers"][0]["command"][2:]


@pytest.mark.parametrize("command", [*deployed_commands()], ids=["systemd", "kubernetes"])
def test_each_deployed_command_serves(tmp_path, command):
    words = [re.sub(r"(^|=)/", rf"\1{tmp_path}/", word) for word in command]
    Path(words[0]).mkdir(parents=True)
    # A test listens on this machine alone.
    with server_process(tmp_path / "log", *words, "--host=127.0.0.1", token="t") as (_, client):
        until(lambda: client.get("/healthz").status == 200)
