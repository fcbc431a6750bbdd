"""A result's outcome, and comparisons of several, over HTTP and in a terminal."""

import json

import pytest

from evoprune.service.cli.text_chart import chart_lines
from evoprune.service.records import Job
from tests.compatibility.stored import STORED, read
from tests.service.support import SPEC, invoke, remote, script, spec_with
from tests.support import assert_problem, eventually


def finished(http, spec):
    job_id = http.post("/v1/jobs", json=spec).json()["id"]
    eventually(lambda: http.get(f"/v1/jobs/{job_id}").json()["status"] == "succeeded")
    return job_id


def test_a_job_has_its_outcome_in_lists_and_is_compared_once_it_has_succeeded(http, uploaded, backends, recorded):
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

    assert json.loads(remote(http, "compare", second, first, "--json").stdout) == found
    mixed = remote(http, "compare", recorded / "artifacts", first).stdout
    assert f"2: {first} (accuracy:2pt)" in mixed and "|1,2" in mixed and "budget 2 |" in mixed
    refused = remote(http, "compare", first, waiting)
    assert refused.exit_code == 2 and "Wait until it has succeeded" in refused.stderr


def test_a_job_of_an_earlier_release_has_an_outcome_with_or_without_its_report():
    job = read("server/answers.json")["jobs"]["succeeded"]
    assert Job(**job).outcome == Job(**job | {"report": None}).outcome == "held"
    bare = job | {"report": None}
    assert Job(**bare | {"spec": spec_with().model_dump()}).outcome == "measured"
    assert Job(**bare | {"message": "Unchanged: nothing could be pruned within accuracy:0pt"}).outcome == "unchanged"


def test_local_results_are_compared_with_no_server_and_their_differences_are_named(tmp_path):
    other = read("runs/rounds/report.json")
    other["spec"] |= {"name": "[red]b\x1b[2J", "budget": ["loss:500%"]}
    other["inputs"] |= {"weights": {"sha256": "0"}, "data": {"sha256": "1"}}
    (tmp_path / "other.json").write_text(json.dumps(other))
    alike = STORED / "runs/search", STORED / "runs/channels/report.json"
    assert json.loads(invoke("compare", *alike, "--json").stdout)["notes"] == []

    printed = invoke("compare", *alike, tmp_path / "other.json", COLUMNS="200").stdout
    rows = [line.split() for line in printed.splitlines()[2:7]]
    assert rows[0] == ["1.", "mlp", "held", "2", "points", "11.2x", "1.00x", "no", "gain", "1.47", "kB"]
    assert rows[1] == ["(5.5x)"]
    assert rows[4][:4] == ["3.", "[red]b?[2J", "held", "2.2"]
    for what in ("model", "data", "metric"):
        assert f"The jobs differ in their {what} (1, 2 against 3)" in printed


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "holds no report.json"),
        ("{", "is not a job's whole report"),
        ("[]", "is not a job's whole report"),
        ('{"format": 1}', "is not a job's whole report"),
        ('{"format": 2}', "from a newer evoprune"),
    ],
)
def test_what_is_no_result_is_refused_by_name(tmp_path, content, words):
    if content:
        (tmp_path / "report.json").write_text(content)
    done = invoke("compare", STORED / "runs/search", tmp_path)
    assert done.exit_code == 2 and words in done.stderr and str(tmp_path) in done.stderr


def test_the_chart_in_text_puts_each_job_at_its_size_and_its_loss():
    places = [(1, 0.0, "held"), (10, 0.5, "held"), (100, 2.0, "missed")]
    points = [
        {"number": number, "size": size, "loss": loss, "outcome": outcome}
        for number, (size, loss, outcome) in enumerate(places, 1)
    ]
    lines = chart_lines({"size": {"title": "x"}, "loss": {"title": "y", "budget": 1}, "points": points}, 36)
    assert lines[1] == "         2 |" + " " * 20 + "3!"
    assert lines[6] == "  budget 1 |" + "-" * 23
    assert lines[9] == "           |" + " " * 10 + "2"
    assert lines[11] == "         0 |1"
    assert max(map(len, lines)) <= 36
