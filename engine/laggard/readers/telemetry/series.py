"""From a Prometheus series' name and labels to a host, GPU, device and metric of ours."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.readers.telemetry.batch import Batch, gpus, pci_address
from laggard.readers.telemetry.vocabulary import RATIO_OR_PERCENT, translate
from laggard.readers.text.secrets import without_secrets

Labels = Mapping[str, str]

_HOST_LABELS = ("Hostname", "hostname", "kubernetes_node", "nodename", "node", "host")
_GPU_LABELS = ("gpu", "gpu_device_id")
# Labels that tell one part of a host from another, in the order in which `device` lists them.
_PART_LABELS = (
    *("segment", "bus", "device", "port", "function", "cpu", "export", "mountaddr", "protocol"),
    *("operation", "comm_name", "comm_id", "nranks", "collective", "p2p_operation"),
    *("message_size", "algo_proto"),
)
_SCHEMA = {
    "host": pl.String,
    "gpu": pl.Int32,
    "metric": pl.String,
    "device": pl.String,
    "factor": pl.Float64,
    "dcgm": pl.Boolean,
    "pci": pl.String,
    "uuid": pl.String,
    "model": pl.String,
}


def node_names(series: Sequence[Labels]) -> dict[str, str]:
    """Host names by `instance` label, for targets that are scraped by address."""
    return {
        labels.get("instance", ""): labels["nodename"]
        for labels in series
        if labels.get("__name__") == "node_uname_info" and labels.get("nodename")
    }


def describe(series: Sequence[Labels], names: Mapping[str, str]) -> pl.DataFrame:
    """A row for each series, in the order of their numbers."""
    rows = [_describe(labels, names) for labels in series]
    return pl.DataFrame(rows, schema=_SCHEMA, orient="row")


def to_batches(samples: pl.DataFrame, described: pl.DataFrame) -> list[Batch]:
    """Samples (series, time_ns, value) in our units, and the GPUs that they tell of."""
    about = described[samples["series"]]
    value = in_our_units(samples["value"], about["factor"], about["dcgm"])
    columns = [about[name] for name in ("host", "gpu", "metric", "device")]
    telemetry = Batch("telemetry", pl.DataFrame([samples["time_ns"], value, *columns]))
    identities = [about[name] for name in ("host", "gpu", "pci", "uuid", "model")]
    return [telemetry, gpus(pl.DataFrame([samples["time_ns"], *identities]))]


def in_our_units(
    values: pl.Series, factors: pl.Series | float, from_dcgm: pl.Series | bool
) -> pl.Series:
    """Each value times its factor, and null for DCGM's blanks and for NaN."""
    value, factor = values.to_numpy(), np.asarray(factors)
    value = np.where(np.asarray(from_dcgm) & _is_dcgm_blank(value), np.nan, value)
    either = factor == RATIO_OR_PERCENT
    if np.any(either & (value > 1)):
        factor = np.where(either, 1.0, factor)
    with np.errstate(over="ignore"):
        return pl.Series("value", value * factor, nan_to_null=True)


def _is_dcgm_blank(value: NDArray[np.float64]) -> NDArray[np.bool_]:
    """DCGM reports a missing reading as one of four reserved numbers for each type."""
    blank = value >= 2.0**63 - 16
    for first in (2**31 - 16, 2**47):
        blank |= (value >= first) & (value <= first + 3)
    return blank


def _describe(labels: Labels, names: Mapping[str, str]) -> tuple[Any, ...]:
    name = labels["__name__"]
    dcgm = name.startswith("DCGM_")
    known = translate(name) or translate(f"{name}:{labels.get('mode')}")
    metric, factor = known or (name, 1.0)
    host_label = next((k for k in _HOST_LABELS if k in labels and _is_host(k, labels[k])), None)
    host = labels[host_label] if host_label else _instance_host(labels.get("instance", ""), names)
    gpu = _gpu(labels)
    if name.startswith("DCGM_FI_") and gpu is not None:
        # Pod labels come and go with workloads, and must not split one GPU's series.
        device = f"mig{labels['GPU_I_ID']}" if labels.get("GPU_I_ID") else ""
    elif known and not dcgm:
        device = ":".join(labels[key] for key in _PART_LABELS if labels.get(key))
    else:
        used = {"__name__", host_label, *(_GPU_LABELS if gpu is not None else ())}
        device = ",".join(f"{k}={v}" for k, v in sorted(labels.items()) if k not in used and v)
    pci = pci_address(labels.get("pci_bus_id", ""))
    identity = (pci, labels.get("UUID"), labels.get("modelName"))
    return host, gpu, metric, without_secrets(device) or None, factor, dcgm, *identity


def _is_host(key: str, value: str) -> bool:
    if key == "node":
        # node_exporter also uses this label for NUMA nodes and the ends of a DRBD link.
        return not value.isdigit() and value not in ("", "local", "remote")
    # In a pod that is not told its node, the exporter reports the pod's name.
    return bool(value) and "dcgm-exporter" not in value


def _instance_host(instance: str, names: Mapping[str, str]) -> str | None:
    address = instance.split("://")[-1].split("/")[0].split("@")[-1]
    if address.startswith("["):
        address = address[1:].split("]")[0]
    elif address.count(":") == 1:
        address = address.split(":")[0]
    if address in ("", "localhost") or _is_address(address):
        return names.get(instance, address) or None
    return address


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _gpu(labels: Labels) -> int | None:
    for key in _GPU_LABELS:
        index = labels.get(key, "").removeprefix("GPU")
        if index.isascii() and index.isdigit() and len(index) < 6:
            return int(index)
    return None
