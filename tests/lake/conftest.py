import pytest

from support.s3 import s3_server


@pytest.fixture(scope="session")
def running_s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as relay:
        yield relay


@pytest.fixture
def server(running_s3, monkeypatch):
    """The S3 server, with this process pointed at it."""
    running_s3.restore()
    for name, value in running_s3.settings.items():
        monkeypatch.setenv(name, value)
    return running_s3
