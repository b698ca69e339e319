"""Checks that the gate can fail: doubles each threshold and removes each cause, one at a time.

It lists the changes that the gate did not notice. With --search it looks among other tuning jobs
for one that does, and adds that job to the gate.
"""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from benchmarks.accuracy import gate
from benchmarks.accuracy.cases import SETS
from benchmarks.accuracy.gate import GateJob
from benchmarks.accuracy.trials import prepare_worker

_MOST_RANKS = 64
# The near-edge variants in which --search tries its jobs, in turn.
_VARIANTS = ("", "+cost=0.04", "+noise=2", "+cost=0.06+noise=2", "+cost=0.4")


@dataclass(frozen=True)
class Mutation:
    label: str
    module: ModuleType
    attribute: str
    value: Any


@dataclass(frozen=True)
class Baseline:
    """A job, what the unchanged diagnosis gets wrong about it, and the thresholds that it reads."""

    job: GateJob
    misses: set[str]
    reads: set[str]


def mutations(thresholds: ModuleType, causes: ModuleType) -> Iterator[Mutation]:
    for name, value in vars(thresholds).items():
        if name.isupper() and type(value) in (int, float):
            yield Mutation(f"{name} doubled", thresholds, name, 2 * value)
    for cause in causes.CAUSES:
        name = getattr(cause, "name", None) or getattr(cause, "__name__", type(cause).__name__)
        others = tuple(other for other in causes.CAUSES if other is not cause)
        yield Mutation(f"{name} removed", causes, "CAUSES", others)


def measure(job: GateJob, thresholds: ModuleType) -> Baseline:
    with _recording_reads(thresholds) as reads:
        return Baseline(job, job.run()[0], reads)


def first_to_notice(mutation: Mutation, baselines: Iterable[Baseline]) -> Baseline | None:
    """Stops at the first new miss, and skips the jobs that never read the threshold."""
    with patch.object(mutation.module, mutation.attribute, mutation.value):
        for baseline in baselines:
            affected = mutation.attribute in {"CAUSES", *baseline.reads}
            if affected and baseline.job.run()[0] - baseline.misses:
                return baseline
    return None


def unnoticed(changes: Iterable[Mutation], baselines: Sequence[Baseline]) -> list[Mutation]:
    order, missed = list(baselines), []
    for mutation in changes:
        noticed = first_to_notice(mutation, order)
        print(f"{mutation.label}: {noticed.job.name if noticed else 'not noticed'}", flush=True)
        if noticed:
            # A job near one edge is often near the next.
            order.insert(0, order.pop(order.index(noticed)))
        else:
            missed.append(mutation)
    return missed


@contextmanager
def _recording_reads(module: ModuleType) -> Iterator[set[str]]:
    reads: set[str] = set()

    class Recorded(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            reads.add(name)
            return super().__getattribute__(name)

    module.__class__ = Recorded
    try:
        yield reads
    finally:
        module.__class__ = ModuleType


def _candidates() -> Iterator[str]:
    for seed in count():
        for make_case in SETS.values():
            if (case := make_case(seed)).job.ranks <= _MOST_RANKS:
                yield case.name + _VARIANTS[seed % len(_VARIANTS)]


def _search(
    missed: list[Mutation], jobs: int, thresholds: ModuleType, cache: Path
) -> list[Mutation]:
    pins = gate.read_pins()
    for name in islice((name for name in _candidates() if name not in pins), jobs):
        if not missed:
            break
        baseline = measure(gate.load_job(name, cache), thresholds)
        if caught := [mutation for mutation in missed if first_to_notice(mutation, [baseline])]:
            print(f"added {name}, for {', '.join(each.label for each in caught)}", flush=True)
            missed = [mutation for mutation in missed if mutation not in caught]
            pins[name] = baseline.misses
            gate.write_pins(pins)
    return missed


def main(arguments: list[str] | None = None) -> int:
    program = "python -m benchmarks.accuracy.mutations"
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these thresholds or causes")
    parser.add_argument("--search", type=int, default=0, metavar="JOBS", help="how many to try")
    gate.add_cache_option(parser)
    options = parser.parse_args(arguments)
    prepare_worker()
    thresholds, causes = (
        importlib.import_module(f"laggard.analysis.diagnosis.{name}")
        for name in ("thresholds", "causes")
    )
    changes = [
        mutation
        for mutation in mutations(thresholds, causes)
        if not options.only or mutation.label.split()[0] in options.only
    ]
    with tempfile.TemporaryDirectory(prefix="laggard-gate-") as scratch:
        cache, pins = options.cache or Path(scratch), gate.read_pins()
        baselines = [measure(gate.load_job(name, cache), thresholds) for name in pins]
        if stale := [each.job.name for each in baselines if each.misses != pins[each.job.name]]:
            sys.exit(f"Run the gate with --update first: it is out of date on {', '.join(stale)}.")
        missed = _search(unnoticed(changes, baselines), options.search, thresholds, cache)
    print(f"\nThe gate notices {len(changes) - len(missed)} of {len(changes)} changes.")
    read = {"CAUSES"}.union(*(baseline.reads for baseline in baselines))
    for mutation in missed:
        print(f"  {mutation.label}{'' if mutation.attribute in read else ' (no job reads it)'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
