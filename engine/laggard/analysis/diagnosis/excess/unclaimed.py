"""The time that no excess has claimed yet. This is the one place that subtracts claimed time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.shapes import Cells, Excess
from laggard.analysis.diagnosis.excess.statistics import Peers
from laggard.analysis.replay.profile import Part, of_ranks
from laggard.timeline.columns import Floats, Integers, Mask

Levels = Mapping[object, float]


@dataclass(frozen=True)
class Unclaimed:
    evidence: Evidence
    parts: dict[Part, Floats]
    claimed: tuple[Excess, ...] = ()
    # The lowest level that each series has held in earlier windows.
    earlier_levels: Levels = field(default_factory=dict)
    _peers: dict[Part, list[Peers]] = field(default_factory=dict)

    @classmethod
    def all_of(cls, evidence: Evidence) -> "Unclaimed":
        return cls(evidence, dict(evidence.profile.parts))

    def without(self, found: list[Excess]) -> "Unclaimed":
        if not found:
            return self
        parts, peers = dict(self.parts), dict(self._peers)
        for part in {excess.part for excess in found if excess.part}:
            cells = Cells.join([excess.cells for excess in found if excess.part is part])
            parts[part] = parts[part] - cells.matrix(parts[part].shape)
            peers.pop(part, None)
        return replace(self, parts=parts, claimed=(*self.claimed, *found), _peers=peers)

    def groups(self, part: Part) -> list[tuple[Integers, Peers]]:
        """The columns and the times of each group of peers."""
        columns = self.evidence.peer_groups
        if part not in self._peers:
            spent = self.parts[part]
            self._peers[part] = [Peers(np.ascontiguousarray(of_ranks(spent, c))) for c in columns]
        return list(zip(columns, self._peers[part], strict=True))

    @cached_property
    def own(self) -> Floats:
        return np.asarray(sum(self.parts.values())) if self.claimed else self.evidence.profile.own

    @cached_property
    def disturbed(self) -> Mask:
        """The steps in which much has been claimed."""
        rows = ~self.evidence.every_step
        for excess in self.claimed:
            rows[excess.cells.row[excess.cells.ns >= self.evidence.least_ns]] = True
        return rows
