"""Slurm's `sacct --parsable2`, with any delimiter."""

import re
from collections.abc import Iterator, Sequence

import polars as pl

from laggard import limits
from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.telemetry.batch import SECOND_NS, Batch
from laggard.readers.telemetry.hostlist import HostLists
from laggard.readers.telemetry.slurm_components import join_components
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import BLANKS, Header, find_header
from laggard.readers.text.lines import head_text, read_lines
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

_FIELDS = (
    *("jobid", "jobidraw", "jobname", "state", "submit", "start", "end", "elapsed"),
    *("elapsedraw", "nodelist", "alloctres", "exitcode"),
)
_ADVICE = "run sacct -D -P -o JobID,JobName,State,Submit,Start,End,NodeList,AllocTRES,ExitCode"
_ELAPSED = r"^(?:([0-9]{1,5})-)?(?:([0-9]{1,5}):)?([0-9]{2}):([0-9]{2})$"


def _field(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_header(names: Sequence[str]) -> bool:
    fields = set(map(_field, names))
    slurm = {"state", "nodelist", "alloctres", "exitcode"}
    return bool(fields & {"jobid", "jobidraw"} and fields & slurm)


def _recognises(file: InputFile) -> bool:
    return find_header(head_text(file), _is_header) is not None


def _read(file: InputFile, context: ReadContext) -> Iterator[Batch]:
    header = find_header(head_text(file), _is_header)
    assert header is not None
    if header.separator == BLANKS:
        raise InputError(file.name, f"sacct cuts fields short in this layout; {_ADVICE}")
    if "start" not in map(_field, header.names):
        raise InputError(file.name, f"has no Start column; {_ADVICE}")
    with Problems(file, context) as problems:
        times, host_lists = Times(problems), HostLists(file.name)
        frames = []
        for rows in _rows(header, problems):
            frames.append(_allocations(rows, times, problems, host_lists))
            limits.check_held(file.name, sum(map(len, frames)), "jobs and steps")
    if frames:
        yield Batch("allocations", join_components(_without_steps(pl.concat(frames))))


def _rows(header: Header, problems: Problems) -> Iterator[pl.DataFrame]:
    title = head_text(problems.file).split("\n")[header.line - 1].strip()
    if header.separator == "|" and '"' not in title:
        frames = _unescaped_rows(title, header.line, problems)
    else:
        # The file has been through a spreadsheet, which quotes what needs it.
        table = DelimitedRows(
            header, problems, lambda n: pl.String if _field(n) in _FIELDS else None
        )
        frames = (rows.rename(lambda n: n if n == LINE else _field(n)) for rows in table)
    for rows in frames:
        yield rows.with_columns(pl.lit(None, pl.String).alias(n) for n in _FIELDS if n not in rows)


def _unescaped_rows(title: str, title_line: int, problems: Problems) -> Iterator[pl.DataFrame]:
    """sacct neither quotes nor escapes, so a record ends where it has all its fields."""
    marks = re.findall(r"[^\w\s]*\|[^\w\s]*", title)
    delimiter = min(marks, key=len)
    names = [_field(name) for name in title.split(delimiter)]
    broken = _BrokenRecords(delimiter, len(names) - 1, problems)
    text = pl.col("text")
    for lines in read_lines(problems.file, problems.context, limits.MAX_ROW_BYTES):
        lines = lines.filter(pl.col("line") > title_line, text != title)
        whole = text.str.count_matches(delimiter, literal=True) == len(names) - 1
        lines = pl.concat([lines.filter(whole), broken.mend(lines.filter(~whole))]).sort("line")
        cells = lines["text"].str.split(delimiter)
        rows = lines.select(
            pl.col("line").alias(LINE),
            *(
                cells.list.get(names.index(name)).str.strip_chars().replace("", None).alias(name)
                for name in _FIELDS
                if name in names
            ),
        )
        yield rows.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
    broken.give_up()


class _BrokenRecords:
    """Joins the lines of records that have a line break inside a field."""

    def __init__(self, delimiter: str, delimiters: int, problems: Problems) -> None:
        self._delimiter, self._wanted, self._problems = delimiter, delimiters, problems
        self._pending: list[tuple[int, str]] = []
        self._count = 0

    def mend(self, lines: pl.DataFrame) -> pl.DataFrame:
        mended = []
        for line, text in lines.iter_rows():
            count = text.count(self._delimiter)
            if self._count + count > self._wanted or self._count == 0:
                self.give_up()
            self._pending.append((line, text))
            self._count += count
            if self._count == self._wanted:
                mended.append((self._pending[0][0], "\n".join(t for _, t in self._pending)))
                self._pending, self._count = [], 0
        return pl.DataFrame(mended, schema=lines.schema, orient="row")

    def give_up(self) -> None:
        lines = pl.Series([line for line, _ in self._pending])
        self._problems.add("skipped: not one field for each column", lines)
        self._pending, self._count = [], 0


def _allocations(
    rows: pl.DataFrame, times: Times, problems: Problems, host_lists: HostLists
) -> pl.DataFrame:
    job = pl.coalesce("jobid", "jobidraw")
    rows = rows.with_columns(pl.col("submit", "start", "end").replace(["Unknown", "None"], None))
    stamps = {f"{name}_ns": times.parse(rows, name) for name in ("submit", "start", "end")}
    rows = rows.with_columns(**stamps, hosts=_hosts(rows, problems, host_lists))
    sound = job.str.contains(r"^\d") & pl.coalesce("start_ns", "submit_ns", "end_ns").is_not_null()
    sound &= pl.all_horizontal(
        pl.col(name).is_null() | pl.col(f"{name}_ns").is_not_null() for name in ("start", "end")
    )
    problems.add("skipped: no job id or no time", rows.filter(~sound.fill_null(False))[LINE])
    state = pl.col("state").str.extract(r"^(\w+)")
    ended = ~state.is_in(["RUNNING", "SUSPENDED", "PENDING"])
    exit_codes = pl.col("exitcode").str.extract_groups(r"^([0-9]{1,5}):([0-9]{1,5})$")
    return rows.filter(sound).select(
        "submit_ns",
        "start_ns",
        "hosts",
        end_ns=pl.col("end_ns").fill_null(pl.when(ended).then(pl.col("start_ns") + _elapsed())),
        time_ns=pl.coalesce("start_ns", "submit_ns", "end_ns"),
        scheduler=pl.lit("slurm"),
        scheduler_job=job.str.replace(r"[.,].*", ""),
        is_step=job.str.contains("[.,]"),
        name="jobname",
        state=state,
        exit_code=exit_codes.struct[0].cast(pl.Int32),
        exit_signal=exit_codes.struct[1].cast(pl.Int32),
        gpus=_gpus(),
    )


def _hosts(rows: pl.DataFrame, problems: Problems, host_lists: HostLists) -> pl.Series:
    lists = (
        rows.drop_nulls("nodelist")
        .group_by("nodelist", maintain_order=True)
        .agg(pl.first(LINE), pl.len())
    )
    expanded: list[list[str] | None] = []
    for text, line, repeats in lists.iter_rows():
        try:
            expanded.append(host_lists.expand(text, repeats))
        except ValueError as error:
            problems.add(f"without hosts: {error}", pl.Series([line]), pl.Series([text]))
            expanded.append(None)
    lists = lists.select("nodelist", hosts=pl.Series(expanded, dtype=pl.List(pl.String)))
    return rows.join(lists, on="nodelist", how="left", maintain_order="left")["hosts"]


def _elapsed() -> pl.Expr:
    parts = [pl.col("elapsed").str.extract(_ELAPSED, i).cast(pl.Int64) for i in range(1, 5)]
    hours = parts[0].fill_null(0) * 24 + parts[1].fill_null(0)
    raw = pl.col("elapsedraw").str.extract(r"^([0-9]{1,9})$").cast(pl.Int64)
    return pl.coalesce((hours * 60 + parts[2]) * 60 + parts[3], raw) * SECOND_NS


def _gpus() -> pl.Expr:
    tres = pl.col("alloctres")
    total = tres.str.extract(r"gres/gpu=([0-9]{1,7})\b").cast(pl.Int32)
    count = pl.element().str.extract(r"=(.*)").cast(pl.Int32)
    by_model = tres.str.extract_all(r"gres/gpu:[^=,]+=[0-9]{1,7}\b").list.eval(count).list.sum()
    return total.fill_null(by_model)


def _without_steps(rows: pl.DataFrame) -> pl.DataFrame:
    """Steps repeat their job, so they count only where the job's own row is absent."""
    jobs = rows.filter(~pl.col("is_step"))
    steps = rows.filter("is_step").join(jobs, on="scheduler_job", how="anti")
    end = pl.col("end_ns")
    spans = (
        steps.sort(pl.col("hosts").list.len(), "end_ns", maintain_order=True)
        .group_by("scheduler_job", maintain_order=True)
        .agg(
            pl.col("time_ns", "submit_ns", "start_ns").min(),
            pl.when(~end.has_nulls()).then(end.max()).alias("end_ns"),
            pl.col("hosts", "scheduler", "state", "exit_code", "exit_signal").last(),
            pl.col("gpus").max(),
        )
    )
    return pl.concat([jobs.drop("is_step"), spans], how="diagonal")


READER = Reader("Slurm sacct table", Family.TELEMETRY, _recognises, _read)
