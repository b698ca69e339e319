import subprocess
import sys
from pathlib import Path

SUITE = """
import time, pytest

@pytest.fixture(scope="module")
def server():
    time.sleep(1.5)

def test_first_user(server): pass
def test_second_user(server): pass
def test_fast(): pass
"""
CONFTEST = """
from pathlib import Path
from support import quick
quick.SLOW_TESTS = Path("slow.txt").absolute()
"""


def test_every_user_of_a_slow_fixture_is_left_out_and_new_tests_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "support.quick", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_suite.py").write_text(SUITE)
    assert "3 passed" in run("--find-slow", "1", "-n", "1")
    (tmp_path / "test_suite.py").write_text(SUITE + "def test_new(): pass\n")
    assert "2 passed, 2 deselected" in run("--quick")
