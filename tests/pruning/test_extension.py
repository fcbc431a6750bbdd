"""The kind of compression in docs/contributing.md is run as it is written, with no other change to the package."""

import re
import sys
from pathlib import Path

import pytest
from torch import nn

import evoprune
from evoprune.pruning import compression
from evoprune.pruning.spec.structures import STRUCTURES, Structure
from tests.support import accuracy, blobs, quick, trained

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
TILED = ["0.weight", "2.weight"]


@pytest.fixture
def tiles(tmp_path, monkeypatch):
    (tmp_path / "tiles").mkdir()
    for name, code in re.findall(r"```python\n# pruning/compression/(\S+)\n(.*?)```", GUIDE, re.DOTALL):
        (tmp_path / name).write_text(code, encoding="utf-8")
    monkeypatch.setattr(compression, "__path__", [*compression.__path__, str(tmp_path)])
    (line,) = re.findall(r'^ +("tiles": .*),$', GUIDE, re.MULTILINE)
    for name, structure in eval("{" + line + "}", {"Structure": Structure}).items():
        monkeypatch.setitem(STRUCTURES, name, structure)
    yield
    for name in [name for name in sys.modules if name.startswith(f"{compression.__name__}.tiles")]:
        del sys.modules[name]
    vars(compression).pop("tiles", None)


@pytest.fixture(scope="module")
def model():
    def build():
        return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5))

    return trained(build, *blobs(2000, seed=0))


def kept_tiles(result):
    """By name. Each tile must be whole or empty, and the report must agree."""
    kept = {}
    for name in TILED:
        nonzero = (result.model.get_parameter(name) != 0).unfold(0, 4, 4).unfold(1, 4, 4).sum((2, 3))
        assert set(nonzero.unique().tolist()) <= {0, 16}
        kept[name] = int(nonzero.count_nonzero())
    assert {group["name"]: group["kept"] for group in result.report["groups"]} == kept
    return kept


def test_it_is_searched_distilled_and_verified_under_a_budget(tiles, model):
    result = quick(model, blobs(3000, seed=1), "accuracy:3pt", structure="tiles", distill_steps=20)

    assert result.report["verdict"] == "verified"
    assert sum(kept_tiles(result).values()) < 0.7 * (24 + 64)
    fresh = blobs(20_000, seed=2)
    assert accuracy(result.model, *fresh) > accuracy(model, *fresh) - 0.03
    kept = result.model[2].weight != 0
    assert not result.model[2].weight[kept].equal(model[2].weight[kept])  # Only distillation moves them.
    assert result.report["skipped"] == [{"name": "4.weight", "reason": "tiles need sides that 4 divides, not [5, 32]"}]


def test_it_is_retrained_to_a_target(tiles, model, data):
    options = {"target": "4x", "train": blobs(1000, seed=3), "rounds": 2, "epochs": 1}
    result = quick(model, data, structure="tiles", **options)

    assert result.report["epochs_trained"] > 0
    assert sum(kept_tiles(result).values()) == (24 + 64) // 4


def test_its_own_reasons_reach_the_user(tiles, model, data):
    with pytest.raises(evoprune.SpecError, match="At most 44x is possible, since each layer keeps a tile"):
        quick(model, data, structure="tiles", target="100x")
    with pytest.raises(evoprune.SpecError, match="nothing to prune under structure: tiles.*sides that 4 divides"):
        quick(model, data, structure="tiles", include="4.weight")


@pytest.mark.parametrize("page", ["contributing.md", "architecture.md"])
def test_the_files_that_a_page_names_exist(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    paths = re.findall(r"`((?:pruning|workers|service|migrations|tests)/[\w./]*)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
