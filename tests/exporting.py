"""Loading a model as a job does, for tests that then write its files without running one, and opening them."""

import os

import torch

from evoprune import JobSpec
from evoprune.pruning.export.onnx_session import onnx_module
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


def session(path):
    runtime = onnx_module("onnxruntime")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    return runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def served(path, **inputs):
    exported = session(path)
    outputs = exported.run(None, {name: each.numpy() for name, each in inputs.items()})
    return {each.name: torch.from_numpy(value) for each, value in zip(exported.get_outputs(), outputs, strict=True)}
