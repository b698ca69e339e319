import os
from pathlib import Path

import pytest

pytest_plugins = ["support.quick"]
# Tests use small inputs, and should still run the code that large ones do.
os.environ.setdefault("LAGGARD_COMPILE", "always")


@pytest.fixture(scope="session")
def samples():
    """The folder of real traces, which belong to others and are not in this repository."""
    folder = os.environ.get("LAGGARD_SAMPLES")
    if not folder:
        pytest.skip("set LAGGARD_SAMPLES to the folder of outside samples")
    return Path(folder).resolve()


@pytest.fixture(autouse=True)
def private_default_lake(tmp_path, monkeypatch):
    monkeypatch.setenv("LAGGARD_LAKE", str(tmp_path / "default-lake"))


def pytest_sessionfinish(session):
    """In CI a skip means a missing install step, unless the test needs a real GPU."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if not os.environ.get("CI") or reporter is None:
        return
    skipped = [r.nodeid for r in reporter.stats.get("skipped", []) if "gpu" not in r.keywords]
    if skipped:
        reporter.write_line(f"\nskipped in CI: {', '.join(skipped)}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
