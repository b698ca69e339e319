"""Judges timed tests against runs of the same kind on the same kind of hardware."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from laggard.operations.qualify.network import Network
from laggard.operations.qualify.results import Check, Outcome, SlowRun
from laggard.readers.health.results import SpeedRun

_LARGE_BYTES = 16 * 2**20
# Logs that list no devices are taken to be from like hardware once this many have one shape.
_A_BATCH = 3


def sustained(rates: Sequence[float]) -> float:
    """The mean of a run's worst quarter, so that a node that slows as it heats up is caught."""
    return min(_quarters(rates))


def _quarters(rates: Sequence[float]) -> list[float]:
    return [float(part.mean()) for part in np.array_split(np.array(rates), min(4, len(rates)))]


def joint_reference(rates: Iterable[tuple[tuple[str, ...], float]]) -> float:
    """The upper quartile of the hosts' best runs, since a bad node spoils every run it joins."""
    best: dict[str, float] = {}
    for hosts, rate in rates:
        for host in hosts:
            best[host] = max(rate, best.get(host, 0.0))
    ordered = sorted(best.values())
    return ordered[math.ceil(0.75 * (len(ordered) - 1))]


@dataclass(frozen=True)
class _Score:
    """A run at the size at which it is compared."""

    run: SpeedRun
    size: int

    @property
    def value(self) -> float:
        return sustained(self.run.rates[self.size])

    def check(self, host: str, verdict: Outcome, reference: float | None, detail: str) -> Check:
        return Check(
            host=host,
            test=title_of(self.run),
            gpu=self.run.gpu,
            rank=self.run.rank,
            verdict=verdict,
            value=self.value,
            reference=reference,
            unit=self.run.unit,
            detail=detail,
        )

    def slow_run(self, reference: float) -> SlowRun:
        run = self.run
        return SlowRun(
            hosts=list(run.hosts),
            test=title_of(run),
            ranks=run.ranks,
            value=self.value,
            reference=reference,
            unit=run.unit,
        )

    def describe(self, reference: float | None) -> str:
        text = f"{self.value:.4g} {self.run.unit}"
        if self.run.test != "compute":
            text += f" at {self.size:,} bytes"
        if reference:
            text += f", {self.value / reference:.0%} of the reference {reference:.4g}"
        return text

    def alone(self) -> str:
        if self.run.device is None:
            return (
                f"{self.describe(None)}; the log lists no devices, so it is not known which runs "
                "used the same hardware"
            )
        advice = "test more nodes, or give --baseline"
        return f"{self.describe(None)}; there is no similar run to compare it with: {advice}"

    def fading(self, tolerance: float) -> str:
        """Words for a run that started well and ended slow; else empty."""
        quarters = _quarters(self.run.rates[self.size])
        floor = (1 - tolerance) * quarters[0]
        if len(quarters) < 4 or quarters[-1] >= floor:
            return ""
        share = next(index for index, rate in enumerate(quarters) if rate < floor) / 4
        when = f"{share * self.run.seconds:.0f} s" if self.run.seconds else f"{share:.0%} of it"
        return f"; it began at {quarters[0]:.4g} and slowed after about {when}"


def judge_speed(
    runs: Sequence[SpeedRun],
    baseline: Sequence[SpeedRun],
    tolerance: float,
    network: Network,
    warnings: list[str],
) -> list[Check]:
    """Checks for the hosts of `runs`. Where `baseline` has a like run, it sets the reference."""
    sound = list(filter(is_sound, runs))
    known_good = _by_kind(run for run in baseline if not run.error)
    checks: list[Check] = []
    for kind, alike in _comparable(sound, known_good, warnings):
        for scores, subjects in _at_shared_sizes(alike, known_good.get(kind, [])):
            size = scores[0].size
            given = [sustained(r.rates[size]) for r in known_good.get(kind, []) if size in r.rates]
            # Rates of tiny messages are printed as 0.00, which every run would match.
            reference = statistics.median(given) if given else _peer_reference(scores, tolerance)
            reference = reference or None
            if len(scores[0].run.hosts) > 1:
                found = _judge_joint(scores, reference, tolerance, network, warnings)
            else:
                found = _judge_alone(scores, reference, tolerance)
                found = found if given else _unless_outrun(list(found), tolerance, warnings)
            noise = _noise(scores)
            checks += (_unless_noise(c, tolerance, noise) for c in found if c.host in subjects)
    return checks


