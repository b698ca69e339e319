"""The lines of Megatron's straggler detector (`--log-straggler`): each figure's two extremes."""

from collections.abc import Iterator

import polars as pl

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.reports.report import MOST_ROWS, Report
from laggard.readers.tables.training_log import settings_in
from laggard.readers.text.lines import head_text, holds_further_down, text_blocks
from laggard.readers.text.problems import Problems

_MARKER = "MxRtt/Rnk:"
# Our name for each figure, and the factor for each unit that it may be printed in.
_FIGURES = {
    "Rtt": ("forward_ms", {"ms": 1.0}),
    "DRtt": ("batch_fetch_ms", {"ms": 1.0, "us": 1e-3}),
    "Clk": ("sm_clock_mhz", {"MHz": 1.0}),
    "Tmp": ("gpu_temperature_c", {"C": 1.0}),
    # It says W, and prints milliwatts.
    "Pwr": ("power_w", {"W": 1e-3}),
    "Utl": ("gpu_utilization_percent", {"%": 1.0}),
}


def _recognises(file: InputFile) -> bool:
    return _MARKER in head_text(file) or holds_further_down(file, _MARKER.encode())


def _read(file: InputFile, context: ReadContext) -> Iterator[Report]:
    frames: list[pl.DataFrame] = []
    settings: dict[str, int] = {}
    with Problems(file, context) as problems:
        for block in text_blocks(file, context):
            if not frames:
                settings = settings_in(block) | settings
            if _MARKER.encode() in block.data:
                lines = block.lines().filter(pl.col("text").str.contains(_MARKER, literal=True))
                # A logger may print a line twice.
                lines = lines.unique("text", keep="first", maintain_order=True)
                frames.append(pl.concat(_extremes(lines, name) for name in _FIGURES))
                read = frames[-1].filter(figure="forward_ms")["place"].implode()
                what = "skipped: a straggler report that is cut short or mixed with other output"
                problems.add(what, lines.filter(~pl.col("line").is_in(read))["line"])
            if sum(map(len, frames)) > MOST_ROWS:
                cause = (
                    f"has over {MOST_ROWS // len(_FIGURES):,} straggler reports; give a "
                    "part of the log"
                )
                raise InputError(file.name, cause)
    sizes = {name: settings.get(name) for name in ("world_size", "tensor_size", "pipeline_size")}
    yield Report("rank_extremes", [row | sizes for rows in frames for row in rows.to_dicts()])


def _extremes(lines: pl.DataFrame, name: str) -> pl.DataFrame:
    figure, factors = _FIGURES[name]
    columns = {}
    for end, prefix in (("least", "Mn"), ("most", "Mx")):
        pattern = rf"\b{prefix}{name}/Rnk: (\d{{1,12}}(?:\.\d+)?)([A-Za-z%]+)/(\d{{1,7}}) *\|"
        value, unit, rank = (pl.col("text").str.extract(pattern, group) for group in (1, 2, 3))
        factor = unit.replace_strict(factors, default=None, return_dtype=pl.Float64)
        columns[end] = value.cast(pl.Float64, strict=False) * factor
        columns[f"{end}_rank"] = rank.cast(pl.Int32, strict=False)
    return lines.select(place="line", figure=pl.lit(figure), **columns).drop_nulls()


READER = Reader("Megatron straggler reports", Family.REPORT, _recognises, _read)
