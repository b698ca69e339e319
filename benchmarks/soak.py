"""Interrupts every operation that writes to the lake, and checks that nothing is lost.

After each interruption the lake must open, verify, hold each job's old state or its new one, and
show stock readers the same files. The next run must finish the work, and no input may change.
A server is killed and started again, and must count no row twice and lose no alert.
"""

import argparse
import collections
import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.soaking import checks, faults
from benchmarks.soaking.forking import in_child, load_kernels_of, start, warm_up
from benchmarks.soaking.inputs import WRITERS, write_inputs
from benchmarks.soaking.operations import OPERATIONS, Operation, pieces
from benchmarks.soaking.serving import ServerSoak

NAMES = (*OPERATIONS, "serve")
_DAMAGE = b"this was a Parquet file"


class Soak:
    """One operation: the lake before it, the states before and after, and what it takes."""

    def __init__(self, operation: Operation, inputs: Path, folder: Path) -> None:
        self.lake = folder / "lake"
        self._before = folder / "before"
        self._command, self._deletes = operation.command(inputs, self.lake), operation.deletes
        if operation.lake:
            shutil.copytree(operation.lake, self._before)
        in_child(checks.run_all, operation.setup(inputs, self._before))
        self._damaged, self._ingests = operation.damaged, operation.setup(inputs, self.lake)
        self._sound = in_child(checks.state, self._before) if self._damaged else None
        for place in self._damaged:
            min((self._before / place).rglob("*.parquet")).write_bytes(_DAMAGE)
        self._reset()
        self.old = in_child(checks.state, self.lake)
        load_kernels_of(checks.run_all, [self._command])
        self._reset()
        self.profile = in_child(faults.profile, self._command, self.lake)
        self.new = in_child(checks.state, self.lake)
        assert self.new != self.old, "the operation changes nothing"

    def interrupt(self, fault: faults.Fault) -> str:
        """Whether the run left the old state, the new, or some jobs in each; or got through."""
        self._reset()
        outcome = start(faults.suffer, fault, self._command, self.lake).finish()
        # The lake comes first, so that a bad message cannot hide lost data.
        left: str = in_child(checks.recovery, self.lake, self._command, self.old, self.new)
        succeeded = fault.check(outcome)
        assert left == "new" or not succeeded, "it reported success and did not do the work"
        if self._sound:
            files = [path.read_bytes() for path in self.lake.rglob("*") if path.is_file()]
            assert files.count(_DAMAGE) >= len(self._damaged), "a damaged file was deleted"
            in_child(checks.restoration, self.lake, self._ingests, self._sound)
        return "got through" if succeeded else left

    def crowd(self) -> int:
        """Runs it eight times at once beside a reader, and returns how many states that saw."""
        self._reset()
        whole = partial(checks.old_or_new, self.lake, self.old, self.new, deletes=self._deletes)
        reads = _at_once([self._command] * WRITERS, whole, self.lake)
        assert in_child(checks.recovery, self.lake, self._command, self.old, self.new) == "new"
        return reads

    def _reset(self) -> None:
        shutil.rmtree(self.lake, ignore_errors=True)
        if self._before.exists():
            shutil.copytree(self._before, self.lake)


def _at_once(commands: list[list[str]], read: Callable[[], object], lake: Path) -> int:
    """Runs the commands beside a reader, and returns how often that read."""
    done = lake.with_name("done")
    done.unlink(missing_ok=True)
    reader = start(checks.read_until, done, read)
    writers = [start(checks.run_all, [command]) for command in commands]
    outcomes = [writer.finish() for writer in writers]
    done.touch()
    reads: int = reader.finish().result()
    for outcome in outcomes:
        outcome.result()
    return reads


def _different_pieces(inputs: Path, lake: Path) -> int:
    """Writers of the same data hide a lost update, so these each add their own to one job."""
    shutil.rmtree(lake, ignore_errors=True)
    commands = [Operation(line).command(inputs, lake) for line in pieces("a", WRITERS)]
    reads = _at_once(commands, partial(checks.whole_pieces, lake), lake)
    assert in_child(checks.whole_pieces, lake) == WRITERS, "a writer's piece was lost"
    return reads


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}; default all")
    parser.add_argument("--moments", type=int, default=200, help="for each operation and fault")
    parser.add_argument("--fault", action="append", choices=faults.KINDS, help="default all")
    parser.add_argument("--crowds", type=int, default=5, help="rounds of eight writers at once")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no operation named {', '.join(unknown)}")

    warm_up(operation.line.split()[0] for operation in OPERATIONS.values())
    failures = 0
    with tempfile.TemporaryDirectory(prefix="laggard-soak-") as scratch:
        # Killed runs leave their temporary folders behind.
        tempfile.tempdir = scratch
        inputs = Path(scratch, "inputs")
        write_inputs(inputs)
        untouched = checks.fingerprint(inputs)
        for name in options.names or NAMES:
            if name == "serve":
                server = ServerSoak(Path(scratch, name))
                failures += _interrupt_often(server, name, "kill", options.moments, options.seed)
                continue
            soak = Soak(OPERATIONS[name], inputs, Path(scratch, name))
            for kind in options.fault or faults.KINDS:
                failures += _interrupt_often(soak, name, kind, options.moments, options.seed)
            reads = sum(soak.crowd() for _ in range(options.crowds))
            if name == "append":
                reads += sum(_different_pieces(inputs, soak.lake) for _ in range(options.crowds))
            print(f"{name}, {options.crowds} rounds of {WRITERS} writers: {reads} whole reads")
            assert checks.fingerprint(inputs) == untouched, "an input file changed"
    print(f"{failures} failures")
    return 1 if failures else 0


def _interrupt_often(soak: Soak | ServerSoak, name: str, kind: str, moments: int, seed: int) -> int:
    chance = random.Random(f"{seed} {name} {kind}")
    tally: collections.Counter[str] = collections.Counter()
    for moment in range(moments):
        fault = faults.choose(kind, soak.profile, chance, at_file_operation=moment % 2 == 0)
        try:
            tally[soak.interrupt(fault)] += 1
        except AssertionError as error:
            tally["FAILED"] += 1
            print(f"{name}: {fault}: {error}", file=sys.stderr)
    print(f"{name}, {kind}: " + ", ".join(f"{n} {state}" for state, n in sorted(tally.items())))
    return tally["FAILED"]


if __name__ == "__main__":
    sys.exit(main())
