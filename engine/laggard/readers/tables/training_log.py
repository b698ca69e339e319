"""Training logs, as the step table of one rank that stands for the whole job."""

import re
from collections.abc import Iterator

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.tables.log_dialects import (
    DIALECTS,
    NOT_TRAINING,
    SETTINGS,
    SURELY_A_STEP,
    Dialect,
    Log,
)
from laggard.readers.text.delimited import LINE
from laggard.readers.text.lines import TextBlock, head_text, text_blocks
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

# Start-up chatter comes before the first step, and grows with the number of ranks.
_SEARCH_BYTES = 2 * 2**20
_SEARCH_BYTES_AFTER_A_HINT = 256 * 2**20
_HINT = re.compile(r"(?i)megatron|primus|deepspeed|nemo|titan|torch|nccl info")
_STAMP = r"\d{4}[-/]?\d\d[-/]?\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?"
_MARKERS = {dialect.marker for dialect in DIALECTS}
# Ranks print one step within moments of each other. No restart is that quick.
_SAME_PRINT_NS = 5 * 10**9


def _recognises(file: InputFile) -> bool:
    head = head_text(file)
    if re.match(r'\s*(?:\[\s*)?\{\s*"|PAR1|SQLite format', head):
        return False
    searched = 0
    try:
        for block in text_blocks(file, ReadContext(), _SEARCH_BYTES):
            if any(records.height for _, records in _step_lines(block)):
                return True
            searched += len(block.data)
            if searched >= _SEARCH_BYTES_AFTER_A_HINT or (
                searched >= _SEARCH_BYTES and not _HINT.search(head)
            ):
                break
    except InputError:
        pass
    return False


def _step_lines(
    block: TextBlock, problems: Problems | None = None
) -> Iterator[tuple[Dialect, pl.DataFrame]]:
    markers = [marker for marker in _MARKERS if marker.encode() in block.data]
    if not markers:
        return
    text = pl.col("text")
    # The trailing space lets a pattern demand that its number is not cut short.
    padded = text if block.unfinished else text + " "
    lines = block.lines().filter(text.str.contains_any(markers), ~text.str.contains(NOT_TRAINING))
    lines = lines.with_columns(padded)
    if problems is not None:
        known = pl.any_horizontal(text.str.contains(dialect.pattern) for dialect in DIALECTS)
        damaged = lines.filter(text.str.contains(SURELY_A_STEP), ~known)
        problems.add("skipped: a step that is cut short or mixed with other output", *damaged)
    for dialect in DIALECTS:
        if dialect.marker in markers:
            found = lines.with_columns(found=text.str.extract_groups(dialect.pattern))
            found = found.unnest("found").filter(pl.col("step").is_not_null())
            # The stamp nearest to the step's text is the framework's own, and the most precise.
            before = text.str.extract(f"^(.*?{dialect.pattern})")
            value = pl.col("value") if "value" in found else pl.lit(None, pl.String)
            yield (
                dialect,
                found.select(
                    pl.col("line").alias(LINE),
                    step=pl.col("step").cast(pl.Int64, strict=False),
                    value=value.str.replace_all(",", "").cast(pl.Float64, strict=False),
                    timestamp="stamp"
                    if "stamp" in found
                    else before.str.extract_all(_STAMP).list.last(),
                ),
            )


def _read(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    with Problems(file, context) as problems:
        records, settings = logged_steps(problems)
        gpus = settings.get("world_size") or 1
        yield records.select("step", "step_ns", "start_ns", rank=0, gpus_per_rank=gpus)


def logged_steps(problems: Problems) -> tuple[pl.DataFrame, dict[str, int]]:
    """The records of `Log`, with `step_ns` and `start_ns`, and the job's settings."""
    log = _scan(problems)
    dialect = next((each for each in DIALECTS if each.name in log.records), None)
    if dialect is None:
        raise InputError(problems.file.name, "has no training steps")
    records = dialect.timed(log.records[dialect.name], log)
    length = pl.col("step_ns")
    usable = length.is_between(1, limits.MAX_DURATION_NS)
    problems.add("skipped: no step time above zero", records.filter(~usable)[LINE])
    if (records["count"] > 1).any():
        problems.note("steps are logged at intervals, and each time is its interval's mean")
    length = length.round().cast(pl.Int64)
    records = records.filter(usable).with_columns(
        step_ns=length, start_ns=pl.col("end_ns") - length
    )
    return records, log.settings


def _scan(problems: Problems) -> Log:
    found: dict[str, list[pl.DataFrame]] = {}
    settings: dict[str, int] = {}
    for block in text_blocks(problems.file, problems.context):
        if not found:
            settings = settings_in(block) | settings
        for dialect, records in _step_lines(block, problems):
            if records.height:
                found.setdefault(dialect.name, []).append(records)
    times = Times(problems)
    by_dialect = {
        name: _each_once(pl.concat(parts), times, problems) for name, parts in found.items()
    }
    return Log(by_dialect, settings, problems)


def settings_in(block: TextBlock) -> dict[str, int]:
    text = block.lines()["text"]
    numbers = {name: text.str.extract(pattern).cast(pl.Int64) for name, pattern in SETTINGS.items()}
    # The largest, as a launcher may also print the size of its own node.
    return {name: max(seen.unique().drop_nulls()) for name, seen in numbers.items() if seen.count()}


def _each_once(records: pl.DataFrame, times: Times, problems: Problems) -> pl.DataFrame:
    """Drops the echoes of a step: from other ranks, doubled loggers and redrawn progress bars."""
    step, end = pl.col("step"), pl.col("end_ns")
    over = records.filter(step.is_null() | (step > limits.MAX_STEP))
    if over.height:
        cause = f"line {over[LINE][0]} has a step over the limit of {limits.MAX_STEP:,}"
        raise InputError(problems.file.name, cause)
    records = records.with_columns(end_ns=times.parse(records, "timestamp"))
    echo = ((end - end.shift()).abs() < _SAME_PRINT_NS).over("step").fill_null(False)
    # Without times the last of a run counts, since a progress bar first repeats its old value.
    redrawn = end.is_null() & (step == step.shift(-1)).fill_null(False)
    count = step - step.shift()
    return records.filter(~echo, ~redrawn).with_columns(count=pl.when(count > 0).then(count))


READER = Reader("training log", Family.STEP_TABLE, _recognises, _read, standby=3, whole_job=True)
