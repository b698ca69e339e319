"""Scores `diagnose` on generated jobs. Tune on the default seeds; publish from --held-out."""

import argparse
import os
from itertools import islice
from pathlib import Path

from benchmarks.accuracy import cases, summary
from benchmarks.accuracy.draws import Case
from benchmarks.accuracy.plot import detection_svg
from benchmarks.accuracy.trials import prepare_worker, run_trials
from laggard.kernels.threads import thread_count


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    prepare_worker()
    make_case = cases.SETS[options.set]
    cache = options.keep or options.cache
    how = {"rebuild": options.rebuild, "keep_files": bool(options.keep)}
    if options.seed:
        for trial in run_trials([make_case(seed) for seed in options.seed], 1, cache, **how):
            print(summary.describe_miss(trial))
        return
    # Workers read this as they import Polars.
    os.environ["POLARS_MAX_THREADS"] = "1"
    seeds = (cases.HELD_OUT_SEEDS if options.held_out else cases.TUNING_SEEDS)[options.skip :]
    drawn = map(make_case, seeds[: 200 * options.jobs])
    wanted = list(islice((case for case in drawn if _wanted(case, options)), options.jobs))
    trials = []
    for trial in run_trials(wanted, options.workers, cache, **how):
        trials.append(trial)
        if options.misses and set(trial.errors) - set(options.ignore):
            print(summary.describe_miss(trial), flush=True)
    print(f"\n{summary.tables(trials)}\n\n{sum(trial.seconds for trial in trials):.0f} s of CPU.")
    if options.misses:
        print(f"To look into a miss, run again with --set {options.set} --seed SEED --keep FOLDER")
    if options.plot:
        options.plot.write_text(detection_svg(trials))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--set", choices=cases.SETS, default="ordinary", help="which mix of jobs")
    add("--jobs", type=int, default=1000, help="how many to run")
    add("--held-out", action="store_true", help="use the seeds that nothing was tuned on")
    add("--skip", type=int, default=0, help="start this many seeds into the range")
    add("--scenario", nargs="+", choices=cases.SCENARIOS, default=cases.SCENARIOS)
    add("--layout", nargs="+", choices=cases.LAYOUTS, default=cases.LAYOUTS)
    add("--input", choices=("kineto", "table"), help="only this kind of input")
    add("--max-ranks", type=int, default=4096, help="leave out larger jobs")
    add("--misses", action="store_true", help="list each job that was got wrong")
    add("--ignore", nargs="+", default=[], metavar="ERROR", help="do not list these, as `range`")
    add("--plot", type=Path, metavar="SVG", help="draw detection against fault size")
    add("--seed", type=int, nargs="+", help="run and describe just these jobs")
    add("--cache", type=Path, metavar="FOLDER", help="keep truths and lakes here, and reuse them")
    add("--keep", type=Path, metavar="FOLDER", help="the same, and keep the generated files too")
    add("--rebuild", action="store_true", help="generate and ingest cached jobs again")
    add("--workers", type=int, default=thread_count(), help="processes")
    return parser


def _wanted(case: Case, options: argparse.Namespace) -> bool:
    return (
        case.scenario in options.scenario
        and case.layout in options.layout
        and case.job.ranks <= options.max_ranks
        and options.input in (None, "kineto" if case.recording.kind == "kineto" else "table")
    )


if __name__ == "__main__":
    main()
