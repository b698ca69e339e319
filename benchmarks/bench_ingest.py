"""`laggard ingest` into an empty lake: large tables against Polars, and folders of small files."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl
from polars.testing import assert_frame_equal

from benchmarks import ingest_inputs as inputs
from benchmarks.harness import Figure, Process, Race, Setting, benchmark, gain_from_cores, measure
from laggard.api.synth import Layout, Recording, synth
from laggard.lake import Lake

MIB = 2**20
# It checks nothing, derives nothing and sorts nothing.
POLARS = """
import sys, polars
scan = polars.scan_csv if sys.argv[1].endswith(".csv") else polars.scan_parquet
scan(sys.argv[1]).sink_parquet(sys.argv[2])
print(sys.argv[2])
"""


@benchmark
def steps(setting: Setting) -> Iterator[Race | Figure]:
    rows = inputs.step_table(*setting.size((10_000, 1000), quick=(50, 8)))

    def same(_: str, theirs: str) -> None:
        times = (pl.col("step_time", "wait_time") * 1e9).round().cast(pl.Int64)
        expected = pl.read_parquet(theirs.strip()).with_columns(times)
        stored = _lake(setting).job("run").read("steps", ["step", "rank", "step_ns", "comm_ns"])
        stored = stored.rename({"step_ns": "step_time", "comm_ns": "wait_time"})
        assert_frame_equal(stored, expected, check_dtypes=False, check_exact=True)

    for kind, write, slower in (("CSV", rows.write_csv, 1.5), ("Parquet", rows.write_parquet, 2)):
        write(path := setting.scratch / f"steps.{kind.lower()}")
        yield Race(
            f"{rows.height:,} rank-steps of {kind}",
            ours=_ingest(setting, path),
            peers={"Polars": _convert(path)},
            check=same,
            target=round(1 / slower, 2),
            aim=1,
            max_bytes=2048 * MIB,
        )
        yield gain_from_cores(setting, _ingest(setting, path))


@benchmark
def telemetry(setting: Setting) -> Iterator[Race | Figure]:
    rows = inputs.telemetry_table(*setting.size((1024, 1000), quick=(16, 10)))
    rows.write_csv(path := setting.scratch / "telemetry.csv")

    def same(_: str, theirs: str) -> None:
        stored = _lake(setting).sql(f"SELECT {', '.join(rows.columns)} FROM telemetry")
        expected = pl.read_parquet(theirs.strip())
        assert_frame_equal(stored, expected, check_dtypes=False, check_row_order=False)

    yield Race(
        f"{rows.height:,} samples of CSV",
        ours=_ingest(setting, path),
        peers={"Polars": _convert(path)},
        check=same,
        target=0.5,
        aim=1,
        max_bytes=512 * MIB,
    )
    yield gain_from_cores(setting, _ingest(setting, path))


@benchmark
def dumps(setting: Setting) -> Iterator[Figure]:
    ranks = setting.size(4096, quick=8)
    inputs.write_dumps(folder := setting.scratch / "dumps", ranks, absent=3)
    query = (
        "SELECT count(*), count(*) FILTER (pending), sum(rank) FILTER (pending) FROM flight_records"
    )
    expected = ranks * inputs.DUMP_ENTRIES - 1, ranks - 1, sum(range(ranks)) - 3
    yield from _each_file(setting, folder, "flight recorder dumps", query, expected)


@benchmark
def inspector_logs(setting: Setting) -> Iterator[Figure]:
    ranks = setting.size(4096, quick=8)
    inputs.write_inspector_logs(folder := setting.scratch / "logs", ranks)
    query = "SELECT count(wait_ns), count(DISTINCT rank) FROM collectives"
    yield from _each_file(
        setting, folder, "Inspector logs", query, (ranks * inputs.LOG_LINES, ranks)
    )


@benchmark
def scrapes(setting: Setting) -> Iterator[Figure]:
    count = setting.size(500, quick=60)
    inputs.write_scrapes(folder := setting.scratch / "scrapes", count)
    query = "SELECT count(*), count(DISTINCT (time_ns, host)) FROM telemetry"
    expected = count * inputs.GPUS_PER_HOST * len(inputs.SCRAPED), count
    yield from _each_file(setting, folder, "Prometheus scrapes", query, expected)


@benchmark
def small_traces(setting: Setting) -> Iterator[Figure]:
    ranks, folder = setting.size(4096, quick=16), setting.scratch / "traces"
    layout, recording = Layout(tensor=8), Recording(compression="gzip")
    if not setting.quick:
        # Compiling is no part of the figure.
        synth(few := setting.scratch / "few", ranks=64, steps=10, layout=layout)
        measure(_ingest(setting, few))
    synth(folder, ranks=ranks, steps=10, layout=layout, recording=recording)
    query = "SELECT count(wait_ns), count(DISTINCT rank) FROM steps"
    yield from _each_file(setting, folder, "small traces", query, (ranks * 10, ranks))


def _each_file(
    setting: Setting, folder: Path, what: str, query: str, expected: tuple[int, ...]
) -> Iterator[Figure]:
    """The whole command's time, start-up included, divided among the files."""
    count, process = len(list(folder.iterdir())), _ingest(setting, folder)
    timing = measure(process)
    assert (found := _lake(setting).sql(query).row(0)) == expected, found
    yield Figure(f"each of {count:,} {what}", timing.seconds / count * 1e3, "ms", at_most=3)
    yield Figure("its largest process", (timing.peak_bytes or 0) / MIB, "MiB", at_most=2048)
    yield gain_from_cores(setting, process, timing.seconds)


def _lake(setting: Setting) -> Lake:
    return Lake(setting.scratch / "lake")


def _ingest(setting: Setting, path: Path) -> Process:
    lake = setting.scratch / "lake"
    return Process.laggard(
        *("ingest", path, "--job", "run", "--lake", lake),
        # An installed package has its bytecode; a checkout must be allowed to write it.
        env={"PYTHONDONTWRITEBYTECODE": ""},
        before=partial(shutil.rmtree, lake, ignore_errors=True),
    )


def _convert(path: Path) -> Process:
    return Process.python(POLARS, path, path.with_name("converted.parquet"))
