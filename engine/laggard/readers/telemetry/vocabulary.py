"""Laggard's metric names, their units, and what each source calls them.

A name ending in `_total` is a counter, stored as its running count.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    # Names in other tools, each with the factor that brings its values to `unit`.
    spellings: dict[str, float]


def _metric(name: str, unit: str, names: str = "", factor: float = 1.0, **others: float) -> Metric:
    return Metric(name, unit, dict.fromkeys(names.split(), factor) | others)


_DEV, _PROF = "DCGM_FI_DEV_", "DCGM_FI_PROF_"
_IB = "node_infiniband_"
_REASON_TIME = "clocks_event_reasons_counters."
_PER_MIB = 2.0**-20
# DCGM_FI_DEV_GPU_UTIL_RATIO runs to 1 from exporter 4.9. Before, it was an alias that ran to 100.
RATIO_OR_PERCENT = 100.0


def _nvlink_errors(kind: str, title: str) -> str:
    return _nvlink(f"{kind}_ERROR_COUNT_TOTAL", f"{kind}_ERROR_TOTAL", title)


def _nvlink(*fields: str) -> str:
    """The last is the column's title in dcgmi dmon."""
    return " ".join([*(f"{_DEV}NVLINK_{field}" for field in fields[:-1]), fields[-1]])


