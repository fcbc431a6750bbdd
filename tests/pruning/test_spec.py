import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoprune import JobSpec, SpecError
from evoprune.pruning.spec.job_files import read_job_file
from evoprune.pruning.spec.quantities import Budget, parse_budget, parse_duration, parse_target

BASE = {"model": "net.py:build", "data": "valid.npz", "budget": "accuracy:1pt"}


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("accuracy:1pt", Budget("accuracy", 1, "pt")),
        (" Accuracy : 0.5 PT ", Budget("accuracy", 0.5, "pt")),
        ("perplexity:5%", Budget("perplexity", 5, "%")),
        ("Mean Squared Error:1e-3abs", Budget("mse", 0.001, "abs")),
    ],
)
def test_budgets_ignore_case_and_spaces(text, budget):
    assert parse_budget(text) == budget


def test_points_are_absolute_and_percent_is_relative():
    assert parse_budget("accuracy:2pt").allowed(0.5) == pytest.approx(0.02)
    assert parse_budget("accuracy:2%").allowed(0.5) == pytest.approx(0.01)
    assert parse_budget("perplexity:2pt").allowed(30) == 2


def test_targets_and_durations():
    assert [parse_target(text) for text in ("75%", "10X")] == [0.25, 0.1]
    assert [parse_duration(text) for text in ("90s", "10 min", "1h30m", "1.5 hours")] == [90, 600, 5400, 5400]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budget": "accuracy:1"}, "needs a unit"),
        ({"budget": 0.01}, "needs a metric, an amount and a unit"),
        ({"budget": "acuracy:1pt"}, "Did you mean 'accuracy'"),
        ({"budget": "accuracy:-1pt"}, "negative"),
        ({"budget": "score:1pt"}, "score:1abs"),
        ({"budget": None}, "either a budget"),
        ({"target": "2x"}, "not both"),
        ({"budget": None, "target": "100%"}, "below 100%"),
        ({"budget": None, "target": "2x", "search": "classic"}, "classic needs a budget"),
        ({"budgets": "loss:1%"}, "Did you mean 'budget'"),
        ({"time_limit": 10}, "time_limit: .* a unit"),
        ({"confidence": 95}, "confidence: .*less than 1, not 95"),
        ({"method": "best"}, "'sparsegpt' or 'admm'"),
        ({"bounds": [0.9, 0.1]}, "wrong way round"),
        ({"model_args": "{width: 3}"}, "not JSON"),
        ({"data": None}, "data: is required"),
    ],
)
def test_a_wrong_spec_is_explained(change, message):
    with pytest.raises(SpecError, match=message):
        JobSpec(**BASE | change)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("field", JobSpec.model_fields)
@given(value=_JSON)
def test_any_value_is_refused_plainly_or_survives_a_round_trip(field, value):
    try:
        spec = JobSpec(**BASE | {field: value})
    except SpecError:
        return
    assert repr(JobSpec(**spec.model_dump())) == repr(spec)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_job_file_as_editors_save_it(tmp_path, encoding):
    path = tmp_path / "job.yaml"
    path.write_bytes("Name: café\r\nmodel: net.py:build\r\ndata: a.npz\r\nbudget:\r\n\t- loss: 1%\r\n".encode(encoding))
    spec = JobSpec(**read_job_file(path))
    assert (spec.name, spec.budget) == ("café", ["loss:1%"])
    assert spec.files() == {"model": str(tmp_path / "net.py"), "data": str(tmp_path / "a.npz")}


@pytest.mark.parametrize("content", [json.dumps({"model_args": {"eps": 1e-05}}), "model_args:\xa0{eps: 1e-5}"])
def test_a_number_with_an_exponent_is_a_number_in_json_and_yaml(tmp_path, content):
    (tmp_path / "job").write_text(content, encoding="utf-8")
    assert read_job_file(tmp_path / "job") == {"model_args": {"eps": 1e-05}}


@pytest.mark.parametrize("content", ["model: [", "- a list", "exclude: *.bias", "seed: 1\nSeed: 2", "seed: 1\nseed: 2"])
def test_a_broken_job_file_is_named(tmp_path, content):
    (tmp_path / "job.yaml").write_text(content)
    with pytest.raises(SpecError, match="job.yaml"):
        read_job_file(tmp_path / "job.yaml")
