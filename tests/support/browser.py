"""Opens our pages from files in real Chromium."""

import shutil
from contextlib import contextmanager

import pytest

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
def opened(browser, path, *, width=1200, height=900, **settings):
    """The page once it is drawn. Any console error, dialog or request fails the test."""
    faults = []
    viewport = {"width": width, "height": height}
    with browser.new_context(viewport=viewport, offline=True, **settings) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("console", lambda note: note.type == "error" and faults.append(note.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        own = (path.as_uri(), "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.add_init_script("addEventListener('unhandledrejection', () => (window.failed = true))")
        page.goto(path.as_uri())
        page.wait_for_function("() => window.failed || document.body.dataset.ready")
        assert not faults
        yield page
    assert not faults
