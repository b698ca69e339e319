"""A reader works the served pages in Chromium, and what is drawn is held against the lake."""

import re
from types import SimpleNamespace
from urllib.parse import quote

import polars as pl
import pytest

from laggard.api.ingest import ingest
from laggard.api.synth import Recording, synth
from laggard.lake import Lake
from laggard.units import duration, percent
from support.browser import (
    PHONE,
    chromium,
    click,
    drag,
    drawn,
    heat_cells,
    opened,
    place_of,
    timeline_totals,
    trace,
)
from support.served import running_job, server, server_process, until

MARKUP = "<img src=x onerror=alert(1)>"
ODD_JOB, ODD_HOST = f"../{MARKUP}#?%41", f"</script>{MARKUP}"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    root, lake = folder / "jobs", Lake(folder / "lake")
    table = Recording(kind="parquet")
    fault = "slow_worker:ranks=2741,size=0.4,first_step=10"
    synth(root / "wide", ranks=4096, steps=30, faults=[fault], recording=table)
    synth(root / "profiled", ranks=4, steps=8, faults=["slow_worker:ranks=2,size=0.2"])
    moved = Recording(kind="parquet", restart_step=20, replaced_ranks=[9])
    synth(root / "restarted", ranks=16, steps=40, recording=moved)
    synth(root / "step times", steps=20, recording=Recording(kind="parquet", columns=()))
    start_s = table.start_ns // 10**9
    readings = [
        (start_s + 5 * t, "gpu-0342", g, 1980 - 600 * (g == 5)) for t in range(3) for g in (4, 5)
    ]
    (root / "telemetry").mkdir()
    columns = ["time", "host", "gpu", "sm_clock_mhz"]
    pl.DataFrame(readings, columns, orient="row").write_csv(root / "telemetry" / "gpus.csv")
    running_job(folder / "odd").run(40, slow=[1], factor=1.1)
    (folder / "hosts.csv").write_text(f"rank,host\n1,{ODD_HOST}\n")
    ingest(folder / "odd", job=ODD_JOB, hosts=folder / "hosts.csv", lake=lake)
    with server(root, lake=lake) as client:
        until(client.jobs, lambda jobs: sum(bool(job["verdict"]) for job in jobs.values()) == 5)
        until(lambda: "mhz" in client.get("/hosts/gpu-0342?part=telemetry").text.lower())
        until(lambda: client.get(f"/hosts/{quote(ODD_HOST, safe='')}").status == 200)
        yield SimpleNamespace(client=client, url=client.url, lake=lake, root=root)


def listed(page):
    return page.locator("#jobs tbody td:first-child").all_inner_texts()


def follow(page, action):
    with page.expect_navigation():
        action()
    drawn(page)


def test_the_fleet_sorts_and_searches_with_scripts_and_without(browser, site):
    jobs = site.client.jobs()
    by_loss = sorted(jobs, key=lambda job: -(jobs[job]["lost_fraction"] or 0))[:3]
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(site.url)
        page.click("th >> text=Time lost")
        assert listed(page)[:3] == by_loss and listed(page)[-1] == "step times"
        assert percent(jobs[by_loss[0]]["lost_fraction"]) in page.inner_text("#jobs tbody tr")
        page.fill("[name=q]", "inconclusive")
        with page.expect_navigation():
            page.keyboard.press("Enter")
        assert listed(page) == ["step times"]
    with opened(browser, site.url, **PHONE) as page:
        assert sorted(listed(page)) == sorted(jobs)
        page.keyboard.press("/")
        page.keyboard.type("GPU-0342")
        page.wait_for_selector("#count:has-text('1 job')")
        assert (listed(page), page.url) == (["wide"], f"{site.url}/?q=GPU-0342")
        assert page.evaluate("document.activeElement.name") == "q"
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_from_a_heat_map_of_4096_ranks_down_to_a_step_and_its_host(browser, site):
    steps = site.lake.job("wide").read("steps")
    late = (pl.col("work_ns") - pl.col("work_ns").median().over("step")) / 1e6
    truth = {(r, s): ms for r, s, ms in steps.select("rank", "step", late).rows()}
    with opened(browser, f"{site.url}/jobs/wide") as page:
        hot = [cell for cell, ms in heat_cells(page).items() if ms > 60]
        assert {(2741, step) for step in range(10, 30)} <= set(hot)
        drag(page, "lateness", (8, 41), (13, 43))
        page.wait_for_function("() => byId('lateness').data[0].z[0].length === 6")
        page.fill("#zoom [name=ranks]", "2736-2743")
        page.keyboard.press("Enter")
        page.wait_for_function("() => byId('lateness').data[0].z.length === 8")
        cells = heat_cells(page)
        expected = {(r, s): truth[r, s] for r in range(2736, 2744) for s in range(8, 14)}
        assert cells == pytest.approx(expected, abs=0.01)
        assert page.url == f"{site.url}/jobs/wide?steps=8-13&ranks=2736-2743"
        follow(page, page.reload)
        assert heat_cells(page) == cells

        follow(page, lambda: click(page, "lateness", 4, 2))
        assert page.url == f"{site.url}/jobs/wide/steps/12?rank=2738"
        totals, rows = timeline_totals(page), steps.filter(step=12)
        assert {2738, 2741} <= set(totals)
        for rank, compute_ns in rows.filter(pl.col("rank").is_in(totals))[
            "rank", "compute_ns"
        ].rows():
            assert totals[rank]["compute"] == pytest.approx(compute_ns / 1e6, abs=0.01)
        assert f"Rank 2741 was the latest, by {duration(truth[2741, 12] * 1e6)}" in page.inner_text(
            "#step-facts"
        )
        assert page.get_attribute("[rel=next]", "href") == "/jobs/wide/steps/13?rank=2738"

        follow(page, lambda: page.click("#ranks >> text=gpu-0342"))
        assert page.inner_text("h1") == "gpu-0342"
        assert page.text_content("#drain-slurm").startswith("scontrol update NodeName=gpu-0342 ")
        assert "rank 2741" in page.inner_text("#jobs") and "wide" in page.inner_text("#history")
        lines = {line["name"]: set(line["y"]) for line in page.evaluate("byId('telemetry-0').data")}
        assert lines == {"GPU 4": {1980}, "GPU 5": {1380}}


