"""Turns a template, its scripts and its data into one file that needs no network."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from laggard import units
from laggard.report import wording
from laggard.report.exports.documents import json_text


def render_page(template: str, scripts: Sequence[str], data: Any, /, **values: Any) -> bytes:
    """Renders a template that extends base.html.

    `scripts` are files of static/, one of which defines `start(data)`. They run after charts.js,
    once the chart library and `data` are unpacked.
    """
    script = "\n".join(_static(name) for name in ("charts.js", *scripts, "unpack.js"))
    packed_library, library_hash = _chart_library()
    html = (
        _templates()
        .get_template(template)
        .render(
            style=Markup(_static("style.css")),
            script=Markup(script),
            script_hashes=[_hash(script.encode()), library_hash],
            packed_library=packed_library,
            packed_data=_pack(json_text(data).encode()),
            **values,
        )
    )
    return html.encode(errors="backslashreplace")


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(units=units, wording=wording)
    environment.filters["with_commands"] = _with_commands
    return environment


def _with_commands(text: str) -> Markup:
    return Markup(wording.COMMAND.sub(r"<code>\1</code>", str(escape(text))))


def _static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


@cache
def _chart_library() -> tuple[str, str]:
    """Plotly.js, from the installed package. Unpacked, it would take a page's whole 5 MB."""
    source = (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    return _pack(source), _hash(source)


def _pack(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 5, mtime=0)).decode()


def _hash(script: bytes) -> str:
    """The name under which the page's security policy lets this script, and no other, run."""
    return "sha256-" + base64.b64encode(hashlib.sha256(script).digest()).decode()
