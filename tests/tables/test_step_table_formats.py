import gzip
import io
import json
from datetime import timedelta

import polars as pl
import pytest
import zstandard

from laggard.errors import InputError
from laggard.readers.base import ReadOptions
from support.step_jobs import ingested, step_rows, warned

TABLE = pl.DataFrame(
    {
        "step": [7, 7, 7, 7],
        "rank": [0, 1, 2, 3],
        "step_time_ms": [1000.5, 1000.5, 1000.25, 1000.0],
        "wait_time": [0.3, 0.1, 0.5, 0.45],
        "timestamp": ["2026-01-01T00:00:01.5Z"] * 4,
        "host": ["a", "a", "b", "b"],
        "gpu": [0, 1, 0, 1],
        "stage": [0, 0, 1, 1],
        "tokens": [10, 20, 30, 40],
        "loss": [1.5] * 4,
    }
)
START = 1_767_225_601_500_000_000


def parquet(frame):
    frame.write_parquet(content := io.BytesIO())
    return content.getvalue()


SAVED = {
    "csv": TABLE.write_csv(),
    "tsv": TABLE.write_csv(separator="\t"),
    "european": TABLE.write_csv(separator=";", decimal_comma=True),
    "words": TABLE.rename({"step_time_ms": "Step Time (ms)", "step": "Iteration"}).write_csv(),
    "units row": TABLE.rename({"step_time_ms": "step_time"})
    .write_csv()
    .replace("\n", "\n,,ms,s,,,,,,\n", 1),
    "units in cells": TABLE.with_columns(pl.format("{} ms", "step_time_ms"))
    .rename({"step_time_ms": "step_time"})
    .write_csv(),
    "jsonl": TABLE.write_ndjson(),
    "jsonl as text": TABLE.cast(pl.String).write_ndjson(),
    "jsonl nested": TABLE.with_columns(extra=pl.struct(step=pl.lit([1]))).write_ndjson(),
    "json array": json.dumps(TABLE.to_dicts(), indent=2),
    "parquet": parquet(TABLE),
    "parquet types": parquet(
        TABLE.with_columns(
            pl.col("timestamp").str.to_datetime(time_zone="UTC"),
            pl.col("host").cast(pl.Categorical),
            pl.col("rank").cast(pl.UInt8),
            pl.col("step").cast(pl.Float32),
            wait_time=pl.Series([timedelta(seconds=s) for s in TABLE["wait_time"]]),
        )
    ),
    "csv.gz": gzip.compress(TABLE.write_csv().encode()),
    "jsonl.zst": zstandard.compress(TABLE.write_ndjson().encode()),
    "parquet.gz": gzip.compress(parquet(TABLE)),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_rows(tmp_path, form):
    job = ingested(tmp_path, table=SAVED[form])
    columns = ["step", "rank", "start_ns", "step_ns", "work_ns", "comm_ns", "wait_ns", "tokens"]
    assert job.read("steps", columns).rows() == [
        (7, 0, START, 1_000_500_000, 700_500_000, 300_000_000, 200_000_000, 10),
        (7, 1, START, 1_000_500_000, 900_500_000, 100_000_000, 0, 20),
        (7, 2, START, 1_000_250_000, 500_250_000, 500_000_000, 50_000_000, 30),
        (7, 3, START, 1_000_000_000, 550_000_000, 450_000_000, 0, 40),
    ]
    placed = ["rank", "host", "gpu", "stage"]
    assert job.read("ranks", placed).rows() == TABLE.select(placed).rows()
    info = job.info
    assert (info.world_size, info.steps, info.warnings) == (4, 1, ())
    assert (info.start_ns, info.end_ns) == (START, START + 1_000_500_000)
    assert info.measured == ("comm_ns", "tokens", "wait_ns")


@pytest.mark.parametrize(
    ("columns", "rows", "work"),
    [
        ("", ["", ""], [9, 9]),
        (",wait_time", [",", ","], [9, 9]),
        (",compute_time,gc_time", [",3,", ",4,2"], [3, 6]),
        (",compute_time,wait_time", [",3,1", ",4,2"], [8, 7]),
        # A gap must not make the rank look slow, or fast.
        (",compute_time,wait_time", [",3,1", ",4,"], [8, None]),
        (",compute_time,gc_time", [",3,1", ",,1"], [4, None]),
        (",wait_time", [",9.1", ",900"], [0, None]),
    ],
)
def test_work(tmp_path, columns, rows, work):
    text = f"step,rank,step_time{columns}\n0,0,9{rows[0]}\n0,1,9{rows[1]}\n"
    job = ingested(tmp_path, ReadOptions(time_unit="ns" if "." not in text else "us"), table=text)
    assert job.read("steps")["work_ns"].to_list() == work


def test_json_keys_that_only_some_lines_have(tmp_path):
    lines = ['{"step":%d,"rank":0,"step_time":1}' % step for step in range(3)]  # noqa: UP031
    lines[1] = '{"Step":1,"rank":0,"step_time":1,"gc_time_ms":2,"loss":NaN}'
    job = ingested(tmp_path, table="\n".join([*lines, "[" * 10**5, '{"step":3,"rank":0,"step_t']))
    assert job.read("steps", ["step", "gc_ns"]).rows() == [(0, None), (1, 2_000_000), (2, None)]
    assert "not a JSON object (line 4" in warned(job) and "half written (line 5" in warned(job)


def test_half_a_surrogate_pair_in_json(tmp_path):
    job = ingested(tmp_path, table=r'{"step":0,"rank":0,"step_time":1,"\ud800":1,"host":"a\ud800"}')
    assert job.read("ranks")["host"].to_list() == ["a?"]


def test_impossible_values_are_left_out_and_counted(tmp_path):
    cells = ["1", "NaN", "0", "-2", "1e30", "inf", "", "fast"]
    text = "step,rank,step_time\n" + "".join(f"{n},0,{cell}\n" for n, cell in enumerate(cells))
    job = ingested(tmp_path, table=text + "9,-1,1\n,0,1\n")
    assert job.read("steps")["step"].to_list() == [0]
    assert "7 lines skipped: no step_time above zero (first at line 3)" in warned(job)
    assert "no usable rank (line 10)" in warned(job) and "no usable step (line 11)" in warned(job)


def test_a_misspelt_unit_is_not_ignored_in_silence(tmp_path):
    job = ingested(tmp_path, table="step,rank,step_time,wait_time_min\n0,0,1,1\n")
    assert "wait_time_min was ignored" in warned(job)


def test_missing_ranks_and_a_huge_step(tmp_path):
    info = ingested(tmp_path, table=step_rows([0, 10**12], [0, 2], world_size=5)).info
    assert (info.world_size, info.missing_ranks, info.steps) == (5, (1, 3, 4), 2)
    assert info.last_step == 10**12


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step,rank,step_time\n", "no usable rows"),
        ("step,rank,step_time\n0,0,3000000000\n", "over 30 days; its unit was taken as s"),
        ("step,rank,step_time\n0,99999999,1\n", "line 2: '99999999' is over the limit"),
        ("step,rank,step_time\n0,9999999,1\n", "implies 10,000,000 ranks"),
        (f"step,rank,step_time\n{2**60},0,1\n", "over the limit"),
        (f"step,rank,step_time\n{10**30},0,1\n", "not a 64-bit whole number"),
        ("step,rank,step_time,Rank\n0,0,1,1\n", "two columns are named rank"),
        ("step,rank,step_time,job\n0,0,1,a\n1,0,1,b\n", "two jobs are mixed"),
        (parquet(TABLE)[:-20], "damaged or unfinished Parquet"),
        (parquet(TABLE.with_columns(rank=pl.lit([1]))), "column rank holds values of type List"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        ingested(tmp_path, table=content)
