"""Torch-Pruning with group magnitude, as its README uses it, and with BatchNorm statistics estimated again."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_LARGEST_RATIO = 0.8


def torch_pruned(
    dense: nn.Module, example: Any, ratio: float, globally: bool, roots: list[str] | None, train: Iterable[Tensor]
) -> nn.Module:
    """`roots` names the layers that may lose outputs. By default that is all but the last."""
    model = copy.deepcopy(dense).eval()
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Conv2d)}
    ignored = [each for name, each in layers.items() if name not in (list(layers)[:-1] if roots is None else roots)]
    with torch.enable_grad():
        importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
        options = {"pruning_ratio": ratio, "global_pruning": globally, "ignored_layers": ignored}
        torch_pruning.pruner.BasePruner(model, example, importance, **options).step()
    if norms := [each for each in model.modules() if isinstance(each, _BatchNorm)]:
        for norm in norms:
            norm.reset_running_stats()
            norm.train().momentum = None
        for x in train:
            model(x)
    return model.eval()


def smallest_that_hold(
    pruned: Callable[[float, bool], nn.Module], holds: Callable[[nn.Module], bool], bisections: int
) -> list[nn.Module]:
    """For uniform and for global pruning, the model at the highest ratio that was found to hold."""
    models = []
    for globally in (False, True):
        within, over = 0.0, _LARGEST_RATIO
        for _ in range(bisections):
            middle = (within + over) / 2
            within, over = (middle, over) if holds(pruned(middle, globally)) else (within, middle)
        models.append(pruned(within, globally))
    return models
