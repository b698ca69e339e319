"""How each training framework prints a step, and how to get the step's length from that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import polars as pl

from laggard.errors import InputError
from laggard.readers.text.problems import Problems

# Settings printed before the steps. Each pattern's one group is the number.
SETTINGS = {
    "world_size": (r"(?:\bworld[_ ]size[ .:=]+|\[rank-\d+/|MEMBER: \d+/) ?([0-9]{1,7})\b"),
    "global_batch": r"initialized with local batch size \d+, global batch size ([0-9]{1,9})",
    "sequence_length": r"initialized with local batch size .*sequence length ([0-9]{1,9})",
    "tokens_a_step": r"initialized with .*tokens/train-step ([0-9]{1,15})",
    "tensor_size": r"(?:^|[\s,])tensor[-_]model[-_]parallel[-_ ]size[ .:=]+([0-9]{1,7})\b",
    "context_size": r"(?:^|[\s,])context[-_]parallel[-_ ]size[ .:=]+([0-9]{1,7})\b",
    "pipeline_size": r"(?:^|[\s,])pipeline[-_]model[-_]parallel[-_ ]size[ .:=]+([0-9]{1,7})\b",
}
# torchtitan prints a validation pass much as it does a step.
NOT_TRAINING = r"validate step:"
# A line like this that no dialect can read is damaged.
SURELY_A_STEP = r"elapsed time per iteration|train_step_timing in s ?[:=] ?\d|step:.*loss:.*tps:"


@dataclass(frozen=True)
class Log:
    """What was found in one file."""

    # By dialect, in the order printed: `step`, `value`, `end_ns`, and `count`, the steps since the
    # record before, which is null for the first record of an attempt.
    records: dict[str, pl.DataFrame]
    settings: dict[str, int]
    problems: Problems


@dataclass(frozen=True)
class Dialect:
    name: str
    # Plain text that every step line holds, for a quick search.
    marker: str
    # Has the groups `step` and, if the line carries a time or a rate, `value`. A group `stamp`
    # holds the line's time, where that is not the last date before the step.
    pattern: str
    # Adds `step_ns` to the dialect's records.
    timed: Callable[[pl.DataFrame, Log], pl.DataFrame]


_ELAPSED = (pl.col("end_ns") - pl.col("end_ns").shift()) / pl.col("count")


def _megatron(records: pl.DataFrame, log: Log, unit_ns: float = 1e6) -> pl.DataFrame:
    stamped = log.records.get("DeepSpeed")
    if stamped is not None and records["end_ns"].is_null().all():
        ends = stamped.unique("step", keep="none").select("step", "end_ns")
        records = records.drop("end_ns").join(ends, on="step", how="left", maintain_order="left")
    # Recent versions log an attempt's first iteration without resetting the timer, so that the
    # next line is a mean that includes it. The timestamps show whether that happened.
    printed, count = pl.col("value") * unit_ns, pl.col("count")
    alone = (printed * (count + 1) - printed.shift()) / count
    blended = count.shift().is_null() & ((alone - _ELAPSED).abs() < (printed - _ELAPSED).abs() / 4)
    if records.select(blended.any()).item():
        log.problems.note(
            "the second time printed is a mean that includes the first iteration, so the first "
            "iteration's time was subtracted from it"
        )
    return records.with_columns(step_ns=pl.when(blended).then(alone).otherwise(printed))


def _by_timestamps(records: pl.DataFrame, log: Log) -> pl.DataFrame:
    return records.with_columns(step_ns=_ELAPSED)


def _nemo_records(records: pl.DataFrame, log: Log) -> pl.DataFrame:
    """The printed time is a running mean that hides spikes, and is true only of the first step."""
    return records.with_columns(step_ns=pl.coalesce(_ELAPSED, pl.col("value") * 1e9))


def _seconds(records: pl.DataFrame, log: Log) -> pl.DataFrame:
    return records.with_columns(step_ns=pl.col("value") * 1e9)


def _nemo_bar(records: pl.DataFrame, log: Log) -> pl.DataFrame:
    log.problems.note("NeMo's progress bar shows a mean of recent steps, which flattens spikes")
    return _seconds(records, log)


def _torchtitan(records: pl.DataFrame, log: Log) -> pl.DataFrame:
    """A step takes the tokens of one device over the printed rate."""
    records = records.filter(pl.col("value") > 0)
    count = pl.col("count")
    seconds, per_token, coarse = records.select(
        seconds=(_ELAPSED * count).sum() / 1e9,
        per_token=(count / pl.col("value")).filter(_ELAPSED.is_not_null()).sum(),
        coarse=(pl.col("end_ns") % 10**9 == 0).all(),
    ).row(0)
    batch, length, world = map(log.settings.get, ("global_batch", "sequence_length", "world_size"))
    total = batch * length if batch and length else log.settings.get("tokens_a_step")
    tokens = total / world if total and world else None
    # The timestamps overrule the settings where they clearly disagree.
    doubt = 0.05 * seconds + (2 if coarse else 0.1)
    if seconds > 5 * doubt and (tokens is None or abs(tokens * per_token - seconds) > doubt):
        tokens = seconds / per_token
    if tokens is None:
        raise InputError(
            log.problems.file.name,
            "torchtitan prints a rate and no step time, and this log has neither the batch "
            "settings nor enough timestamps to work it out",
        )
    return records.with_columns(step_ns=tokens / pl.col("value") * 1e9)


_NUMBER = r"(?<value>\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)"
_ITERATION = r"iteration +(?<step>\d+)/ *\d+ *\|.*?elapsed time per iteration"
_DLLOGGER = r'DLLL \{"timestamp": "?(?<stamp>[\d.]+).*?"step": \[?(?<step>\d+)\]?, "data"'
# A log may hold several. The first one here that it has is read.
DIALECTS = (
    Dialect(
        "Megatron",
        "elapsed time per iteration",
        rf"{_ITERATION} \(ms\): *{_NUMBER}[ /|]",
        _megatron,
    ),
    Dialect(
        "Megatron in seconds",
        "elapsed time per iteration",
        rf"{_ITERATION} \(s(?:ec)?\): *{_NUMBER}[ /|]",
        partial(_megatron, unit_ns=1e9),
    ),
    Dialect(
        "NeMo 2",
        "train_step_timing in s",
        rf"Training epoch \d+, iteration (?:.*\| global_step: )?(?<step>\d+).*"
        rf"train_step_timing in s: {_NUMBER}",
        _seconds,
    ),
    Dialect(
        "NeMo",
        "train_step_timing in s",
        rf"DLL [\d:. -]+? - (?<step>\d+) .*train_step_timing in s : {_NUMBER}",
        _nemo_records,
    ),
    Dialect(
        "NeMo's dllogger.json",
        "train_step_timing in s",
        rf'{_DLLOGGER}.*"train_step_timing in s": {_NUMBER}[,}}]',
        _nemo_records,
    ),
    Dialect(
        "NeMo progress bar",
        "train_step_timing in s",
        rf"\| *(?<step>\d+)/\d+ \[.*train_step_timing in s={_NUMBER}[,\]]",
        _nemo_bar,
    ),
    Dialect(
        "torchtitan",
        "tps: ",
        r"\bstep: *(?<step>\d+) +loss:.*? tps: (?<value>\d[\d,]*) ",
        _torchtitan,
    ),
    Dialect(
        "DeepSpeed", ", skipped=", r"log_dist\] \[Rank \d+\] step=(?<step>\d+),", _by_timestamps
    ),
    Dialect(
        "DeepSpeed timer",
        "CurrSamplesPerSec",
        r"/global_step=(?<step>\d+), RunningAvgSamplesPerSec",
        _by_timestamps,
    ),
    Dialect("dllogger.json", "DLLL {", rf'{_DLLOGGER}: \{{.*"(?:[\w/]*[_/])?loss"', _by_timestamps),
)
