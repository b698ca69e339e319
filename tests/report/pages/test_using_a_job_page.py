"""A reader acts on a job's file, and what is then drawn is held against the lake."""

import dataclasses
import re
import shlex

import numpy as np
import polars as pl
import pytest

from laggard.analysis.diagnosis.results import Failure, Frame, Operator
from laggard.analysis.overview.job import job_overview, timelines_of
from laggard.api.report import write_report
from laggard.api.synth import Recording, synth
from laggard.api.targets import resolve
from laggard.report.pages.job_page import job_page
from laggard.simulate.advice.ranking import advise
from laggard.simulate.advice.remedy import Facts
from laggard.units import percent
from support.browser import PHONE, drag, heat_cells, opened, place_of, timeline_totals
from support.cli import laggard
from support.diagnoses import diagnosis, finding
from support.step_jobs import store_matrix


@pytest.fixture(scope="module")
def late_from_30(tmp_path_factory):
    """100 ranks and 60 steps of about 1 s. Rank 41 is 240 ms late from step 30."""
    folder = tmp_path_factory.mktemp("late")
    work = np.random.default_rng(0).normal(0.9, 0.002, (60, 100))
    work[30:, 41] += 0.24
    step = work.max(axis=1, keepdims=True) + 0.1
    steps, ranks = np.indices(work.shape).reshape(2, -1)
    times = {"step_time": step.repeat(100), "wait_time": (step - work).ravel()}
    table = pl.DataFrame({"step": steps, "rank": ranks, **times, "compute_time": work.ravel()})
    table.write_csv(folder / "steps.csv")
    job = resolve(folder / "steps.csv", job="-it's late", lake=folder / "a lake")
    return job, write_report(job, folder / "job.html")


def lateness_in(job):
    late = (pl.col("work_ns") - pl.col("work_ns").median().over("step")) / 1e6
    return {(r, s): ms for r, s, ms in job.read("steps").select("rank", "step", late).rows()}


def assert_timeline_is_of(page, job, step):
    rows = job.read("steps", steps=(step, step)).rows_by_key("rank", named=True, unique=True)
    totals = timeline_totals(page)
    for rank, parts in totals.items():
        assert sum(parts.values()) == pytest.approx(rows[rank]["step_ns"] / 1e6, abs=0.1)
        assert parts["compute"] == pytest.approx(rows[rank]["compute_ns"] / 1e6, abs=0.1)
    facts = page.inner_text("#step-facts")
    assert f"It took {rows[0]['step_ns'] / 1e9:.2f} s" in facts
    assert int(re.search(r"Rank (\d+) was the latest", facts)[1]) in totals


def test_choosing_a_step_draws_that_step_and_a_missing_one_can_be_made(
    browser, late_from_30, tmp_path, monkeypatch
):
    job, path = late_from_30
    with opened(browser, path) as page:
        held = [int(text) for text in page.locator("#step-choice option").all_inner_texts()]
        for step in (held[0], held[-1]):
            page.select_option("#step-choice", str(step))
            page.wait_for_function(f"() => shownStep === {step}")
            assert_timeline_is_of(page, job, step)
        page.goto(f"{path.as_uri()}#step-3")
        page.wait_for_selector("#step-missing")
        assert not page.is_visible("#recorded")
        command = shlex.split(page.inner_text("#step-command"))
    monkeypatch.chdir(tmp_path)
    run = laggard(*command[1:])
    assert run.status == 0, run.stderr
    with opened(browser, tmp_path / "step-3.html") as page:
        assert_timeline_is_of(page, job, 3)


