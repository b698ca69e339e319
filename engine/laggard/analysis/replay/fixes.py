"""Fixes that a user asks `whatif` to try."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from laggard.analysis.diagnosis.causes import CAUSES
from laggard.analysis.diagnosis.checks import Checked
from laggard.analysis.diagnosis.claims import claims_in
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.diagnosis.price import price
from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS
from laggard.analysis.replay.model import Model, Saving
from laggard.analysis.replay.profile import row_medians
from laggard.errors import UsageError
from laggard.lake import StoredJob
from laggard.timeline.columns import Mask

_KINDS = ("rank", "host", "stage", "replica", "cause")
# A cause that the user names is fixed even where it costs too little to be a finding.
_ANY_LOSS = DEFAULT_MIN_LOSS / 6


@dataclass(frozen=True)
class Fix:
    kind: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Fix":
        kind, _, value = (part.strip() for part in text.partition("="))
        if kind not in _KINDS or not value:
            raise UsageError(
                f"cannot read the fix {text!r}; write KIND=VALUE, with a kind of "
                f"{', '.join(_KINDS)}"
            )
        names = sorted(cause.name for cause in CAUSES)
        if kind == "cause" and value not in names:
            raise UsageError(f"{value!r} is no cause; the causes are {', '.join(names)}")
        if kind not in ("host", "cause") and not (
            value.isascii() and value.isdigit() and len(value) < 10
        ):
            raise UsageError(f"cannot read the fix {text!r}; a {kind} is a whole number")
        return cls(kind, value)

    def __str__(self) -> str:
        return f"{self.kind}={self.value}"


def combined_saving(job: StoredJob, model: Model, fixes: Sequence[Fix]) -> Saving:
    """Time that two fixes would both remove is removed once."""
    savings = []
    if causes := {fix.value for fix in fixes if fix.kind == "cause"}:
        evidence = Evidence(job, model, Checked(model.profile), _ANY_LOSS)
        found = (priced.claim for priced in price(evidence, claims_in(Unclaimed.all_of(evidence))))
        savings += [sum(s.saving for s in found if s.cause in causes)]
    if machines := [_chosen(job, model, fix) for fix in fixes if fix.kind in ("rank", "host")]:
        savings.append(_repaired(model, np.any(machines, axis=0)))
    groups = [_chosen(job, model, fix) for fix in fixes if fix.kind in ("stage", "replica")]
    savings.append(
        model.ideal_saving(
            np.any([np.zeros(len(model.profile.workers.rank), np.bool_), *groups], axis=0)
        )
    )
    stacked = np.array(np.broadcast_arrays(*savings))
    removed = stacked.max(axis=0)
    return np.asarray(np.where(removed > 0, removed, stacked.min(axis=0)))


def _chosen(job: StoredJob, model: Model, fix: Fix) -> Mask:
    workers = model.profile.workers
    if fix.kind == "host":
        chosen = np.array([host == fix.value for host in workers.host])
    else:
        chosen = getattr(workers, fix.kind) == int(fix.value)
    if not chosen.any():
        raise UsageError(f"job {job.id} has no recorded {fix.kind} {fix.value}")
    return np.asarray(chosen)


def _repaired(model: Model, chosen: Mask) -> Saving:
    """A repaired machine runs at its peers' median; without peers, at the other stages'."""
    savings = []
    for part, spent in model.profile.parts.items():
        amounts = np.zeros_like(spent)
        for columns in model.profile.workers.stages.values():
            fixed, peers = columns[chosen[columns]], columns[~chosen[columns]]
            peers = peers if len(peers) else np.flatnonzero(~chosen)
            peers = peers if len(peers) else columns
            if len(fixed):
                amounts[:, fixed] = spent[:, fixed] - row_medians(spent[:, peers])[:, None]
        savings.append(model.saving(part, amounts))
    return np.asarray(sum(savings))
