"""`dcgmi diag -j`, from DCGM 2 to 4."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.health.documents import printed_documents
from laggard.readers.health.results import SelfTest

_STATUSES = {
    "pass": "pass",
    "warn": "warn",
    "fail": "fail",
    "skip": "skip",
    "skipped": "skip",
    "not run": "skip",
}


class _Result(msgspec.Struct):
    status: str = ""
    entity_group: str = "GPU"
    entity_id: int | None = None
    gpu_id: int | str | None = None
    gpu_ids: int | str | None = None
    # Text, a list of texts or a list of objects, by version.
    warnings: Any = None


class _Test(msgspec.Struct):
    name: str
    results: list[_Result] | None = None
    test_summary: _Result | None = None


class _Category(msgspec.Struct):
    tests: list[_Test] | None = None


class _Diagnostic(msgspec.Struct):
    test_categories: list[_Category] | None = None
    runtime_error: str | None = None


class _Document(msgspec.Struct, rename={"new": "DCGM Diagnostic", "old": "DCGM GPU Diagnostic"}):
    new: _Diagnostic | None = None
    old: _Diagnostic | None = None
    runtime_error: str | None = None


def recognises(head: str) -> bool:
    return re.search(r'"DCGM (?:GPU )?Diagnostic"\s*:', head) is not None


def read(file: InputFile, context: ReadContext) -> Iterator[SelfTest]:
    for document in printed_documents(file, context, _Document, "the JSON of dcgmi diag"):
        diagnostic = document.new or document.old or _Diagnostic()
        tests = [test for group in diagnostic.test_categories or [] for test in group.tests or []]
        verdicts = [verdict for test in tests for verdict in _verdicts(test)]
        yield from verdicts
        error = diagnostic.runtime_error or document.runtime_error
        if error or all(verdict.status == "skip" for verdict in verdicts):
            yield SelfTest(test="run", gpu=None, status="error", message=error or "no test ran")


def _verdicts(test: _Test) -> Iterator[SelfTest]:
    verdicts = [_verdict(test.name, result) for result in test.results or []]
    yield from verdicts
    if test.test_summary:
        # A fault of the whole node shows only in the summary.
        summary = _verdict(test.name, test.test_summary)
        if summary.message or summary.status not in {verdict.status for verdict in verdicts}:
            yield summary


def _verdict(name: str, result: _Result) -> SelfTest:
    status = _STATUSES.get(result.status.strip().lower())
    message = _message(result.warnings) if status else f"unknown status {result.status!r}"
    return SelfTest(test=name, gpu=_gpu(result), status=status or "error", message=message)


def _gpu(result: _Result) -> int | None:
    ids = (result.entity_id, result.gpu_id, result.gpu_ids)
    text = next((str(value) for value in ids if value is not None), "")
    is_one_gpu = result.entity_group.upper() == "GPU" and re.fullmatch("[0-9]{1,6}", text)
    return int(text) if is_one_gpu else None


def _message(warnings: Any) -> str:
    items = warnings if isinstance(warnings, list) else [warnings]
    texts = (item.get("warning") if isinstance(item, dict) else item for item in items)
    return "; ".join(text.strip() for text in texts if isinstance(text, str))
