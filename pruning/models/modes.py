"""Runs of a user's model in another mode than plain inference, which leave no trace on it or on the random state."""

import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from evoprune.pruning.models.outputs import ModelInput, Tokens, call
from evoprune.pruning.models.precision import widened
from evoprune.pruning.models.pretrained.huggingface import is_hugging_face
from evoprune.pruning.models.standalone import set_attributes
from evoprune.pruning.models.tensors import fusing_attributes

_TRIAL_TOKENS = 24


@contextmanager
def seeded() -> Iterator[None]:
    """The same random numbers each time, and afterwards the caller's random state."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def in_training(model: nn.Module) -> Iterator[None]:
    """Training mode that leaves no trace on the model's tensors, modes and attributes, or on the random state."""
    modules = [(each, each.training, dict(vars(each)), dict(each._buffers.items())) for each in model.modules()]
    # Hugging Face's models write to no parameter, and may be too large to copy.
    tensors = [*model.buffers()] if is_hugging_face(model) else [*model.buffers(), *model.parameters()]
    originals = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.clone()
        with seeded(), warnings.catch_warnings(action="ignore"):
            model.train()
            yield
    finally:
        for tensor, data, requires_grad in originals:
            tensor.data, tensor.requires_grad = data, requires_grad
        for module, training, attributes, buffers in modules:
            vars(module).clear()
            vars(module).update(attributes)
            module.training = training  # A scripted module keeps it elsewhere.
            for name, buffer in buffers.items():
                module._buffers[name] = buffer


@contextmanager
def differentiable(model: nn.Module, parameters: Sequence[Tensor], spared: Sequence[Tensor] = ()) -> Iterator[None]:
    """Let gradients reach `parameters` while the model stays in eval mode. All but the `spared` tensors are in fp32."""
    recurrent = [(each, each.training, each.dropout) for each in model.modules() if isinstance(each, nn.RNNBase)]
    with widened(model, spared, write_back=True), torch.enable_grad():
        try:
            for layer, _, _ in recurrent:  # cuDNN differentiates these only in training mode.
                layer.training, layer.dropout = True, 0.0
                layer.flatten_parameters()
            for parameter in parameters:
                parameter.requires_grad_(True)
            yield
        finally:
            for layer, training, dropout in recurrent:
                layer.training, layer.dropout = training, dropout
            for parameter in parameters:
                parameter.requires_grad_(False)
                parameter.grad = None


@contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    """Torch's own transformer layers call their modules, on plain tensors, so that hooks can watch them."""
    fused = fusing_attributes(model)
    try:
        set_attributes(model, dict.fromkeys(fused, 0))
        yield
    finally:
        set_attributes(model, fused)


def training_batch(x: ModelInput) -> ModelInput:
    """BatchNorm refuses to train on a single row."""
    return x if len(x) > 1 else x[[0, 0]]


def training_error(model: nn.Module, x: ModelInput) -> str | None:
    """What the batch raises in training mode. A model that needs labels there raises even when it is whole."""
    try:
        with in_training(model):
            call(model, training_batch(x))
    except Exception as error:
        return repr(error)
    return None


def shortened(x: ModelInput) -> ModelInput:
    """How layers are connected does not depend on the length of a text, and trials run it many times."""
    return replace(x, ids=tuple(each[:, :_TRIAL_TOKENS] for each in x.ids)) if isinstance(x, Tokens) else x
