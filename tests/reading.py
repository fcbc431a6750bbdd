"""Reading a job's data with no job around it."""

from types import SimpleNamespace

import torch

from evoprune import JobSpec
from evoprune.pruning.models.pretrained.base import Pretrained
from evoprune.pruning.spec.files import Unpacker, existing_path
from evoprune.pruning.spec.job import DATA_FIELDS
from evoprune.pruning.tasks.datasets import load_datasets

_UNPACKER = Unpacker()  # What it unpacks lasts as long as it does.


@torch.no_grad()
def load(model, data, notes=None, pretrained=None, **settings):
    """What `load_datasets` makes of paths and of tensors. Its warnings are added to `notes`."""
    settings = {"budget": "loss:1%", "data": data} | settings
    live = {name: settings[name] for name in DATA_FIELDS if isinstance(settings.get(name), tuple | dict | torch.Tensor)}
    inputs = SimpleNamespace(
        spec=JobSpec(model="live", **settings | dict.fromkeys(live, "live")),
        data=live,
        own_score=None,
        open=lambda text, field: _UNPACKER.open(existing_path(text, field), field),
    )
    return load_datasets(inputs, model.eval(), pretrained or Pretrained(), [] if notes is None else notes)


def whole(examples):
    """All rows as one batch."""
    return examples.collator.batch(examples, slice(None))


def assert_same(first, second):
    one, other = (whole(each.examples["data"]) for each in (first, second))
    torch.testing.assert_close((one.x, one.y), (other.x, other.y), rtol=0, atol=0)
