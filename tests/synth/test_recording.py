"""The conditions under which a job is written."""

import gzip
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import zstandard
from polars.testing import assert_frame_equal

from laggard.api.synth import Layout, Recording, synth
from laggard.errors import InputError, UsageError
from laggard.kernels.simulation import fill_templates
from laggard.simulate.synthetic import run
from laggard.simulate.synthetic.templates import Formatter
from support.cli import laggard
from support.synthetic import collectives, end, load, spans


@pytest.fixture
def record(tmp_path):
    def make(ranks=4, steps=4, seed=0, **conditions):
        folder = tmp_path / f"job-{len(list(tmp_path.iterdir()))}"
        recording = Recording(**conditions)
        return synth(folder, ranks=ranks, steps=steps, seed=seed, recording=recording)

    return make


def contents(truth):
    return {path.name: path.read_bytes() for path in sorted(Path(truth.path).iterdir())}


@pytest.mark.parametrize("conditions", [{"compression": "gzip"}, {"kind": "parquet"}])
def test_a_seed_fixes_every_byte(record, conditions):
    first, again, other = (contents(record(seed=seed, **conditions)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("compression", "suffix"), [("gzip", ".gz"), ("zstd", ".zst")])
def test_compression_keeps_the_content(record, compression, suffix):
    packed = Path(record(compression=compression).path) / f"rank-0.pt.trace.json{suffix}"
    with (gzip if compression == "gzip" else zstandard).open(packed) as file:
        assert file.read() == contents(record())["rank-0.pt.trace.json"]


def test_clocks_differ_and_drift_as_the_truth_says(record):
    truth = record(ranks=6, gpus_per_host=2, clock_offset_ms=7.2e6, clock_drift_ppm=500)
    assert sorted(truth.clock_offset_ns) == [0, 0, 36e11, 36e11, 72e11, 72e11]
    assert max(truth.clock_drift_ppm) == 500
    traces = load(truth)
    start_us = (truth.recording.start_ns - traces[0]["baseTimeNanoseconds"]) / 1000
    for members in collectives(traces).values():
        for rank, event in members.items():
            drift = (end(members[0]) - start_us) * truth.clock_drift_ppm[rank] * 1e-6
            expected = truth.clock_offset_ns[rank] / 1000 + drift
            assert end(event) - end(members[0]) == pytest.approx(expected, abs=5)


def test_missing_and_truncated_files(record):
    whole, damaged = contents(record()), contents(record(missing_ranks=[1], truncated_ranks=[2]))
    assert sorted(whole.keys() - damaged.keys()) == ["rank-1.pt.trace.json"]
    name = "rank-2.pt.trace.json"
    assert whole[name].startswith(damaged[name])
    assert 0.6 < len(damaged[name]) / len(whole[name]) < 0.8


def test_a_lost_collective_and_a_late_start(record):
    traces = load(record(lost_collective_ranks=[1], late_start_ranks=[2]))
    assert [len(spans(traces[rank], "kernel", "nccl")) for rank in range(4)] == [16, 15, 12, 16]
    assert spans(traces[2], name="ProfilerStep")[0]["name"] == "ProfilerStep#1"


def test_lost_events(record):
    whole, holed = (load(record(steps=20, lost_events=share))[0] for share in (0, 0.2))
    assert 0.7 < len(spans(holed, "kernel")) / len(spans(whole, "kernel")) < 0.9
    assert len(spans(holed, name="ProfilerStep")) == 20


@pytest.mark.parametrize(
    ("condition", "gone"),
    [
        ({"step_markers": False}, [b"ProfilerStep"]),
        ({"group_metadata": False}, [b"pg_config", b"Process Group", b"Seq", b"Collective name"]),
        ({"group_descriptions": False}, [b"default_pg"]),
        ({"sequence_numbers": False}, [b"Seq"]),
        ({"shapes": False}, [b"Input Dims"]),
        ({"host_names": False}, [b"gpu-0000"]),
        ({"old_kernel_names": True}, [b"ncclDevKernel"]),
    ],
)
def test_details_can_be_left_out(record, condition, gone):
    usual, bare = (contents(record(**each))["rank-0.pt.trace.json"] for each in ({}, condition))
    assert all(text in usual and text not in bare for text in gone)
    assert len(spans(json.loads(bare), "kernel", "nccl")) == 16


def test_shuffled_names_and_stray_files(record):
    files = contents(record(ranks=8, shuffled_names=True, stray_files=True))
    ranks = [
        json.loads(files.pop(f"rank-{label}.pt.trace.json"))["distributedInfo"]["rank"]
        for label in range(8)
    ]
    assert ranks != sorted(ranks) == list(range(8))
    assert len(files) == 3


def test_a_merged_file_holds_every_rank(record):
    merged = json.loads(contents(record(merged=True))["merged.json"])
    kernels = spans(merged, "kernel")
    assert len({event["args"]["correlation"] for event in kernels}) == len(kernels)
    for rank, trace in load(record()).items():
        own = [event["dur"] for event in kernels if event["args"]["rank"] == rank]
        assert own == [event["dur"] for event in spans(trace, "kernel")]


def test_every_kind_of_table_holds_the_times_of_the_trace(record):
    def read(kind, reader, **options):
        return reader(Path(record(kind=kind).path) / f"steps.{kind}", **options)

    csv = read("csv", pl.read_csv)
    assert_frame_equal(read("tsv", pl.read_csv, separator="\t"), csv)
    assert_frame_equal(read("jsonl", pl.read_ndjson), csv)
    microseconds = read("parquet", pl.read_parquet)["step_time_us"].to_numpy()
    assert microseconds == pytest.approx(csv["step_time"].to_numpy() * 1e6)
    traced = [event["dur"] for event in spans(load(record())[3], name="ProfilerStep")]
    assert microseconds[3::4] == pytest.approx(traced, abs=1)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_streamed_table_in_pieces_is_the_same_table(record, monkeypatch, kind):
    read = getattr(pl, f"read_{kind}")
    whole = read(Path(record(kind=kind, steps=30).path) / f"steps.{kind}")
    monkeypatch.setattr(run, "_STRETCH_CELLS", 28)
    pieces = sorted(Path(record(kind=kind, steps=30, pieces=3).path).iterdir())
    assert [len(read(piece)) for piece in pieces] == [40, 40, 40]
    assert_frame_equal(pl.concat(map(read, pieces)), whole)


def test_a_table_can_lack_columns_and_rows(record):
    truth = record(kind="csv", columns=["wait_time"], missing_ranks=[0], late_start_ranks=[1])
    frame = pl.read_csv(Path(truth.path) / "steps.csv")
    assert frame.columns == ["step", "rank", "step_time", "wait_time"]
    assert frame.select("step", "rank").rows()[:3] == [(0, 2), (0, 3), (1, 1)]


def test_the_formatter_agrees_with_python():
    styles = {
        "n": fill_templates.INTEGER,
        "t": fill_templates.THOUSANDTHS,
        "s": fill_templates.TEXT,
    }
    formatter = Formatter(["<n> <int> é<t>;", "<s><n>"], styles, ["", "text"])
    random = np.random.default_rng(0)
    values = random.integers(0, 2**63, (500, 3)) >> random.integers(0, 64, (500, 3))
    values[:, 2] %= 2
    chosen = random.integers(-1, 2, 500)
    expected = [
        [f"{n} <int> é{t // 1000}.{t % 1000:03d};", f"{'text' * s}{n}", ""][template]
        for template, (n, t, s) in zip(chosen, values.tolist(), strict=True)
    ]
    assert formatter.format(chosen, values).decode() == "".join(expected)


def test_existing_files_are_left_alone(tmp_path):
    (tmp_path / "precious.json").write_text("{}")
    for target in (tmp_path, tmp_path / "precious.json"):
        with pytest.raises(InputError, match=r"not empty|cannot write"):
            synth(target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"layout": Layout(tensor=3)}, "must be a multiple"),
        (lambda: {"layout": Layout(chunks=2)}, "interleaving needs"),
        (lambda: {"steps": 0}, "steps must be"),
        (lambda: {"steps": 10**8}, "over 100 GB"),
        (lambda: {"recording": Recording(missing_ranks=[8])}, "missing_ranks must be"),
        (lambda: {"recording": Recording(kind="csv", merged=True)}, "does not apply to csv"),
    ],
)
def test_impossible_jobs_are_refused(tmp_path, make, message):
    with pytest.raises(UsageError, match=message):
        synth(tmp_path / "job", **make())


