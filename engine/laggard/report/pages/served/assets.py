"""The only files that a server gives out. They are held in memory, and named by their content."""

import gzip
import hashlib
from dataclasses import dataclass
from functools import cache, cached_property

from laggard.report.pages.page import chart_library, static_text

_SCRIPTS = ("charts.js", "timeline.js", "heat_map.js", "job_figures.js", "parts.js", "served.js")


@dataclass(frozen=True)
class Asset:
    stem: str
    suffix: str
    content: bytes

    @cached_property
    def name(self) -> str:
        return f"{self.stem}-{hashlib.sha256(self.content).hexdigest()[:12]}.{self.suffix}"

    @cached_property
    def compressed(self) -> bytes:
        return gzip.compress(self.content, 5, mtime=0)

    @property
    def media_type(self) -> str:
        return f"text/{'css' if self.suffix == 'css' else 'javascript'}; charset=utf-8"


@cache
def assets() -> dict[str, Asset]:
    listed = (
        Asset("style", "css", static_text("style.css").encode()),
        Asset("laggard", "js", "\n".join(map(static_text, _SCRIPTS)).encode()),
        Asset("plotly", "js", chart_library()),
    )
    return {asset.stem: asset for asset in listed}
