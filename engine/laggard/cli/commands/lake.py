import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laggard.cli.options import FormatOption, JobArgument, JobOption, LakeOption, OutOption
from laggard.cli.output import emit
from laggard.errors import LakeError
from laggard.report.exports.formats import Format

if TYPE_CHECKING:
    from laggard.api.lake import Repair, Upkeep, Verification

app = typer.Typer(
    help="""Check, repair and shrink the lake, where Laggard stores what it ingests.

    Example:
      laggard lake verify
      laggard lake expire --older-than 30d --dry-run
    """
)

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show what would change, but change nothing.")
]


@app.command()
def verify(
    job: JobOption = None,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Read every file, and name those that are damaged, missing or not part of the lake.

    Example:
      laggard lake verify --job run-17
    """
    from laggard.api.lake import verify_lake
    from laggard.units import counted

    result = verify_lake(job=job, lake=lake)
    emit(result, format, out, text=_verification_text, rows=lambda result: result.problems)
    if len(result.problems):
        first = result.problems["file"][0]
        problems = counted(len(result.problems), "problem")
        raise LakeError(f"{problems}, starting with {first}; run `laggard lake repair`")


@app.command()
def repair(
    job: JobOption = None,
    dry_run: DryRun = False,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Set aside what is broken, and say what to ingest again. Nothing is deleted.

    Example:
      laggard lake repair --dry-run
    """
    from laggard.api.lake import repair_lake

    result = repair_lake(job=job, dry_run=dry_run, lake=lake)
    emit(result, format, out, text=_repair_text, rows=lambda result: result.problems)


@app.command()
def compact(
    job: JobOption = None,
    dry_run: DryRun = False,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Merge small files into larger ones. No row changes.

    Example:
      laggard lake compact --dry-run
    """
    from laggard.api.lake import compact_lake

    _report(compact_lake(job=job, dry_run=dry_run, lake=lake), "merge", format, out)


@app.command()
def expire(
    older_than: Annotated[
        str,
        typer.Option(
            metavar="AGE", help="Only jobs that ended at least this long ago, such as 30d."
        ),
    ],
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The table to delete from; repeatable. Default: events."),
    ] = None,
    job: JobOption = None,
    dry_run: DryRun = False,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Delete old raw events. Steps and findings stay.

    Example:
      laggard lake expire --older-than 30d --dry-run
      laggard lake expire --older-than 90d --table kernels --table telemetry
    """
    from laggard.api.lake import expire_lake

    result = expire_lake(
        older_than, tables=table or ["events"], job=job, dry_run=dry_run, lake=lake
    )
    _report(result, "delete", format, out)


@app.command()
def remove(
    job: JobArgument,
    dry_run: DryRun = False,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Delete a job and everything stored about it.

    Example:
      laggard lake remove run-17 --dry-run
    """
    from laggard.api.lake import remove_job

    _report(remove_job(job, dry_run=dry_run, lake=lake), "delete", format, out)


@app.command()
def files(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table, such as steps.")],
    job: JobOption = None,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """List a table's committed Parquet files, one on each line, for other tools to read.

    Example:
      laggard lake files steps --job run-17
    """
    from laggard.api.lake import lake_files

    emit(lake_files(table, job=job, lake=lake), format, out, text=lambda f: "\n".join(f["path"]))


def _verification_text(result: "Verification") -> str:
    from laggard.units import counted

    lines = [f"{file}: {problem}" for _, file, problem in result.problems.iter_rows()]
    found = counted(len(lines), "problem") if lines else "no problems"
    return "\n".join([*lines, f"Checked {counted(result.files_checked, 'file')}: {found}."])


def _repair_text(result: "Repair") -> str:
    from laggard.units import counted

    if result.problems.is_empty():
        return "Nothing to repair."
    lines = [f"{file}: {problem}; {end}" for _, file, problem, end in result.problems.iter_rows()]
    count = counted(len(lines), "problem")
    if result.dry_run:
        lines.append(f"Would repair {count}; nothing has changed.")
    else:
        lines.append(f"Repaired {count}. What was set aside is in the lake's _set_aside folder.")
    commands = result.ingest_again.group_by("options", "job", maintain_order=True).agg("file")
    if commands.height:
        lines.append("To restore the lost rows, ingest these files again:")
    for options, _, files in commands.iter_rows():
        paths = shlex.join(f"./{file}" if file.startswith("-") else file for file in files)
        lines.append(f"  laggard ingest {paths} {options}".rstrip())
    return "\n".join(lines)


def _report(result: "Upkeep", verb: str, format: Format | None, out: Path | None) -> None:
    from laggard.report.text.tables import table_text
    from laggard.units import counted, size

    def text(result: "Upkeep") -> str:
        changes = result.changes
        if changes.is_empty():
            return f"Nothing to {verb}."
        action = f"Would {verb}" if result.dry_run else f"{verb.capitalize()}d"
        files, total = changes.select("files", "bytes").sum().row(0)
        return f"{table_text(changes)}\n{action} {counted(files, 'file')} ({size(total)})."

    emit(result, format, out, text=text, rows=lambda result: result.changes)
    if result.errors:
        for error in result.errors[:-1]:
            logging.getLogger("laggard").warning("%s", error)
        raise LakeError(result.errors[-1])
