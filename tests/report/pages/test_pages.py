import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from laggard.analysis.overview.job import job_overview
from laggard.api.report import write_report
from laggard.api.synth import Layout, Recording, synth
from laggard.api.targets import resolve
from laggard.report.pages.job_page import job_page
from laggard.simulate.advice.ranking import advise
from laggard.simulate.advice.remedy import Facts
from support.browser import click, opened, trace
from support.cli import laggard
from support.diagnoses import diagnosis, finding
from support.step_jobs import store_matrix

EXAMPLE = Path(__file__).parents[3] / "data" / "gloo-slow-rank"
TABLE = Recording(kind="csv")
MARKUP = "</script><img src=x onerror=alert(1)>"


def test_the_example_names_its_culprit_first_and_clicks_lead_to_detail(browser, tmp_path):
    out = tmp_path / "job.html"
    assert laggard("report", EXAMPLE, "--out", out).status == 0
    verdict = laggard("diagnose", EXAMPLE, "--format", "json").json()
    with opened(browser, out) as page:
        assert page.inner_text("h1").startswith("Rank 2")
        assert page.inner_text(".marked a") == "rank 2"
        assert page.inner_text("#finding-1 code") == verdict["findings"][0]["sql"]
        for chart in ("lateness", "step-time", "recorded", "ideal", "whatif"):
            assert page.locator(f"#{chart} .main-svg").first.is_visible()
        assert "Goodput is" in page.inner_text("main")

        rank, step = trace(page, "lateness")["customdata"][1][0]
        click(page, "lateness", 0, 1)
        page.wait_for_selector(f"#rank-title:text-is('Rank {rank}')")
        assert (rank, page.input_value("#step-choice")) == (1, str(step))

        times = trace(page, "step-time")
        click(page, "step-time", times["x"][-1], times["y"][-1])
        page.wait_for_function(f"() => byId('step-choice').value === '{times['x'][-1]}'")
        page.click(".marked a")
        page.wait_for_selector("#rank-title:text-is('Rank 2, a culprit')")


def test_text_from_files_stays_text_on_a_dark_phone(browser, tmp_path):
    faults = ["slow_worker:ranks=5,size=0.5"]
    synth(tmp_path / "job", ranks=8, steps=12, layout=Layout(pipeline=2), faults=faults)
    hosts, out = tmp_path / "hosts.csv", tmp_path / "job.html"
    hosts.write_text("rank,host\n" + "".join(f"{rank},{MARKUP}{rank}\n" for rank in range(8)))
    run = laggard("report", tmp_path / "job", "--hosts", hosts, "--job", "<b>", "--out", out)
    assert run.status == 0, run.stderr
    with opened(browser, out, width=360, color_scheme="dark", has_touch=True) as page:
        assert f"{MARKUP}5" in page.inner_text("h1")
        assert page.title().startswith("<b> is straggling")
        page.tap(".marked a")
        page.wait_for_selector("#rank-history .main-svg")
        assert f"{MARKUP}5" in page.inner_text("#rank-facts")
        assert page.locator("img").count() == 0
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
        dark = page.evaluate("() => byId('recorded').layout.font.color")
        page.emulate_media(color_scheme="light")
        page.wait_for_function(f"() => byId('recorded').layout.font.color !== '{dark}'")


def test_a_wide_job_stays_small_and_shows_its_slow_rank_and_its_spike(browser, tmp_path):
    work = np.random.default_rng(0).normal(1e8, 1e6, (12, 16_384))
    work[:, 9_001] *= 1.2
    work[7, 15_000] *= 1.9
    job = store_matrix(tmp_path / "lake", work.round())
    told = diagnosis(finding(ranks=[9_001], first_step=0, last_step=11), steps=12)
    out = tmp_path / "job.html"
    out.write_bytes(job_page(job_overview(job, told, None), advise(job, told, Facts(), 0.03)))
    assert out.stat().st_size < 5e6
    with opened(browser, out, width=360) as page:
        cells = trace(page, "lateness")
        hot = np.array(cells["customdata"])[np.array(cells["z"]) > 10]
        assert sorted(hot.tolist()) == [*([9_001, step] for step in range(12)), [15_000, 7]]