def test_zooms_show_the_lakes_values_and_a_double_click_undoes_them(browser, late_from_30):
    job, path = late_from_30
    truth = lateness_in(job)
    with opened(browser, path) as page:
        whole = heat_cells(page)
        drag(page, "lateness", (25, 18), (34, 23))
        page.wait_for_function("() => location.hash === '#steps-25-34+ranks-36-47'")
        cells = heat_cells(page)
        assert set(cells) == {(rank, step) for rank in range(36, 48) for step in range(25, 35)}
        assert cells == pytest.approx({cell: truth[cell] for cell in cells}, abs=0.05)
        page.mouse.dblclick(*place_of(page, "lateness", 2, 2))
        page.wait_for_function("() => byId('lateness').data[0].z.length === 50")
        assert heat_cells(page) == whole

        drag(page, "step-time", (27.6, 1100), (31.4, 1100))
        page.wait_for_function("() => byId('step-time').layout.xaxis.dtick === 1")
        assert page.locator("#step-time .xtick").all_text_contents() == ["28", "29", "30", "31"]

        span = "() => byId('recorded').layout.xaxis.range"
        before = page.evaluate(span)
        drag(page, "recorded", (200, 3), (500, 3))
        page.wait_for_function(f"() => ({span})()[1] < 600")
        place, scrolled = place_of(page, "recorded", 300, 3), page.evaluate("scrollY")
        page.mouse.move(*place)
        page.mouse.dblclick(*place)
        page.wait_for_function(f"() => ({span})()[1] > 600")
        page.wait_for_timeout(700)
        assert (page.evaluate(span), page.evaluate("scrollY")) == (before, scrolled)
        assert not page.is_visible("#rank")


def test_the_keyboard_alone_leads_from_the_heat_map_to_a_step(browser, late_from_30):
    job, path = late_from_30
    with opened(browser, path) as page:
        page.fill("#zoom [name=steps]", "40-44")
        page.fill("#zoom [name=ranks]", "41-42")
        page.keyboard.press("Enter")
        page.wait_for_function("() => byId('lateness').data[0].z.length === 2")
        page.focus("#lateness")
        for key in [*["ArrowLeft"] * 5, "ArrowRight"]:
            page.keyboard.press(key)
        late = lateness_in(job)[41, 41]
        assert f"rank 41, step 41: late by {late:.0f} ms" in page.inner_text("#lateness-readout")
        page.keyboard.press("Enter")
        page.wait_for_selector("#rank-title:text-is('Rank 41, a culprit')")
        assert page.input_value("#step-choice") == "41"


def test_a_tap_shows_a_bars_value_and_scrolls_nowhere(browser, late_from_30):
    job, path = late_from_30
    with opened(browser, path, **PHONE) as page:
        step = int(page.input_value("#step-choice"))
        page.locator("#recorded-readout").scroll_into_view_if_needed()
        place, scrolled = place_of(page, "recorded", 400, 0), page.evaluate("scrollY")
        page.touchscreen.tap(*place)
        compute = job.read("steps", steps=(step, step), ranks=[0])["compute_ns"][0] / 1e6
        page.wait_for_selector(f"#recorded-readout:has-text('Rank 0: compute, {compute:.0f} ms')")
        page.wait_for_timeout(700)
        assert page.evaluate("scrollY") == scrolled
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_every_timeline_draws_the_rank_that_its_caption_names(samples, tmp_path):
    job = resolve(samples / "osdi25-whatif" / "SE")
    page = job_overview(job, diagnosis(steps=job.info.steps))
    points = dict(page.charts.overview.points.select("step", "latest_rank").rows())
    assert len(page.timelines) > 10
    for timeline in page.timelines:
        assert timeline.ranks["rank"][0] == points[timeline.step]
        assert points[timeline.step] in timeline.segments["rank"]


def test_step_times_alone_are_drawn_as_unmeasured_with_no_heat_map(browser, tmp_path):
    rows = (f"0,{rank},1.5,0.2" for rank in range(3))
    (tmp_path / "t.csv").write_text("\n".join(["step,rank,step_time,dataload_time", *rows]))
    with opened(browser, write_report(tmp_path / "t.csv", tmp_path / "job.html")) as page:
        assert page.locator("#lateness").count() == 0
        assert "own time from its waiting" in page.inner_text("#no-lateness")
        assert "too few for percentiles" in page.inner_text("main")
        assert page.evaluate("byId('step-time').data.map((line) => line.name)") == ["step time"]
        assert timeline_totals(page)[1] == {"data loading": 200, "unmeasured": 1300}
    assert "Lateness" not in laggard("report", tmp_path / "t.csv").stdout


