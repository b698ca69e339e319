"""Diagnoses new traces once their writers have finished."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from laggard.analysis.diagnosis.results import Diagnosis
from laggard.errors import LaggardError
from laggard.operations.watch.alerts import Condition, State
from laggard.operations.watch.captures import summary
from laggard.operations.watch.files import Seen, as_path

Diagnose = Callable[[list[Path]], Diagnosis]

# Files count as written once none of them has changed for this long.
SETTLE_S = 2.0
# Ranks export at different speeds. Missing and cut-off files are waited for this long.
_STRAGGLING_FILES_S = 120.0
_log = logging.getLogger("laggard")


class NewTraces:
    def __init__(self, diagnose: Diagnose) -> None:
        self._diagnose = diagnose
        # By folder: the files as they were when some were found to be missing.
        self._incomplete: dict[Path, list[tuple[bytes, int]]] = {}

    def conditions(self, files: dict[bytes, Seen], now_s: float) -> Iterator[Condition]:
        """The new traces of each folder are one recording."""
        folders: dict[Path, dict[bytes, Seen]] = defaultdict(dict)
        for path, seen in sorted(files.items(), key=lambda item: item[1].modified_ns):
            if seen.new_trace:
                folders[as_path(path).parent][path] = seen
        for folder, batch in folders.items():
            # A file server's clock may be ahead.
            age_s = abs(now_s - max(seen.modified_ns for seen in batch.values()) / 1e9)
            sizes = [(path, seen.size) for path, seen in batch.items()]
            patient = age_s < _STRAGGLING_FILES_S
            if age_s < SETTLE_S or (patient and self._incomplete.get(folder) == sizes):
                continue
            outcome = self._attempt(batch)
            if patient and not _is_whole(outcome):
                self._incomplete[folder] = sizes
                continue
            self._incomplete.pop(folder, None)
            for seen in batch.values():
                seen.new_trace = False
            if isinstance(outcome, LaggardError):
                _log.warning("new traces were not diagnosed: %s", outcome)
            elif outcome.verdict == "inconclusive":
                _log.info(
                    "new traces are inconclusive; for the reason, run laggard diagnose %s",
                    outcome.job,
                )
            else:
                yield _condition(outcome)

    def _attempt(self, batch: dict[bytes, Seen]) -> Diagnosis | LaggardError:
        try:
            return self._diagnose([as_path(path) for path in sorted(batch)])
        except LaggardError as error:
            return error


def _is_whole(outcome: Diagnosis | LaggardError) -> bool:
    if isinstance(outcome, LaggardError) or outcome.coverage.missing_ranks:
        return False
    return not any("cut off" in warning for warning in outcome.coverage.warnings)


def _condition(diagnosis: Diagnosis) -> Condition:
    evidence = f"see laggard diagnose {diagnosis.job}"
    if not diagnosis.findings:
        state: State = "hung" if diagnosis.verdict == "hung" else "healthy"
        return Condition(state, f"new traces show no culprit; {evidence}")
    worst = diagnosis.findings[0]
    return Condition(
        "hung" if diagnosis.verdict == "hung" else "straggling",
        f"new traces show {summary(worst)}; {evidence}",
        worst.last_step,
        sorted({rank for finding in diagnosis.findings for rank in finding.ranks}),
        sorted({host for finding in diagnosis.findings for host in finding.hosts}),
        diagnosis.slowdown,
        diagnosis.lost_fraction,
    )
