"""/v1/budget-metrics"""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from evoprune.pruning.spec import metrics
from evoprune.pruning.spec.errors import SpecError
from evoprune.pruning.spec.quantities import parse_budget
from evoprune.service.records import Page

router = APIRouter(prefix="/v1/budget-metrics", tags=["checks"])
_UNITS = {"pt": "points", "%": "percent", "abs": "units"}
# Any other metric starts at 1 of its first unit.
_USUAL: dict[str, tuple[float, str]] = {
    **dict.fromkeys(("loss", "perplexity", "mse", metrics.OUTPUT_ERROR), (5, "%")),
    **dict.fromkeys((metrics.ENTITY_AGREEMENT, metrics.MASK_AGREEMENT), (5, "pt")),
    metrics.WORST_RECALL: (3, "pt"),
    metrics.RECALL: (10, "pt"),
    metrics.KL: (0.05, "abs"),
    metrics.COSINE: (0.02, "abs"),
}


class BudgetMetric(BaseModel):
    """A budget is written METRIC:AMOUNTUNIT, as in accuracy:1pt."""

    name: str
    needs_labels: bool
    is_share: bool = Field(description="Whether its values lie between 0 and 1, and are shown as percentages.")
    units: dict[str, str] = Field(description="Each unit that it takes, with its name in words.")
    usual_amount: float
    usual_unit: str


@router.get("")
def list_budget_metrics() -> Page[BudgetMetric]:
    """What a budget can name. One that ends in @10 takes any other depth too."""
    # A score of the user's own is a Python function, which a job over HTTP cannot carry.
    listed = [_described(metric) for metric in metrics.METRICS.values() if metric.name != metrics.OWN_SCORE]
    return Page(data=listed, has_more=False)


def _described(metric: metrics.Metric) -> BudgetMetric:
    name = metric.name.replace("@K", f"@{metrics.USUAL_DEPTH}")
    units = {unit: words for unit, words in _UNITS.items() if _is_budget(f"{name}:0.01{unit}")}
    amount, unit = _USUAL.get(metric.name, (1, next(iter(units))))
    return BudgetMetric(
        name=name,
        needs_labels=not metric.label_free,
        is_share=metric.point == 0.01,
        units=units,
        usual_amount=amount,
        usual_unit=unit,
    )


def _is_budget(text: str) -> bool:
    try:
        parse_budget(text)
    except SpecError:
        return False
    return True
