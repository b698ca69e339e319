"""Finds the nodes behind runs that crashed, gave wrong results or stopped early."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from laggard.operations.qualify.patterns import common_factors, host_list
from laggard.operations.qualify.results import BrokenRun, Check, Outcome
from laggard.operations.qualify.speed import is_sound, title_of
from laggard.readers.health.results import UNNAMED_TEST, SpeedRun
from laggard.units import counted, listed

# A node that finished a test with this many other partners is not held back by one stray crash.
_PARTNERS_TO_CLEAR = 4
_ANY_JOINT = "any test across nodes"


def judge_broken(
    runs: Sequence[SpeedRun], speed_checks: Sequence[Check], warnings: list[str]
) -> tuple[list[Check], list[BrokenRun]]:
    passed = {(check.host, check.test) for check in speed_checks if check.verdict == "pass"}
    passed |= {(host, _ANY_JOINT) for host, test in passed if " across " in test}
    checks: list[Check] = []
    records, unexplained = [], []
    for run in (run for run in runs if not is_sound(run)):
        untried = [host for host in run.hosts if (host, _like(run)) not in passed]
        if len(run.hosts) > 1 and not untried:
            unexplained.append(run)
            continue
        suspects = untried or list(run.hosts)
        checks += (_check(run, host, "fail" if run.error else "inconclusive") for host in suspects)
        records.append(_record(run, suspects))
    # All the nodes of the remaining runs passed the same test with others.
    joint = [run for run in runs if len(run.hosts) > 1]
    factors = common_factors([run.hosts for run in unexplained], [run.hosts for run in joint])
    checks += (_factor_check(host, unexplained) for host in factors)
    finished = _finished_teams(joint)
    strays = []
    for run in unexplained:
        suspects = [host for host in run.hosts if host in factors]
        if not suspects:
            suspects = list(_not_cleared(run, finished))
            checks += (_check(run, host, "inconclusive") for host in suspects)
            strays += [] if suspects else [host_list(run.hosts)]
        records.append(_record(run, suspects))
    if strays:
        warnings.append(
            f"{counted(len(strays), 'broken run')} had no node to blame "
            f"({listed(sorted(set(strays)))}). Those nodes pass, because they finished the test "
            "with many other nodes; if it happens again, check the network between them"
        )
    return checks, records


def _like(run: SpeedRun) -> str:
    """The test to compare with. A log that breaks off early may not show which one it ran."""
    return _ANY_JOINT if run.test == UNNAMED_TEST and len(run.hosts) > 1 else title_of(run)


def _finished_teams(joint: Sequence[SpeedRun]) -> dict[tuple[str, str], set[tuple[str, ...]]]:
    teams = defaultdict(set)
    for run in filter(is_sound, joint):
        for host in run.hosts:
            teams[host, title_of(run)].add(run.hosts)
            teams[host, _ANY_JOINT].add(run.hosts)
    return teams


def _not_cleared(
    run: SpeedRun, finished: dict[tuple[str, str], set[tuple[str, ...]]]
) -> Iterator[str]:
    """Wrong results are never put down to chance."""
    for host in run.hosts:
        if run.wrong or len(finished[host, _like(run)] - {run.hosts}) < _PARTNERS_TO_CLEAR:
            yield host


def _problem(run: SpeedRun) -> str:
    return run.error or "the test did not finish"


def _check(run: SpeedRun, host: str, verdict: Outcome) -> Check:
    partners = f", with {listed(sorted(set(run.hosts) - {host}), 3)}" if len(run.hosts) > 1 else ""
    return Check(
        host=host,
        test=title_of(run),
        gpu=run.gpu,
        rank=run.rank,
        verdict=verdict,
        detail=_problem(run) + partners,
    )


def _factor_check(host: str, broken: Sequence[SpeedRun]) -> Check:
    own = [run for run in broken if host in run.hosts]
    partners = {other for run in own for other in run.hosts} - {host}
    problems = "gave wrong values, crashed" if any(run.wrong for run in own) else "crashed"
    return Check(
        host=host,
        test="runs across nodes",
        verdict="fail" if sum(run.wrong for run in own) > 1 else "inconclusive",
        detail=(
            f"it was in {len(own)} of the {len(broken)} runs that {problems} or did not "
            f"finish, with {host_list(partners)}; check its NICs, cables and switch ports"
        ),
    )


def _record(run: SpeedRun, suspects: list[str]) -> BrokenRun:
    return BrokenRun(
        hosts=list(run.hosts),
        test=title_of(run),
        ranks=run.ranks,
        detail=_problem(run),
        suspects=suspects,
    )
