"""Divides the spans of a file among the ranks in it."""

import re
from typing import NamedTuple

import numpy as np

from laggard import limits
from laggard.errors import InputError
from laggard.readers.files import InputFile
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Events, Integers, Mask

# The rank of spans that belong to none, in a file that holds several.
UNOWNED = -1
_RANK_IN_LABEL = re.compile(r"(?<![a-z])(?<!local[ _-])rank[ _:=#-]*(\d{1,8})(?!\d)", re.IGNORECASE)


class Share(NamedTuple):
    """A process's rows; None stands for all spans."""

    rows: Integers | None
    rank: int | None = None
    # Its place among the file's processes, if there are several and none states a rank.
    position: int | None = None
    pid: int | None = None


def split_ranks(file: InputFile, events: Events, is_span: Mask, *, by_pid: bool) -> list[Share]:
    """By `args.rank`, else by process names like "rank 3", else, if `by_pid`, by process id."""
    counts = np.bincount(events.signature[is_span], minlength=len(events.fields))
    owner = _stated_ranks(events, counts)
    if owner is not None:
        if owner.max() > limits.MAX_RANK:
            raise InputError(file.name, f"rank {owner.max()} is over the limit, {limits.MAX_RANK}")
        return [Share(rows, rank) for rank, rows in _group(events, is_span, owner)]
    if not by_pid:
        return [Share(None)]
    pid = events.fields[:, Field.PID]
    number = events.numbers(pid)
    # Processes with names for ids come after the numbered ones, in order of appearance.
    groups = _group(events, is_span, np.where(number >= 0, number, 2**62 - pid.astype(np.int64)))
    if len(groups) == 1:
        return [Share(None)]
    return [Share(rows, None, position, key) for position, (key, rows) in enumerate(groups)]


def _stated_ranks(events: Events, counts: Integers) -> Integers | None:
    """Each signature's rank, if the file gives one for most spans."""
    fields = events.fields
    rank = events.numbers(fields[:, Field.RANK])
    pids, pid = events.distinct_texts(fields[:, Field.PID])
    rank_of_pid = np.array([_rank_in_label(name) for name in pids], np.int64)
    labels = np.flatnonzero(events.has_phase("M") & (fields[:, Field.LABEL] != ABSENT))
    labels = labels[events.apply("process_name".__eq__, fields[labels, Field.NAME]) > 0]
    labelled = events.apply(_rank_in_label, fields[labels, Field.LABEL])
    rank_of_pid[pid[labels[labelled >= 0]]] = labelled[labelled >= 0]
    if max(rank.max(), rank_of_pid.max()) < 0:
        return None
    # On a few spans only, `rank` is somebody's argument, such as the root of a broadcast.
    if 2 * counts[rank >= 0].sum() > counts.sum():
        rank_of_pid[pid[rank >= 0]] = rank[rank >= 0]
        rank = np.where(rank >= 0, rank, rank_of_pid[pid])
    else:
        rank = rank_of_pid[pid]
    if 2 * counts[rank >= 0].sum() <= counts.sum():
        return None
    return np.where(rank >= 0, rank, UNOWNED)


def _rank_in_label(label: str) -> int:
    match = _RANK_IN_LABEL.search(label)
    return int(match[1]) if match else -1


def _group(events: Events, is_span: Mask, owner: Integers) -> list[tuple[int, Integers]]:
    rows = np.flatnonzero(is_span)
    owners, index = np.unique(owner, return_inverse=True)
    index = index.astype(np.min_scalar_type(len(owners)))[events.signature[rows]]
    ends = np.cumsum(np.bincount(index, minlength=len(owners)))
    parts = np.split(rows[np.argsort(index, kind="stable")], ends[:-1])
    return [(key, part) for key, part in zip(owners.tolist(), parts, strict=True) if len(part)]
