"""TensorBoard event files, as the step table of one rank or of the whole job."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

import polars as pl

from laggard import limits
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.tables.step_columns import DURATIONS, field_of
from laggard.readers.text.header import column_name
from laggard.readers.text.problems import shown
from laggard.readers.text.times import NANOSECONDS
from laggard.units import counted

# The first record holds a time, perhaps a step, and the version.
_OPENING = re.compile(rb".\x00{7}.{4,16}\x1a.brain\.Event:", re.DOTALL)
_RANK_FOLDER = re.compile(r"(?i)(?:.*[-_.])?(?<!local[-_])rank[-_=]?(\d{1,7})")
_HOST_IN_NAME = re.compile(r"tfevents\.\d+\.(.+?)(?:\.\d+\.\d+)?(?:\.v2)?(?:\.gz|\.zst)?$")
_NOT_TRAINING = re.compile(r"(?i)(?:^|[\W_])(?:eval\w*|val|valid\w*|test)(?:[\W_]|$)")
_LOADING_PERCENT = "loading_percent"
# The last part of the tags of torchtitan, Megatron, NeMo and others, all in seconds. Tags that are
# named like the columns of a step table count too.
_TAGS = {
    "end_to_end(s)": "step_ns",
    "iteration-time": "step_ns",
    "train_step_timing in s": "step_ns",
    "train_step_timing": "step_ns",
    "iter_time": "step_ns",
    "batch_time": "step_ns",
    "data_loading(s)": "dataload_ns",
    "data_loading(%)": _LOADING_PERCENT,
    "batch-generator-time": "dataload_ns",
    "data_time": "dataload_ns",
}
_MOST_TAGS = 10**5
_LATEST_S = 2**32


def _is_event_file(file: InputFile) -> bool:
    return _OPENING.match(file.head) is not None


def _rank(file: InputFile) -> int | None:
    match = _RANK_FOLDER.fullmatch(_folder(file))
    return int(match[1]) if match else None


def _meaning(tag: str, usual_unit: str) -> tuple[str, float] | None:
    """The column that a tag gives, and the factor for its values."""
    last = tag.rpartition("/")[2]
    if _NOT_TRAINING.search(tag):
        return None
    if last in _TAGS:
        return _TAGS[last], 0.01 if _TAGS[last] == _LOADING_PERCENT else 1e9
    field = field_of(column_name(last))
    if field is None or field.meaning not in DURATIONS:
        return None
    return DURATIONS[field.meaning], NANOSECONDS.get(field.unit or usual_unit, 10**9)


def _read(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    if re.fullmatch(r"(?i)eval\w*|val|valid\w*|test", _folder(file)):
        return
    scalars, columns = _useful_scalars(file, context)
    if scalars.is_empty():
        return
    rows = _one_row_a_step(scalars, columns)
    count = pl.col("step").diff()
    if "step_ns" not in rows:
        context.warn(
            file,
            "no tag gives the step time, so it is taken from when the steps were logged; that is "
            "wrong if logging is deferred, or if the step axis counts samples or epochs",
        )
        elapsed = pl.col("wall_s").diff() * 1e9
        rows = rows.with_columns(step_ns=elapsed / count).filter(count > 0)
    if rows.select((count > 1).any()).item():
        context.warn(file, "steps are logged at intervals, and each time is its interval's mean")
    if _LOADING_PERCENT in rows:
        # torchtitan's time is for one microbatch, while its share covers them all.
        rows = rows.with_columns(dataload_ns=pl.col(_LOADING_PERCENT) * pl.col("step_ns"))
    yield _checked(rows, file, context)


def _useful_scalars(
    file: InputFile, context: ReadContext
) -> tuple[pl.DataFrame, dict[str, tuple[str, float]]]:
    """The scalars of the tags that give a column, or else of the most frequent tag."""
    # It loads Numba, which other tables need not wait for.
    from laggard.readers.tables.event_scalars import read_scalars

    unit = context.options.time_unit or "s"
    columns: dict[str, tuple[str, float]] = {}
    seen: set[str] = set()
    clock, parts = None, []
    for scalars in read_scalars(file, context):
        for tag in scalars["tag"].unique(maintain_order=True):
            meaning = None if tag in seen else _meaning(tag, unit)
            if len(seen) < _MOST_TAGS:
                seen.add(tag)
            if meaning and meaning[0] not in (column for column, _ in columns.values()):
                columns[tag] = meaning
        # Megatron logs each figure a second time, against samples or tokens.
        timely = scalars.filter(~pl.col("tag").str.contains(" vs "))
        if clock is None and timely.height:
            counts = timely.group_by("tag", maintain_order=True).len()
            clock = counts["tag"][counts["len"].arg_max() or 0]
        parts.append(scalars.filter(pl.col("tag").is_in([*columns, clock or ""])))
    scalars = pl.concat(parts) if parts else pl.DataFrame()
    if any(column == "step_ns" for column, _ in columns.values()):
        scalars = scalars.filter(pl.col("tag").is_in(list(columns)))
    return scalars, columns


def _one_row_a_step(scalars: pl.DataFrame, columns: dict[str, tuple[str, float]]) -> pl.DataFrame:
    """A step that comes again after others was run again, and has a row for each time."""
    values = {
        column: pl.col("value").filter(pl.col("tag") == tag).first() * factor
        for tag, (column, factor) in columns.items()
    }
    steps = scalars.group_by(pl.col("step").rle_id().alias("run"), maintain_order=True)
    return steps.agg(pl.col("step", "wall_s").first(), **values)


def _checked(rows: pl.DataFrame, file: InputFile, context: ReadContext) -> pl.DataFrame:
    length, longest = pl.col("step_ns"), limits.MAX_DURATION_NS
    rows = rows.drop_nulls("step_ns")
    sound = length.is_between(1, longest) & pl.col("step").is_between(0, limits.MAX_STEP)
    if (wrong := rows.filter(~sound)).height:
        cause = f"for an impossible time or number (the first is step {shown(wrong['step'][0])})"
        context.warn(file, f"skipped {counted(wrong.height, 'step')} {cause}")
    parts = [name for name in DURATIONS.values() if name in rows and name != "step_ns"]
    wall, rank = pl.col("wall_s"), _rank(file)
    host = _HOST_IN_NAME.search(file.name) if rank is not None else None
    end = (pl.when(wall.is_between(0, _LATEST_S)).then(wall) * 1e6).round().cast(pl.Int64) * 1000
    return rows.filter(sound).select(
        "step",
        *(
            pl.when(pl.col(name).is_between(0, longest)).then(name).round().cast(pl.Int64)
            for name in ("step_ns", *parts)
        ),
        rank=rank or 0,
        start_ns=end - length.round().cast(pl.Int64),
        host=pl.lit(host and host[1], pl.String),
    )


def _folder(file: InputFile) -> str:
    return (
        PurePosixPath(file.origin).parent.name if file.origin else file.path.absolute().parent.name
    )


READERS = (
    Reader(
        "TensorBoard events of one rank",
        Family.STEP_TABLE,
        lambda file: _is_event_file(file) and _rank(file) is not None,
        _read,
        standby=2,
    ),
    Reader(
        "TensorBoard events", Family.STEP_TABLE, _is_event_file, _read, standby=4, whole_job=True
    ),
)
