"""PyTorch's flight recorder: one rank's latest communications, as a pickle or as JSON."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import polars as pl
from msgspec.structs import astuple

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.json_size import check_value_count
from laggard.readers.spans import Op, ProcessGroup
from laggard.readers.traces.classify import element_bytes, op_named, peer_in_label
from laggard.readers.traces.groups import bounded, printable, process_group, within_limits
from laggard.readers.traces.plain_pickle import load_plain_pickle
from laggard.readers.traces.rank_hint import rank_in_name
from laggard.readers.traces.signs import is_pickle

_Count = Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)]
_Name = Annotated[str, msgspec.Meta(max_length=4096)]
_TRAILING_NUMBER = re.compile(r"(\d{1,8})(?:\.[A-Za-z]\w*)*$")
_MOST_TENSORS = 256
_MOST_DIMENSIONS = 16
_WHOLE = frozenset({int})
_Use = tuple[tuple[str, str] | None, int]
_LOCAL_GROUP, _COMMUNICATOR = ["dump", "local_id"], ["dump", "comm"]
_RECORD_SCHEMA = {
    "dump": pl.Int64,
    "rank": pl.Int64,
    "dumped_ns": pl.Int64,
    "record": pl.Int64,
    "local_id": pl.Int64,
    "comm": pl.String,
    "seq": pl.Int64,
    "is_p2p": pl.Boolean,
    "name": pl.String,
    "op": pl.String,
    "peer": pl.Int32,
    "bytes": pl.Int64,
    "created_ns": pl.Int64,
    "timeout_ms": pl.Int64,
    "state": pl.String,
    "retired": pl.Boolean,
    "p2p_seq": pl.Int64,
}
_STATUS_SCHEMA = dict.fromkeys(
    ("dump", "rank", "local_id", "enqueued", "started", "completed"), pl.Int64
)


class _Entry(msgspec.Struct):
    profiling_name: _Name
    pg_id: _Count = 0
    process_group: tuple[_Name, _Name] | None = None
    # Until PyTorch 2.4 there was one counter, `seq_id`.
    seq_id: _Count = -1
    collective_seq_id: _Count | None = None
    p2p_seq_id: _Count | None = None
    is_p2p: bool = False
    time_created_ns: _Count | None = None
    time_discovered_started_ns: _Count | None = None
    time_discovered_completed_ns: _Count | None = None
    timeout_ms: _Count | None = None
    state: str = ""
    retired: bool | None = None
    input_sizes: Any = None
    input_dtypes: Any = None
    output_sizes: Any = None
    output_dtypes: Any = None


class _Status(msgspec.Struct):
    last_enqueued_collective: _Count = -1
    last_started_collective: _Count = -1
    last_completed_collective: _Count = -1


class _Group(msgspec.Struct):
    desc: _Name = ""
    ranks: str | list[int] = ""


class _Dump(msgspec.Struct):
    # A pickle can repeat one entry at no cost.
    entries: Annotated[list[_Entry], msgspec.Meta(max_length=2**18)] = []
    pg_config: dict[_Name, _Group] = {}
    pg_status: dict[_Count, _Status] = {}


@dataclass(frozen=True)
class FlightDump:
    """`records` and `status` have the columns of the lake's tables of those names."""

    rank: int
    groups: list[ProcessGroup]
    # When its last operation was queued.
    newest_ns: int | None
    records: pl.DataFrame
    status: pl.DataFrame


def read_flight_dump(file: InputFile, context: ReadContext) -> Iterator[FlightDump]:
    yield from read_flight_dumps([file])


