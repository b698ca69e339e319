"""Sums up the runs that were slow although each of their nodes was fast with others."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from laggard.operations.qualify.patterns import Team, common_factors, host_list, separate_groups
from laggard.operations.qualify.results import SlowGroups, SlowRun
from laggard.units import counted, listed

_TOLD_ONE_BY_ONE = 3


@dataclass
class Network:
    """Collects such slow runs, one test at a time."""

    slow_runs: list[SlowRun] = field(default_factory=list)
    slow_groups: list[SlowGroups] = field(default_factory=list)
    _scattered: list[SlowRun] = field(default_factory=list)
    _teams: list[Team] = field(default_factory=list)

    def add(self, slow: Sequence[SlowRun], fast: Sequence[Team]) -> None:
        """The runs of one test."""
        self.slow_runs += slow
        groups = separate_groups([tuple(run.hosts) for run in slow], fast)
        place = {host: number for number, group in enumerate(groups) for host in group}
        between: list[SlowRun] = []
        for run in slow:
            places = {place.get(host) for host in run.hosts}
            (between if len(places) > 1 and None not in places else self._scattered).append(run)
        if between:
            first = between[0]
            self.slow_groups.append(
                SlowGroups(
                    groups=groups,
                    test=first.test,
                    ranks=first.ranks,
                    value=statistics.median(run.value for run in between),
                    reference=first.reference,
                    unit=first.unit,
                )
            )
        self._teams += [*fast, *(tuple(run.hosts) for run in slow)]

    def notes(self) -> list[str]:
        tests: dict[str, list[SlowGroups]] = {}
        for each in self.slow_groups:
            tests.setdefault(" and ".join(map(host_list, each.groups)), []).append(each)
        notes = [
            f"The groups {groups} are each fast internally, and slow only with each other "
            f"({'; '.join(map(_speed, own))}): check the links between their switches"
            for groups, own in tests.items()
        ]
        if len(self._scattered) <= _TOLD_ONE_BY_ONE:
            return notes + [
                f"{', '.join(run.hosts)} are slow only together ({_speed(run)}): "
                "check the network between them"
                for run in self._scattered
            ]
        return [*notes, self._scattered_note()]

    def _scattered_note(self) -> str:
        teams = [tuple(run.hosts) for run in self._scattered]
        counts = Counter(host for team in teams for host in team)
        often = [f"{host} is in {counts[host]}" for host in common_factors(teams, self._teams)]
        share = statistics.median(run.value / run.reference for run in self._scattered)
        return (
            f"{counted(len(teams), 'run')} reached only about {share:.0%} of the reference "
            "speed, although the same nodes are fast with other partners. They form no groups "
            f"that would point to a switch; {listed(often) if often else 'no node stands out'}. "
            "Check routing and congestion; --format json lists them as slow_runs"
        )


def _speed(slow: SlowRun | SlowGroups) -> str:
    ranks = f" on {counted(slow.ranks, 'GPU')}" if slow.ranks else ""
    return f"{slow.test}{ranks}: {slow.value:.4g} {slow.unit} against {slow.reference:.4g}"
