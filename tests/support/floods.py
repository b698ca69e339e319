"""Tiny files that stand for a great deal, for each reader."""

import gzip
import io
import json
import pickle
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support import megatron_logs, ras_reports
from support.health_files import dump, entry, inspector_line
from support.node_tests import dcgm_diag, nccl_log
from support.telemetry_examples import EXAMPLES
from support.xplanes import field

# Enough for the limit on values, yet too little for the limit on decompression to apply.
FLOOD_BYTES = 20 * 2**20
SPAN = '{"ph":"X","cat":"kernel","name":"k","pid":0,"tid":7,"ts":1,"dur":5}'
# For each reader of text, a start that it recognises.
TEXTS = {
    "step table (CSV, TSV)": "step,rank,step_time\n0,0,1\n",
    "step table (JSON Lines)": '{"step":0,"rank":0,"step_time":1}\n',
    "training log": " iteration 1/ 500 | elapsed time per iteration (ms): 10.0 | lm loss: 1 |\n",
    "NCCL Inspector": inspector_line(0, "0x1", [0, 1], 1, 10, 0),
    "nvidia-smi CSV": EXAMPLES["nvidia-smi"],
    "time,host,metric,value table": EXAMPLES["table"],
    "Slurm sacct table": EXAMPLES["sacct"],
    "dcgmi dmon": EXAMPLES["dmon"],
    "Prometheus text": EXAMPLES["scrape"],
    "NCCL debug log": EXAMPLES["nccl"],
    "kernel log with Xid lines": EXAMPLES["kernel"],
    "node test (with laggard qualify)": nccl_log(["a"], 100),
    "NCCL RAS report": ras_reports.as_text(ras_reports.stuck_on(5)) + "#0-9 (9) MISMATCH\n",
    "Megatron timers": megatron_logs.with_timers(steps=2),
    "Megatron straggler reports": "MnRtt/Rnk: 900.00ms/0 | MxRtt/Rnk: 990.00ms/1\n",
    "py-spy dump": "Process 1: python train.py\nPython v3.11.7 (/usr/bin/python3)\n\n"
    'Thread 1 (idle): "MainThread"\n    wait (threading.py:331)\n    <module> (train.py:9)\n',
}
# For each reader of a whole JSON document, one with @ where a list's values go.
DOCUMENTS = {
    "kineto": f'{{"schemaVersion":1,"traceEvents":[{SPAN}],"deviceProperties":[@]}}',
    "chrome": f'{{"traceEvents":[{SPAN}],"other":[@]}}',
    "XLA JSON": f'{{"traceEvents":[{{"args":{{"name":"/host:CPU"}}}},{SPAN}],"other":[@]}}',
    "flight recorder": '{"version":"2.9","pg_config":{},"entries":[@]}',
    "step table (JSON Lines)": '[{"step":0,"rank":0,"step_time":1},@]',
    "Prometheus API reply": EXAMPLES["reply"].replace('"result": [', '"result": [@,'),
    "Slurm sacct JSON": EXAMPLES["sacct-json"][:-2] + ",@]}",
    "Kubernetes events or pods": EXAMPLES["kubernetes"][:-2] + ",@]}",
    "NCCL RAS report (JSON)": ras_reports.as_json(ras_reports.stuck_on(5))[:-3] + ',"other":[@]}',
    "InfiniteHBD fault trace": EXAMPLES["faults"][:-1] + ",@]",
    "node test (with laggard qualify)": dcgm_diag("Pass")[:-1] + ',"other":[@]}',
}


def flood(start, filler, end="", size=FLOOD_BYTES):
    return gzip.compress((start + filler * (size // len(filler)) + end).encode(), 1)


def flooded_document(reader, value="0", size=FLOOD_BYTES):
    start, end = DOCUMENTS[reader].split("@")
    return flood(start, f"{value},", value + end, size)


def wide_line(reader, size=FLOOD_BYTES):
    """Its last line comes again, and goes on with every kind of separator."""
    return flood(TEXTS[reader] + TEXTS[reader].splitlines()[-1], ",| 1", "\n", size)


def parquet(**columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, compression="zstd", store_schema=False)
    return content.getvalue()


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [value])


def op_log(rows, **changes):
    numbers = ("step", "dp_rank", "stage", "rank", "seq_id", "start_ts", "duration")
    columns = dict.fromkeys(numbers, np.zeros(rows, np.int8))
    return parquet(**columns | changes, optype=repeated("forward-compute", rows))


def trace_of(**distributed):
    header = json.dumps({"rank": 0, **distributed})
    return f'{{"distributedInfo":{header},"traceEvents":[{SPAN}]}}'.encode()


def repeated_dump_entries(count):
    return gzip.compress(
        pickle.dumps(dump([entry(1)], {"0": [0]}) | {"entries": [entry(1)] * count})
    )


def empty_xplane_events(count):
    line = field(2, "Stream #1") + field(4, b"") * count
    return gzip.compress(field(1, field(2, "/device:GPU:0") + field(3, line)), 1)


def repeated_tensorboard_scalar(count):
    def checked(data):
        crc = 2**32 - 1
        for byte in data:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        crc ^= 2**32 - 1
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def record(content):
        event = struct.pack("<Bd", 9, 1.7e9) + content
        return checked(struct.pack("<Q", len(event))) + checked(event)

    scalar = field(5, field(1, field(1, "iter_time") + struct.pack("<Bf", 21, 1)))
    return gzip.compress(record(field(3, "brain.Event:2")) + record(scalar) * count, 1)


def endless_nsight_export():
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE StringIds (id, value)")
        database.execute(f"CREATE VIEW CUPTI_ACTIVITY_KIND_KERNEL AS {endless}")
        return database.serialize()
