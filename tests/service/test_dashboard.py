import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.backends import free_ports
from benchmarks.service.requests import Api
from evoprune import JobSpec
from evoprune.service.server import Server
from evoprune.service.settings import Settings
from evoprune.service.storage.keys import Keys
from tests.browser import chromium, chromium_path, watched_page
from tests.support import MODELS, needs, on_one_backend, quick, troubled

HTML = '<img src=x onerror=alert(1)></script><a href="x">b</a> &amp; %{x}'
LABEL = "<b>a</b> &lt;"
expect.set_options(timeout=90_000)


@pytest.fixture
def page():
    needs(chromium_path(), "Chromium")
    with chromium() as browser:
        page, faults = watched_page(browser, viewport={"width": 1200, "height": 800})
        yield page
        assert faults == []


def field(page, label):
    return page.get_by_label(label, exact=True)


def plotted(page, chart):
    return page.evaluate("chart => document.querySelector(`[data-chart=${chart}]`).data", chart)


def assert_fits_a_phone_in_the_dark(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 26)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@on_one_backend
def test_a_job_is_uploaded_watched_downloaded_and_built_at_another_point(page, http, backends, job, tmp_path):
    page.goto(str(http.base_url))
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    _, key = Keys(backends.engine).create("owner")
    for typed in ("wrong", key):
        field(page, "API key").fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_text("No jobs yet" if typed == key else "unknown or revoked")).to_be_visible()

    page.get_by_role("link", name="Prune your first model").press("Enter")
    field(page, "Python file").set_input_files(MODELS)
    field(page, "Function or class that builds it").fill("Troubled")
    field(page, "Weights").set_input_files(job["weights"])
    field(page, "Name (optional)").fill(HTML)
    field(page, "Budget").fill("-2")
    page.keyboard.press("Enter")
    expect(field(page, "Budget")).to_have_accessible_description(re.compile("is negative"))
    expect(field(page, "Validation data")).to_be_focused()

    field(page, "Budget").fill("2")
    field(page, "Validation data").set_input_files(job["data"])
    page.get_by_text("More settings").press("Enter")
    slow = {"trouble": "slow", "marker": str(tmp_path / "slow")}
    settings = {"model_args": json.dumps(slow), "groups": json.dumps({LABEL: "0.*"}), "classes": f"{LABEL},b,c,d"}
    for name, value in (settings | {"generations": "150", "distill_steps": "0"}).items():
        field(page, name).fill(value)
    page.get_by_role("button", name="Start pruning").click()

    expect(page.locator("[data-chart=members] .scatterlayer .trace")).to_have_count(4)
    early = len(plotted(page, "members")[0]["x"])
    page.wait_for_function(
        "early => document.querySelector('[data-chart=members]').data[0].x.length > early", arg=early
    )
    expect(page.locator("[data-chart=loss]")).to_contain_text("budget")
    expect(page.get_by_text("Best so far")).to_be_visible()
    (tmp_path / "slow.go").touch()

    expect(page.locator(".headline")).to_contain_text("held-out examples")
    expect(page.locator("h1")).to_have_text(f"{HTML} verified")
    for chart in ("rates", "classes"):
        expect(page.locator(f"[data-chart={chart}] .ytick", has_text=LABEL)).to_have_count(1)
    assert page.locator("main img, main a[href=x], main b").count() == 0
    with page.expect_download() as download:
        page.get_by_role("link", name="report.json").click()
    report = json.loads(Path(download.value.path()).read_text())
    assert plotted(page, "rates")[0]["x"] == [group["rate"] for group in report["groups"]]
    assert_fits_a_phone_in_the_dark(page)

    other = next(each for each in report["frontier"] if each["nonzero"] != report["size"]["pruned"]["nonzero"])
    page.get_by_role("button", name="Build the point").first.click()
    expect(page.locator("h1")).to_contain_text(f"{HTML} at ")
    expect(page.locator(".figures dd").first).to_have_text(f"{other['nonzero']:,}")
    page.get_by_role("button", name="Forget key").click()
    expect(field(page, "API key")).to_be_focused()


