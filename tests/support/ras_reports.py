"""Reports as `ncclras` prints them, of 16 ranks on two hosts in tensor groups of four."""

import json
from collections import defaultdict

GROUPS = [
    list(range(16)),
    *(list(range(first, first + 4)) for first in range(0, 16, 4)),
    *(list(range(first, 16, 4)) for first in range(4)),
]


def address(rank):
    return f"10.0.0.{1 + rank // 8}"


def stuck_on(culprit, base=100):
    """Its tensor group waits for it there, and the other ranks wait for that group's members."""
    group = range(culprit // 4 * 4, culprit // 4 * 4 + 4)

    def launched(comm, rank):
        if comm == 0 or (comm < 5 and rank not in group):
            return base
        return base + (rank != culprit if comm < 5 else rank not in group)

    return launched


def as_json(launched, minute=0, missing=(), dead=False):
    def member(comm, place, rank):
        where = {"rank": place, "host": address(rank), "pid": 500 + rank, "nvml_dev": rank % 8}
        if rank in missing:
            return where | {"status": {"unresponsive": True, "considered_dead": dead}}
        counts = {"Broadcast": 0, "AllReduce": launched(comm, rank)}
        return where | {"status": {"init_state": 0}, "collective_counts": counts}

    communicators = []
    for comm, ranks in enumerate(GROUPS):
        members = [member(comm, *each) for each in enumerate(ranks)]
        communicators.append(
            {
                "hash": f"0x{comm + 1:016x}",
                "secondary_hash": "0x1:0x2",
                "size": len(ranks),
                "ranks": [each for each in members if "collective_counts" in each],
                "missing_ranks": [each for each in members if "collective_counts" not in each],
            }
        )
    report = {"nccl_version": "2.29.1", "timestamp": f"2026-01-01 10:{minute:02}:00"}
    return json.dumps(report | {"communicators": communicators}, indent=2) + "\n"


def as_text(launched, errors=""):
    text = (
        "NCCL version 2.26.2 compiled with CUDA 12.6\n\nJob summary\n===========\n\n"
        "  Nodes  Processes         GPUs  Processes     GPUs\n"
        "(total)   per node  per process    (total)  (total)\n"
        "      2          8            1         16       16\n\n"
        "Communicators... (0.00s)\n=============\n\n"
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors\n"
        "    #  in group  per comm  per node  per comm  in group\n"
        "    0         1         2         8        16        16   RUNNING      OK\n"
        "    1         8         2       2-4         4        16   RUNNING  MISMATCH\n\n"
        f"Errors\n======\n\n{errors}\nWarnings\n========\n\n"
    )
    for comm, ranks in enumerate(GROUPS):
        by_count = defaultdict(list)
        for place, rank in enumerate(ranks):
            where = f"GPU {rank % 8} managed by process {500 + rank} on node {address(rank)}"
            by_count[launched(comm, rank)].append((place, where))
        if len(by_count) == 1:
            continue
        text += f"#{min(comm, 1)}-{comm} ({comm + 1:016x}) MISMATCH\n"
        text += "  Communicator ranks have different AllReduce operation counts\n"
        for count, own in sorted(by_count.items(), key=lambda item: -len(item[1])):
            if len(own) == 1:
                text += f"  Rank {own[0][0]} has launched up to operation {count} -- {own[0][1]}\n"
                continue
            text += f"  {len(own)} ranks have launched up to operation {count}\n"
            if 4 * len(own) <= len(ranks):
                text += "".join(f"  Rank {place} -- {where}\n" for place, where in own)
        text += "\n"
    return text
