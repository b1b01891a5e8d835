"""Fixtures that open a page from a file:// URL in a headless browser.

By default, a test runs in Chromium and is skipped if that is not installed. With VECHECK_BROWSERS="chromium firefox" it
runs in each listed browser, and fails if one is missing.
"""

import os
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

BROWSER_EXECUTABLES = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox", "firefox-esr"),
}
DEFAULT_VIEWPORT = {"width": 1280, "height": 720}
REQUIRED_BROWSERS = os.environ.get("VECHECK_BROWSERS", "").split()


@pytest.fixture(scope="package", params=REQUIRED_BROWSERS or ["chromium"])
def new_page(request):
    executable = next(filter(None, map(shutil.which, BROWSER_EXECUTABLES[request.param])), None)
    if executable is None:
        (pytest.fail if REQUIRED_BROWSERS else pytest.skip)(f"{request.param} is not on the PATH")

    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:

        @cache
        def launch_browser(is_dark):
            if request.param == "chromium":
                return playwright.chromium.launch(executable_path=executable)
            preferences = {
                "layout.css.prefers-color-scheme.content-override": 0 if is_dark else 1,
                "browser.sessionhistory.max_total_viewers": 0,  # no back/forward cache, as in Playwright's Chromium
            }
            # This channel controls an unpatched Firefox over WebDriver BiDi.
            return playwright.firefox.launch(
                channel="moz-firefox", executable_path=executable, firefox_user_prefs=preferences
            )

        @cache  # a new context takes longer than most tests
        def create_page(locale, color_scheme):
            # Firefox reads the color scheme only at launch.
            browser = launch_browser(request.param == "firefox" and color_scheme == "dark")
            return browser.new_page(offline=True, locale=locale, color_scheme=color_scheme, viewport=DEFAULT_VIEWPORT)

        def open_blank_page(viewport=DEFAULT_VIEWPORT, locale="en-GB", color_scheme="light"):
            page = create_page(locale, color_scheme)
            if page.viewport_size != viewport:
                page.set_viewport_size(viewport)
            return page

        yield open_blank_page


@pytest.fixture
def open_page(new_page):
    """A function that opens a file offline. A script error, a dialog or a request for another URL fails the test.

    It takes a path and the options `viewport`, `locale` and `color_scheme`. Tests share pages, but no path.
    """
    unexpected_events = []
    listeners = ExitStack()
    allowed_url_prefixes = ["data:"]

    def record_error(error):
        unexpected_events.append(error)

    def record_dialog(dialog):
        unexpected_events.append(dialog)
        dialog.dismiss()

    def record_request(request):
        if not request.url.startswith(tuple(allowed_url_prefixes)):
            unexpected_events.append(request)

    def open_file(path, **options):
        page = new_page(**options)
        url = Path(path).resolve().as_uri()
        allowed_url_prefixes.append(url)
        for event, listener in (("pageerror", record_error), ("dialog", record_dialog), ("request", record_request)):
            page.on(event, listener)
            listeners.callback(page.remove_listener, event, listener)
        page.goto(url)
        return page

    with listeners:
        yield open_file
    assert unexpected_events == []
