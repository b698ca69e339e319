import gzip
import json
import random

import pytest

from laggard.api.qualify import qualify
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.health.formats import read_node_test
from support.node_tests import HEADER, dcgm_diag, nccl_log, sweep_file, sweep_run

LOG = nccl_log(["a", "b"], 400)
NCCL_JSON = json.dumps(
    {
        "version": 1,
        "start_time": "2026-01-31 10:00:00",
        "args": ["/opt/build/all_gather_perf"],
        "env": ["TOKEN=hunter2"],
        "config": {
            "devices": [{"rank": r, "hostname": "a", "device_info": "H100"} for r in (0, 1)]
        },
        "results": [
            {"size": 1024, "count": 128, "type": "float", "redop": "none", "root": "    -1"}
            | {"out_of_place": {"time": 1.0, "alg_bw": 8.0, "bus_bw": 4.0, "nwrong": 0.0}}
            | {"in_place": {"time": 1.0, "alg_bw": 9.0, "bus_bw": 4.5, "nwrong": 3.0}}
        ],
    }
)


def read(path):
    context = ReadContext()
    return read_node_test(InputFile(path), context), context.warnings


def read_text(tmp_path, content):
    path = tmp_path / "result"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(path)


@pytest.mark.parametrize(
    ("name", "test", "ranks", "size", "rate"),
    [
        ("nccl-tests-old-layout/nccl_allgather.log", "all_gather", 8, 2**33, 223.39),
        ("nccl-tests-old-layout/nccl_allreduce.log", "all_reduce", 8, 2**33, 235.26),
        ("nccl-tests-old-layout/nccl_alltoall.log", "alltoall", 8, 2**33, 224.31),
        ("nccl-tests-old-layout/nccl_broadcast.log", "broadcast", 8, 2**33, 232.81),
        ("nccl-tests-old-layout/nccl_reduce.log", "reduce", 8, 2**33, 228.38),
        ("nccl-tests-old-layout/nccl_reducescatter.log", "reduce_scatter", 8, 2**33, 231.52),
        ("nccl-tests-new-layout/allreduce-1gpu-tail.log", "all_reduce", 1, 2**24, 1128.7),
        ("nccl-tests-new-layout/allreduce-mpirun-tagged.log", "all_reduce", 8, 2**29, 433.90),
        ("nccl-tests-new-layout/allreduce-srun-label-a.log", "all_reduce", 16, 2**30, 76.79),
        ("nccl-tests-new-layout/allreduce-srun-label-b.log", "all_reduce", 16, 2**30, 436.95),
        ("nccl-debug-logs/efa-2x8-a100-allreduce.log", "all_reduce", 16, 2**32, 43.81),
    ],
)
def test_real_logs_without_help_from_their_names(samples, tmp_path, name, test, ranks, size, rate):
    content = (samples / "telemetry" / name).read_bytes()
    (run,), warnings = read_text(tmp_path, content)
    assert (run.test, run.ranks, run.rates[size]) == (test, ranks, [rate])
    assert (run.error, run.complete, warnings) == (None, True, [])
    rows = [line for line in content.splitlines() if b" float " in line and line.split()[0] != b"0"]
    assert sum(map(len, run.rates.values())) == len(rows)


