"""Records real gloo jobs: NAME/rank-N.json.gz and NAME.truth.json for each, in a folder."""

import argparse
import json
from pathlib import Path

from benchmarks.gloo_jobs.jobs import CAUSES, LAYOUTS, STANDARD, Job
from benchmarks.gloo_jobs.record import record


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(","))


def _levels(text: str) -> tuple[tuple[int, ...], ...]:
    return tuple(_numbers(level.replace(":", ",")) for level in text.split(","))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=STANDARD, help="part of the standard set")
    own = parser.add_argument_group("one job of your own, in place of the standard set")
    own.add_argument("--layout", choices=LAYOUTS)
    own.add_argument("--fault", choices=CAUSES)
    own.add_argument("--rank", type=int, help="the rank at fault")
    own.add_argument("--factor", type=float, help="how many times longer slow operators take")
    own.add_argument("--delay-s", type=float, help="what the other faults add to a step")
    own.add_argument("--probability", type=float, help="chance of a random stall")
    own.add_argument("--split", type=_numbers, help="layers in each stage, as 1,2,2,3")
    own.add_argument("--averaging", type=_levels, help="PERIOD:GROUP_SIZE levels, as 2:2,4:4")
    own.add_argument("--steps", type=int)
    own.add_argument("--gc-spans", action="store_true")
    own.add_argument("--no-profile", dest="profile", action="store_false")
    return parser


def main() -> None:
    options = vars(_parser().parse_args())
    folder, names = options.pop("folder"), options.pop("only", STANDARD)
    jobs = {"job": Job(**options)} if options else {name: STANDARD[name] for name in names}
    for name, job in jobs.items():
        truth = record(job, folder / name)
        (folder / f"{name}.truth.json").write_text(json.dumps(truth, indent=1))
        print(f"{name}: {truth['step_s'] * 1000:.1f} ms a step", flush=True)


if __name__ == "__main__":
    main()
