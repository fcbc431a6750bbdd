"""Whatever a program could name in release 71ab13a is still there. `test_server.py` has the routes."""

import pytest

from evoprune import JobSpec
from tests.compatibility import surface
from tests.compatibility.stored import read

THEN = read("surface.json")
# Each of these needs an upgrade step in CHANGELOG.md.
CHANGED = {"JobSpec.confidence defaults to None"}


@pytest.mark.parametrize(
    ("part", "list_now"),
    [("python", surface.python_names), ("commands", surface.commands), ("settings", surface.settings)],
)
def test_no_name_argument_flag_or_setting_is_gone(part, list_now):
    assert set(THEN[part]) - set(list_now()) - CHANGED == set()


@pytest.mark.parametrize("field", THEN["choices"])
def test_every_choice_of_the_spec_is_still_taken(field):
    job = {"model": "builtin:mlp", "weights": "mlp.safetensors", "data": "valid.npz", "budget": "loss:5%"}
    needs = {"minimize": {"structure": "channels"}, "optimizer": {"train": "train.npz", "epochs": 1}}
    for value in THEN["choices"][field]:
        spec = JobSpec(**job, **needs.get(field, {}), **{field: value})
        assert getattr(spec, field) in (value, [value])
