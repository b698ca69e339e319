"""`laggard nodes`."""

from typing import Annotated, Literal, get_args

import typer

from laggard.cli.messages import CONDITION_MET
from laggard.cli.options import FormatOption, LakeOption, OutOption, SchedulerOption
from laggard.cli.output import emit
from laggard.errors import UsageError

app = typer.Typer()

_Unfit = Literal["watch", "replace_at_checkpoint", "replace_now"]
_GRAVITY = get_args(_Unfit)


@app.callback(invoke_without_command=True)
def nodes(
    context: typer.Context,
    restart_cost: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="How long a restart takes, such as 10m.")
    ] = None,
    next_checkpoint: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="Time until the next checkpoint.")
    ] = None,
    last_checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="LENGTH", help="Time since the last checkpoint; a restart must redo that work."
        ),
    ] = None,
    fail_on: Annotated[
        _Unfit | None,
        typer.Option(
            metavar="STATE",
            help="Exit with status 3 if any host is in this state or a worse one. From "
            f"mildest to worst: {', '.join(_GRAVITY)}.",
        ),
    ] = None,
    lake: LakeOption = None,
    scheduler: SchedulerOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show each host's health across jobs, and whether a restart without it would save time.

    Example:
      laggard nodes
      laggard nodes --restart-cost 10m --next-checkpoint 2h
      laggard nodes history gpu-0005
    """
    if context.invoked_subcommand is not None:
        if any(value is not None for value in context.params.values()):
            raise UsageError(f"give options after `{context.invoked_subcommand}`, not before it")
        return
    from laggard.api.nodes import nodes
    from laggard.report.text.nodes import nodes_text

    rows = nodes(
        restart_cost=restart_cost,
        next_checkpoint=next_checkpoint,
        last_checkpoint=last_checkpoint,
        lake=lake,
        scheduler=scheduler,
    )
    emit(rows, format, out, text=nodes_text)
    if fail_on and rows["state"].is_in(_GRAVITY[_GRAVITY.index(fail_on) :]).any():
        raise typer.Exit(CONDITION_MET)


@app.command()
def history(
    host: Annotated[str | None, typer.Argument(metavar="HOST", help="Default: every host.")] = None,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show each change in a host's state, with the evidence for it.

    Example:
      laggard nodes history gpu-0005
    """
    from laggard.api.nodes import node_history
    from laggard.report.text.nodes import history_text

    emit(node_history(host, lake=lake), format, out, text=history_text)


@app.command()
def exclude(lake: LakeOption = None, format: FormatOption = None, out: OutOption = None) -> None:
    """Print the hosts that new jobs should avoid, joined by commas.

    Example:
      laggard nodes exclude --out exclude.txt
    """
    import polars as pl

    from laggard.api.nodes import node_exclusions

    rows = pl.DataFrame({"host": node_exclusions(lake=lake)}, {"host": pl.String})
    emit(rows, format, out, text=lambda rows: ",".join(rows["host"]))


@app.command()
def commands(
    manager: Annotated[
        Literal["slurm", "kubernetes"],
        typer.Option("--for", help="The scheduler to print commands for."),
    ] = "slurm",
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Print the scontrol or kubectl commands that take bad hosts out of service, but run none.

    Example:
      laggard nodes commands --for kubernetes
    """
    from laggard.api.nodes import node_commands

    rows = node_commands(manager, lake=lake)
    emit(rows, format, out, text=lambda rows: "\n".join(rows["command"]))


@app.command()
def failures(
    fleet_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="HOSTS",
            help="The number of hosts in the fleet. Default: those that the lake knows.",
        ),
    ] = None,
    lake: LakeOption = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Show the time between failures, for the fleet and for each host.

    Example:
      laggard nodes failures --fleet-size 400
    """
    from laggard.api.nodes import node_failures
    from laggard.report.text.nodes import failures_text

    result = node_failures(fleet_size=fleet_size, lake=lake)
    emit(result, format, out, text=failures_text, rows=lambda found: found.by_host)


def _add_action(action: Literal["repair", "quarantine", "release"], purpose: str) -> None:
    def record(
        hosts: Annotated[list[str], typer.Argument(metavar="HOST", help="One or more hosts.")],
        note: Annotated[
            str | None, typer.Option(metavar="TEXT", help="A note to keep in the host's history.")
        ] = None,
        at: Annotated[
            str | None,
            typer.Option(
                metavar="WHEN", help="When it happened: a time, or how long ago. Default: now."
            ),
        ] = None,
        new: Annotated[
            bool, typer.Option("--new", help="Accept a host that the lake does not know yet.")
        ] = False,
        lake: LakeOption = None,
        format: FormatOption = None,
        out: OutOption = None,
    ) -> None:
        from laggard.api.nodes import record_node_action
        from laggard.report.text.nodes import nodes_text

        rows = record_node_action(action, hosts, note=note, at=at, new=new, lake=lake)
        emit(rows, format, out, text=nodes_text)

    example = f"Example:\n  laggard nodes {action} gpu-0005 --at 2h"
    app.command(action, help=f"{purpose}\n\n{example}")(record)


_add_action("repair", "Record that a host was repaired, so that only later evidence counts.")
_add_action("quarantine", "Record that a host is out of service until repaired or released.")
_add_action("release", "Record that a host is fit for service again without a repair.")
