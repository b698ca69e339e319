"""Small jobs with a known answer, each built to lie between one threshold and its double.

They cover what neither the generator nor the random step tables reach. Times are in milliseconds.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.accuracy.edges import Times
from laggard.analysis.diagnosis.results import Diagnosis
from laggard.api.ingest import ingest
from laggard.lake import Lake, StoredJob
from laggard.report import wording

_EPOCH_NS = 1_780_000_000 * 10**9
_ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
# Any edit to this file gives its jobs new folders in a cache.
_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
Writer = Callable[[Path], None]


@dataclass(frozen=True)
class BorderlineJob:
    write: Writer
    verdict: str
    # In the report's words, so that they check the cause's entry too.
    findings: Collection[str]
    first_step: int | None
    note: str
    cost: float | None = None

    def stored(self, folder: Path) -> StoredJob:
        lake, files = Lake(folder / _VERSION / "lake"), folder / _VERSION / "files"
        if not lake.has_job("borderline"):
            files.mkdir(parents=True, exist_ok=True)
            self.write(files)
            ingest(files, job="borderline", lake=lake)
        return lake.job("borderline")

    def misses(self, diagnosis: Diagnosis) -> set[str]:
        starts = {finding.first_step for finding in diagnosis.findings}
        ranges = [finding.lost_fraction_range or [0, 0] for finding in diagnosis.findings]
        checks = {
            "verdict": diagnosis.verdict != self.verdict,
            "findings": set(map(wording.summary, diagnosis.findings)) != set(self.findings),
            "steps": self.first_step is not None and starts != {self.first_step},
            "range": self.cost and not any(low <= self.cost <= high for low, high in ranges),
            "note": self.note not in " ".join(diagnosis.coverage.warnings),
        }
        return {name for name, wrong in checks.items() if wrong}


BORDERLINE_JOBS: dict[str, BorderlineJob] = {}


def _expect(
    verdict: str,
    *findings: str,
    first_step: int | None = None,
    note: str = "",
    cost: float | None = None,
) -> Callable[[Writer], None]:
    """Adds a job, named after the function that writes its files."""

    def add(write: Writer) -> None:
        name = write.__name__.strip("_").replace("_", "-")
        BORDERLINE_JOBS[name] = BorderlineJob(write, verdict, findings, first_step, note, cost)

    return add


def _noisy(ms: float, steps: int, ranks: int, noise: float = 0.005) -> Times:
    return np.random.default_rng(0).normal(ms, ms * noise, (steps, ranks))


# Step tables


def _write_table(folder: Path, **parts: Times) -> None:
    own = np.sum(list(parts.values()), axis=0)
    length = np.broadcast_to(own.max(axis=1, keepdims=True) + 5, own.shape)
    times = parts | {"step": length, "wait": length - own}
    columns = {f"{name}_time_ms": values.ravel() for name, values in times.items()}
    step, rank = np.indices(own.shape).reshape(2, -1)
    pl.DataFrame({"step": step, "rank": rank, **columns}).write_csv(folder / "steps.csv")


@_expect("straggling", "rank 1: a slow worker (likely)", first_step=100)
def _hiccups_before_a_fault(folder: Path) -> None:
    """One of two ranks turns slow. Its two earlier hiccups may be chance, and are no part of it."""
    compute = _noisy(100, 200, 2)
    compute[100:, 1] += 20
    compute[[20, 32], 1] += 40
    _write_table(folder, compute=compute)


@_expect("straggling", "cause unknown (likely); no single rank is to blame", first_step=1)
def _long_slow_start(folder: Path) -> None:
    """All ranks are 50% slow in the first 150 of 1,000 steps, which is too long for warm-up.

    Only step 0 is put down to that.
    """
    compute = _noisy(100, 1000, 4)
    compute[:150] += 50
    _write_table(folder, compute=compute)


@_expect(
    "straggling", "rank 0: slow data loading", "ranks 2-5: a slow worker (likely)", first_step=0
)
def _slow_ranks_behind_a_loader(folder: Path) -> None:
    """Half of the ranks are 20% slow, more than their wait for rank 0's loader could explain."""
    compute, dataload = _noisy(100, 6, 8), _noisy(1, 6, 8)
    compute[:, 2:6] += 20
    dataload[:, 0] += 65
    _write_table(folder, compute=compute, dataload=dataload)


@_expect("inconclusive", note="no known cause")
def _stalls_without_a_pattern(folder: Path) -> None:
    """Six stalls of all sizes hit six ranks in 16 steps. No rank is to blame, but time is lost."""
    compute = _noisy(100, 16, 8)
    compute[[2, 3, 7, 9, 13, 14], [5, 0, 3, 6, 1, 4]] += [70, 200, 50, 140, 55, 60]
    _write_table(folder, compute=compute)


@_expect("straggling", "rank 3: slow data loading")
def _one_loader_stalls_far_more(folder: Path) -> None:
    """Every loader stalls in 3 of 400 steps, but that of rank 3 in 24, which is no bad luck."""
    compute, dataload = _noisy(100, 400, 4), _noisy(1, 400, 4)
    ranks = np.repeat(np.arange(4), [3, 3, 3, 24])
    dataload[np.random.default_rng(0).choice(400, len(ranks), replace=False), ranks] += 80
    _write_table(folder, compute=compute, dataload=dataload)


