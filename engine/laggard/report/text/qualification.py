"""The verdict on tested nodes, for the terminal and as rows."""

from collections import Counter

import polars as pl

from laggard.operations.qualify.patterns import host_list
from laggard.operations.qualify.results import Qualification
from laggard.report.text.terminal import Style, paint, safe, wrap
from laggard.units import counted

_STYLES: dict[str, Style] = {"fail": "bad", "inconclusive": "caution", "pass": "good"}
_NODES_ONE_BY_ONE = 8
_REASONS_SHOWN = 3


def qualification_text(result: Qualification) -> str:
    verdicts = Counter(node.verdict for node in result.nodes)
    checks = Counter(check.host for check in result.checks)
    totals = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.items())
    lines = [f"{counted(len(result.nodes), 'node')}: {totals}", ""]
    passed = [node.host for node in result.nodes if node.verdict == "pass"]
    in_one_line = len(result.nodes) > _NODES_ONE_BY_ONE
    for node in result.nodes:
        if in_one_line and node.verdict == "pass":
            continue
        label = paint(f"{node.verdict.upper():<12}", _STYLES[node.verdict])
        lines.append(f"{label}  {safe(node.host)} ({counted(checks[node.host], 'check')})")
        lines += [wrap(reason, "  - ") for reason in node.reasons[:_REASONS_SHOWN]]
        if (more := len(node.reasons) - _REASONS_SHOWN) > 0:
            lines.append(f"  - and {more:,} more; see --format json")
    if in_one_line and passed:
        lines.append(f"{paint('PASS'.ljust(12), 'good')}  {safe(host_list(passed))}")
    if result.warnings:
        lines += ["", *(wrap(warning, "Note: ") for warning in result.warnings)]
    return "\n".join(lines)


def qualification_rows(result: Qualification) -> pl.DataFrame:
    rows = [(node.host, node.verdict, "; ".join(node.reasons)) for node in result.nodes]
    return pl.DataFrame(rows, schema=["host", "verdict", "reasons"], orient="row")
