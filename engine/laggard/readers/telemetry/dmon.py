"""The output of `dcgmi dmon`, as it is or with a time put before each line."""

import re
from collections.abc import Iterator

import polars as pl

from laggard import limits
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import SECOND_NS, Batch
from laggard.readers.telemetry.cells import readings
from laggard.readers.telemetry.series import in_our_units
from laggard.readers.telemetry.vocabulary import translate
from laggard.readers.text.delimited import LINE
from laggard.readers.text.lines import head_text, read_lines
from laggard.readers.text.numbers import Numbers
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

_HEADER = r"(?i)(#\s?Entity\s+\S.*)"
_BEFORE_TITLES = r"(?i)#\s?Entity\s+"
_UNITS = r"(?i)(?:^|\s)ID(?:\s|$)"
_KINDS = "(?:GPU|GPU-I|GPU-CI|Switch|Link|CPU|Core)"
_ROW = rf"^\[?(?<time>.*?)\]?\s*\b(?<kind>{_KINDS})\s+(?<index>\d{{1,5}})\s+(?<cells>.*)$"


def _recognises(file: InputFile) -> bool:
    return (
        re.search(r"(?im)^.{0,40}#\s?Entity[ \t]+\w.*+\n++.{0,40}\bID\b", head_text(file))
        is not None
    )


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    with Problems(file, context) as problems:
        numbers, times = Numbers(problems), Times(problems)
        rounds = _Rounds(file)
        titles = None
        for lines in read_lines(file, context, limits.MAX_DMON_ROW_BYTES):
            header = pl.col("text").str.extract(_HEADER)
            lines = lines.with_columns(header=header, titles=header.forward_fill())
            lines = lines.with_columns(pl.col("titles").fill_null(pl.lit(titles, pl.String)))
            titles = lines["titles"][-1]
            rows = rounds.aged(_split(lines.drop_nulls("titles")))
            rows = rows.with_columns(time_ns=times.parse(rows, "time"))
            rows = rows.filter(pl.col("time").is_null() | pl.col("time_ns").is_not_null())
            if rows.filter(pl.col("time").is_null(), pl.col("age_ns") > 0).height:
                problems.note("dmon prints no times; its rounds were taken to be 1 s apart")
            for (above,), part in rows.group_by("titles", maintain_order=True):
                places = _places(str(above))
                yield from _samples(_in_columns(part, places, problems), places, numbers)


def _split(lines: pl.DataFrame) -> pl.DataFrame:
    text = pl.col("text")
    return (
        lines.filter(pl.col("header").is_null(), ~text.str.contains(_UNITS))
        .with_columns(text.str.extract_groups(_ROW).struct.unnest())
        .with_columns(pl.col("cells").str.extract_all(r"\S+"), pl.col("time").replace("", None))
        .rename({"line": LINE})
    )


def _places(header: str) -> list[tuple[str, int]]:
    """Each title, and where it starts in the line."""
    titles = re.sub(_BEFORE_TITLES, lambda match: " " * len(match[0]), header)
    return [(title[0], title.start()) for title in re.finditer(r"\S+", titles)]


def _in_columns(
    rows: pl.DataFrame, places: list[tuple[str, int]], problems: Problems
) -> pl.DataFrame:
    """The rows with one cell for each title. Where some are empty, the rest must line up."""
    cells = pl.col("cells")
    whole = cells.list.len() == len(places)
    if rows.select(whole.fill_null(False).all()).item():
        return rows
    line = pl.col("text").str.extract(rf"\b({_KINDS}\s+\d.*)")
    under = pl.concat_list(line.str.slice(at - 1).str.extract(r"^ (\S+)") for _, at in places)
    lined_up = under.list.drop_nulls().list.len() == cells.list.len()
    rows = rows.with_columns(cells=pl.when(whole).then(cells).when(lined_up).then(under))
    wrong = rows.filter(cells.is_null())
    problems.add("skipped: not one cell for each title in the header", wrong[LINE], wrong["text"])
    return rows.drop_nulls("cells")


class _Rounds:
    """Counts how many later rows each row's GPU has, which gives the row's age."""

    def __init__(self, file: InputFile) -> None:
        self._left: dict[str, int] = {}
        for lines in read_lines(file, ReadContext(), limits.MAX_DMON_ROW_BYTES):
            self._count(lines, +1)

    def aged(self, rows: pl.DataFrame) -> pl.DataFrame:
        left = _entity().replace_strict(self._left, default=1, return_dtype=pl.Int64)
        later = left - pl.int_range(1, pl.len() + 1).over(_entity())
        rows = rows.with_columns(age_ns=later * SECOND_NS)
        self._count(rows, -1)
        return rows

    def _count(self, lines: pl.DataFrame, sign: int) -> None:
        entities = lines.select(_entity()).to_series().drop_nulls()
        for entity, count in entities.value_counts().iter_rows():
            self._left[entity] = self._left.get(entity, 0) + sign * count


def _entity() -> pl.Expr:
    return pl.concat_str(pl.col("text").str.extract(_ROW, 2), pl.col("text").str.extract(_ROW, 3))


def _samples(
    rows: pl.DataFrame, places: list[tuple[str, int]], numbers: Numbers
) -> Iterator[Batch]:
    is_gpu = pl.col("kind") == "GPU"
    keys = rows.select(
        "time_ns",
        "age_ns",
        gpu=pl.when(is_gpu).then(pl.col("index").cast(pl.Int32, strict=False)),
        device=pl.when(~is_gpu).then(pl.concat_str("kind", "index", separator=" ")),
    )
    for place, (title, _) in enumerate(places):
        metric, factor = translate(title, dmon=True) or (title, 1.0)
        cells = rows.select(LINE, pl.col("cells").list.get(place).alias(f"{title} cell"))
        samples = keys.with_columns(value=readings(cells, cells.columns[1], numbers))
        value = in_our_units(samples["value"], factor, from_dcgm=True)
        samples = samples.with_columns(value=value, metric=pl.lit(metric))
        yield Batch("telemetry", samples.drop_nulls("value"))


READER = Reader("dcgmi dmon", Family.TELEMETRY, _recognises, _read)
