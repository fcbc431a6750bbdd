"""What the dashboard's tests share. Each of their modules loads it as a plugin. PYTEST_DONT_REWRITE"""

import pytest
from playwright.sync_api import expect

from benchmarks.service.requests import Api
from evoprune.service.storage.keys import Keys
from tests.browser import chromium, chromium_path, watched_page
from tests.support import needs

HTML = '<img src=x onerror=alert(1)></script><a href="x">b</a> &amp; %{x}'
LABEL = "<b>a</b> &lt;"
PLOTLY = "**/plotly.min.js"
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def chrome():
    """Not for the whole session, since Playwright holds the thread's event loop while it is open."""
    needs(chromium_path(), "Chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(chrome):
    """A page whose clock can be moved on. It draws no charts, which are slow, until `PLOTLY` is unrouted."""
    context = chrome.new_context(viewport={"width": 1200, "height": 800})
    context.clock.install()
    page, faults = watched_page(context)
    context.route(PLOTLY, lambda route: route.fulfill(body="Plotly = {react() {}, purge() {}}"))
    yield page
    context.close()
    assert faults == [], faults


@pytest.fixture
def idle(serving):
    """A server with no scheduler."""
    with serving(devices=()) as http:
        yield http


def visit(page, http, address=""):
    return page.goto(f"{http.base_url}/#/{address}")


def field(page, label):
    return page.get_by_label(label, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def poll_now(page):
    """Skips the pauses between polls."""
    page.clock.fast_forward(10_000)


def new_key(backends, owner):
    return Keys(backends.engine).create(owner)[1]


def enter_key(page, key):
    field(page, "API key").fill(key)
    page.keyboard.press("Enter")


def finished(http, spec):
    """Runs a job to its end, and gives its id."""
    return Api(http).wait(Api(http).submit(**spec))["id"]


def assert_fits_a_phone_in_the_dark(page):
    page.set_viewport_size({"width": 320, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 26)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
