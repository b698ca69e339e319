"""The base of every plain result object."""

import dataclasses
import html
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class Result:
    """A frozen dataclass that converts to strict JSON and displays in a notebook."""

    def to_dict(self) -> dict[str, Any]:
        """The object that `--format json` prints."""
        return {f.name: _plain(getattr(self, f.name)) for f in dataclasses.fields(self)}

    def _repr_html_(self) -> str:
        return _as_html(self.to_dict())


def _plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "to_dicts"):
        return _plain(value.to_dicts())
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _as_html(value: Any) -> str:
    if isinstance(value, dict):
        rows = "".join(
            f'<tr><th>{html.escape(key)}</th><td style="text-align:left">{_as_html(item)}</td></tr>'
            for key, item in value.items()
        )
        return f"<table>{rows}</table>"
    if isinstance(value, list):
        separator = ", " if all(isinstance(item, int | float) for item in value) else "<br>"
        return separator.join(_as_html(item) for item in value)
    if value is None:
        return ""
    return html.escape(f"{value:.4g}" if isinstance(value, float) else str(value))
