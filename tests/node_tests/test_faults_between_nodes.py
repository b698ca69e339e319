from itertools import combinations

import pytest

from laggard.operations.qualify.patterns import host_list
from support.cli import laggard
from support.node_tests import nccl_log, qualify, verdicts

HOSTS = [f"n{number:02}" for number in range(10)]


def all_pairs(tmp_path, slow=(), unfinished=(), wrong=()):
    files = {
        f"{a}-{b}.log": nccl_log(
            [a, b],
            20 if (a, b) in slow else 100,
            wrong=int((a, b) in wrong),
            end=(a, b) not in unfinished,
        )
        for a, b in combinations(HOSTS, 2)
    }
    for a, b in unfinished:
        files[f"{a}-{b}.log"] = "\n".join(files[f"{a}-{b}.log"].splitlines()[:-12]) + "\n"
    result = qualify(tmp_path, files)
    return result, {
        host: verdict for host, verdict in verdicts(result).items() if verdict != "pass"
    }


def test_groups_that_are_slow_only_with_each_other(tmp_path):
    across = [(a, b) for a in HOSTS[:4] for b in HOSTS[4:]]
    # One stray run is fast between the groups, and one is slow inside.
    result, held = all_pairs(tmp_path, slow=[*across[1:], ("n05", "n06")])
    assert held == {} and len(result["slow_runs"]) == 24
    assert [each["groups"] for each in result["slow_groups"]] == [[HOSTS[:4], HOSTS[4:]]]
    assert "n[00-03] and n[04-09]" in result["warnings"][0]
    assert "n05, n06 are slow only together" in result["warnings"][1]


def test_scattered_slow_pairs_are_no_groups(tmp_path):
    result, held = all_pairs(tmp_path, slow=list(zip(HOSTS[::2], HOSTS[1::2], strict=True)))
    assert (held, result["slow_groups"]) == ({}, [])
    [note] = result["warnings"]
    assert note.startswith("5 runs") and "no node stands out" in note


def test_one_node_explains_its_crashes_and_a_stray_one_holds_nobody(tmp_path):
    crashes = [("n03", host) for host in HOSTS[4:]] + [("n00", "n01")]
    result, held = all_pairs(tmp_path, unfinished=crashes)
    assert held == {"n03": "inconclusive"}
    assert sorted(run["suspects"] for run in result["broken_runs"]) == [[]] + [["n03"]] * 6


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        ([("n00", "n01")], {"n00": "inconclusive", "n01": "inconclusive"}),
        ([("n00", "n01"), ("n01", "n02")], {"n01": "fail"}),
    ],
)
def test_wrong_values_are_never_chance(tmp_path, wrong, expected):
    assert all_pairs(tmp_path, wrong=wrong)[1] == expected


def test_hosts_in_slurms_notation():
    assert host_list(["g009", "g010", "g012", "login", "h7"]) == "g[009-010,012], h7, login"


def test_a_real_cluster_in_one_screen(samples):
    folder = samples / "telemetry/nccl-tests-17-nodes"
    assert len(laggard("qualify", folder).stdout.splitlines()) <= 24
    result = laggard("qualify", folder, "--format", "json").json()
    held = {int(host[-3:]) for host, verdict in verdicts(result).items() if verdict != "pass"}
    [found] = result["slow_groups"]
    groups = [[int(host[-3:]) for host in group] for group in found["groups"]]
    assert held == {3, 8, 16} and len(result["broken_runs"]) == 34
    assert groups == [[1, 2, 3, 4, 6, 9, 12, 16, 17], [5, 7, 8, 10, 11, 13, 14, 15]]
