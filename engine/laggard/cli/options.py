"""Options that mean the same in every command that takes them."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from laggard.cli.completion import job_names, query_names
from laggard.errors import UsageError
from laggard.report.exports.formats import Format

if TYPE_CHECKING:
    from laggard.lake import StoredJob
    from laggard.readers.base import ReadOptions


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def _option(flag: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False, **more)


Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET",
        help="The name of a job in the lake, or files and folders of raw input "
        "(traces, step tables, logs).",
        autocompletion=job_names,
    ),
]


def one_target(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, autocompletion=job_names)


JobArgument = Annotated[str, one_target("JOB", "The name of a job in the lake.")]
QueryArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="NAME", help="The name of a built-in query.", autocompletion=query_names
    ),
]
LakeOption = Annotated[
    str | None,
    _option(
        "--lake",
        "DIR_OR_URL",
        "Where the lake, Laggard's store of Parquet files, is kept. Default: $LAGGARD_LAKE "
        "if set, otherwise ./.laggard.",
    ),
]
FormatOption = Annotated[
    Format | None,
    _option(
        "--format",
        "FORMAT",
        f"One of {', '.join(Format)}. Default: the format that the suffix of --out names, "
        "otherwise table.",
    ),
]
OutOption = Annotated[
    Path | None, _option("--out", "FILE", "Write to this file instead of standard output.")
]
JobOption = Annotated[
    str | None,
    _option("--job", "ID", "The job's name in the lake.", autocompletion=job_names),
]
HostsOption = Annotated[
    Path | None,
    _option(
        "--hosts",
        "FILE",
        "A table with the columns rank,host[,gpu], for input that does not say where each "
        "rank ran.",
    ),
]
DeviceOption = Annotated[
    Device, typer.Option("--device", help="Where Laggard's own calculations run.")
]
SchedulerOption = Annotated[
    str | None, _option("--scheduler", "ADDRESS", "Run on this Dask cluster.")
]
StepsOption = Annotated[
    str | None, _option("--steps", "FIRST[-LAST]", "Only these steps, such as 120 or 120-130.")
]
IntervalOption = Annotated[
    str, typer.Option("--interval", metavar="DURATION", help="How often to check for new data.")
]
SlowdownOption = Annotated[
    float,
    typer.Option(
        "--slowdown",
        metavar="FRACTION",
        help="The smallest slowdown that should always raise an alert; 0.1 is 10%.",
    ),
]
HangAfterOption = Annotated[
    str | None,
    _option(
        "--hang-after",
        "DURATION",
        "Report a hang after this long without a step. Default: learnt from the job's "
        "steps, and at least 60s.",
    ),
]
CaptureOption = Annotated[
    bool, typer.Option("--capture", help="At an alert, profile the job and report the cause.")
]
CapturesPerDayOption = Annotated[
    int,
    typer.Option(metavar="N", min=1, help="Profile a job at most this many times in any 24 hours."),
]
CaptureGibOption = Annotated[
    float,
    typer.Option(
        metavar="GIB", min=0, max=2**20, help="The most disk space that a job's captures may use."
    ),
]
WebhookOption = Annotated[
    str | None,
    _option(
        "--webhook",
        "URL",
        "Send alerts to this Slack-compatible webhook.",
        envvar="LAGGARD_WEBHOOK",
    ),
]
UrlOption = Annotated[
    str | None,
    _option(
        "--url",
        "URL",
        "The address at which people reach `laggard serve`, for the links in alerts.",
        envvar="LAGGARD_URL",
    ),
]
RanksOption = Annotated[str | None, _option("--ranks", "LIST", "Only these ranks, as in 0,8-15.")]


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Where the lake is and how raw input is read. Each field is an option of the command."""

    lake: LakeOption = None
    job: JobOption = None
    hosts: HostsOption = None
    scheduler: SchedulerOption = None
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns"] | None,
        _option(
            "--time-unit", None, "The unit of time columns whose names do not give one. Default: s."
        ),
    ] = None
    timezone: Annotated[
        str | None,
        _option("--timezone", "ZONE", "The time zone of timestamps that do not give one."),
    ] = None
    host: Annotated[
        str | None,
        _option("--host", "NAME", "The host that a log came from, if the log does not name it."),
    ] = None
    at: Annotated[
        str | None, _option("--at", "TIME", "When a snapshot was taken, if it holds no timestamp.")
    ] = None
    columns: Annotated[
        str | None,
        _option(
            "--columns",
            "A,B,...",
            "The column names of a table that has no header. For a step table with its own "
            "names, say which column is which, as in rank=worker.",
        ),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None,
        _option(
            "--decimal",
            None,
            "The decimal mark, for tables whose numbers could be read either way.",
        ),
    ] = None
    date_order: Annotated[
        Literal["dmy", "mdy"] | None,
        _option(
            "--date-order",
            None,
            "Whether the day or the month comes first in dates such as 03/04/2026.",
        ),
    ] = None

    @property
    def options(self) -> "ReadOptions":
        from laggard.readers.base import ReadOptions

        columns = tuple(name.strip() for name in self.columns.split(",")) if self.columns else ()
        return ReadOptions(
            time_unit=self.time_unit,
            timezone=self.timezone,
            host=self.host,
            at=self.at,
            columns=columns,
            decimal=self.decimal,
            date_order=self.date_order,
        )

    def refuse_one_job_options(self) -> None:
        if self.job or self.hosts:
            raise UsageError(
                "--job and --hosts are for one job, and this command reads many. Each job is "
                "named after its folder; to give its hosts, put a hosts.csv in that folder"
            )

    def resolve(self, targets: str | list[str]) -> "StoredJob":
        """The job that the targets name, after ingesting any raw input among them."""
        from laggard.api.targets import resolve
        from laggard.report.text.progress import progress_bar

        with progress_bar() as progress:
            return resolve(
                targets[0] if len(targets) == 1 else targets,
                lake=self.lake,
                job=self.job,
                hosts=self.hosts,
                options=self.options,
                scheduler=self.scheduler,
                progress=progress,
            )


