"""From Kineto JSON to a verdict, timed as whole processes, each on an empty lake.

Holistic Trace Analysis brings JupyterLab with it, so it may live in another environment: set
LAGGARD_HTA_PYTHON to that one's interpreter. Without it, our own figures are still reported.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    Figure,
    Process,
    Race,
    Setting,
    Timing,
    benchmark,
    gain_from_cores,
    measure,
)
from benchmarks.ingest_inputs import write_as_every_rank
from laggard.api.synth import Layout, Recording, synth
from laggard.readers.files import InputFile

CULPRIT = 3
MIB = 2**20
REAL_TRACE = "traces/kineto-hta-singles/control_rank3of8.json.gz"
# Megatron-like steps: operators, launches, flows, kernels and collectives with all their metadata.
LAYOUT = Layout(tensor=2, layers=32)

# HTA's quickest settings: no arguments beyond those it needs, and a process for each core.
HTA = """
import json, sys
from hta.configs.parser_config import ParserBackend, ParserConfig
from hta.trace_analysis import TraceAnalysis

config = ParserConfig(args=ParserConfig.get_minimum_args())
config.set_parser_backend(ParserBackend[sys.argv[2]])
ParserConfig.set_default_cfg(config)
breakdown = TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False)
print(json.dumps(int(breakdown["rank"][breakdown["compute_time(us)"].idxmax()])))
"""
HTA_PARSERS = {"json": "JSON", "ijson": "IJSON_BATCH_AND_COMPRESS"}


def _write(setting: Setting, ranks: int, steps: int, layout: Layout, **recording: Any) -> Path:
    folder = Path(tempfile.mkdtemp(dir=setting.scratch)) / "traces"
    faults = [f"slow_worker:ranks={CULPRIT},size=0.3"] if ranks > CULPRIT else []
    recorded = Recording(**{"compression": "gzip", **recording})
    synth(folder, ranks=ranks, steps=steps, layout=layout, faults=faults, recording=recorded)
    return folder


def _json_bytes(folder: Path) -> int:
    return sum(len(block) for path in folder.iterdir() for block in InputFile(path).blocks())


def _write_sized(setting: Setting, size: float, ranks: int = 8, **recording: Any) -> Path:
    """Traces of at least `size` bytes before compression, and of at least eight steps."""
    short, long = (_json_bytes(_write(setting, ranks, n, LAYOUT, **recording)) for n in (2, 4))
    steps = max(8, math.ceil(size / ((long - short) / 2)))
    return _write(setting, ranks, steps, LAYOUT, **recording)


def _diagnose(folder: Path) -> Process:
    lake = folder.with_name("lake")
    empty_lake = partial(shutil.rmtree, lake, ignore_errors=True)
    arguments = ("diagnose", folder, "--lake", lake, "--format", "json")
    # An installed package has its bytecode; a checkout must be allowed to write it.
    return Process.laggard(*arguments, env={"PYTHONDONTWRITEBYTECODE": ""}, before=empty_lake)


def _culprits(output: str) -> list[list[int]]:
    return [finding["ranks"] for finding in json.loads(output)["findings"]]


def _timed_verdict(folder: Path, runs: int = 1) -> Timing:
    timing = measure(_diagnose(folder), runs)
    assert _culprits(timing.result) == [[CULPRIT]], timing.result
    return timing


def _warm_up(setting: Setting) -> None:
    """Compiling is no part of these figures."""
    if not setting.quick:
        _timed_verdict(_write(setting, 8, 8, LAYOUT))


def _hta_peers(folder: Path) -> dict[str, Process]:
    python = os.environ.get("LAGGARD_HTA_PYTHON", sys.executable)

    def has(module: str) -> bool:
        probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
        return subprocess.run([python, "-c", probe, module], check=False).returncode == 0

    return {
        f"HTA ({module})": Process([python, "-c", HTA, folder, backend])
        for module, backend in HTA_PARSERS.items()
        if has("hta") and has(module)
    }


@benchmark
def verdict(setting: Setting) -> Iterator[Race | Figure]:
    folder = _write_sized(setting, setting.size(1e9, quick=0))
    size = _json_bytes(folder)
    name = f"{size / 1e9:.2f} GB of gzipped traces to a verdict"
    if peers := _hta_peers(folder):
        yield Race(
            name,
            ours=_diagnose(folder),
            peers=peers,
            check=lambda ours, theirs: (
                _culprits(ours) == [[int(theirs.split()[-1])]] == [[CULPRIT]]
            ),
            target=40,
            aim=60,
            items=size,
            unit="bytes",
            no_more_memory=True,
        )
    else:
        _warm_up(setting)
        timing = _timed_verdict(folder, setting.size(3, quick=1))
        yield Figure(f"{name} (HTA is not installed)", timing.seconds, "s")
    yield gain_from_cores(setting, _diagnose(folder))


@benchmark
def real_ranks(setting: Setting) -> Iterator[Race | Figure]:
    """Every rank is a copy of one real trace, so none is late. It needs LAGGARD_SAMPLES."""
    sample = Path(os.environ.get("LAGGARD_SAMPLES", "")) / REAL_TRACE
    if not sample.exists():
        return
    folder, ranks = setting.scratch / "traces", setting.size(8, quick=2)
    size = write_as_every_rank(sample, folder, ranks)
    name, ours = (
        f"{ranks} copies of a real trace, {size / 1e6:.0f} MB, to a verdict",
        _diagnose(folder),
    )
    result = json.loads(measure(ours).result)
    assert result["coverage"]["ranks_seen"] == ranks, result
    assert not any(finding["ranks"] for finding in result["findings"]), result
    if peers := _hta_peers(folder):
        yield Race(
            name,
            ours=ours,
            peers=peers,
            check=lambda _, theirs: int(theirs.split()[-1]) in range(ranks),
            target=15,
            aim=25,
        )
    else:
        yield Figure(f"{name} (HTA is not installed)", measure(ours, setting.runs).seconds, "s")
    yield gain_from_cores(setting, ours)


@benchmark
def many_ranks(setting: Setting) -> Iterator[Figure]:
    ranks = setting.size(4096, quick=16)
    _warm_up(setting)
    timing = _timed_verdict(_write(setting, ranks, 10, Layout(tensor=8)))
    yield Figure(
        f"{ranks:,} ranks: peak memory", (timing.peak_bytes or 0) / MIB, "MiB", at_most=2048
    )
    yield Figure(f"{ranks:,} ranks: time", timing.seconds, "s")


@benchmark
def one_large_file(setting: Setting) -> Iterator[Figure]:
    _warm_up(setting)
    folder = _write_sized(setting, setting.size(2e9, quick=0), ranks=2, missing_ranks=(1,))
    size, timing = _json_bytes(folder), measure(_diagnose(folder))
    result = json.loads(timing.result)
    assert (result["verdict"], result["coverage"]["ranks_seen"]) == ("inconclusive", 1), result
    name, peak = f"one file of {size / 1e9:.2f} GB", (timing.peak_bytes or 0) / MIB
    yield Figure(f"{name}: peak memory", peak, "MiB", at_most=setting.size(size / MIB, quick=None))
    yield Figure(f"{name}: time", timing.seconds, "s")


@benchmark
def growth(setting: Setting) -> Iterator[Figure]:
    _warm_up(setting)
    runs = setting.size(3, quick=1)
    small, large = (
        _timed_verdict(_write_sized(setting, setting.size(size, quick=0)), runs).seconds
        for size in (2e8, 2e9)
    )
    yield Figure("ten times the input: time", large / small, "x", at_most=12)