_GPU = (
    _metric(
        "sm_clock_mhz",
        "MHz",
        f"{_DEV}SM_CLOCK clocks.sm clocks.current.sm SMCLK",
        DCGM_FI_DEV_SM_CLOCK_HERTZ=1e-6,
    ),
    _metric(
        "max_sm_clock_mhz",
        "MHz",
        f"{_DEV}MAX_SM_CLOCK clocks.max.sm SMMAX",
        DCGM_FI_DEV_SM_MAX_CLOCK_HERTZ=1e-6,
    ),
    _metric(
        "memory_clock_mhz",
        "MHz",
        f"{_DEV}MEM_CLOCK clocks.mem clocks.current.memory MMCLK",
        DCGM_FI_DEV_MEMORY_CLOCK_HERTZ=1e-6,
    ),
    _metric(
        "gpu_temperature_c", "C", f"{_DEV}GPU_TEMP {_DEV}GPU_TEMP_CELSIUS temperature.gpu TMPTR"
    ),
    _metric(
        "memory_temperature_c",
        "C",
        f"{_DEV}MEMORY_TEMP {_DEV}MEMORY_TEMP_CELSIUS temperature.memory MMTMP",
    ),
    _metric("temperature_headroom_c", "C", "temperature.gpu.tlimit"),
    _metric("fan_speed_percent", "%", f"{_DEV}FAN_SPEED fan.speed"),
    _metric(
        "power_w",
        "W",
        f"{_DEV}POWER_USAGE {_DEV}BOARD_POWER_WATTS power.draw power.draw.average "
        "power.draw.instant POWER",
    ),
    _metric(
        "power_limit_w",
        "W",
        f"{_DEV}ENFORCED_POWER_LIMIT {_DEV}BOARD_POWER_LIMIT_ENFORCED_WATTS "
        f"{_DEV}POWER_MGMT_LIMIT enforced.power.limit power.limit PMLMT",
    ),
    _metric(
        "energy_j_total",
        "J",
        f"{_DEV}GPU_ENERGY_JOULES_TOTAL",
        DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION=1e-3,
        TOTEC=1e-3,
    ),
    _metric(
        "gpu_utilization_percent",
        "%",
        f"{_DEV}GPU_UTIL utilization.gpu GPUTL",
        DCGM_FI_DEV_GPU_UTIL_RATIO=RATIO_OR_PERCENT,
    ),
    _metric(
        "memory_utilization_percent",
        "%",
        f"{_DEV}MEM_COPY_UTIL utilization.memory MCUTL",
        DCGM_FI_DEV_MEMORY_UTIL_RATIO=RATIO_OR_PERCENT,
    ),
    _metric(
        "memory_used_mib",
        "MiB",
        f"{_DEV}FB_USED memory.used FBUSD",
        DCGM_FI_DEV_FB_USED_BYTES=_PER_MIB,
    ),
    _metric(
        "memory_free_mib",
        "MiB",
        f"{_DEV}FB_FREE memory.free FBFRE",
        DCGM_FI_DEV_FB_FREE_BYTES=_PER_MIB,
    ),
    _metric(
        "memory_total_mib",
        "MiB",
        f"{_DEV}FB_TOTAL memory.total FBTTL",
        DCGM_FI_DEV_FB_CAPACITY_BYTES=_PER_MIB,
    ),
    _metric(
        "graphics_active_ratio",
        "ratio",
        f"{_PROF}GR_ENGINE_ACTIVE {_PROF}GR_ENGINE_UTIL_RATIO GRACT",
    ),
    _metric("sm_active_ratio", "ratio", f"{_PROF}SM_ACTIVE {_PROF}SM_UTIL_RATIO SMACT"),
    _metric(
        "tensor_active_ratio", "ratio", f"{_PROF}PIPE_TENSOR_ACTIVE {_PROF}TENSOR_UTIL_RATIO TENSO"
    ),
    _metric("dram_active_ratio", "ratio", f"{_PROF}DRAM_ACTIVE {_PROF}DRAM_UTIL_RATIO DRAMA"),
    _metric(
        "clock_reasons_mask",
        "bit mask",
        f"{_DEV}CLOCKS_EVENT_REASONS {_DEV}CLOCK_THROTTLE_REASONS clocks_event_reasons.active "
        "clocks_throttle_reasons.active DVCCTR",
    ),
    _metric(
        "thermal_throttle_s_total",
        "s",
        f"{_REASON_TIME}sw_thermal_slowdown",
        1e-6,
        DCGM_FI_DEV_THERMAL_VIOLATION=1e-9,
        DCGM_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS=1e-9,
        DCGM_FI_DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL=1,
        TVIOL=1e-9,
    ),
    _metric(
        "hardware_thermal_throttle_s_total",
        "s",
        f"{_REASON_TIME}hw_thermal_slowdown",
        1e-6,
        DCGM_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS=1e-9,
    ),
    _metric(
        "power_throttle_s_total",
        "s",
        f"{_REASON_TIME}sw_power_cap",
        1e-6,
        DCGM_FI_DEV_POWER_VIOLATION=1e-9,
        DCGM_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP_NS=1e-9,
        DCGM_FI_DEV_GPU_POWER_THROTTLE_SECONDS_TOTAL=1,
        PVIOL=1e-9,
    ),
    _metric(
        "power_brake_s_total",
        "s",
        f"{_REASON_TIME}hw_power_brake_slowdown",
        1e-6,
        DCGM_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS=1e-9,
    ),
    _metric(
        "ecc_corrected_total",
        "errors",
        f"{_DEV}ECC_SBE_VOL_TOTAL ecc.errors.corrected.volatile.total ESVTL",
    ),
    _metric(
        "ecc_uncorrected_total",
        "errors",
        f"{_DEV}ECC_DBE_VOL_TOTAL ecc.errors.uncorrected.volatile.total EDVTL",
    ),
    _metric(
        "ecc_corrected_lifetime_total",
        "errors",
        f"{_DEV}ECC_SBE_AGG_TOTAL ecc.errors.corrected.aggregate.total ESATL",
    ),
    _metric(
        "ecc_uncorrected_lifetime_total",
        "errors",
        f"{_DEV}ECC_DBE_AGG_TOTAL ecc.errors.uncorrected.aggregate.total EDATL",
    ),
    _metric(
        "rows_remapped_corrected_total",
        "rows",
        f"{_DEV}CORRECTABLE_REMAPPED_ROWS {_DEV}ROW_REMAP_CORRECTABLE_TOTAL "
        "remapped_rows.correctable",
    ),
    _metric(
        "rows_remapped_uncorrected_total",
        "rows",
        f"{_DEV}UNCORRECTABLE_REMAPPED_ROWS {_DEV}ROW_REMAP_UNCORRECTABLE_TOTAL "
        "remapped_rows.uncorrectable",
    ),
    _metric(
        "row_remap_failed",
        "0 or 1",
        f"{_DEV}ROW_REMAP_FAILURE {_DEV}ROW_REMAP_FAILED remapped_rows.failure",
    ),
    _metric("xid_last_code", "code", f"{_DEV}XID_ERRORS {_DEV}XID_ERROR XIDER"),
    _metric(
        "pcie_replays_total", "replays", f"{_DEV}PCIE_REPLAY_COUNTER {_DEV}PCIE_REPLAY_TOTAL RPCTR"
    ),
    _metric(
        "pcie_generation",
        "generation",
        f"{_DEV}PCIE_LINK_GEN pcie.link.gen.gpucurrent pcie.link.gen.current",
    ),
    _metric("pcie_max_generation", "generation", f"{_DEV}PCIE_MAX_LINK_GEN pcie.link.gen.max"),
    _metric(
        "pcie_width",
        "lanes",
        f"{_DEV}PCIE_LINK_WIDTH pcie.link.width.current node_pcidevice_current_link_width",
    ),
    _metric(
        "pcie_max_width",
        "lanes",
        f"{_DEV}PCIE_MAX_LINK_WIDTH pcie.link.width.max node_pcidevice_max_link_width",
    ),
    _metric("pcie_transfers_per_s", "1/s", "node_pcidevice_current_link_transfers_per_second"),
    _metric("pcie_max_transfers_per_s", "1/s", "node_pcidevice_max_link_transfers_per_second"),
    _metric("pcie_tx_bytes_per_s", "B/s", f"{_PROF}PCIE_TX_BYTES PCITX"),
    _metric("pcie_rx_bytes_per_s", "B/s", f"{_PROF}PCIE_RX_BYTES PCIRX"),
    _metric("nvlink_flit_errors_total", "errors", _nvlink_errors("CRC_FLIT", "NFELT")),
    _metric("nvlink_data_errors_total", "errors", _nvlink_errors("CRC_DATA", "NDELT")),
    _metric("nvlink_replays_total", "replays", _nvlink_errors("REPLAY", "NRELT")),
    _metric("nvlink_recoveries_total", "recoveries", _nvlink_errors("RECOVERY", "NRCLT")),
)

