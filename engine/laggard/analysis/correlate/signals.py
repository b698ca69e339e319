"""The signals that can explain a finding, and how each is read from telemetry.

A reader turns samples into `level`, which is zero when all is well and grows with the fault, and
`shown`, the figure to quote. Rows from counters also have `since_ns` and `increase`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from laggard.analysis.correlate.readings import increases
from laggard.readers.telemetry import vocabulary

Read = Callable[[pl.DataFrame], pl.DataFrame]
_value = pl.col("value")
_seconds = (pl.col("time_ns") - pl.col("since_ns")) / 1e9


@dataclass(frozen=True)
class Signal:
    # None for a signal that is worth quoting but does not identify a fault by itself.
    detail: str | None
    name: str
    unit: str
    # A regular expression for the whole name of the metrics that it reads, in any case. Besides
    # the vocabulary, it covers what people call the same thing in a table of their own.
    metrics: str
    read: Read
    # The least mean level, and the least total increase of a counter, that could matter.
    floor: float
    least: float = 0


def _levels(rows: pl.DataFrame, level: pl.Expr, shown: pl.Expr | None = None) -> pl.DataFrame:
    return rows.with_columns(level=level.cast(pl.Float64), shown=level if shown is None else shown)


def _gauge(rows: pl.DataFrame) -> pl.DataFrame:
    return _levels(rows, _value)


def _flag(bits: int) -> Read:
    flagged = (_value.cast(pl.Int64, strict=False) & bits) != 0
    return lambda rows: _levels(rows, flagged * 100.0)


def _raised(rows: pl.DataFrame) -> pl.DataFrame:
    return _levels(rows, (_value > 0) * 100.0)


def _shortfall(rows: pl.DataFrame) -> pl.DataFrame:
    """The share by which a reading is below what most parts show."""
    usual = _value.quantile(0.75).over("metric", pl.col("gpu").is_null())
    return _levels(rows, (1 - _value / usual).clip(0).fill_nan(0), _value)


def _heat(harmless_below: float) -> Read:
    """Degrees above the usual reading."""
    excess = (_value - _value.quantile(0.5, "lower").over("metric")).clip(0)
    return lambda rows: _levels(rows, excess * (_value >= harmless_below), _value)


def _rate(rows: pl.DataFrame) -> pl.DataFrame:
    return _levels(increases(rows), pl.col("increase") / _seconds)


def _time_share(rows: pl.DataFrame) -> pl.DataFrame:
    return _levels(increases(rows), pl.col("increase") / _seconds * 100)


def _idle_as_busy(rows: pl.DataFrame) -> pl.DataFrame:
    return _levels(increases(rows), (100 - pl.col("increase") / _seconds * 100).clip(0))


def _beyond(harmless: float, read: Read) -> Read:
    """Keeps only the level above `harmless`, since a share cannot be many times a busy peer's."""
    return lambda rows: read(rows).with_columns(level=(pl.col("level") - harmless).clip(0))


def _latency_ms(seconds: str) -> Read:
    """Reads two counters: the time that operations took, and their number."""

    def read(rows: pl.DataFrame) -> pl.DataFrame:
        rises, keys = increases(rows), ["host", "gpu", "device", "time_ns"]
        counts = rises.filter(pl.col("metric") != seconds, pl.col("increase") > 0)
        both = rises.filter(metric=seconds).join(
            counts.select(*keys, count="increase"), on=keys, nulls_equal=True
        )
        return _levels(both, pl.col("increase") / pl.col("count") * 1000)

    return read


def _new_code(rows: pl.DataFrame) -> pl.DataFrame:
    """The gauge keeps the last code for ever, so only a change is an error."""
    changed = (_value != _value.shift()) & (_value != 0)
    rises = increases(rows.with_columns(changed=changed * 1.0))
    return _levels(rises.with_columns(increase="changed"), pl.col("increase") / _seconds)


_THERMAL = vocabulary.SOFTWARE_THERMAL | vocabulary.HARDWARE_THERMAL
_POWER = vocabulary.POWER_CAP | vocabulary.POWER_BRAKE
_MASK, _SHARE, _TIME = "clock_reasons_mask", "% of samples", "% of the time"
_ANY = 1e-12

