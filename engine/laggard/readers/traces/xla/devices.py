"""Divides an XLA profile into one trace for each device, since each device is a rank."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.spans import NO_TIME, RankTrace
from laggard.readers.traces.events import Integers, Mask
from laggard.readers.traces.xla.profile import Profile
from laggard.readers.traces.xla.spans import Recaster

_DEVICE = re.compile(r"(?:^| )/device:([GT]PU):(\d{1,5})$")
_HOST = re.compile(r"(?:^| )/host:")
# The other lines of a device are derived from these, and would count their time again.
_RAW_LINE = re.compile(r"Stream #|XLA Ops$")
_PROCESS = re.compile(r"(?i)(?<![a-z])(?<!local[-_])(?:rank|proc|process|task)[-_=]?(\d{1,6})$")
_SUFFIX = re.compile(r"\.(xplane\.pb|trace\.json)(\.gz|\.zst)?$")
# JAX numbers the CPU devices of process p from p times this.
_CPU_IDS_A_PROCESS = 2048
_MOST_DEVICES = 256
# Each device's trace holds the host's events, which must not multiply a file many times over.
_MOST_COPIES, _FEW_EVENTS = 16, 10**6


@dataclass(frozen=True)
class _Device:
    kind: str
    number: int
    # Its kernels or operations, and on a TPU the runs of whole modules.
    work: Integers
    runs: Integers


def host_in_name(file: InputFile) -> str | None:
    name = PurePosixPath(file.name).name
    return _SUFFIX.sub("", name) or None if _SUFFIX.search(name) else None


def device_traces(profile: Profile, file: InputFile, context: ReadContext) -> Iterator[RankTrace]:
    on_host = np.array([bool(_HOST.search(line.plane)) for line in profile.lines], np.bool_)
    on_host = on_host[profile.events.line]
    devices = _accelerators(profile) or _cpu_devices(profile, on_host)
    if not devices:
        cause = (
            "no device ran anything in it; profile some steps, and wait for their results "
            "(block_until_ready) before the profiler stops"
        )
        raise InputError(file.name, f"{cause} the trace")
    if len(devices) > _MOST_DEVICES:
        raise InputError(file.name, f"holds over {_MOST_DEVICES} devices")
    if len(devices) * int(on_host.sum()) > _MOST_COPIES * len(on_host) + _FEW_EVENTS:
        cause = f"has too many host events to repeat for {len(devices)} devices"
        raise InputError(file.name, f"{cause}; profile with python_tracer_level=0")
    is_cpu = devices[0].kind == "CPU"
    process = devices[0].number // _CPU_IDS_A_PROCESS if is_cpu else _process_in_path(file)
    recaster = Recaster(profile, on_host, lambda message: context.warn(file, message))
    owner = profile.host or PurePosixPath(file.name).parent
    for position, device in enumerate(devices):
        trace = recaster.trace(device.work, device.runs, device.kind)
        yield replace(
            trace,
            rank_hint=None if process is None else process * len(devices) + position,
            identity=f"{owner} process {profile.process_id} {device.kind} {device.number}",
            host=profile.host,
            gpu=None if is_cpu else device.number,
            truncated=profile.truncated,
            wall_clock=profile.wall_clock,
        )


def _accelerators(profile: Profile) -> list[_Device]:
    line = profile.events.line
    order = np.argsort(
        line.astype(np.uint16) if len(profile.lines) <= 2**16 else line, kind="stable"
    )
    rows = np.split(order, np.cumsum(np.bincount(line, minlength=len(profile.lines))))
    work: dict[tuple[str, int], list[Integers]] = {}
    runs: dict[tuple[str, int], Integers] = {}
    for (plane, name), own in zip(profile.lines, rows, strict=False):
        if (device := _DEVICE.search(plane)) and len(own):
            key = device[1], int(device[2])
            if name == "XLA Modules":
                runs[key] = own
            # On a GPU, XLA Ops is derived too.
            elif _RAW_LINE.match(name) and name.startswith("Stream") == (device[1] == "GPU"):
                work.setdefault(key, []).append(own)
    return [
        _Device(*key, np.concatenate(parts), runs.get(key, order[:0]))
        for key, parts in sorted(work.items())
    ]


def _cpu_devices(profile: Profile, on_host: Mask) -> list[_Device]:
    """Their operations run on the host's threads. Older versions do not number the devices."""
    events = profile.events
    rows = np.flatnonzero(on_host & (events.instruction > 0) & (events.correlation == NO_TIME))
    ordinal = events.ordinal[rows].clip(0, limits.MAX_RANK)
    numbers = np.unique(ordinal)[: _MOST_DEVICES + 1].tolist()
    return [_Device("CPU", number, rows[ordinal == number], rows[:0]) for number in numbers]


def _process_in_path(file: InputFile) -> int | None:
    """From the file's name, or the folder that the profiler was given."""
    path = PurePosixPath(file.name)
    folders = path.parent.parts
    given = folders[:-3] if folders[-3:-1] == ("plugins", "profile") else folders
    names = (_SUFFIX.sub("", path.name), *given[-1:])
    return next((int(match[1]) for name in names if (match := _PROCESS.search(name))), None)