def test_a_ranks_operators_are_those_of_the_lake_on_a_phone(browser, site):
    job = site.lake.job("profiled")
    each = job.read("kernels").group_by("name", "rank").agg(pl.sum("total_ns") / job.info.steps)
    with opened(browser, f"{site.url}/jobs/profiled", **PHONE) as page:
        page.touchscreen.tap(*place_of(page, "lateness", 3, 2))
        follow(page, lambda: page.tap("#lateness-readout >> text=open rank 2"))
        assert page.inner_text("h1") == "Rank 2, a culprit"
        name, _, here, peers, _ = page.locator("#operators tr:nth-child(2) td").all_inner_texts()
        times = dict(each.filter(name=name)["rank", "total_ns"].rows())
        assert (here, peers) == (duration(times.pop(2)), duration(sum(times.values()) / 3))
        assert len(trace(page, "rank-history")["y"]) == job.info.steps
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_names_stay_text_on_every_page(browser, site):
    with opened(browser, site.url) as page:
        for link in (ODD_JOB, "rank 1", ODD_HOST):
            follow(page, page.get_by_role("link", name=link, exact=True).first.click)
            assert ODD_HOST in page.inner_text("main")
            assert page.locator("img").count() == 0
        assert page.inner_text("h1") == ODD_HOST
        assert page.locator(".command").count() == 0


def test_attempts_show_which_host_ran_which_steps(site):
    get = site.client.get
    assert 'without <a href="/hosts/gpu-0001">' in get("/jobs/restarted").text
    before, after = (get(f"/jobs/restarted/steps/{step}").text for step in (19, 20))
    assert "spare-0001" not in before and "gpu-0001" in before
    assert "spare-0001" in after and "gpu-0001" not in after
    assert "for steps 0 to 19, then" in get("/jobs/restarted/ranks/9").text


def test_a_step_links_to_the_recorded_steps_beside_it(root):
    for name, steps in (("every", [3, 4, 5]), ("some", [3, 40, 500])):
        rows = (f"{step},{rank},1.0\n" for step in steps for rank in range(2))
        (root / name).mkdir()
        (root / name / "steps.csv").write_text("".join(["step,rank,step_time\n", *rows]))
    with server(root) as client:
        for name, (first, middle, last) in (("every", [3, 4, 5]), ("some", [3, 40, 500])):
            client.wait_for(name, steps=3, verdict="inconclusive")
            for step, beside in ((first, [middle]), (middle, [first, last]), (last, [middle])):
                page = client.get(f"/jobs/{name}/steps/{step}").text
                links = re.findall(r'rel="(?:prev|next)" href="[^"]*/(\d+)"', page)
                assert [*map(int, links)] == beside


def test_an_open_page_follows_its_job_and_says_when_the_server_has_gone(browser, root):
    job = running_job(root / "live").run(50)
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        with server(root) as client:
            client.wait_for("live", verdict="healthy")
            page.goto(f"{client.url}/jobs/live?ranks=2-5")
            drawn(page)
            page.click("#go-to-step input")
            page.keyboard.type("7")
            job.run(40, slow=[4], factor=1.4)
            page.wait_for_selector("h1:has-text('Rank 4')")
            page.wait_for_function("() => byId('lateness').data[0].z[0].length === 90")
            cells = heat_cells(page)
            assert {rank for rank, _ in cells} == {2, 3, 4, 5}
            assert {cell for cell, ms in cells.items() if ms > 200} == {
                (4, s) for s in range(50, 90)
            }
            assert "rank 4 late" in page.inner_text("#alert")
            assert page.evaluate("document.activeElement.value") == "7"
        page.evaluate("refresh()")
        assert "does not answer" in page.inner_text("#offline")


def test_the_demo_shows_a_fleet_and_leaves_nothing_behind(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with server_process(tmp_path / "log", "--demo") as (process, client):
        row = client.wait_for("llm-70b-pretrain", state="running", verdict="straggling")
        assert row["culprit_hosts"] == ["node-0011"]
        client.wait_for("bad-export", state="error")
        process.terminate()
        assert process.wait(60) == 0
    assert not list(scratch.glob("laggard-demo-*")) and not (tmp_path / "default-lake").exists()