_DEGREES = "temp(erature)?(_c|_celsius)?"
_GPU_DEGREES = f"gpu_{_DEGREES}"
_AIR = "(.*_)?(inlet|intake|ambient|coolant|supply)"
_THROTTLED = "(throttl(e|ed|ing)|slowdown)(_active)?"
_LINK = "(ib|infiniband|roce|rdma|net|network|nvlink|nic|switch|port|link)_(.*_)?"
_STORE = "(storage|disk|nvme|nfs|lustre|gpfs|weka|ceph|s3|fs|io|read|write)_(.*_)?"
_BUSY = "(busy|usage|util|utili[sz]ation)(_percent|_pct)?"
# A table's counters need not end in _total.
_COUNT = "(_count)?(_total)?"

CLOCK = Signal(None, "SM clock", "MHz", "(gpu|sm|gpu_sm)_clock(_mhz)?", _shortfall, 0.03)
# The driver does not say whether heat or the power supply made the hardware slow down.
SLOWDOWN = Signal(None, "hardware slowdown", _SHARE, _MASK, _flag(vocabulary.HARDWARE_SLOWDOWN), 40)
# No GPU slows down below 80 C, and data-centre GPUs have begun to by about 87 C.
HEAT = Signal(None, "temperature", "C", _GPU_DEGREES, _heat(80), 5)
OVERHEATING = Signal("thermal_throttle", "temperature", "C", _GPU_DEGREES, _heat(87), 10)
MEMORY_HEAT = Signal(None, "memory temperature", "C", f"(memory|hbm)_{_DEGREES}", _heat(90), 5)
COOLING = Signal(None, "cooling", "C", f"{_AIR}_({_DEGREES}|c)", _heat(0), 5)
WARMTH = (HEAT, MEMORY_HEAT, COOLING)
# Only for charts.
POWER = Signal(None, "power", "W", "power_w", _shortfall, 1)
UTILIZATION = Signal(None, "reported utilisation", "%", "gpu_utilization_percent", _shortfall, 1)

# fmt: off
THERMAL_THROTTLING = (
    Signal("thermal_throttle", "thermal throttling", _SHARE, _MASK, _flag(_THERMAL), 40),
    Signal("thermal_throttle", "time throttled by heat", _TIME,
           "(hardware_)?thermal_throttle_s_total", _time_share, 5),
    Signal("thermal_throttle", "thermal throttling", _SHARE,
           f"(gpu_|[hs]w_)?thermal_{_THROTTLED}", _raised, 40),
)
POWER_BRAKE = Signal("power_cap", "a hardware slowdown or the power brake", _SHARE, _MASK,
                     _flag(vocabulary.POWER_BRAKE | vocabulary.HARDWARE_SLOWDOWN), 40)
LINK_DROPS = Signal("link_errors", "link drops and recoveries", "/s",
                    f"{_LINK}(downs|downed|flaps|recoveries){_COUNT}", _rate, _ANY, 1)
LINK_ERRORS = Signal("link_errors", "link errors", "/s",
                     f"(({_LINK}|symbol_|crc_)errors?|nvlink_(link_)?replays|ib_ack_timeouts)"
                     f"{_COUNT}", _rate, 0.05, 5)

