import numpy as np
import pytest
from scipy import stats

from laggard import simulate


def strategies(**parameters):
    return {each.strategy: each for each in simulate.ntp(**parameters).strategies}


def test_a_tenth_of_a_percent_of_failures_idles_six_percent_without_it():
    result = strategies(tensor=64, failed_fraction=0.001)
    assert result["drop_replica"].lost_fraction == pytest.approx(1 - 0.999**64, rel=0.01)
    assert result["ntp"].lost_fraction == pytest.approx(0.001, rel=0.01)
    assert result["ntp_boost"].throughput == 1
    assert result["ntp_boost"].boosted_gpus == pytest.approx(32_768 * (0.999 - 0.999**64), rel=0.01)


def test_spares_restore_throughput_and_are_paid_for():
    plenty, none = (strategies(spare_groups=count) for count in (128, 0))
    assert (plenty["spares"].throughput, plenty["spares"].lost_fraction) == (1, 0.2)
    assert none["spares"].throughput == pytest.approx(none["drop_replica"].throughput)


def test_a_smaller_batch_drops_whole_samples():
    failed = np.arange(9)
    kept = stats.binom.pmf(failed, 8, 0.05) @ ((8 - failed) // 2 / 4 * (failed <= 3))
    result = strategies(gpus=4096, tensor=8, failed_fraction=0.05, local_batch=4, min_tensor=5)
    assert result["ntp"].throughput == pytest.approx(kept, rel=0.001)


def test_pipelines_against_a_gpu_by_gpu_reference():
    alive = (np.random.default_rng(0).random((20_000, 12, 8)) > 0.04).sum(axis=2)
    weakest = np.sort(alive, axis=1)[:, ::3]
    result = strategies(
        gpus=96, tensor=8, pipeline=3, failed_fraction=0.04, min_tensor=6, boost=0.2
    )
    speeds = {
        "drop_replica": weakest == 8,
        "ntp": weakest / 8 * (weakest >= 6),
        "ntp_boost": np.minimum(1, weakest / 8 * 1.2) * (weakest >= 6),
    }
    for name, speed in speeds.items():
        assert result[name].throughput == pytest.approx(speed.mean(), abs=0.006)


@pytest.mark.parametrize("failed", [0, 1])
def test_no_failure_and_total_failure(failed):
    assert {each.throughput for each in strategies(failed_fraction=failed).values()} == {1 - failed}
