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
        int | None, typer.Option(metavar="N", help="The model's layers, spread evenly today.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The layers of each stage today.")
    ] = None,
    lengths: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Sequence lengths to pack, one a line.")
    ] = None,
    sequences_per_step: Annotated[
        int | None, typer.Option(metavar="N", help="Sequences in a global batch; else all.")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the packing plan here, as a table.")
    ] = None,
    min_loss: Annotated[
        float,
        typer.Option(
            min=0, max=0.99, metavar="FRACTION", help="Address causes that cost this much."
        ),
    ] = 0.03,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Rank what to do about a job's stragglers, with each option's gain, price and risk.

    Example:
      laggard advise run-17 --layers 48
      laggard advise run-17 --lengths lengths.txt --plan plan.csv
    """
    from laggard.api.advise import advise
    from laggard.report.text.advice import advice_rows, advice_text

    if split is not None and not re.fullmatch(r" *[0-9]{1,6}( *, *[0-9]{1,6})* *", split):
        raise UsageError(f"--split: cannot read {split!r}; write it like 12,12,12,12")
    if plan is not None and (lengths is None or plan.resolve() == lengths.resolve()):
        raise UsageError("--plan needs --lengths, and a file of its own")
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