# DCGM's fields 497 to 499 and 1204 to 1220, each by its older name and its newer one. They stay
# apart from the counters above, since one GPU can report both with different counts.
_NEWER_NVLINK = tuple(
    _metric(f"nvlink_{name}", unit, _nvlink(*fields.split()))
    for name, unit, fields in (
        ("link_crc_errors_total", "errors", "ERROR_DL_CRC CRC_ERROR_TOTAL NLCRC"),
        ("link_recoveries_total", "recoveries", "ERROR_DL_RECOVERY RECOVERY_TOTAL NLREC"),
        ("link_replays_total", "replays", "ERROR_DL_REPLAY REPLAY_TOTAL NLREP"),
        (
            "malformed_errors_total",
            "errors",
            "COUNT_RX_MALFORMED_PACKET_ERRORS RX_PACKET_MALFORMED_TOTAL NLMALP",
        ),
        (
            "overrun_errors_total",
            "errors",
            "COUNT_RX_BUFFER_OVERRUN_ERRORS RX_PACKET_DROPPED_TOTAL NLBUFO",
        ),
        ("rx_errors_total", "errors", "COUNT_RX_ERRORS RX_ERROR_TOTAL NLRCVE"),
        ("remote_errors_total", "errors", "COUNT_RX_REMOTE_ERRORS RX_REMOTE_ERROR_TOTAL NLRCVRE"),
        (
            "general_errors_total",
            "errors",
            "COUNT_RX_GENERAL_ERRORS RX_GENERAL_ERROR_TOTAL NLRCVGE",
        ),
        (
            "integrity_errors_total",
            "errors",
            "COUNT_LOCAL_LINK_INTEGRITY_ERRORS INTEGRITY_ERROR_TOTAL NLLLIE",
        ),
        ("tx_discards_total", "packets", "COUNT_TX_DISCARDS NLXMITD"),
        (
            "successful_recoveries_total",
            "recoveries",
            "COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS RECOVERY_SUCCESSFUL_TOTAL NLLRS",
        ),
        (
            "failed_recoveries_total",
            "recoveries",
            "COUNT_LINK_RECOVERY_FAILED_EVENTS RECOVERY_FAILED_TOTAL NLLRF",
        ),
        (
            "attempted_recoveries_total",
            "recoveries",
            "COUNT_LINK_RECOVERY_EVENTS RECOVERY_EVENT_TOTAL NLLR",
        ),
        ("symbol_errors_total", "errors", "COUNT_RX_SYMBOL_ERRORS RX_SYMBOL_ERROR_TOTAL NLSYME"),
        # 1215 and 1217 pack these two rates into bit fields, and keep DCGM's own names.
        ("symbol_ber", "ratio", "COUNT_SYMBOL_BER_FLOAT SYMBOL_BER_RATIO NLSYMBF"),
        ("effective_ber", "ratio", "COUNT_EFFECTIVE_BER_FLOAT EFFECTIVE_BER_RATIO NLEFBF"),
        ("effective_errors_total", "errors", "COUNT_EFFECTIVE_ERRORS EFFECTIVE_ERROR_TOTAL NLEFE"),
        ("ecc_errors_total", "errors", "ECC_DATA_ERROR_COUNT_TOTAL ECC_ERROR_TOTAL NLEDECT"),
    )
)

