"""Writes XPlane profiles by hand, one field at a time."""

import random

ORIGIN_NS = 1_780_000_000 * 10**9


def varint(value):
    value &= 2**64 - 1
    digits = []
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value) if value else b""
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


def plane(name, lines, **facts):
    """`lines` maps a name to events: (name, start in ns, length in ns, stats)."""
    kinds, stat_names = {}, {}

    def stat(key, value):
        body = field(1, stat_names.setdefault(key, len(stat_names) + 1))
        if isinstance(value, int):
            return body + varint(4 << 3) + varint(value)
        if key == "hlo_op":
            return body + field(7, stat_names.setdefault(value, len(stat_names) + 1))
        return body + field(5, value)

    parts = [field(2, name)]
    for line, events in lines.items():
        written = (
            field(1, kinds.setdefault(kind, len(kinds) + 1))
            + field(2, (start - 500) * 1000)
            + field(3, length * 1000)
            + b"".join(field(4, stat(*pair)) for pair in stats.items())
            for kind, start, length, stats in events
        )
        body = b"".join(field(4, event) for event in written)
        parts.append(field(3, field(2, line) + field(3, 500) + body))
    parts += [field(6, stat(*pair)) for pair in facts.items()]
    for number, names in ((4, kinds), (5, stat_names)):
        for text, key in names.items():
            parts.append(field(number, field(1, key) + field(2, field(1, key) + field(2, text))))
    return field(1, b"".join(parts))


def gpu_hosts(hosts=2, gpus=4, slow=5, steps=12, layers=6, derived_lines=True):
    """A profile for each host of a data-parallel job, in which one GPU takes 1.4 times as long."""
    noise, ranks = random.Random(1), range(hosts * gpus)
    streams = [[] for _ in ranks]
    launches, marks = [[] for _ in range(hosts)], []
    now = 10**6
    for step in range(steps):
        began, ends = now, []
        ops = [(f"fusion.{layer}", f"gemm_{layer}") for layer in range(layers)]
        for rank in ranks:
            at = began + 200_000
            for place, (op, kernel) in enumerate(
                [*ops, ("all-reduce-start.1", "ncclDevKernel_Generic")]
            ):
                length = int(5e6 * noise.gauss(1, 0.005) * (1.4 if rank == slow else 1))
                ids = {"correlation_id": (step * len(ranks) + rank) * (layers + 1) + place + 1}
                launches[rank // gpus].append(
                    ("cuLaunchKernel", began + 1000 + place * 20, 10, ids)
                )
                stats = {"hlo_op": op, "hlo_module": "jit_step", "kernel_details": "grid:64,1,1"}
                streams[rank].append([kernel, at, length, ids | stats])
                at += length + 1000
            ends.append(streams[rank][-1])
        now = max(start for _, start, _, _ in ends) + 3 * 10**6
        for event in ends:
            event[2] = now - event[1]
        now += 10_000
        marks.append(("train", began, now - began, {"step_num": step, "_r": 1}))
    return [
        b"".join(
            [
                *(
                    plane(
                        f"/device:GPU:{gpu}",
                        {"Stream #7(Kernel)": own, "XLA Ops": own * derived_lines},
                    )
                    for gpu, own in enumerate(streams[host * gpus : (host + 1) * gpus])
                ),
                plane("/host:CPU", {"python": marks, "launcher": launches[host]}),
                plane("Task Environment", {}, profile_start_time=ORIGIN_NS),
            ]
        )
        for host in range(hosts)
    ]
