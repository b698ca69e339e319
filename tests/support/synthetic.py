"""Reads what `synth` wrote with nothing but the standard library, to judge it independently."""

import json
from collections import defaultdict
from pathlib import Path

from laggard.api.synth import Layout, Noise

QUIET = Noise(jitter=0, gpu_spread=0, drift=0, overlap_slowdown=0)
LAYOUTS = {
    "ddp": Layout(),
    "fsdp": Layout(fsdp=True, microbatches=2),
    "tensor": Layout(tensor=2, layers=2),
    "context": Layout(context=2, layers=2),
    "expert": Layout(expert=4, layers=2),
    "pipeline": Layout(pipeline=4),
    "interleaved": Layout(pipeline=4, chunks=2, microbatches=4),
    "two stages interleaved": Layout(pipeline=2, chunks=3),
    "everything": Layout(tensor=2, context=2, expert=2, pipeline=2, fsdp=True),
}


def load(truth):
    """Each rank's trace, by the rank in its header."""
    traces = [json.loads(path.read_text()) for path in Path(truth.path).glob("*.trace.json")]
    return {trace["distributedInfo"]["rank"]: trace for trace in traces}


def spans(trace, category=None, name=""):
    chosen = [
        event
        for event in trace["traceEvents"]
        if event["ph"] == "X" and category in (None, event["cat"]) and name in event["name"]
    ]
    return sorted(chosen, key=lambda event: event["ts"])


def end(event):
    return event["ts"] + event["dur"]


def compute_us(trace):
    return sum(event["dur"] for event in spans(trace, "kernel") if "nccl" not in event["name"])


def collectives(traces):
    """{(communicator, sequence number): {rank: kernel}}, without sends and receives."""
    matched = defaultdict(dict)
    for rank, trace in traces.items():
        for event in spans(trace, "kernel", "nccl"):
            args = event["args"]
            if args["Collective name"] not in ("send", "recv"):
                matched[args["Process Group Name"], args["Seq"]][rank] = event
    return matched


def transfers(traces):
    """[(sender, receiver, send kernel, receive kernel)], paired in order."""
    sends, receives = defaultdict(list), defaultdict(list)
    for rank, trace in traces.items():
        for event in spans(trace, "kernel", "SendRecv"):
            args = event["args"]
            if "Dst Rank" in args:
                sends[rank, args["Dst Rank"], args["Process Group Name"]].append(event)
            elif "Src Rank" in args:
                receives[args["Src Rank"], rank, args["Process Group Name"]].append(event)
    assert sends.keys() == receives.keys()
    return [
        (*link[:2], send, receive)
        for link in sends
        for send, receive in zip(sends[link], receives[link], strict=True)
    ]
