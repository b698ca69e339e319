"""Reading a JAX profile on one core, against the decoder that JAX ships."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, Race, Setting, benchmark, measure
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.spans import Kind
from laggard.readers.traces.xla.xplane import read_profile, read_xplane
from tests.support.xplanes import gpu_hosts

GPUS = 8


def _ours(path: Path) -> int:
    """The time in kernels, from traces that are ready for the timeline."""
    total = 0
    for trace in read_xplane(InputFile(path), ReadContext()):
        spans = trace.spans
        is_kernel = (spans.kind == Kind.COMPUTE) | (spans.kind == Kind.COMMUNICATION)
        total += int(spans.duration_ns[is_kernel].sum())
    return total


def _jax(path: Path) -> int:
    from jax.profiler import ProfileData

    planes = ProfileData.from_file(str(path)).planes
    streams = (line for plane in planes for line in plane.lines if line.name.startswith("Stream"))
    return sum(
        int(event.duration_ns) for line in streams for event in line.events if dict(event.stats)
    )


@benchmark
def reading(setting: Setting) -> Iterator[Race | Figure]:
    path = setting.scratch / "host.xplane.pb"
    steps = 2 if setting.quick else 200
    path.write_bytes(gpu_hosts(1, GPUS, steps=steps, layers=300, derived_lines=False)[0])
    _ours(path)
    megabytes = path.stat().st_size / 1e6
    decoding = measure(lambda: read_profile(InputFile(path), ReadContext()), setting.runs)
    yield Figure(f"{megabytes:.0f} MB of XPlane to columns", megabytes / decoding.seconds, "MB/s")
    speed = megabytes / measure(lambda: _ours(path), setting.runs).seconds
    yield Figure(f"{megabytes:.0f} MB of XPlane to traces", speed, "MB/s", at_least=100)
    if importlib.util.find_spec("jax"):
        peers = {"jax.profiler.ProfileData": lambda: _jax(path)}
        yield Race("XPlane to traces", lambda: _ours(path), peers, check=int.__eq__)
