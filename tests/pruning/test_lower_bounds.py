"""The oldest releases that pyproject.toml allows must be ones that torch and transformers can work with."""

import re
import tomllib
from importlib.metadata import requires
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
OURS = [*PROJECT["dependencies"], *EXTRAS["hf"], *EXTRAS["onnx"]]
LOWEST = {
    each.name.lower(): Version(bound.version)
    for each in map(Requirement, OURS)
    for bound in each.specifier
    if bound.operator == ">="
}
# Torch states no version of onnxscript, but imports a module that is made for it. These releases have each.
ONNXSCRIPT_WITH = {"torch_2_11": "0.6"}


@pytest.mark.parametrize("package", ["torch", "transformers", "onnxscript"])
def test_our_lower_bounds_meet_theirs(package):
    needed = [each for each in map(Requirement, requires(package)) if each.name.lower() in LOWEST]
    applying = [each for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    assert not [str(each) for each in applying if LOWEST[each.name.lower()] not in each.specifier]


def test_the_lowest_onnxscript_has_what_torch_imports():
    sources = (each.read_text("utf-8") for each in (Path(torch.__file__).parent / "onnx/_internal").rglob("*.py"))
    imported = {name for source in sources for name in re.findall(r"_framework_apis\.(torch_\w+)", source)}
    assert imported and all(Version(ONNXSCRIPT_WITH[name]) <= LOWEST["onnxscript"] for name in imported)
