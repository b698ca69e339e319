"""NCCL Inspector logs: JSON Lines, a file for each process and a line for each operation."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import polars as pl
import pyarrow as pa
import pyarrow.json

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.text.lines import head_text, read_lines, text_blocks
from laggard.readers.text.problems import Problems
from laggard.readers.text.together import add_by_file, lines_together
from laggard.readers.traces.classify import op_named

_NUMBER, _TEXT = pa.int64(), pa.string()
_KERNEL_TIMES = pa.struct({"kernel_events": pa.list_(pa.struct({"kernel_start_ts": _NUMBER}))})
_FIELDS = {
    "sn": _NUMBER,
    "msg_size_bytes": _NUMBER,
    "exec_time_us": _NUMBER,
    "timing_source": _TEXT,
}
_SCHEMA = pa.schema(
    {
        "header": pa.struct({"id": _TEXT, "comm_name": _TEXT, "rank": _NUMBER, "n_ranks": _NUMBER}),
        "metadata": pa.struct({"dump_timestamp_us": _NUMBER, "hostname": _TEXT, "pid": _NUMBER}),
        "dump_stats": pa.struct({"coll_dropped_total": _NUMBER, "p2p_dropped_total": _NUMBER}),
    }
    | {
        f"{kind}_perf": pa.struct(
            {kind: _TEXT, f"{kind}_peer": _NUMBER, "event_trace_ts": _KERNEL_TIMES}
            | {f"{kind}_{name}": dtype for name, dtype in _FIELDS.items()}
        )
        for kind in ("coll", "p2p")
    }
)
_MOST_DAMAGED_LINES = 1000
_LATEST_US = 2**62 // 1000


def read_inspector_log(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    """Frames with the columns of the lake's `inspector_records`."""
    return (rows.drop("file") for rows in read_inspector_logs([file], [context]))


def read_inspector_logs(
    files: Sequence[InputFile], contexts: Sequence[ReadContext]
) -> Iterator[pl.DataFrame]:
    """The same for several logs, with each record's place among them in the column `file`."""
    inherited: list[pl.DataFrame] = []
    dropped: list[pl.DataFrame] = []
    with ExitStack() as stack:
        problems = [stack.enter_context(each) for each in map(Problems, files, contexts)]
        for block in _lines(problems):
            if parts := list(_parse_tolerantly(block, problems)):
                parsed = _with_inherited(pl.concat([*inherited, *parts], rechunk=True))
                dropped.append(_dropped(parsed))
                yield _records(parsed.slice(len(inherited)), problems)
                inherited = [parsed.tail(1)]
        if dropped:
            counts = pl.concat(dropped).group_by("file", "id").max().group_by("file")
            for file, count in counts.agg(pl.sum("count")).filter(pl.col("count") != 0).rows():
                note = f"the Inspector dropped {count:,} records before it could write them"
                problems[file].note(note)


def _lines(problems: Sequence[Problems]) -> Iterator[pl.DataFrame]:
    """The lines that are not blank."""
    indented = {n for n, p in enumerate(problems) if re.match(r"\s*\{\s*\n", head_text(p.file))}
    blocks = (
        (number, block)
        for number, own in enumerate(problems)
        if number not in indented
        for block in text_blocks(own.file, own.context)
    )
    for lines in lines_together(blocks):
        yield lines.filter(pl.col("text").str.contains(r"\S"))
    for number in sorted(indented):
        file, context = problems[number].file, problems[number].context
        for lines in _join_indented(file, read_lines(file, context)):
            yield lines.with_columns(file=pl.lit(number, pl.Int64))


def _with_inherited(parsed: pl.DataFrame) -> pl.DataFrame:
    """Newer writers state the communicator and process once, ahead of a run of operations."""
    opens_a_file = pl.col("file").ne_missing(pl.col("file").shift())
    for name in ("header", "metadata"):
        if parsed[name].has_nulls():
            stated = pl.when(pl.col(name).is_not_null() | opens_a_file).then(pl.int_range(pl.len()))
            parsed = parsed.with_columns(pl.col(name).gather(stated.forward_fill()))
    return parsed


