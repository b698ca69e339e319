from collections import Counter

import numpy as np
import polars as pl
import pytest

from laggard.analysis.series.bubbles import idle_time
from laggard.api.bubbles import bubble_gaps, bubbles
from laggard.api.synth import Layout, synth
from laggard.lake import Lake
from laggard.lake.info import JobInfo
from laggard.lake.step_files import write_steps
from support.cli import laggard

# What a span is, and the label of idle time under it, foremost first.
COVERS = {
    "compute": None,
    "memory": None,
    "all_reduce": "collective",
    "recv": "pipeline",
    "checkpoint": "checkpoint",
    "gc": "gc",
    "dataload": "data_loading",
    "optimizer": "optimizer",
    "operator": "nothing",
}


def store(folder, windows, spans):
    """Windows are (rank, step, start, length), and spans (rank, kind or op, start, length)."""
    steps = pl.DataFrame(windows, ["rank", "step", "start_ns", "step_ns"], orient="row")
    rows = pl.DataFrame(spans, ["rank", "kind", "start_ns", "duration_ns"], orient="row")
    rows = rows.with_columns(step=pl.col("start_ns") // 100)
    talks = pl.col("kind").is_in(["all_reduce", "recv"])
    with Lake(folder).write("run") as writer:
        write_steps(writer, steps.with_columns(work_ns="step_ns"))
        writer.append("events", rows.filter(~talks))
        writer.append("collectives", rows.filter(talks).rename({"kind": "op"}))
        writer.append("ranks", steps.select("rank").unique())
        writer.info = JobInfo("trace", 3, 3, steps["step"].n_unique())
    return Lake(folder).job("run")


def test_gaps_by_eye(tmp_path):
    spans = [
        (0, "dataload", 0, 12),
        (0, "compute", 10, 30),
        (0, "memory", 35, 15),
        (0, "all_reduce", 45, 25),
        (0, "compute", 80, 40),
    ]
    job = store(tmp_path, [(0, 0, 0, 100), (0, 1, 100, 50)], spans)
    gaps = pl.DataFrame(bubble_gaps(job)).select("step", "start_ns", "duration_ns", "label")
    assert gaps.rows() == [
        (0, 0, 10, "data_loading"),
        (0, 50, 30, "collective"),
        (1, 120, 30, "nothing"),
    ]
    assert bubbles(job, by="step")["idle_fraction"].to_list() == pytest.approx([0.4, 0.6])
    shares = dict(bubbles(job, by="label", steps=(0, 0)).select("label", "idle_fraction").rows())
    assert shares == pytest.approx({"collective": 0.2, "data_loading": 0.1, "nothing": 0.1})
    assert len(pl.DataFrame(bubble_gaps(job, shortest_ns=30))) == 2


@pytest.mark.parametrize(("seed", "batch"), [(0, 10**6), (1, 25), (2, 9), (3, 60)])
def test_labelled_time_matches_a_count_of_every_nanosecond(tmp_path, seed, batch):
    random = np.random.default_rng(seed).integers
    # Steps leave holes and overlap; spans cross their edges; rank 2 has no spans at all.
    windows = [(r, s, 100 * s + random(20), random(60, 130)) for r in range(3) for s in range(4)]
    kinds = list(COVERS)
    spans = [(random(2), kinds[random(9)], random(430), random(30)) for _ in range(90)]
    expected = Counter()
    for rank, step, start, length in windows:
        for now in range(start, start + length):
            live = {kind for r, kind, at, lasts in spans if r == rank and at <= now < at + lasts}
            if label := next((COVERS[kind] for kind in kinds if kind in live), "nothing"):
                expected[rank, step, label] += 1
    job = store(tmp_path, windows, spans)
    table = idle_time(job, ["rank", "step", "label"], events_per_batch=batch)
    found = table.select("rank", "step", "label", (pl.col("idle_s") * 1e9).round())
    assert {tuple(key): time for *key, time in found.rows()} == expected


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("ST", [0.6208, 0.6201, 0.6183, 0.3800]),
        ("AR", [0.4481, 0.5878, 0.5891, 0.5695]),
        ("SE", [0.5543, 0.3317]),
    ],
)
def test_idle_shares_of_the_published_jobs(samples, name, shares):
    folder = samples / "osdi25-whatif" / name
    rows = laggard("bubbles", folder, "--by", "stage", "--format", "json").json()
    assert [row["stage"] for row in rows] == list(range(len(shares)))
    assert [row["idle_fraction"] for row in rows] == pytest.approx(shares, abs=1e-4)
    phases = bubbles(folder, by=["stage", "phase"])
    assert set(phases["phase"]) == {"warm_up", "steady", "drain"}
    summed = phases.group_by("stage").agg(pl.sum("idle_fraction")).sort("stage")
    assert summed["idle_fraction"].to_list() == pytest.approx(shares, abs=1e-4)


def test_a_traced_pipeline_idles_in_warm_up_and_drain_as_its_schedule_says(tmp_path):
    synth(tmp_path / "job", ranks=4, steps=3, layout=Layout(pipeline=4, microbatches=8))
    stages = bubbles(tmp_path / "job")
    assert stages["unavoidable_fraction"].to_list() == pytest.approx([3 / 11] * 4)
    assert stages["idle_fraction"].to_list() == pytest.approx([3 / 11] * 4, abs=0.12)
    phases = bubbles(tmp_path / "job", by=["stage", "phase"])
    share = {(stage, phase): idle for stage, phase, idle, *_ in phases.rows()}
    assert share[3, "drain"] > share[0, "drain"]
    assert share[3, "warm_up"] + share[3, "drain"] > 4 * share.get((3, "steady"), 0)


def test_a_step_table_gives_what_its_columns_allow(tmp_path):
    table = tmp_path / "steps.csv"
    table.write_text("step,rank,step_time,compute_time,wait_time\n0,0,10,6,3\n0,1,10,9,1\n")
    rows = bubbles(table, by=["rank", "label"]).select("rank", "label", "idle_fraction").rows()
    assert rows == [(0, "collective", 0.3), (0, "nothing", 0.1), (1, "collective", 0.1)]
    for arguments, status, cause in [
        (["--by", "gap"], 1, "only step totals"),
        (["--by", "phase"], 1, "only step totals"),
        (["--by", "host"], 2, "choose among"),
        (["--steps", "5-9"], 2, "no such steps"),
    ]:
        run = laggard("bubbles", table, *arguments)
        assert (run.status, cause in run.stderr) == (status, True), run.stderr


def test_step_times_alone_are_not_read_as_never_idle(tmp_path):
    (tmp_path / "steps.csv").write_text("step,rank,step_time\n0,0,1\n0,1,1\n")
    run = laggard("bubbles", tmp_path / "steps.csv")
    assert (run.status, "compute_time" in run.stderr) == (1, True)
