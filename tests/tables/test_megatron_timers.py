import polars as pl
import pytest

import laggard
from support.fuzzing import outcomes
from support.megatron_logs import SETTINGS, block, iteration, with_timers


def diagnosed(tmp_path, text):
    (tmp_path / "train.log").write_text(text)
    return laggard.diagnose(tmp_path / "train.log")


@pytest.mark.parametrize("label", ["", "15: [default7]:"])
def test_a_slow_tensor_parallel_group(tmp_path, label):
    text = "".join(label + line for line in with_timers(slow=(10, 11)).splitlines(keepends=True))
    result = diagnosed(tmp_path, text)
    found = result.findings[0]
    assert (found.cause, found.ranks, result.steps) == ("slow_worker", [10, 11], 40)
    assert found.confidence == "likely"
    assert "slow group but not the slow GPU" in " ".join(result.coverage.warnings)


def test_fetching_the_batch_is_no_compute(tmp_path):
    found = diagnosed(tmp_path, with_timers(starved=(2, 3))).findings[0]
    assert (found.cause, found.ranks) == ("data_loading", [2, 3])


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        (SETTINGS, [0] * 8 + [1] * 8),
        ("", [0] * 8 + [1] * 8),
        (SETTINGS + "  use_tp_pp_dp_mapping ..... True\n", [0, 0, 1, 1] * 4),
    ],
)
def test_stages(tmp_path, settings, stages):
    diagnosed(tmp_path, with_timers(settings=settings, steps=3))
    assert laggard.sql("SELECT stage FROM ranks ORDER BY rank")["stage"].to_list() == stages


@pytest.mark.parametrize(
    ("passes", "sync", "culprits"),
    [
        ((800, 1000), (210, 10), [3]),
        ((1010, 1010), (210, 10), [3]),
        # A barrier before each timer hides who waited.
        ((1010, 1010), (10, 10), None),
    ],
)
def test_level_one_counts_only_if_it_tells_ranks_apart(tmp_path, passes, sync, culprits):
    timers = {"forward-backward": passes, "all-grads-sync": sync}
    timers = {name: {rank: times[rank == 3] for rank in range(4)} for name, times in timers.items()}
    result = diagnosed(tmp_path, "".join(iteration(s, 1030) + block(timers) for s in range(1, 31)))
    assert result.coverage.ranks_seen == (4 if culprits else 1)
    assert [found.ranks for found in result.findings] == ([culprits] if culprits else [])


def test_a_block_that_lost_a_line_is_skipped_whole(tmp_path):
    lines = with_timers(steps=10).splitlines(keepends=True)
    fifth = [at for at, line in enumerate(lines) if "backward-compute" in line][4]
    lines.insert(fifth + 3, "Warning:\n")
    result = diagnosed(tmp_path, "".join(lines))
    assert (result.steps, result.findings) == (9, [])
    assert "1 line opening timers that were skipped" in " ".join(result.coverage.warnings)


def test_fuzzed_logs_are_read_or_refused(tmp_path):
    for frames, _ in outcomes(tmp_path / "fuzzed", with_timers(steps=4).encode(), 60):
        assert (pl.concat(frames)["step_ns"] > 0).all()
