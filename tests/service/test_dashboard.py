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
from tests.service.support import script
from tests.support import MODELS, needs, quick

HTML = '<img src=x onerror=alert(1)></script><a href="x">b</a> &amp; %{x}'
LABEL = "<b>a</b> &lt;"
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    needs(chromium_path(), "Chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, faults = watched_page(browser, viewport={"width": 1200, "height": 800})
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def pruning(serving):
    with serving(real=True) as http:
        yield http


def field(page, label):
    return page.get_by_label(label, exact=True)


def plotted(page, chart):
    return page.evaluate("chart => document.querySelector(`[data-chart=${chart}]`).data", chart)


def assert_fits_a_phone_in_the_dark(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 26)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_job_is_uploaded_watched_downloaded_and_built_at_another_point(page, pruning, backends, job, tmp_path):
    page.goto(str(pruning.base_url))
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
    expect(field(page, "Confidence (optional)")).to_have_accessible_description(re.compile("Default: 0.9"))
    field(page, "Validation data").set_input_files(job["data"])
    page.get_by_text("More settings").press("Enter")
    slow = {"trouble": "slow", "marker": str(tmp_path / "slow")}
    settings = {"model_args": json.dumps(slow), "groups": json.dumps({LABEL: "0.*"}), "classes": f"{LABEL},b,c,d"}
    for name, value in (settings | {"generations": "40", "distill_steps": "0"}).items():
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
    for chart, count in {"rates": 2, "classes": 1}.items():  # The group has a rate and its bits.
        expect(page.locator(f"[data-chart={chart}] .ytick", has_text=LABEL)).to_have_count(count)
    expect(page.get_by_role("group", name="Beside plain int8")).to_contain_text("plain int8 weights")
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


def test_jobs_wait_are_cancelled_fail_and_run_again(page, http, uploaded):
    api = Api(http)
    hanging = api.submit(**uploaded(http, **script("wait")), name=HTML, seed=1)
    api.submit(**uploaded(http, **script("bad-input", "")), exclude="nothing.*", name="second")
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


def test_a_failed_job_is_resumed_with_a_token(page, http, uploaded, seen):
    job_id = Api(http).submit(**uploaded(http, model="hf:team/private", **script("save raise", "raise", "")))
    page.goto(f"{http.base_url}/#/jobs/{job_id}")
    expect(page.get_by_text("Its work so far is kept")).to_be_visible()
    field(page, "Hugging Face token (optional)").fill("hf_of_the_owner")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator(".headline")).to_be_visible()
    assert seen(3)["snapshot"] and seen(3)["environment"]["HF_TOKEN"] == "hf_of_the_owner"


def test_the_form_sends_a_token_beside_the_spec(page, http, job, seen):
    page.goto(f"{http.base_url}/#/new")
    field(page, "Source").select_option("name")
    field(page, "Model name").fill("hf:team/private")
    field(page, "Validation data").set_input_files(job["data"])
    field(page, "Confidence (optional)").fill("0.5")
    token = field(page, "Hugging Face token (optional)")
    token.fill("short")
    page.keyboard.press("Enter")
    expect(token).to_have_accessible_description(re.compile("too short"))
    token.fill("hf_of_the_owner")
    page.keyboard.press("Enter")
    expect(page.locator(".headline")).to_be_visible()
    assert (seen()["environment"]["HF_TOKEN"], seen()["job"]["spec"]["confidence"]) == ("hf_of_the_owner", 0.5)
    assert "hf_of_the_owner" not in page.content() + page.evaluate("JSON.stringify(localStorage)")


def test_the_api_reference_lists_every_route_and_runs_no_script(page, http):
    answer = page.goto(f"{http.base_url}/docs")
    assert answer.headers["content-security-policy"].startswith("default-src 'none'")
    assert page.locator("script").count() == 0
    paths = http.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    assert page.locator("summary code").all_inner_texts() == routes
    page.get_by_text("POST /v1/jobs", exact=True).click()
    page.get_by_role("link", name="JobSpec").click()
    expect(page.locator("#JobSpec")).to_contain_text("budget")
    assert_fits_a_phone_in_the_dark(page)
    assert http.get("/redoc").status_code == 404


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
