import random

import polars as pl
import pytest

import laggard
from support.fuzzing import outcomes

pytest.importorskip("tensorboard")
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

T0 = 1_780_000_000


def write(folder, records, style="plain"):
    """TensorBoard's own writer, given (wall time, step, {tag: value})."""
    writer = EventFileWriter(str(folder))
    for wall, step, values in records:
        for tag, value in values.items():
            content = {
                "plain": {"simple_value": value},
                "float": {"tensor": tensor_pb2.TensorProto(dtype=1, float_val=[value])},
                "double": {"tensor": tensor_pb2.TensorProto(dtype=2, double_val=[value])},
            }[style]
            summary = summary_pb2.Summary(value=[summary_pb2.Summary.Value(tag=tag, **content)])
            writer.add_event(event_pb2.Event(wall_time=T0 + wall, step=step, summary=summary))
    writer.close()
    return next(folder.iterdir())


def seconds(path):
    job = laggard.ingest(path, job="run")
    rows = laggard.sql("SELECT step, round(step_ns / 1e9, 3) FROM steps ORDER BY step").rows()
    return dict(rows), " ".join(job.warnings)


@pytest.mark.parametrize("style", ["plain", "float", "double"])
@pytest.mark.parametrize("tag", ["iteration-time", "time_metrics/end_to_end(s)", "perf/step_time"])
def test_step_times_by_their_tag(tmp_path, tag, style):
    records = [(9 * step, step, {"loss": 3.0, tag: 1.5 * step}) for step in (1, 2, 3)]
    records.append((30, 4096, {"iteration-time vs samples": 4.5, "eval/step_time": 9.0}))
    assert seconds(write(tmp_path / "tb", records, style))[0] == {1: 1.5, 2: 3.0, 3: 4.5}


def test_without_such_a_tag_the_clock_tells(tmp_path):
    write(tmp_path / "tb/train", [(t, s, {"loss": 1.0}) for t, s in ((0, 10), (20, 20), (50, 30))])
    write(tmp_path / "tb/validation", [(t, s, {"loss": 1.0}) for t, s in ((60, 0), (90, 30))])
    steps, warnings = seconds(tmp_path / "tb")
    assert steps == {20: 2.0, 30: 3.0} and "when the steps were logged" in warnings


def test_torchtitans_ranks_name_a_slow_loader(tmp_path):
    noise = random.Random(0)
    for rank in range(4):
        loading = lambda: (0.3 if rank == 2 else 0.01) * noise.gauss(1, 0.02)  # noqa: B023, E731
        records = [
            (
                1.3 * step,
                step,
                {
                    "time_metrics/end_to_end(s)": 1.3,
                    # It has two microbatches.
                    "time_metrics/data_loading(s)": loading() / 2,
                    "time_metrics/data_loading(%)": 100 * loading() / 1.3,
                },
            )
            for step in range(1, 61)
        ]
        write(tmp_path / f"tb/20260528-202{6 + rank % 2}/rank_{rank}", records)
    found = laggard.diagnose(tmp_path / "tb").findings[0]
    assert (found.cause, found.ranks) == ("data_loading", [2])
    assert found.lost_fraction == pytest.approx(0.29 / 1.3, rel=0.1)


def test_a_step_table_beside_event_files_is_not_mixed_with_them(tmp_path):
    write(tmp_path / "run/tb", [(step, step, {"iteration-time": 9.0}) for step in (1, 2)])
    (tmp_path / "run/steps.csv").write_text("step,rank,step_time\n1,0,1\n2,0,1\n1,1,1\n2,1,1\n")
    assert laggard.diagnose(tmp_path / "run").step_s == 1


def test_damage_costs_only_its_own_records_and_is_counted(tmp_path):
    records = [(step, step, {"iteration-time": 0.5 + step}) for step in range(1, 41)]
    content = write(tmp_path / "tb", records).read_bytes()
    for frames, warnings in outcomes(tmp_path / "fuzzed", content, 200):
        rows = pl.concat(frames).select("step", "step_ns").rows() if frames else []
        assert all(length == (0.5 + step) * 1e9 for step, length in rows)
        steps = [step for step, _ in rows]
        # Only a cut between two records leaves no trace.
        assert warnings or steps == list(range(1, len(steps) + 1))
