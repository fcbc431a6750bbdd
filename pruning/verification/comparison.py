"""The report's `comparison`: the dense model, plain int8 and the result, side by side."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evoprune.pruning.runtime.workload import Split
from evoprune.pruning.tasks.budgets import ESTIMATE, BudgetCheck, Loss
from evoprune.pruning.tasks.scores import Scores


@dataclass(frozen=True)
class Compared:
    size_bytes: int
    scores: dict[Split, Scores]
    not_scored: str | None = None  # why it has none


def comparison(rows: dict[str, Compared], latency: dict[str, Any], check: BudgetCheck) -> dict[str, Any]:
    """The rows are `dense`, `pruned` and `plain_int8`. Those that `latency` has were timed in turns."""
    compared: dict[str, Any] = {}
    for name, row in rows.items():
        lost = {
            split: {
                key: Loss.between(metric, rows["dense"].scores[split], scores).estimate
                for key, metric in check.metrics.items()
                if metric.observation in scores.sums
            }
            for split, scores in row.scores.items()
            if split != "search"
        }
        compared[name] = {"bytes": row.size_bytes, "latency_ms": latency.get(f"{name}_ms"), "lost": lost}
        if row.not_scored:
            compared[name]["not_scored"] = row.not_scored
        elif name != "dense":
            compared[name]["budgets"] = budget_rows(check, row.scores["holdout"])
    return compared


def budget_rows(check: BudgetCheck, holdout: Scores) -> list[dict[str, Any]]:
    """The report's `budgets`, for a model with these held-out scores."""
    return [
        {
            "metric": use.metric,
            "allowed": use.allowed,
            "used": use.used,
            "bound": use.bound if check.confidence > ESTIMATE else None,
            "held": use.spent <= 1,
        }
        for use in check.uses(holdout)
    ]


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
