"""The walk-throughs are run as they are written, on small inputs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from evoprune.pruning.spec.job import JobSpec
from tests import hub, texts
from tests.support import on_one_backend, trained

ROOT = Path(__file__).parents[2]
NETS = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes):
        super().__init__(
            nn.Conv2d(3, 16, 3, 4), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU(),
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes),
        )
"""


def follow(page, folder, **variables):
    """What each of the page's commands printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path, **variables}, "capture_output": True, "text": True}
    said = []
    for language, code in re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs/walkthroughs" / page).read_text(), re.DOTALL):
        if language == "yaml":
            (folder / code.split()[1]).write_text(code)
        elif language:
            done = subprocess.run(["bash", "-ec", code] if language == "sh" else ["python", "-c", code], **options)
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            said.append(done.stdout)
    return said


def report(folder):
    return json.loads((folder / "report.json").read_text())


def test_own_cnn_with_an_image_folder(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    exec(NETS, nets := {})
    pixels, y = map(torch.tensor, hub.pictures(300, seed=0))
    x = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2) / 255, 32, mode="bilinear")
    model = trained(lambda: nets["Net"](3), (x - 0.5) / 0.25, y, steps=40)
    torch.save({"epoch": 3, "model": model.state_dict()}, tmp_path / "checkpoint.pt")
    hub.write_pictures(tmp_path / "valid", 240, seed=1, names=["ant", "bee", "cat"])

    checked, ran, loaded, _ = follow("cnn.md", tmp_path)
    assert "1 = bee" in checked and "fewer MACs" in ran
    result = report(tmp_path / "result")
    assert int(loaded.split()[0]) == result["size"]["pruned"]["parameters"] < result["size"]["dense"]["parameters"]
    assert report(tmp_path / "cautious")["size"]["pruned"]["nonzero"] == result["frontier"][0]["nonzero"]


@on_one_backend
def test_hugging_face_classifier_with_a_csv(tmp_path, http):
    hub.saved(hub.classifier(), tmp_path / "my-model")
    hub.write_table(tmp_path / "reviews.csv", hub.reviews(200, seed=1))
    checked, submitted, used = follow("classifier.md", tmp_path, EVOPRUNE_SERVER=str(http.base_url))
    assert "Praise" in checked and "succeeded  reviews" in submitted and "Praise" in used
    assert report(tmp_path / "result")["verdict"] == "verified"


def test_language_model_with_text(tmp_path):
    hub.saved(hub.language_model(), tmp_path / "my-lm")
    for seed, name in enumerate(("valid.txt", "test.txt"), 1):
        (tmp_path / name).write_text("".join(" ".join(line) + "\n" for line in texts.sentences(500, seed)))
    half, within, generated, loaded = follow("language-model.md", tmp_path)
    assert "perplexity, test" in half and "(verified)" in within and generated.startswith("The weather")
    assert int(loaded.split()[0]) >= report(tmp_path / "half")["size"]["prunable"]["parameters"] / 2


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_every_field_of_the_spec_is_described():
    page = (ROOT / "docs/job-spec.md").read_text()
    assert [name for name in JobSpec.model_fields if f"`{name}`" not in page] == []
