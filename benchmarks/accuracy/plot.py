"""Draws detection against the size of the fault, as SVG."""

import math
from collections.abc import Sequence
from itertools import pairwise

from benchmarks.accuracy.scoring import SCORED_COST, Mark
from benchmarks.accuracy.summary import Rate
from benchmarks.accuracy.trials import Trial

_EDGES = (0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.25, 0.5)
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 690, 64, 330
_SERIES = {
    "culprit": ("right culprit", "#0072b2"),
    "named_cause": ("right cause", "#d55e00"),
    "priced": ("cost within a tenth", "#009e73"),
}


def detection_svg(trials: Sequence[Trial]) -> str:
    marks = [mark for trial in trials for mark in trial.marks]
    bins = {
        math.sqrt(low * high): inside
        for low, high in pairwise(_EDGES)
        if (inside := [mark for mark in marks if low <= mark.true_cost < high])
    }
    title = f"Detection against fault size, in {len(trials):,} generated jobs"
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 400" role="img" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f"<title>{title}</title>",
        '<rect width="720" height="400" fill="white"/>',
        f'<text x="{_LEFT}" y="22" font-size="15" font-weight="bold">{title}</text>',
        *_axes(),
        *(_text(_x(cost), _BOTTOM + 34, f"n={len(inside)}") for cost, inside in bins.items()),
        *(part for place, field in enumerate(_SERIES) for part in _series(place, field, bins)),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _x(cost: float) -> float:
    along = math.log(cost / _EDGES[0]) / math.log(_EDGES[-1] / _EDGES[0])
    return round(_LEFT + along * (_RIGHT - _LEFT), 1)


def _y(percent: float) -> float:
    return round(_BOTTOM - percent / 100 * (_BOTTOM - _TOP), 1)


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def _axes() -> list[str]:
    parts = [
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 56, "share of the job's time that the fault costs")
    ]
    for percent in range(0, 101, 25):
        parts.append(f'<path d="M{_LEFT} {_y(percent)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, _y(percent) + 4, f"{percent}%", "end"))
    parts += [_text(_x(edge), _BOTTOM + 17, f"{edge:.0%}") for edge in _EDGES]
    scored = _x(SCORED_COST)
    return [
        *parts,
        f'<path d="M{scored} {_TOP}V{_BOTTOM}" stroke="#888" stroke-dasharray="4"/>',
        _text(scored + 6, _BOTTOM - 8, "scored from here", "start"),
    ]


def _series(place: int, field: str, bins: dict[float, list[Mark]]) -> list[str]:
    label, colour = _SERIES[field]
    points = [
        (_x(cost), _y(Rate.of(getattr(mark, field) for mark in inside).percent))
        for cost, inside in bins.items()
    ]
    line, key = " ".join(f"{x},{y}" for x, y in points), _LEFT + 130 * place
    return [
        f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>',
        *(
            f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>'
            for x, y in [*points, (key + 4, 40)]
        ),
        _text(key + 14, 44, label, "start"),
    ]
