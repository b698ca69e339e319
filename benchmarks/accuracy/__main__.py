"""Scores `diagnose` on generated jobs. Tune on the default seeds; publish from --held-out."""

import argparse
import os
from itertools import islice
from pathlib import Path

from benchmarks.accuracy import cases, summary
from benchmarks.accuracy.plot import detection_svg
from benchmarks.accuracy.trials import prepare_worker, run_trial, run_trials
from laggard.kernels.threads import thread_count


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    prepare_worker()
    if options.seed:
        for seed in options.seed:
            print(summary.describe_miss(run_trial(seed, options.keep)))
        return
    # Workers read this as they import Polars.
    os.environ["POLARS_MAX_THREADS"] = "1"
    seeds = (cases.HELD_OUT_SEEDS if options.held_out else cases.TUNING_SEEDS)[options.skip :]
    wanted = (seed for seed in seeds[: 200 * options.jobs] if _wanted(seed, options))
    trials = []
    for trial in run_trials(list(islice(wanted, options.jobs)), options.workers):
        trials.append(trial)
        if options.misses and trial.errors:
            print(summary.describe_miss(trial), flush=True)
    print(f"\n{summary.tables(trials)}\n\n{sum(trial.seconds for trial in trials):.0f} s of CPU.")
    if options.misses:
        print("To look into a miss: python -m benchmarks.accuracy --seed SEED --keep FOLDER")
    if options.plot:
        options.plot.write_text(detection_svg(trials))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--jobs", type=int, default=1000, help="how many to run")
    add("--held-out", action="store_true", help="use the seeds that nothing was tuned on")
    add("--skip", type=int, default=0, help="start this many seeds into the range")
    add("--scenario", nargs="+", choices=cases.SCENARIOS, default=cases.SCENARIOS)
    add("--layout", nargs="+", choices=cases.LAYOUTS, default=cases.LAYOUTS)
    add("--input", choices=("kineto", "table"), help="only this kind of input")
    add("--max-ranks", type=int, default=4096, help="leave out larger jobs")
    add("--misses", action="store_true", help="list each job that was got wrong")
    add("--plot", type=Path, metavar="SVG", help="draw detection against fault size")
    add("--seed", type=int, nargs="+", help="run and describe just these jobs")
    add("--keep", type=Path, metavar="FOLDER", help="with --seed: keep files, truth and lake here")
    add("--workers", type=int, default=thread_count(), help="processes")
    return parser


def _wanted(seed: int, options: argparse.Namespace) -> bool:
    case = cases.make_case(seed)
    return (
        case.scenario in options.scenario
        and case.layout in options.layout
        and case.job.ranks <= options.max_ranks
        and options.input in (None, "kineto" if case.recording.kind == "kineto" else "table")
    )


if __name__ == "__main__":
    main()
