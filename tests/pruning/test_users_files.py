import shutil
import zipfile

import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

from evoprune import JobSpec, SpecError
from evoprune.pruning.data import arrays as reading
from evoprune.pruning.data import shapes as fitting
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.spec import archives
from evoprune.pruning.tasks.classification import Classification
from tests import hub, models
from tests.support import accuracy, blobs, quick, trained


@pytest.fixture(scope="module")
def cnn():
    x, y = hub.pictures(600, seed=0)
    x = (torch.tensor(x).permute(0, 3, 1, 2) / 255 - 0.4) / 0.2
    return trained(
        lambda: nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(216, 3)), x, torch.tensor(y)
    )


@pytest.fixture
def images(tmp_path):
    data = hub.write_pictures(tmp_path / "images", 120, seed=1, names=["a", "b", "c"])
    return {"data": data, "mean": 0.4, "std": "0.2,0.2,0.2", "target": "2x", "search": "rules"}


def test_an_image_folder_or_its_zip_reads_as_imagefolder_would_whatever_else_lies_in_it(cnn, images, tmp_path):
    x, y = hub.pictures(120, seed=1)
    expected = accuracy(cnn, (torch.tensor(x).permute(0, 3, 1, 2) / 255 - 0.4) / 0.2, torch.tensor(y))
    hub.write_pictures(tmp_path / "images/.ipynb_checkpoints", 3, seed=2)
    (tmp_path / "images/a/Thumbs.db").write_text("junk")
    (tmp_path / "images/a/._0.PNG").write_text("junk")
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "images")
    first, second = (quick(cnn, **images | {"data": data}).report["metrics"] for data in (images["data"], zipped))
    assert first == second
    assert (first["search"]["dense"]["accuracy"] + first["holdout"]["dense"]["accuracy"]) / 2 == pytest.approx(expected)


def test_a_missing_class_needs_the_names_and_a_wrong_order_stops_the_job(cnn, images, tmp_path):
    with pytest.raises(SpecError, match="near chance"):
        quick(cnn, **images, classes="b,c,a")
    shutil.rmtree(tmp_path / "images/a")
    with pytest.raises(SpecError, match="has 2 classes .b, c. and the model 3"):
        quick(cnn, **images)
    assert quick(cnn, **images, classes=["a", "b", "c"]).report["metrics"]["holdout"]["dense"]["accuracy"] > 0.95


def test_an_odd_image_is_named_before_the_search(cnn, images, tmp_path):
    odd = tmp_path / "images/b/odd.png"
    Image.open(tmp_path / "images/b/1.PNG").resize((20, 12)).convert("RGBA").save(odd)
    with pytest.raises(SpecError, match="'b/odd.png' cannot be read: it is 12x20.* set image_size"):
        quick(cnn, **images)
    assert quick(cnn, **images, image_size=8).report["metrics"]["holdout"]["dense"]["accuracy"] > 0.95
    odd.write_bytes(odd.read_bytes()[:100])
    with pytest.raises(SpecError, match="'b/odd.png' cannot be read"):
        quick(cnn, **images, image_size=8)


@pytest.mark.parametrize("name", ["../outside.py", "/outside.py", "a\\..\\..\\outside.py", "C:/outside.py"])
def test_a_zip_that_points_outside_its_folder_is_refused(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "")
    with pytest.raises(SpecError, match="points outside its folder"):
        archives.Unpacker().open(tmp_path / "a.zip", "model")


def test_a_zip_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_SMALL_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(1 << 20))
    with pytest.raises(SpecError, match="would unpack to 1,048,576 bytes"):
        archives.Unpacker().open(tmp_path / "a.zip", "data")


@pytest.mark.parametrize(
    "reference", ["project/nets/small.py:build", "project.zip:build", "project.zip:nets/small.py:build"]
)
def test_a_file_imports_its_neighbours_from_a_folder_or_a_zip(job, tmp_path, reference):
    (package := tmp_path / "project/nets").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(models.__file__, package / "parts.py")
    (package.parent / "project_sizes.py").write_text("HIDDEN = 48")
    (package / "small.py").write_text(
        "from project_sizes import HIDDEN\nfrom .parts import mlp\ndef build(): return mlp(HIDDEN)"
    )
    shutil.make_archive(tmp_path / "project", "zip", tmp_path, "project")
    assert quick(**job | {"model": str(tmp_path / reference)}).report["verdict"] == "verified"


def loaded(model, path):
    return load_model(JobSpec(model="live", weights=path, data="-", target="2x"), model)[0].state


def test_shards_are_joined_and_a_missing_one_is_named(mlp, tmp_path):
    state = mlp.half().state_dict()
    shards = {key: f"model-{key[0]}.safetensors" for key in state}
    for name in set(shards.values()):
        save_file({key: state[key] for key in state if shards[key] == name}, tmp_path / name)
    torch.testing.assert_close(loaded(models.mlp(), tmp_path), state, rtol=0, atol=0)
    (tmp_path / "model.safetensors.index.json").write_text(str({"weight_map": shards}).replace("'", '"'))
    torch.testing.assert_close(loaded(models.mlp(), tmp_path / "model.safetensors.index.json"), state, rtol=0, atol=0)
    (tmp_path / "model-2.safetensors").unlink()
    with pytest.raises(SpecError, match="model-2.safetensors are missing"):
        loaded(models.mlp(), tmp_path)


