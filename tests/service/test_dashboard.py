"""The dashboard's frame in a browser: the list of jobs, keys, outages and storage."""

import re
import time
import tomllib
from fnmatch import fnmatch
from pathlib import Path

from playwright.sync_api import expect

from benchmarks.service.requests import Api
from evoprune.pruning.spec.quantities import parse_budget
from evoprune.service.storage.keys import Keys
from tests.service.browsing import (
    HTML,
    assert_fits_a_phone_in_the_dark,
    button,
    enter_key,
    field,
    link,
    new_key,
    poll_now,
    visit,
)
from tests.service.support import bearer, spec_with

pytest_plugins = ["tests.service.browsing"]
ROOT = Path(__file__).parents[2]
JOB_LIST = re.compile(r"/v1/jobs\?")


def queue_jobs(jobs, count):
    return [jobs.submit(spec_with(name=f"n{number}"), []).id for number in range(count)]


def test_the_list_keeps_its_page_place_and_selection(tab, idle, jobs):
    ids = queue_jobs(jobs, 41)
    tab.clock.set_system_time(time.time() + 86400)
    answer = visit(tab, idle)
    assert "script-src 'self';" in answer.headers["content-security-policy"]
    rows = tab.locator("tbody tr")
    expect(rows).to_have_count(20)
    expect(rows.first.locator("time")).to_have_text(re.compile(r"^\d+ (s|min) ago"))  # by the server's clock

    link(tab, "n39").focus()
    tab.get_by_text(ids[39]).evaluate("code => getSelection().selectAllChildren(code)")
    jobs.submit(spec_with(name="Übung"), [])
    jobs.cancel(ids[39])
    poll_now(tab)
    expect(rows.nth(2)).to_contain_text("cancelled")
    assert tab.evaluate("String(getSelection())") == ids[39]
    expect(link(tab, "n39")).to_be_focused()

    button(tab, "Older").click()
    link(tab, "n3").scroll_into_view_if_needed()
    place = tab.evaluate("scrollY")
    link(tab, "n3").click()
    expect(tab.locator("h1")).to_have_text("n3 queued")
    tab.go_back()
    expect(link(tab, "n3")).to_be_in_viewport()
    assert tab.evaluate("scrollY") == place > 0

    field(tab, "Status").select_option("queued")
    expect(tab.get_by_text("Page 1")).to_be_visible()
    for number in (2, 3):
        button(tab, "Older").click()
        expect(tab.get_by_text(f"Page {number}")).to_be_visible()
    expect(rows).to_have_count(1)
    jobs.cancel(ids[0])
    poll_now(tab)
    expect(tab.get_by_text("Page 2")).to_be_visible()
    expect(rows).to_have_count(20)

    field(tab, "Search by name or id").fill("übung")
    expect(rows).to_have_text([re.compile("Übung")])
    field(tab, "Search by name or id").fill("job")
    expect(tab.get_by_text("No job matches")).to_be_visible()


def test_polling_outlasts_an_error_an_outage_and_a_frozen_server(tab, idle, jobs):
    (job_id,) = queue_jobs(jobs, 1)
    tab.route(JOB_LIST, lambda route: route.fulfill(status=500), times=1)
    visit(tab, idle)
    expect(link(tab, "n0")).to_be_visible()
    expect(tab.get_by_role("alert")).to_have_count(0)

    jobs.cancel(job_id)
    link(tab, "n0").click()  # A job that has ended has little reason to ask again.
    expect(tab.get_by_text("This job was cancelled")).to_be_visible()
    notice = tab.get_by_text("The server does not answer")
    held = []
    for fault in (lambda route: route.abort(), lambda route: held.append(route)):
        tab.route("**/v1/**", fault)
        with tab.expect_request("**/v1/usage"):
            poll_now(tab)
        tab.clock.fast_forward(5000)
        expect(notice).to_be_visible()
        tab.unroute("**/v1/**")
        poll_now(tab)
        expect(notice).to_be_hidden()
    link(tab, "Workers").click()
    expect(tab.get_by_text("No scheduler is running")).to_be_visible()


def test_every_tab_follows_the_key_and_a_late_refusal_leaves_it(tab, idle, backends):
    first, second = new_key(backends, "ada"), new_key(backends, "a name that is much too long for a phone's screen")
    job_id = backends.jobs("ada").submit(spec_with(name="secret plan"), []).id
    visit(tab, idle)
    enter_key(tab, "wrong")
    expect(tab.get_by_role("alert")).to_contain_text("unknown or revoked")
    assert tab.evaluate("localStorage.length") == 0
    enter_key(tab, first)
    expect(tab.get_by_role("navigation")).to_contain_text("ada")
    other = tab.context.new_page()
    visit(other, idle, f"jobs/{job_id}")
    expect(other.locator("h1")).to_contain_text("secret plan")

    late = []
    tab.route(JOB_LIST, lambda route: late.append(route), times=1)
    with tab.expect_request(JOB_LIST):
        poll_now(tab)
    button(tab, "Forget key").click()
    expect(field(other, "API key")).to_be_visible()
    assert "secret plan" not in other.content()
    enter_key(tab, second)
    expect(other.get_by_text("Not found")).to_be_visible()
    late[0].fulfill(status=401)
    link(tab, "Workers").click()
    expect(tab.get_by_text("No scheduler is running")).to_be_visible()
    assert_fits_a_phone_in_the_dark(tab)


