"""The `rank,host[,gpu]` table that `--hosts` names."""

import re
from pathlib import Path

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import Header, find_header
from laggard.readers.text.lines import head_text
from laggard.readers.text.numbers import Numbers, without_gpu_prefix
from laggard.readers.text.problems import Problems

_NAMES = {
    "rank": "rank",
    "global_rank": "rank",
    "host": "host",
    "hostname": "host",
    "host_name": "host",
    "gpu": "gpu",
}


def read_hosts(path: Path | str) -> dict[int, tuple[str, int | None]]:
    """Each rank's host and GPU. Any flaw is refused, since a wrong host gets a node drained."""
    file = InputFile(Path(path))
    problems = Problems(file, ReadContext())
    rows = DelimitedRows(_header(file), problems, lambda n: pl.String if n in _NAMES else None)
    numbers = Numbers(problems)
    frames = [_placements(frame, numbers, problems) for frame in rows]
    if flaws := problems.messages() + problems.context.warnings:
        raise InputError(file.name, flaws[0].replace(" skipped:", ":"))
    if not frames:
        raise InputError(file.name, "has no rows")
    table = pl.concat(frames).unique(["rank", "host", "gpu"], keep="first", maintain_order=True)
    twice = table.filter(~pl.col("rank").is_first_distinct())
    if twice.height:
        raise problems.refuse(
            twice[LINE][0], twice["rank"][0], "is a rank that was placed before, on an earlier line"
        )
    return {rank: (host, gpu) for _, rank, host, gpu in table.iter_rows()}


def _header(file: InputFile) -> Header:
    text = head_text(file)
    if header := find_header(text, lambda names: {"rank", "host"} <= set(map(_NAMES.get, names))):
        return header
    bare = re.match(r"\s*\d+ *?([,;\t| ]) *[^\s,;|]+( *\1 *\d+)? *(?:\n|$)", text)
    if not bare:
        raise InputError(file.name, "is not a table with the columns rank, host and optionally gpu")
    return Header(bare[1], ("rank", "host", "gpu") if bare[2] else ("rank", "host"), 0)


def _placements(frame: pl.DataFrame, numbers: Numbers, problems: Problems) -> pl.DataFrame:
    frame = frame.select(LINE, **{_NAMES[n]: pl.col(n) for n in frame.columns if n != LINE})
    if "gpu" in frame:
        frame = frame.with_columns(without_gpu_prefix(frame["gpu"]))
    table = frame.select(
        LINE,
        rank=numbers.integers(frame, "rank"),
        host=pl.col("host").str.normalize("NFC"),
        gpu=numbers.integers(frame, "gpu") if "gpu" in frame else pl.lit(None, pl.Int64),
    )
    in_range = pl.col("rank", "gpu").is_between(0, limits.MAX_RANK)
    wrong = table.filter(pl.col("rank").is_null() | pl.any_horizontal(~in_range))
    problems.add(f"without a rank and GPU from 0 to {limits.MAX_RANK:,}", wrong[LINE])
    problems.add("without a host", table.filter(pl.col("host").is_null())[LINE])
    return table
