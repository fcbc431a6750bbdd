import itertools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from evoprune import JobSpec, SpecError
from evoprune.pruning.spec.coercion import read_rates
from evoprune.pruning.spec.files import text_lines
from evoprune.pruning.spec.quantities import Budget, parse_budget, parse_duration, parse_target
from evoprune.service.job_files import over_job_file, read_job_file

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


@pytest.mark.parametrize(
    ("field", "texts", "message"),
    [
        ("budget", ["accuracy:0 5pt", "accuracy:1 5pt", "loss:1. 5%", "loss:0,5%", "mse:1 e3abs"], "within a number"),
        ("budget", ["recall@1 0:1pt", "accuracy:1\xa05pt"], "within a number"),
        ("budget", ["accuracy:-1pt", "accuracy:- 1pt", "accuracy:-0pt", "accuracy:\N{MINUS SIGN}1pt"], "negative"),
        ("budget", ["recall@-5:1pt", "-accuracy:1pt"], "unknown metric"),
        ("budget", ["accuracy:1pt loss:5%", "accuracy:1pt; loss:5%"], "Put commas between them"),
        ("budget", ["accuracy:1ptpt"], "other than 'ptpt': write accuracy:1pt"),
        ("budget", ["accuracy:500pt", "f1:100%", "agreement:1abs", "recall@5:100pt"], "allows any loss"),
        ("budget", ["bleu:100pt", "cosine:2abs", "loss:1%, top-5:150%"], "allows any loss"),
        ("target", ["1 0x", "5 0%", "1,500kB", "0 5ms"], "within a number"),
        ("target", ["-2x", "2xx", "-5ms"], "a real cut"),
        ("time_limit", ["1 0m", "1h 3 0m"], "within a number"),
        ("time_limit", ["-1m", "1h-30m", "1mm"], "positive amount"),
        ("max_output_error", ["1 0%"], "within a number"),
        ("max_output_error", ["-5%", "5%%"], "positive amount"),
    ],
)
def test_a_quantity_is_never_read_as_another(field, texts, message):
    for text in texts:
        with pytest.raises(SpecError, match=message) as raised:
            JobSpec(**BASE | {field: text})
        assert [each["field"] for each in raised.value.by_field] == [field]


@pytest.mark.parametrize("text", ["age, mass [kg]", "[age, mass [kg]]"])
def test_a_name_in_a_list_keeps_its_brackets(text):
    assert JobSpec(**BASE | {"input_columns": text}).input_columns == ["age", "mass [kg]"]


def test_a_wide_budget_that_still_limits_is_taken():
    budgets = ["accuracy:99pt", "perplexity:500pt", "loss:200%", "bleu:5abs", "score:500abs"]
    assert JobSpec(**BASE | {"budget": budgets}).budget == budgets


def test_points_are_absolute_and_percent_is_relative():
    assert parse_budget("accuracy:2pt").allowed(0.5) == pytest.approx(0.02)
    assert parse_budget("accuracy:2%").allowed(0.5) == pytest.approx(0.01)
    assert parse_budget("perplexity:2pt").allowed(30) == 2


def test_targets_and_durations():
    assert [parse_target(text).share for text in ("75%", "10X")] == [0.25, 0.1]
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
        ({"encoding": "auto"}, "encoding: 'auto' is not a text encoding"),
        ({"encoding": "base64"}, "not a text encoding"),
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


@given(values=st.lists(_JSON, min_size=4, max_size=4))
def test_any_value_is_refused_plainly_or_survives_a_round_trip(values):
    for field, value in itertools.product(JobSpec.model_fields, values):
        try:
            spec = JobSpec(**BASE | {field: value})
        except SpecError:
            continue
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


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
@pytest.mark.parametrize("read", [read_job_file, read_rates])
def test_job_files_and_rates_files_are_always_utf_8(tmp_path, read, encoding, line):
    (tmp_path / "job.yaml").write_bytes(f"encoding: {encoding}\nname: café\n".encode(encoding))
    with pytest.raises(SpecError, match=f"job.yaml': line {line} is not UTF-8 text.* Save the file as UTF-8"):
        read(tmp_path / "job.yaml")


@example(4097, "\r", "utf-8")  # The line before it ends exactly where a block does.
@given(st.integers(1, 5000), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "cp1252", "gbk"]))
def test_a_bad_byte_is_reported_with_its_line_however_deep_it_lies(tmp_path_factory, line, end, encoding):
    path = tmp_path_factory.getbasetemp() / "bad-byte.txt"
    path.write_bytes((f"café{end}" * (line - 1)).encode(encoding) + b"a\x81 b" + f"{end}more{end}".encode())
    with pytest.raises(SpecError, match=f"^data: line {line} is not text in the encoding {encoding}. Set encoding"):
        list(text_lines(path, "data", encoding))


def test_a_given_goal_replaces_the_job_files(tmp_path):
    (tmp_path / "job.yaml").write_text("target: 2x\nseed: 3")
    assert over_job_file(tmp_path / "job.yaml", {"budget": "loss:1%"}) == {"seed": 3, "budget": "loss:1%"}
    assert over_job_file(tmp_path / "job.yaml", {"budget": []})["target"] == "2x"