def read_flight_dumps(files: Sequence[InputFile]) -> list[FlightDump]:
    """The entries of all the files are judged in one frame, where `dump` tells them apart."""
    rows: list[tuple[Any, ...]] = []
    counters: list[tuple[int, ...]] = []
    found = []
    for number, file in enumerate(files):
        dump = _load(file)
        groups, group_of = _groups(file, dump)
        rank = _rank(file, groups)
        limits.check_world_size(file.name, rank + 1)
        own = number, rank, _own_date(dump) or file.path.stat().st_mtime_ns
        places = slice(len(rows), len(rows) + len(dump.entries))
        rows += [
            (*own, record, *_record(entry, group_of[entry.process_group, entry.pg_id]))
            for record, entry in enumerate(dump.entries)
        ]
        counted = slice(len(counters), len(counters) + len(dump.pg_status))
        counters += [(number, rank, n, *astuple(status)) for n, status in dump.pg_status.items()]
        times = [e.time_created_ns for e in dump.entries if e.time_created_ns is not None]
        found.append((rank, groups, max(times, default=None), places, counted))
    records = pl.DataFrame(rows, _RECORD_SCHEMA, orient="row")
    status = pl.DataFrame(counters, _STATUS_SCHEMA, orient="row")
    # Status is keyed by the rank's own numbering of groups; only entries tie that to names.
    names = records.select(*_LOCAL_GROUP, "comm").unique(_LOCAL_GROUP, keep="last")
    records = _mark_pending(_with_batches(records), status).drop("dump")
    status = status.join(names, on=_LOCAL_GROUP, how="left", maintain_order="left")
    status = status.drop("dump", "started")
    return [
        FlightDump(rank, groups, newest, records[places], status[counted])
        for rank, groups, newest, places, counted in found
    ]


def _groups(file: InputFile, dump: _Dump) -> tuple[list[ProcessGroup], dict[_Use, ProcessGroup]]:
    """All the groups, and the one that each entry names."""
    configured = (
        process_group(printable(name), printable(g.desc), g.ranks, None, None)
        for name, g in dump.pg_config.items()
        if name
    )
    groups = {group.name: group for group in within_limits(file.name, configured)}
    uses = {use: _named(*use) for use in {(e.process_group, e.pg_id) for e in dump.entries}}
    # Gloo leaves `pg_config` empty.
    for name, description in sorted(set(uses.values())):
        groups.setdefault(name, process_group(name, description, "", None, None))
    return list(groups.values()), {use: groups[name] for use, (name, _) in uses.items()}


def _own_date(dump: _Dump) -> int:
    """PyTorch looks at an unretired operation only to dump it, and notes when it did. Else 0."""
    looked_at = (
        max(entry.time_discovered_started_ns or 0, entry.time_discovered_completed_ns or 0, 0)
        for entry in dump.entries
        if entry.retired is False
    )
    return max(looked_at, default=0)


def _load(file: InputFile) -> _Dump:
    try:
        if is_pickle(file):
            return msgspec.convert(load_plain_pickle(file), _Dump, strict=False, str_keys=True)
        text = file.read_json_text()
        check_value_count(file.name, text)
        return msgspec.json.decode(text, type=_Dump, strict=False)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(file.name, f"damaged flight recorder dump ({error})") from None


def _rank(file: InputFile, groups: list[ProcessGroup]) -> int:
    """A dump does not state its rank, but the rank is in every one of its groups."""
    lists = sorted((group.ranks for group in groups if group.ranks), key=len)
    possible = set(lists[0]).intersection(*lists[1:]) if lists else set()
    if len(possible) == 1:
        return possible.pop()
    number = _TRAILING_NUMBER.search(file.name)
    for rank in (number and bounded(number[1]), rank_in_name(file)):
        if isinstance(rank, int) and (rank in possible or not possible):
            return rank
    raise InputError(
        file.name,
        "cannot tell whose dump this is; end its file name with the global rank, as in dump_7",
    )


def _named(stated: tuple[str, str] | None, local_id: int) -> tuple[str, str]:
    name, description = stated or ("", "")
    return printable(name or local_id), printable(description)


@lru_cache(maxsize=1024)
def _operation(label: str) -> tuple[str, str, bool, int]:
    """The label fit to store, its operation, whether that is a message, and the peer."""
    name = printable(label)
    op = op_named(name.partition(":")[2] or name)
    return name, op.name.lower(), op >= Op.SEND, peer_in_label(name)


