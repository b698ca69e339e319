"""Passes or fails each node on the results of its tests."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from laggard.operations.qualify.broken import judge_broken
from laggard.operations.qualify.inputs import read_results, with_hosts
from laggard.operations.qualify.network import Network
from laggard.operations.qualify.results import Check, NodeVerdict, Outcome, Qualification
from laggard.operations.qualify.speed import judge_speed
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.health.results import SelfTest

_WORST_FIRST: tuple[Outcome, ...] = ("fail", "inconclusive", "pass")
_OUTCOMES: dict[str, Outcome] = {
    "pass": "pass",
    "warn": "pass",
    "fail": "fail",
    "error": "inconclusive",
}


def qualify_nodes(
    paths: Sequence[Path], baseline: Sequence[Path], tolerance: float, host: str | None
) -> Qualification:
    context = ReadContext(ReadOptions(host=host))
    runs, self_tests = with_hosts(read_results(paths, context), context)
    known_good = with_hosts(read_results(baseline, context), ReadContext())[0] if baseline else []
    network = Network()
    checks = judge_speed(runs, known_good, tolerance, network, context.warnings)
    broken_checks, broken_runs = judge_broken(runs, checks, context.warnings)
    checks += broken_checks
    if untimed := {name for name, _ in self_tests} - {check.host for check in checks}:
        context.warnings.append(
            f"Some nodes ({len(untimed)}) have only dcgmi diag results, which a slow node can "
            "pass; add results of laggard sweep or nccl-tests"
        )
    for name, result in self_tests:
        if result.status != "skip":
            checks.append(_self_test_check(name, result))
        if result.status == "warn":
            context.warnings.append(f"{name}: {_reason(checks[-1])}")
    checks.sort(key=lambda check: check.host)
    return Qualification(
        nodes=_verdicts(checks),
        checks=checks,
        warnings=network.notes() + context.warnings,
        slow_groups=network.slow_groups,
        slow_runs=network.slow_runs,
        broken_runs=broken_runs,
    )


def _self_test_check(host: str, result: SelfTest) -> Check:
    return Check(
        host=host,
        test=f"dcgmi diag {result.test}",
        gpu=result.gpu,
        verdict=_OUTCOMES[result.status],
        detail=result.message or f"DCGM reports {result.status}",
    )


def _verdicts(checks: list[Check]) -> list[NodeVerdict]:
    by_host = defaultdict(list)
    for check in checks:
        by_host[check.host].append(check)
    nodes = []
    for host, own in by_host.items():
        verdict = min((check.verdict for check in own), key=_WORST_FIRST.index)
        reasons = [_reason(check) for check in own if check.verdict == verdict != "pass"]
        nodes.append(NodeVerdict(host=host, verdict=verdict, reasons=list(dict.fromkeys(reasons))))
    return sorted(nodes, key=lambda node: _WORST_FIRST.index(node.verdict))


def _reason(check: Check) -> str:
    where = "" if check.gpu is None else f" on GPU {check.gpu}"
    where += "" if check.rank is None else f" (rank {check.rank})"
    return f"{check.test}{where}: {check.detail}"
