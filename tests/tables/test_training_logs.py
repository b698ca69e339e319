import gzip
from datetime import datetime, timedelta

import pytest

from laggard.errors import InputError
from laggard.readers.files import InputFile
from laggard.readers.tables.training_log import READER
from support.step_jobs import ingested, step_rows, warned


def seconds(job):
    return {step: round(ns / 1e9, 3) for step, ns in job.read("steps", ["step", "step_ns"]).rows()}


def stamp(second):
    return f"{datetime(2026, 1, 1) + timedelta(seconds=second):%Y-%m-%d %H:%M:%S.%f}"


def megatron(step, ms, end=None):
    when = "" if end is None else f"[{stamp(end)}]"
    return (
        f" {when} iteration {step:8}/ 500 | elapsed time per iteration (ms): {ms} | lm loss: 1 |\n"
    )


@pytest.mark.parametrize(
    ("name", "steps", "world_size", "expected"),
    [
        ("megatron_deepspeed", 5, 16, {1: 76.015, 2: 75.254, 5: 74.495}),
        ("megatron_primus_dsv2lite", 20, 8, {1: 78.258, 2: 32.233, 4: 32.025, 6: 39.314}),
        ("megatron_primus_pp2_ep4", 10, 8, {1: 33.426, 2: 0.904, 3: 0.897, 10: 0.656}),
        ("nemo_qwen32b_16gpu", 20, 16, {0: 41.742, 1: 24.345, 2: 24.324, 19: 24.336}),
        ("torchtitan_primus_llama3_8b", 3, 8, {1: 4.585, 2: 0.181, 3: 0.164}),
    ],
)
def test_real_logs(samples, tmp_path, name, steps, world_size, expected):
    job = ingested(tmp_path, log=(samples / "traces/logs" / f"{name}.log").read_bytes())
    assert {step: seconds(job)[step] for step in expected} == pytest.approx(expected, abs=0.0011)
    info = job.info
    assert (info.steps, info.world_size, info.missing_ranks) == (steps, world_size, ())
    assert not job.read("steps")["start_ns"].has_nulls() and not job.files("redone_steps")
    assert "slow steps but no slow rank" in warned(job)


def test_telemetry_is_not_taken_for_a_training_log(samples):
    files = [InputFile(path) for path in (samples / "telemetry").rglob("*") if path.is_file()]
    assert len(files) > 20 and [file.name for file in files if READER.recognises(file)] == []


def test_steps_far_below_the_start_up_chatter(tmp_path):
    chatter = "".join(f"host:1:{n} [0] NCCL INFO Channel 00/0\n" for n in range(70_000))
    log = chatter + megatron(10, 1500.5) + megatron(20, "1200.0/1350.2") + megatron(30, 1234)[:-18]
    job = ingested(tmp_path, log=gzip.compress(log.encode(), 1))
    assert seconds(job) == {10: 1.5, 20: 1.2} and "interval's mean" in warned(job)
    assert "cut short or mixed with other output (line 70003" in warned(job)


@pytest.mark.parametrize("printed", [2000.0, 31000.0])
def test_megatrons_second_time_with_or_without_the_first_in_it(tmp_path, printed):
    job = ingested(tmp_path, log=megatron(1, 60000.0, 60) + megatron(2, printed, 62))
    assert seconds(job) == {1: 60, 2: 2}
    assert job.read("steps")["start_ns"].diff()[1] == 60 * 10**9


def test_a_restart_within_a_log(tmp_path):
    ends = [(1, 10), (2, 20), (3, 30), (2, 500), (3, 510)]
    job = ingested(tmp_path, log="".join(megatron(step, 10_000, end) for step, end in ends))
    assert job.read("redone_steps")["step"].to_list() == [2, 3]


def test_deepspeed_is_timed_by_its_timestamps_not_its_rate(tmp_path):
    line = "[{}] [INFO] [timer.py:260:stop] epoch=0/micro_step={n}/global_step={n}, "
    line += "RunningAvgSamplesPerSec=9.0, CurrSamplesPerSec=9.0\n"
    log = "".join(line.format(stamp(end), n=n) for n, end in [(10, 0), (20, 15), (30, 45)])
    assert seconds(ingested(tmp_path, log=log)) == {20: 1.5, 30: 3}


def titan(rank, step, end, rate):
    return f"[rank{rank}]:[titan] {stamp(end)} - step: {step}  loss: 7.1  tps: {rate:,} \n"


def test_torchtitan_printed_by_every_rank_in_one_log_or_several(tmp_path):
    ends = [(1, 4.5, 1000), (2, 6.5, 2000), (3, 7.5, 4000)]
    both = "".join(titan(r, step, end + r / 99, rate) for step, end, rate in ends for r in (0, 1))
    both += titan(0, 3, 20.5, 9).replace("step:", "validate step:")
    other = "".join(titan(2, step, end + 0.01, rate) for step, end, rate in ends)
    job = ingested(tmp_path, a=both, b=other)
    assert seconds(job) == {1: 4, 2: 2, 3: 1} and not job.files("redone_steps")


def test_torchtitan_without_anything_to_scale_its_rate(tmp_path):
    with pytest.raises(InputError, match="prints a rate and no step time"):
        ingested(tmp_path, log="step: 1  loss: 7.1  tps: 1,000  mfu: 9%\n")


def test_nemo_2_counts_global_steps(tmp_path):
    line = (
        "Training epoch 1, iteration {}/99 | global_step: {} | train_step_timing in s: {} | x: 1\n"
    )
    log = line.format(0, 100, 2.5) + line.format(1, 101, 1.25)
    assert seconds(ingested(tmp_path, log=log)) == {100: 2.5, 101: 1.25}


def test_nemos_progress_bar_repeats_its_old_value(tmp_path):
    bar = "Epoch 0: :  5%|#   | {}/20 [00:41<13:13, v_num=0, train_step_timing in s={}]\r"
    job = ingested(tmp_path, log="".join(bar.format(*pair) for pair in [(1, 9), (2, 9), (2, 7)]))
    assert seconds(job) == {1: 9, 2: 7} and "flattens spikes" in warned(job)


def test_logs_of_two_jobs_that_count_from_zero_and_from_one(tmp_path):
    first = "".join(megatron(step, 10_000, 10 * step) for step in range(4))
    second = "".join(megatron(step, 20_000, 9000 + 20 * step) for step in range(1, 5))
    with pytest.raises(InputError, match="two jobs are mixed"):
        ingested(tmp_path, a=first, b=second)


def test_a_log_is_kept_beside_a_step_table_and_is_no_rank_of_it(tmp_path):
    ingested(tmp_path, table=step_rows(range(3), range(2)))
    job = ingested(tmp_path, log=megatron(5, 1000))
    assert job.read("steps").height == 6
    assert job.recording("training_log").read("steps", ["step", "rank"]).rows() == [(5, 0)]
