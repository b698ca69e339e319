import pytest

from laggard.operations.watch import webhook
from support.webhooks import webhook_server


@pytest.fixture(autouse=True, scope="module")
def plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LAGGARD_TOKEN", "LAGGARD_WEBHOOK", "LAGGARD_URL"):
            patch.delenv(name, raising=False)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(webhook, "_RETRY_DELAYS_S", (0, 0))
        yield


@pytest.fixture
def root(tmp_path):
    (tmp_path / "jobs").mkdir()
    return tmp_path / "jobs"


@pytest.fixture
def slack():
    with webhook_server() as server:
        yield server
