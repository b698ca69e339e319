"""Repeats, ties to a job, and files that cannot be used."""

import dataclasses
import random
from collections import Counter

import pytest

from laggard.errors import InputError
from laggard.ingestion.telemetry import disk_sort, samples
from laggard.lake import Lake
from support.cli import laggard
from support.lakes import INFO, put, rows
from support.telemetry import T0, S, load, save, stored


def table(folder, name, seconds, value=1):
    lines = "".join(f"{T0 + t},n1,{metric},{value}\n" for t in seconds for metric in "ab")
    return save(folder, "time,host,metric,value\n" + lines, name)


def small_runs(monkeypatch):
    for name, count in {"_RUN_ROWS": 7, "_RANGE_ROWS": 6, "_SAMPLE_EVERY": 3}.items():
        monkeypatch.setattr(disk_sort, name, count)


@pytest.mark.parametrize("key_bits", [62, 4])
def test_each_identity_keeps_its_stored_or_else_its_least_value(tmp_path, monkeypatch, key_bits):
    small_runs(monkeypatch)
    monkeypatch.setattr(samples, "_KEY_BITS", key_bits)
    chance, expected = random.Random(key_bits), {}
    choices = ([0, 1, 3599, 3600, 90_000], ["n2", "n1"], ["", 0, 7], "bca", ["", "eth0"], [1, 2, 3])
    for name in "ab":
        given = [tuple(map(chance.choice, choices)) for _ in range(200)]
        lines = [",".join(map(str, (T0 + t, *rest))) + "\n" for t, *rest in given]
        load(save(tmp_path, "time,host,gpu,metric,device,value\n" + "".join(lines), name))
        for *identity, value in sorted(given, key=lambda sample: sample[-1]):
            expected.setdefault(tuple(None if part == "" else part for part in identity), value)
    found = stored("telemetry", "t, host, gpu, metric, device, value")
    assert Counter(found) == Counter((*identity, value) for identity, value in expected.items())


def test_a_sample_that_is_repeated_beyond_what_memory_holds_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.limits.MAX_HELD_ROWS", 500)
    with pytest.raises(InputError, match="one sample is given over 500 times"):
        load(table(tmp_path, "a", [0] * 2000))


def test_overlapping_files_and_ingests_store_each_sample_once(tmp_path, monkeypatch):
    small_runs(monkeypatch)
    hours = [3600 * hour for hour in range(9)]
    assert load(table(tmp_path, "a", hours[:5] * 2), table(tmp_path, "b", hours[3:7])) == ""
    assert load(table(tmp_path, "c", hours[2:])) == ""
    assert stored("telemetry", "t, metric") == [(t, metric) for t in hours for metric in "ab"]


def test_a_sample_that_contradicts_the_lake_is_reported(tmp_path):
    load(table(tmp_path, "a", [0], value=5))
    assert "2 samples left out" in load(table(tmp_path, "b", [0], value=3))
    assert stored("telemetry", "value") == [(5,), (5,)]


def test_input_without_host_or_time_is_tied_to_a_job_on_one_host(tmp_path):
    info = dataclasses.replace(INFO, start_ns=(T0 - 90) * S, end_ns=(T0 - 60) * S)
    put(Lake(), "run", info, ranks=rows("rank host", (0, "n1"), (1, "n1")))
    warnings = load(save(tmp_path, "index, temperature.gpu\n0, 61\n"), job="run")
    assert stored("telemetry", "t, host, value") == [(-60, "n1", 61)]
    assert "the end of job run" in warnings and "put on n1" in warnings


def test_a_host_is_not_guessed_among_several(tmp_path):
    put(Lake(), "run", ranks=rows("rank host", (0, "n1"), (1, "n2")))
    load(save(tmp_path, "index, temperature.gpu\n0, 61\n", "n1.csv"), job="run")
    assert stored("telemetry", "host") == [(None,)]


def test_an_unusable_file_costs_only_itself_and_can_be_ingested_later(tmp_path):
    bare = save(tmp_path, "2026/05/28 20:26:40.000, 0, 61\n", "bare.csv")
    with pytest.raises(InputError):
        load(bare)
    run = laggard("ingest", bare, table(tmp_path, "good.csv", [0]))
    assert run.status == 0 and "bare.csv: is nvidia-smi output without a header" in run.stderr
    assert laggard("ingest", bare, "--columns", "timestamp,index,temperature.gpu").status == 0
    assert stored("telemetry", "metric") == [("a",), ("b",), ("gpu_temperature_c",)]


def test_one_warning_serves_many_files(tmp_path):
    text = "time,host,metric,value\n2026-05-28 20:26:40,n{},a,1\n"
    warnings = load(*(save(tmp_path, text.format(i), f"f{i}") for i in range(3)))
    assert "\n" not in warnings and "f0 and 2 more: its times name no zone" in warnings


def test_a_row_that_names_a_metric_is_not_taken_for_a_header(tmp_path):
    assert load(save(tmp_path, f"time,host,metric,value\n{T0},n1,memory_used_mib,7\n")) == ""
    assert stored("telemetry", "host, metric, value") == [("n1", "memory_used_mib", 7)]
