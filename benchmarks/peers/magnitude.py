"""Peers that prune by fixed rules: torch.nn.utils.prune, LAMP (Lee and others, 2021) and uniform SparseGPT."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from benchmarks.jobs import compression
from benchmarks.peers.curves import bisected
from benchmarks.peers.session import Finisher, Point, Trial, session

Weights = list[tuple[nn.Module, str]]
Pruner = Callable[[Weights, float], None]  # removes that share of the weights


def _uniform(weights: Weights, amount: float) -> None:
    for module, name in weights:
        prune.l1_unstructured(module, name, amount)


def _global(weights: Weights, amount: float, score: Callable[[Tensor], Tensor] = torch.abs) -> None:
    scores = {(module, name): score(getattr(module, name).detach()) for module, name in weights}
    prune.global_unstructured(weights, prune.L1Unstructured, importance_scores=scores, amount=amount)


def _lamp_scores(weight: Tensor) -> Tensor:
    squares, order = weight.flatten().double().square().sort(descending=True)
    return torch.empty_like(squares).scatter_(0, order, squares / squares.cumsum(0)).view_as(weight).float()


def _scaled(rates: list[float], weights: Weights, amount: float) -> None:
    """One factor on the densities that these rates leave."""
    sizes, densities = np.array([getattr(module, name).numel() for module, name in weights]), 1 - np.array(rates)
    for _ in range(20):
        densities = np.minimum(densities * (1 - amount) * sizes.sum() / (densities @ sizes), 1)
    for (module, name), density in zip(weights, densities, strict=True):
        prune.l1_unstructured(module, name, float(1 - density))


def at_equal_loss(trial: Trial, pruner: Pruner) -> float:
    def measure(factor: float) -> Point:
        model = trial.workload.dense()
        weights = [
            (each, name) for each in model.modules() for name, p in each.named_parameters(recurse=False) if p.dim() > 1
        ]
        pruner(weights, 1 - 1 / factor)
        for module, name in weights:
            prune.remove(module, name)
        return compression(model), trial.test_loss(model)

    return bisected(measure, trial.allowed, most=16)


def classic_at_equal_loss(trial: Trial, rates: list[float]) -> float:
    return at_equal_loss(trial, partial(_scaled, rates))


def fixed_rules(trial: Trial, processes: int) -> dict[str, float]:
    pruners: dict[str, Pruner] = {
        "torch, uniform": _uniform,
        "torch, global": _global,
        "LAMP": partial(_global, score=_lamp_scores),
    }
    found = {name: at_equal_loss(trial, pruner) for name, pruner in pruners.items()}
    with session(trial.spec(method="sparsegpt"), processes) as context:
        finisher, uniform = Finisher(trial, context), np.zeros(len(context.space.names))
        found["SparseGPT, uniform"] = bisected(
            lambda factor: finisher.measure([context.space.recipe_at(uniform, finisher.cost_at(factor))])[0],
            trial.allowed,
            most=16,
        )
    return found
