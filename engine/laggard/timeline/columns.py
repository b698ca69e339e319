"""Small tables of NumPy columns, and the grouping that the timeline does on them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]


@dataclasses.dataclass
class Columns:
    """A dataclass whose fields are arrays of one length. Cheaper than a frame per rank."""

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __len__(self) -> int:
        return len(getattr(self, dataclasses.fields(self)[0].name))

    def take(self, rows: NDArray[Any]) -> Self:
        return type(self)(**{name: column[rows] for name, column in self.arrays().items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{n: np.concatenate([getattr(part, n) for part in parts]) for n in names})


def number_groups(*keys: NDArray[Any]) -> tuple[Integers, int]:
    """Number the distinct rows of `keys` in sorted order: (each row's number, how many)."""
    combined, size = np.zeros(len(keys[0]), np.int64), 1
    if not len(combined):
        return combined, 0
    for key in keys:
        low = int(key.min())
        values, width = key.astype(np.int64) - low, int(key.max()) - low + 1
        if size * width >= 2**62:
            (combined, size), (values, width) = _compact(combined, size), _compact(values, width)
        combined, size = combined * width + values, size * width
    return _compact(combined, size)


def _compact(values: Integers, size: int) -> tuple[Integers, int]:
    if size > 4 * len(values) + 1024:
        distinct, numbers = np.unique(values, return_inverse=True)
        return numbers, len(distinct)
    used = np.zeros(size, np.bool_)
    used[values] = True
    renumbered = np.cumsum(used) - 1
    return renumbered[values], int(renumbered[-1]) + 1


def ordinals(group: Integers) -> Integers:
    """How many earlier rows share each row's group."""
    order = np.argsort(group, kind="stable")
    sizes = np.bincount(group)
    position = np.empty(len(group), np.int64)
    position[order] = np.arange(len(group)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return position


def group_min(group: Integers, values: NDArray[Any], groups: int) -> NDArray[Any]:
    lowest = np.full(groups, values.max() if len(values) else 0, values.dtype)
    np.minimum.at(lowest, group, values)
    return lowest


def group_max(group: Integers, values: NDArray[Any], groups: int) -> NDArray[Any]:
    highest = np.full(groups, values.min() if len(values) else 0, values.dtype)
    np.maximum.at(highest, group, values)
    return highest


def group_median(group: Integers, values: NDArray[Any], groups: int) -> Floats:
    """The median of each group, NaN for an empty one."""
    sizes = np.bincount(group, minlength=groups)
    by_value = np.argsort(values)
    ordered = values[by_value[np.argsort(group[by_value], kind="stable")]]
    median = np.full(groups, np.nan)
    filled = sizes > 0
    first, count = (np.cumsum(sizes) - sizes)[filled], sizes[filled]
    median[filled] = ordered[first + (count - 1) // 2] / 2 + ordered[first + count // 2] / 2
    return median


def lower_medians(matrix: Floats) -> Floats:
    """The median of each row, skipping NaN; of two middle values, the lower."""
    middle = np.maximum(np.count_nonzero(~np.isnan(matrix), axis=1) - 1, 0) // 2
    return np.asarray(np.sort(matrix, axis=1)[np.arange(len(matrix)), middle])


def group_mode(group: Integers, values: Integers, groups: int) -> Integers:
    """The commonest value of each group; the larger one on a tie, since events get lost."""
    pair, pairs = number_groups(group, values)
    owner, value = group_max(pair, group, pairs), group_max(pair, values, pairs)
    best_last = np.lexsort((value, np.bincount(pair, minlength=pairs)))
    mode = np.zeros(groups, np.int64)
    mode[owner[best_last]] = value[best_last]
    return mode


def split_rows(group: Integers, groups: int) -> list[Integers]:
    """The rows of each group, in their order."""
    ends = np.cumsum(np.bincount(group, minlength=groups))
    return np.split(np.argsort(group, kind="stable"), ends[:-1]) if groups else []


def components(members: int, connected: list[Integers]) -> Integers:
    """Numbers the connected sets of members, in the order of their lowest."""
    leader = np.arange(members)
    if not connected:
        return leader
    member = np.concatenate(connected)
    link = np.repeat(np.arange(len(connected)), [len(index) for index in connected])
    while True:
        lowest = leader.copy()
        np.minimum.at(lowest, member, group_min(link, leader[member], len(connected))[link])
        if np.array_equal(lowest, leader):
            return number_groups(leader)[0]
        leader = lowest[lowest]