def _join_indented(file: InputFile, blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Records that went through a pretty-printer, back on one line each."""
    file.read_bytes(
        limits.MAX_RECORD_BYTES
    )  # For its limit on size, since this holds the whole file.
    text = pl.col("text")
    depth = text.str.count_matches(r"\{").cast(pl.Int64) - text.str.count_matches(r"\}")
    record = (depth.cum_sum() <= 0).shift(fill_value=False).cum_sum()
    lines = pl.concat(blocks).group_by(record=record, maintain_order=True)
    yield lines.agg(pl.col("line").first(), text.str.join(" "))


def _parse(lines: pl.Series) -> pl.DataFrame:
    data = lines.str.join("\n").cast(pl.Binary).item()
    table = pyarrow.json.read_json(
        io.BytesIO(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore"),
    )
    if len(table) != len(lines):
        raise pa.ArrowInvalid("not one record on each line")
    table.validate(full=True)
    return pl.DataFrame(table)


def _parse_tolerantly(block: pl.DataFrame, problems: Sequence[Problems]) -> Iterator[pl.DataFrame]:
    """Halves the block around lines that do not parse, and reports those."""
    text = pl.col("text")
    is_object = text.str.starts_with("{") & text.str.ends_with("}")
    skipped = [block.filter(~is_object)]
    parts = [block.filter(is_object)]
    damaged: dict[int, list[int]] = defaultdict(list)
    respelled = False
    while parts:
        part = parts.pop()
        try:
            if part.height:
                yield _parse(part["text"]).with_columns(part["line"], part["file"])
        except pa.ArrowException:
            if not respelled:
                parts, respelled = [part.with_columns(_plain_numbers(text))], True
                continue
            half = part.height // 2
            parts += [part[half:], part[:half]] if half else []
            skipped += [] if half else [part]
        if skipped[-1] is part:
            damaged[file := part["file"][0]].append(part["line"][0])
            if len(damaged[file]) >= _MOST_DAMAGED_LINES:
                cause = f"over {_MOST_DAMAGED_LINES:,} damaged lines, from line {damaged[file][0]}"
                raise InputError(problems[file].file.name, cause)
    bad = pl.concat(skipped).sort("line")
    add_by_file(problems, "skipped: not a whole Inspector record", bad, quoted=True)


def _plain_numbers(text: pl.Expr) -> pl.Expr:
    """Bandwidths, which are not read, can be a bare nan; other tools quote numbers or add ".0"."""
    keys = r"(?:rank|ranks|pid|_sn|_peer|_bytes|_us|_ts|_total)"
    text = text.str.replace_all(r'(bw_gbs"\s*:)[^,}]*', "${1}0")
    return text.str.replace_all(rf'({keys}"\s*:\s*)"?(\d+)(?:\.0+)?"?(\s*[,}}])', "${1}${2}${3}")


def _dropped(parsed: pl.DataFrame) -> pl.DataFrame:
    totals = pl.sum_horizontal(pl.col("dump_stats").struct.unnest())
    counts = parsed.select("file", pl.col("header").struct["id"], count=totals)
    return counts.group_by("file", "id").max()


def _operation(suffix: str) -> pl.Expr:
    return pl.coalesce(pl.col(f"{kind}_perf").struct[kind + suffix] for kind in ("coll", "p2p"))


def _records(parsed: pl.DataFrame, problems: Sequence[Problems]) -> pl.DataFrame:
    header, metadata = pl.col("header").struct, pl.col("metadata").struct
    times = pl.coalesce(pl.col(f"{k}_perf").struct["event_trace_ts"] for k in ("coll", "p2p"))
    starts = times.struct["kernel_events"].list.eval(pl.element().struct["kernel_start_ts"])
    rows = parsed.filter(pl.any_horizontal(pl.col("coll_perf", "p2p_perf").is_not_null())).select(
        "line",
        "file",
        host=metadata["hostname"],
        pid=metadata["pid"],
        comm=header["id"],
        comm_name=header["comm_name"],
        comm_rank=header["rank"],
        comm_size=header["n_ranks"],
        op=_operation(""),
        sn=_operation("_sn"),
        comm_peer=_operation("_peer"),
        bytes=_operation("_msg_size_bytes"),
        timing=_operation("_timing_source"),
        duration_ns=_operation("_exec_time_us"),
        start_ns=starts.list.min(),
        written_ns=metadata["dump_timestamp_us"],
    )
    usable = pl.all_horizontal(
        pl.col("host", "pid", "comm", "op").is_not_null(),
        pl.col("comm_rank").is_between(0, pl.col("comm_size"), closed="left"),
        pl.col("comm_size") <= limits.MAX_WORLD_SIZE,
        pl.col("sn").is_between(0, limits.MAX_STEP),
        pl.col("duration_ns").is_between(0, limits.MAX_DURATION_NS // 1000),
    ).fill_null(False)
    add_by_file(problems, "skipped: a field is missing or impossible", rows.filter(~usable))
    return _in_lake_units(rows.filter(usable).drop("line"))


def _in_lake_units(rows: pl.DataFrame) -> pl.DataFrame:
    ops = {name: op_named(name).name.lower() for name in rows["op"].unique()}
    op = pl.col("op").replace(ops)
    moments, size, peer = pl.col("start_ns", "written_ns"), pl.col("bytes"), pl.col("comm_peer")
    # The Inspector gives these sizes for one rank.
    shards = pl.when(op.is_in(["all_gather", "reduce_scatter"])).then("comm_size").otherwise(1)
    return rows.with_columns(
        op,
        pl.col("duration_ns") * 1000,
        pl.when(moments.is_between(1, _LATEST_US)).then(moments * 1000),
        pl.when(size.is_between(0, 2**62 // shards)).then(size * shards),
        pl.when(peer.is_between(0, limits.MAX_RANK)).then(peer),
    )
