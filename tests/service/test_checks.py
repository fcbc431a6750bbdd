"""Checking a job's inputs over HTTP, before it is queued."""

from sqlalchemy import update

from benchmarks.service.requests import Api
from evoprune.service.storage import tables
from evoprune.service.storage.expiry import expire
from tests.service.support import SPEC, script, spec_with
from tests.support import assert_problem, eventually


def checked(http, spec):
    path = f"/v1/checks/{http.post('/v1/checks', json=spec).raise_for_status().json()['id']}"
    eventually(lambda: http.get(path).json()["status"] not in ("queued", "running"))
    return http.get(path).json()


def test_a_check_needs_no_budget_makes_no_job_and_names_the_wrong_field(serving, uploaded):
    with serving(real=True) as http:
        spec = uploaded(http, budget=None)
        findings = checked(http, spec)["findings"]
        wrong = checked(http, spec | {"weights": spec["data"]})
        assert http.get("/v1/jobs").json()["data"] == []
        assert_problem(http.get(f"/v1/jobs/{wrong['id']}"), 404, "no job")
        refused = http.post("/v1/checks", json=spec | {"seed": -1, "target": "much"}).json()
    assert findings["dense"]["accuracy"] > 0.8 and findings["tightest_budgets"] and findings["estimate"]["seconds"]
    assert (wrong["status"], wrong["error_field"]) == ("failed", "weights")
    assert {each["field"] for each in refused["errors"]} == {"seed", "target"}


def test_a_check_waits_for_no_device_and_has_a_time_limit(serving, uploaded, notes):
    with serving(max_check_seconds=0.3) as http:
        spec = uploaded(http, **script("wait"))
        job_id = Api(http).submit(**spec)
        assert "EVOPRUNE_MAX_CHECK_SECONDS" in checked(http, spec | {"seed": 1})["error"]
        assert http.get(f"/v1/jobs/{job_id}").json()["status"] == "running"


def test_a_check_borrows_an_idle_gpu_and_is_removed_after_an_hour(backends, scheduler):
    checks, leases = backends.jobs("local", "check"), scheduler()
    check = checks.submit(SPEC, [])
    assert leases.claim_job() is None and leases.claim_check().devices == ["cuda:0"]
    assert backends.owners.usage("local").devices == 0
    checks.cancel(check.id)
    with backends.engine.begin() as connection:
        connection.execute(update(tables.jobs).values(changed_at=tables.jobs.c.changed_at - 3601))
    expire(backends)
    with backends.engine.connect() as connection:
        assert connection.execute(tables.jobs.select()).all() == []


def test_a_check_leaves_a_gpu_that_a_job_waits_for(backends, jobs, scheduler):
    leases = scheduler()
    for workers in (1, 2):
        jobs.submit(spec_with(workers=workers), [])
    backends.jobs("local", "check").submit(SPEC, [])
    assert leases.claim_job().devices == ["cuda:0"]
    assert leases.claim_check().devices == []


def test_broken_unicode_in_a_check_is_bad_input(serving):
    with serving(devices=()) as http:
        for body in (r'{"\ud800": 1}', r'{"model": "builtin:mlp", "data": "file_0", "budget": "\ud800:1"}'):
            answer = http.post("/v1/checks", content=body, headers={"content-type": "application/json"})
            assert_problem(answer, 422, "broken Unicode")
