import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

from evoprune import JobSpec, SpecError
from evoprune.pruning.data.examples import Batch
from evoprune.pruning.models.loading import load_model
from evoprune.pruning.spec import files
from evoprune.pruning.tasks.kinds import Classification
from evoprune.pruning.tasks.scores import Scores
from tests import hub, models
from tests.reading import load, whole


@pytest.fixture
def cnn():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.Flatten(), nn.Linear(216, 3))


@pytest.fixture
def images(tmp_path):
    hub.write_pictures(tmp_path / "images", 9, seed=1, names=["a", "b", "c"])
    return tmp_path / "images"


def test_an_image_folder_or_its_zip_reads_as_imagefolder_would_whatever_else_lies_in_it(cnn, images, tmp_path):
    x, y = map(torch.tensor, hub.pictures(9, seed=1))
    x = (x.permute(0, 3, 1, 2) / 255 - 0.4) / 0.2
    order = y.argsort(stable=True)
    hub.write_pictures(images / ".ipynb_checkpoints", 3, seed=2)
    (images / "a/Thumbs.db").write_text("junk")
    (images / "a/._0.PNG").write_text("junk")
    for data in (images, shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "images")):
        batch = whole(load(cnn, data, mean=0.4, std="0.2,0.2,0.2").examples["data"])
        torch.testing.assert_close((batch.x, batch.y), (x[order], y[order]))


def test_a_missing_class_needs_the_names(cnn, images):
    shutil.rmtree(images / "a")
    with pytest.raises(SpecError, match="has 2 classes .b, c. and the model 3"):
        load(cnn, images)
    assert load(cnn, images, classes="c,a,b").examples["data"].y.tolist() == [2, 2, 2, 0, 0, 0]


def test_an_odd_image_is_named(cnn, images):
    def check(**settings):
        examples = load(cnn, images, **settings).examples["data"]
        examples.collator.check(examples)
        return examples

    odd = images / "b/odd.png"
    Image.open(images / "b/1.PNG").resize((20, 12)).convert("RGBA").save(odd)
    with pytest.raises(SpecError, match="'b/odd.png' cannot be read: it is 12x20.* set image_size"):
        check()
    assert whole(check(image_size=8)).x.shape == (10, 3, 8, 8)
    odd.write_bytes(odd.read_bytes()[:100])
    with pytest.raises(SpecError, match="'b/odd.png' cannot be read"):
        check(image_size=8)


def test_a_zip_with_backslashes_unpacks_into_folders(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("outer\\", "outer\\empty\\", "outer\\cat\\1.png", "__MACOSX/outer/._1.png"):
            archive.writestr(name, "")
    unpacker = files.Unpacker()
    folder = unpacker.open(tmp_path / "a.zip", "data")
    assert files.files_under(folder) == [folder / "cat/1.png"] and (folder / "empty").is_dir()


@pytest.mark.parametrize("name", ["../outside.py", "/outside.py", "a\\..\\..\\outside.py", "C:/outside.py"])
def test_a_zip_that_points_outside_its_folder_is_refused(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "")
    with pytest.raises(SpecError, match="points outside its folder"):
        files.Unpacker().open(tmp_path / "a.zip", "model")


def test_a_zip_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SMALL_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(1 << 20))
    with pytest.raises(SpecError, match="would unpack to 1,048,576 bytes"):
        files.Unpacker().open(tmp_path / "a.zip", "data")


@pytest.mark.parametrize(
    "reference", ["project/nets/small.py:build", "project.zip:build", "project.zip:nets/small.py:build"]
)
def test_a_file_imports_its_neighbours_from_a_folder_or_a_zip(job, mlp, tmp_path, reference):
    (package := tmp_path / "project/nets").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(models.__file__, package / "parts.py")
    (package.parent / "project_sizes.py").write_text("HIDDEN = 48")
    (package / "small.py").write_text(
        "from project_sizes import HIDDEN\nfrom .parts import mlp\ndef build(): return mlp(HIDDEN)"
    )
    shutil.make_archive(tmp_path / "project", "zip", tmp_path, "project")
    unpacker = files.Unpacker()
    spec = JobSpec(**job | {"model": str(tmp_path / reference)})
    dense, _ = load_model(spec, locate=lambda text, field: unpacker.open(Path(text), field))
    torch.testing.assert_close(dense.build().state_dict(), mlp.state_dict())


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


@pytest.mark.filterwarnings("ignore")
@given(st.integers(6, 9), st.integers(2, 60), st.integers(0, 10**6))
def test_the_class_metrics_are_scikit_learns(classes, rows, seed):
    generator, task = torch.Generator().manual_seed(seed), Classification(classes)
    outputs, y = (
        torch.randint(4, (rows, classes), generator=generator).float(),
        torch.randint(classes - 1, (rows,), generator=generator),
    )
    sums = {key: value.double().numpy() for key, value in task.observe((outputs,), Batch(outputs, y)).items()}
    means = {key: value.mean() for key, value in task.finish(Scores(sums, np.ones(rows)), None, ()).sums.items()}
    said = outputs.argmax(1)
    assert means["macro-f1"] == pytest.approx(sklearn.metrics.f1_score(y, said, average="macro"))
    assert means["top-5"] == pytest.approx(sklearn.metrics.top_k_accuracy_score(y, outputs, k=5, labels=range(classes)))
    assert means["worst-class-recall"] == pytest.approx(
        sklearn.metrics.recall_score(y, said, labels=y.unique(), average=None).min()
    )