@on_one_backend
def test_jobs_wait_are_cancelled_fail_and_run_again(page, http, uploaded, tmp_path):
    api = Api(http)
    hanging = api.submit(**uploaded(http, **troubled("hang", marker=str(tmp_path / "busy"))), name=HTML)
    api.submit(**uploaded(http), exclude="nothing.*", name="second")
    page.goto(f"{http.base_url}/#/workers")
    expect(page.get_by_role("row", name="busy")).to_contain_text(HTML)
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.get_by_role("row", name="second")).to_contain_text("Waiting for 1 device")
    assert_fits_a_phone_in_the_dark(page)

    page.get_by_role("link", name=HTML).press("Enter")
    page.get_by_role("button", name="Cancel job").press("Enter")
    expect(page.get_by_text("This job was cancelled")).to_be_visible()
    assert http.get(f"/v1/jobs/{hanging}").json()["status"] == "cancelled"
    page.get_by_role("button", name="Delete").click()
    field(page, "Status").select_option("failed")
    page.get_by_role("link", name="second").click()
    expect(page.get_by_role("alert").last).to_contain_text("nothing.*")

    page.get_by_role("link", name="Run again with changes").click()
    expect(field(page, "exclude")).to_have_attribute("aria-invalid", "true")
    expect(page.get_by_text("valid.npz")).to_be_visible()
    assert_fits_a_phone_in_the_dark(page)
    field(page, "exclude").fill("4.*")
    page.keyboard.press("Enter")
    expect(page.get_by_role("group", name="Skipped layers")).to_contain_text("4.weight")
    with page.expect_download() as download:
        page.get_by_role("link", name="load.py").click()
    assert "def load_pruned" in Path(download.value.path()).read_text()
    again, failed = http.get("/v1/jobs").json()["data"]
    assert again["spec"] == failed["spec"] | {"exclude": ["4.*"]}
    page.goto(f"{http.base_url}/#/jobs/{hanging}")
    expect(page.get_by_text("Not found")).to_be_visible()


def test_the_list_pages_and_outlasts_an_outage(page, tmp_path):
    (port,) = free_ports(1)

    def server():
        return Server(tmp_path / "home", "127.0.0.1", port, False, Settings(), schedules=False)

    with server() as first:
        for number in range(25):
            first.backends.jobs("local").submit(JobSpec(name=f"n{number}", model="hf:a", data="d", target="2x"), [])
        answer = page.goto(first.url)
        assert "script-src 'self';" in answer.headers["content-security-policy"]
        expect(page.locator("tbody tr")).to_have_count(20)
        page.get_by_role("button", name="Older").click()
        expect(page.locator("tbody tr")).to_have_count(5)
        field(page, "Search by name or id").fill("N2")
        expect(page.locator("tbody tr")).to_have_count(6)
    expect(page.get_by_text("The server does not answer")).to_be_visible()
    with server():
        expect(page.get_by_text("The server does not answer")).to_be_hidden()
        page.get_by_role("link", name="Workers").click()
        expect(page.get_by_text("No scheduler is running")).to_be_visible()


def test_report_html_opens_offline(page, mlp, data, tmp_path):
    result = quick(mlp, data, name=HTML, groups={LABEL: "0.*"}, classes=[HTML, "b", "c", "d"])
    page.context.set_offline(True)
    page.goto((result.save(tmp_path / "out") / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(f"{HTML} verified")
    expect(page.locator(".headline")).to_contain_text(f"{result.report['size']['compression']:.1f}x fewer weights")
    expect(page.locator(".js-plotly-plot")).to_have_count(4)
    expect(page.locator("[data-chart=rates] .ytick", has_text=LABEL)).to_have_count(1)
    assert_fits_a_phone_in_the_dark(page)
