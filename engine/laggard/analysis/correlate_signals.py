"""The signals that can explain a finding, and how each is read from telemetry.

A reader turns samples into `level`, which is zero when all is well and grows with the fault, and
`shown`, the figure to quote. Rows from counters also have `since_ns` and `increase`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from laggard.analysis.correlate_readings import increases
from laggard.readers.telemetry import vocabulary

Read = Callable[[pl.DataFrame], pl.DataFrame]
_value = pl.col("value")
_seconds = (pl.col("time_ns") - pl.col("since_ns")) / 1e9


@dataclass(frozen=True)
class Signal:
    # None for a signal that is worth quoting and names no fault by itself.
    detail: str | None
    name: str
    unit: str
    # A regular expression for the whole name of the metrics that it reads.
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


def _shortfall(rows: pl.DataFrame) -> pl.DataFrame:
    """The share by which a reading is below what most parts show."""
    usual = _value.quantile(0.75).over("metric", pl.col("gpu").is_null())
    return _levels(rows, (1 - _value / usual).clip(0).fill_nan(0), _value)


def _heat(rows: pl.DataFrame) -> pl.DataFrame:
    """Degrees above the usual GPU, from the 80 C below which none slows down."""
    return _levels(rows, (_value - _value.quantile(0.5, "lower")).clip(0) * (_value >= 80), _value)


def _rate(rows: pl.DataFrame) -> pl.DataFrame:
    return _levels(increases(rows), pl.col("increase") / _seconds)


def _time_share(rows: pl.DataFrame) -> pl.DataFrame:
    return _levels(increases(rows), pl.col("increase") / _seconds * 100)


def _saturation(rows: pl.DataFrame) -> pl.DataFrame:
    """How far cores are beyond 80% busy."""
    busy = (100 - pl.col("increase") / _seconds * 100).clip(0)
    return _levels(increases(rows), (busy - 80).clip(0), busy)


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

CLOCK = Signal(None, "SM clock", "MHz", "sm_clock_mhz", _shortfall, 0.03)
HEAT = Signal(None, "temperature", "C", "gpu_temperature_c", _heat, 5)
# Only for charts.
POWER = Signal(None, "power", "W", "power_w", _shortfall, 1)
UTILIZATION = Signal(None, "reported utilisation", "%", "gpu_utilization_percent", _shortfall, 1)

# Where several fire, the first gives the detail.
# fmt: off
SIGNALS = (
    Signal("thermal_throttle", "thermal throttling", _SHARE, _MASK, _flag(_THERMAL), 40),
    Signal("thermal_throttle", "time throttled by heat", _TIME,
           "(hardware_)?thermal_throttle_s_total", _time_share, 5),
    Signal("power_cap", "power capping", _SHARE, _MASK, _flag(_POWER), 40),
    Signal("power_cap", "time throttled by power", _TIME,
           "power_(throttle|brake)_s_total", _time_share, 5),
    Signal("power_cap", "power limit", "W", "power_limit_w", _shortfall, 0.08),
    CLOCK,
    HEAT,
    Signal("ecc", "uncorrected memory errors", "/s",
           "(ecc_uncorrected(_lifetime)?|rows_remapped_uncorrected)_total", _rate, _ANY, 1),
    Signal("ecc", "corrected memory errors", "/s",
           "ecc_corrected(_lifetime)?_total", _rate, 0.001, 3),
    Signal("xid", "new Xid codes", "/s", "xid_last_code", _new_code, _ANY, 1),
    Signal("pcie", "PCIe width", "lanes", "pcie_width", _shortfall, 0.2),
    Signal("pcie", "PCIe generation", "", "pcie_generation", _shortfall, 0.15),
    Signal("pcie", "PCIe replays", "/s", "pcie_replays_total", _rate, 0.05, 5),
    Signal("link_errors", "link drops and recoveries", "/s",
           "(ib_link_downs|ib_link_recoveries|nvlink_recoveries)_total", _rate, _ANY, 1),
    Signal("link_errors", "link errors", "/s",
           "((ib|net|nvlink|nic|switch|port|link)_.*errors|nvlink_replays|ib_ack_timeouts)_total",
           _rate, 0.05, 5),
    Signal("link_errors", "link speed", "B/s", "ib_rate_bytes_per_s", _shortfall, 0.2),
    Signal("congestion", "congestion notices and drops", "/s",
           "(ib_congestion_notices|ib_ecn_marks|ib_tx_discards|net_.x_drops|.*pause.*)_total",
           _rate, 1, 10),
    Signal("congestion", "ticks spent waiting to send", "/s",
           "ib_tx_wait_ticks_total", _rate, 100, 100),
    Signal("congestion", "TCP retransmissions", "/s", "tcp_retransmits_total", _rate, 2, 10),
    Signal("storage", "storage latency", "ms", "storage_latency_ms", _gauge, 5),
    Signal("storage", "storage latency, in its own unit", "",
           "(storage_.+|(disk|nfs|lustre|fs)_.*)latency.*", _gauge, _ANY),
    Signal("storage", "disk read latency", "ms",
           "disk_read_s_total|disk_reads_total", _latency_ms("disk_read_s_total"), 5),
    Signal("storage", "disk write latency", "ms",
           "disk_write_s_total|disk_writes_total", _latency_ms("disk_write_s_total"), 20),
    Signal("storage", "NFS latency", "ms",
           "nfs_request_s_total|nfs_requests_total", _latency_ms("nfs_request_s_total"), 10),
    Signal("storage", "I/O wait", _TIME, "(io_pressure|cpu_iowait)_s_total", _time_share, 10),
    Signal("storage", "disk busy", _TIME, "disk_busy_s_total", _time_share, 70),
    Signal("cpu_contention", "waiting for a CPU", _TIME,
           "cpu_(pressure|queue|steal)_s_total", _time_share, 10),
    Signal("cpu_contention", "CPUs busy", _TIME, "cpu_idle_s_total", _saturation, 10),
    Signal("cpu_contention", "load average", "tasks", "load_average", _gauge, 16),
)
# fmt: on


def pattern(signals: tuple[Signal, ...] | list[Signal]) -> str:
    return f"^({'|'.join(signal.metrics for signal in signals)})$"


def read(signal: Signal, samples: pl.DataFrame) -> pl.DataFrame:
    names = samples["metric"].unique()
    names = names.filter(names.str.contains(pattern([signal])))
    return signal.read(samples.filter(pl.col("metric").is_in(names.implode())))
