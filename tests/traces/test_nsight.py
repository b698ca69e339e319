import gzip
import random
import sqlite3
from contextlib import closing

import pytest

import laggard
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.spans import Kind, Op
from laggard.readers.traces.nsight import read_nsight
from support.chrome_events import communications, names, read_content, read_path

ORIGIN = 1_780_000_000_000_000_000
FIRST, SECOND = (1 << 48 | pid << 24 for pid in (900, 800))
# Both processes use correlation id 1.
EXPORT = f"""
CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'ncclDevKernel_SendRecv'), (3, 'cudaLaunchKernel'),
    (4, 'iteration 41'), (5, 'API_TOKEN=hunter2');
CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs);
INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES ({ORIGIN});
CREATE TABLE TARGET_INFO_SYSTEM_ENV (name, value);
INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('DeviceEnvironment', 'KEY=hunter2'), ('Hostname', 'n1');
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
    (start, end, globalPid, deviceId, streamId, correlationId, demangledName, gridX, gridY, gridZ);
INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (100, 150, {FIRST}, 0, 7, 1, 1, 4, 1, 1),
    (200, 260, {SECOND}, 1, 9, 1, 2, 8, 1, 1);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (12, 14, {FIRST + 900}, 1, 3),
    (32, 34, {SECOND + 800}, 1, 3);
CREATE TABLE NVTX_EVENTS (start, end, eventType, globalTid, text, textId);
INSERT INTO NVTX_EVENTS VALUES (0, 90, 59, {FIRST + 900}, NULL, 4),
    (10, 20, 59, {FIRST + 900}, 'aten::mm, seq = 3, op_id = 9, sizes = [[2, 3], []]', NULL),
    (30, 40, 59, {SECOND + 800}, 'nccl:all_to_all, op_id = 5', NULL),
    (50, NULL, 34, {SECOND + 800}, 'a mark', NULL), (60, NULL, 59, {SECOND + 800}, 'open', NULL);
"""


@pytest.fixture
def export(tmp_path):
    path = tmp_path / "input" / "report 50%?.sqlite"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"PRAGMA page_size = 512; PRAGMA journal_mode = WAL; {EXPORT}")
    return path


def test_each_process_is_a_trace(export):
    (first, second), [warning, numbering] = read_path(export)
    spans, compute = first.spans, first.spans.kind == Kind.COMPUTE
    assert names(first) == ["gemm", "cudaLaunchKernel", "iteration 41", "aten::mm"]
    assert spans.step[spans.kind == Kind.STEP].tolist() == [41]
    assert (spans.start_ns[compute], spans.launch_ns[compute]) == (ORIGIN + 100, ORIGIN + 12)
    assert first.strings[spans.shape[compute][0]] == "[[2,3],[]]"
    assert communications(second) == [(Op.ALL_TO_ALL, None, -1, -1, -1)]
    assert second.spans.launch_ns[second.communications.span] == ORIGIN + 32
    assert [(t.rank, t.rank_hint, t.gpu, t.host) for t in (first, second)] == [
        (None, 0, 0, "n1"),
        (None, 1, 1, "n1"),
    ]
    assert "1 span with no start or no end" in warning
    assert "numbered in order of GPU" in numbering


def test_the_input_is_untouched_and_its_environment_unread(export):
    before = export.read_bytes()
    assert "hunter2" not in repr(read_path(export))
    assert (list(export.parent.iterdir()), export.read_bytes()) == ([export], before)


def test_a_compressed_export(export, tmp_path):
    traces, _ = read_content(tmp_path, gzip.compress(export.read_bytes()), "report.sqlite.gz")
    assert [len(trace.spans.kind) for trace in traces] == [4, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL", "holds no kernel"),
        ("ALTER TABLE NVTX_EVENTS DROP COLUMN textId", "no such column"),
    ],
)
def test_an_unusable_export_is_refused(export, change, cause):
    with closing(sqlite3.connect(export)) as database:
        database.executescript(change)
    with pytest.raises(InputError, match=cause):
        read_path(export)


