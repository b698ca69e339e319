"""A diagnosis as Markdown, for a ticket."""

import re

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.report import wording
from laggard.report.text.terminal import safe, safe_lines

# Markup, what trackers turn into links or mentions, and the start of a list.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#!]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.|^[-+=]")


def diagnosis_markdown(diagnosis: Diagnosis) -> str:
    title, verdict = f"is {diagnosis.verdict}", wording.headline(diagnosis)
    if diagnosis.crashed:
        title, verdict = "crashed", f"until then it was {diagnosis.verdict}: {verdict}"
    opening = [f"{wording.sentence(verdict)}.", ""]
    if failure := wording.failure(diagnosis):
        failed = [_text(wording.sentence(failure)), ""]
        opening = failed + opening if diagnosis.crashed else opening + failed
    lines = [f"# {_text(diagnosis.job)} {title}", "", *opening]
    for finding in diagnosis.findings:
        lines += _finding(finding, diagnosis, wording.summary(finding))
    for suspect in diagnosis.suspects:
        lines += _finding(suspect, diagnosis, f"Suspected, {wording.summary(suspect)}")
    notes = [("Note", warning) for warning in wording.forwarded_notes(diagnosis)]
    lines += ["## How much was seen", "", *_labelled(wording.certainty(diagnosis) + notes)]
    return "\n".join(lines) + "\n"


def _finding(finding: Finding, diagnosis: Diagnosis, heading: str) -> list[str]:
    sql = safe_lines(finding.sql).strip()
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", sql))])
    return [
        *(f"## {_text(wording.sentence(heading))}", ""),
        *_labelled(wording.essentials(finding, diagnosis)[1:]),
        *("", "Evidence:", ""),
        *(f"- {_text(line)}" for line in finding.evidence),
        *("", f"{fence}sql", sql, fence, ""),
    ]


def _labelled(lines: list[tuple[str, str]]) -> list[str]:
    return [f"- **{label}:** {_text(text)}" for label, text in lines]


def _text(text: str) -> str:
    # Splitting leaves the commands in the odd places.
    escaped = "".join(
        f"`{piece}`" if place % 2 else _MARKUP.sub(r"\\\g<0>", piece)
        for place, piece in enumerate(wording.COMMAND.split(safe(text).strip()))
    )
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)
