"""The accuracy gate: every job in gate.txt must get the answer that is pinned there.

After a change that is meant to move answers, run it with --update and read the diff of gate.txt.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.accuracy import edges
from benchmarks.accuracy.borderline import BORDERLINE_JOBS
from benchmarks.accuracy.cache import prepared
from benchmarks.accuracy.cases import case_named
from benchmarks.accuracy.draws import Case
from benchmarks.accuracy.real_jobs import REAL_JOBS
from benchmarks.accuracy.scoring import HARMLESS_COST
from benchmarks.accuracy.trials import describe_diagnosis, describe_error, judge, prepare_worker
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Diagnosis
from laggard.api.synth import Truth
from laggard.lake import StoredJob
from laggard.units import counted

PINS = Path(__file__).with_name("gate.txt")
_HEADER = "# A job, its diagnosis, and in brackets what is wrong with that. See gate.py.\n"
_PERCENTAGE = re.compile(r"(\d+\.\d)%")
# The last digit of a cost may round the other way on another processor.
_ROUNDING = 0.15


@dataclass(frozen=True)
class GateJob:
    """A job in a lake, and the way to mark its diagnosis."""

    name: str
    stored: StoredJob
    mark: Callable[[Diagnosis], set[str]]

    def answer(self) -> str:
        """A fresh diagnosis in a line, with what is wrong about it."""
        from laggard.analysis.diagnosis.diagnose import diagnose

        try:
            diagnosis = diagnose(self.stored)
        except Exception as error:
            return f"{describe_error(error)} [failed]"
        notes, misses = len(diagnosis.coverage.warnings), sorted(self.mark(diagnosis))
        line = describe_diagnosis(diagnosis) + f"; {counted(notes, 'note')}" * bool(notes)
        return f"{line} [{', '.join(misses)}]" if misses else line


def agree(answer: str, pinned: str) -> bool:
    ours, theirs = _PERCENTAGE.split(answer), _PERCENTAGE.split(pinned)
    return ours[::2] == theirs[::2] and all(
        abs(float(a) - float(b)) < _ROUNDING for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )


def load_job(name: str, cache: Path) -> GateJob:
    if known := REAL_JOBS.get(name) or BORDERLINE_JOBS.get(name):
        return GateJob(name, known.stored(cache / name), known.misses)
    if name.startswith(edges.PREFIX):
        edge = edges.edge_job(name)
        return GateJob(name, edge.stored(cache / name), edge.misses)
    case = case_named(name)
    with prepared(case, cache) as (truth, stored):
        return GateJob(name, stored, lambda diagnosis: _misses(case, truth, diagnosis))


def read_pins() -> dict[str, str]:
    lines = (line.partition(":") for line in PINS.read_text().splitlines() if line[:1].isalpha())
    return {name: answer.strip() for name, _, answer in lines}


def write_pins(pins: Mapping[str, str]) -> None:
    PINS.write_text(_HEADER + "".join(f"{name}: {answer}\n" for name, answer in pins.items()))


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
    pins, changed = read_pins(), 0
    with tempfile.TemporaryDirectory(prefix="laggard-gate-") as scratch:
        for name in dict.fromkeys([*pins, *options.add]):
            answer = load_job(name, options.cache or Path(scratch)).answer()
            if not agree(answer, pinned := pins.setdefault(name, answer)):
                print(f"{name}\n  was {pinned}\n  now {answer}", flush=True)
                changed += 1
                pins[name] = answer if options.update else pinned
    print(f"Of {len(pins)} jobs, {changed} have a different answer.")
    if options.update or options.add:
        write_pins(pins)
    return int(changed > 0 and not options.update)


if __name__ == "__main__":
    sys.exit(main())
