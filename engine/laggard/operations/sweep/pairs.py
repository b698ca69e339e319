"""Chooses which nodes to test together, so that a bad one is isolated in few rounds."""

from collections.abc import Mapping, Sequence

from laggard.operations.qualify.speed import joint_reference

Pair = tuple[str, str]

_MAX_ROUNDS = 5


def next_round(
    hosts: Sequence[str], rates: Mapping[Pair, float], rounds: int, tolerance: float
) -> list[Pair]:
    """The pairs to test after `rounds` rounds gave `rates`; none once every node is settled.

    A fast pair clears both its nodes. Each other node then meets cleared ones until it is cleared
    too or has been slow with two. Spare nodes change partners meanwhile, which tries other paths
    and finds a fast pair if all the first ones held a bad node.
    """
    floor = (1 - tolerance) * joint_reference(rates.items()) if rates else 0.0
    cleared = {host for pair, rate in rates.items() if rate >= floor for host in pair}
    met: dict[str, set[str]] = {host: set() for host in hosts}
    for first, second in rates:
        met[first].add(second)
        met[second].add(first)
    open_cases = [
        host
        for host in hosts
        if host not in cleared and len(met[host] & cleared) < 2 and cleared - met[host]
    ]
    # Up to four nodes, it takes three rounds to be sure that two good ones have met.
    if rounds >= _MAX_ROUNDS or (rounds >= (3 if len(hosts) <= 4 else 2) and not open_cases):
        return []
    # Nodes that are still in doubt choose partners first, then those tested least.
    free = sorted(hosts, key=lambda host: (host not in open_cases, len(met[host])))
    pairs = []
    while free:
        host = free.pop(0)
        strangers = [other for other in free if other not in met[host]]
        good = [other for other in strangers if other in cleared] if host in open_cases else []
        if candidates := good or strangers:
            free.remove(candidates[0])
            pairs.append((min(host, candidates[0]), max(host, candidates[0])))
    return pairs
