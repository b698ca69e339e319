"""The quick tier: every test but those that a full run found slowest.

`pytest --quick` leaves out the functions in slow-tests.txt, so a new test is quick until it is
timed. `make time-tests` times the suite and rewrites that list.
"""

import time
from collections import Counter
from pathlib import Path

import pytest

SLOW_TESTS = Path(__file__).parents[1] / "project" / "slow-tests.txt"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slowest tests")
    parser.addoption(
        "--find-slow",
        type=float,
        metavar="SECONDS",
        help="list the tests that --quick must leave out for the rest to add up to this time",
    )


def pytest_configure(config):
    if config.getoption("find_slow"):
        config.pluginmanager.register(Timer())


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        slow = set(SLOW_TESTS.read_text().splitlines())
        config.hook.pytest_deselected(items=[i for i in items if function_of(i.nodeid) in slow])
        items[:] = [item for item in items if function_of(item.nodeid) not in slow]


def function_of(nodeid):
    """Without folder or parameters, so that moving a file or adding a case changes nothing."""
    return nodeid.partition("[")[0].rpartition("/")[2]


class Timer:
    """Times each function. A shared fixture is charged to all its users, as any may be first."""

    def __init__(self):
        self.fixture_seconds, self.own, self.shared = {}, Counter(), Counter()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        began = time.perf_counter()
        try:
            return (yield)
        finally:
            self.fixture_seconds[fixturedef.argname] = time.perf_counter() - began

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        # On the report, this reaches the main process from a parallel worker.
        report.fixture_seconds = sum(self.fixture_seconds.get(n, 0) for n in item.fixturenames)
        return report

    def pytest_runtest_logreport(self, report):
        function = function_of(report.nodeid)
        self.own[function] += report.duration
        self.shared[function] = max(self.shared[function], getattr(report, "fixture_seconds", 0))

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workerinput"):
            return
        left, slow = session.config.getoption("find_slow"), []
        for function, seconds in reversed((self.own | self.shared).most_common()):
            left -= seconds
            if left < 0:
                slow.append(f"{function}\n")
        SLOW_TESTS.write_text("".join(sorted(slow)))
