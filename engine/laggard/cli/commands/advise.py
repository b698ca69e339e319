import logging
import re
from pathlib import Path
from typing import Annotated

import typer

from laggard.cli.options import FormatOption, Inputs, OutOption, Targets
from laggard.cli.output import emit
from laggard.errors import UsageError


def advise(
    targets: Targets,
    inputs: Inputs,
    layers: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of layers in the model, if the stages hold equal shares."
        ),
    ] = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...", help="The number of layers that each pipeline stage holds."
        ),
    ] = None,
    lengths: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A file of sequence lengths to pack, one on each line."),
    ] = None,
    sequences_per_step: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Sequences in a global batch. Default: all those in --lengths."
        ),
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the packing plan here, as a table.")
    ] = None,
    min_loss: Annotated[
        float,
        typer.Option(
            min=0,
            max=0.99,
            metavar="FRACTION",
            help="Advise only on causes that cost at least this share of the time.",
        ),
    ] = 0.03,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """List the ways to speed up a job, best first, with the gain, price and risk of each.

    Example:
      laggard advise run-17 --layers 48
      laggard advise run-17 --lengths lengths.txt --plan plan.csv
    """
    from laggard.api.advise import advise
    from laggard.report.text.advice import advice_rows, advice_text

    if split is not None and not re.fullmatch(r" *[0-9]{1,6}( *, *[0-9]{1,6})* *", split):
        raise UsageError(f"--split: cannot read {split!r}; write it like 12,12,12,12")
    if plan is not None and (lengths is None or plan.resolve() == lengths.resolve()):
        raise UsageError("--plan needs --lengths, and must name a different file")
    advice = advise(
        inputs.resolve(targets),
        layers=layers,
        split=[int(count) for count in split.split(",")] if split else (),
        lengths=lengths,
        sequences_per_step=sequences_per_step,
        min_loss=min_loss,
    )
    emit(advice, format, out, text=advice_text, rows=advice_rows)
    if plan is not None and advice.packing_plan is not None:
        emit(advice.packing_plan, None, plan)
    elif plan is not None:
        logging.getLogger("laggard").warning(
            "No plan was written: packing would not help this job."
        )