# Megatron's straggler detector


def _write_detector_log(
    folder: Path, forward: Times, stages: int | None = 1, clocks: Sequence[int] = (1980,) * 16
) -> None:
    """The log has 16 ranks in tensor-parallel pairs. If `stages` is None, it does not say so."""
    lines = [
        f"using world size: 16, data-parallel size: {8 // stages}, context-parallel size: 1, "
        f"tensor-model-parallel size: 2, pipeline-model-parallel size: {stages}"
        if stages
        else ""
    ]
    for report, times in enumerate(forward):
        fields = [
            f"{end}{name}/Rnk: {values[rank]:.2f}{unit}/{rank}"
            for name, values, unit in (("Rtt", times, "ms"), ("Clk", np.array(clocks), "MHz"))
            for end, rank in (("Mn", values.argmin()), ("Mx", values.argmax()))
        ]
        lines.append(f"[2026-01-01 00:{report:02}:00] | {' | '.join(fields)} |")
    (folder / "train.log").write_text("\n".join(lines) + "\n")


@_expect("straggling", "ranks 6-7: a slow worker (likely)")
def _seven_detector_reports(folder: Path) -> None:
    """One pair is 25% slower in each of seven reports, which is enough to name it."""
    forward = _noisy(1000, 7, 16)
    forward[:, 6:8] *= 1.25
    _write_detector_log(folder, forward)


@_expect("straggling", "ranks 14-15: a slow worker (likely)")
def _throttled_in_a_pipeline(folder: Path) -> None:
    """A pair is 10% slower, and one of its clocks is 9% down. So it is no heavy stage."""
    forward = _noisy(1000, 20, 16)
    forward[:, 14:] *= 1.1
    _write_detector_log(folder, forward, stages=2, clocks=[1980] * 15 + [1800])


@_expect("straggling", "ranks 8-15: a slow worker (likely)")
def _slow_group_of_unknown_size(folder: Path) -> None:
    """The log has lost its settings, and the slowest rank is always on the second node."""
    forward = _noisy(1000, 50, 16)
    forward[:, 8:] *= 1.25
    _write_detector_log(folder, forward, stages=None)


# Profiler traces


@dataclass(frozen=True)
class _Kernel:
    name: str
    # Both are [step, rank], unless the tokens never change.
    ms: Times
    tokens: Times | int = 4096


def _spans(
    kernels: Sequence[_Kernel], rank: int, transfer_ms: float
) -> Iterator[tuple[int, list[tuple[str, int, int, int]]]]:
    """Each step's kernels, which end in an all-reduce: name, tokens, start and end in ns."""
    slowest = np.sum([kernel.ms for kernel in kernels], axis=0).max(axis=1)
    starts = np.append(0, np.cumsum(slowest + transfer_ms)) * 1e6
    for step in range(len(slowest)):
        spans, at = [], int(starts[step])
        for kernel in kernels:
            tokens = int(np.broadcast_to(kernel.tokens, kernel.ms.shape)[step, rank])
            spans.append((kernel.name, tokens, at, at := at + int(kernel.ms[step, rank] * 1e6)))
        yield step, [*spans, (_ALL_REDUCE, 0, at, int(starts[step + 1]))]


