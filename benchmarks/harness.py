"""How a benchmark is declared and measured.

A module `benchmarks/bench_<name>.py` marks functions with `@benchmark`. Each takes a `Setting`,
builds its input and yields cases, which are measured one at a time as they are yielded:

    @benchmark
    def sort(setting):
        x = numpy.random.default_rng(0).random(setting.size(10**7, quick=10**3))
        yield Race(
            "10M floats",
            ours=lambda: our_sort(x),
            peers={"NumPy": lambda: numpy.sort(x)},
            check=numpy.testing.assert_array_equal,
            target=5, aim=10, items=x.size, limit=("copy", x.copy),
        )
        yield Figure("scratch memory", measured_mib, "MiB", at_most=2048)

A contender is a function, timed in this process, or a `Process`, timed whole with its peak memory.
A wrong result is an AssertionError, from `check` or from the benchmark's own body.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from laggard.kernels.threads import thread_count

Size = TypeVar("Size")

# A contender whose runs would take longer than this in all is run only three times.
PATIENCE_S = 3.0


@dataclass(frozen=True)
class Setting:
    """`quick` asks for tiny inputs, to test the benchmark itself. `scratch` is removed after."""

    quick: bool
    scratch: Path
    runs: int = 5
    threads: int = field(default_factory=thread_count)

    def size(self, full: Size, *, quick: Size) -> Size:
        return quick if self.quick else full


@dataclass(frozen=True)
class Timing:
    """The median time, the largest peak memory (processes only) and the first run's result."""

    seconds: float
    peak_bytes: int | None
    result: Any


