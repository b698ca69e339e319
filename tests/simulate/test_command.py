import csv
import inspect

import pytest

from laggard import UsageError, simulate
from laggard.cli.commands import simulate as commands
from support.cli import laggard

MODELS = {
    "barrier": "By cluster size",
    "pipeline": "stage   3 ",
    "hierarchical": "changes convergence",
    "async": "Error against time",
    "ntp": "drop_replica",
}


def run(arguments, **options):
    return laggard("simulate", *arguments.split(), **options)


def test_barrier_as_json():
    result = run(
        "barrier --gpus 64 --slow-gpus 1 --slow-speed 0.7 --load-ms 30 --compute-ms 300 "
        "--allreduce-ms 80 --variability 0 --price 2 --format json"
    ).json()
    expected = {
        "step_s": 0.5386,
        "efficiency": 0.7613,
        "useful_compute": 0.5570,
        "reported_utilization": 0.9443,
        "lost_gpu_hours_per_day": 366.7,
        "lost_cost_per_day": 733.4,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_money_appears_only_with_a_price():
    assert "Money" not in run("barrier").stdout
    assert "733 a day" in run("barrier --price 2").stdout


@pytest.mark.parametrize("model", MODELS)
def test_every_model_draws_and_exports(model):
    assert MODELS[model] in run(model, terminal=True).stdout
    rows = list(csv.DictReader(run(f"{model} --format csv").stdout.splitlines()))
    assert len(rows) == (4 if model in ("async", "ntp") else 1)
    assert any("_low" in column for column in rows[0])


@pytest.mark.parametrize("name", ["barrier", "pipeline", "hierarchical", "asynchronous", "ntp"])
def test_commands_have_their_models_parameters_and_defaults(name):
    def defaults(function):
        parameters = inspect.signature(function).parameters
        outputs = ("format", "out", "html")
        return {key: each.default or None for key, each in parameters.items() if key not in outputs}

    assert defaults(getattr(commands, name)) == defaults(getattr(simulate, name))


def test_lists_are_parsed():
    assert run("hierarchical --levels 4:16,8:all --format json").json()["levels"] == {
        "4": 16,
        "8": 64,
    }
    uneven = run("pipeline --schedule gpipe --stages 2 --stage-loads 1,2 --format json").json()
    assert uneven["step_s"] == pytest.approx(0.03 * 25)


def test_a_diverged_run_is_still_json():
    result = run("async --learning-rate 5 --format json").json()
    assert result["methods"][-1]["final_error"] is None
    assert "diverged" in run("async --learning-rate 5").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("barrier --gpus 0", "gpus must be between 1 and"),
        ("barrier --gpus 8 --slow-gpus 9", "slow_gpus must be between 0 and 8"),
        ("barrier --slow-speed 0", "slow_speed must be"),
        ("barrier --compute-ms nan", "compute_ms must be"),
        ("barrier --price -1", "price must be at least 0"),
        ("barrier --price inf", "price must be"),
        ("barrier --seed -1", "seed must be"),
        ("pipeline --stage-loads 1,2", "needs 4 numbers"),
        ("pipeline --stage-loads 1,x", "cannot read"),
        ("pipeline --schedule interleaved --microbatches 6", "multiple of the 4 stages"),
        ("pipeline --schedule gpipe --adapt-warmup", "only to 1f1b"),
        ("pipeline --slow-link 3 --link-delay-ms 5", "slow_link must be between 0 and 2"),
        ("pipeline --stall-ms 5 --stall-step 3", "a step must follow"),
        ("pipeline --microbatches 1000000", "must be at most"),
        ("hierarchical --levels 2:7,8:64", "do not divide"),
        ("hierarchical --levels 2:8", "must average all 64"),
        ("hierarchical --levels 2:8,2:64", "given twice"),
        ("hierarchical --gpus 16000000 --steps 9000000", "too much"),
        ("async --k 9", "k must be between 1 and 8"),
        ("async --random-ms 0", "takes time"),
        ("ntp --gpus 100", "multiple of tensor"),
    ],
)
def test_impossible_parameters_are_a_usage_error(arguments, message):
    result = run(arguments)
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("name", ["barrier", "pipeline", "hierarchical", "asynchronous", "ntp"])
def test_counts_are_whole_and_never_negative(name):
    model = getattr(simulate, name)
    for key, parameter in inspect.signature(model).parameters.items():
        for value in (-1, 2.5, 10**30) if parameter.annotation in (int, int | None) else ():
            with pytest.raises(UsageError, match=key):
                model(**{key: value})
