"""Kernels that one call launches together: CUDA graphs, and batches of sends and receives."""

import pytest

import laggard
from laggard import Layout, Recording
from laggard.readers.spans import Op
from support.chrome_events import communications, label, launched, read_one, span
from support.trace_edits import replayed_cost, rewrite, stored


def test_collectives_inside_a_graph_are_priced_as_they_are_outside_one(tmp_path):
    def capture(rank, events):
        spans = sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"])
        kept, graph, of_launch = [], None, {}
        for event in spans:
            if "ProfilerStep" in event["name"]:
                graph = None
            elif "cudaLaunchKernel" in event["name"]:
                first = graph is None
                graph = of_launch[event["args"]["correlation"]] = graph or event
                if not first:
                    continue
                event["name"] = "cudaGraphLaunch"
            elif event["cat"] == "kernel":
                launch = of_launch[event["args"]["correlation"]]
                event["args"]["correlation"] = launch["args"]["correlation"]
            elif event["cat"] == "cpu_op" or "nccl" in event["name"]:
                continue
            kept.append(event)
        return kept

    faults = ["slow_worker:ranks=2,size=0.4"]
    truth = laggard.synth(
        tmp_path / "t", ranks=4, steps=6, layout=Layout(), faults=faults, recording=Recording()
    )
    plain = stored(truth.path)
    job = stored(rewrite(tmp_path / "t", capture, into=tmp_path / "graph"))

    assert replayed_cost(job, 2) == pytest.approx(replayed_cost(plain, 2), rel=0.1)
    assert laggard.whatif(job).slowdown == pytest.approx(laggard.whatif(plain).slowdown, rel=0.03)


def test_a_generic_kernel_after_sends_and_receives_is_their_batch(tmp_path):
    def call(name, at):
        described = {"Collective name": name, "Process Group Name": "7", "Src Rank": 1}
        return [span(f"c10d::{name}", at, 8), span("record_param_comms", at + 1, 6, args=described)]

    def batch(at, correlation):
        kernel = launched("ncclDevKernel_Generic_1", at + 9, correlation, launch_ts=at + 1)
        return [label("nccl:coalesced", at, 5), *kernel]

    events = [*call("send", 0), *call("recv", 10), *batch(20, 1), *batch(60, 2)]

    found = communications(read_one(tmp_path, events))

    assert found == [(Op.SEND_RECV, "7", -1, -1, -1), (Op.UNKNOWN, None, -1, -1, -1)]