@dataclass(frozen=True)
class Process:
    """A command whose result is its standard output. `before` runs, untimed, ahead of each run."""

    command: Sequence[str | Path]
    env: Mapping[str, str] = field(default_factory=dict)
    before: Callable[[], object] | None = None

    @classmethod
    def python(cls, code: str, *arguments: str | Path, **options: Any) -> "Process":
        return cls([sys.executable, "-c", code, *arguments], **options)

    @classmethod
    def laggard(cls, *arguments: str | Path, **options: Any) -> "Process":
        code = "from laggard.cli import main; raise SystemExit(main())"
        return cls.python(code, *arguments, **options)

    def on_one_core(self) -> "Process":
        """The same command, confined to one core where the system can do that."""
        confined = [sys.executable, "-S", "-c", _ON_ONE_CORE, *self.command]
        threads = dict.fromkeys(("LAGGARD_THREADS", "POLARS_MAX_THREADS"), "1")
        return replace(self, command=confined, env={**self.env, **threads})

    def run(self) -> Timing:
        if self.before:
            self.before()
        with tempfile.NamedTemporaryFile("r") as report:
            done = subprocess.run(
                [sys.executable, "-S", "-c", _LAUNCHER, report.name, *map(str, self.command)],
                env={**os.environ, **self.env},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                raise AssertionError(f"exit status {done.returncode}: {done.stderr[-2000:]}")
            seconds, peak = json.load(report)
        return Timing(seconds, peak * (1 if sys.platform == "darwin" else 1024), done.stdout)


# A child's peak memory starts at its parent's, so a small process stands between.
_LAUNCHER = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as report:
    print([time.perf_counter() - began, usage.ru_maxrss], file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""

_ON_ONE_CORE = """
import os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.execvp(sys.argv[1], sys.argv[1:])
"""

Contender = Callable[[], Any] | Process


@dataclass(frozen=True)
class Race:
    """Ours against peers. `target` and `aim` are speed-ups over the fastest peer."""

    name: str
    ours: Contender
    peers: Mapping[str, Contender]
    # Called with our result and each peer's. It raises AssertionError, or returns False, if wrong.
    check: Callable[[Any, Any], object]
    target: float = 1.0
    aim: float | None = None
    # With `items`, speeds are shown as millions of `unit` a second; without, as seconds.
    items: int | None = None
    unit: str = "values"
    # What the machine could do at best, such as ("copy", x.copy).
    limit: tuple[str, Contender] | None = None
    # For processes: a cap on our peak memory, in bytes or as that of the fastest peer.
    max_bytes: int | None = None
    no_more_memory: bool = False
    runs: int | None = None


@dataclass(frozen=True)
class Figure:
    """A number that the benchmark measured itself, perhaps with `measure`."""

    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )


@dataclass(frozen=True)
class Standing:
    """The outcome of a race."""

    race: Race
    ours: Timing
    peers: dict[str, Timing]
    limit: Timing | None

    @property
    def best_peer(self) -> Timing:
        return min(self.peers.values(), key=lambda timing: timing.seconds)

    @property
    def speedup(self) -> float:
        return self.best_peer.seconds / self.ours.seconds

    @property
    def met(self) -> bool:
        caps = [self.race.max_bytes, self.race.no_more_memory and self.best_peer.peak_bytes]
        fits = all((self.ours.peak_bytes or 0) <= cap for cap in caps if cap)
        return fits and self.speedup >= self.race.target


Benchmark = Callable[[Setting], Iterator[Race | Figure]]
BENCHMARKS: dict[str, Benchmark] = {}


def benchmark(function: Benchmark) -> Benchmark:
    """Register `function` as `<module without bench_>.<function>`."""
    module = function.__module__.rpartition(".")[2].removeprefix("bench_")
    BENCHMARKS[f"{module}.{function.__name__}"] = function
    return function


def measure(contender: Contender, runs: int = 1) -> Timing:
    """The median of `runs` runs, or of three if they are slow."""
    return _repeat(contender, _run_once(contender), runs)


def gain_from_cores(setting: Setting, process: Process, seconds: float | None = None) -> Figure:
    """One run on one core against one on all, which took `seconds` if it is already timed."""
    gain = measure(process.on_one_core()).seconds / (seconds or measure(process).seconds)
    return Figure(f"its speed-up from one core to {setting.threads}", gain, "x")


def _repeat(contender: Contender, first: Timing, runs: int) -> Timing:
    if first.seconds * runs > PATIENCE_S:
        runs = min(runs, 3)
    timings = [first, *(_run_once(contender, keep=False) for _ in range(runs - 1))]
    peak = max(timing.peak_bytes or 0 for timing in timings) or None
    return Timing(statistics.median(timing.seconds for timing in timings), peak, first.result)


def _run_once(contender: Contender, *, keep: bool = True) -> Timing:
    if isinstance(contender, Process):
        return contender.run()
    began = time.perf_counter()
    result = contender()
    return Timing(time.perf_counter() - began, None, result if keep else None)


def run_race(race: Race, setting: Setting) -> Standing:
    """Check each peer's result against ours, then time it. List the likely fastest peer first."""
    runs = 1 if setting.quick else race.runs or setting.runs
    warm_up = _run_once(race.ours)
    peers: dict[str, Timing] = {}
    for name, peer in race.peers.items():
        first = _run_once(peer)
        _check(race, name, warm_up.result, first.result)
        first = replace(first, result=None)
        # A slow peer far behind another cannot decide the outcome, so it is timed only once.
        behind = any(first.seconds > max(2 * other.seconds, 0.3) for other in peers.values())
        peers[name] = _repeat(peer, first, 1 if behind else runs)
    ours = warm_up if setting.quick else measure(race.ours, runs)
    limit = measure(race.limit[1], runs) if race.limit else None
    return Standing(race, ours, peers, limit)


def _check(race: Race, peer: str, ours: Any, theirs: Any) -> None:
    try:
        verdict = race.check(ours, theirs)
    except AssertionError as error:
        raise AssertionError(f"{race.name}: we and {peer} disagree: {error}") from error
    if verdict is not None and not verdict:
        raise AssertionError(f"{race.name}: we and {peer} disagree")
