"""The walk-throughs are run as they are written, on small inputs and with shorter searches."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer

from evoprune.pruning.spec.job import JobSpec
from tests import encoders, hub, texts
from tests.service.support import invoke
from tests.support import trained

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


@pytest.fixture
def follow(in_process, tmp_path, monkeypatch):
    """Gives what each of a page's code blocks printed. Python and `evoprune` run here, which saves importing torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def follow(page):
        said = []
        text = (ROOT / "docs/walkthroughs" / page).read_text()
        for language, code in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL):
            if language == "yaml":
                (tmp_path / code.split()[1]).write_text(code)
            elif language == "sh":
                said.append("".join(map(shell, code.replace("\\\n", "").splitlines())))
            elif language == "python":
                with redirect_stdout(io.StringIO()) as printed:
                    exec(code, {})
                said.append(printed.getvalue())
        return said

    before = set(sys.modules)
    yield follow
    users = {path.stem for path in tmp_path.iterdir()}
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in users:
            del sys.modules[name]


def shell(line):
    if not line.startswith("evoprune "):
        return subprocess.run(["bash", "-ec", line], stdout=subprocess.PIPE, text=True, check=True).stdout
    arguments = shlex.split(line, comments=True)[1:]
    if arguments[0] in ("run", "submit"):
        arguments += ["--generations=2", "--distill-steps=5"]
        if "--target" not in arguments:  # So few examples cannot bound a loss.
            arguments.append("--confidence=0.5")
    done = invoke(*arguments)
    assert done.exit_code == 0, f"{line}\n{done.stderr}"
    return done.stdout


def report(folder):
    return json.loads((folder / "report.json").read_text())


def test_own_cnn_with_an_image_folder(follow, tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    exec(NETS, nets := {})
    pixels, y = map(torch.tensor, hub.pictures(300, seed=0))
    x = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2) / 255, 32, mode="bilinear")
    model = trained(lambda: nets["Net"](3), (x - 0.5) / 0.25, y, steps=40)
    torch.save({"epoch": 3, "model": model.state_dict()}, tmp_path / "checkpoint.pt")
    hub.write_pictures(tmp_path / "valid", 240, seed=1, names=["ant", "bee", "cat"])

    checked, ran, loaded, _ = follow("cnn.md")
    assert "1 = bee" in checked and "fewer MACs" in ran
    result = report(tmp_path / "result")
    assert int(loaded.split()[0]) == result["size"]["pruned"]["parameters"] < result["size"]["dense"]["parameters"]
    assert report(tmp_path / "cautious")["size"]["pruned"]["nonzero"] == result["frontier"][0]["nonzero"]


def test_hugging_face_classifier_with_a_csv(follow, serving, tmp_path, monkeypatch):
    hub.saved(hub.classifier(), tmp_path / "my-model")
    hub.write_table(tmp_path / "reviews.csv", hub.reviews(200, seed=1))
    with serving(allow_code=False, real=True) as http:
        monkeypatch.setenv("EVOPRUNE_SERVER", str(http.base_url))
        checked, submitted, used = follow("classifier.md")
    assert "Praise" in checked and "succeeded  reviews" in submitted and "Praise" in used
    assert report(tmp_path / "result")["verdict"] == "verified"


def test_language_model_with_text(follow, tmp_path):
    hub.saved(hub.language_model(), tmp_path / "my-lm")
    for seed, name in enumerate(("valid.txt", "test.txt"), 1):
        (tmp_path / name).write_text("".join(" ".join(line) + "\n" for line in texts.sentences(500, seed)))
    half, within, generated, loaded = follow("language-model.md")
    assert "perplexity, test" in half and "(verified)" in within and generated.startswith("The weather")
    assert int(loaded.split()[0]) >= report(tmp_path / "half")["size"]["prunable"]["parameters"] / 2


def test_embedder_with_lines_of_text(follow, tmp_path, older_exporter):
    encoders.bert(tmp_path / "my-embedder")
    for seed, name in enumerate(("sentences.txt", "other.txt")):
        encoders.write_lines(tmp_path / name, encoders.sentences(200, seed))
    ran, served = follow("embedder.md")
    assert "A budget to start with: cosine" in ran and "of the top 10 kept" in ran and "general" in ran
    asked = ["A quiet film about two brothers", "How do I reset my password?"]
    old, new = (
        SentenceTransformer(each).encode(asked, normalize_embeddings=True) for each in ("my-embedder", "result/model")
    )
    cosines = [float(each) for each in re.findall(r"-?[\d.]+", served)]
    assert cosines == pytest.approx((old * new).sum(1).tolist(), abs=0.05)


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
