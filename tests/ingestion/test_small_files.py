"""Files that are read together, or in other processes, give what each gives alone."""

import os
import random

import pytest

from laggard.api.ingest import ingest
from laggard.api.synth import synth
from laggard.errors import InputError, LaggardError
from laggard.ingestion import batches
from laggard.ingestion.processes import map_on_processes
from laggard.kernels.threads import map_on_threads
from laggard.lake import Lake
from laggard.readers.files import InputFile
from support.health_files import entry, history, write_dumps, write_inspector_job


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("LAGGARD_THREADS", "2")


def ingested(folder, name, tables):
    lake = Lake(folder.with_name(name))
    warnings = ingest(folder, job="run", lake=lake).warnings
    return warnings, [lake.sql(f"FROM {table} ORDER BY ALL").rows() for table in tables]


def together_and_alone(folder, monkeypatch, *tables):
    together = ingested(folder, "together", tables)
    monkeypatch.setattr(batches, "_MOST_FILES", 1)
    monkeypatch.setattr(batches, "_MOST_COMPRESSED_FILES", 1)
    assert together == ingested(folder, "alone", tables)
    assert all(together[1])
    return together[0]


def test_one_dump_does_not_finish_anothers_operations(tmp_path, monkeypatch):
    entries = [history(3, 9), history(9, 9), [], [*history(5, 5), entry(1, group="1")]]
    groups = {"0": [0, 1, 2, 3], "1": [2, 3]}
    folder = write_dumps(tmp_path / "run", dict(enumerate(entries)), groups)
    together_and_alone(folder, monkeypatch, "flight_records", "flight_status", "communicators")


def test_damage_in_logs_is_told_of_its_own_file_and_line(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    write_inspector_job(folder, [[900] * 6] * 5, [{"world": list(range(6))}])
    paths, chance = sorted(folder.iterdir()), random.Random(0)
    for path in paths[1:4]:
        lines = path.read_text().splitlines()
        lines[chance.randrange(1, len(lines))] = '{"header": {]}'
        path.write_text("\n".join(lines))
    # Its first record names no process, and must not inherit that of the file before.
    paths[4].write_text(paths[4].read_text().replace('"metadata"', '"other"', 1))
    warnings = together_and_alone(folder, monkeypatch, "collectives")
    assert [text.partition(": 1 line skipped")[0] for text in warnings] == [*map(str, paths[1:5])]


def test_traces_are_the_same_from_other_processes(tmp_path, monkeypatch):
    synth(folder := tmp_path / "run", ranks=4, steps=3)
    started = []

    def counted(*arguments, processes):
        started.append(processes)
        return map_on_processes(*arguments, processes=processes)

    monkeypatch.setattr(batches, "map_on_processes", counted)
    monkeypatch.setattr("laggard.ingestion.trace.files._FILES_PER_PROCESS", 2)
    together_and_alone(folder, monkeypatch, "events", "steps", "collectives")
    assert started == [2]


def test_a_process_reports_errors_and_its_own_end(tmp_path):
    (tmp_path / "a").write_text("text")
    files = [InputFile(tmp_path / name) for name in "ab"]
    results = map_on_processes(InputFile.read_bytes, files, processes=1)
    assert next(results) == b"text"
    with pytest.raises(InputError, match="b: No such file"):
        next(results)
    with pytest.raises(LaggardError, match="ended early"):
        list(map_on_processes(os._exit, [1], processes=1))


def test_an_error_among_the_items_comes_after_the_results_before_it():
    results = map_on_threads(abs, map(int, ["-1", "-2", "x", "-4"]))
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(ValueError, match="'x'"):
        next(results)
