from functools import partial

import pytest
import torch
from PIL import Image

from evoprune import SpecError
from evoprune.pruning.models.pretrained.vision import VisionModel
from tests import hub
from tests.exporting import assert_same_state, loaded
from tests.support import quick, trained

timm = pytest.importorskip("timm", reason="needs the vision extra")
torchvision = pytest.importorskip("torchvision", reason="needs the vision extra")


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("timm:resnet10t", lambda: timm.create_model("resnet10t", num_classes=3)),
        ("torchvision:shufflenet_v2_x0_5", lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3)),
    ],
)
def test_a_named_architecture_takes_the_users_weights_and_forgets_the_librarys_labels(tmp_path, name, build):
    model = build()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    dense, pretrained = loaded(name, weights=tmp_path / "w.pt", model_args={"num_classes": 3})
    assert_same_state(dense.build(), model)
    assert pretrained.label_names() is None


def test_a_job_prunes_a_named_architecture_on_an_image_folder(tmp_path):
    x, y = hub.pictures(300, seed=0)
    build = partial(timm.create_model, "resnet10t", num_classes=3)
    model = trained(build, torch.tensor(x).permute(0, 3, 1, 2) / 255, torch.tensor(y), 60)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    data = hub.write_pictures(tmp_path / "images", 90, seed=1, names=["a", "b", "c"])
    options = {"weights": tmp_path / "w.pt", "model_args": {"num_classes": 3}, "image_size": 8, "mean": 0, "std": 1}
    result = quick("timm:resnet10t", data, target="30%", method="magnitude", search="rules", **options)
    assert result.report["metrics"]["holdout"]["pruned"]["accuracy"] > 0.9
    build().load_state_dict(result.model.state_dict())


@pytest.mark.parametrize("name", ["timm:vit_tiny_patch16_224", "torchvision:resnet18"])
def test_a_library_brings_its_preprocessing_and_spares_a_transformers_ends(name):
    named = VisionModel(*name.split(":"), {})
    known = named.preprocessing_and_labels(model := named.build(), pretrained=True)
    assert known.image_transform()(Image.new("L", (300, 260))).shape == (3, 224, 224)
    assert known.label_names()[1].startswith("goldfish")
    assert ({"pos_embed", "head.weight"} <= known.spared(model)) == ("vit" in name)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(SpecError, match="Did you mean 'resnet18'"):
        VisionModel("torchvision", "resnett18", {}).build()
