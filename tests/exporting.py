"""Loading a model as a job does, for tests that then write its files without running one."""

import torch

from evoprune import JobSpec
from evoprune.pruning.models.loading import load_model


def loaded(model, **options):
    """The dense model and what its library knows, for a module or the spec's `model`."""
    live = model if isinstance(model, torch.nn.Module) else None
    spec = JobSpec(model="tests.models:mlp" if live is not None else str(model), data="-", target="2x", **options)
    return load_model(spec, live)


def dense_model(model, **options):
    return loaded(model, **options)[0]


def assert_same_state(found, expected):
    torch.testing.assert_close(dict(found.state_dict()), dict(expected.state_dict()), rtol=0, atol=0)
