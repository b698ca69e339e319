"""A small file of each telemetry format, and random damage to do to them."""

import json
import random
import re

from support.telemetry import T0

_GPU = {"gpu": "0", "Hostname": "n1", "pci_bus_id": "00000000:9B:00.0"}
_XID = "NVRM: Xid (PCI:0000:9b:00): 79, pid=7, GPU has fallen off the bus.\n"
_WHEN = "2026-05-28T20:26:40Z"
_SERIES = {"metric": {"__name__": "DCGM_FI_DEV_GPU_TEMP", **_GPU}, "values": [[T0, "61"]] * 2}
_JOB = {
    "job_id": 7,
    "nodes": "n[1-2]",
    "time": {"start": T0, "end": {"set": True, "number": T0 + 9}},
    "tres": {"allocated": [{"type": "gres", "name": "gpu", "count": 16}]},
}
_ENDED = {"terminated": {"exitCode": 1, "finishedAt": _WHEN}}
_OBJECTS = [
    {
        "kind": "Pod",
        "metadata": {"name": "w"},
        "spec": {
            "nodeName": "n1",
            "containers": [{"resources": {"limits": {"nvidia.com/gpu": 8}}}],
        },
        "status": {"phase": "Failed", "startTime": _WHEN, "containerStatuses": [{"state": _ENDED}]},
    },
    {"kind": "Event", "metadata": {}, "regarding": {"name": "w"}, "count": 2, "eventTime": _WHEN},
]

EXAMPLES = {
    "scrape": (
        "# TYPE node_load1 gauge\nnode_load1 0.5\n"
        f'DCGM_FI_DEV_GPU_TEMP{{gpu="0",Hostname="n1",UUID="GPU-a"}} 61 {T0}000\n'
        f'nccl_bus_bandwidth_gbs{{node="n1",gpu="GPU0",timestamp="{_WHEN}"}} 40.1\n'
        f'node_time_seconds {T0}\nnode_uname_info{{nodename="n1"}} 1\n'
    ),
    "reply": json.dumps(
        {"status": "success", "data": {"resultType": "matrix", "result": [_SERIES]}}
    ),
    "nvidia-smi": (
        "timestamp, index, pci.bus_id, power.draw [W], clocks_event_reasons.active\n"
        "2026/05/28 20:26:40.500, 0, 00000000:9B:00.0, 69.85 W, 0x0000000000000024\n"
        "2026/05/28 20:26:41.000, 1, 00000000:9C:00.0, [N/A], 0x0000000000000001\n"
    ),
    "dmon": "#Entity SMCLK POWER\nID MHz W\nGPU 0 1980 640.120\nGPU 0 1155 N/A\n",
    "table": f"time,host,gpu,metric,value\n{_WHEN},n1,0,power_w,1.5\n{T0 + 1},cdu,,flow,20\n",
    "kernel": _XID.join(
        ("[Thu May 28 20:26:40 2026] ", "May 28 20:26:41 n1 kernel: ", "[9.001] ", "")
    ),
    "nccl": "".join(
        f"n1:41:42 [0] {text}\n"
        for text in (
            "NCCL INFO NET/IB : Using [0]mlx5_0:1/IB",
            "NCCL INFO Using network IB",
            "NCCL INFO comm 0x1 rank 6 nranks 8 cudaDev 0 nvmlDev 5 busId 9b000 - Init COMPLETE",
            "NCCL INFO Channel 00/0 : 6[5] -> 7[0] [send] via NET/IB/0/GDRDMA",
            "a.cc:7 NCCL WARN NET/IB : Got completion from peer 192.0.2.2<4> with error 12",
        )
    ),
    "sacct": (
        "JobID|State|Start|End|Elapsed|NodeList|AllocTRES|ExitCode\n"
        "7|FAILED|2026-05-28T20:26:40|2026-05-28T20:36:40|00:10:00|n[1-2]|cpu=1,gres/gpu=16|0:9\n"
        "8.0|RUNNING|2026-05-28T20:26:40|Unknown|1-00:10:00|n3|gres/gpu:a=1|0:0\n"
    ),
    "sacct-json": json.dumps({"jobs": [_JOB]}),
    "kubernetes": json.dumps({"apiVersion": "v1", "items": _OBJECTS}),
    "faults": json.dumps([{"node_id": "a", "event_time": 3.5, "event_type": "fault_start"}]),
}

_ODD = (
    *("", " ", "\n", "\r", "\0", '"', "'", ",", "|", "{", "}", "[", "]", "\\", "#", "null", "[]"),
    *("{}", "-1", "0", "NaN", "1e999", "9" * 19, "9" * 40, "\u0663", "\u00b2", "\x1b[0m", "\udcff"),
)


def damaged(text: str, seed: int) -> bytes:
    """The text with a few of its tokens or lines replaced, repeated or cut off."""
    chance = random.Random(seed)
    pattern = chance.choice((r"\w+|\W", r'"[^"]*"|[\w.]+|\W', r"[^,|\s]+|.|\n", r".*\n|.+"))
    tokens = re.findall(pattern, text)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(tokens))
        tokens[place] = chance.choice((*_ODD, tokens[place] * 2, *chance.choices(tokens, k=8)))
    if chance.random() < 0.15:
        del tokens[chance.randrange(len(tokens)) :]
    return "".join(tokens).encode(errors="surrogateescape")
