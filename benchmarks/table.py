"""Measurements as rows of a Markdown table."""

from benchmarks.harness import Figure, Race, Standing, Timing

HEADER = (
    "| case | Laggard | peers | speed-up | target | machine's limit | met |\n"
    "|---|---|---|---|---|---|---|"
)


def row(outcome: Standing | Figure, *, judged: bool) -> str:
    cells = _figure_cells(outcome) if isinstance(outcome, Figure) else _race_cells(outcome)
    verdict = ("yes" if outcome.met else "**no**") if judged else ""
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in [*cells, verdict]) + " |"


def _figure_cells(figure: Figure) -> list[str]:
    bounds = {"at least": figure.at_least, "at most": figure.at_most}
    target = ", ".join(f"{word} {_number(n)}" for word, n in bounds.items() if n is not None)
    return [figure.name, f"{_number(figure.value)} {figure.unit}".strip(), "", "", target, ""]


def _race_cells(standing: Standing) -> list[str]:
    race = standing.race
    ranked = sorted(standing.peers.items(), key=lambda peer: peer[1].seconds)
    target = f"{race.target:g}x" + (f" (aim {race.aim:g}x)" if race.aim else "")
    if race.max_bytes:
        target += f", under {_mebibytes(race.max_bytes)}"
    if race.no_more_memory:
        target += ", no more memory"
    limit = ""
    if race.limit and standing.limit:
        limit = f"{race.limit[0]} {_speed(race, standing.limit)}"
    return [
        race.name,
        _speed(race, standing.ours, f" M {race.unit}/s"),
        ", ".join(f"{name} {_speed(race, timing)}" for name, timing in ranked),
        f"{_number(standing.speedup)}x",
        target,
        limit,
    ]


def _speed(race: Race, timing: Timing, rate_unit: str = "") -> str:
    if race.items:
        text = _number(race.items / timing.seconds / 1e6) + rate_unit
    else:
        text = f"{_number(timing.seconds)} s"
    return f"{text} ({_mebibytes(timing.peak_bytes)})" if timing.peak_bytes else text


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
