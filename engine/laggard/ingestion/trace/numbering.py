"""Gives ranks to devices whose profiles do not state one, as those of JAX on GPUs do not."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from laggard.ingestion.request import Input

_NOTE = "ranks_by_identity"
NUMBERED_WARNING = (
    "The profiles state no ranks, so their devices are numbered in order of host and device. "
    "Rely on a finding's host and GPU, not on its rank, or put each process's profile in a "
    "folder such as rank-3."
)


class Numbering:
    """A device keeps its rank in later profiles, and in later ingests."""

    def __init__(self, stored_notes: Iterable[Mapping[str, Any]]) -> None:
        self._ranks: dict[str, int] = {}
        for notes in stored_notes:
            self._ranks |= notes.get(_NOTE, {})

    def save(self, notes: dict[str, Any]) -> None:
        if self._ranks:
            notes[_NOTE] = self._ranks

    def rank(self, identity: str, taken: set[int]) -> int:
        if identity not in self._ranks:
            self._ranks[identity] = max([-1, *taken, *self._ranks.values()]) + 1
        return self._ranks[identity]


def in_order_of_host(inputs: Sequence[Input]) -> list[Input]:
    """Such a profile is named after its host, and lies in a folder named after its own time."""
    if not all(item.reader.name.startswith("XLA") for item in inputs):
        return list(inputs)
    return sorted(
        inputs, key=lambda item: re.sub(r"[0-9]+", lambda n: n[0].zfill(24), item.file.path.name)
    )
