"""Checks that the gate can fail: doubles each threshold and removes each cause.

It lists the changes that the gate did not notice. With --search it looks among other tuning jobs
for one that does, and adds that job to the gate.
"""

import argparse
import importlib
import operator
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from benchmarks.accuracy import edges, gate
from benchmarks.accuracy.cases import SETS
from benchmarks.accuracy.gate import GateJob
from benchmarks.accuracy.trials import prepare_worker

_MOST_RANKS = 64
# Small tables cost a tenth as much to try as generated jobs.
_EDGES_PER_SEED = 20
# The near-edge variants in which --search tries its jobs, in turn.
_VARIANTS = ("", "+cost=0.04", "+noise=2", "+cost=0.06+noise=2", "+cost=0.4")


@dataclass(frozen=True)
class Mutation:
    label: str
    module: ModuleType
    attribute: str
    # Called when the change is made, so that several causes can be removed at once.
    changed: Callable[[], object]


def mutations(thresholds: ModuleType, causes: ModuleType) -> Iterator[Mutation]:
    for name, value in vars(thresholds).items():
        if name.isupper() and type(value) in (int, float):
            yield Mutation(f"{name} doubled", thresholds, name, partial(operator.mul, 2, value))
    for cause in causes.CAUSES:
        name = getattr(cause, "name", None) or getattr(cause, "__name__", type(cause).__name__)
        yield Mutation(f"{name} removed", causes, "CAUSES", partial(_without, causes, cause))


def _without(causes: ModuleType, cause: object) -> tuple[object, ...]:
    return tuple(other for other in causes.CAUSES if other is not cause)


def noticed_by(job: GateJob, pinned: str, changes: Sequence[Mutation]) -> list[Mutation]:
    """The changes that alone move the job's answer.

    Most move nothing, so they are tried together and split only if something moves. Two changes
    that cancel out are missed here, and left for another job or for a try on their own.
    """
    if not changes:
        return []
    with ExitStack() as patches:
        for each in changes:
            patches.enter_context(patch.object(each.module, each.attribute, each.changed()))
        if gate.agree(job.answer(), pinned):
            return []
    if len(changes) == 1:
        return list(changes)
    half = len(changes) // 2
    return noticed_by(job, pinned, changes[:half]) + noticed_by(job, pinned, changes[half:])


def unnoticed(changes: Iterable[Mutation], jobs: Iterable[GateJob]) -> list[Mutation]:
    """Pins each new job that notices a change which none before it did."""
    missed, pins = list(changes), gate.read_pins()
    for job in jobs:
        answer = job.answer()
        if not gate.agree(answer, pins.get(job.name, answer)):
            sys.exit(f"Run the gate with --update first: it is out of date on {job.name}.")
        if caught := noticed_by(job, answer, missed):
            print(f"{job.name}: {', '.join(each.label for each in caught)}", flush=True)
            missed = [each for each in missed if each not in caught]
            if job.name not in pins:
                gate.write_pins(pins := {**pins, job.name: answer})
        if not missed:
            break
    return missed


def _candidates() -> Iterator[str]:
    for seed in count():
        first = seed * _EDGES_PER_SEED
        yield from (f"{edges.PREFIX}{edge}" for edge in range(first, first + _EDGES_PER_SEED))
        for make_case in SETS.values():
            if (case := make_case(seed)).job.ranks <= _MOST_RANKS:
                yield case.name + _VARIANTS[seed % len(_VARIANTS)]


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
    if unknown := set(options.only or ()) - {each.label.split()[0] for each in changes}:
        parser.error(f"no threshold or cause is named {', '.join(sorted(unknown))}")
    pins = gate.read_pins()
    others = islice((name for name in _candidates() if name not in pins), options.search)
    with tempfile.TemporaryDirectory(prefix="laggard-gate-") as scratch:
        load = partial(gate.load_job, cache=options.cache or Path(scratch))
        missed = unnoticed(changes, map(load, chain(pins, others)))
        if len(changes) > 1:
            # Another change may have hidden one of these from the only job that notices it.
            missed = [each for each in missed if unnoticed([each], map(load, gate.read_pins()))]
    print(f"\nThe gate notices {len(changes) - len(missed)} of {len(changes)} changes.")
    for mutation in missed:
        print(f"  Not noticed: {mutation.label}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
