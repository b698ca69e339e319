"""How many GPUs a pod holds, through a device plugin or through resource claims."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from msgspec import field

# The drivers and device classes of accelerators, such as gpu.nvidia.com and tpu.google.com.
_GPU_DRIVER = r"(?:gpu|mig|gaudi|tpu)\.[\w.-]+"
# Whole GPUs and their partitions, each of which a process sees as one device.
_GPU_RESOURCE = re.compile(
    r"nvidia\.com/(gpu(\.shared)?|mig-[\w.+-]+)|amd\.com/(gpu|[a-z]px_nps\d+)"
    r"|gpu\.intel\.com/(i915|xe)|habana\.ai/gaudi|google\.com/tpu"
    rf"|deviceclass\.resource\.kubernetes\.io/{_GPU_DRIVER}"
)


class _Device(msgspec.Struct):
    driver: str = ""


class _Devices(msgspec.Struct):
    results: list[_Device] = []


class _Allocation(msgspec.Struct):
    devices: _Devices = field(default_factory=_Devices)


class _Status(msgspec.Struct):
    allocation: _Allocation | None = None


class _Metadata(msgspec.Struct):
    name: str = ""
    namespace: str = ""


class _Claim(msgspec.Struct):
    kind: str
    metadata: _Metadata
    status: _Status = field(default_factory=_Status)


def gpus_among(resources: Mapping[str, str | float]) -> int:
    """The GPUs in a container's limits or requests."""
    amounts = (str(amount) for name, amount in resources.items() if _GPU_RESOURCE.fullmatch(name))
    return sum(int(n[1]) for text in amounts if (n := re.fullmatch(r"(\d{1,4})(\.0)?", text)))


def take_claims(
    items: Iterable[msgspec.Raw],
) -> tuple[dict[tuple[str, str], int], list[msgspec.Raw]]:
    """The GPUs of each allocated claim, by namespace and name, and the items that are no claims."""
    claims, others = {}, []
    for item in items:
        claim = None
        with suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
            claim = msgspec.json.decode(item, type=_Claim)
        if claim is None or claim.kind != "ResourceClaim":
            others.append(item)
        elif allocation := claim.status.allocation:
            drivers = (device.driver for device in allocation.devices.results)
            gpus = sum(bool(re.fullmatch(_GPU_DRIVER, driver)) for driver in drivers)
            claims[claim.metadata.namespace, claim.metadata.name] = gpus
    return claims, others
