"""Files that people have at hand, which were not written for Laggard."""

import io
import json
import zipfile
from datetime import timedelta

import polars as pl
import pytest

import laggard
from laggard.errors import InputError, UsageError
from laggard.readers.base import ReadOptions
from support.cli import laggard as command
from support.fuzzing import outcomes

NOON = 1_769_860_800 * 10**9


def read(tmp_path, content, select="step, rank, step_ns", **options):
    path = tmp_path / "input"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    laggard.ingest(path, job="run", options=ReadOptions(**options))
    return laggard.sql(f"SELECT {select} FROM steps ORDER BY step, rank").rows()


def test_megatron_in_seconds(tmp_path):
    line = "[default3]: iteration {}/ 50 | elapsed time per iteration (s): {} | lm loss: 1 |\n"
    rows = read(tmp_path, line.format(1, "12.10") + line.format(2, "12.25"))
    assert rows == [(1, 0, 12_100_000_000), (2, 0, 12_250_000_000)]


def dllogger(data):
    steps = ["PARAMETER", 0, 1, 2, []]
    records = [
        {"timestamp": f"{1790000000 + 25.5 * n:f}", "type": "LOG", "step": step, "data": values}
        for n, (step, values) in enumerate(zip(steps, [{}, data, data, data, {}], strict=True))
    ]
    return "".join(f"DLLL {json.dumps(record)}\n" for record in records)


@pytest.mark.parametrize(
    ("data", "seconds"),
    [({"train_step_timing in s": 40.0}, [40, 25.5, 25.5]), ({"train_loss": 9.5}, [25.5, 25.5])],
)
def test_dllogger(tmp_path, data, seconds):
    assert read(tmp_path, dllogger(data), "step_ns / 1e9") == [(each,) for each in seconds]


def test_torchtitans_tokens_a_step(tmp_path):
    text = "world_size: 8\nTrainer is initialized with tokens/microbatch/dp-rank 4096, "
    text += "tokens/train-step 65536, gradient accumulation steps 2, sequence length 4096\n"
    text += "step:  1  loss: 8.1  tps: 4,096  mfu: 1%\n"
    assert read(tmp_path, text) == [(1, 0, 2 * 10**9)]


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        (timedelta(seconds=1.0028), 1.0028),
        (timedelta(days=1, seconds=61), 86_461),
        ("0 days 00:01:01.500000", 61.5),
        ("01:01.5", 61.5),
        ("P0DT0H1M1.5S", 61.5),
    ],
)
def test_lengths_written_like_a_clock_need_no_unit(tmp_path, cell, seconds):
    rows = read(tmp_path, f'step,rank,step_time\n0,0,"{cell}"\n1,0,250\n', time_unit="ms")
    assert rows == [(0, 0, round(seconds * 1e9)), (1, 0, 250_000_000)]


@pytest.mark.parametrize("label", ["{}: ", " {}: [default0]:", "[1,{}]<stdout>:", "node-{}: "])
@pytest.mark.parametrize("kind", ["json", "csv"])
def test_a_launchers_labels_are_dropped(tmp_path, label, kind):
    rows = [{"step": step, "rank": rank, "step_time": 1} for step in (0, 1) for rank in (4, 5)]
    lines = [json.dumps(row) for row in rows]
    if kind == "csv":
        lines = ["step,rank,step_time"] * 2 + [",".join(map(str, row.values())) for row in rows]
    text = "".join(f"{label.format(n % 2)}{line}\n" for n, line in enumerate(lines))
    assert read(tmp_path, text) == [(row["step"], row["rank"], 10**9) for row in rows]


@pytest.mark.parametrize(
    ("stamps", "starts"),
    [
        ((46053.5, 46053.5 + 1 / 1440), [NOON, NOON + 60 * 10**9]),
        # Seconds since a start can be as large.
        ((46053.5, 46113.5), [46_053_500_000_000, 46_113_500_000_000]),
    ],
)
def test_a_spreadsheets_day_numbers(tmp_path, stamps, starts):
    text = "timestamp,step,rank,step_time\n" + "".join(
        f"{t},{s},0,60\n" for s, t in enumerate(stamps)
    )
    assert read(tmp_path, text, "start_ns") == [(start,) for start in starts]


@pytest.mark.parametrize("writer", ["write_csv", "write_ndjson", "write_parquet"])
def test_columns_with_other_names(tmp_path, writer):
    content = io.BytesIO()
    getattr(pl.DataFrame({"time": [7], "Worker ID": [3], "rank": [0], "own": [20.0]}), writer)(
        content
    )
    columns = ("step=time", "rank=Worker ID", "compute_time_ms=own")
    rows = read(tmp_path, content.getvalue(), "step, rank, step_ns, compute_ns", columns=columns)
    assert rows == [(7, 3, 2 * 10**7, 2 * 10**7)]
    with pytest.raises(UsageError, match="put Laggard's name first"):
        read(
            tmp_path,
            content.getvalue() + b"\n" * (writer != "write_parquet"),
            columns=("own=rank",),
        )


def test_a_table_without_its_header(tmp_path):
    rows = read(tmp_path, "0;1;2\n1;1;3\n", columns=("step", "rank", "step_time"))
    assert rows == [(0, 1, 2 * 10**9), (1, 1, 3 * 10**9)]


def test_the_workers_of_a_real_job_at_alibaba(samples):
    path = samples / "traces/steps-alibaba-pai/job_1_norm.csv"
    assert "--columns step=NAME" in command("diagnose", path).stderr.replace("\n", " ")
    columns = "step=time,rank=worker,compute_time_ms=batch_time_norm"
    found = command("diagnose", path, "--columns", columns, "--format", "json").json()["findings"]
    assert any(f["ranks"] == [6] and 1800 < f["first_step"] < f["last_step"] < 1960 for f in found)


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "likeness"),
    [
        (zipped(), "save a table as CSV"),
        (b'{"lr": 0.1, "token": "hunter2"}', "JSON with the keys lr, token"),
        (b"epoch,loss\n1,0.5\n", "a table of epoch, loss"),
        (b"my password is hunter2\n", "plain text"),
        (bytes(range(256)), "binary data"),
    ],
)
def test_an_unknown_file_is_described_in_brief(tmp_path, content, likeness):
    with pytest.raises(InputError, match=likeness) as error:
        read(tmp_path, content)
    assert "docs/inputs.md" in error.value.cause and len(error.value.cause) < 200
    assert "hunter2" not in error.value.cause


def test_fuzzed_dllogger_files_are_read_or_refused(tmp_path):
    content = dllogger({"train_step_timing in s": 40.0}).encode()
    for frames, _ in outcomes(tmp_path / "fuzzed", content, 60):
        assert (pl.concat(frames)["step_ns"] > 0).all()
