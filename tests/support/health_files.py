"""Constructed flight recorder dumps and NCCL Inspector logs."""

import json
import pickle

START_US = 1_780_000_000_000_000


def entry(seq, op="all_reduce", *, group="0", done=False, size=1024, at=0, **changes):
    is_p2p = op.startswith(("send", "recv", "coalesced"))
    return {
        "pg_id": int(group),
        "process_group": (group, "undefined"),
        "collective_seq_id": 0 if is_p2p else seq,
        "p2p_seq_id": seq if is_p2p else 0,
        # PyTorch does not flag the entry that closes a batch.
        "is_p2p": is_p2p and op != "coalesced",
        "profiling_name": f"nccl:{op}",
        "time_created_ns": START_US * 1000 + at + seq,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "output_sizes": [[size]],
        "output_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "timeout_ms": 600_000,
    } | changes


def history(completed, enqueued, **options):
    return [entry(seq, done=seq <= completed, **options) for seq in range(1, enqueued + 1)]


def dump(entries, groups, *, only_pending=False):
    """`groups` maps names to members. The status is what the entries imply."""
    status = {}
    for item in entries:
        seq = item["p2p_seq_id"] or item["collective_seq_id"]
        own = status.setdefault(str(item["pg_id"]), {"last_completed_collective": -1})
        own["last_enqueued_collective"] = seq
        if item["state"] == "completed":
            own["last_completed_collective"] = seq
    return {
        "version": "2.9",
        "pg_config": {n: {"name": n, "desc": "", "ranks": str(r)} for n, r in groups.items()},
        "pg_status": status,
        "entries": [item for item in entries if not (only_pending and item["retired"])],
    }


def write_dumps(folder, entries_by_rank, groups, *, as_json=False, **options):
    folder.mkdir(exist_ok=True)
    for rank, entries in entries_by_rank.items():
        own = dump(entries, {n: r for n, r in groups.items() if rank in r}, **options)
        if as_json:
            (folder / f"dump_{rank}.json").write_text(json.dumps(own))
        else:
            (folder / f"dump_{rank}").write_bytes(pickle.dumps(own, protocol=2))
    return folder


def inspector_line(rank, comm, members, sn, duration_us, at_us, op="AllReduce"):
    record = {
        "header": {"id": comm, "rank": members.index(rank), "n_ranks": len(members)},
        "metadata": {
            "inspector_output_format_version": "v4.0",
            "dump_timestamp_us": START_US + at_us,
            "hostname": f"node{rank // 4}",
            # Process ids need not follow ranks.
            "pid": 9000 - rank,
        },
        "coll_perf": {
            "coll": op,
            "coll_sn": sn,
            "coll_msg_size_bytes": 4096,
            "coll_exec_time_us": round(duration_us),
            "coll_timing_source": "kernel_gpu",
            "coll_busbw_gbs": "nan",
        },
    }
    return json.dumps(record) + "\n"


def write_inspector_job(folder, work_us, phases, *, keep=lambda rank, comm: True, timed=True):
    """Each step is `work_us[step][rank]` of work, then a collective in each phase's groups."""
    folder.mkdir(exist_ok=True)
    clock = [0.0] * len(work_us[0])
    lines = [[] for _ in clock]
    for step, work in enumerate(work_us):
        clock = [now + own for now, own in zip(clock, work, strict=True)]
        for phase in phases:
            for comm, members in phase.items():
                end = max(clock[rank] for rank in members) + 1000
                for rank in members:
                    if keep(rank, comm):
                        at = round(end) if timed else step
                        lines[rank].append(
                            inspector_line(rank, comm, members, step, end - clock[rank], at)
                        )
                    clock[rank] = end
    for rank, own in enumerate(lines):
        if own:
            (folder / f"process-{rank}.log").write_text("".join(own))
    return folder