def test_the_form_waits_behind_the_prompt_and_another_owner_gets_no_files(tab, idle, backends, job):
    keys = [new_key(backends, owner) for owner in ("ada", "ada", "bob")]
    visit(tab, idle, "new")
    enter_key(tab, keys[0])
    field(tab, "Name (optional)").fill("typed")
    field(tab, "Validation data").set_input_files(job["data"])
    expect(tab.get_by_text("not checked yet")).to_be_visible()

    for revoked, entered, files in ((keys[0], keys[1], 1), (keys[1], keys[2], 0)):
        Keys(backends.engine).revoke(revoked)
        tab.evaluate("document.querySelector('form.stack')?.requestSubmit()")  # The heartbeat may have noticed first.
        enter_key(tab, entered)
        expect(field(tab, "Name (optional)")).to_have_value("typed")
        expect(tab.get_by_text("valid.npz")).to_have_count(files)
        expect(tab.get_by_role("alert")).to_have_count(0)
    assert idle.get("/v1/files", headers=bearer(keys[2])).json()["data"] == []

    button(tab, "Forget key").click()
    enter_key(tab, keys[2])
    expect(field(tab, "Name (optional)")).to_have_value("")


def test_storage_shows_the_quota_and_an_upload_that_has_no_room_is_not_begun(tab, serving, tmp_path):
    kept, more = tmp_path / "kept.npz", tmp_path / "more.npz"
    for path in (kept, more):
        path.write_bytes(b"x" * 600)
    with serving(devices=(), max_stored_bytes=1000, expire_days=7) as http:
        file_id = http.post("/v1/files", params={"name": HTML}, content=kept.read_bytes()).json()["id"]
        name = http.get(f"/v1/files/{file_id}").json()["name"]
        methods = []
        tab.on("request", lambda request: methods.append(request.method))
        visit(tab, http, "new")
        field(tab, "Validation data").set_input_files(more)
        expect(field(tab, "Validation data")).to_have_accessible_description(re.compile("your limit is 1,000"))
        assert "POST" not in methods

        link(tab, "See what you store.").click()
        expect(tab.get_by_text("600 bytes of 1 kB used")).to_be_visible()
        expect(tab.get_by_role("row", name=name)).to_contain_text("expires in 7 days")
        button(tab, f"Pin {name}").click()
        expect(tab.get_by_role("row", name=name)).to_contain_text("never expires")
        assert_fits_a_phone_in_the_dark(tab)
        button(tab, f"Delete {name}").click()
        expect(tab.get_by_text("0 bytes of 1 kB used", exact=True)).to_be_visible()
        expect(tab.get_by_role("group", name="Uploaded files")).to_be_focused()

        link(tab, "New job").click()
        expect(tab.get_by_text("Uploaded, 600 bytes")).to_be_visible()
        assert [each["name"] for each in http.get("/v1/files").json()["data"]] == ["more.npz"]


def test_a_queued_job_shows_its_place_and_takes_a_priority(tab, idle, job):
    spec = {"model": "builtin:mlp", "data": Api(idle).upload(Path(job["data"])), "target": "2x"}
    _, second = (Api(idle).submit(**spec, name=name) for name in ("first", "second"))
    visit(tab, idle)
    expect(tab.get_by_role("row", name="second")).to_contain_text("Place 2 in the queue")
    link(tab, "second").click()
    field(tab, "Priority").fill("5")
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("Place 1 in the queue")).to_be_visible()
    button(tab, "Pin").click()
    expect(tab.get_by_text("never expires")).to_be_visible()
    assert idle.get(f"/v1/jobs/{second}").json().items() >= {"priority": 5, "pinned": True}.items()
    expect(tab.locator("pre.spec")).to_contain_text("data: valid.npz")

    button(tab, "Cancel job").press("Enter")
    expect(tab.get_by_role("group", name="State")).to_contain_text("This job was cancelled")
    expect(tab.get_by_role("group", name="State")).to_be_focused()
    expect(tab.get_by_role("group", name="Events").locator(".badge")).to_have_text("cancelled")
    button(tab, "Delete").click()
    expect(tab.locator("tbody tr a")).to_have_text(["first"])
    tab.go_back()
    expect(tab.get_by_text("Not found")).to_be_visible()


def test_each_listed_metric_takes_its_units_and_its_usual_budget(idle):
    listed = {each["name"]: each for each in idle.get("/v1/budget-metrics").json()["data"]}
    for name, each in listed.items():
        assert parse_budget(f"{name}:{each['usual_amount']}{each['usual_unit']}").unit in each["units"]
    units = {name: list(listed[name]["units"]) for name in ("accuracy", "kl", "cosine")}
    assert units == {"accuracy": ["pt", "%", "abs"], "kl": ["abs"], "cosine": ["%", "abs"]}
    assert (listed["recall@10"]["needs_labels"], listed["perplexity"]["is_share"]) == (False, False)


def test_every_static_file_is_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["*"]
    files = [path for path in (ROOT / "service/dashboard/static").rglob("*") if path.is_file()]
    assert [path.name for path in files if not any(fnmatch(path.name, each) for each in patterns)] == []


def test_the_api_reference_lists_every_route_and_runs_no_script(tab, idle):
    answer = tab.goto(f"{idle.base_url}/docs")
    assert answer.headers["content-security-policy"].startswith("default-src 'none'")
    assert tab.locator("script").count() == 0
    paths = idle.get("/openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    assert tab.locator("summary code").all_inner_texts() == routes
    tab.get_by_text("POST /v1/jobs", exact=True).click()
    tab.get_by_role("link", name="Submission").click()
    expect(tab.locator("#Submission")).to_contain_text("budget")
    assert_fits_a_phone_in_the_dark(tab)
    assert idle.get("/redoc").status_code == 404
