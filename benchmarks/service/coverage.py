"""Whether `confidence` holds."""

import warnings

import torch
from scipy.stats import binom

import evoprune
from benchmarks.service.cluster import examples, small_model

_JOBS, _FRESH, _BUDGET = 100, 100_000, 0.02


def coverage(_: dict[str, str]) -> str:
    """Ten models, each pruned on ten samples of its data."""
    models, over, halved = [small_model(problem) for problem in range(10)], 0, 0
    for seed in range(_JOBS):
        model, problem = models[seed % len(models)], seed % len(models)
        options = {"confidence": 0.95, "seed": seed, "workers": 1, "generations": 5, "distill_steps": 0}
        with warnings.catch_warnings(action="ignore"):
            result = evoprune.prune(model, examples(4000, seed, problem), f"accuracy:{100 * _BUDGET:g}pt", **options)  # type: ignore[arg-type]
        x, y = examples(_FRESH, _JOBS + seed, problem)
        with torch.no_grad():
            dense, pruned = (float((each(x).argmax(1) == y).double().mean()) for each in (model, result.model))
        over, halved = over + (dense - pruned > _BUDGET), halved + (result.report["size"]["compression"] >= 2)
    allowed = int(binom.ppf(0.95, _JOBS, 0.05))
    return f"{over} of {_JOBS} true losses are over the budget (chance allows {allowed}); {halved} pruned 2x or more"
