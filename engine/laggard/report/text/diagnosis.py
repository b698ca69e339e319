"""The verdict as the terminal shows it."""

from laggard.analysis.diagnosis.results import Diagnosis, Finding
from laggard.report import wording
from laggard.report.text.terminal import Style, paint, safe, wrap

_STYLES: dict[str, Style] = {
    "healthy": "good",
    "straggling": "bad",
    "hung": "bad",
    "inconclusive": "caution",
}
_MARGIN = 10
_WARNINGS_SHOWN = 10


def diagnosis_text(diagnosis: Diagnosis) -> str:
    """The verdict and the costliest finding in a few lines, then evidence, then coverage."""
    opening = [_verdict(diagnosis)]
    if failure := wording.failure(diagnosis):
        failed = _labelled([("Failure", failure)])
        opening = failed + opening if diagnosis.crashed else opening + failed
    paragraphs = [opening]
    for index, finding in enumerate(diagnosis.findings):
        essentials = _labelled(wording.essentials(finding, diagnosis))
        if index == 0:
            others = [("Also", _brief(other, diagnosis)) for other in diagnosis.findings[1:4]]
            opening += essentials + _labelled(others)
            paragraphs.append(_evidence(finding))
        else:
            paragraphs.append(essentials + _evidence(finding))
    warnings = _warnings(wording.notes(diagnosis))
    if diagnosis.verdict == "inconclusive" and not diagnosis.findings:
        # They say what to collect, which is the next action.
        opening += warnings
        warnings = []
    for suspect in diagnosis.suspects:
        lines = [("Suspect", wording.summary(suspect)), *wording.essentials(suspect, diagnosis)[1:]]
        paragraphs.append(_labelled(lines) + _evidence(suspect))
    paragraphs.append(_labelled(wording.certainty(diagnosis)) + warnings)
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _verdict(diagnosis: Diagnosis) -> str:
    verdict = diagnosis.verdict
    tense = "crashed; until then it was" if diagnosis.crashed else "is"
    sentence = f"{safe(diagnosis.job)} {tense} {verdict}: {wording.headline(diagnosis)}"
    line = wrap(sentence, f"{'Verdict':<{_MARGIN}}")
    return line.replace(f"{verdict}:", paint(verdict, _STYLES[verdict]) + ":", 1)


def _brief(finding: Finding, diagnosis: Diagnosis) -> str:
    text = wording.summary(finding)
    return f"{text}; {cost}" if (cost := wording.cost(finding, diagnosis)) else text


def _labelled(lines: list[tuple[str, str]]) -> list[str]:
    return [wrap(text, f"{label:<{_MARGIN}}") for label, text in lines]


def _evidence(finding: Finding) -> list[str]:
    return [
        wrap(text, f"{'' if index else 'Evidence':<{_MARGIN}}- ")
        for index, text in enumerate(finding.evidence)
    ]


def _warnings(warnings: list[str]) -> list[str]:
    shown = warnings[:_WARNINGS_SHOWN]
    if len(warnings) > len(shown):
        shown.append(f"{len(warnings) - len(shown):,} more, which --format json lists")
    return _labelled([("Note", text) for text in shown])