_NETWORK = (
    _metric("ib_tx_bytes_total", "B", f"{_IB}port_data_transmitted_bytes_total"),
    _metric("ib_rx_bytes_total", "B", f"{_IB}port_data_received_bytes_total"),
    _metric("ib_rate_bytes_per_s", "B/s", f"{_IB}rate_bytes_per_second"),
    _metric("ib_state", "code", f"{_IB}state_id"),
    _metric("ib_rx_errors_total", "errors", f"{_IB}port_errors_received_total"),
    _metric("ib_symbol_errors_total", "errors", f"{_IB}symbol_error_total"),
    _metric("ib_link_downs_total", "events", f"{_IB}link_downed_total"),
    _metric("ib_link_recoveries_total", "recoveries", f"{_IB}link_error_recovery_total"),
    _metric("ib_sequence_errors_total", "errors", f"{_IB}packet_sequence_errors_total"),
    _metric("ib_ack_timeouts_total", "timeouts", f"{_IB}local_ack_timeout_errors_total"),
    _metric("ib_tx_discards_total", "packets", f"{_IB}port_discards_transmitted_total"),
    _metric("ib_tx_wait_ticks_total", "ticks", f"{_IB}port_transmit_wait_total"),
    _metric("ib_congestion_notices_total", "packets", f"{_IB}np_cnp_packets_sent_total"),
    _metric("ib_ecn_marks_total", "packets", f"{_IB}np_ecn_marked_roce_packets_received_total"),
    _metric("net_tx_bytes_total", "B", "node_network_transmit_bytes_total"),
    _metric("net_rx_bytes_total", "B", "node_network_receive_bytes_total"),
    _metric("net_tx_errors_total", "errors", "node_network_transmit_errs_total"),
    _metric("net_rx_errors_total", "errors", "node_network_receive_errs_total"),
    _metric("net_tx_drops_total", "packets", "node_network_transmit_drop_total"),
    _metric("net_rx_drops_total", "packets", "node_network_receive_drop_total"),
    _metric("tcp_retransmits_total", "segments", "node_netstat_Tcp_RetransSegs"),
    _metric("tcp_tx_segments_total", "segments", "node_netstat_Tcp_OutSegs"),
    _metric("nccl_bus_gb_per_s", "GB/s", "nccl_bus_bandwidth_gbs"),
    _metric("nccl_algorithm_gb_per_s", "GB/s", "nccl_algorithm_bandwidth_gbs"),
    _metric("nccl_collective_us", "us", "nccl_collective_exec_time_microseconds"),
    _metric("nccl_p2p_bus_gb_per_s", "GB/s", "nccl_p2p_bus_bandwidth_gbs"),
    _metric("nccl_p2p_us", "us", "nccl_p2p_exec_time_microseconds"),
)

