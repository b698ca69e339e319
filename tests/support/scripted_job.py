"""GPU traces with nothing but step markers and kernels, from a script of what each rank does."""

import json

from support.chrome_events import label, span
from support.lockstep import EPOCH_US


def write_scripted(folder, script, ranks, *, steps=8, named=False, without=()):
    """`script(rank, step)` lists actions, with times in milliseconds.

    An action is ("run", name, time), ("idle", time) or (collective, members, transfer, blocks).
    """
    arrivals, events = {}, {rank: [] for rank in range(ranks)}

    def play(rank):
        now, free, calls = 0, 0, {}
        for step in range(steps):
            began = now
            for action, *details in script(rank, step):
                if action == "idle":
                    now += round(1000 * details[0])
                elif action == "run":
                    length = round(1000 * details[1])
                    events[rank].append(span(details[0], EPOCH_US + now, length, "kernel", 7, 0))
                    now += length
                else:
                    members, transfer, blocks = details
                    calls[members] = calls.get(members, 0) + 1
                    arrived = arrivals.setdefault((members, calls[members]), {})
                    start = arrived[rank] = max(now, free)
                    while len(arrived) < len(members):
                        yield
                    free = max(arrived.values()) + round(1000 * transfer)
                    args = {"Process Group Ranks": str(list(members))} if named else {}
                    name = f"ncclDevKernel_{action}"
                    events[rank].append(
                        span(name, EPOCH_US + start, free - start, "kernel", 20, 0, args)
                    )
                    now = free if blocks else now
            events[rank].append(label(f"ProfilerStep#{step}", EPOCH_US + began, now - began))

    players = [play(rank) for rank in range(ranks)]
    while players:
        players = [player for player in players if next(player, "done") != "done"]
    folder.mkdir()
    for rank in set(events) - set(without):
        header = {"backend": "nccl", "rank": rank, "world_size": ranks}
        content = {"schemaVersion": 1, "distributedInfo": header, "traceEvents": events[rank]}
        (folder / f"rank-{rank}.json").write_text(json.dumps(content))
    return folder
