"""What the reader works out from a Kineto trace, on events that can be checked by eye."""

from pathlib import Path

import numpy as np
import pytest

from laggard.errors import InputError
from laggard.kernels.graph import span_nesting
from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.spans import NO_TIME, Kind, Op, ProcessGroup
from support.chrome_events import (
    communications,
    kinds,
    label,
    launched,
    names,
    read_content,
    read_one,
    read_path,
    span,
    trace_text,
)

EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"


def group(name, ranks, description="undefined"):
    return {"pg_name": name, "pg_desc": description, "pg_size": len(ranks), "ranks": ranks}


def test_kernels_get_their_launch_time_and_shape(tmp_path):
    trace = read_one(
        tmp_path,
        [
            span("aten::linear", 0, 20, args={"Input Dims": [[9, 9]]}),
            span("aten::mm", 0, 10, args={"Input Dims": [[4, 8], [8, 2]]}),
            span("aten::other_thread", 1, 9, tid=2, args={"Input Dims": [[1]]}),
            span("CompiledFunction", 30, 10, args={"Input Dims": [[5]]}),
            *launched("gemm", 50, 1, launch_ts=2),
            *launched("fused", 60, 2, launch_ts=32),
            launched("graph twin", 70, 2, launch_ts=32)[1],
            launched("orphan", 80, 3, launch_ts=0)[1],
        ],
    )
    spans, compute = trace.spans, trace.spans.kind == Kind.COMPUTE
    assert names(trace, Kind.COMPUTE) == ["gemm", "fused", "graph twin", "orphan"]
    assert spans.launch_ns[compute].tolist() == [2000, 32_000, 32_000, NO_TIME]
    assert [trace.strings[i] for i in spans.shape[compute]] == [
        "[[4,8],[8,2]]",
        *["grid[8,1,1]"] * 3,
    ]
    assert (trace.gpu, set(spans.lane[compute]), set(spans.on_device[compute])) == (2, {7}, {True})


