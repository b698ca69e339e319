"""Process groups, from a trace's header and from the arguments of its events.

Where the file is not known here, a refusal names none, and the trace's reader adds the name.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from laggard import limits
from laggard.errors import InputError
from laggard.readers.spans import ProcessGroup


def bounded(value: Any, highest: int = limits.MAX_RANK) -> int | None:
    """A whole number from 0 to `highest`, which may be quoted or end in ".0"; else None."""
    is_digits = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20
    if is_digits or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return value if type(value) is int and 0 <= value <= highest else None


@lru_cache(maxsize=256)
def _members(text: str, size: int | None) -> tuple[int, ...]:
    """Cached so that the many ranks of a job share one tuple for each group."""
    listed, cut, _ = text.partition("...")
    ranks = [bounded(part.strip()) for part in listed.strip("[], ").split(",")]
    known = [rank for rank in ranks if rank is not None]
    if len(known) < len(ranks):
        return ()
    if cut and size and len(known) > 1 and known[1] > known[0]:
        # PyTorch writes these lists from a first rank and a stride, and shortens long ones.
        whole = range(known[0], known[0] + size * (known[1] - known[0]), known[1] - known[0])
        return tuple(whole) if list(whole[: len(known)]) == known else ()
    return () if cut or size not in (None, len(known)) else tuple(known)


@lru_cache(maxsize=4)
def _everyone(world_size: int) -> tuple[int, ...]:
    return tuple(range(world_size))


def process_group(
    name: str, description: str, ranks: Any, size: int | None, world_size: int | None
) -> ProcessGroup:
    """`ranks` is a list, or one written as text and perhaps shortened."""
    limits.check_world_size("", size or 0)
    if isinstance(ranks, list) and set(map(type, ranks)) == {int}:
        ranks = msgspec.json.encode(ranks).decode()
    members = _members(ranks, size) if isinstance(ranks, str) else ()
    if not members and size and size == world_size:
        members = _everyone(size)
    description = "" if description == "undefined" else description
    return ProcessGroup(name, description, members, size or len(members) or None)


def within_limits(source: str, groups: Iterable[ProcessGroup]) -> Iterator[ProcessGroup]:
    """Refuses too many members in all, since a shortened list can stand for any number."""
    members = 0
    for group in groups:
        limits.check_world_size(source, max(group.ranks, default=0) + 1)
        if (members := members + len(group.ranks)) > limits.MAX_LISTED:
            cause = f"its process groups have over {limits.MAX_LISTED:,} members in all"
            raise InputError(source, cause)
        yield group


def configured_groups(config: Any, world_size: int | None) -> list[ProcessGroup]:
    """The groups of a header's `pg_config`."""
    groups = (
        process_group(
            printable(entry["pg_name"]),
            printable(entry.get("pg_desc")),
            entry.get("ranks"),
            bounded(entry.get("pg_size"), limits.MAX_RANK + 1),
            world_size,
        )
        for entry in (config if isinstance(config, list) else ())
        if isinstance(entry, dict) and "pg_name" in entry
    )
    return list(within_limits("", groups))


def printable(value: Any) -> str:
    """A name from a file as valid Unicode; empty if it is neither text nor a number."""
    return str(value).encode(errors="replace").decode() if isinstance(value, str | int) else ""
