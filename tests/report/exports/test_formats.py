import csv
import io
import json
import os
import threading
from contextlib import redirect_stdout
from dataclasses import dataclass

import duckdb
import polars as pl
import pyarrow as pa
import pytest

from laggard.cli.output import emit
from laggard.errors import LakeError, UsageError
from laggard.report.exports.formats import Format
from laggard.report.exports.rows import write_rows
from laggard.result import Result
from support.cli import Capture, laggard

ROWS = pl.DataFrame(
    {"rank": [0, 1], "host": ['a,"b"\nc', None], "start_ns": [2**62 + 1, -5], "x": [0.1, None]}
)
READERS = {
    "json": pl.read_json,
    "jsonl": pl.read_ndjson,
    "csv": pl.read_csv,
    "parquet": pl.read_parquet,
    "arrow": pl.read_ipc,
}


@dataclass(frozen=True)
class Answer(Result):
    step_s: float
    by_rank: dict[int, float]


def printed(result, format, terminal=False, **options):
    with redirect_stdout(Capture(terminal)) as out:
        emit(result, format, **options)
    return out.buffer.getvalue()


@pytest.mark.parametrize("suffix", READERS)
def test_the_suffix_picks_a_format_that_reads_back_exactly(tmp_path, suffix):
    many = pl.concat([ROWS] * 40_000, rechunk=True)
    emit(many, out=tmp_path / f"rows.{suffix}")
    assert READERS[suffix](tmp_path / f"rows.{suffix}").equals(many)
    assert [path.name for path in tmp_path.iterdir()] == [f"rows.{suffix}"]


@pytest.mark.parametrize(
    ("format", "expected"), [("json", b"[]\n"), ("jsonl", b""), ("csv", b"rank\n")]
)
def test_no_rows(format, expected):
    assert printed(ROWS.select("rank").clear(), format) == expected


@pytest.mark.parametrize("other", ["1", "[1]"])
def test_json_is_strict_and_sums_are_numbers(other):
    query = f"SELECT 'nan'::DOUBLE a, '-inf'::DOUBLE b, {other} c"
    assert laggard("sql", query, "--format", "json").json() == [
        {"a": None, "b": None, "c": json.loads(other)}
    ]
    total = laggard("sql", "SELECT sum(9007199254740993) s", "--format", "json").json()
    assert total == [{"s": 9007199254740993}]


@pytest.mark.parametrize("format", Format)
def test_every_sql_type_can_be_written(format):
    query = """SELECT 1 a, 2 a, now(), INTERVAL 3 DAY, MAP {'k': 1}, uuid(), 'b'::BLOB, NULL,
        DATE '2026-01-02', TIME '10:00', 'x'::ENUM('x'), 1.5, {'k': [1.5]}, 7::HUGEINT,
        TIMESTAMP_NS '2026-01-02 03:04:05.123456789'"""
    output = printed(duckdb.sql(query).to_arrow_reader(), format)
    assert b"a_1" in output
    assert format.binary or b"2026-01-02T03:04:05.123456789" in output


def test_csv_cells_cannot_run_as_formulas_and_numbers_stay_numbers():
    risky = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]
    frame = pl.DataFrame({"=h": [*risky, "-5", "a=b"], "n": -1.5, "l": [["=x", "y"]] * 9})
    header, *rows = csv.reader(io.StringIO(printed(frame, "csv").decode()))
    assert header == ["'=h", "n", "l"]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in risky), "-5", "a=b"]
    assert {(row[1], row[2]) for row in rows} == {("-1.5", '["=x","y"]')}


@pytest.mark.parametrize("format", [f for f in Format if f is not Format.TABLE])
def test_a_batch_is_written_before_the_next_is_read(format):
    stream, sizes = io.BytesIO(), []
    batch = pa.record_batch({"n": range(100)})

    def batches():
        for _ in range(3):
            yield batch
            sizes.append(stream.tell())

    write_rows(pa.RecordBatchReader.from_batches(batch.schema, batches()), format, stream)
    assert 0 < sizes[0] < sizes[1] < sizes[2]


def test_a_failure_midway_leaves_the_old_file(tmp_path):
    batch, out = pa.record_batch({"n": [1]}), tmp_path / "rows.csv"
    out.write_text("old")

    def batches():
        yield batch
        raise LakeError("damaged")

    with pytest.raises(LakeError):
        emit(pa.RecordBatchReader.from_batches(batch.schema, batches()), out=out)
    assert (out.read_text(), list(tmp_path.iterdir())) == ("old", [out])


def test_a_named_pipe_is_written_and_not_replaced(tmp_path):
    pipe, received = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    emit(ROWS.select("rank"), "csv", pipe)
    reader.join(30)
    assert received == ["rank\n0\n1\n"]


def test_a_terminal_gets_no_binary_format_and_no_escape_sequence():
    with pytest.raises(UsageError, match="binary"):
        printed(ROWS, "parquet", terminal=True)
    assert printed(pl.DataFrame({"a": ["\x1b[2J"]}), "csv", terminal=True) == b"a\n\\x1b[2J\n"


def test_a_result_in_each_format():
    answer = Answer(0.25, {3: float("nan")})
    assert json.loads(printed(answer, "json")) == {"step_s": 0.25, "by_rank": {"3": None}}
    assert printed(answer, "jsonl") == b'{"step_s":0.25,"by_rank":{"3":null}}\n'
    assert printed(answer, "table") == b"step_s   250 ms\nby_rank\n  3  -\n"
    assert printed(answer, "table", text=lambda a: f"{a.step_s}\a") == b"0.25\\x07\n"
    assert printed(answer, "csv", rows=lambda _: ROWS.select("rank")) == b"rank\n0\n1\n"
    assert pl.read_parquet(printed(Answer(0.25, {}), "parquet")).rows() == [(0.25, None)]
