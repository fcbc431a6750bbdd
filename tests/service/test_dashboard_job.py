"""A job's page, the comparison of jobs and report.html in a browser."""

import json
import re
from pathlib import Path

from playwright.sync_api import expect

from benchmarks.service.requests import Api
from tests.service.browsing import (
    HTML,
    LABEL,
    PLOTLY,
    assert_fits_a_phone_in_the_dark,
    button,
    enter_key,
    field,
    finished,
    link,
    new_key,
    poll_now,
    visit,
)
from tests.service.support import bearer, script
from tests.support import quick

pytest_plugins = ["tests.service.browsing"]


def assert_charts_are_visible(tab, count):
    """Each is drawn at its element's width, and that element has the height to show it."""
    tab.wait_for_function(
        """count => [...document.querySelectorAll('.js-plotly-plot')].filter((chart) => {
            const drawn = chart.querySelector('svg').getBoundingClientRect()
            return Math.min(chart.clientHeight, drawn.height) >= 170 && Math.abs(drawn.width - chart.clientWidth) < 2
        }).length === count""",
        arg=count,
    )


def test_a_job_is_watched_to_its_end_and_compared(tab, http, uploaded, recorded, notes):
    tab.context.unroute(PLOTLY)
    spec = uploaded(http)
    earlier = finished(http, spec)
    job_id = Api(http).submit(**spec | script("wait"), name=HTML, seed=1)
    # A scripted job sends its events all at once, so the page gets the earlier job's while this one waits.
    events = [each for each in http.get(f"/v1/jobs/{earlier}/events").json()["data"] if each["kind"] != "status"]
    warnings = [
        events[-1] | {"id": events[-1]["id"] + n, "kind": "warning", "message": HTML, "data": {}} for n in (1, 2)
    ]
    tab.route("**/events?*", lambda route: route.fulfill(json={"data": events + warnings, "has_more": False}))
    visit(tab, http, "workers")
    tab.get_by_role("row", name="busy").get_by_role("link", name=HTML).click()
    expect(tab.locator("[data-chart=members] .scatterlayer .trace")).to_have_count(4)
    assert_charts_are_visible(tab, 3)
    expect(tab.locator(".notice.warning", has_text=HTML)).to_have_count(1)
    tab.locator("header code").evaluate("code => getSelection().selectAllChildren(code)")

    (notes / "go").touch()
    expect(tab.locator("h1")).to_have_text(f"{HTML} held")
    assert_charts_are_visible(tab, 4)
    assert tab.evaluate("String(getSelection())") == job_id
    assert tab.locator("main img, main a[href=x], main b").count() == 0
    report = json.loads((recorded / "artifacts/report.json").read_text())
    assert tab.evaluate("document.querySelector('[data-chart=rates]').data[0].x") == [
        group["rate"] for group in report["groups"]
    ]
    in_order = r"held\s*accuracy:2pt.*allows 2 points.*plain int8.*load_pruned.*Skipped layers.*Terms"
    expect(tab.locator("main")).to_contain_text(re.compile(in_order, re.DOTALL))
    assert_fits_a_phone_in_the_dark(tab)
    assert_charts_are_visible(tab, 4)

    link(tab, "Jobs").click()
    expect(tab.locator("tbody .badge")).to_have_text(["held", "held"])
    for box in tab.get_by_role("checkbox").all():
        box.check()
    assert_fits_a_phone_in_the_dark(tab)
    link(tab, "Compare").click()
    assert tab.url.endswith(f"#/compare?job={job_id}&job={earlier}")
    expect(tab.locator("tbody tr")).to_have_count(2)
    assert_charts_are_visible(tab, 1)
    assert_fits_a_phone_in_the_dark(tab)
    assert tab.get_by_role("group", name="Comparison").evaluate("box => box.scrollWidth <= box.clientWidth")
    expect(tab.locator("tbody td").last).to_have_text(re.compile(r"size.* \([\d.]+x\)"))
    tab.go_back()
    expect(tab.get_by_role("checkbox", checked=True)).to_have_count(2)