def is_sound(run: SpeedRun) -> bool:
    return bool(run.rates and run.complete and not run.error)


def title_of(run: SpeedRun) -> str:
    return run.test if len(run.hosts) < 2 else f"{run.test} across {len(run.hosts)} nodes"


def _by_kind(runs: Iterable[SpeedRun]) -> dict[object, list[SpeedRun]]:
    kinds: dict[object, list[SpeedRun]] = defaultdict(list)
    for run in runs:
        hardware = run.device or tuple(run.rates)
        kinds[run.test, len(run.hosts), run.ranks, hardware, run.setup, run.unit].append(run)
    return kinds


def _comparable(
    runs: list[SpeedRun], known_good: Container[object], warnings: list[str]
) -> Iterator[tuple[object, list[SpeedRun]]]:
    for kind, alike in _by_kind(runs).items():
        if alike[0].device:
            yield kind, alike
        elif kind in known_good or len({run.hosts for run in alike}) >= _A_BATCH:
            warnings.append(
                f"Some {alike[0].test} logs ({len(alike)}) list no devices. They have the same "
                "message sizes and ranks, so they are taken to be from like hardware"
            )
            yield kind, alike
        else:
            yield from ((kind, [run]) for run in alike)


def _at_shared_sizes(
    alike: list[SpeedRun], baseline: list[SpeedRun]
) -> Iterator[tuple[list[_Score], set[str]]]:
    """Scores at the largest size that most runs have, and the hosts to be judged by them.

    Runs that lack that size come next, beside all that have theirs. Small sizes show only latency.
    """
    runs = alike
    while runs:
        counts = Counter(size for run in runs for size in _large_sizes(run))
        given = {size for run in baseline for size in run.rates}
        most = min(len(runs) // 2 + 1, max(counts.values()))
        size = max(given & set(counts) or {size for size, n in counts.items() if n >= most})
        # Of several runs on the same hardware, the worst counts.
        worst: dict[object, _Score] = {}
        for score in (_Score(run, size) for run in alike if size in _large_sizes(run)):
            subject = (score.run.hosts, score.run.gpu, score.run.rank)
            worst[subject] = min(worst.get(subject, score), score, key=lambda s: s.value)
        subjects = {host for run in runs if size in _large_sizes(run) for host in run.hosts}
        yield list(worst.values()), subjects
        runs = [run for run in runs if size not in _large_sizes(run)]


def _large_sizes(run: SpeedRun) -> list[int]:
    least = min(max(run.rates), _LARGE_BYTES)
    return [size for size in run.rates if size >= least]


def _peer_reference(scores: list[_Score], tolerance: float) -> float | None:
    if len({score.run.hosts for score in scores}) < 2:
        return None
    if len(scores[0].run.hosts) > 1:
        return joint_reference((score.run.hosts, score.value) for score in scores)
    median = statistics.median_high(score.value for score in scores)
    # Nothing makes sound hardware much faster: if several nodes are, the median one is slow.
    ahead = [score for score in scores if _far_ahead(score.value, median, tolerance)]
    if len({score.run.hosts for score in ahead}) > 1 and 4 * len(ahead) >= len(scores):
        return statistics.median_low(score.value for score in ahead)
    return median


def _far_ahead(value: float | None, reference: float | None, tolerance: float) -> bool:
    return bool(value and reference and value * (1 - tolerance) ** 2 > reference)


def _unless_outrun(checks: list[Check], tolerance: float, warnings: list[str]) -> Iterator[Check]:
    """Casts doubt on the passes if one node is far faster: it may be the only healthy one."""
    ahead = {c.host for c in checks if _far_ahead(c.value, c.reference, tolerance)}
    hosts = {check.host for check in checks}
    if ahead and len(hosts) > 1:
        warnings.append(
            f"In {checks[0].test}, some nodes are far faster than the reference: "
            f"{_listed(ahead)}. The rest may all be slow; give --baseline with results of "
            "known-good nodes"
        )
    for check in checks:
        if ahead and check.verdict == "pass" and check.host not in ahead and len(hosts) <= 3:
            detail = f"{check.detail}; but {_listed(ahead)} is far faster: give --baseline"
            yield replace(check, verdict="inconclusive", detail=detail)
        else:
            yield check


def _noise(scores: list[_Score]) -> float:
    """How much the steadier half of the runs changes from one window to the next, as a share."""
    series = (np.array(score.run.rates[score.size]) for score in scores)
    changes = [np.abs(np.diff(r)).mean() / r.mean() for r in series if len(r) > 2 and r.any()]
    return float(statistics.median_low(changes)) if len(changes) > 1 else 0.0


def _unless_noise(check: Check, tolerance: float, noise: float) -> Check:
    """On a busy machine or fabric, a small shortfall says nothing about the node."""
    if check.verdict != "fail" or check.value is None or check.reference is None:
        return check
    if check.value < (1 - tolerance) * (1 - noise) * check.reference:
        return check
    detail = (
        f"{check.detail}; but the speed of similar runs varies by {noise:.0%} within a run, "
        "so this may be noise: test again"
    )
    return replace(check, verdict="inconclusive", detail=detail)


def _judge_alone(
    scores: list[_Score], reference: float | None, tolerance: float
) -> Iterator[Check]:
    # The GPUs of a lone host can show one of them to be slow, but not all of them to be fast.
    bar = statistics.median_high(s.value for s in scores) if reference is None else reference
    for score in scores:
        host, fading = score.run.hosts[0], score.fading(tolerance)
        if score.value < (1 - tolerance) * bar:
            yield score.check(host, "fail", bar, score.describe(bar) + fading)
        elif reference is not None:
            yield score.check(host, "pass", bar, score.describe(bar))
        elif fading:
            yield score.check(host, "fail", None, score.describe(None) + fading)
        else:
            yield score.check(host, "inconclusive", None, score.alone())


def _judge_joint(
    scores: list[_Score],
    reference: float | None,
    tolerance: float,
    network: Network,
    warnings: list[str],
) -> Iterator[Check]:
    """A fast run clears all its hosts. A host fails only if it is slow with cleared partners."""
    if reference is None:
        for host in scores[0].run.hosts:
            yield scores[0].check(host, "inconclusive", None, scores[0].alone())
        return
    slow = [score for score in scores if score.value < (1 - tolerance) * reference]
    cleared = {h for s in scores if s.value >= (1 - tolerance) * reference for h in s.run.hosts}
    by_host = defaultdict(list)
    for score in scores:
        for host in score.run.hosts:
            by_host[host].append(score)
    for host, own in by_host.items():
        alone = [score for score in own if set(score.run.hosts) - cleared == {host}]
        best = max(alone or own, key=lambda score: score.value)
        partners = _listed(set(best.run.hosts) - {host})
        detail = f"{best.describe(reference)}, with {partners}"
        if host in cleared:
            yield best.check(host, "pass", reference, detail)
        elif alone:
            detail += f", which passed with others{best.fading(tolerance)}"
            yield best.check(host, "fail", reference, detail)
        else:
            detail += "; either may be at fault: test it with a node that passed"
            yield best.check(host, "inconclusive", reference, detail)
    for host, own in by_host.items():
        if len(own) == len(scores) > 1 and not slow:
            warnings.append(
                f"{host} took part in every run of {title_of(own[0].run)}, so if it is slow, all "
                "the runs are slow and none stands out; test a pair without it"
            )
    together = [score.slow_run(reference) for score in slow if cleared.issuperset(score.run.hosts)]
    slow_teams = {score.run.hosts for score in slow}
    network.add(
        together, [score.run.hosts for score in scores if score.run.hosts not in slow_teams]
    )


def _listed(hosts: Iterable[str]) -> str:
    names = sorted(hosts)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
