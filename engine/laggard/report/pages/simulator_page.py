"""The barrier model behind sliders."""

from collections.abc import Mapping
from typing import NamedTuple

from laggard.report.pages.page import render_page


class _Slider(NamedTuple):
    name: str
    label: str
    low: float
    high: float
    step: float
    # The slider moves the exponent of two.
    doubling: bool = False


_SLIDERS = (
    _Slider("gpus", "GPUs", 0, 15, 1, doubling=True),
    _Slider("slow_gpus", "Slow GPUs", 0, 32, 1),
    _Slider("slow_speed", "Their speed, as a share of normal", 0.1, 1, 0.01),
    _Slider("variability", "Noise in compute (standard deviation ÷ mean)", 0, 0.3, 0.005),
    _Slider("load_ms", "Data loading (ms)", 0, 500, 5),
    _Slider("compute_ms", "Compute (ms)", 10, 2000, 10),
    _Slider("allreduce_ms", "All-reduce (ms)", 0, 500, 5),
    _Slider("price", "Price of a GPU-hour", 0, 20, 0.1),
)


def simulator_page(settings: Mapping[str, float | None]) -> bytes:
    """`settings` are the barrier model's arguments, at which the sliders start."""
    start = {slider.name: settings[slider.name] for slider in _SLIDERS}
    return render_page("simulator.html", ("timeline.js", "simulator.js"), start, sliders=_SLIDERS)
