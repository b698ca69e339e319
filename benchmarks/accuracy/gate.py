"""The accuracy gate: no job in gate.txt may get an answer wrong that it once got right.

After a change that is meant to move answers, run it with --update and read the diff of gate.txt.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy.cache import prepared
from benchmarks.accuracy.cases import case_named
from benchmarks.accuracy.draws import Case
from benchmarks.accuracy.real_jobs import REAL_JOBS
from benchmarks.accuracy.scoring import HARMLESS_COST
from benchmarks.accuracy.trials import describe_diagnosis, describe_error, judge, prepare_worker
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Diagnosis
from laggard.api.synth import Truth
from laggard.lake import StoredJob

PINS = Path(__file__).with_name("gate.txt")
_HEADER = "# A job, then what the diagnosis is known to get wrong about it. See gate.py.\n"


@dataclass(frozen=True)
class GateJob:
    """A job in a lake, and the way to mark its diagnosis."""

    name: str
    stored: StoredJob
    mark: Callable[[Diagnosis], set[str]]

    def run(self) -> tuple[set[str], str]:
        """What is wrong with a fresh diagnosis, and that diagnosis in a line."""
        from laggard.analysis.diagnosis.diagnose import diagnose

        try:
            diagnosis = diagnose(self.stored)
        except Exception as error:
            return {"failed"}, describe_error(error)
        return self.mark(diagnosis), describe_diagnosis(diagnosis)


def load_job(name: str, cache: Path) -> GateJob:
    if real := REAL_JOBS.get(name):
        return GateJob(name, real.stored(cache / name), real.misses)
    case = case_named(name)
    with prepared(case, cache) as (truth, stored):
        return GateJob(name, stored, lambda diagnosis: _misses(case, truth, diagnosis))


def read_pins() -> dict[str, set[str]]:
    lines = (line.partition(":") for line in PINS.read_text().splitlines() if line[:1].isalpha())
    return {name: set(filter(None, map(str.strip, known.split(",")))) for name, _, known in lines}


def write_pins(pins: Mapping[str, set[str]]) -> None:
    lines = (f"{name}: {', '.join(sorted(known))}".rstrip(": ") for name, known in pins.items())
    PINS.write_text(_HEADER + "\n".join(lines) + "\n")


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="keep and reuse the lakes")


def _misses(case: Case, truth: Truth, diagnosis: Diagnosis) -> set[str]:
    """Stricter than the benchmark: faults too small for it count, and so does undue doubt."""
    trial = judge(case, truth, diagnosis)
    marks = [mark for mark in trial.marks if mark.true_cost >= HARMLESS_COST]
    due = [mark for mark in marks if mark.true_cost >= DEFAULT_MIN_LOSS]
    checks = {
        "called healthy": due and diagnosis.verdict == "healthy",
        "inconclusive": diagnosis.verdict == "inconclusive",
        "culprit": not all(mark.culprit for mark in due),
        "cause": not all(mark.named_cause for mark in due),
        "cost": not all(mark.priced for mark in due),
        "range": not all(mark.in_range for mark in due),
        "steps": not all(mark.timed for mark in due),
        "unconfirmed": not all(mark.confirmed for mark in due),
        "extra finding": len(diagnosis.findings) > len(truth.faults),
        "idle suspect": diagnosis.suspects and not marks,
    }
    return {*trial.errors, *(name for name, wrong in checks.items() if wrong)}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.gate", description=__doc__)
    parser.add_argument("--update", action="store_true", help="pin today's answers")
    parser.add_argument("--add", nargs="+", default=[], metavar="JOB", help="pin these jobs too")
    add_cache_option(parser)
    options = parser.parse_args(arguments)
    prepare_worker()
    pins, worse, better = read_pins(), 0, 0
    with tempfile.TemporaryDirectory(prefix="laggard-gate-") as scratch:
        for name in dict.fromkeys([*pins, *options.add]):
            misses, found = load_job(name, options.cache or Path(scratch)).run()
            known = pins.get(name, misses)
            if new := misses - known:
                print(f"{name} [{', '.join(sorted(new))}] {found}", flush=True)
            worse, better = worse + bool(new), better + bool(known - misses)
            if options.update or name not in pins:
                pins[name] = misses
    print(f"Of {len(pins)} jobs, {worse} have a new miss and {better} have lost a known one.")
    if options.update or options.add:
        write_pins(pins)
    return int(worse > 0 and not options.update)


if __name__ == "__main__":
    sys.exit(main())