def test_the_command_passes_its_options_on(tmp_path):
    options = "--ranks 4 --steps 3 --pipeline 2 --jitter 0.02 --no-shapes --missing-ranks 0,2-3"
    fault = ["--fault", "slow_worker:ranks=1"]
    truth = laggard("synth", tmp_path / "a", *options.split(), *fault, "--format", "json").json()
    assert (truth["stages"], truth["job"]["noise"]["jitter"]) == ([0, 0, 1, 1], 0.02)
    (only,) = (tmp_path / "a").iterdir()
    assert only.name == "rank-1.pt.trace.json"
    assert "Input Dims" not in only.read_text()

    run = laggard("synth", tmp_path / "b", "--kind", "csv", "--columns", "host,tokens", *fault)
    assert "slow_worker" in run.stdout
    assert (tmp_path / "b/steps.csv").read_text().startswith("step,rank,step_time,host,tokens\n")
    assert laggard("synth", tmp_path / "c", "--fault", "gremlins").status == 2


def device_records(trace):
    return spans(trace, "kernel") + spans(trace, "gpu_memcpy")


def test_kernel_records_are_lost_or_zeroed_and_their_launches_kept(record):
    traces = load(record(steps=6, lost_kernel_ranks=[1], zeroed_kernel_ranks=[2]))
    assert len({len(spans(trace, "cuda_runtime")) for trace in traces.values()}) == 1
    whole, lost, zeroed = (device_records(traces[rank]) for rank in range(3))
    assert len(lost) == pytest.approx(len(whole) * 2 / 3, abs=1)
    assert lost[0]["ts"] > end(spans(traces[1], name="ProfilerStep#1")[0])
    assert sum(event["ts"] == event["dur"] == 0 for event in zeroed) == len(whole) // 3


