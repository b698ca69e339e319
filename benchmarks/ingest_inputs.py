"""The tables and the folders of small files that the benchmarks of ingestion read."""

import gzip
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

START_S = 1_780_000_000
GPUS_PER_HOST = 8
DUMP_ENTRIES, LOG_LINES = 100, 100
SAMPLED = {
    "sm_clock_mhz": 1980,
    "gpu_temperature_c": 65,
    "power_w": 640,
    "gpu_utilization_percent": 97,
    "memory_used_mib": 70_000,
}
# The metrics that the DCGM exporter gives by default, among others.
SCRAPED = [
    *("SM_CLOCK", "MEM_CLOCK", "MEMORY_TEMP", "GPU_TEMP", "POWER_USAGE", "GPU_UTIL"),
    *("MEM_COPY_UTIL", "ENC_UTIL", "DEC_UTIL", "FB_FREE", "FB_USED", "PCIE_REPLAY_COUNTER"),
]


def step_table(steps: int, ranks: int) -> pl.DataFrame:
    """Times in seconds, to the microsecond."""
    work = np.random.default_rng(0).normal(0.3, 0.006, (steps, ranks))
    whole = work.max(axis=1, keepdims=True) + 0.05
    step, rank = np.divmod(np.arange(steps * ranks), ranks)
    times = {"step_time": np.repeat(whole, ranks), "wait_time": (whole - work).ravel()}
    return pl.DataFrame({"step": step, "rank": rank} | {n: t.round(6) for n, t in times.items()})


def telemetry_table(gpus: int, seconds: int) -> pl.DataFrame:
    """A reading a second of each metric and GPU, in the order of time."""
    second, series = np.divmod(np.arange(seconds * gpus * len(SAMPLED)), gpus * len(SAMPLED))
    gpu, metric = np.divmod(series, len(SAMPLED))
    noise = np.random.default_rng(0).integers(-2, 3, len(second))
    return pl.select(
        time_ns=pl.Series((START_S + second) * 10**9),
        host=pl.format("node-{}", pl.Series(gpu // GPUS_PER_HOST)),
        gpu=pl.Series(gpu % GPUS_PER_HOST, dtype=pl.Int32),
        metric=pl.Series(list(SAMPLED)).gather(metric),
        value=pl.Series(np.array(list(SAMPLED.values()), float)[metric] + noise),
    )


def write_dumps(folder: Path, ranks: int, absent: int) -> None:
    """Flight recorder pickles of a job in which one rank never entered the last collective."""

    def dump(queued: int) -> bytes:
        status = {"last_enqueued_collective": queued, "last_completed_collective": DUMP_ENTRIES - 1}
        content = {
            "version": "2.4",
            "pg_config": {"0": {"name": "0", "desc": "default_pg", "ranks": str([*range(ranks)])}},
            "pg_status": {"0": status},
            "entries": [_entry(seq) for seq in range(1, queued + 1)],
        }
        return pickle.dumps(content, protocol=2)

    folder.mkdir()
    waiting = dump(DUMP_ENTRIES)
    for rank in range(ranks):
        (folder / f"dump_{rank}").write_bytes(dump(DUMP_ENTRIES - 1) if rank == absent else waiting)


def _entry(seq: int) -> dict[str, Any]:
    done = seq < DUMP_ENTRIES
    return {
        "record_id": seq - 1,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "profiling_name": "nccl:all_reduce",
        "time_created_ns": (START_S + seq) * 10**9,
        "input_sizes": [[1024, 1024]],
        "input_dtypes": ["Float"],
        "output_sizes": [[1024, 1024]],
        "output_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": False,
    }


def write_inspector_logs(folder: Path, ranks: int) -> None:
    folder.mkdir()
    operation = {"coll": "AllReduce", "coll_msg_size_bytes": 2**27, "coll_exec_time_us": 12_900}
    operation |= {"coll_timing_source": "kernel_gpu", "coll_algobw_gbs": 10.4}
    header = {"id": "0x5a1c3e9b7d2f40", "rank": "RANK", "n_ranks": ranks}
    process = {"inspector_output_format_version": "v4.0", "hostname": "HOST", "pid": "RANK"}
    records = (
        {
            "header": header,
            "metadata": process | {"dump_timestamp_us": (START_S + sn) * 10**6},
            "coll_perf": operation | {"coll_sn": sn},
        }
        for sn in range(LOG_LINES)
    )
    log = "".join(f"{json.dumps(record)}\n" for record in records)
    for rank in range(ranks):
        host = f"node-{rank // GPUS_PER_HOST}"
        own = log.replace('"RANK"', str(rank)).replace("HOST", host)
        (folder / f"{host}-pid{rank}.log").write_text(own)


def write_scrapes(folder: Path, count: int, hosts: int = 50) -> None:
    """Scrapes of the DCGM exporter, each with its time in its name."""
    folder.mkdir()
    for scrape in range(count):
        turn, host = divmod(scrape, hosts)
        lines = []
        for metric in (f"DCGM_FI_DEV_{name}" for name in SCRAPED):
            lines += [f"# HELP {metric} A reading.", f"# TYPE {metric} gauge"]
            lines += [
                f'{metric}{{gpu="{gpu}",UUID="GPU-{host:08x}-69c4-b61d-e0bc-{gpu:012x}",'
                f'pci_bus_id="00000000:5{gpu}:00.0",device="nvidia{gpu}",'
                f'modelName="NVIDIA H100 80GB HBM3",Hostname="node-{host}"}} {30 + turn + gpu}'
                for gpu in range(GPUS_PER_HOST)
            ]
        (folder / f"node-{host}-{START_S + 30 * turn}.prom").write_text("\n".join(lines) + "\n")


def write_as_every_rank(sample: Path, folder: Path, ranks: int) -> int:
    """Copies of one rank's gzipped trace, each naming another rank. Returns the bytes of JSON."""
    folder.mkdir()
    text = gzip.decompress(sample.read_bytes())
    start = text.index(b'"rank": ', text.index(b'"distributedInfo"')) + len(b'"rank": ')
    for rank in range(ranks):
        own = b"%s%d%s" % (text[:start], rank, text[text.index(b",", start) :])
        (folder / f"rank-{rank}.json.gz").write_bytes(gzip.compress(own, compresslevel=6))
    return ranks * len(text)