def test_parts_that_together_cover_the_model_are_merged(tmp_path):
    def build():
        return nn.ModuleDict({"body": nn.Linear(3, 4), "generator": nn.Sequential(nn.Linear(4, 2))})

    state = (model := build()).state_dict()
    parts = {
        "model": {key: value for key, value in state.items() if "body" in key},
        "generator": model["generator"].state_dict(),
    }
    torch.save(parts | {"optim": torch.optim.Adam(model.parameters()).state_dict()}, tmp_path / "step.pt")
    torch.testing.assert_close(loaded(build(), tmp_path / "step.pt"), state)


def test_masks_left_by_torchs_pruning_are_folded(mlp, tmp_path):
    prune.l1_unstructured(mlp[0], "weight", 0.5)
    torch.save(mlp.state_dict(), tmp_path / "masked.pt")
    assert torch.equal(loaded(models.mlp(), tmp_path / "masked.pt")["0.weight"], mlp[0].weight)


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_normalised_layer_is_skipped_with_its_reason(wrap, data):
    model = trained(lambda: nn.Sequential(wrap(nn.Linear(12, 32)), nn.ReLU(), nn.Linear(32, 4)), *blobs(1000, seed=0))
    report = quick(model, data, target="2x").report
    assert [group["name"] for group in report["groups"]] == ["2.weight"]
    assert all("computed from it" in each["reason"] for each in report["skipped"]) and report["skipped"]


@pytest.mark.parametrize("as_dict", [False, True])
def test_named_inputs_reach_forward_as_keywords_or_as_a_dict(mlp, data, as_dict):
    class Halves(nn.Sequential):
        def forward(self, batch):
            x = torch.cat([batch["left"], batch["right"]], 1)
            return {"hidden": x, "logits": super().forward(x) if x.isfinite().all() else x}

    class Keywords(Halves):
        def forward(self, left, right):
            return super().forward({"left": left, "right": right})

    named = {"left": data[0][:, :5], "right": data[0][:, 5:].double(), "labels": data[1]}
    assert quick((Halves if as_dict else Keywords)(*mlp), named).report["metrics"] == quick(mlp, data).report["metrics"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_array_is_mapped_and_gives_the_same_result(mlp, data, tmp_path, monkeypatch, save):
    save(tmp_path / "valid.npz", x=data[0].double().numpy().reshape(-1, 3, 4), y=data[1])
    expected = quick(mlp, tmp_path / "valid.npz").report["metrics"]
    for module in (fitting, reading):
        monkeypatch.setattr(module, "MAPPED_FROM_BYTES", 20_000)
    monkeypatch.setattr(
        np.lib.format, "read_array", lambda *a, read=np.lib.format.read_array, **k: read(*a, **k).reshape(1200)
    )
    assert quick(mlp, tmp_path / "valid.npz").report["metrics"] == expected


def test_max_examples_caps_what_is_scored_evenly_by_class_and_the_rest_calibrates(mlp, data):
    report = quick(mlp, data, max_examples=200, test=blobs(500, seed=2)).report
    assert [report["metrics"][split]["examples"] for split in ("search", "holdout", "test")] == [100, 100, 200]
    assert (report["spec"]["max_examples"], report["search"]["calibration_examples"]) == (200, 500)
    assert [each["examples"] for each in report["classes"]] == pytest.approx(
        (data[1].bincount() / 12).tolist(), abs=1.5
    )


def test_a_batch_that_runs_out_of_memory_is_halved_and_not_scored_as_bad(mlp, data):
    class Tight(nn.Sequential):
        def forward(self, x):
            if len(x) > 100 and not self[0].weight.all():
                raise torch.OutOfMemoryError
            return super().forward(x)

    report, roomy = quick(Tight(*mlp), data).report, quick(mlp, data).report
    assert report["size"]["compression"] == pytest.approx(roomy["size"]["compression"], rel=0.1)
    assert any("Memory ran out" in warning for warning in report["warnings"])


@pytest.mark.filterwarnings("ignore")
@given(st.integers(6, 9), st.integers(2, 60), st.integers(0, 10**6))
def test_the_class_metrics_are_scikit_learns(classes, rows, seed):
    generator, task = torch.Generator().manual_seed(seed), Classification(classes)
    outputs, y = (
        torch.randint(4, (rows, classes), generator=generator).float(),
        torch.randint(classes - 1, (rows,), generator=generator),
    )
    sums = {key: value.double().numpy() for key, value in task.observe(outputs, y).items()}
    means = {key: value.mean() for key, value in (sums | task.derive(sums)).items()}
    said = outputs.argmax(1)
    assert means["macro-f1"] == pytest.approx(sklearn.metrics.f1_score(y, said, average="macro"))
    assert means["top-5"] == pytest.approx(sklearn.metrics.top_k_accuracy_score(y, outputs, k=5, labels=range(classes)))
    assert means["worst-class-recall"] == pytest.approx(
        sklearn.metrics.recall_score(y, said, labels=y.unique(), average=None).min()
    )


def test_a_budget_on_the_worst_class_holds_and_each_class_is_reported(mlp, data):
    x, y = blobs(1500, seed=2)
    result = quick(mlp, data, ["Worst-class recall: 2pt", "f1:5pt"], holdout=(x, y))
    with torch.no_grad():
        dense, pruned = (
            sklearn.metrics.precision_recall_fscore_support(y, m(x).argmax(1)) for m in (mlp, result.model)
        )
    assert dense[1].min() - pruned[1].min() <= 0.02
    for name, values in zip(("precision", "recall", "f1"), pruned, strict=False):
        assert [each["pruned"][name] for each in result.report["classes"]] == pytest.approx(values)
