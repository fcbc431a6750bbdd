"""A job of release 71ab13a goes on, though its model has a group that that release left whole."""

import json
import runpy
import time

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from evoprune.pruning.runtime.snapshots import REPEATED_ROUNDS, REPEATED_SEARCH, SNAPSHOT, Snapshots
from evoprune.workers.launch import launch
from tests.compatibility.stored import unpack
from tests.parts import inputs_of
from tests.support import accuracy, blobs, trained


class Shuffled(nn.Linear):
    def forward(self, x):
        return super().forward(x).unflatten(1, (2, -1)).mT.flatten(1)


def normalised():
    return nn.Sequential(weight_norm(nn.Linear(12, 16)), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def divided():
    return nn.Sequential(Shuffled(12, 16), *normalised()[1:])


def cut_off_after_one_round(model, fingerprint, folder):
    """The stored snapshot, with this model's round: that release could only narrow its second layer."""
    unpack("runs/channels/out.tar.xz", folder)
    resume = folder / "out/.resume"
    stored = json.loads((resume / SNAPSHOT).read_text()) | {"fingerprint": fingerprint}
    (resume / SNAPSHOT).write_text(json.dumps(stored))
    for name, step in stored["steps"].items():
        if "weights" in step:
            kept, state = torch.arange(16) < (16 if name == "start" else 12), model.state_dict()
            rows = {key: state[key][kept] for key in ("2.weight", "2.bias")}
            save_file(rows | {"4.weight": state["4.weight"][:, kept], "#kept": kept}, resume / step["weights"])
    return resume


@pytest.mark.parametrize(
    ("build", "groups", "warning"),
    [
        (normalised, "tensor", REPEATED_ROUNDS),
        (divided, "single", REPEATED_ROUNDS),
        (divided, "tensor", REPEATED_SEARCH),
    ],
    ids=["a new group comes first", "it shares a rate with an old one", "it comes last"],
)
def test_rounds_are_kept_where_they_fit_the_groups_and_otherwise_repeated(build, groups, warning, tmp_path):
    data = blobs(400, seed=0)
    model = trained(build, *data, steps=40)
    options = {"structure": "channels", "groups": groups, "search": "rules", "distill_steps": 0, "workers": 1}
    inputs = inputs_of(model, data, train=blobs(200, seed=1), rounds=2, epochs=1, **options)
    snapshots, out = Snapshots(cut_off_after_one_round(model, inputs.fingerprints[0], tmp_path)), tmp_path / "result"
    out.mkdir()
    launch(inputs, ["cpu"], out, lambda _: None, time.time(), True, snapshots)

    assert warning in json.loads((out / "report.json").read_text())["warnings"]
    pruned = runpy.run_path(out / "load.py")["load_pruned"](build(), out / "packed.safetensors").eval()
    assert sum(layer.weight.numel() for layer in pruned[::2]) <= (12 + 16 + 4) * 16 / 2
    assert accuracy(pruned, *data) > accuracy(model, *data) - 0.1