def test_a_result_is_downloaded_by_ticket_and_built_once(tab, http, uploaded, backends):
    key = new_key(backends, "ada")
    http.headers.update(bearer(key))
    spec = uploaded(http)
    job_id = finished(http, spec)
    visit(tab, http, f"jobs/{job_id}")
    enter_key(tab, key)
    with tab.expect_download() as download:
        link(tab, "load.py").click()
    assert "?ticket=" in download.value.url and "def load_pruned" in Path(download.value.path()).read_text()
    descriptions = tab.get_by_role("group", name="Downloads").locator(".muted").all_inner_texts()
    assert all(descriptions) and len(descriptions) == len(http.get(f"/v1/jobs/{job_id}").json()["artifacts"])
    tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
    button(tab, "Copy").last.click()
    tab.wait_for_function("async () => (await navigator.clipboard.readText()).includes('load_pruned')")
    poll_now(tab)
    expect(button(tab, "Copy")).to_have_count(2)

    def lose_the_reply(route):
        route.fetch()
        route.abort()

    build = tab.get_by_role("button", name="Build the point").first
    tab.route("**/v1/jobs", lose_the_reply, times=1)
    build.click()
    expect(tab.locator("main [role=alert]")).to_contain_text("does not answer")
    build.click()
    expect(tab.locator("h1")).to_contain_text("mlp at ")
    built, source = http.get("/v1/jobs").json()["data"]
    assert built["spec"]["rates"] in [point["rates"] for point in source["report"]["frontier"]]

    def delete_the_weights_first(route):
        http.delete(f"/v1/files/{spec['weights']}").raise_for_status()
        route.continue_()

    Api(http).wait(built["id"])
    tab.go_back()
    tab.route("**/v1/jobs", delete_the_weights_first, times=1)
    build.click()
    expect(tab.locator("main [role=alert]")).to_contain_text("This job's weights file has been deleted")
    link(tab, "Upload and build").first.click()
    expect(field(tab, "Weights")).to_have_accessible_description(re.compile("has been deleted"))
    expect(field(tab, "How far")).to_have_value("rates")


def test_a_miss_comes_first_and_the_result_of_a_long_frontier_is_in_view(tab, http, uploaded):
    path = f"/v1/jobs/{finished(http, uploaded(http))}"
    job, summary = http.get(path).json(), http.get(f"{path}/summary").json()
    job["outcome"], job["report"]["frontier"] = "missed", job["report"]["frontier"][:1] * 60
    summary["tables"]["frontier"] |= {"rows": summary["tables"]["frontier"]["rows"][:1] * 60, "result_row": 40}
    summary["budgets"].append({"budget": "loss:50%", "held": False, "words": "Its bound is 60%.", "share": 1.2})
    tab.route(f"**{path}", lambda route: route.fulfill(json=job))
    tab.route(f"**{path}/summary", lambda route: route.fulfill(json=summary))
    visit(tab, http, f"jobs/{job['id']}")
    expect(tab.locator("h1 .badge")).to_have_text("missed")
    expect(tab.locator(".budgets .badge")).to_have_text(["held", "missed"])
    expect(tab.get_by_text("Its bound is 60%.")).to_be_in_viewport()
    frontier = tab.get_by_role("group", name="Frontier")
    frontier.scroll_into_view_if_needed()
    expect(frontier.locator("tr.result")).to_be_in_viewport()


def test_a_failed_job_is_resumed_with_a_token(tab, http, uploaded, seen):
    visit(tab, http, f"jobs/{finished(http, uploaded(http, model='hf:team/private', **script('save bad-input', '')))}")
    expect(tab.get_by_text("Its work so far is kept")).to_be_visible()
    field(tab, "Hugging Face token (optional)").fill("hf_of_the_owner")
    button(tab, "Resume").click()
    expect(tab.locator(".headline")).to_be_visible()
    assert seen(2)["snapshot"] and seen(2)["environment"]["HF_TOKEN"] == "hf_of_the_owner"


def test_report_html_opens_offline(tab, mlp, data, tmp_path):
    result = quick(mlp, data, name=HTML, groups={LABEL: "0.*"}, classes=[HTML, "b", "c", "d"])
    tab.context.set_offline(True)
    tab.goto((result.save(tmp_path / "out") / "report.html").as_uri())
    expect(tab.locator("h1")).to_have_text(f"{HTML} held")
    expect(tab.locator(".headline")).to_contain_text(f"{result.report['size']['compression']:.1f}x fewer weights")
    expect(tab.locator(".js-plotly-plot")).to_have_count(4)
    expect(tab.locator("[data-chart=rates] .ytick", has_text=LABEL)).to_have_count(1)
    assert_fits_a_phone_in_the_dark(tab)
    assert_charts_are_visible(tab, 4)
