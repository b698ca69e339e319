"""Runs the benchmarks and prints Markdown tables.

Exit status: 1 if a result was wrong or a benchmark failed, 3 if --strict and a target was missed.
"""

import argparse
import importlib
import os
import pkgutil
import platform
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import table
from benchmarks.harness import BENCHMARKS, Figure, Setting, run_race
from laggard.kernels.threads import thread_count


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="modules or module.benchmark names; default all")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--quick", action="store_true", help="tiny inputs: check results only")
    parser.add_argument("--runs", type=int, default=5, help="runs behind each median")
    parser.add_argument("--strict", action="store_true", help="fail if a target is missed")
    options = parser.parse_args(arguments)

    # Polars reads this on import. Child processes inherit it.
    os.environ["POLARS_MAX_THREADS"] = str(thread_count())
    names = _select(options.names, parser)
    if options.list:
        print("\n".join(names))
        return 0
    print(f"{_processor()}, {thread_count()} threads, Python {platform.python_version()}")
    failed = missed = False
    for name in names:
        try:
            missed |= not _run(name, options.quick, options.runs)
        except Exception:
            failed = True
            print(f"\n**{name} FAILED**", flush=True)
            traceback.print_exc()
    return 1 if failed else 3 if missed and options.strict else 0


def _select(wanted: list[str], parser: argparse.ArgumentParser) -> list[str]:
    modules = {name.partition(".")[0] for name in wanted}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        short = module.name.removeprefix("bench_")
        if short != module.name and (short in modules or not wanted):
            importlib.import_module(f"benchmarks.{module.name}")
    selected: list[str] = []
    for prefix in wanted:
        matches = [name for name in BENCHMARKS if f"{name}.".startswith(f"{prefix}.")]
        if not matches:
            parser.error(f"no benchmark is named {prefix}; --list shows them")
        selected += matches
    return list(dict.fromkeys(selected or BENCHMARKS))


def _run(name: str, quick: bool, runs: int) -> bool:
    """Print one benchmark's table, and return whether it met its targets."""
    met, header = True, table.HEADER
    print(f"\n### {name}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="laggard-bench-") as scratch:
        setting = Setting(quick, Path(scratch), runs)
        for case in BENCHMARKS[name](setting):
            outcome = case if isinstance(case, Figure) else run_race(case, setting)
            if header:
                print(header)
            print(table.row(outcome, judged=not quick), flush=True)
            met, header = met and (quick or outcome.met), ""
    if header:
        print("Nothing to measure on this machine.")
    return met


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


if __name__ == "__main__":
    sys.exit(main())
