"""Readers of telemetry, scheduler records and logs. Each yields `batch.Batch`."""

from laggard.readers.base import Reader
from laggard.readers.health.formats import SIGNPOST
from laggard.readers.telemetry import (
    dmon,
    fault_trace,
    kernel_log,
    kubernetes,
    metric_table,
    nccl_log,
    nvidia_smi,
    prometheus_api,
    prometheus_text,
    sacct_json,
    sacct_text,
)

READERS: tuple[Reader, ...] = (
    prometheus_api.READER,
    sacct_json.READER,
    kubernetes.READER,
    fault_trace.READER,
    nvidia_smi.READER,
    metric_table.READER,
    sacct_text.READER,
    dmon.READER,
    prometheus_text.READER,
    nccl_log.READER,
    kernel_log.READER,
    SIGNPOST,
)