# Where several fire, the first gives the detail.
SIGNALS = (
    *THERMAL_THROTTLING,
    Signal("power_cap", "power capping", _SHARE, _MASK, _flag(_POWER), 40),
    Signal("power_cap", "power capping", _SHARE,
           f"(gpu_|sw_)?power_({_THROTTLED}|capped|cap_active)", _raised, 40),
    Signal("power_cap", "time throttled by power", _TIME,
           "power_(throttle|brake)_s_total", _time_share, 5),
    Signal("power_cap", "power limit", "W", "(gpu_)?power_limit(_w|_watts)?", _shortfall, 0.08),
    CLOCK,
    SLOWDOWN,
    *WARMTH,
    OVERHEATING,
    Signal("ecc", "uncorrected memory errors", "/s",
           f"(gpu_)?(ecc_(uncorrect(ed|able)|dbe)(_lifetime|_errors)?|rows_remapped_uncorrected)"
           f"{_COUNT}", _rate, _ANY, 1),
    Signal("ecc", "corrected memory errors", "/s",
           f"(gpu_)?ecc_((correct(ed|able)|sbe)(_lifetime|_errors)?|errors){_COUNT}",
           _rate, 0.001, 3),
    Signal("xid", "new Xid codes", "/s", "xid_last_code", _new_code, _ANY, 1),
    Signal("pcie", "PCIe width", "lanes", "pcie_(link_)?width", _shortfall, 0.2),
    Signal("pcie", "PCIe generation", "", "pcie_(link_)?gen(eration)?", _shortfall, 0.15),
    Signal("pcie", "PCIe replays", "/s", f"pcie_replays?{_COUNT}", _rate, 0.05, 5),
    LINK_DROPS,
    LINK_ERRORS,
    Signal("link_errors", "link errors", "/s", f"{_LINK}errors?_(per_s|rate)", _gauge, 0.05),
    Signal("link_errors", "link speed", "B/s", "ib_rate_bytes_per_s", _shortfall, 0.2),
    Signal("congestion", "congestion notices and drops", "/s",
           f"({_LINK}(congestion_notices|ecn_marks|discards|drops|pauses?)|(.*_)?pfc_pauses?|"
           f"(.*_)?pause_frames|ecn_mark(s|ed)){_COUNT}|.*pause.*_total",
           _rate, 1, 10),
    Signal("congestion", "ticks spent waiting to send", "/s",
           f"{_LINK}(tx|xmit)_wait(_ticks)?{_COUNT}", _rate, 100, 100),
    Signal("congestion", "TCP retransmissions", "/s",
           f"(tcp_)?retransmi(ts|ssions){_COUNT}", _rate, 2, 10),
    Signal("storage", "storage latency", "ms", f"{_STORE}latency_ms", _gauge, 5),
    Signal("storage", "storage latency, in its own unit", "",
           f"{_STORE}latency(_[^m].*|_m[^s].*|_ms.+)?", _gauge, _ANY),
    Signal("storage", "disk read latency", "ms",
           "disk_read_s_total|disk_reads_total", _latency_ms("disk_read_s_total"), 5),
    Signal("storage", "disk write latency", "ms",
           "disk_write_s_total|disk_writes_total", _latency_ms("disk_write_s_total"), 20),
    Signal("storage", "NFS latency", "ms",
           "nfs_request_s_total|nfs_requests_total", _latency_ms("nfs_request_s_total"), 10),
    Signal("storage", "I/O wait", _TIME, "(io_pressure|cpu_iowait)_s_total", _time_share, 10),
    Signal("storage", "disk busy", _TIME, "disk_busy_s_total", _beyond(50, _time_share), 20),
    Signal("storage", "disk busy", _TIME, f"(disk|nvme|storage)_{_BUSY}", _beyond(50, _gauge), 20),
    Signal("cpu_contention", "waiting for a CPU", _TIME,
           "cpu_(pressure|queue|steal)_s_total", _time_share, 10),
    Signal("cpu_contention", "CPUs busy", _TIME, "cpu_idle_s_total",
           _beyond(80, _idle_as_busy), 10),
    Signal("cpu_contention", "CPUs busy", _TIME, f"cpu_{_BUSY}", _beyond(80, _gauge), 10),
    Signal("cpu_contention", "load average", "tasks",
           "(cpu_)?load(_average|_avg|avg|1)|cpu_load", _gauge, 16),
)
# fmt: on


def pattern(signals: Sequence[Signal]) -> str:
    return f"(?i)^({'|'.join(signal.metrics for signal in signals)})$"


def rows_of(signals: Sequence[Signal], samples: pl.DataFrame) -> pl.DataFrame:
    names = samples["metric"].unique()
    names = names.filter(names.str.contains(pattern(signals)))
    return samples.filter(pl.col("metric").is_in(names.implode()))


def read(signal: Signal, samples: pl.DataFrame) -> pl.DataFrame:
    return signal.read(rows_of([signal], samples))