def test_a_compute_column_that_holds_the_wait_is_drawn_as_unmeasured(browser, tmp_path):
    hiding = Recording(kind="csv", compute_holds_wait=True)
    synth(tmp_path / "job", steps=40, faults=["data_loading:ranks=3"], recording=hiding)
    job = resolve(tmp_path / "job")
    with opened(browser, write_report(job, tmp_path / "job.html")) as page:
        parts = {name for rank in timeline_totals(page).values() for name in rank}
        assert parts == {"data loading", "unmeasured"}
        assert {rank for (rank, _), late in heat_cells(page).items() if late > 20} == {3}
        assert page.inner_text("#time-shares li").startswith("unmeasured")
        assert not any(word in page.inner_text("main") for word in ("productive", "own work"))
        hours = laggard("goodput", tmp_path / "job", "--format", "json").json()["gpu_hours"]
        section = page.inner_text("section:has(> h2:text('Where the GPU time went'))")
        assert "an unknown share" in section
        assert percent(hours["unmeasured"] / sum(hours.values())) in section


def test_a_step_whose_kernels_were_lost_is_not_drawn_as_idle(tmp_path):
    synth(tmp_path / "job", ranks=4, steps=9, recording=Recording(lost_kernel_ranks=[1]))
    job = resolve(tmp_path / "job")
    [timeline] = timelines_of(job, diagnosis(steps=9), [1], replay=False)
    drawn = set(timeline.segments.filter(rank=1)["activity"])
    assert "unmeasured" in drawn and "idle" not in drawn


def test_one_rank_gets_no_heat_map(tmp_path):
    rows = (f"{step},0,1.5,0.2" for step in range(20))
    (tmp_path / "t.csv").write_text("\n".join(["step,rank,step_time,wait_time", *rows]))
    page = laggard("report", tmp_path / "t.csv", "--out", "-").stdout
    assert "no peers to compare it with" in page and 'id="lateness"' not in page


def test_the_page_says_how_sure_it_is_and_names_the_code(browser, tmp_path):
    job = store_matrix(tmp_path / "lake", np.full((12, 4), 10**8))
    found = dataclasses.replace(
        finding(ranks=[2], first_step=0, last_step=11, lost_fraction=0.2),
        confidence="confirmed",
        lost_fraction_range=[0.18, 0.23],
        operators=[Operator(name="gemm<float>", ratio=4.0, extra_ns=12_000_000)],
        frames=[Frame(function="<lambda>", file="train.py", line=41, extra_ns=3_000_000)],
        drill=True,
    )
    told = diagnosis(found, steps=12)
    told = dataclasses.replace(
        told,
        lost_fraction=0.2,
        suspects=[finding(ranks=[3], lost_fraction=0.5)],
        failure=Failure(rank=1, host="node-1", error="killed by <signal> 9"),
        coverage=dataclasses.replace(told.coverage, unmeasured_fraction=0.07),
    )
    out = tmp_path / "job.html"
    out.write_bytes(job_page(job_overview(job, told), advise(job, told, Facts(), 0.03)))
    with opened(browser, out, **PHONE) as page:
        assert page.inner_text("#lost") == "20.0% of the time is lost"
        verdict = page.inner_text("#verdict")
        assert all(text in verdict for text in ("18.0% to 23.0%", "confirmed", "a drill"))
        assert page.inner_text("#unmeasured") == "7.0%"
        assert "node-1 failed first: killed by <signal> 9" in page.inner_text("#failure")
        cells = page.locator("#finding-1 td").all_inner_texts()
        assert cells[:2] + cells[3:] == [
            "gemm<float>",
            "12.0 ms",
            "<lambda>",
            "train.py:41",
            "3.00 ms",
        ]
        assert "rank 3" in page.inner_text("#suspect-1 h2").lower()
