"""The New job form in a browser."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.browsing import assert_fits_a_phone_in_the_dark, button, field, link, poll_now, visit
from tests.support import MODELS

pytest_plugins = ["tests.service.browsing"]
FINDINGS = {
    "spec": {"task": "classification", "input_columns": ["age", "<b>height</b>"], "label_column": "kind"},
    "classes": {"names": ["cat", "dog"], "from": "the labels in alphabetical order"},
    "other_outputs": [],
    "examples": {"search": 600, "holdout": 600, "scored": 600},
    "dense": {"accuracy": 0.9},
    "parameters": 10,
    "prunable_parameters": 8,
    "skipped": [],
    "tightest_budgets": ["accuracy:0.5pt"],
    "suggested_budget": "accuracy:1pt",
    "estimate": {"seconds": 600, "bytes_per_process": 2e9, "devices": ["cuda:0", "cuda:1"]},
    "warnings": ["Few examples."],
}
PASSED = {"id": "check_0", "status": "succeeded", "findings": FINDINGS}


def failed(error, kind="bad-input", error_field=None):
    return {"id": "check_0", "status": "failed", "error": error, "error_kind": kind, "error_field": error_field}


def answer_checks(tab, answer):
    """The server still judges each body. `answer` gives the ended check for one that it takes."""

    def handle(route):
        response = route.fetch()
        if not response.ok:
            return route.fulfill(response=response)
        tab.request.post(f"{route.request.url}/{response.json()['id']}/cancel")
        return route.fulfill(status=201, json=answer(route.request.post_data_json))

    tab.route("**/v1/checks", handle)


@pytest.fixture
def fill_in(tab, job):
    def fill_in(http, **files):
        visit(tab, http, "new")
        field(tab, "Function or class that builds it").fill("mlp")
        paths = {"model": MODELS, "weights": job["weights"], "data": job["data"]} | files
        for name, label in (("model", "Python file"), ("weights", "Weights"), ("data", "Validation data")):
            field(tab, label).set_input_files(paths[name])
        expect(tab.get_by_role("status").filter(has_text=re.compile("Uploaded|Checked"))).to_have_count(3)

    return fill_in


def start(tab):
    button(tab, "Start pruning").press("Enter")


def assert_blamed(tab, label, words):
    expect(field(tab, label)).to_have_accessible_description(re.compile(words))
    expect(tab.locator("[aria-invalid=true]")).to_have_count(1)


def only_job(tab, http):
    expect(tab.locator("h1 .badge")).to_be_visible()
    (job,) = http.get("/v1/jobs").json()["data"]
    return job


def test_a_real_check_blames_each_wrong_file_and_then_gives_the_score_and_budgets(tab, serving, fill_in, job, tmp_path):
    np.savez(tmp_path / "узкий <b>.npz", x=np.zeros((100, 3), "float32"), y=np.arange(100) % 4)
    with serving(real=True) as http:
        fill_in(http, weights=job["data"])
        start(tab)
        expect(field(tab, "Weights")).to_be_focused()
        assert_blamed(tab, "Weights", "valid.npz")
        assert "✓" not in tab.inner_text("form") and "file_" not in tab.inner_text("form")

        field(tab, "Validation data").set_input_files(tmp_path / "узкий <b>.npz")  # It starts the next check.
        field(tab, "Weights").set_input_files(job["weights"])
        assert_blamed(tab, "Validation data", "'узкий <b>.npz'.*shape")
        field(tab, "Validation data").set_input_files(job["data"])
        expect(tab.get_by_text("✓ Checked")).to_have_count(3)
        card = tab.get_by_role("region", name="Check")
        expect(card).to_contain_text(re.compile(r"accuracy \d\d\.\d\d%.*on 600 examples.*about \d+ s on 1 CPU process"))
        assert_fits_a_phone_in_the_dark(tab)
        offer = card.get_by_role("button", name="Use loss:")
        offer.click()
        expect(field(tab, "Metric")).to_have_value("loss")
        assert f"loss:{field(tab, 'Budget').input_value()}{field(tab, 'Unit').input_value()}" == offer.inner_text()

        field(tab, "Function or class that builds it").fill("other")
        expect(tab.get_by_text("✓")).to_have_count(0)
        assert http.get("/v1/jobs").json()["data"] == []


def test_each_typo_is_blamed_on_its_own_field_and_nothing_typed_is_dropped(tab, idle, fill_in):
    def answer(body):
        if "bleu" in str(body.get("budget")):
            return failed("budget: bleu does not apply to classification.", error_field="budget")
        return PASSED

    answer_checks(tab, answer)
    fill_in(idle)
    tab.get_by_text("More settings").click()
    typos = [
        ("Function or class that builds it", "mlp()", "no brackets", "mlp"),
        ("Budget", "-2", "is negative", "1"),
        ("Budget", "0 5", "within a number", "1"),
        ("Budget", "500", "accuracy:500pt", "1"),
        ("Budget", "", "Give the loss", "1"),
        ("Further budgets (optional)", "los:5%", "unknown metric", ""),
        ("Further budgets (optional)", "bleu:1pt", "^Bleu does not apply", "loss:5%"),
        ("Confidence (optional)", "95%", "^Give a number that is at least 0.5 and under 1, not '95%'", ""),
        ("Priority (optional)", "5000", "^Give a whole number .* at most 1000", "7"),
    ]
    for label, typo, words, right in typos:
        field(tab, label).fill(typo)
        start(tab)
        assert_blamed(tab, label, words)
        field(tab, label).fill(right)

    sent = {"1 5": "1 5pt", "1,000": "1,000pt", "0,5": "0.5pt", "2%": "2%"}
    for typed, amount in sent.items():
        field(tab, "Budget").fill(typed)
        budgets = [f"accuracy:{amount}", "loss:5%"]
        with tab.expect_response(lambda response, budgets=budgets: str(budgets) in sent_budget(response.request)):
            tab.get_by_role("button", name="Check").press("Enter")
    expect(field(tab, "Unit")).to_have_value("%")
    found = "age, <b>height</b>.*kind.*0 = cat, 1 = dog; from the labels.*10 min on 2 GPUs.*Few examples"
    expect(tab.get_by_role("region", name="Check")).to_contain_text(re.compile(found))

    field(tab, "Budget").fill("1pt")
    tab.keyboard.press("Enter")
    job = only_job(tab, idle)
    assert (job["spec"]["budget"], job["priority"]) == (["accuracy:1pt", "loss:5%"], 7)


def test_a_server_that_runs_no_code_says_so_in_the_forms_words(tab, serving, fill_in):
    with serving(allow_code=False, devices=()) as http:
        fill_in(http)
        start(tab)
        assert_blamed(tab, "Source", "^This server runs no code of yours")


def sent_budget(request):
    return str(request.post_data_json.get("budget")) if request.url.endswith("/v1/checks") else ""


def test_wrong_data_is_blamed_on_its_field_and_a_wrong_metric_still_gets_findings(tab, idle, fill_in, job):
    def answer(body):
        if "train" in body:
            return failed(f"'{body['train'][0]}/weights.safetensors' holds no inputs.", error_field="train")
        return failed("budget: it needs labels.", error_field="budget") if body.get("budget") else PASSED

    answer_checks(tab, answer)
    fill_in(idle)
    assert_blamed(tab, "Budget", "^It needs labels")
    expect(button(tab, "Use accuracy:0.5pt")).to_be_visible()
    field(tab, "Training data (optional)").set_input_files(job["weights"])
    assert_blamed(tab, "Training data (optional)", "^'weights.safetensors' holds no inputs")
    expect(tab.get_by_text("✓")).to_have_count(0)

    newest = idle.get("/v1/files").json()["data"][0]
    idle.delete(f"/v1/files/{newest['id']}").raise_for_status()
    start(tab)
    assert_blamed(tab, "Training data (optional)", "has been deleted from the server")


def test_a_check_that_cannot_finish_offers_to_start_anyway(tab, serving, fill_in):
    with serving(devices=(), webhook_hosts="127.0.0.1") as http:
        with tab.expect_response("**/v1/checks/*/cancel"):
            fill_in(http)
        expect(tab.get_by_role("alert")).to_contain_text("No scheduler is running")
        expect(button(tab, "Start without the check")).to_be_visible()

        answer_checks(tab, lambda _: failed("The check took too many seconds.", "failure"))
        field(tab, "Webhook (optional)").fill("http://127.0.0.1/ended")
        field(tab, "Pin the job and its files").check()
        button(tab, "Show signing secret").click()
        expect(tab.locator("form pre")).to_have_text(http.get("/v1/webhook-secret").json()["secret"])
        start(tab)
        expect(tab.get_by_role("alert")).to_contain_text("too many seconds")
        button(tab, "Start without the check").click()
        job = only_job(tab, http)
        assert (job["webhook"], job["pinned"]) == ("http://127.0.0.1/ended", True)
        expect(tab.get_by_text("It is sent when the job ends")).to_be_visible()


def test_a_slow_check_can_be_skipped_and_a_stale_one_is_cancelled(tab, idle, fill_in):
    running = {"id": "check_0", "status": "running"}
    tab.route(re.compile("/v1/checks"), lambda route: route.fulfill(json=running))
    fill_in(idle)
    start(tab)
    expect(field(tab, "Checking")).to_be_visible()
    poll_now(tab)
    expect(button(tab, "Start without the check")).to_be_visible()
    with tab.expect_request("**/v1/checks/check_0/cancel"):
        field(tab, "Function or class that builds it").fill("other")
    expect(button(tab, "Start pruning")).to_be_enabled()
    assert idle.get("/v1/jobs").json()["data"] == []


def test_back_from_a_failed_job_has_all_that_was_typed_and_uploaded(tab, idle, fill_in, scheduler, queue):
    answer_checks(tab, lambda _: PASSED)
    fill_in(idle)
    tab.get_by_text("More settings").click()
    typed = {"Name (optional)": "mine", "Budget": "3", "exclude": "a.*, b.*", "model_args": '{"x": 1}'}
    for label, text in typed.items():
        field(tab, label).fill(text)
    start(tab)
    first = only_job(tab, idle)
    queue.fail(scheduler().claim_job().claim, "weights: they do not fit.", "bad-input", "weights")
    poll_now(tab)
    expect(tab.get_by_role("alert")).to_contain_text("The input needs a change")

    tab.go_back()
    assert_blamed(tab, "Weights", "^They do not fit")
    tab.reload()
    for label, text in typed.items():
        expect(field(tab, label)).to_have_value(text)
    expect(tab.locator(".file .name:not(.muted)")).to_have_text(["models.py", "weights.safetensors", "valid.npz"])
    link(tab, "Workers").click()
    link(tab, "New job").click()
    expect(field(tab, "Name (optional)")).to_have_value("")

    visit(tab, idle, f"jobs/{first['id']}")
    link(tab, "Run again with changes").click()
    assert_blamed(tab, "Weights", "^They do not fit")
    field(tab, "exclude").fill("4.*")
    tab.keyboard.press("Enter")
    expect(tab.locator("h1")).to_have_text("mine queued")
    assert idle.get("/v1/jobs").json()["data"][0]["spec"] == first["spec"] | {"exclude": ["4.*"]}


def test_the_form_sends_a_token_beside_the_spec_and_keeps_it_nowhere(tab, idle, job):
    answer_checks(tab, lambda _: PASSED)
    visit(tab, idle, "new")
    start(tab)
    expect(tab.locator("[aria-invalid=true]")).to_have_count(3)
    expect(field(tab, "Webhook (optional)")).to_have_count(0)
    field(tab, "Source").select_option("name")
    field(tab, "Model name").fill("hf:team/private")
    field(tab, "Validation data").set_input_files(job["data"])
    field(tab, "Metric").select_option("kl")
    field(tab, "Confidence (optional)").fill("0.5")
    label = "Hugging Face token (optional)"
    field(tab, label).fill("short")
    start(tab)
    assert_blamed(tab, label, "too short")
    field(tab, label).fill("hf_of_the_owner")
    assert "hf_of_the_owner" not in tab.evaluate("JSON.stringify([localStorage, sessionStorage, history.state])")
    with tab.expect_request("**/v1/jobs") as sent:
        start(tab)
    assert sent.value.headers["hub-token"] == "hf_of_the_owner"
    assert only_job(tab, idle)["spec"].items() >= {"budget": ["kl:0.05abs"], "confidence": 0.5}.items()
