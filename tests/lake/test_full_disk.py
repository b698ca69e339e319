"""`lake remove` and `lake expire` free a disk that has no room for a commit."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from laggard.api.ingest import ingest
from laggard.api.lake import verify_lake
from laggard.lake import Lake
from support.lakes import one_step, put

EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"
COMMANDS = {"remove": ["lake", "remove", "a"], "expire": ["lake", "expire", "--older-than=1ms"]}

RUN = """
import contextlib, io, json, os, resource, shutil, sys
from laggard.cli import main

def run(*arguments):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        return main(list(arguments)), said.getvalue()

commands, runs = json.loads(sys.argv[1]), {}
"""
ON_A_FULL_DISK = """
for name, command in commands.items():
    shutil.copytree(name, f"disk/{name}")
    fill()
    lake = f"--lake=disk/{name}"
    refused = run("nodes", "quarantine", "--new", "gpu-1", lake)
    runs[name] = refused, run(*command, lake), has_room()
    os.remove("disk/filler")
    shutil.rmtree(name)
    shutil.copytree(f"disk/{name}", name)
print(json.dumps(runs))
"""
SMALL_DISK = """
def fill():
    with open("disk/filler", "ab", buffering=0) as filler, contextlib.suppress(OSError):
        while filler.write(bytes(4096)):
            pass

def has_room():
    return shutil.disk_usage("disk").free > 0
"""
# For systems that let no user mount a disk: nothing can be written until data is deleted.
SIMULATED_DISK = """
full = False

def fill():
    global full
    open("disk/filler", "w").close()
    full = True

def has_room():
    return not full

def hook(event, arguments):
    global full
    if event == "os.remove" and str(arguments[0]).endswith(".parquet"):
        full = full and not os.path.exists(arguments[0])
    elif full and event == "open" and "_staging" in str(arguments[0]) and arguments[2] & os.O_CREAT:
        raise OSError(28, "No space left on device")

sys.addaudithook(hook)
"""
# As when another program takes each block as soon as it is freed.
WITH_NO_BYTE_WRITABLE = """
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(json.dumps({name: run(*command, f"--lake={name}") for name, command in commands.items()}))
"""


@pytest.fixture
def folder(tmp_path):
    ingest(EXAMPLE, job="a", lake=tmp_path / "remove")
    put(Lake(tmp_path / "remove"), "b", steps=one_step(0))
    shutil.copytree(tmp_path / "remove", tmp_path / "expire")
    return tmp_path


def run_in(folder, script, *prefix):
    command = [*prefix, sys.executable, "-B", "-c", RUN + script, json.dumps(COMMANDS)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_freed_and_sound(folder):
    removed, expired = Lake(folder / "remove"), Lake(folder / "expire")
    assert (removed.job_ids(), expired.job_ids()) == (["b"], ["a", "b"])
    assert not list(folder.glob("remove/*/job=a/*")) + list(folder.glob("expire/events/*/*"))
    assert expired.job("a").expired == ("events",)
    assert verify_lake(lake=removed).problems.is_empty()
    assert verify_lake(lake=expired).problems.is_empty()


@pytest.mark.parametrize("disk", ["small, if one can be mounted", "simulated"])
def test_a_full_disk_is_freed(folder, disk):
    (folder / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=8m none disk && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    real = disk != "simulated" and shutil.which("unshare")
    if real and subprocess.call([*private, "true"], cwd=folder) == 0:
        runs = run_in(folder, SMALL_DISK + ON_A_FULL_DISK, *private)
    else:
        runs = run_in(folder, SIMULATED_DISK + ON_A_FULL_DISK)
    for refused, (status, said), has_room in runs.values():
        assert refused[0] == 1 and "`laggard lake remove` free space" in refused[1], refused
        assert status == 0 and has_room, said
    assert_freed_and_sound(folder)


def test_space_is_freed_though_none_is_ever_granted(folder):
    for status, said in run_in(folder, WITH_NO_BYTE_WRITABLE).values():
        assert status == 0, said
    assert_freed_and_sound(folder)

    lake = Lake(folder / "expire")
    assert put(lake, "a", steps=one_step(10**6)).expired == ("events",)
    assert not list(folder.glob("expire/_manifests/*.gone"))
    assert verify_lake(lake=lake).problems.is_empty()