def _write_kineto(folder: Path, kernels: Sequence[_Kernel]) -> None:
    def event(category: str, name: str, start: int, ns: int, args: object, tid: int = 1) -> object:
        place = {"pid": 0 if category == "kernel" else 100, "tid": tid}
        times = {"ts": (_EPOCH_NS + start) // 1000, "dur": ns // 1000}
        return {"ph": "X", "cat": category, "name": name, **place, **times, "args": args}

    ranks = kernels[0].ms.shape[1]
    for rank in range(ranks):
        events: list[object] = []
        for step, spans in _spans(kernels, rank, transfer_ms=2):
            began, length = spans[0][2], spans[-1][3] - spans[0][2]
            events.append(event("user_annotation", f"ProfilerStep#{step}", began, length, {}))
            for index, (name, tokens, start, end) in enumerate(spans):
                called, link = began + 10_000 * index, {"correlation": len(events)}
                stream, shape = 7 if tokens else 20, {"Input Dims": [[tokens, 4096]]}
                on_gpu = link | {"device": 0, "stream": stream}
                events += [
                    event(
                        "cpu_op", "aten::mm" if tokens else "c10d::allreduce_", called, 8000, shape
                    ),
                    event("cuda_runtime", "cudaLaunchKernel", called, 4000, link),
                    event("kernel", name, start, end - start, on_gpu, stream),
                ]
        header = {"backend": "nccl", "rank": rank, "world_size": ranks}
        trace = {"schemaVersion": 1, "distributedInfo": header, "traceEvents": events}
        (folder / f"rank-{rank}.json").write_text(json.dumps(trace))


@_expect("straggling", "rank 2: a slow worker")
def _slow_gpu_with_few_equal_shapes(folder: Path) -> None:
    """Only 15% of the compute has equal shapes on all ranks, and shows that rank 2 is 30% slow."""
    pace = _noisy(1, 8, 4) * [1, 1, 1.3, 1]
    tokens = 4096.0 + np.random.default_rng(0).permutation(pace.size).reshape(pace.shape)
    fixed = [_Kernel(name, 5 * pace) for name in ("gemm_qkv", "gemm_out", "gemm_router")]
    _write_kineto(folder, [*fixed, _Kernel("gemm_mlp", 85 * pace * tokens / 4096, tokens)])


@_expect("straggling", "uneven sequence lengths; no single rank is to blame", cost=0.085)
def _uneven_input_to_one_encoder(folder: Path) -> None:
    """An image encoder is 35% of the compute, and its uneven input costs 8.5% of the time."""
    pace = _noisy(1, 12, 4)
    patches = np.random.default_rng(0).uniform(2000, 6000, pace.shape).round()
    text = [_Kernel(name, 32.5 * pace) for name in ("gemm_qkv", "gemm_mlp")]
    _write_kineto(folder, [_Kernel("gemm_vision", 35 * pace * patches / 4000, patches), *text])


_NSIGHT_TABLES = f"""
CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
INSERT INTO StringIds VALUES (1, '{_ALL_REDUCE}'), (2, 'cudaLaunchKernel'), (3, 'cudaGraphLaunch');
CREATE TABLE TARGET_INFO_SESSION_START_TIME AS SELECT {_EPOCH_NS} AS utcEpochNs;
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
    (start, end, globalPid, deviceId, streamId, correlationId, demangledName, gridX, gridY, gridZ);
CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE
    (start, end, globalPid, deviceId, streamId, correlationId, graphId);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
CREATE TABLE NVTX_EVENTS (start, end, eventType, globalTid, text, textId);
"""


@_expect("healthy")
def _brief_waits_outside_graphs(folder: Path) -> None:
    """Two well-matched GPUs meet after each CUDA graph, and wait there for 0.3% of a step."""
    graphs = [_Kernel("graph", _noisy(500, 10, 2, noise=0.001))]
    with closing(sqlite3.connect(folder / "report.sqlite")) as export, export:
        export.executescript(_NSIGHT_TABLES)
        for rank in range(2):
            process = 1 << 48 | (900 + rank) << 24
            for step, [(_, _, start, met), (_, _, _, end)] in _spans(graphs, rank, transfer_ms=1):
                thread, graph, kernel = process + 1, 2 * step + 1, 2 * step + 2
                for table, *row in (
                    ("NVTX_EVENTS", start, end, 59, thread, f"iteration {step}", None),
                    ("CUPTI_ACTIVITY_KIND_RUNTIME", start, start + 10, thread, graph, 3),
                    ("CUPTI_ACTIVITY_KIND_RUNTIME", start + 20, start + 30, thread, kernel, 2),
                    ("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", start, met, process, rank, 7, graph, 5),
                    ("CUPTI_ACTIVITY_KIND_KERNEL", met, end, process, rank, 9, kernel, 1, 8, 1, 1),
                ):
                    export.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)


# Op logs and flight recorder dumps


@_expect("straggling", "rank 1: a slow worker (likely)", note="off the recorded time")
def _op_log_with_gaps(folder: Path) -> None:
    """Rank 1 is 30% slow. The log leaves 7% of each step blank, which deserves a warning."""
    forward, gap, rows = _noisy(100, 12, 4) * [1, 1.3, 1, 1], 30, []
    for (step, rank), ms in np.ndenumerate(forward):
        done, end = 3 * ms + gap, 3 * forward[step].max() + gap + 5
        for optype, start, length in (
            ("forward-compute", 0, ms),
            ("backward-compute", ms + gap, 2 * ms),
            ("grads-reduce-scatter", done, end - done),
        ):
            rows.append((step, rank, rank, 0, optype, 0, start / 1e3, length / 1e3))
    columns = ["step", "rank", "dp_rank", "stage", "optype", "seq_id", "start_ts", "duration"]
    pl.DataFrame(rows, columns, orient="row").write_parquet(folder / "trace.parquet")
    (folder / "meta.yaml").write_text("dp_size: 4\npp_size: 1\ntp_size: 1\nworld_size: 4\n")


@_expect("hung", "rank 2: a hang (likely)")
def _missed_all_reduce(folder: Path) -> None:
    """Three ranks time out in an all-reduce that rank 2 never joins. The report must say "hang"."""
    for rank in range(4):
        entries = [
            {
                "record_id": seq,
                "process_group": ["0", "default_pg"],
                "collective_seq_id": seq,
                "profiling_name": "nccl:all_reduce",
                "time_created_ns": _EPOCH_NS + seq * 10**9,
                "state": "completed" if seq < 5 else "started",
                "retired": seq < 5,
            }
            for seq in range(1, 5 if rank == 2 else 6)
        ]
        groups = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2, 3]"}}
        dump = {"version": "2.4", "pg_config": groups, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}.json").write_text(json.dumps(dump))