def test_the_others_wait_for_a_slow_profiler_but_the_truth_does_not(record):
    truth = record(slow_profiler_ranks=[2])
    first = [spans(load(truth)[rank], name="ProfilerStep#0")[0]["dur"] for rank in (0, 2)]
    assert first[0] - first[1] == pytest.approx(12e6, rel=0.01)
    assert truth.step_s == record().step_s


def test_a_clock_jumps_on_the_last_host_only(record):
    steady, jumping = (load(record(gpus_per_host=2, clock_jump_ms=ms)) for ms in (0, 70))

    def shifts(rank):
        pairs = zip(*(spans(each[rank], "kernel") for each in (steady, jumping)), strict=True)
        return {round(moved["ts"] - true["ts"]) for true, moved in pairs}

    assert [shifts(rank) for rank in (1, 2)] == [{0}, {0, 70_000}]


def test_a_cut_window_starts_and_ends_inside_a_step(record):
    whole, cut = (load(record(cut_window=flag))[1] for flag in (False, True))
    assert [event["name"][-1] for event in spans(cut, name="ProfilerStep")] == ["1", "2"]
    assert 0.5 < len(spans(cut, "kernel")) / len(spans(whole, "kernel")) < 0.8


def table_of(truth):
    return pl.read_csv(Path(truth.path) / "steps.csv", try_parse_dates=True)


def test_a_table_can_time_its_parts_wrongly(record):
    right = table_of(record(kind="csv"))
    wrong = table_of(record(kind="csv", compute_holds_wait=True, loading_between_steps=True))
    assert set(right.columns) - set(wrong.columns) == {"wait_time", "dataload_time"}
    later = (wrong["timestamp"] - right["timestamp"]).dt.total_microseconds() / 1e6
    for found, expected in [
        (wrong["compute_time"], right["compute_time"] + right["wait_time"]),
        (wrong["step_time"], right["step_time"] - right["dataload_time"]),
        (later, right["dataload_time"]),
    ]:
        assert found.to_numpy() == pytest.approx(expected.to_numpy(), abs=2e-6)


@pytest.mark.parametrize(
    ("replaced", "after"), [([3], ["gpu-0000", "spare-0001"]), ([], ["gpu-0001", "gpu-0000"])]
)
def test_a_job_restarts_on_other_hosts(record, replaced, after):
    frame = table_of(record(kind="csv", gpus_per_host=2, restart_step=2, replaced_ranks=replaced))
    hosts = frame["host"].to_numpy().reshape(4, 4)[:, ::2]
    assert hosts.tolist() == [["gpu-0000", "gpu-0001"]] * 2 + [after] * 2
    assert frame.filter(rank=0)["timestamp"].diff().dt.total_minutes().to_list()[1:] == [0, 10, 0]