@pytest.mark.parametrize("steps", [1, 30])
def test_a_job_with_nobody_to_blame_names_nobody(browser, tmp_path, steps):
    synth(tmp_path / "job", ranks=4, steps=steps, recording=TABLE)
    with opened(browser, write_report(tmp_path / "job", tmp_path / "job.html")) as page:
        assert page.text_content(".badge") == ("healthy" if steps > 1 else "inconclusive")
        assert page.locator(".marked").count() == 0
        assert "order of the parts is assumed" in page.inner_text("#step-facts")


def test_the_culprits_telemetry_is_drawn_against_its_peers(browser, tmp_path):
    synth(tmp_path / "job", ranks=16, steps=300, faults=["slow_worker:ranks=11"], recording=TABLE)
    job = resolve(tmp_path / "job")
    samples = [
        (job.info.start_ns + second * 10**9, f"gpu-{rank // 8:04}", rank % 8, "sm_clock_mhz", clock)
        for second in range(0, 80, 5)
        for rank, clock in enumerate([1980.0] * 11 + [1400.0] + [1965.0] * 4)
    ]
    with job.lake.write_cluster() as writer:
        columns = ["time_ns", "host", "gpu", "metric", "value"]
        writer.append("telemetry", pl.DataFrame(samples, columns, orient="row"))
    with opened(browser, write_report(job, tmp_path / "job.html")) as page:
        assert "MHz" in page.text_content("#telemetry-0")
        median, culprit = (trace(page, "telemetry-0", index)["y"] for index in (2, 3))
        assert (set(median), set(culprit)) == ({1980}, {1400})
        assert "gpu-0001" in page.inner_text("#advice")


def test_a_step_that_the_job_lacks_is_refused(tmp_path):
    run = laggard("report", EXAMPLE, "--step", 999, "--out", tmp_path / "job.html")
    assert (run.status, "no step 999" in run.stderr) == (2, True)


def test_the_simulator_page_gives_the_commands_numbers(browser, tmp_path):
    out = tmp_path / "model.html"
    assert laggard("simulate", "barrier", "--gpus", 100, "--price", 2.5, "--html", out).status == 0
    moves = [
        {},
        {"gpus": 10, "slow_speed": 0.45, "load_ms": 120, "allreduce_ms": 15},
        {"slow_gpus": 0, "variability": 0.05, "compute_ms": 800},
        {"gpus": 15, "slow_gpus": 32, "slow_speed": 0.9, "variability": 0.3},
    ]
    with opened(browser, out) as page:
        assert "--gpus 100 " in page.inner_text("#command")
        for move in moves:
            for name, position in move.items():
                page.fill(f"#{name}-slider", str(position))
            command = shlex.split(page.inner_text("#command"))[1:]
            expected = laggard(*command, "--steps", 200_000, "--format", "json").json()
            figures = page.locator(".figure").all()
            shown = {f.get_attribute("id"): float(f.get_attribute("data-value")) for f in figures}
            close = 2e-3 if "variability" in move else 1e-9
            assert len(shown) == 6
            assert shown == pytest.approx({name: expected[name] for name in shown}, rel=close)
        assert expected["gpus"] == 2**15
        page.fill("#gpus", "4")
        assert "more slow GPUs" in page.inner_text("#problem")
        assert set(page.locator(".figure").all_inner_texts()) == {"\N{EN DASH}"}
        assert page.locator(".main-svg").count() == 0 and not page.inner_text("#command")
        page.fill("#gpus", "64")
        page.wait_for_selector("#timeline .main-svg")
        assert "--gpus 64 " in page.inner_text("#command")
