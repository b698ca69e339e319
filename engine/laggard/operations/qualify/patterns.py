"""Finds what the slow or broken runs between nodes have in common."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

Team = tuple[str, ...]

# The accepted chance of blaming some node in a cluster that has no bad node.
_FALSE_ALARMS = 0.05
# Two nodes are of one group if they agree on this share of the partners that both had.
_AGREEMENT = 0.8
# With fewer slow pairs than this between two groups, the pairs are reported one by one.
_PAIRS_BETWEEN_GROUPS = 4


def common_factors(bad: Sequence[Team], everything: Sequence[Team]) -> list[str]:
    """The few nodes that explain the bad runs, the one that explains most first.

    A node counts if it was bad with several partners, and either in all the runs that are still
    unexplained or in more of them than chance allows.
    """
    found: list[str] = []
    while bad:
        counts = Counter(host for team in bad for host in team)
        teams = Counter(host for team in set(bad) for host in team)
        runs = Counter(host for team in everything for host in team)
        chances = {
            host: _chance_of(count, len(bad), runs[host] / len(everything))
            for host, count in sorted(counts.items())
            if teams[host] > 1
        }
        host = min(chances, key=chances.__getitem__, default=None)
        if host is None or (counts[host] < len(bad) and chances[host] * len(runs) > _FALSE_ALARMS):
            break
        # Nodes that never ran apart cannot be told apart.
        own = [team for team in bad if host in team]
        found += sorted(set(own[0]).intersection(*own))
        bad = [team for team in bad if host not in team]
        everything = [team for team in everything if host not in team]
    return found


def _chance_of(count: int, trials: int, share: float) -> float:
    """The chance that a node in this share of all runs is in `count` or more of the bad ones."""
    if share >= 1:
        return 1.0
    ways = math.lgamma(trials + 1)
    return sum(
        math.exp(
            ways
            - math.lgamma(hits + 1)
            - math.lgamma(trials - hits + 1)
            + hits * math.log(share)
            + (trials - hits) * math.log1p(-share)
        )
        for hits in range(count, trials + 1)
    )


def separate_groups(slow: Collection[Team], fast: Collection[Team]) -> list[list[str]]:
    """Groups whose nodes are fast among themselves and slow with another group's; else nothing."""
    if len(slow) < _PAIRS_BETWEEN_GROUPS or any(len(team) != 2 for team in slow):
        return []
    group = _groups(_partners(slow), _partners(fast))
    sizes = Counter(group.values())
    slow_between, fast_between = (
        Counter(frozenset((group[a], group[b])) for a, b in teams) for teams in (slow, fast)
    )
    apart = {
        name
        for both, count in slow_between.items()
        if len(both) == 2
        and min(sizes[name] for name in both) > 1
        and count >= max(_PAIRS_BETWEEN_GROUPS, _AGREEMENT * (count + fast_between[both]))
        for name in both
    }
    return sorted(sorted(host for host in group if group[host] == name) for name in apart)


def _partners(teams: Iterable[Team]) -> dict[str, set[str]]:
    partners: dict[str, set[str]] = defaultdict(set)
    for a, b in teams:
        partners[a].add(b)
        partners[b].add(a)
    return partners


def _groups(slow: dict[str, set[str]], fast: dict[str, set[str]]) -> dict[str, str]:
    """Each node's group, named after its first node. One stray fast run must not join two."""

    def alike(a: str, b: str) -> bool:
        same = len(slow[a] & slow[b]) + len(fast[a] & fast[b])
        different = len(slow[a] & fast[b]) + len(fast[a] & slow[b])
        return same >= _AGREEMENT * (same + different)

    group: dict[str, str] = {}
    for first in sorted({*slow, *fast}):
        reached = [] if first in group else [first]
        while reached:
            host = reached.pop()
            if host not in group:
                group[host] = first
                reached += [peer for peer in fast[host] if peer not in group and alike(host, peer)]
    return group


def host_list(hosts: Iterable[str]) -> str:
    """In Slurm's notation, such as gpu-[001-003,007], which its commands accept."""
    numbers: dict[tuple[str, int], list[int]] = defaultdict(list)
    names = []
    for host in hosts:
        if match := re.fullmatch(r"(.*?)([0-9]{1,9})", host):
            numbers[match[1], len(match[2])].append(int(match[2]))
        else:
            names.append(host)
    for (stem, width), own in numbers.items():
        known = set(own)
        firsts = sorted(number for number in known if number - 1 not in known)
        lasts = sorted(number for number in known if number + 1 not in known)
        spans = ",".join(
            f"{first:0{width}}" + (f"-{last:0{width}}" if last > first else "")
            for first, last in zip(firsts, lasts, strict=True)
        )
        names.append(f"{stem}[{spans}]" if len(known) > 1 else stem + spans)
    return ", ".join(sorted(names))
