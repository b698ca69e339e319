"""The verdict on tested nodes, for the terminal and as rows."""

from collections import Counter

import polars as pl

from laggard.operations.qualify.results import Qualification
from laggard.report.text.terminal import Style, paint, safe, wrap
from laggard.units import counted

_STYLES: dict[str, Style] = {"fail": "bad", "inconclusive": "caution", "pass": "good"}


def qualification_text(result: Qualification) -> str:
    verdicts = Counter(node.verdict for node in result.nodes)
    checks = Counter(check.host for check in result.checks)
    totals = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items())
    lines = [f"{counted(len(result.nodes), 'node')}: {totals}", ""]
    for node in result.nodes:
        label = paint(f"{node.verdict.upper():<12}", _STYLES[node.verdict])
        lines.append(f"{label}  {safe(node.host)} ({counted(checks[node.host], 'check')})")
        lines += [wrap(reason, "  - ") for reason in node.reasons]
    if result.warnings:
        lines += ["", *(wrap(warning, "Note: ") for warning in result.warnings)]
    return "\n".join(lines)


def qualification_rows(result: Qualification) -> pl.DataFrame:
    rows = [(node.host, node.verdict, "; ".join(node.reasons)) for node in result.nodes]
    return pl.DataFrame(rows, schema=["host", "verdict", "reasons"], orient="row")