def test_both_layouts_of_dcgmi_diag(samples):
    folder = samples / "telemetry/other-constructed"
    old, new = (read(folder / f"dcgmi-diag-{era}.json")[0] for era in ("old", "v4"))
    assert [(r.test, r.status) for r in old] == [
        ("NVML Library", "pass"),
        ("Persistence Mode", "fail"),
        ("Environment Variables", "warn"),
    ]
    assert [(r.gpu, r.status, r.message) for r in new] == [
        (0, "pass", ""),
        (1, "fail", "Constructed warning text for GPU 1"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace("\n", "\r\n"),
        LOG.encode("utf-16"),
        gzip.compress(LOG.encode()),
        nccl_log(["a", "b"], 400, prefix=" 0: "),
        nccl_log(["a", "b"], 400, prefix="2026-01-31T10:00:00.1Z [1,0]<stdout>:"),
        "a:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P\n" * 3000 + LOG,
        LOG.replace("  0\n", "  0  2026-01-31 10:00:00\n").replace(
            "#wrong\n", "#wrong timestamp\n"
        ),
    ],
    ids=["crlf", "utf-16", "gzip", "srun", "kubectl", "long-preamble", "timestamps"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read_text(tmp_path, content) == read_text(tmp_path, LOG)


def test_columns_come_from_the_header(tmp_path):
    header = HEADER.replace("#wrong", "#wrong i_min i_max i_p99 i_cv%").replace("time", "cputime")
    row = "1024 256 float sum -1  9.0 1.5 2.5 0 7 8 9 1.2  9.0 3.5 4.5 0 7 8 9 1.2"
    (run,), _ = read_text(tmp_path, f"{header}\n{row}\n")
    assert (run.rates, run.error) == ({1024: [2.5]}, None)


def test_runs_appended_to_one_file_stay_apart(tmp_path):
    runs, _ = read_text(tmp_path, nccl_log(["a"], 400, end=False) + nccl_log(["b"], 300) * 2)
    assert [(run.hosts, run.complete) for run in runs] == [
        (("a",), False),
        (("b",), True),
        (("b",), True),
    ]


def test_a_cut_row_is_reported_and_not_misread(tmp_path):
    (run,), warnings = read_text(tmp_path, LOG[: LOG.rindex("400.00") + 2])
    assert (max(run.rates), run.complete) == (2**29, False)
    assert "skipped 1 cut or garbled" in warnings[0]


def test_the_json_of_nccl_tests(tmp_path):
    (run,), _ = read_text(tmp_path, NCCL_JSON)
    assert (run.test, run.hosts, run.rates) == ("all_gather", ("a",), {1024: [4.0]})
    assert run.error == "3 wrong values"
    assert "hunter2" not in repr(run)


@pytest.mark.parametrize("warnings", ["hot", ["hot"], [{"warning": "hot", "error_id": 7}]])
def test_dcgm_s_warnings_in_each_spelling_and_behind_a_banner(tmp_path, warnings):
    text = "Successfully ran diagnostic for group.\n" + dcgm_diag("FAIL", warnings=warnings)
    (result,), _ = read_text(tmp_path, text)
    assert (result.gpu, result.status, result.message) == (3, "fail", "hot")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (dcgm_diag("Fail")[:-30], "cut off"),
        ('{"DCGM Diagnostic": ' + "[" * 100_000, "nested too deeply"),
        ('{"laggard_sweep": 2, "unfinished": [], "runs": []}', "newer Laggard"),
        (sweep_file([sweep_run(["a"], [float("nan")])]), "rates"),
        ("", "is not a result"),
    ],
    ids=["cut", "deep", "newer", "nan", "empty"],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(InputError, match=cause):
        qualify(tmp_path / "bad")


@pytest.mark.parametrize(
    "text",
    [LOG, NCCL_JSON, dcgm_diag("Warn"), sweep_file([sweep_run(["a", "b"], [1, 2, 3, 4, 5])])],
    ids=["log", "json", "dcgm", "sweep"],
)
def test_damaged_files_give_a_verdict_or_an_input_error(tmp_path, text):
    chance, path = random.Random(0), tmp_path / "fuzzed"
    junk = ["", "-1", "0", "9" * 30, "1e999", "null", "[]", "{}", '"', "\n", "\0", "N/A", "é", " "]
    (tmp_path / "peer").write_text(text)
    outcomes = set()
    for _ in range(100):
        start = chance.randrange(len(text))
        path.write_text(text[:start] + chance.choice(junk) + text[start + chance.randrange(9) :])
        try:
            json.dumps(qualify([path, tmp_path / "peer"]).to_dict(), allow_nan=False)
            outcomes.add("verdict")
        except InputError:
            outcomes.add("refused")
    assert "verdict" in outcomes