def test_fuzzed_exports_are_read_or_refused(export):
    whole, rng, outcomes = export.read_bytes(), random.Random(0), set()
    used = [at for at, byte in enumerate(whole) if byte]
    for _ in range(150):
        data = bytearray(whole)
        for at in rng.sample(used, 2):
            data[at] = rng.randrange(256)
        export.write_bytes(data)
        try:
            outcomes.add(bool(list(read_nsight(InputFile(export), ReadContext()))))
        except InputError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_a_graphs_replay_is_a_kernel_with_its_launch(export):
    with closing(sqlite3.connect(export)) as database:
        database.executescript(f"""
            CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE
                (start, end, globalPid, deviceId, streamId, correlationId, graphId);
            INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES (300, 900, {FIRST}, 0, 7, 2, 5);
            INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (40, 44, {FIRST + 900}, 2, 3);
        """)
    (first, _), warnings = read_path(export)
    assert names(first, Kind.COMPUTE) == ["gemm", "CUDA graph 5"]
    assert first.spans.launch_ns[first.spans.duration_ns == 600] == ORIGIN + 40
    assert any("--cuda-graph-trace=node" in text for text in warnings)


ONLY_GRAPHS = """
    UPDATE StringIds SET value = 'ncclDevKernel_AllReduce' WHERE id = 2;
    DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL;
    DELETE FROM CUPTI_ACTIVITY_KIND_RUNTIME;
    DELETE FROM NVTX_EVENTS;
    CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE
        (start, end, globalPid, deviceId, streamId, correlationId, graphId);
"""


@pytest.mark.parametrize(("spread_us", "verdict"), [(0, "inconclusive"), (1000, "healthy")])
def test_ranks_that_leave_their_graphs_together_met_inside_them(tmp_path, spread_us, verdict):
    folder, noise, step_ns = tmp_path / "job", random.Random(0), 200_000_000
    folder.mkdir()
    for rank in range(4):
        with closing(sqlite3.connect(folder / f"rank-{rank}.sqlite")) as database:
            database.executescript(f"{EXPORT}{ONLY_GRAPHS}")
            for step in range(12):
                start, end = step * step_ns, (step + 1) * step_ns
                left = end - 100_000 - noise.randint(0, spread_us) * 1000
                graph, reduction, thread = 2 * step + 1, 2 * step + 2, FIRST + 900
                database.executescript(f"""
                    INSERT INTO NVTX_EVENTS VALUES
                        ({start}, {end}, 59, {thread}, 'step {step}', NULL);
                    INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES
                        ({start + 10}, {start + 20}, {thread}, {graph}, 3),
                        ({start + 30}, {start + 40}, {thread}, {reduction}, 3);
                    INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES
                        ({start + 99}, {left}, {FIRST}, 0, 7, {graph}, 1);
                    INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES
                        ({left + 9}, {end - 9}, {FIRST}, 0, 9, {reduction}, 2, 1, 1, 1);
                """)
    assert laggard.diagnose(folder).verdict == verdict


def test_longer_graphs_beside_a_collective_are_not_taken_to_be_slowed_by_it(tmp_path):
    folder, ms, thread = tmp_path / "job", 10**6, FIRST + 900
    folder.mkdir()
    for rank in range(4):
        # Two short graphs, then a long one beside the first all-reduce, then the second.
        short, long = (26, 44) if rank == 2 else (20, 34)
        work = [(0, short), (short, 2 * short), (2 * short, 2 * short + long)]
        reductions = [(2 * short, 57), (2 * short + long, 101)]
        with closing(sqlite3.connect(folder / f"rank-{rank}.sqlite")) as database:
            database.executescript(f"{EXPORT}{ONLY_GRAPHS}")
            for step in range(12):
                at = step * 102 * ms
                database.execute(
                    "INSERT INTO NVTX_EVENTS VALUES (?, ?, 59, ?, ?, NULL)",
                    (at, at + 102 * ms, thread, f"step {step}"),
                )
                for place, (start, end) in enumerate(
                    [*work[:2], reductions[0], work[2], reductions[1]]
                ):
                    launch, times = 5 * step + place + 1, f"{at + start * ms + 99}, {at + end * ms}"
                    database.execute(
                        "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (?, ?, ?, ?, 3)",
                        (at + 10 * place + 1, at + 10 * place + 5, thread, launch),
                    )
                    row = f"GRAPH_TRACE VALUES ({times}, {FIRST}, 0, 7, {launch}, 1)"
                    if place in (2, 4):
                        row = f"KERNEL VALUES ({times}, {FIRST}, 0, 9, {launch}, 2, 1, 1, 1)"
                    database.execute(f"INSERT INTO CUPTI_ACTIVITY_KIND_{row}")
            database.commit()
    [found] = laggard.diagnose(folder).findings
    assert (found.ranks, found.lost_fraction) == ([2], pytest.approx(22 / 102, abs=0.01))
