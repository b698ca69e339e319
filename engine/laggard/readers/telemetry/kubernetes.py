"""The output of `kubectl get events -o json` and `kubectl get pods -o json`.

Only the fields declared here are read, so environments and arguments never reach the lake.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec
from msgspec import field

from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import LAST_SECOND, Batch, from_records, message
from laggard.readers.telemetry.documents import json_mentions, read_documents, records
from laggard.readers.telemetry.kubernetes_gpus import gpus_among, take_claims
from laggard.readers.text.problems import Problems

_Time = Annotated[datetime, msgspec.Meta(tz=True)] | None
_Count = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_WORKLOAD_LABELS = (
    "training.kubeflow.org/job-name",
    "jobset.sigs.k8s.io/jobset-name",
    "volcano.sh/job-name",
    "job-name",
)


class _Part(msgspec.Struct, rename="camel"):
    pass


class _Reference(_Part):
    kind: str = ""
    namespace: str = ""
    name: str = ""


class _Metadata(_Part):
    name: str = ""
    namespace: str = ""
    creation_timestamp: _Time = None
    labels: dict[str, str] = {}
    owner_references: list[_Reference] = []


class _Source(_Part):
    host: str | None = None


class _Series(_Part):
    count: _Count = None
    last_observed_time: _Time = None


class _Resources(_Part):
    limits: dict[str, str | float] = {}
    requests: dict[str, str | float] = {}


class _Container(_Part):
    resources: _Resources = field(default_factory=_Resources)


class _ClaimUse(_Part):
    name: str = ""
    resource_claim_name: str | None = None


class _Spec(_Part):
    node_name: str | None = None
    resource_claims: list[_ClaimUse] = []
    containers: list[_Container] = []


class _Terminated(_Part):
    exit_code: _Count = None
    signal: _Count = 0
    reason: str = "Terminated"
    finished_at: _Time = None


class _State(_Part):
    terminated: _Terminated | None = None


class _ContainerStatus(_Part):
    name: str = ""
    state: _State = field(default_factory=_State)
    last_state: _State = field(default_factory=_State)


class _Condition(_Part):
    last_transition_time: _Time = None


class _Status(_Part):
    phase: str | None = None
    conditions: list[_Condition] = []
    start_time: _Time = None
    container_statuses: list[_ContainerStatus] = []
    resource_claim_statuses: list[_ClaimUse] = []


class _Object(_Part):
    """A pod, or an event of either API version."""

    metadata: _Metadata
    kind: str = ""
    spec: _Spec | None = None
    status: _Status = field(default_factory=_Status)
    involved_object: _Reference | None = None
    regarding: _Reference | None = None
    reason: str = "Unknown"
    message: str = ""
    note: str = ""
    source: _Source | None = None
    deprecated_source: _Source | None = None
    count: _Count = None
    deprecated_count: _Count = None
    first_timestamp: _Time = None
    deprecated_first_timestamp: _Time = None
    last_timestamp: _Time = None
    deprecated_last_timestamp: _Time = None
    event_time: _Time = None
    series: _Series | None = None

    def __post_init__(self) -> None:
        is_pod = self.spec is not None and self.kind in ("Pod", "")
        if not (is_pod or self.involved_object or self.regarding):
            raise ValueError("it is neither a pod nor an event")
        if self.time_ns is None:
            raise ValueError("it has no time")

    @property
    def time_ns(self) -> int | None:
        first = self.first_timestamp or self.deprecated_first_timestamp or self.event_time
        return _ns(self.status.start_time or first or self.metadata.creation_timestamp)


class _List(_Part):
    items: list[msgspec.Raw] | None = None


def _recognises(file: InputFile) -> bool:
    return json_mentions(
        file, r'"apiVersion"\s*:', r'"kind"\s*:\s*"(?:Pod|Event|ResourceClaim)(?:List)?"'
    )


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    lists = read_documents(file, _List, "the output of kubectl get -o json")
    if any(one.items is None for one in lists):
        raws = read_documents(file, msgspec.Raw, "JSON")
    else:
        raws = [raw for one in lists for raw in one.items or []]
    claims, raws = take_claims(raws)
    events, allocations = [], []
    with Problems(file, context, "item") as problems:
        for item in records(raws, _Object, problems):
            if subject := item.involved_object or item.regarding:
                events.append(_event(item, subject))
            elif item.spec:
                gpus = _gpus(item, item.spec, claims, problems)
                allocations.append(_allocation(item, item.spec) | {"gpus": gpus})
                events += _failures(item, item.spec)
    yield from_records("cluster_events", events)
    yield from_records("allocations", allocations)


def _event(event: _Object, subject: _Reference) -> dict[str, Any]:
    series = event.series or _Series()
    source = event.source or event.deprecated_source or _Source()
    said = event.message or event.note
    assigned = re.fullmatch(r"Successfully assigned \S+ to (\S+)", said)
    last = series.last_observed_time or event.last_timestamp or event.deprecated_last_timestamp
    repeats = series.count or event.count or event.deprecated_count or 1
    return {
        "time_ns": event.time_ns,
        "last_ns": _ns(last) if repeats > 1 else None,
        "host": subject.name
        if subject.kind == "Node"
        else source.host or (assigned and assigned[1]),
        "device": "/".join(filter(None, (subject.kind, subject.namespace, subject.name))),
        "source": "kubernetes",
        "kind": event.reason,
        "repeats": repeats,
        "message": message(said),
    }


def _allocation(pod: _Object, spec: _Spec) -> dict[str, Any]:
    about = pod.metadata
    workloads = [about.labels[key] for key in _WORKLOAD_LABELS if key in about.labels]
    workloads += [owner.name for owner in about.owner_references] + [about.name]
    ends = [end for one in pod.status.container_statuses if (end := one.state.terminated)]
    failed = next((end for end in ends if end.exit_code), _Terminated(exit_code=0))
    over = pod.status.phase in ("Succeeded", "Failed")
    return {
        "time_ns": pod.time_ns,
        "submit_ns": _ns(about.creation_timestamp),
        "start_ns": _ns(pod.status.start_time),
        "end_ns": _end_ns(pod, ends) if over else None,
        "scheduler": "kubernetes",
        "scheduler_job": f"{about.namespace}/{workloads[0]}",
        "name": about.name,
        "state": failed.reason if over and failed.exit_code else pod.status.phase,
        "exit_code": failed.exit_code if over else None,
        "exit_signal": failed.signal if over else None,
        "hosts": [spec.node_name] if spec.node_name else [],
    }


def _gpus(
    pod: _Object, spec: _Spec, claims: dict[tuple[str, str], int], problems: Problems
) -> int | None:
    """None if the pod may hold GPUs through a claim that is not in the file."""
    gpus = sum(gpus_among(c.resources.requests | c.resources.limits) for c in spec.containers)
    # A claim made from a template gets its name in the pod's status.
    uses = [*spec.resource_claims, *pod.status.resource_claim_statuses]
    names = {use.name: use.resource_claim_name or "" for use in uses}.values()
    claimed = [claims.get((pod.metadata.namespace, name)) for name in names]
    gpus += sum(filter(None, claimed))
    if gpus or None not in claimed:
        return gpus
    problems.note(
        "some pods hold resource claims that are not in it, so their GPUs are unknown; "
        "use kubectl get pods,resourceclaims -o json"
    )
    return None


def _end_ns(pod: _Object, ends: list[_Terminated]) -> int | None:
    """An evicted pod's containers may never report an end."""
    finished = [_ns(end.finished_at) for end in ends]
    changed = [_ns(condition.last_transition_time) for condition in pod.status.conditions]
    return max(filter(None, finished if any(finished) else changed), default=pod.time_ns)


def _failures(pod: _Object, spec: _Spec) -> Iterator[dict[str, Any]]:
    for container in pod.status.container_statuses:
        for end in (container.last_state.terminated, container.state.terminated):
            if end and end.exit_code:
                yield {
                    "time_ns": _ns(end.finished_at) or pod.time_ns,
                    "host": spec.node_name,
                    "device": f"Pod/{pod.metadata.namespace}/{pod.metadata.name}",
                    "source": "kubernetes",
                    "kind": end.reason,
                    "code": end.exit_code,
                    "repeats": 1,
                    "message": f"container {container.name} exited with {end.exit_code}",
                }


def _ns(moment: datetime | None) -> int | None:
    """None also for Go's zero time, which stands for "not set"."""
    micros = (moment - _EPOCH) // timedelta(microseconds=1) if moment else 0
    return micros * 1000 if 0 < micros < LAST_SECOND * 10**6 else None


READER = Reader("Kubernetes events or pods", Family.TELEMETRY, _recognises, _read)
