"""Opens our pages in real Chromium, and works their charts as a reader does."""

import shutil
from contextlib import contextmanager
from urllib.parse import urljoin

import pytest

PHONE = {"width": 360, "height": 640, "has_touch": True, "is_mobile": True}
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=_QUIET)


@contextmanager
def opened(browser, place, *, width=1200, height=900, **settings):
    """A file or URL once it is drawn. A console error, dialog or outside request fails the test."""
    faults = []
    served = isinstance(place, str)
    address = place if served else place.as_uri()
    viewport = {"width": width, "height": height}
    with browser.new_context(viewport=viewport, offline=not served, **settings) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("console", lambda note: note.type == "error" and faults.append(note.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        own = (urljoin(address, "/") if served else address, "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.add_init_script("addEventListener('unhandledrejection', () => (window.failed = true))")
        page.goto(address)
        drawn(page)
        assert not faults
        yield page
    assert not faults


def drawn(page):
    page.wait_for_function("() => window.failed || document.body?.dataset.ready")


def trace(page, chart, index=0):
    return page.evaluate("([id, i]) => document.getElementById(id).data[i]", [chart, index])


def place_of(page, chart, x, y):
    """Where on the screen a point lies that is given in the chart's own coordinates."""
    page.locator(f"#{chart}").scroll_into_view_if_needed()
    script = """([id, x, y]) => {
        const node = document.getElementById(id), box = node.getBoundingClientRect();
        const { xaxis, yaxis } = node._fullLayout;
        return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
    }"""
    return page.evaluate(script, [chart, x, y])


def click(page, chart, x, y):
    place = place_of(page, chart, x, y)
    page.mouse.move(*place)
    page.wait_for_selector(f"#{chart} .hovertext")
    page.mouse.click(*place)


def drag(page, chart, start, end):
    start, end = place_of(page, chart, *start), place_of(page, chart, *end)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def heat_cells(page):
    """By rank and step, the heat map's lateness in milliseconds."""
    cells = trace(page, "lateness")
    scale = {"s": 1e3, "ms": 1, "µs": 1e-3}[cells["colorbar"]["title"]["text"][9:-1]]
    return {
        tuple(owner): late * scale
        for owners, line in zip(cells["customdata"], cells["z"], strict=True)
        for owner, late in zip(owners, line, strict=True)
    }


def timeline_totals(page, chart="recorded"):
    """By rank and activity, the milliseconds that a timeline's bars add up to."""
    title = page.evaluate("id => byId(id).layout.xaxis.title.text", chart)
    scale, totals = {"s": 1e3, "ms": 1, "µs": 1e-3}[title.split("(")[1][:-1]], {}
    for bars in page.evaluate("id => byId(id).data", chart):
        for rank, length in zip(bars["customdata"], bars["x"], strict=True):
            parts = totals.setdefault(rank, {})
            parts[bars["name"]] = parts.get(bars["name"], 0) + length * scale
    return totals
