"""A real S3 server (SeaweedFS) on 127.0.0.1, behind a relay that tests can cut."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import pytest

SECRET = "dummy-secret-for-tests"
CUT_HERE = b"cut here"
_SERVICES = ("master", "volume", "filer", "s3")


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to the server, until a request that `cut_at` picks starts an outage."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target = ("127.0.0.1", port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.restore()

    def restore(self):
        self.down = False
        self.cut_at = lambda request: False
        # How many of the next replies that hold CUT_HERE are to break off there.
        self.replies_to_cut = 0


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        with socket.create_connection(relay.target) as upstream, suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._reply, args=(upstream,), daemon=True).start()
            while data := self.request.recv(2**16):
                if relay.down or relay.cut_at(data):
                    relay.down = True
                    break
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def _reply(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(2**16):
                if self.server.replies_to_cut and CUT_HERE in data:
                    self.server.replies_to_cut -= 1
                    self.request.sendall(data.partition(CUT_HERE)[0])
                    self.request.shutdown(socket.SHUT_RDWR)
                    return
                self.request.sendall(data)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def s3_server(folder):
    """Gives the relay. Its `settings` are the environment that points a client at it."""
    pytest.importorskip("boto3")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: micromamba install -c conda-forge seaweedfs")
    options = [f"-{service}.port{suffix}" for service in _SERVICES for suffix in ("", ".grpc")]
    ports = dict(zip(options, free_ports(len(options)), strict=True))
    keys = [{"accessKey": "dummy", "secretKey": SECRET}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"),
        *(f"{option}={port}" for option, port in ports.items()),
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        server = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
        stack.callback(server.kill)
        relay = stack.enter_context(Relay(ports["-s3.port"]))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        stack.callback(relay.shutdown)
        relay.settings = _settings(relay.url, folder)
        with mock.patch.dict(os.environ, relay.settings):
            _await_bucket(server, relay.target, folder / "log")
        yield relay


def new_prefix():
    return f"s3://laggard/{uuid.uuid4().hex}"


def upload(url, content):
    from laggard.lake.stores.bucket import Bucket, split_url

    bucket, key = split_url(url)
    Bucket(bucket).call("put_object", Key=key, Body=content)


def _settings(url, folder):
    return {
        "AWS_SESSION_TOKEN": "",
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _await_bucket(server, address, log):
    from laggard.lake.stores.bucket import Bucket

    deadline = time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            socket.create_connection(address).close()
            with suppress(OSError):
                Bucket("laggard").call("create_bucket")
            upload("s3://laggard/ready", b"x" * 4096)
            return
        time.sleep(0.3)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
