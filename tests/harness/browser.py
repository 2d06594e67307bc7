"""Fixtures that open a page in real Chromium."""

import os
import shutil

import pytest

LAPTOP, PHONE = 1280, 390
_NAMES = ("chromium", "chromium-browser", "google-chrome")
_TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    """Start Chromium. Make any runs first: Playwright keeps an event loop running here."""
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    if not program:
        give_up("needs Chromium: run .ci/install-chromium, or name one in CHROMIUM")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        give_up("needs Playwright: pip install playwright")
    with sync_playwright() as playwright:
        # No name resolves, so neither a page nor the browser itself can leave the machine.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=program, args=flags, timeout=_TIMEOUT_MS)


@pytest.fixture
def visit(browser):
    """Open a file, and assert that every chart is drawn, with no error and no request."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(_TIMEOUT_MS)
    trouble = []

    def visit(path, width=LAPTOP, library=None):
        own = [each.as_uri() for each in (path, library) if each]
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url in own or trouble.append(sent.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        assert not trouble
        marks = ".js-line, .js-fill, .point"
        blank = page.locator("figure").filter(has_not=page.locator(marks))
        assert not blank.locator("h3").all_inner_texts()
        return page

    yield visit
    context.close()
    assert not trouble
