"""Ranked mitigations, for the terminal and as a table."""

import polars as pl

from laggard.report.text.terminal import wrap
from laggard.simulate.advice.ranking import Advice, Option
from laggard.units import percent

_SCHEMA = {
    **dict.fromkeys(("mitigation", "cause", "action"), pl.String()),
    **dict.fromkeys(("gain", "gain_while_present"), pl.Float64()),
    "ended_at_step": pl.Int64(),
    **dict.fromkeys(("price", "risk", "method"), pl.String()),
    "changes_convergence": pl.Boolean(),
    "ranks": pl.List(pl.Int32),
    "split": pl.List(pl.Float64),
    "lost_fraction": pl.Float64(),
    "hidden": pl.Boolean(),
}


def advice_rows(advice: Advice) -> pl.DataFrame:
    return pl.DataFrame([option.to_dict() for option in advice.options], _SCHEMA)


def advice_text(advice: Advice) -> str:
    if not advice.options:
        return wrap(advice.summary)
    numbered, lost = list(enumerate(advice.options, 1)), advice.lost_fraction
    blocks = [wrap(f"The job loses {percent(lost)} of its time.")] if lost else []
    blocks += [_option(*each) for each in numbered if not each[1].changes_convergence]
    if line := together(advice):
        blocks.append(wrap(line))
    if last := [_option(*each) for each in numbered if each[1].changes_convergence]:
        blocks += [wrap(convergence_warning(advice)), *last]
    return "\n\n".join(blocks)


def together(advice: Advice) -> str | None:
    if len(advice.combined) < 2:
        return None
    names = ", ".join(name.replace("_", " ") for name in advice.combined)
    return (
        f"Applied together ({names}), they save {percent(advice.combined_gain)} of the time "
        "in a replay."
    )


def convergence_warning(advice: Advice) -> str:
    if advice.options[0].changes_convergence:
        return (
            "Nothing was found to repair. These options would help, but each changes how "
            "the model converges:"
        )
    return "These change how the model converges, so they come last:"


def terms(option: Option) -> list[tuple[str, str]]:
    """Labelled lines: the gain, the price and the risk."""
    how = "by replay" if option.method == "replay" else "by a model fitted to this job"
    gain = f"{percent(option.gain)} of the time, {how}"
    if option.hidden:
        gain = (
            f"its cause costs {percent(option.lost_fraction)} of the time, but another finding "
            f"hides it: until that is fixed too, this saves {percent(option.gain)}, {how}"
        )
    if option.gain_while_present > 1.1 * option.gain:
        gain += f"; {percent(option.gain_while_present)} while the cause is present"
    if option.ended_at_step is not None:
        gain += f". It ended at step {option.ended_at_step}, so this pays only if it returns"
    return [("Gain", gain), ("Price", option.price), ("Risk", option.risk)]


def _option(number: int, option: Option) -> str:
    details = (wrap(text, f"   {label:<7}") for label, text in terms(option))
    return "\n".join([wrap(option.action, f"{number}. "), *details])
