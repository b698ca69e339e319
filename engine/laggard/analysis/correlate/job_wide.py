"""Faults that slow every rank alike, which no comparison of ranks can find.

Only telemetry shows them, and it cannot price them. So they are suspects, never findings.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from laggard.analysis.correlate import readings, signals
from laggard.analysis.correlate.clues import NEARBY_NS
from laggard.analysis.correlate.hosts import HOST_KEY_SQL, about, host_key, rank_places
from laggard.analysis.correlate.signals import Signal
from laggard.analysis.diagnosis.causes import CAUSES
from laggard.analysis.diagnosis.results import Finding
from laggard.lake import StoredJob
from laggard.lake.sqltext import literal
from laggard.units import counted, listed

_BUCKETS = 30
_HOSTS_QUERIED = 16
# Busy GPUs sit at their power cap all day, and keep more than this share of their top clock.
_SOUND_CLOCK = 2 / 3
# Every fabric has some errors. This many a second, on most hosts, is more than normal.
_MANY_LINK_ERRORS = 1.0

_ACTIONS = {
    "socket_fallback": "If these hosts have InfiniBand, RoCE or EFA, NCCL is not using it: check "
    "ibstat, the container's devices, NCCL_IB_HCA and NCCL_IB_DISABLE, then restart the job. To "
    "confirm the cost, run nccl-tests on them.",
    "thermal_throttle": "Check the cooling that these hosts share: inlet air, coolant and fans. "
    "To confirm the cost, compare the step time with a run on cool GPUs.",
    "power_cap": "Check the power limit of these GPUs (nvidia-smi -q -d POWER) and the supply of "
    "their racks. To confirm the cost, compare the step time with a run at the default limit.",
    "pcie": "Check the PCIe links of these GPUs under load (lspci -vv) and their firmware "
    "settings. To confirm the cost, measure copies with nvbandwidth.",
    "link_errors": "Check the switches and uplinks that these hosts share. To confirm the cost, "
    "run nccl-tests on them.",
}


@dataclass(frozen=True)
class _Sign:
    """One way in which a fault shows without a sound peer to compare with."""

    detail: str
    name: str
    metrics: str
    # Gives host, gpu and whether that part is `faulty`.
    parts: Callable[[pl.DataFrame], pl.DataFrame]


def _above_its_floor(signal: Signal, samples: pl.DataFrame) -> pl.DataFrame:
    levels = signals.read(signal, samples).group_by(readings.SERIES).agg(pl.mean("level"))
    return levels.group_by("host", "gpu").agg(faulty=pl.max("level") >= signal.floor)


def _below_its_top(metric: str, top: str, share: float, samples: pl.DataFrame) -> pl.DataFrame:
    # An idle GPU lowers its clock and its link speed, so its higher readings are the ones judged.
    def usual(name: str) -> pl.Expr:
        return pl.col("value").filter(pl.col("metric") == name).quantile(0.75)

    return samples.group_by("host", "gpu").agg(faulty=usual(metric) < share * usual(top))


def _short_of(detail: str, name: str, metric: str, top: str, share: float) -> _Sign:
    return _Sign(detail, name, f"{metric}|{top}", partial(_below_its_top, metric, top, share))


def _shown_by(signal: Signal) -> _Sign:
    assert signal.detail
    return _Sign(signal.detail, signal.name, signal.metrics, partial(_above_its_floor, signal))


_SIGNS = (
    *map(_shown_by, signals.THERMAL_THROTTLING),
    _shown_by(signals.POWER_BRAKE),
    _short_of(
        "power_cap",
        "a clock below two thirds of its maximum",
        "sm_clock_mhz",
        "max_sm_clock_mhz",
        _SOUND_CLOCK,
    ),
    _short_of("pcie", "a PCIe link with lanes missing", "pcie_width", "pcie_max_width", 1),
    _shown_by(replace(signals.LINK_ERRORS, floor=_MANY_LINK_ERRORS)),
    _shown_by(signals.LINK_DROPS),
)


def job_wide_suspects(job: StoredJob) -> list[Finding]:
    """A suspect for each fault that most machines show, from the latest attempt that shows it."""
    cluster = job.lake.cluster()
    if not job.info.steps or not (cluster.files("telemetry") or cluster.files("placements")):
        return []
    found: dict[str | None, Finding] = {}
    for attempt in reversed(job.attempts()):
        places = rank_places(attempt).drop_nulls("host")
        if attempt.info.steps and places.height:
            for suspect in (*_on_sockets(attempt, places), *_in_telemetry(attempt, places)):
                found.setdefault(suspect.detail, suspect)
    return list(found.values())


def _on_sockets(job: StoredJob, places: pl.DataFrame) -> Iterator[Finding]:
    """One rank on sockets holds up every collective. Within one host no network is used."""
    slow = places.filter(transport="Socket")
    if slow.height and places["host"].n_unique() > 1:
        evidence = (
            f"NCCL uses TCP sockets on {slow.height:,} of {counted(places.height, 'rank')} "
            f"({listed(sorted(set(slow['host'])))}), which slows the transfers of all ranks alike."
        )
        sql = f"SELECT rank, host, transport FROM placements WHERE {_on_hosts(slow)} ORDER BY rank"
        yield _suspect(job, "socket_fallback", evidence, sql)


def _in_telemetry(job: StoredJob, places: pl.DataFrame) -> Iterator[Finding]:
    first, last = job.info.start_ns, job.info.end_ns
    if first is None or last is None or not job.lake.cluster().files("telemetry"):
        return
    # A profile lasts seconds, and often falls between two scrapes.
    margin = NEARBY_NS if last - first < NEARBY_NS else 0
    span, metrics = (first - margin, last + margin), "|".join(sign.metrics for sign in _SIGNS)
    samples = readings.samples(job, places, span, (last - first) // _BUCKETS, f"(?i)^({metrics})$")
    samples, hosts = about(samples, places), places["host"].n_unique()
    for sign in _SIGNS if samples.height else ():
        parts = sign.parts(samples).drop_nulls("faulty")
        faulty = parts.filter("faulty")
        if 2 * faulty.height > parts.height and 2 * faulty["host"].n_unique() > hosts:
            kind = "host" if parts["gpu"].has_nulls() else "GPU"
            evidence = (
                f"Telemetry shows {sign.name} on {faulty.height:,} of "
                f"{counted(parts.height, kind)} while the job ran, so no rank would stand out."
            )
            sql = (
                "SELECT host, gpu, metric, min(value), median(value), max(value) FROM telemetry "
                f"WHERE time_ns BETWEEN {span[0]} AND {span[1]} AND {_on_hosts(faulty)} "
                f"AND regexp_full_match(metric, {literal(sign.metrics)}, 'i') "
                "GROUP BY ALL ORDER BY ALL"
            )
            yield _suspect(job, sign.detail, evidence, sql)


def _on_hosts(rows: pl.DataFrame) -> str:
    some = sorted({host_key(host) for host in rows["host"]})[:_HOSTS_QUERIED]
    return f"{HOST_KEY_SQL} IN ({', '.join(map(literal, some))})"


def _suspect(job: StoredJob, detail: str, evidence: str, sql: str) -> Finding:
    return Finding(
        cause=next(cause.name for cause in CAUSES if detail in cause.details),
        detail=detail,
        pattern="persistent",
        first_step=job.info.first_step,
        last_step=job.info.last_step,
        lost_fraction=None,
        lost_gpu_hours=None,
        evidence=[evidence],
        sql=sql,
        action=_ACTIONS[detail],
    )
