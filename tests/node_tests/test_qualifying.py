import re

import pytest

from support.cli import laggard
from support.node_tests import dcgm_diag, nccl_log, qualify, sweep_file, sweep_run, verdicts


def pairs(**rates):
    return {f"{pair}.log": nccl_log(list(pair), rate) for pair, rate in rates.items()}


def test_a_correct_but_slow_node_fails_and_ordinary_spread_passes(tmp_path):
    result = qualify(tmp_path, pairs(a=480, b=470, c=400, d=455))
    assert verdicts(result) == {"c": "fail", "a": "pass", "b": "pass", "d": "pass"}
    assert "400 GB/s at 1,073,741,824 bytes, 85% of" in result["nodes"][0]["reasons"][0]


def test_only_like_is_compared_with_like(tmp_path):
    files = pairs(a=480, b=480) | {
        "c.log": nccl_log(["c"], 230, model="NVIDIA A100"),
        "d.log": nccl_log(["d"], 235, model="NVIDIA A100"),
        "e.log": nccl_log(["e"], 300, gpus=4),
        "f.log": nccl_log(["f"], 480, top=26),
        "g.log": nccl_log(["g"], 480, top=14),
    }
    expected = dict.fromkeys("abcdf", "pass") | dict.fromkeys("eg", "inconclusive")
    assert verdicts(qualify(tmp_path, files)) == expected


def test_a_slow_majority_does_not_set_the_standard(tmp_path):
    result = verdicts(qualify(tmp_path / "five", pairs(a=480, b=300, c=301, d=479, e=299)))
    assert result == dict.fromkeys("bce", "fail") | dict.fromkeys("ad", "pass")
    result = verdicts(qualify(tmp_path / "three", pairs(a=480, b=300, c=301)))
    assert result == {"a": "pass", "b": "inconclusive", "c": "inconclusive"}
    result = qualify(tmp_path / "four", pairs(a=480, b=300, c=301, d=299))
    assert set(verdicts(result).values()) == {"pass"}
    assert "far faster than the reference: a." in result["warnings"][0]


def test_a_shorter_run_is_compared_at_a_size_that_it_has(tmp_path):
    files = pairs(a=480, b=480, c=480) | {"d.log": nccl_log(["d"], 300, top=26)}
    result = qualify(tmp_path, files)
    assert verdicts(result) == {"d": "fail"} | dict.fromkeys("abc", "pass")
    assert len(result["checks"]) == 4


def test_a_batch_of_logs_without_device_lists_is_compared_by_shape(tmp_path):
    logs = pairs(a=480, b=478, c=300) | {"d.log": nccl_log(["d"], 300, gpus=4)}
    result = qualify(tmp_path, {n: re.sub("#  Rank.*\n", "", log) for n, log in logs.items()})
    assert verdicts(result) == {"c": "fail", "d": "inconclusive", "a": "pass", "b": "pass"}
    assert "taken to be from like hardware" in result["warnings"][-1]


def test_pairs_that_all_share_a_node_come_with_a_caveat(tmp_path):
    assert "a took part in every run" in qualify(tmp_path, pairs(ab=99, ac=98))["warnings"][0]


def test_a_slow_pair_blames_the_node_whose_partner_is_fast_elsewhere(tmp_path):
    result = qualify(tmp_path, pairs(ab=100, cd=190, ac=188, bd=101))
    assert verdicts(result) == {"b": "fail", "a": "pass", "c": "pass", "d": "pass"}


def test_one_slow_pair_blames_neither(tmp_path):
    result = verdicts(qualify(tmp_path, pairs(ab=100, cd=190, ef=191)))
    assert (result["a"], result["b"], result["c"]) == ("inconclusive", "inconclusive", "pass")


def test_two_good_nodes_that_are_slow_together_point_at_the_network(tmp_path):
    result = qualify(tmp_path, pairs(ab=100, cd=190, ac=188, bd=189))
    assert set(verdicts(result).values()) == {"pass"}
    assert "a, b are slow only together" in result["warnings"][0]


def test_a_baseline_judges_a_lone_node_and_a_fleet_that_is_slow_all_over(tmp_path):
    good = tmp_path / "good.log"
    good.write_text(nccl_log(["z"], 480))
    for name, rates in {"lone": {"a": 300}, "all": {"a": 300, "b": 300}}.items():
        result = qualify(tmp_path / name, pairs(**rates), "--baseline", good)
        assert verdicts(result) == dict.fromkeys(rates, "fail")


