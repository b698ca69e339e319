import shutil
import subprocess
import sys

import polars as pl
import pytest

import laggard
from laggard.lake.snapshot import frame_schema
from support.fuzzing import outcomes
from support.ras_reports import as_json, stuck_on

WAITS = "all_reduce (torch/distributed/distributed_c10d.py:2806)"
LOADS = "_try_get_data (torch/utils/data/dataloader.py:1243)"
READS = "log_loss (train.py:70)"
JOB = """
import sys, time, torch, torch.distributed as dist
def fetch(token="hunter" + "2"):
    print(flush=True)
    time.sleep(600)
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
if rank == 1:
    fetch()
print(flush=True)
dist.all_reduce(torch.ones(1))
"""


def dump(pid, innermost):
    return (
        f"Process {pid}: python train.py --token hunter2\n    also (hunter2.py:1)\n"
        "Python v3.11.7 (/usr/bin/python3.11)\n\n"
        f'Thread 9{pid} (idle): "pin_memory"\n    wait (threading.py:331)\n'
        f'Thread {pid} (idle): "MainThread"\n    {innermost}\n'
        '        Locals:\n            key: "hunter2 (secret.py:3)"\n    <module> (train.py:90)\n'
    )


def diagnosed(tmp_path, files):
    for name, text in files.items():
        (tmp_path / "dumps" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "dumps" / name).write_text(text)
    return laggard.diagnose(tmp_path / "dumps")


def culprits(result):
    return result.verdict, [rank for finding in result.findings for rank in finding.ranks]


def by_rank(places, folder="."):
    return {f"{folder}/rank-{rank}.txt": dump(100 + rank, at) for rank, at in enumerate(places)}


def holds_no_secret(result):
    return "hunter2" not in repr(result) + repr(laggard.sql("FROM stack_dumps").rows())


@pytest.fixture(scope="module")
def real_dumps(tmp_path_factory):
    pytest.importorskip("torch")
    spy = shutil.which("py-spy") or pytest.skip("py-spy is not installed")
    folder = tmp_path_factory.mktemp("spied")
    (folder / "train.py").write_text(JOB)
    command = [sys.executable, folder / "train.py"]
    ranks = [
        subprocess.Popen([*command, str(rank), folder / "meet", "hunter2"], stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    dumps = {}
    try:
        assert all(rank.stdout.readline() for rank in ranks)
        for form, flags in (("text", ["--locals"]), ("json", ["--locals", "--json"])):
            for number, rank in enumerate(ranks):
                command = [spy, "dump", "--pid", str(rank.pid), *flags]
                # Rank 0 may need a moment to get from its print into the collective.
                for _ in range(50):
                    spied = subprocess.run(command, capture_output=True, text=True)
                    if number or "distributed_c10d" in spied.stdout:
                        break
                if "ermission" in spied.stderr:
                    pytest.skip("py-spy may not attach to other processes here")
                dumps[form, number] = spied.stdout
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    return dumps


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_real_hang(real_dumps, tmp_path, form):
    assert "hunter2" in real_dumps[form, 1]
    result = diagnosed(tmp_path, {f"rank-{rank}": real_dumps[form, rank] for rank in range(2)})
    assert culprits(result) == ("hung", [1]) and holds_no_secret(result)
    assert (result.findings[0].frames[0].function, result.findings[0].frames[0].line) == (
        "fetch",
        5,
    )


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([WAITS, WAITS, LOADS, WAITS], ("hung", [2])),
        pytest.param([READS] * 3 + [LOADS], ("hung", [3]), id="most wait in a read from the GPU"),
        pytest.param([WAITS, *[READS] * 3, LOADS], ("hung", [4]), id="they wait in two ways"),
        pytest.param([WAITS, *[LOADS] * 3], ("hung", []), id="the odd one only waits"),
        ([WAITS] * 4, ("hung", [])),
        ([f"forward (model.py:{line})" for line in range(1, 5)], ("inconclusive", [])),
        ([LOADS], ("inconclusive", [])),
    ],
)
def test_who_is_blamed(tmp_path, places, expected):
    result = diagnosed(tmp_path, by_rank(places))
    assert culprits(result) == expected and holds_no_secret(result)


@pytest.mark.parametrize(("later", "verdict"), [(WAITS, "hung"), (READS, "inconclusive")])
def test_a_second_dump_tells_a_hang_from_a_moving_job(tmp_path, later, verdict):
    files = by_rank([WAITS, WAITS, LOADS], "a") | by_rank([later, later, LOADS], "b")
    result = diagnosed(tmp_path, files)
    assert result.verdict == verdict and "one moment" not in " ".join(result.coverage.warnings)


@pytest.mark.parametrize("label", ["{}: ", "[rank{}]: ", "[1,{}]<stdout>:"])
def test_the_mixed_lines_of_a_launcher(tmp_path, label):
    dumps = [dump(100, at).splitlines() for at in (WAITS, LOADS, WAITS)]
    lines = [
        label.format(rank) + line
        for row in zip(*dumps, strict=True)
        for rank, line in enumerate(row)
    ]
    assert culprits(diagnosed(tmp_path, {"all.txt": "\n".join(lines) + "\n"})) == ("hung", [1])


def test_processes_without_ranks_are_named_by_file_and_id(tmp_path):
    helpers = dump(7, "_invoke_run (torch/distributed/elastic/agent/server/api.py:870)")
    helpers += dump(8, "_worker_loop (torch/utils/data/_utils/worker.py:305)")
    files = {
        "n1.txt": helpers + dump(11, WAITS) + dump(12, WAITS),
        "n2.txt": helpers + dump(11, WAITS) + dump(12, LOADS),
    }
    result = diagnosed(tmp_path, files)
    assert culprits(result) == ("hung", [3]) and "numbered" in " ".join(result.coverage.warnings)
    assert result.findings[0].evidence[-1].startswith("rank 3 is process 12 in ")


def test_ras_and_stacks_confirm_each_other(tmp_path):
    reports = {"ras.json": as_json(stuck_on(10), 0) + as_json(stuck_on(10), 1)}
    result = diagnosed(tmp_path, by_rank([WAITS] * 10 + [LOADS] + [WAITS] * 5) | reports)
    [found] = result.findings
    assert (found.ranks, found.confidence, found.frames[0].line) == ([10], "confirmed", 90)


@pytest.mark.parametrize(
    ("start", "verdict"), [(1_700_000_000, "hung"), (4_000_000_000, "healthy")]
)
def test_dumps_beside_a_step_table_count_unless_it_went_on(tmp_path, start, verdict):
    rows = [f"{s},{r},n{r},{start + s},1,0.1\n" for s in range(30) for r in range(3)]
    table = {"steps.csv": "step,rank,host,timestamp,step_time,wait_time\n" + "".join(rows)}
    result = diagnosed(tmp_path, by_rank([WAITS, LOADS, WAITS]) | table)
    assert result.verdict == verdict
    assert [found.hosts for found in result.findings] == [["n1"]] * (verdict == "hung")


@pytest.mark.parametrize("form", ["text", "json"])
def test_fuzzed_dumps_are_read_or_refused_and_quote_nothing(real_dumps, tmp_path, form):
    for reports, warnings in outcomes(tmp_path / "rank-1", real_dumps[form, 1].encode(), 150):
        pl.DataFrame(reports[0].rows, frame_schema("stack_dumps"))
        assert "hunter2" not in " ".join(warnings)
