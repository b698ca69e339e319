"""`diagnose`, `goodput` and `step` on a job with telemetry beside it, as a user runs them."""

import pytest
from pytest import approx

from laggard.api.synth import Layout, synth
from support.cli import laggard
from support.telemetry import T0, save


def run_files(folder):
    """Four ranks on two hosts. From step 20, rank 3 throttles and computes 12 s in place of 8."""
    steps, readings, clock = [], [], T0
    for step in range(40):
        late = 12 if step >= 20 else 8
        for rank in range(4):
            host, gpu, compute = f"n{rank // 2}", rank % 2, late if rank == 3 else 8
            steps.append(
                f"{step},{rank},{late + 2},{compute},{late + 2 - compute},{clock},{host},{gpu}"
            )
            hot = compute > 8
            values = {"SM_CLOCK": 1300 if hot else 1980, "CLOCKS_EVENT_REASONS": 32 * hot}
            values |= {"GPU_UTIL": 99, "POWER_USAGE": 600, "PCIE_REPLAY_COUNTER": 3}
            labels = f'{{gpu="{gpu}",Hostname="{host}.example.org"}}'
            readings += [f"DCGM_FI_DEV_{n}{labels} {v} {clock + 5}000" for n, v in values.items()]
        clock += late + 2
    header = "step,rank,step_time,compute_time,wait_time,timestamp,host,gpu"
    save(folder, "\n".join([header, *steps, ""]), "steps.csv")
    save(folder, "\n".join([*readings, ""]), "dcgm.prom")
    allocation = f"7|COMPLETED|{T0 - 120}|{clock}|n[0-1]|gres/gpu=4"
    save(folder, f"JobID|State|Start|End|NodeList|AllocTRES\n{allocation}\n", "sacct.txt")
    xid = "2026-05-28T20:33:00Z n0 kernel: NVRM: Xid (PCI:0000:53:00): 13, \x07bell\n"
    save(folder, xid, "kernel.log")
    elsewhere = [
        f"{T0 + second},{host},{metric},{40 if second > 200 else 20}\n"
        for second in range(0, 500, 5)
        for host, metric in (("cdu-1", "coolant_c"), ("n9", "load_average"))
    ]
    save(folder, "time,host,metric,value\n" + "".join(elsewhere), "others.csv")


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder, lake = tmp_path_factory.mktemp("input"), tmp_path_factory.mktemp("lake")
    run_files(folder)
    assert laggard("ingest", folder, "--job", "run", "--lake", lake).status == 0
    return ("--lake", lake)


def test_the_diagnosis_gains_its_detail(lake):
    [found] = laggard("diagnose", "run", *lake, "--format", "json").json()["findings"]
    assert (found["ranks"], found["detail"]) == ([3], "thermal_throttle")
    assert "cooling of n1 GPU 1" in found["action"]


def test_goodput(lake):
    result = laggard("goodput", "run", *lake, "--price", "3", "--format", "json").json()
    seconds = {name: round(h * 3600) for name, h in result["gpu_hours"].items() if h > 1e-6}
    assert seconds == {"productive": 1280, "slow_worker": 320, "communication": 320, "startup": 480}
    assert result["allocated_gpu_hours"] == approx(2400 / 3600)
    assert (result["allocated_cost"], result["reported_utilization"]) == (approx(2), approx(0.99))
    assert result["energy_kwh"] == approx(4 * 0.6 * 475 / 3600)

    text = laggard("goodput", "run", *lake).stdout
    assert "53.3% of the 0.667 GPU-hours allocated by slurm" in text and "cost" not in text.lower()
    assert laggard("goodput", "run", *lake, "--format", "csv").stdout.startswith("kind,gpu_hours")


def test_a_step_of_a_step_table(lake):
    story = laggard("step", "run", 32, *lake, "--format", "json").json()
    assert (story["step_ns"], story["normal_step_ns"], story["slowest_rank"]) == (14e9, 10e9, 3)
    assert {link["rank"] for link in story["critical_path"]} == {3}
    [wait] = story["waits"]
    assert (wait["late_rank"], wait["waiting_ranks"], wait["wait_ns"]) == (3, [0, 1, 2], 4e9)
    readings = {
        r["metric"]: (r["value"], r["normal"], r["peer_median"]) for r in story["telemetry"]
    }
    assert readings["sm_clock_mhz"] == (1300, 1980, 1980)
    assert readings["pcie_replays_per_s"] == (0, 0, 0)
    assert readings["coolant_c"] == (40, 20, 40) and "load_average" not in readings
    assert [(e["offset_ns"], e["host"], e["code"]) for e in story["events"]] == [(12e9, "n0", 13)]

    text = laggard("step", "run", 32, *lake).stdout
    assert "1.40x normal" in text and "Rank 3 on n1 worked 4.00 s longer" in text
    assert "bell" in text and "\x07" not in text


def test_a_step_that_was_not_recorded(lake):
    run = laggard("step", "run", 99, *lake)
    assert run.status == 1 and "has no step 99; it recorded 40 from 0 to 39" in run.stderr


def test_a_step_of_a_trace_follows_the_wait_to_its_source(tmp_path):
    faults = ["slow_worker:ranks=3,size=0.5,first_step=4"]
    synth(tmp_path / "run", ranks=8, steps=8, layout=Layout(tensor=2), faults=faults)
    story = laggard("step", tmp_path / "run", 6, "--format", "json").json()
    late = {(wait["late_rank"], tuple(wait["waiting_ranks"])) for wait in story["waits"][:3]}
    assert (3, (2,)) in late and story["slowest_rank"] == 3
    own = sum(link["duration_ns"] for link in story["critical_path"] if link["rank"] == 3)
    assert own > 0.7 * story["step_ns"] and story["normal_step"] < 4
    assert "no evidence of health" in story["warnings"][0]


def test_an_op_log(samples):
    log = samples / "osdi25-whatif/ST/trace-ST.parquet"
    story = laggard("step", log, 23, "--format", "json").json()
    path_ns = sum(link["duration_ns"] for link in story["critical_path"])
    assert path_ns == approx(story["step_ns"], rel=0.05) and story["start_ns"] is None
    result = laggard("goodput", log, "--format", "json").json()
    # 8 GPUs for 32 steps of 2.2144 s.
    assert result["allocated_gpu_hours"] == approx(8 * 32 * 2.2144 / 3600, rel=1e-3)
    assert result["gpu_hours"]["stage_imbalance"] > 0.1 * result["allocated_gpu_hours"]


def test_a_node_test_is_pointed_to_qualify_and_spoils_no_job(tmp_path):
    diag = save(tmp_path, '{"DCGM Diagnostic": {"test_categories": []}}', "diag.json")
    alone = laggard("ingest", diag)
    assert alone.status == 1 and "which `laggard qualify` reads" in alone.stderr
    steps = save(tmp_path, "step,rank,step_time\n1,0,1\n", "steps.csv")
    both = laggard("ingest", diag, steps, "--job", "run")
    assert both.status == 0 and "which `laggard qualify` reads" in both.stderr