def test_a_collective_is_described_by_its_kernel_or_else_by_its_launch(tmp_path):
    described = {"In msg nelems": 10, "Out msg nelems": 3_000_000_000, "dtype": "BFloat16"}
    described |= {"Collective name": "_allgather_base", "Process Group Name": "4", "Seq": 8}
    shaped = {"Input Dims": [[6, 2]], "Input type": ["float"]}
    trace = read_one(
        tmp_path,
        [
            *launched("ncclDevKernel_Generic", 100, 1, launch_ts=2, args=described),
            span("record_param_comms", 10, 9, args=described | {"Seq": 9}),
            *launched("ncclDevKernel_Generic", 120, 2, launch_ts=12),
            label("nccl:all_to_all", 20, 9, args=shaped),
            *launched("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 140, 3, launch_ts=22),
            launched("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", 0, 9, launch_ts=0)[1],
            *launched("ncclKernel_Broadcast_RING_LL", 160, 4, launch_ts=32),
            span("nccl:all_to_all", 140, 10, "gpu_user_annotation", tid=7, pid=2),
        ],
    )
    assert communications(trace) == [
        (Op.ALL_GATHER, "4", 6_000_000_000, 8, -1),
        (Op.ALL_GATHER, "4", 6_000_000_000, 9, -1),
        (Op.ALL_TO_ALL, None, 48, -1, -1),
        (Op.ALL_TO_ALL, None, -1, -1, -1),
        (Op.BROADCAST, None, -1, -1, -1),
    ]


def test_peers_are_global_ranks(tmp_path):
    pipeline = {"Process Group Name": "p", "Process Group Ranks": "[1, 5, 9]", "Seq": 3}
    trace = read_one(
        tmp_path,
        [
            label("nccl:recv 1<-2", 0, 9),
            *launched("ncclDevKernel_SendRecv", 100, 1, launch_ts=2, args=pipeline),
            *launched(
                "ncclDevKernel_SendRecv",
                120,
                2,
                launch_ts=12,
                args=pipeline | {"Collective name": "send", "Dst Rank": 1},
            ),
        ],
    )
    assert communications(trace) == [(Op.RECV, "p", -1, -1, 9), (Op.SEND, "p", -1, -1, 1)]


@pytest.mark.parametrize(("description", "peer"), [("mesh_pp", 2), ("undefined", -1)])
def test_a_gloo_peer_is_given_only_if_its_group_can_be_told(tmp_path, description, peer):
    groups = [group("0", [0, 1, 2, 3]), group("2", [1, 3]), group("4", [2, 3], description)]
    events = [
        span("c10d::send", 0, 2, args={"Concrete Inputs": ["", "", "0", "0"]}),
        label("gloo:send", 1, 9),
    ]
    trace = read_one(tmp_path, events, distributedInfo={"rank": 3, "pg_config": groups})
    assert communications(trace) == [(Op.SEND, None, -1, -1, peer)]


def test_groups_from_the_header_and_from_shortened_lists(tmp_path):
    shortened = {"Process Group Name": "7", "Process Group Ranks": "[1, 3, 5, ..., 79]"}
    configured = [
        group("0", [], "default_pg") | {"pg_size": 80},
        group("1", [0, 1]) | {"ranks": "[0, 1]"},
    ]
    trace = read_one(
        tmp_path,
        launched("ncclDevKernel_AllReduce", 9, 1, launch_ts=2, args=shortened | {"Group size": 40}),
        distributedInfo={"backend": "nccl", "rank": 1, "world_size": 80, "pg_config": configured},
        host_name="node-3",
    )
    assert trace.groups == (
        ProcessGroup("0", "default_pg", tuple(range(80)), 80),
        ProcessGroup("1", "", (0, 1), 2),
        ProcessGroup("7", "", tuple(range(1, 80, 2)), 40),
    )
    assert (trace.rank, trace.world_size, trace.host, trace.backend) == (1, 80, "node-3", "nccl")


def test_without_a_device_the_outermost_tensor_operators_are_compute(tmp_path):
    trace = read_one(
        tmp_path,
        [
            label("ProfilerStep#0", 0, 200),
            label("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 10),
            span("aten::stack", 0, 5),
            span("aten::addmm", 10, 8),
            span("aten::linear", 10, 10),
            span("autograd::engine::evaluate_function: MmBackward0", 20, 20),
            span("MmBackward0", 21, 18),
            span("aten::mm", 22, 5),
            span("mine::with_collective", 40, 20),
            span("aten::mul", 41, 2),
            span("c10d::allreduce_", 45, 5),
            span("aten::empty", 46, 1),
            label("gloo:all_reduce", 48, 30, tid=2),
            span("aten::copy_", 50, 5, tid=2),
            span("_c10d_functional::wait_tensor", 60, 20),
            label("gloo:send", 80, 30),
            span("mine::dense", 85, 10),
            label("save_checkpoint", 120, 20),
            span("aten::clone", 121, 5),
        ],
    )
    assert names(trace, Kind.COMPUTE) == ["aten::linear", "aten::mm", "aten::mul", "mine::dense"]


def test_gloo_spans_are_paired_with_their_calls_in_order(tmp_path):
    calls = [span("c10d::allreduce_", ts, 1) for ts in (10, 20, 50, 70)]
    calls.append(span("c10d::_reduce_scatter_base_", 90, 1))
    # One ran before any recorded call, two were queued together, and the call at 50 lost its span.
    spans = [label("gloo:all_reduce", ts, 4, tid=2) for ts in (5, 25, 30, 72, 91)]
    trace = read_one(tmp_path, calls + spans)
    launches = trace.spans.launch_ns[trace.communications.span]
    assert launches.tolist() == [NO_TIME, 10_000, 20_000, 70_000, 90_000]


def test_a_merged_file_gives_a_trace_for_each_rank(tmp_path):
    events = [
        span("ProfilerStep#1", 0, 9 + rank, pid=50 - rank, args={"rank": rank}) for rank in (5, 2)
    ]
    events += [span("aten::mm", 1, 2, pid=45, args={"rank": 5}), span("aten::add", 4, 2, pid=45)]
    traces, _ = read_content(
        tmp_path, trace_text(events, distributedInfo={"rank": 0}), "rank0.json"
    )
    assert [(trace.rank, names(trace)) for trace in traces] == [
        (2, ["ProfilerStep#1"]),
        (5, ["ProfilerStep#1", "aten::mm", "aten::add"]),
    ]


def test_processes_merged_without_their_ranks_are_refused(tmp_path):
    with pytest.raises(InputError, match="several processes"):
        read_content(tmp_path, trace_text([span("ProfilerStep#1", 0, 9, pid=p) for p in (1, 2)]))


def test_an_nccl_job_without_gpu_activity_is_warned_about(tmp_path):
    text = trace_text([span("aten::mm", 0, 1)], distributedInfo={"backend": "nccl"})
    assert "no GPU activity" in read_content(tmp_path, text)[1][0]


def test_the_recorded_example():
    [trace], warnings = read_path(EXAMPLE / "rank-2.json.gz")
    steps = trace.spans.step[trace.spans.kind == Kind.STEP]
    assert (trace.rank, trace.world_size, warnings) == (2, 4, [])
    assert kinds(trace)[Kind.DATALOAD] == kinds(trace)[Kind.OPTIMIZER] == len(steps) > 5
    assert {row[:2] for row in communications(trace)} == {(Op.ALL_REDUCE, "0")}
    assert (trace.spans.launch_ns[trace.communications.span] != NO_TIME).all()


@pytest.mark.parametrize("seed", range(20))
def test_enclosing_agrees_with_a_search_of_every_span(seed):
    rng = np.random.default_rng(seed)
    start, duration = rng.integers(0, 40, (2, 60))
    thread = rng.integers(0, 3, 60).astype(np.int32)

    def innermost(query):
        middle = start[query] + duration[query] // 2
        around = [
            row
            for row in range(30)
            if thread[row] == thread[query] and 0 <= middle - start[row] <= duration[row]
        ]
        return max(around, key=lambda row: (start[row], -duration[row], row), default=-1)

    found = span_nesting.enclosing(np.arange(30), np.arange(30, 60), thread, start, duration)
    assert found.tolist() == [innermost(query) for query in range(30, 60)]


@pytest.mark.parametrize(("rows", "highest"), [(0, 1), (1, 1), (500, 4), (4096, 2**31)])
def test_distinct_pairs_agree_with_a_dictionary(rows, highest):
    first, second = np.random.default_rng(0).integers(-highest, highest, (2, rows), np.int32)
    given = list(zip(first.tolist(), second.tolist(), strict=True))
    pairs, number = distinct_pairs(first, second)
    assert pairs == list(dict.fromkeys(given))
    assert [pairs[index] for index in number] == given
