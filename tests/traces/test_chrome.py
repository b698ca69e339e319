import json

import pytest

from laggard.errors import InputError
from laggard.readers.spans import Kind, Op
from support.chrome_events import communications, names, read_content, timed_names


def edge(phase, name, /, ts, pid=0, tid=0, **args):
    return {"ph": phase, "name": name, "ts": ts, "pid": pid, "tid": tid, "args": args}


def test_begins_and_ends_nest_on_each_thread_whatever_their_order_in_the_file(tmp_path):
    events = [
        edge("B", "forward", 0),
        edge("B", "layer", 1),
        edge("E", "", 5),
        edge("E", "", 9),
        edge("E", "send", 7, tid=1, peer=3),
        edge("B", "send", 2, tid=1),
    ]
    [trace], warnings = read_content(tmp_path, json.dumps(events), "rank-6.json")
    assert timed_names(trace) == [("forward", 0, 9000), ("layer", 1000, 4000), ("send", 2000, 5000)]
    assert names(trace, Kind.COMPUTE) == ["forward"]
    assert communications(trace) == [(Op.SEND, None, -1, -1, 3)]
    assert (trace.rank, trace.rank_hint, trace.wall_clock, warnings) == (None, 6, False, [])


def test_a_span_around_communication_or_named_as_waiting_is_not_compute(tmp_path):
    listed = [
        ("train", 0, 99),
        ("backward", 0, 20),
        ("gemm", 1, 5),
        ("allreduce", 8, 9),
        ("wait", 30, 9),
    ]
    events = [edge("X", name, ts) | {"dur": dur} for name, ts, dur in listed]
    [trace], _ = read_content(tmp_path, json.dumps(events))
    assert names(trace, Kind.COMPUTE) == ["gemm"]


def test_steps_come_from_instants_or_from_names(tmp_path):
    events = [edge("i", "iteration begin", 0, iteration=7), edge("i", "iteration end", 9)]
    events += [edge("X", "step", ts, pid=1) | {"dur": dur} for ts, dur in ((10, 9), (0, 9), (5, 1))]
    traces, _ = read_content(tmp_path, json.dumps(events))
    steps = [trace.spans.step[trace.spans.kind == Kind.STEP].tolist() for trace in traces]
    assert steps == [[7], [1, 0]]
    assert [trace.rank_hint for trace in traces] == [0, 1]


def test_process_names_give_ranks(tmp_path):
    events = []
    for pid, name in ((10, "Rank 5"), (11, "rank_2 (node a)"), (12, "launcher")):
        events += [
            edge("M", "process_name", 0, pid, name=name),
            edge("X", "a", 0, pid) | {"dur": pid},
        ]
    traces, [warning] = read_content(tmp_path, json.dumps(events))
    assert [(t.rank, t.spans.duration_ns.tolist()) for t in traces] == [
        (2, [11_000]),
        (5, [10_000]),
    ]
    assert "left out 1 span of no rank" in warning


def test_edges_without_a_partner_are_counted(tmp_path):
    events = [edge("E", "a", 0), edge("B", "b", 1), edge("E", "b", 2), edge("B", "c", 3)]
    [trace], [warning] = read_content(tmp_path, json.dumps(events))
    assert names(trace) == ["b"]
    assert "2 begin or end events with no partner" in warning


def test_ranks_that_are_only_an_order_are_warned_about(tmp_path):
    events = [edge("X", "forward", 0, pid) | {"dur": pid} for pid in (4711, 900)]
    traces, [warning] = read_content(tmp_path, json.dumps(events))
    assert [(t.rank_hint, t.spans.duration_ns[0]) for t in traces] == [(0, 900_000), (1, 4_711_000)]
    assert "numbered in order of their ids" in warning


@pytest.mark.parametrize(
    ("labels", "span", "cause"),
    [
        (("grad_0", "grad_1"), "NEGOTIATE_ALLREDUCE", "is a Horovod timeline"),
        (
            ("Allocators", "/job:localhost/device:GPU:0 Compute"),
            "MatMul",
            "not look like the ranks",
        ),
        (("worker 0", "worker 1"), "forward", None),
        (("alpha", "beta"), "step 1", None),
    ],
)
def test_processes_that_are_no_ranks_are_refused(tmp_path, labels, span, cause):
    events = []
    for pid, label in enumerate(labels):
        events += [edge("M", "process_name", 0, pid, name=label), edge("B", span, 1, pid)]
        events.append(edge("E", "", 5, pid))
    if cause is None:
        assert len(read_content(tmp_path, json.dumps(events))[0]) == 2
    else:
        with pytest.raises(InputError, match=cause):
            read_content(tmp_path, json.dumps(events))
