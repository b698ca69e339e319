"""Fills the templates, and packs a page with its scripts and data into one file."""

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
from laggard.analysis.correlate.signals import SIGNALS
from laggard.analysis.diagnosis.causes import CAUSES
from laggard.report import wording
from laggard.report.exports.documents import json_text
from laggard.report.pages.links import FileLinks

_CAUSES_AND_DETAILS = {cause.name for cause in CAUSES} | {s.detail for s in SIGNALS if s.detail}


def render_page(template: str, scripts: Sequence[str], data: Any, /, **values: Any) -> bytes:
    """Renders a template that extends base.html as one file that needs no network.

    `scripts` are files of static/, one of which defines `start(data)`. They run after charts.js,
    once the chart library and `data` are unpacked.
    """
    script = "\n".join(static_text(name) for name in ("charts.js", *scripts, "unpack.js"))
    packed_library, library_hash = _packed_library()
    return render(
        template,
        links=FileLinks(),
        style=Markup(static_text("style.css")),
        script=Markup(script),
        script_hashes=[_hash(script.encode()), library_hash],
        packed_library=packed_library,
        packed_data=_pack(json_text(data).encode()),
        **values,
    )


def render(template: str, /, **values: Any) -> bytes:
    return templates().get_template(template).render(**values).encode(errors="backslashreplace")


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(units=units, wording=wording)
    environment.filters.update(
        with_commands=_with_commands, in_words=_in_words, reason=_reason_in_words, script=_as_script
    )
    return environment


def compile_templates() -> None:
    """For a server, whose first reader should not have to wait for this."""
    for name in templates().list_templates():
        templates().get_template(name)


def static_text(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def chart_library() -> bytes:
    """Plotly.js, from the installed package."""
    return (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()


def _with_commands(text: str) -> Markup:
    return Markup(wording.COMMAND.sub(r"<code>\1</code>", str(escape(text))))


def _in_words(name: str) -> str:
    """For our own names of states and causes, never for a user's."""
    return name.replace("_", " ")


def _reason_in_words(reason: str) -> str:
    """The reason for a host's state holds the name of a cause, which scripts rely on."""
    for name in _CAUSES_AND_DETAILS:
        reason = reason.replace(f" {name} in ", f" {_in_words(name)} in ", 1)
    return reason


def _as_script(data: Any) -> Markup:
    """JSON that cannot end the script element it stands in."""
    return Markup(json_text(data).replace("<", "\\u003c"))


@cache
def _packed_library() -> tuple[str, str]:
    """Unpacked, it would take a page's whole 5 MB."""
    source = chart_library()
    return _pack(source), _hash(source)


def _pack(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 5, mtime=0)).decode()


def _hash(script: bytes) -> str:
    """The name under which the page's security policy lets this script, and no other, run."""
    return "sha256-" + base64.b64encode(hashlib.sha256(script).digest()).decode()
