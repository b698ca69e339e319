"""Damaged input is read or refused, and never crashes. FUZZ_ROUNDS sets how long to try."""

import io
import os
import random
from contextlib import suppress

import polars as pl
import pytest

from laggard.api.ingest import ingest
from laggard.errors import InputError
from laggard.lake import Lake
from laggard.readers.tables.hosts import read_hosts
from support.step_jobs import step_rows

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "25"))
TABLE = step_rows(range(3), range(2), start=0, host=pl.lit("a"), stage=0, gc_time_ms=1.5, tokens=9)
DATED = TABLE.with_columns(timestamp=pl.format("2026-03-14 10:00:0{}.5+01:00", "step"))
TABLE.write_parquet(PARQUET := io.BytesIO(), compression="uncompressed")
LOG_LINES = [
    "iteration {n}/ 9 | elapsed time per iteration (ms): 1000.5 | world_size=8",
    "[rank-1/8] step: {n}  loss: 1.5  tps: 1,000  mfu: 1%",
    "[logging.py:96:log_dist] [Rank 0] step={n}, skipped=0",
    "DLL 2026-03-14 10:0{n}:00.5 - {n} x train_step_timing in s : 2.5 ",
]
SEEDS = {
    "csv": TABLE.write_csv(),
    "dated": DATED.write_csv(separator=";", decimal_comma=True, quote_style="always"),
    "jsonl": DATED.write_ndjson(),
    "json": TABLE.write_json(),
    "parquet": PARQUET.getvalue(),
    "hosts": "rank,host,gpu\n0,a,0\n1,b,1\n",
} | {
    f"log{number}": "".join(f"[2026-03-14 10:0{n}:00] {line.format(n=n)}\n" for n in range(1, 5))
    for number, line in enumerate(LOG_LINES)
}
SPLICES = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"#',-.019:;[\\]{|}\xff"),
    *(b"9" * 19, b"9" * 400, b"1e999", b"NaN", b"null", b"\\ud800", b"\x1b[", b"rank", b"^.*$"),
    *("\u0663".encode(), "\u2028".encode(), b"\xef\xbb\xbf", b"step,rank,step_time\n"),
]


def mutated(seed, rng):
    content = bytearray(seed.encode() if isinstance(seed, str) else seed)
    for _ in range(rng.randint(1, 4)):
        at, start = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        splice = rng.choice([rng.choice(SPLICES)] * 3 + [b"", content[start : start + 60]])
        keeps_length = content.startswith(b"PAR1")
        content[at : at + (len(splice) if keeps_length else rng.choice([0, 0, 1, 5]))] = splice
    return content[: rng.randrange(len(content) + 1)] if rng.random() < 0.1 else content


@pytest.mark.parametrize("kind", SEEDS)
def test_damage_is_read_or_refused(tmp_path, kind):
    path, lake, rng = tmp_path / "input", Lake(tmp_path / "lake"), random.Random(ROUNDS)
    for number in range(ROUNDS):
        path.write_bytes(mutated(SEEDS[kind], rng))
        with suppress(InputError):
            if kind == "hosts":
                assert all(rank >= 0 and host for rank, (host, _) in read_hosts(path).items())
            elif ingest(path, job=f"run{number // 2}", lake=lake).steps:
                job = lake.job(f"run{number // 2}")
                steps = job.read("steps")
                assert steps.select("step", "rank").is_unique().all()
                assert (steps["step_ns"] > 0).all() and (steps["work_ns"] >= 0).all()
                assert job.info.steps == steps["step"].n_unique()
