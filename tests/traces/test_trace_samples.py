"""Real traces from many versions of several tools."""

import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal

import msgspec
import numpy as np
import pytest

from laggard.readers.files import InputFile
from laggard.readers.spans import NO_TIME, Kind, Op
from support.chrome_events import communications, kinds, read_path, timed_names


class Event(msgspec.Struct, gc=False):
    ph: str
    name: str
    ts: Decimal = Decimal(0)
    dur: Decimal = Decimal(0)


class Document(msgspec.Struct):
    traceEvents: list[Event]
    baseTimeNanoseconds: int = 0


def read(samples, pattern):
    [path] = (samples / "traces").glob(f"*/{pattern}*")
    return read_path(path)[0]


def test_every_kineto_span_is_read_once_to_the_nanosecond(samples):
    paths = sorted((samples / "traces").glob("kineto*/*.json*"))
    assert len(paths) == 36
    for path in paths:
        document = msgspec.json.decode(InputFile(path).read_bytes(), type=Document)
        base = document.baseTimeNanoseconds
        expected = Counter(
            (event.name, base + round(event.ts * 1000), round(event.dur * 1000))
            for event in document.traceEvents
            if event.ph == "X"
        )
        traces, warnings = read_path(path)
        assert Counter(row for trace in traces for row in timed_names(trace)) == expected, path
        assert [warning for warning in warnings if "no GPU activity" not in warning] == []


@pytest.mark.parametrize(
    ("pattern", "rank", "world_size", "gpu", "steps", "collectives"),
    [
        ("worker0.1623143089861", None, None, 0, 6, 0),
        ("control_rank3of8", 3, 8, 3, 6, 60),
        ("worker7_step_12", 7, 8, 7, 1, 8),
        ("sampled_rank-1", 1, 128, 1, 2, 10),
        ("gloo_rank34of300", 34, 300, None, 1, 10),
        ("inference_rank_1", 1, None, 0, 0, 0),
        ("ns_resolution", 0, 1, 0, 5, 0),
        ("mi250_rocm62", None, None, 2, 2, 0),
        ("rocm_vllm_graph", 0, 1, 2, 0, 0),
        ("b200", 0, 8, 0, 0, 74),
    ],
)
def test_facts_of_each_era(samples, pattern, rank, world_size, gpu, steps, collectives):
    [trace] = read(samples, pattern)
    assert (trace.rank, trace.world_size, trace.gpu) == (rank, world_size, gpu)
    assert (kinds(trace)[Kind.STEP], kinds(trace)[Kind.COMMUNICATION]) == (steps, collectives)


def test_the_longest_collective_of_the_two_rank_resnet(samples):
    [trace] = read(samples, "nccl_data")
    durations = trace.spans.duration_ns[trace.communications.span]
    assert len(durations) == 21
    assert communications(trace)[durations.argmax()] == (Op.ALL_REDUCE, "0", 2_049_000 * 4, -1, -1)
    assert (trace.groups[0].description, trace.groups[0].ranks) == ("default_pg", (0, 1))


def test_old_send_receive_kernels_are_all_to_alls(samples):
    [trace] = read(samples, "worker3_step_12")
    assert Counter(row[0] for row in communications(trace)) == {Op.ALL_TO_ALL: 5, Op.ALL_REDUCE: 3}


def test_kernels_without_a_launch(samples):
    [trace] = read(samples, "orphan_kernels")
    kernels = np.isin(trace.spans.kind, (Kind.COMPUTE, Kind.COMMUNICATION))
    assert (kernels.sum(), (trace.spans.launch_ns[kernels] == NO_TIME).sum()) == (6080, 705)


def test_in_the_merged_amd_job_rank_3_starts_every_collective_last(samples):
    traces = read(samples, "merged_nccl_only")
    assert [trace.rank for trace in traces] == [0, 1, 2, 3]
    starts = [np.sort(trace.spans.start_ns[trace.communications.span]) for trace in traces]
    assert np.argmax(starts, axis=0).tolist() == [3] * 21
    assert Counter(row[0] for row in communications(traces[0])) == {
        Op.BROADCAST: 6,
        Op.ALL_REDUCE: 15,
    }


def test_the_megatron_pipeline_of_begin_and_end_events(samples):
    traces = read(samples, "pp4-aggregated")
    assert [trace.rank_hint for trace in traces] == [0, 1, 2, 3]
    for trace in traces:
        assert kinds(trace) == {Kind.STEP: 20, Kind.COMPUTE: 1280}
        assert np.bincount(trace.spans.step).tolist() == [65] * 20
    assert ("forward", 1_144_000, 498_985_000) in timed_names(traces[0])


@pytest.mark.parametrize(
    ("name", "milliseconds"),
    [
        ("mfu_2gpu_before", [17.17, 8.23]),
        ("mfu_2gpu_after", [9.99, 23.75]),
        ("h100_2gpu_1s", [0, 0]),
    ],
)
def test_nsight_exports(samples, name, milliseconds):
    path = samples / "traces" / "nsys-nsysai-2gpu" / f"{name}.sqlite"
    traces, warnings = read_path(path)
    spent = [trace.spans.duration_ns[trace.communications.span].sum() / 1e6 for trace in traces]
    assert (spent, len(warnings)) == (pytest.approx(milliseconds, abs=0.005), 1)
    tables = [f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "RUNTIME")]
    tables.append("NVTX_EVENTS WHERE eventType IN (59, 60)")
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        rows = sum(database.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in tables)
    assert sum(len(trace.spans.kind) for trace in traces) == rows
