"""Ranked mitigations, for the terminal and as a table."""

import polars as pl

from laggard.report.terminal import wrap
from laggard.simulate.advice.ranking import Advice, Option
from laggard.units import percent

_SCHEMA = {
    **dict.fromkeys(("mitigation", "cause", "action"), pl.String()),
    "gain": pl.Float64(),
    **dict.fromkeys(("price", "risk", "method"), pl.String()),
    "changes_convergence": pl.Boolean(),
    "ranks": pl.List(pl.Int32),
    "split": pl.List(pl.Float64),
}


def advice_rows(advice: Advice) -> pl.DataFrame:
    return pl.DataFrame([option.to_dict() for option in advice.options], _SCHEMA)


def advice_text(advice: Advice) -> str:
    if not advice.options:
        return wrap(advice.summary)
    numbered = list(enumerate(advice.options, 1))
    blocks = [_option(*each) for each in numbered if not each[1].changes_convergence]
    if len(advice.combined) > 1:
        names = ", ".join(name.replace("_", " ") for name in advice.combined)
        blocks.append(
            wrap(f"Replayed together ({names}), they save {percent(advice.combined_gain)}.")
        )
    if last := [_option(*each) for each in numbered if each[1].changes_convergence]:
        blocks += ["These change how the model converges, so they come last:", *last]
    return "\n\n".join(blocks)


def _option(number: int, option: Option) -> str:
    how = "by replay" if option.method == "replay" else "by a model fitted to this job"
    lines = {
        "Gain": f"{percent(option.gain)} of the time, {how}",
        "Price": option.price,
        "Risk": option.risk,
    }
    details = (wrap(text, f"   {label:<7}") for label, text in lines.items())
    return "\n".join([wrap(option.action, f"{number}. "), *details])