@pytest.mark.parametrize("peers", ["", "bc"])
def test_a_node_that_slows_only_after_minutes_fails(tmp_path, peers):
    runs = [sweep_run(["a"], [700] * 15 + [560] * 5, gpu=6)]
    runs += [sweep_run([host], [700] * 20, gpu=6) for host in peers]
    result = qualify(tmp_path, {"sweep.json": sweep_file(runs)})
    assert verdicts(result) == {"a": "fail"} | dict.fromkeys(peers, "pass")
    assert "GPU 6" in result["nodes"][0]["reasons"][0]
    assert "began at 700 and slowed after about 450 s" in result["nodes"][0]["reasons"][0]


def test_warming_up_as_all_peers_do_and_one_hiccup_are_no_faults(tmp_path):
    fading = [800] * 5 + [690] * 15
    runs = [sweep_run([host], fading) for host in "ab"] + [sweep_run(["c"], [*fading[:-1], 450])]
    assert set(verdicts(qualify(tmp_path, {"s.json": sweep_file(runs)})).values()) == {"pass"}


def test_where_every_run_is_noisy_only_a_large_shortfall_fails(tmp_path):
    levels = {"a": 700, "b": 700, "c": 700, "d": 600, "e": 350}
    runs = [sweep_run([host], [0.9 * level, 1.1 * level] * 12) for host, level in levels.items()]
    expected = dict.fromkeys("abc", "pass") | {"d": "inconclusive", "e": "fail"}
    assert verdicts(qualify(tmp_path, {"s.json": sweep_file(runs)})) == expected


def test_wrong_results_and_crashes_fail_and_an_unfinished_test_never_passes(tmp_path):
    crash = "c: Test NCCL failure common.cu:1012 'unhandled cuda error'\n"
    files = pairs(a=480, e=480) | {
        "b.log": nccl_log(["b"], 480, wrong=4),
        "c.log": nccl_log(["c"], 480, end=False) + crash,
        "d.log": nccl_log(["d"], 480, end=False),
        "sweep.json": sweep_file([], unfinished=[["e", "f"]]),
    }
    expected = {"a": "pass", "b": "fail", "c": "fail"} | dict.fromkeys("def", "inconclusive")
    assert verdicts(qualify(tmp_path, files)) == expected


def test_a_diagnostic_joins_the_host_that_its_path_names(tmp_path):
    files = {
        "1.log": nccl_log(["gpu-1"], 480),
        "10.log": nccl_log(["gpu-10"], 480),
        "dcgm_gpu-10.json": dcgm_diag("Fail"),
        "gpu-1/diag.json": dcgm_diag("Pass"),
        "other.json": '{"DCGM Diagnostic": {"runtime_error": "no host engine"}}',
        "skipped.json": dcgm_diag("Skip"),
        "notes.txt": "rack 4",
    }
    result = qualify(tmp_path, files)
    unknown = {"other": "inconclusive", "skipped": "inconclusive"}
    assert verdicts(result) == {"gpu-10": "fail", "gpu-1": "pass"} | unknown
    assert "notes.txt: skipped" in result["warnings"][0]


def test_logs_from_localhost_are_not_taken_for_one_node(tmp_path):
    rates = {"n1": 480, "n2": 200}
    files = {f"{name}/nccl.log": nccl_log(["localhost"], rate) for name, rate in rates.items()}
    assert verdicts(qualify(tmp_path, files)) == {"n2": "fail", "n1": "pass"}


def test_text_csv_and_exit_status(tmp_path):
    qualify(tmp_path, {"diag.json": dcgm_diag("Fail", warnings="hot\x1b[2J")})
    run = laggard("qualify", tmp_path, "--host", "gpu-7", "--fail-on", "fail")
    assert run.status == 3
    assert "FAIL          gpu-7" in run.stdout
    assert "Memory on GPU 3: hot\\x1b[2J" in run.stdout
    assert laggard("qualify", tmp_path, "--format", "csv").stdout.startswith("host,verdict,reasons")
    assert laggard("qualify", tmp_path, "--tolerance", "10").status == 2
    assert laggard("qualify", tmp_path / "absent").status == 1
