"""A result's outcome, and comparisons of several, over HTTP and in a terminal."""

from evoprune.service.records import Job
from tests.compatibility.stored import read
from tests.service.support import SPEC, script, spec_with
from tests.support import assert_problem, eventually


def finished(http, spec):
    job_id = http.post("/v1/jobs", json=spec).json()["id"]
    eventually(lambda: http.get(f"/v1/jobs/{job_id}").json()["status"] == "succeeded")
    return job_id


def test_a_job_has_its_outcome_in_lists_and_is_compared_once_it_has_succeeded(http, uploaded, backends):
    first, second = (finished(http, uploaded(http, seed=seed)) for seed in (0, 1))
    waiting = http.post("/v1/jobs", json=uploaded(http, seed=2, name="slow", **script("wait"))).json()["id"]
    listed = http.get("/v1/jobs", params={"reports": False}).json()["data"]
    assert [each["outcome"] for each in listed] == [None, "held", "held"]

    job, summary = (http.get(f"/v1/jobs/{first}{path}").json() for path in ("", "/summary"))
    assert summary["outcome"] == job["outcome"] == "held"
    assert [(each["budget"], each["held"]) for each in summary["budgets"]] == [("accuracy:2pt", True)]
    assert [row[0] for row in summary["beside"]["rows"]] == ["dense", "plain int8", "result"]
    assert summary["files"].keys() == {each["name"] for each in job["artifacts"]} and "member" in summary["glossary"]

    def compared(*ids):
        return http.get("/v1/comparison", params={"job": ids})

    found = compared(second, first, second).json()
    assert [each["source"] for each in found["chart"]["points"]] == [second, first]
    assert len(found["table"]["rows"]) == 2 and found["notes"] == []
    assert_problem(compared(first, waiting), 409, f"'slow' ({waiting}) has no result to compare")
    assert_problem(compared(first, first), 422, "2 to 20 different jobs, not 1")
    assert_problem(compared(), 422, "not 0")
    assert_problem(compared(*map(str, range(21))), 422, "not 21")
    assert_problem(compared(first, backends.jobs("another").submit(SPEC, []).id), 404, "There is no job")


def test_a_job_of_an_earlier_release_has_an_outcome_with_or_without_its_report():
    job = read("server/answers.json")["jobs"]["succeeded"]
    assert Job(**job).outcome == Job(**job | {"report": None}).outcome == "held"
    bare = job | {"report": None}
    assert Job(**bare | {"spec": spec_with().model_dump()}).outcome == "measured"
    assert Job(**bare | {"message": "Unchanged: nothing could be pruned within accuracy:0pt"}).outcome == "unchanged"
