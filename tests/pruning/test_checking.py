"""What `check` finds before a job starts. A form shows each error beside the field that it carries."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from evoprune import JobSpec, SpecError
from evoprune.pruning.job.inputs import Inputs
from evoprune.pruning.job.preview import preview_job
from tests import models, texts
from tests.parts import inputs_of, prepare
from tests.support import MODELS, blobs, quick

X, Y = (each.numpy() for each in blobs(200, seed=5))
COLUMNS = [f"x{index}" for index in range(12)]


def check(**values):
    return preview_job(Inputs(JobSpec(**values)), ["cpu"])


def write_table(path, columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture(scope="module")
def _files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrong")
    arrays = {
        "narrow": {"x": X[:, :5], "y": Y},
        "words": {"x": X.astype(str), "y": Y},
        "nan": {"x": X * np.nan, "y": Y},
        "unpaired": {"x": X, "y": Y[:9]},
        "classes": {"x": X, "y": Y + 7},
        "unlabelled": {"x": X},
        "one": {"x": X[:1], "y": Y[:1]},
    }
    for name, each in arrays.items():
        np.savez(folder / f"{name}.npz", **each)
    torch.manual_seed(1)
    save_file(models.mlp().state_dict(), folder / "untrained.safetensors")
    torch.save(models.mlp(hidden=5).state_dict(), folder / "other.pt")
    (folder / "notes.txt").write_text("Remember the milk.\nAnd the bread, too.\nThat is all.\n")
    (folder / "latin.csv").write_bytes("caf\xe9,label\n1,2\n".encode("cp1252"))
    numbers = dict(zip(COLUMNS, X.T, strict=True))
    write_table(folder / "table.csv", numbers | {"label": Y})
    write_table(folder / "short.csv", {"x0": X[:, 0], "kind": Y})
    remarks = [f"seen on day {row}" for row in range(len(X))]
    write_table(folder / "remarks.csv", {"remark": remarks, "label": Y} | dict(reversed(numbers.items())))
    texts.write(folder / "text.txt", texts.sentences(40, seed=1))
    texts.write(folder / "vocabulary.txt", [[word] for word in texts.WORDS])
    texts.write(folder / "few.txt", [["<eos>"], ["a"]])
    for name in ("images", "broken"):
        (folder / name).mkdir()
        for index in range(12):
            Image.new("RGB", (2, 2), (index, len(name), 9 * (name == "images"))).save(folder / name / f"{index}.png")
    (folder / "broken/7.png").write_text("no image")
    return folder


@pytest.fixture
def files(_files, monkeypatch):
    monkeypatch.chdir(_files)


def assert_blames(field, attempt):
    with pytest.raises(SpecError) as raised:
        attempt()
    as_from_a_worker = pickle.loads(pickle.dumps(raised.value))
    assert [each["field"] for each in as_from_a_worker.by_field] == [field], str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("field", ["data", "holdout", "train", "test"])
@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("untrained.safetensors", "holds a model's weights"),
        ("other.pt", "is a torch file"),
        ("notes.txt", "notes.txt"),
        ("latin.csv", "not text in the encoding"),
        ("absent.npz", "does not exist"),
        ("narrow.npz", "does not accept"),
        ("words.npz", "Give numbers"),
        ("nan.npz", "NaN"),
        ("unpaired.npz", "Pair them"),
        ("remarks.csv", "input_columns"),
    ],
)
def test_a_wrong_file_is_blamed_on_its_field(job, files, field, file, words):
    assert words in assert_blames(field, lambda: check(**job | {field: file}))


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("model", {"model": f"{MODELS}:mlp()"}),
        ("model", {"model": "project.zip:mlp(hidden=3)"}),
        ("model", {"model": f"{MODELS}:absent"}),
        ("model", {"model": "builtin:absent"}),
        ("model", {"model": "other.pt"}),
        ("model_args", {"model_args": {"width": 3}}),
        ("weights", {"weights": "other.pt"}),
        ("weights", {"weights": "notes.txt"}),
        ("weights", {"weights": "untrained.safetensors"}),
        ("weights", {"weights": None}),
        ("weights", {"model": "builtin:lenet5"}),
        ("data", {"data": "one.npz"}),
        ("holdout", {"holdout": "classes.npz"}),
        ("holdout", {"holdout": "unlabelled.npz"}),
        ("holdout", {"data": "table.csv", "holdout": "table.csv"}),
        ("holdout", {"data": "table.csv", "holdout": "short.csv"}),
        ("train", {"holdout": "table.csv", "train": "table.csv"}),
        ("test", {"test": "one.npz"}),
        ("test", {"data": "table.csv", "test": "short.csv", "label_column": "label"}),
        ("label_column", {"data": "table.csv", "label_column": "absent"}),
        ("input_columns", {"data": "table.csv", "input_columns": "x0,absent"}),
        ("input_columns", {"data": "table.csv", "input_columns": "x0,X0"}),
        ("input_columns", {"data": "table.csv", "input_columns": "x0,label", "label_column": "Label"}),
        ("input_columns", {"input_columns": "x0"}),
        ("vocabulary", {"vocabulary": "few.txt"}),
        ("classes", {"classes": "a,b"}),
        ("budget", {"budget": None}),
        ("budget", {"budget": "bleu:1pt"}),
        ("budget", {"data": "unlabelled.npz"}),
        ("exclude", {"exclude": "*"}),
        ("groups", {"groups": {"stem": "absent.*"}}),
        ("structure", {"structure": "blocks"}),
    ],
    ids=lambda value: str(value).replace(str(MODELS), "models.py"),
)
def test_any_other_wrong_input_is_blamed_on_its_field(job, files, field, change):
    assert_blames(field, lambda: check(**job | change))


@pytest.mark.parametrize(
    ("field", "file"),
    [
        *(("vocabulary", file) for file in (None, "few.txt", "notes.txt", "other.pt")),
        *((field, "other.pt") for field in ("holdout", "train", "test")),
    ],
)
def test_wrong_text_is_blamed_on_its_field(files, field, file):
    options = {"vocabulary": "vocabulary.txt", field: file}
    assert_blames(field, lambda: prepare(models.TimeFirstLm(len(texts.WORDS)), "text.txt", **options))


def test_an_image_that_is_decoded_late_is_blamed_on_its_field(mlp, files):
    assert "7.png" in assert_blames("test", lambda: prepare(mlp, "images", test="broken"))


def test_named_inputs_with_no_labels_are_refused_for_the_labels(tmp_path):
    np.savez(tmp_path / "pairs.npz", input1=X, input2=X)
    with pytest.raises(SpecError, match="accuracy:1pt needs labels, and data .* has none"):
        prepare(nn.Bilinear(12, 12, 4), tmp_path / "pairs.npz", "accuracy:1pt")


def test_input_columns_are_read_in_their_order_and_listed(job, files):
    plain = check(**job | {"data": "table.csv"})
    named = check(**job | {"data": "remarks.csv", "input_columns": ",".join(COLUMNS)})
    assert named["dense"] == plain["dense"]
    assert named["spec"]["input_columns"] == plain["spec"]["input_columns"] == COLUMNS


def test_a_row_of_totals_is_pointed_out(job, tmp_path):
    columns = {name: [*each, each.sum()] for name, each in zip(COLUMNS, X.T.astype(float), strict=True)}
    write_table(tmp_path / "t.csv", {"who": ["someone"] * len(X) + ["Total"]} | columns)
    preview = check(**job | {"data": tmp_path / "t.csv", "input_columns": COLUMNS, "budget": None, "target": "2x"})
    assert any("line 202 is the sum of the others" in each for each in preview["warnings"])


def test_an_error_that_is_rounding_noise_gets_an_absolute_budget():
    model, x = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 1)), torch.tensor(X)
    y = model.double()(x.double()).detach().float()
    preview = preview_job(inputs_of(model.float(), (x, y), "mse:5%"), ["cpu"])
    suggested = preview["suggested_budget"]
    assert float(suggested.removeprefix("mse:").removesuffix("abs")) == pytest.approx(0.01 * float(y.var()), rel=0.4)
    assert all(each.endswith("abs") for each in preview["tightest_budgets"])
    assert any("rounding noise" in each and suggested in each for each in preview["warnings"])


def test_a_time_limit_that_is_too_short_is_named_with_one_that_would_do(job, mlp, data):
    (warning,) = (each for each in check(**job, time_limit="1s")["warnings"] if "time_limit" in each)
    assert "of 1s will be overrun" in warning and "Give at least " in warning
    assert not any("time_limit" in each for each in check(**job, time_limit="10m")["warnings"])
    assert any("of 1s will be overrun" in each for each in quick(mlp, data, time_limit="1s").report["warnings"])