def _record(entry: _Entry, group: ProcessGroup) -> tuple[object, ...]:
    name, op, is_message, peer = _operation(entry.profiling_name)
    is_p2p = entry.is_p2p or is_message
    # Some versions number a batch of messages as a collective, and leave their own counter at 0.
    seq = (entry.p2p_seq_id if is_p2p else None) or entry.collective_seq_id
    size = max(
        _total_bytes(entry.input_sizes, entry.input_dtypes),
        _total_bytes(entry.output_sizes, entry.output_dtypes),
    )
    return (
        entry.pg_id,
        group.name,
        entry.seq_id if seq is None else seq,
        is_p2p,
        name,
        op,
        group.ranks[peer] if 0 <= peer < len(group.ranks) else None,
        size if 0 < size < 2**63 else None,
        entry.time_created_ns,
        entry.timeout_ms,
        entry.state if entry.state in ("started", "completed") else "scheduled",
        entry.retired,
        entry.p2p_seq_id or None,
    )


def _total_bytes(shapes: Any, dtypes: Any) -> int:
    # A pickle can refer to one huge list many times over, so lengths are checked first.
    if not (isinstance(shapes, list) and isinstance(dtypes, list)) or len(shapes) > _MOST_TENSORS:
        return 0
    total = 0
    for shape, dtype in zip(shapes, dtypes, strict=False):
        is_tensor = type(dtype) is str and type(shape) is list and len(shape) <= _MOST_DIMENSIONS
        if is_tensor and _WHOLE.issuperset(map(type, shape)):
            total += math.prod(shape) * element_bytes(dtype[:40])
    return total


def _with_batches(records: pl.DataFrame) -> pl.DataFrame:
    """PyTorch may not flag the entry that closes a batch of sends and receives as one of them.

    It follows the batch's own entries. Where those are gone, the communicator's other use tells.
    """
    closes, is_p2p = pl.col("name").str.ends_with(":coalesced"), pl.col("is_p2p")
    of_its_batch = pl.when(~closes.shift()).then(is_p2p.shift())
    only_messages = (pl.col("p2p_seq") > 0) & (pl.col("seq") <= 0)
    like_the_others = pl.when(closes).then(of_its_batch).any()
    closes_messages = closes & pl.coalesce(of_its_batch, only_messages | like_the_others, False)
    records = records.with_columns(closes_messages=closes_messages.over(_COMMUNICATOR))
    return records.with_columns(
        is_p2p=is_p2p | pl.col("closes_messages"),
        seq=pl.when("closes_messages").then(pl.coalesce("p2p_seq", "seq")).otherwise("seq"),
    ).drop("closes_messages", "p2p_seq")


def _mark_pending(records: pl.DataFrame, status: pl.DataFrame) -> pl.DataFrame:
    counters = status.select(*_LOCAL_GROUP, "enqueued", "started", last_completed="completed")
    last = pl.col("last_completed")
    is_gloo = pl.col("name").str.starts_with("gloo:")
    # Gloo only ever retires its entries, while NCCL also retires those that timed out.
    retired = pl.col("retired").fill_null(False) & (
        is_gloo | (last >= pl.col("seq")).fill_null(True)
    )
    drained = ((last == pl.col("enqueued")) & (last > 0)).fill_null(False)
    state = pl.col("state")
    done = (state == "completed") | retired | drained
    # A stream runs in order, and of a batch only the closing entry is ever marked.
    closes = pl.col("name").str.ends_with("coalesced")
    in_order = ~is_gloo & (~pl.col("is_p2p") | closes)
    overtaken = (done & in_order).cum_max(reverse=True).over(*_COMMUNICATOR, "is_p2p")
    # A dump of pending entries alone has lost the closing entries of finished batches.
    passed = last.is_between(pl.col("seq"), pl.col("enqueued")).fill_null(False)
    overtaken |= passed & ~closes & closes.any().over(*_COMMUNICATOR, "is_p2p")
    # Only the counters may tell of a start, and they do not say whether they count messages.
    began = (pl.col("started") >= pl.col("seq")) & ~pl.col("is_p2p").any().over(_COMMUNICATOR)
    state = (
        pl.when(done & pl.col("retired").fill_null(True))
        .then(pl.lit("retired"))
        .when((state == "scheduled") & began)
        .then(pl.lit("started"))
        .otherwise(state)
    )
    return (
        records.join(counters, on=_LOCAL_GROUP, how="left", maintain_order="left")
        .with_columns(pending=~(done | overtaken), state=state)
        .drop("local_id", "enqueued", "started", "last_completed", "retired")
    )