_HOST = (
    _metric("disk_busy_s_total", "s", "node_disk_io_time_seconds_total"),
    _metric("disk_queue_s_total", "s", "node_disk_io_time_weighted_seconds_total"),
    _metric("disk_read_s_total", "s", "node_disk_read_time_seconds_total"),
    _metric("disk_reads_total", "reads", "node_disk_reads_completed_total"),
    _metric("disk_read_bytes_total", "B", "node_disk_read_bytes_total"),
    _metric("disk_write_s_total", "s", "node_disk_write_time_seconds_total"),
    _metric("disk_writes_total", "writes", "node_disk_writes_completed_total"),
    _metric("disk_written_bytes_total", "B", "node_disk_written_bytes_total"),
    _metric(
        "nfs_request_s_total", "s", "node_mountstats_nfs_operations_request_time_seconds_total"
    ),
    _metric("nfs_requests_total", "requests", "node_mountstats_nfs_operations_requests_total"),
    _metric("storage_latency_ms", "ms", storage_latency_s=1e3, storage_latency_us=1e-3),
    _metric("io_pressure_s_total", "s", "node_pressure_io_waiting_seconds_total"),
    _metric("cpu_pressure_s_total", "s", "node_pressure_cpu_waiting_seconds_total"),
    _metric("cpu_queue_s_total", "s", "node_schedstat_waiting_seconds_total"),
    _metric("cpu_idle_s_total", "s", "node_cpu_seconds_total:idle"),
    _metric("cpu_steal_s_total", "s", "node_cpu_seconds_total:steal"),
    _metric("cpu_iowait_s_total", "s", "node_cpu_seconds_total:iowait"),
    _metric("load_average", "tasks", "node_load1"),
    _metric("inlet_temperature_c", "C"),
)

METRICS = {metric.name: metric for metric in (*_GPU, *_NEWER_NVLINK, *_NETWORK, *_HOST)}

_BY_SPELLING = {
    spelling.lower(): (metric.name, factor)
    for metric in METRICS.values()
    for spelling, factor in (metric.spellings | {metric.name: 1.0}).items()
}
# dcgmi dmon's column titles are ordinary words elsewhere: "power" need not be a GPU's watts.
_DMON_TITLES = {
    spelling.lower()
    for metric in METRICS.values()
    for spelling in metric.spellings
    if spelling.isalpha()
}

# Bits of clock_reasons_mask. The others, such as idle, are no fault.
POWER_CAP, HARDWARE_SLOWDOWN, POWER_BRAKE = 0x4, 0x8, 0x80
SOFTWARE_THERMAL, HARDWARE_THERMAL = 0x20, 0x40


def translate(spelling: str, *, dmon: bool = False) -> tuple[str, float] | None:
    """Our name for a metric and the factor for its values; None if it has no place here."""
    key = spelling.lower()
    return None if key in _DMON_TITLES and not dmon else _BY_SPELLING.get(key)
