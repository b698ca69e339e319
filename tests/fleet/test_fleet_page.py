"""The fleet's page in real Chromium."""

from support.browser import chromium, opened
from support.fleets import DAY

MARKUP = "</script><img src=x onerror=alert(1)>"


def test_the_page_shows_the_fleet_and_leads_to_its_jobs(site, tmp_path):
    site.run(ago=9 * DAY)
    site.run(["a", MARKUP], slow={3: 0.3}, job=f"../{MARKUP}#?%41")
    site.run([MARKUP, "a"], slow={0: 0.1})
    site.damage(site.run())
    path = tmp_path / "www" / "week #1.html"
    assert site.cli("fleet", "--html", path, "--top", 1).status == 0
    [job_page] = (tmp_path / "www" / "week #1-jobs").iterdir()
    with chromium() as browser, opened(browser, path, width=390) as page:
        assert page.inner_text("h1").startswith("Stragglers cost 16.")
        assert page.locator("#trend .bars .point").count() == 14
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.click("#nodes summary")
        assert MARKUP in page.inner_text("#nodes")
        assert "consecutive windows" in page.inner_text("#nodes")
        assert "replace now" in page.inner_text("#nodes")
        assert "_" not in page.inner_text("#nodes")
        assert "damaged" in page.inner_text("#broken")
        assert page.evaluate("document.querySelector('#jobs a').href") == job_page.as_uri()


def test_a_fleet_with_nothing_to_judge_has_a_page_too(site, tmp_path):
    assert site.cli("fleet", "--html", tmp_path / "fleet.html").status == 0
    assert "No job of this period could be judged" in (tmp_path / "fleet.html").read_text()