def with_input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces a command's `Inputs` parameter with one option for each of its fields.

    A parameter that the command declares itself wins over the field of the same name.
    """
    declared = inspect.signature(command, eval_str=True).parameters
    bundle = next((name for name, p in declared.items() if p.annotation is Inputs), None)
    if bundle is None:
        return command
    own = [parameter for name, parameter in declared.items() if name != bundle]
    shared = [p for name, p in inspect.signature(Inputs).parameters.items() if name not in declared]

    @functools.wraps(command)
    def run(**values: Any) -> Any:
        _refuse_to_overwrite_input(values)
        inputs = Inputs(**{parameter.name: values.pop(parameter.name) for parameter in shared})
        return command(**values, **{bundle: inputs})

    parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in own + shared]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _refuse_to_overwrite_input(values: dict[str, Any]) -> None:
    lists = (values.get("targets") or [], values.get("paths") or [])
    singles = (values.get(name) for name in ("hosts", "before", "after"))
    read = {Path(path).resolve() for path in (*lists[0], *lists[1], *singles) if path}
    for written in (values.get("out"), values.get("html")):
        if written and Path(written).is_file() and Path(written).resolve() in read:
            raise UsageError(f"{written} is an input; write to another file")


def parse_steps(text: str | None) -> tuple[int, int] | None:
    """The inclusive range that `--steps` gives."""
    return None if text is None else _parse_range(text, "--steps", "120 or 120-130")


def parse_ranks(text: str | None) -> list[int] | None:
    from laggard.limits import MAX_RANK

    if text is None:
        return None
    ranges = [_parse_range(part, "--ranks", "0,8-15") for part in text.split(",")]
    if any(last > MAX_RANK for _, last in ranges):
        raise UsageError(f"--ranks: no rank can be above {MAX_RANK}")
    return sorted({rank for first, last in ranges for rank in range(first, last + 1)})


def _parse_range(text: str, flag: str, example: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:(?:-|:|\.\.)\s*([0-9]{1,18})\s*)?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise UsageError(f"{flag}: cannot read {text!r}; write it like {example}")
    return int(match[1]), int(match[2] or match[1])
